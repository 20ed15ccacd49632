import copy
import json
import tracemalloc
from datetime import datetime

import pytest
from kubernetes_asyncio.client import V1Pod

import controllerkit.objects as ck
from controllerkit.errors import PermanentError
from controllerkit.objects import overlay


class Container(ck.Struct):
    name: str
    image: str = "default"


class Rule(ck.Struct):
    host: str
    port: int | None = None
    zones: set[str] | None = None


class Peer(ck.Struct, frozen=True):
    host: str
    port: int = 80


class Spec(ck.Struct):
    zones: set[str] = set()
    peers: set[Peer] = set()
    containers: list[Container] = []
    rules: list[Rule] = []
    by_zone: dict[str, Rule] = {}
    main: Rule | None = None
    since: datetime | None = None
    cpu: ck.Quantity | None = None


class App(ck.Resource, api_version="example.com/v1"):
    spec: Spec


def updated(spec, edit, kind=App):
    stored = {"metadata": {"name": "a"}, "spec": spec, "future": 1}
    before = copy.deepcopy(stored)
    obj = ck.decoder(kind)(json.dumps(stored).encode())
    edit(obj.spec)
    result = ck.keep_unknown(kind, stored, ck.to_dict(obj))
    assert stored == before
    assert result["future"] == 1
    return result["spec"]


def test_unknown_fields_stay_at_every_depth():
    stored = {"x": 1, "main": {"host": "a", "x": 2}, "byZone": {"z": {"host": "b", "x": 3}}}
    spec = updated(stored, lambda spec: setattr(spec.main, "port", 80))
    assert spec["x"] == 1
    assert spec["main"] == {"host": "a", "port": 80, "x": 2}
    assert spec["byZone"] == stored["byZone"]


def test_known_field_that_was_cleared_stays_cleared():
    def clear(spec):
        spec.main = None
        del spec.by_zone["z"]

    spec = updated({"main": {"host": "a", "x": 2}, "byZone": {"z": {"host": "b", "x": 3}}}, clear)
    assert "main" not in spec
    assert spec["byZone"] == {}


def test_unknown_fields_follow_a_named_item_and_never_reach_its_replacement():
    def edit(spec):
        a, _, c = spec.containers
        a.image = "new"
        spec.containers = [c, Container(name="d"), a]

    spec = updated({"containers": [{"name": name, "x": name} for name in "abc"]}, edit)
    assert [(each["name"], each.get("x")) for each in spec["containers"]] == [
        ("c", "c"),
        ("d", None),
        ("a", "a"),
    ]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([("b", 2), ("a", 1)], ["B", "A"]),
        ([("b", 20), ("a", 10)], ["B", "A"]),
        ([("z", 9), ("b", 20), ("a", 1)], [None, "B", "A"]),
        ([("b", 20)], ["B"]),
        ([("a", 1), ("z", 9)], ["A", "B"]),
    ],
)
def test_unknown_fields_follow_the_most_similar_unnamed_item(rules, expected):
    stored = {"rules": [{"host": "a", "port": 1, "x": "A"}, {"host": "b", "port": 2, "x": "B"}]}
    new = [Rule(host=host, port=port) for host, port in rules]
    spec = updated(stored, lambda spec: setattr(spec, "rules", new))
    assert [each.get("x") for each in spec["rules"]] == expected


def test_untouched_values_keep_their_spelling():
    stored = {"since": "2025-01-01T02:00:00.123456789+02:00", "cpu": 2}
    spec = updated(stored, lambda spec: None)
    assert {name: spec[name] for name in stored} == stored


def test_item_removed_from_a_set_is_the_one_that_goes():
    def edit(spec):
        spec.zones.remove("b")
        spec.peers.remove(Peer(host="b"))

    peers = [{"host": "b", "x": "B"}, {"host": "a", "x": "A"}]
    spec = updated({"zones": ["b", "a"], "peers": peers}, edit)
    assert spec["zones"] == ["a"]
    assert spec["peers"] == [{"host": "a", "x": "A"}]


def test_sets_inside_items_do_not_confuse_the_items():
    rules = [{"host": "h", "zones": ["b", "a"], "x": 1}, {"host": "h", "zones": ["c", "b"], "x": 2}]
    assert updated({"rules": rules}, lambda spec: spec.rules.pop())["rules"] == rules[:1]


def test_untouched_set_keeps_its_order():
    assert updated({"zones": ["b", "a"]}, lambda spec: None)["zones"] == ["b", "a"]


def test_model_keeps_unknown_fields_too():
    stored = {"containers": [{"name": "a", "x": 1}]}
    spec = updated(stored, lambda spec: setattr(spec.containers[0], "image", "b"), V1Pod)
    assert spec == {"containers": [{"name": "a", "image": "b", "x": 1}]}


def test_defaults_of_the_class_are_not_written_unless_they_were_edited():
    stored = {"containers": [{"name": "a"}, {"name": "b"}], "rules": None}
    assert updated(stored, lambda spec: None) == stored
    spec = updated(stored, lambda spec: setattr(spec.containers[1], "image", "new"))
    assert spec == {"containers": [{"name": "a"}, {"name": "b", "image": "new"}], "rules": None}


def named(*names, **fields):
    return [{"name": name, **fields} for name in names]


@pytest.mark.parametrize(
    ("stored", "seen", "new", "result"),
    [
        ({"a": 1, "b": 2}, {"a": 1}, {"c": 3}, {"b": 2, "c": 3}),
        ({"m": {"a": 1}}, {}, {"m": {"b": 2}}, {"m": {"a": 1, "b": 2}}),
        ({"m": {"a": 1, "b": 2}}, {"m": {"a": 1}}, {}, {"m": {"b": 2}}),
        ({"m": {"a": 1}, "b": 2}, {"m": {"a": 1}}, {}, {"b": 2}),
        ({"a": "secret"}, {"a": "***"}, {"a": "***", "b": 1}, {"a": "secret", "b": 1}),
        ({"a": None}, {"m": {"made": 1}}, {"m": {"made": 1, "b": 2}}, {"a": None, "m": {"b": 2}}),
        (named(*"abc", x=1), named("b"), named("b", y=2), [
            *named("a", x=1), *named("b", x=1, y=2), *named("c", x=1)
        ]),
        (named(*"abc", x=1), named(*"bc"), named(*"cd"), [*named(*"ac", x=1), *named("d")]),
        (named(*"ab", x=1), None, named("b", y=2), [*named("a", x=1), *named("b", x=1, y=2)]),
        (["a", "b"], ["b"], ["b", "c"], ["a", "b", "c"]),
    ],
)  # fmt: skip
def test_overlay_makes_the_edit_and_keeps_what_was_not_seen(stored, seen, new, result):
    assert overlay(stored, seen, new) == result


@pytest.mark.parametrize(
    ("stored", "seen", "new"),
    [(["a"], None, ["b"]), (named("a", x=1), [{"x": 1}], [{"x": 2}])],
)
def test_overlay_refuses_an_edit_that_it_cannot_place(stored, seen, new):
    with pytest.raises(PermanentError, match=r"spec\.args was changed"):
        overlay(*({"spec": {"args": each}} for each in (stored, seen, new)))


def test_classes_of_an_object_are_remembered_for_as_long_as_a_copy_lives():
    def convert(count):
        for _ in range(count):
            ck.to_dict(App(metadata=ck.ObjectMeta(uid="-".join("uid")), spec=Spec()))

    narrow = copy.deepcopy(
        ck.to_dict(App(metadata=ck.ObjectMeta(uid="-".join("uid")), spec=Spec()))
    )
    tracemalloc.start()
    try:
        convert(30_000)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (ck.classes_of(narrow), ck.classes_of(json.loads(json.dumps(narrow)))) == ((App,), ())
    assert kept < 3_000_000
