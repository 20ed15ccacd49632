import base64
import json
import random

import msgspec
import pytest

from controllerkit.errors import DecodeError
from controllerkit.inventory import Database, Field, Record
from controllerkit.objects import Key, ListOptions, Resource, Struct
from tests.inventory.support import assert_sound, ids, vm


class DiskSpec(Struct):
    size_gb: int


class Disk(Resource, api_version="inventory.example.com/v1"):
    spec: DiskSpec


def disk(name, size):
    metadata = {"name": name, "namespace": "shop"}
    return {"apiVersion": Disk.api_version, "kind": "Disk", "metadata": metadata, "spec": size}


async def test_get_list_and_count_see_one_kind_and_namespace(source):
    await source.writer.replace([vm("b", "eu"), vm("a", "us"), vm("c"), Record("net", "a", {})])
    db = source.db
    assert await db.get("vm", Key("eu", "b")) == {"id": "b"}
    assert await db.get("vm", "c") == {"id": "c"}
    assert await db.get("vm", "b") is None
    assert await ids(db) == ["c", "b", "a"]
    assert await ids(db, ListOptions("us")) == ["a"]
    assert (await db.count("vm"), await db.count("vm", ListOptions("eu"))) == (3, 1)
    assert await db.list("never-seen") == []
    assert await db.kinds() == ["net", "vm"]


async def test_a_class_gives_instances_and_a_misfit_names_its_field(source):
    await source.writer.replace([disk("good", {"sizeGb": 5}), disk("bad", {"sizeGb": "five"})])
    assert (await source.db.get(Disk, Key("shop", "good"))).spec.size_gb == 5
    with pytest.raises(DecodeError, match="sizeGb"):
        await source.db.get(Disk, Key("shop", "bad"))


async def test_label_selectors_match_what_the_selector_itself_does(source):
    chance = random.Random(1)
    values = ["", "a", "b", "3", "007", "12", "-4", "1e3", "2.5", "9" * 30]
    labels = {}
    for _ in range(2):  # The second round relabels, so the index has to follow.
        labels = {
            f"n{n:03}": {key: chance.choice(values) for key in "xyz" if chance.random() < 0.7}
            for n in range(400)
        }
        await source.writer.replace(vm(n, ["eu", "us"][n < "n010"], labels[n]) for n in labels)
    terms = ["{}=a", "{}!=a", "{}", "!{}", "{} in (a,3)", "{} notin (b,)", "{}>5", "{}<8", "{}="]
    selectors = [term.format("x") for term in terms] + [
        ",".join(chance.choice(terms).format(key) for key in chance.sample("xyz", 2))
        for _ in range(25)
    ]
    for selector in selectors:
        for namespace in (None, "us"):
            options = ListOptions(namespace, labels=selector)
            expected = [
                name
                for name in labels
                if options.label_selector.matches(labels[name]) and (not namespace or name < "n010")
            ]
            assert sorted(await ids(source.db, options)) == expected, selector
    assert_sound(source.db.path)


async def test_a_selective_label_query_does_no_more_work_in_a_larger_file(source):
    async def steps(rows):
        await source.writer.replace(
            vm(f"n{n:05}", "eu", {"a": "common", "z": "rare" if n < 5 else f"z{n}"})
            for n in range(rows)
        )
        options = ListOptions("eu", labels="a=common,z=rare,!other")
        await source.db.count("vm")
        [reader] = source.db._idle
        counted = []
        await reader._db.set_progress_handler(lambda: counted.append(1), 1)
        assert len(await ids(source.db, options)) == await source.db.count("vm", options) == 5
        return len(counted)

    small = await steps(400)
    assert 0 < await steps(4000) <= small


async def test_field_selectors_match_what_the_selector_itself_does(source):
    specs = [{}, {"hostNetwork": True}, {"nodeName": "n1", "priority": 5}, {"nodeName": None}]
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"p{n}"}, "spec": spec}
        for n, spec in enumerate(specs)
    ]
    await source.writer.replace(pods)
    for fields in (
        *("spec.hostNetwork=false", "spec.hostNetwork=true", "spec.nodeName=", "spec.host=n1"),
        *("spec.nodeName!=", "spec.priority=5", "metadata.name=p1", "metadata.namespace!=x"),
    ):
        options = ListOptions(fields=fields)
        expected = list(filter(options.field_selector.matches, pods))
        assert expected
        assert await source.db.list("v1/Pod", options) == expected, fields


VALUES = {"one": 1, "half": 1.5, "text": "1", "true": True, "null": None, "list": [1], "word": "é"}
X = Field("deep.x")


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (X == 1, "one"),
        (X == 1.0, "one"),
        (X == "1", "text"),
        (X == "[1]", ""),
        (X == "true", ""),
        (X == True, "true"),  # noqa: E712
        (X == None, "missing null"),  # noqa: E711
        (X != 1, "half list missing null text true word"),
        (X != None, "half list one text true word"),  # noqa: E711
        (X < 1.5, "one"),
        (X <= 1.5, "half one"),
        (X > 1, "half"),
        (X >= "2", "word"),
        (X.is_in([1.5, "é", True]), "half true word"),
        (X.is_in([]), ""),
        (X.is_in(range(50_000)), "one"),
        (Field("deep.x[0]") == 1, "list"),
        (((X > 0) & (X < 1.2)) | (Field("id") == "null"), "null one"),
    ],
)
async def test_a_comparison_holds_only_within_one_json_type(source, where, expected):
    records = [vm(name, deep={"x": value}) for name, value in VALUES.items()]
    await source.writer.replace([*records, vm("missing")])
    assert await ids(source.db, where=where) == expected.split()
    assert await source.db.count("vm", where=where) == len(expected.split())


LISTS = {
    "both": [{"v": "a", "in": [1, 0.1 + 0.2]}, {"v": "b", "in": [True]}],
    "empty": [],
    "map": {"k": {"v": "a"}},
    "mixed": ["a", None, 3, '{"v": "a"}', {"<": {"v": "c"}}],
    "scalar": "a",
}


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (Field("x[*].v") == "a", "both map"),
        (Field("x[*].v") != "a", "empty missing mixed scalar"),
        (Field("x[*].v") > "a", "both"),
        (Field("x[*].v") == None, "mixed"),  # noqa: E711
        (Field("x[*]") == "a", "mixed"),
        (Field("x[*]").is_in([None, 4]), "mixed"),
        (Field("x[*].in[*]") == 0.1 + 0.2, "both"),
        (Field("x[*].in[*]") == True, "both"),  # noqa: E712
        (Field("x[*].in[0]") >= 1, "both"),
        (Field('x[*]["<"].v') == "c", "mixed"),
        (Field('x["*"]') != None, ""),  # noqa: E711
        ((Field("x[*].v") == "a") & (Field("x[*].v") == "b"), "both"),
    ],
)
async def test_a_wildcard_holds_for_any_element(source, where, expected):
    await source.writer.replace([*(vm(name, x=x) for name, x in LISTS.items()), vm("missing")])
    assert await ids(source.db, where=where) == expected.split()


async def test_a_wildcard_cannot_order(source):
    with pytest.raises(ValueError, match=r"takes no \[\*\]"):
        await source.db.list("vm", order_by="x[*]")


async def test_text_is_compared_whole_past_a_nul(source):
    texts = sorted(["a", "a\0", "a\0b", "a\0c", "a\1", "a\1\1", "a\2", "a\\u0000", "a\\\0", "b"])
    names = [f"n{9 - n}" for n in range(len(texts))]
    pairs = list(zip(names, texts, strict=True))
    await source.writer.replace(vm(name, k=text, ks=[text], by={text: 1}) for name, text in pairs)
    for at, (name, text) in enumerate(pairs):
        keyed = Field(f"by[{json.dumps(text)}]") == 1
        for where in (Field("k") == text, Field("ks[*]").is_in([text]), keyed):
            assert await ids(source.db, where=where) == [name]
        assert await ids(source.db, ListOptions(fields={"k": text})) == [name]
        assert await ids(source.db, where=Field("k") < text, order_by="k") == names[:at]


async def test_users_text_is_only_ever_text(source):
    texts = [
        "'; DROP TABLE objects; --",
        'a"b',
        "a\\b",
        "<&>",
        "$.x[0]",
        "%",
        "🙂\n\x1e",
        ":kind",
        "",
    ]
    await source.writer.replace(
        Record(f"k{text}", f"n{text}", {"in": {text: {"v": text}}}, labels={text: text})
        for text in texts
    )
    for text in texts:
        path, data = f"in[{json.dumps(text)}].v", {"in": {text: {"v": text}}}
        assert await source.db.get(f"k{text}", f"n{text}") == data
        assert await source.db.list(f"k{text}", where=Field(path) == text, order_by=path) == [data]
    await source.writer.replace([])
    assert_sound(source.db.path)


@pytest.mark.parametrize("field", ['["<"]["&"].x', '["<"]["&"][*]' * 4 + '["<"]["&"].x'])
async def test_the_largest_predicates_run_and_larger_ones_are_refused(source, field):
    await source.writer.replace([vm("a", n=1), vm("b", n=2)])
    odd = Field(field) != 0
    wide = deep = odd
    for _ in range(199):
        wide &= odd
    for level in range(8):
        deep = odd | deep if level % 2 else odd & deep
    for where in (wide, deep):
        page = await source.db.list_page("vm", ListOptions(limit=1), where=where, order_by="n")
        rest = ListOptions(limit=1, continue_token=page.continue_token)
        assert await ids(source.db, rest, where=where, order_by="n") == ["b"]
    with pytest.raises(ValueError, match="at most 200"):
        wide & odd
    with pytest.raises(ValueError, match="at most 8"):
        deep & odd


async def test_an_object_too_deep_for_sqlite_fails_no_query(source):
    await source.writer.replace([vm("a", n=1), vm("z", n=msgspec.Raw(b"[" * 3000 + b"]" * 3000))])
    assert await ids(source.db, where=Field("n") == 1, order_by="n") == ["a"]


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda: Field(""), ValueError),
        (lambda: Field("a..b"), ValueError),
        (lambda: Field("a" + "[*]" * 5), ValueError),
        (lambda: Field("a[-1]"), ValueError),
        (lambda: Field("x") == [1], TypeError),
        (lambda: Field("x") < float("nan"), ValueError),
        (lambda: X > 2**70, ValueError),
        (lambda: X < None, TypeError),
        (lambda: X.is_in("abc"), TypeError),
        (lambda: 1 < X < 3, TypeError),
        (lambda: (X == 1) & True, TypeError),
    ],
)
def test_a_predicate_that_cannot_mean_anything_is_refused(mistake, error):
    with pytest.raises(error):
        mistake()


@pytest.mark.parametrize("order_by", [(), "size", "-size", ["-zone", "size"]])
async def test_pages_add_up_to_the_ordered_list(source, order_by):
    sizes = [None, 1, 2.5, 10, 0.1 + 0.2, 2**62 + 1, 2**62, "big"]
    records = [
        vm(f"n{n:02}", ["eu", "us"][n % 2], size=sizes[n % 8], zone="abc"[n % 3]) for n in range(40)
    ]
    await source.writer.replace(records, version="v7")
    expected = sorted(records, key=lambda each: (each.namespace, each.name))
    for field in reversed([order_by] if isinstance(order_by, str) else order_by):
        name = field.lstrip("-")
        expected.sort(
            key=lambda each: (isinstance(x := each.data[name], str), x or -1), reverse=name != field
        )
    seen, token = [], None
    while True:
        options = ListOptions(limit=3, continue_token=token)
        items, version, token = await source.db.list_page("vm", options, order_by=order_by)
        seen += items
        if token is None:
            break
    assert seen == [each.data for each in expected] == await source.db.list("vm", order_by=order_by)
    assert version == "v7"


async def test_changes_between_pages_neither_repeat_nor_skip_an_object(source):
    await source.writer.replace(vm(name, "eu") for name in "bdfh")
    first = await source.db.list_page("vm", ListOptions("eu", limit=2))
    gone = [("vm", Key("eu", name)) for name in "bd"]
    await source.writer.update([vm("a", "eu"), vm("g", "eu")], deleted=gone)
    rest = ListOptions("eu", continue_token=first.continue_token)
    assert await ids(source.db, rest) == ["f", "g", "h"]


async def test_a_token_from_elsewhere_is_refused(source):
    await source.writer.replace(vm(name) for name in "ab")
    token = (await source.db.list_page("vm", ListOptions(limit=1), order_by="id")).continue_token
    for bad in (token, "!", "é", *(base64.b64encode(x).decode() for x in (b"1", b"[]", b"{}"))):
        with pytest.raises(ValueError, match="not from this query"):
            await source.db.list("vm", ListOptions(continue_token=bad))


async def test_a_file_can_be_queried_beside_its_writer(source):
    async with Database(source.db.path) as db:
        await source.writer.replace([vm("a")])
        assert await ids(db) == ["a"]


async def test_an_object_that_does_not_fit_its_class_is_named(source):
    await source.writer.replace([disk("fine", {"sizeGb": 1}), disk("odd", {"sizeGb": "large"})])
    named = r'inventory.example.com/v1/Disk "shop/odd": .*sizeGb'
    with pytest.raises(DecodeError, match=named):
        await source.db.list(Disk)
    with pytest.raises(DecodeError, match=named):
        await source.db.get(Disk, Key("shop", "odd"))
    async with source.db.changes(Disk) as stream:
        fine, odd = await anext(stream), await anext(stream)
    assert fine.object.spec.size_gb == 1
    with pytest.raises(DecodeError, match=named):
        _ = odd.object
