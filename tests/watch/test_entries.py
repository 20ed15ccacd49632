"""Entries, the store and diffs, which need no server."""

import json
import random
import tracemalloc
from collections import Counter

import pytest

import controllerkit as ck
from controllerkit.client import split_members
from controllerkit.objects import FieldSelector, Selector, changed_paths
from controllerkit.watch import EntryMaker, header_of
from controllerkit.watch.cache.store import Store

TRICKY = [
    "managedFields",
    '"managedFields":[',
    ',"managedFields":[{"manager":"op/x"}],',
    '"metadata":{"managedFields":',
    'back\\slash\\"]}',
    "\\",
    "}]",
    "\u2028é😀\x00",
]


def entry_of(obj, maker=None):
    members = split_members(obj if isinstance(obj, bytes) else json.dumps(obj).encode())
    return (maker or EntryMaker()).make(members, header_of(members))


def random_value(rng, depth=3):
    if depth == 0 or rng.random() < 0.3:
        return rng.choice([*TRICKY, 1, -2.5e10, None, True, [], {}])
    if rng.random() < 0.3:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    keys = rng.sample([*TRICKY, "metadata", "a"], rng.randrange(4))
    return {key: random_value(rng, depth - 1) for key in keys}


def spelled(rng, value):
    """JSON with members in any order, any spacing, and the word itself escaped now and then."""

    def space():
        return rng.choice(["", "", " ", "\n\t ", "\r\n"])

    if isinstance(value, dict):
        members = rng.sample(list(value.items()), len(value))
        text = "{" + ",".join(f"{spelled(rng, k)}:{spelled(rng, v)}" for k, v in members) + "}"
    elif isinstance(value, list):
        text = "[" + space() + ",".join(spelled(rng, each) for each in value) + "]"
    elif value == "managedFields" and rng.random() < 0.2:
        text = '"managed\\u0046ields"'
    else:
        text = json.dumps(value, ensure_ascii=rng.random() < 0.5)
    return space() + text + space()


@pytest.mark.parametrize("seed", range(5))
def test_exactly_the_managed_fields_are_cut_and_only_ours_are_remembered(seed):
    rng, maker = random.Random(seed), EntryMaker(manager="op")
    for _ in range(300):
        metadata = {
            "name": rng.choice(TRICKY),
            "labels": {"managedFields": "managedFields"},
            "annotations": {rng.choice(TRICKY): rng.choice(TRICKY) for _ in range(2)},
            "unknown": random_value(rng),
        }
        obj = {"metadata": metadata, "managedFields": random_value(rng), "spec": random_value(rng)}
        records = [
            {"manager": manager, "operation": "Apply", "fieldsV1": {"f:x": random_value(rng)}}
            for manager in rng.sample(["op/a", "op/b", "op", "other-op/a"], rng.randrange(5))
        ]
        managed = (
            {"managedFields": records} if records else rng.choice([{}, {"managedFields": None}])
        )
        whole = {**obj, "metadata": metadata | managed}
        if rng.random() < 0.5:
            text = spelled(rng, whole)
        else:  # As the server writes it, and often with `managedFields` last.
            if rng.random() < 0.5:
                metadata["later"] = whole["metadata"]["later"] = random_value(rng)
            text = json.dumps(whole, separators=(",", ":"))
        entry = entry_of(text.encode(), maker)
        assert json.loads(entry.data) == obj
        assert {key: json.loads(fields) for key, fields in entry.managed.items()} == {
            (each["manager"], "Apply"): each["fieldsV1"]
            for each in records
            if each["manager"].startswith("op/")
        }


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", ""),
        ("", ',"finalizers":["a"]'),
        ("", ',"uid":"]"'),
        (',"x":{"a":1,"managedFields":[]}', ""),
        (',"x":[{"a":1,"managedFields":[]}]', ""),
    ],
)
@pytest.mark.parametrize("managed", ["", ',"managedFields":[]', ',"managedFields":[{"f":"]}"}]'])
def test_nothing_beside_managed_fields_is_cut(before, after, managed):
    entry = entry_of(f'{{"metadata":{{"name":"a"{before}{managed}{after}}}}}'.encode())
    assert entry.data.decode() == f'{{"metadata":{{"name":"a"{before}{after}}}}}'


def test_managed_fields_too_deep_to_decode_are_cut_all_the_same():
    deep = '{"f:a":' * 100_000 + "{}" + "}" * 100_000
    records = f'[{{"manager":"op/a","fieldsV1":{deep}}}]'
    data = f'{{"metadata":{{"managedFields":{records},"name":"a"}}}}'.encode()
    assert json.loads(entry_of(data, EntryMaker(manager="op")).data) == {"metadata": {"name": "a"}}


def test_finalizers_are_known_whatever_a_transform_keeps():
    maker = EntryMaker(transform=lambda data: {"metadata": {"name": "a"}})
    first, second = (entry_of({"metadata": {"name": n, "finalizers": ["x"]}}, maker) for n in "ab")
    assert first.finalizers == ("x",)
    assert first.finalizers is second.finalizers


def test_past_states_of_a_large_object_are_not_kept_for_the_compressor():
    maker, data = EntryMaker(), json.dumps({"metadata": {"name": "a"}, "n": "x" * 500_000}).encode()
    tracemalloc.start()
    try:
        for _ in range(150):
            entry_of(data, maker)
        assert tracemalloc.get_traced_memory()[0] < len(data)
    finally:
        tracemalloc.stop()


def test_past_field_sets_of_a_large_object_are_not_kept_for_sharing():
    maker = EntryMaker(manager="op", compress=False)
    tracemalloc.start()
    try:
        for number in range(150):
            record = {"manager": "op/a", "fieldsV1": {f"f:{number}" + "x" * 50_000: {}}}
            assert entry_of({"metadata": {"name": "a", "managedFields": [record]}}, maker).managed
        assert tracemalloc.get_traced_memory()[0] < 500_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("seed", range(5))
def test_indexed_lists_equal_a_scan(seed):
    rng, objects = random.Random(seed), {}
    store = Store({"zone": lambda obj: obj["zones"]}, json.loads)
    for _ in range(600):
        key = ck.Key(rng.choice("xy"), rng.choice("abcdefgh"))
        if rng.random() < 0.25:
            objects.pop(key, None)
            store.put(key, None)
        else:
            labels = {name: rng.choice("12") for name in rng.sample("pqr", rng.randrange(4))}
            objects[key] = {
                "metadata": {**key._asdict(), "labels": labels},
                "zones": rng.sample("NSW", rng.randrange(3)),
                "phase": rng.choice(["On", "Off"]),
            }
            store.put(key, entry_of(objects[key]))
        terms = ["p=1", "q in (1,2)", "!r", "r!=2", "q", "p>1", f"rare{rng.randrange(500)}=1"]
        options = ck.ListOptions(
            rng.choice([None, "x"]),
            labels=Selector.parse(",".join(rng.sample(terms, rng.randrange(3)))),
            fields=FieldSelector.parse(rng.choice([None, "phase=On", "phase!=On"])),
        )
        zone = rng.choice([None, "N", "S"])
        found = store.select(store.query(options, zone and ("zone", zone)))
        assert [entry.key for entry in found] == [
            key
            for key, obj in sorted(objects.items())
            if options.namespace in (None, key.namespace)
            and options.label_selector.matches(obj["metadata"]["labels"])
            and options.field_selector.matches(obj)
            and zone in (None, *obj["zones"])
        ]
    assert len(store._indexes) <= 65


def test_an_index_function_that_changes_its_mind_leaves_no_dead_key():
    ages = iter(["young", "old"])
    store = Store({"age": lambda obj: next(ages)}, json.loads)
    entry = entry_of({"metadata": {"name": "a"}})
    store.put(entry.key, entry)
    store.put(entry.key, None)
    assert store.select(store.query(None, ("age", "young"))) == []


def test_an_index_function_that_raises_leaves_the_object_in_the_store(logs):
    store = Store({"node": lambda obj: obj["spec"]}, json.loads)
    entry = entry_of({"metadata": {"name": "a"}})
    store.put(entry.key, entry)
    assert store.select(store.query(None, None)) == [entry]
    assert [(line["index"], line["key"]) for line in logs] == [("node", "a")]


def test_a_list_by_an_index_raises_while_it_could_lack_an_object():
    store = Store({"node": lambda obj: obj["node"]}, json.loads)
    metadata = {"name": "a", "namespace": "x"}
    store.put(ck.Key("x", "a"), entry_of({"metadata": metadata}))
    with pytest.raises(ck.Error, match='index "node" raised KeyError for "x/a"'):
        store.select(store.query(None, ("node", "n")))
    assert store.select(store.query(ck.ListOptions("y"), ("node", "n"))) == []
    store.put(ck.Key("x", "a"), mended := entry_of({"metadata": metadata, "node": "n"}))
    assert store.select(store.query(None, ("node", "n"))) == [mended]


@pytest.mark.parametrize("value", [ck.Key("x", "y"), 7, 0, False, b"ab", "ab", "", ("x", "y")])
@pytest.mark.parametrize("wrap", [lambda value: value, lambda value: [value]], ids=["one", "list"])
def test_an_index_finds_whatever_value_its_function_returns(value, wrap):
    store = Store({"by": lambda obj: wrap(value)}, json.loads)
    entry = entry_of({"metadata": {"name": "a"}})
    store.put(entry.key, entry)
    assert store.select(store.query(None, ("by", value))) == [entry]
    assert store.select(store.query(None, ("by", "a"))) == []


@pytest.mark.parametrize("term", ["{}", "{}=yes"])
def test_lists_that_each_ask_for_a_label_of_their_own_look_at_few_objects(term, monkeypatch):
    store, looks, count = Store(None, json.loads), Counter(), 500
    for n in range(count):
        entry = entry_of({"metadata": {"name": f"o{n}", "labels": {f"of-{n}": "yes"}}})
        store.put(entry.key, entry)
    for name in ("matches", "values"):
        method = getattr(store, name)
        monkeypatch.setattr(store, name, lambda *a, m=method: looks.update("x") or m(*a))
    for n in range(count):
        query = store.query(ck.ListOptions(labels=term.format(f"of-{n}")), None)
        assert [entry.key.name for entry in store.select(query)] == [f"o{n}"]
    assert looks.total() < 70 * count


def test_a_diff_names_leaves_and_leaves_out_bookkeeping():
    old = {"metadata": {"resourceVersion": "1"}, "spec": {"a": 1, "l": [1], "same": {"x": 1}}}
    new = {"metadata": {"resourceVersion": "2"}, "spec": {"l": [2], "same": {"x": 1}, "e": {}}}
    new["status"] = {"phase": "On"}
    assert [".".join(path) for path in changed_paths(old, new)] == [
        "spec.a",
        "spec.l",
        "spec.e",
        "status.phase",
    ]


def test_a_diff_of_any_depth_ends():
    old, new = 1, 2
    for _ in range(5000):
        old, new = {"a": old}, {"a": new}
    assert [set(path) for path in changed_paths(old, new)] == [{"a"}]
