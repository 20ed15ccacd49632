import copy
import itertools
import json
import random

import pytest

from controllerkit.errors import ApiError
from controllerkit.objects import (
    ALL_NAMESPACES,
    FieldSelector,
    Key,
    LabelSelector,
    LabelSelectorRequirement,
    ListOptions,
    Selector,
)

KEYS = ["a", "b", "x.io/c", "in"]
VALUES = ["", "1", "02", "10", "web", "notin", "9223372036854775808"]
NOISE = [*"!=(),<> ", "==", "-", "A_", "/", " in ", "é", "\t", "\xa0", "x" * 64]


def random_term(rng):
    key, value = rng.choice(KEYS), rng.choice(VALUES)
    values = rng.choice([",", " , "]).join(rng.sample(VALUES, rng.randrange(4)))
    number = rng.choice(["1", "02", "10"])
    return rng.choice(
        [
            *(key, f"!{key}", f"{key}={value}", f"{key} == {value}", f"{key}!={value}"),
            *(
                f"{key} in ({values})",
                f"{key} notin({values})",
                f"{key}>{number}",
                f"{key}<{number}",
            ),
        ]
    )


def random_selector(rng):
    return ",".join(random_term(rng) for _ in range(rng.randrange(1, 3)))


def damaged(rng, text):
    at = rng.randrange(len(text) + 1)
    return text[:at] + rng.choice(NOISE) + text[at + rng.randrange(2) :]


def random_labels(rng):
    return {key: rng.choice(VALUES) for key in KEYS if rng.random() < 0.6}


async def selected_by_server(client, path, **query):
    try:
        reply = await client.raw.request("GET", path, query=query)
    except ApiError as error:
        assert error.status == 400
        return "refused"
    return {item["metadata"]["name"] for item in json.loads(reply)["items"]}


async def test_label_selectors_accept_and_match_what_the_server_does(kube_client, kube_namespace):
    rng = random.Random(3)
    path = f"/api/v1/namespaces/{kube_namespace}/secrets"
    objects = {f"s{number}": random_labels(rng) for number in range(16)}
    for name, labels in objects.items():
        metadata = {"name": name, "labels": labels}
        await kube_client.create({"apiVersion": "v1", "kind": "Secret", "metadata": metadata})
    refused = 0
    for number in range(300):
        text = damaged(rng, random_selector(rng)) if number % 2 else random_selector(rng)
        try:
            selector = Selector.parse(text)
            ours = {name for name, labels in objects.items() if selector.matches(labels)}
        except ValueError:
            ours, refused = "refused", refused + 1
        assert ours == await selected_by_server(kube_client, path, labelSelector=text), text
        if ours != "refused" and number % 4 == 0:
            assert ours == await selected_by_server(kube_client, path, labelSelector=str(selector))
    assert 50 < refused < 150


async def test_field_selectors_accept_and_match_what_the_server_does(kube_client, kube_namespace):
    rng = random.Random(4)
    base = f"/api/v1/namespaces/{kube_namespace}"
    types = ["a", "a,b", "a=b", "a\\b", "a!", "a b"]
    secrets = [
        await kube_client.create(
            {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": f"s{n}"}, "type": type}
        )
        for n, type in enumerate(types)
    ]
    pods = [
        await kube_client.create(
            {
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": {"name": f"p{n}"},
                "spec": {"containers": [{"name": "a", "image": "a"}], **spec},
            }
        )
        for n, spec in enumerate([{}, {"hostNetwork": True, "nodeName": "n"}])
    ]
    cases = [("secrets", secrets, str(FieldSelector.parse({"type": type}))) for type in types]
    for _ in range(80):
        value = "a" + "".join(rng.choices(["\\", "\\", ",", "=", "b", "!"], k=rng.randrange(3)))
        cases.append(("secrets", secrets, f"type{rng.choice(['=', '==', '!='])}{value}"))
    for text in ("spec.hostNetwork=false", "spec.hostNetwork!=true", "spec.nodeName=", ","):
        cases.append(("pods", pods, text))
    for plural, objects, text in cases:
        try:
            selector = FieldSelector.parse(text)
            ours = {obj["metadata"]["name"] for obj in objects if selector.matches(obj)}
        except ValueError:
            ours = "refused"
        theirs = await selected_by_server(kube_client, f"{base}/{plural}", fieldSelector=text)
        assert ours == theirs, text


def test_selector_survives_its_text_form_and_merging_is_and():
    rng = random.Random(5)
    for _ in range(500):
        a, b = (ListOptions(labels=random_selector(rng)) for _ in range(2))
        merged, labels = a.merge(b), random_labels(rng)
        assert ListOptions.from_query(merged.to_query()) == merged == b.merge(a)
        both = a.label_selector.matches(labels) and b.label_selector.matches(labels)
        assert merged.label_selector.matches(labels) == both


def test_all_forms_of_a_selector_are_equal():
    expression = LabelSelectorRequirement(key="b", operator="In", values=["2"])
    forms = [
        "b==2, a in (1)",
        {"a": "1", "b": "2"},
        {"matchLabels": {"a": "1", "b": "2"}},
        LabelSelector(match_labels={"a": "1"}, match_expressions=[expression]),
    ]
    assert {ListOptions(labels=form) for form in forms} == {ListOptions(labels="a=1,b=2")}
    assert ListOptions("", labels=LabelSelector()) == ListOptions()


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ({"a": "1,b=2"}, "not a label value"),
        ({"a": 1}, "must be a string"),
        ({"matchExpressions": [{"key": "a", "operator": "In"}]}, "needs values"),
        ({"matchExpressions": [{"key": "a", "operator": "Near"}]}, "needs an operator"),
        ("a in (b", "expected a term"),
        ("a>b", "needs an integer"),
    ],
)
def test_malformed_selector_fails_at_construction_with_its_cause(labels, cause):
    with pytest.raises(ValueError, match=cause):
        ListOptions(labels=labels)


def test_value_in_a_field_mapping_cannot_add_a_term():
    options = ListOptions.single(Key("shop", "a,type=b"))
    assert options.namespace == "shop"
    parsed = FieldSelector.parse(options.to_query()["fieldSelector"])
    assert parsed.requirements == (("metadata.name", True, "a,type=b"),)


def test_merge_takes_each_field_from_the_side_that_sets_it():
    merged = ListOptions("a", limit=5, fields="x=1").merge(
        ListOptions("a", fields="y!=2", resource_version="7", raw={"pretty": "1"})
    )
    assert merged.namespace == "a"
    assert merged.replace(limit=None).to_query() == {
        "fieldSelector": "x=1,y!=2",
        "resourceVersion": "7",
        "pretty": "1",
    }
    assert merged.limit == 5


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ({"namespace": "a"}, {"namespace": "b"}),
        ({"limit": 1}, {"limit": 2}),
        ({"raw": {"a": "1"}}, {"raw": {"a": "1"}}),
    ],
)
def test_merge_refuses_a_disagreement(a, b):
    with pytest.raises(ValueError, match=next(iter(a))):
        ListOptions(**a).merge(ListOptions(**b))


@pytest.mark.parametrize(
    "arguments", [{"namespace": "a/b"}, {"limit": -1}, {"raw": {"labelSelector": "a"}}]
)
def test_wrong_option_fails_at_construction(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        ListOptions(**arguments)


def test_query_text_is_not_taken_for_options():
    with pytest.raises(TypeError, match="raw must be a mapping"):
        ListOptions(raw="a=b")
    with pytest.raises(TypeError, match="must be a ListOptions"):
        ListOptions().merge("a=b")


def test_options_are_frozen():
    with pytest.raises(AttributeError):
        ListOptions().namespace = "a"


@pytest.mark.parametrize("unset", [None, "", " ", {}])
@pytest.mark.parametrize("name", ["labels", "fields"])
def test_a_selector_that_is_not_set_is_refused(name, unset):
    for make in (ListOptions, ListOptions(labels="a").replace):
        with pytest.raises(ValueError, match=r"would select every object.*to select nothing"):
            make(**{name: unset})


@pytest.mark.parametrize(
    "given",
    [
        {"labels": {"app": None}},
        {"labels": {"matchLabels": {"app": None}}},
        {"labels": LabelSelector(match_labels={"app": None})},
        {"fields": {"metadata.name": None}},
    ],
)
def test_a_value_that_is_not_set_is_refused(given):
    with pytest.raises(ValueError, match="must be a string, not NoneType"):
        ListOptions(**given)


def test_all_namespaces_lasts_until_a_namespace_is_named():
    everywhere, labelled = ListOptions(ALL_NAMESPACES), ListOptions(labels="a")
    for options in (
        everywhere.merge(labelled),
        labelled.merge(everywhere),
        everywhere.replace(limit=1),
    ):
        assert (options.namespace, options.all_namespaces) == (None, True)
    for options in (everywhere.merge(ListOptions("shop")), everywhere.replace(namespace="shop")):
        assert (options.namespace, options.all_namespaces) == ("shop", False)
    assert copy.deepcopy(labelled).replace(limit=None) == labelled
    assert not labelled.merge(ListOptions("")).all_namespaces
    assert repr(everywhere.merge(labelled)) == "ListOptions(ALL_NAMESPACES, labels='a')"
    with pytest.raises(ValueError, match="is not a namespace"):
        ListOptions("ALL_NAMESPACES")


def test_one_selector_implies_another_exactly_if_no_labels_tell_otherwise():
    terms = ["a", "!a", "a=1", "a=x", "a!=1", "a in (1,2)", "a notin (1,x)", "a>1", "a<3", "a>2"]
    selectors = [
        Selector.parse(",".join(each)) for each in itertools.combinations([*terms, "b"], 2)
    ]
    values = ["0", "1", "01", "2", "02", "3", "4", "x", "y", ""]
    objects = [{"b": ""} | each for each in ({}, *({"a": value} for value in values))]
    objects += [{key: value for key, value in each.items() if key != "b"} for each in objects]
    for given, wanted in itertools.product(selectors, [*map(Selector.parse, terms), *selectors]):
        if selected := [each for each in objects if given.matches(each)]:
            assert given.implies(wanted) == all(map(wanted.matches, selected)), (given, wanted)


@pytest.mark.parametrize(
    ("given", "wanted", "implies"),
    [
        ("a=1,b=2", "a=1", True),
        ("a=1", "a!=2", True),
        ("a!=2", "a!=2", True),
        ("a=1", "a!=1", False),
        ("a!=2", "a=1", False),
        ("b=1", "a!=2", False),
        ("a=1", "a=1,b=2", False),
    ],
)
def test_one_field_selector_implies_another(given, wanted, implies):
    assert FieldSelector.parse(given).implies(FieldSelector.parse(wanted)) is implies
