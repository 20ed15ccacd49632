"""What a version cannot express survives a visit to it, and an edit made there wins."""

import copy
import json

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import controllerkit as ck
from controllerkit.admission import Converter, Webhooks
from controllerkit.admission._converter import Unconvertible, Versions
from controllerkit.admission._drafts import filled
from controllerkit.objects import shape_of
from tests.versions.kinds import OldSpec, Spec, backup_kind

ANNOTATION = "controllerkit.dev/conversion"
KIND = backup_kind("example.com")
V1, V2, V3 = (f"example.com/v{n}" for n in (1, 2, 3))
HTTP, DNS, TLS = (
    {"name": "http", "port": 80, "protocol": "TCP", "weight": 1},
    {"name": "dns", "port": 53, "protocol": "UDP"},
    {"name": "tls", "port": 443, "protocol": "TCP", "weight": 2},
)
RICH = {
    "images": ["tar", "zip"],
    "zone": "UTC",
    "policy": "Forbid",
    "timeout": 90,
    "timeoutUnit": "s",
    "ports": [HTTP, DNS, TLS],
}


def convert(obj, version, *converters):
    """Convert a stored object. The result is as it comes back from the server, which sorts keys."""
    stored = copy.deepcopy(obj)
    stored["metadata"]["uid"] = "1"
    result = Versions(converters or [KIND.converter]).convert(stored, version)
    assert result["metadata"].pop("uid") == "1"
    return json.loads(json.dumps(result, sort_keys=True))


def spec_after(edit):
    old = convert(KIND.v2(**RICH), V1)
    edit(old["spec"])
    return convert(old, V2)["spec"]


def whole(**spec):
    return ck.to_dict(ck.from_dict(KIND.New, KIND.v2(**spec)))["spec"]


def test_an_object_that_fits_both_versions_gets_no_annotation():
    metadata = {"labels": {"a": "b"}, "finalizers": ["x/y"], "future": 1}
    new = convert(KIND.v1(metadata=metadata), V2)
    assert new == KIND.v2(metadata=metadata) | {"spec": whole()}


@pytest.mark.parametrize(
    ("edit", "changes"),
    [
        (lambda spec: None, {}),
        (lambda spec: spec.update(replicas=3), {"replicas": 3}),
        (lambda spec: spec.update(image="gzip"), {"images": ["gzip", "zip"]}),
        (lambda spec: spec.update(image="zip"), {"images": ["zip"]}),
        (lambda spec: spec.update(minutes=5), {"timeout": 5, "timeoutUnit": "m"}),
        (lambda spec: spec.pop("minutes"), {"timeout": None, "timeoutUnit": None}),
        (lambda spec: spec["ports"][1].update(port=1), {"ports": [HTTP, DNS, TLS | {"port": 1}]}),
        (lambda spec: spec["ports"].reverse(), {"ports": [TLS, HTTP, DNS]}),
        (lambda spec: spec["ports"].pop(0), {"ports": [DNS, TLS]}),
        (
            lambda spec: spec["ports"].insert(0, {"name": "dns", "port": 53}),
            {"ports": [DNS | {"protocol": "TCP"}, HTTP, TLS]},
        ),
    ],
)
def test_an_edit_through_the_old_version_changes_only_what_it_names(edit, changes):
    assert spec_after(edit) == whole(**RICH | changes)


names = st.sampled_from("abcde")
ports = st.fixed_dictionaries(
    {"name": names, "port": st.integers(1, 3)},
    optional={"protocol": st.sampled_from(["TCP", "UDP"]), "weight": st.integers(0, 2)},
)
new_specs = st.fixed_dictionaries(
    {"images": st.lists(names, min_size=1, max_size=3)},
    optional={
        "ports": st.lists(ports, max_size=4, unique_by=lambda port: port["name"]),
        "timeout": st.integers(0, 200),
        "timeoutUnit": st.sampled_from("sm"),
        "zone": st.text(max_size=80),
    },
)
old_edits = st.fixed_dictionaries(
    {},
    optional={
        "image": names,
        "minutes": st.integers(0, 3),
        "legacy": names,
        "ports": st.lists(
            st.fixed_dictionaries({"name": names, "port": st.integers(1, 3)}),
            max_size=4,
            unique_by=lambda port: port["name"],
        ),
    },
)


@settings(deadline=None, max_examples=200, database=None)
@given(new_specs, old_edits)
def test_a_client_of_either_version_reads_back_what_it_wrote(spec, edits):
    old = convert(KIND.v2(**spec), V1)
    assert convert(old, V2) == KIND.v2() | {"spec": whole(**spec)}
    old["spec"] |= edits
    stored = convert(old, V2)
    assert stored["spec"].get("zone") == spec.get("zone")
    assert convert(stored, V1)["spec"] == old["spec"]


def test_fields_that_the_class_does_not_know_yet_survive():
    new = KIND.v2(added={"deep": [1]}, ports=[HTTP | {"added": True}])
    spec = convert(convert(new, V1), V2)["spec"]
    assert (spec["added"], spec["ports"]) == ({"deep": [1]}, [HTTP | {"added": True}])


class Third(ck.Resource, api_version=V3, kind="Backup"):
    image: str
    colour: str | None = None


THIRD = Converter(
    Third,
    KIND.New,
    up=lambda third: ck.from_dict(KIND.New, KIND.v2(images=[third.image])),
    down=lambda new: Third(image=new.spec.images[0]),
)


def test_any_two_versions_convert_through_the_hub():
    both = KIND.converter, THIRD
    third = convert(KIND.v1(legacy="kept", replicas=4), V3, *both)
    old = convert(third | {"image": "zip", "colour": "red"}, V1, *both)
    assert (old["spec"]["image"], old["spec"]["legacy"]) == ("zip", "kept")
    assert old["spec"]["replicas"] == 4
    assert convert(old, V3, *both)["colour"] == "red"


def test_a_list_that_becomes_a_map_keeps_its_order():
    class Listed(ck.Resource, api_version=V2, kind="Env"):
        names: list[str]

    class Mapped(ck.Resource, api_version=V1, kind="Env"):
        names: dict[str, bool]

    converter = Converter(
        Mapped,
        Listed,
        up=lambda old: Listed(names=list(old.names)),
        down=lambda new: Mapped(names=dict.fromkeys(new.names, True)),
    )
    old = convert(
        ck.to_dict(Listed(metadata=ck.ObjectMeta(name="a"), names=[*"cab"])), V1, converter
    )
    assert convert(old, V2, converter)["names"] == [*"cab"]
    del old["names"]["a"]
    assert convert(old, V2, converter)["names"] == [*"cb"]


def test_a_converter_may_change_labels_and_annotations_and_no_other_metadata():
    def up(old):
        new = KIND.up(old)
        new.metadata, new.metadata.name = old.metadata, "other"
        new.spec.zone = new.metadata.annotations.pop("zone")
        return new

    def down(new):
        old = KIND.down(new)
        old.metadata.annotations = {"zone": new.spec.zone}
        return old

    converter = Converter(KIND.Old, KIND.New, up=up, down=down)
    metadata = {"name": "a", "annotations": {"zone": "UTC", "by": "me"}}
    new = convert(KIND.v1(metadata=metadata), V2, converter)
    assert new["metadata"] == {"name": "a", "annotations": {"by": "me"}}
    assert convert(new, V1, converter)["metadata"] == metadata


def test_the_annotation_never_changes():
    stored = (
        '{"v2":{"fields":{"spec":{"fields":{"images":{"seen":["tar"],"items":[{"fields":{},"at":0},'
        '{"value":"zip"}]},"policy":{"value":"Forbid","seen":"Allow"},"ports":{"seen":[{"name":'
        '"http","port":80,"protocol":"TCP"}],"items":[{"fields":{"weight":{"value":1}},"at":0}]},'
        '"zone":{"value":"UTC"}}}}}}'
    )
    spec = {"images": ["tar", "zip"], "policy": "Forbid", "zone": "UTC", "ports": [HTTP]}
    written = convert(KIND.v2(**spec), V1)["metadata"]["annotations"][ANNOTATION]
    assert json.loads(written) == json.loads(stored)
    ports = [{"name": "http", "port": 80}]
    old = KIND.v1(metadata={"annotations": {ANNOTATION: stored}}, ports=ports)
    assert convert(old, V2)["spec"] == whole(**spec)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[1]",
        "[" * 100_000,
        '{"v2":{"items":[]}}',
        '{"v2":{"value":1,"seen":"#0"}}',
        '{"v2":{"fields":{"spec":{"fields":{"zone":{"value":5}}}}}}',
        '{"v2":{"fields":{"spec":{"fields":{"images":{"seen":[],"items":[{"at":9},{}]}}}}}}',
        '{"v2":{"fields":{"kind":{"value":"Pod"},"metadata":{"value":{"name":"b"}}}}}',
    ],
    ids=lambda text: text[:50],
)
def test_a_garbled_annotation_damages_nothing(text):
    new = convert(KIND.v1(metadata={"annotations": {ANNOTATION: text}}), V2)
    assert new == KIND.v2() | {"spec": whole()}


def wrong_type(old):
    new = KIND.up(old)
    new.spec.replicas = "secret"
    return new


@pytest.mark.parametrize(
    ("up", "cause"),
    [
        (lambda old: old, "up, from Old to Backup, returned an instance of Old"),
        (lambda old: None, "instance of NoneType"),
        (lambda old: ck.to_dict(KIND.up(old)), "instance of dict"),
        (lambda old: int("secret"), "up, from Old to Backup, raised ValueError$"),
        (wrong_type, r"does not fit Backup.*spec\.replicas"),
    ],
)
def test_a_wrong_result_is_never_handed_on(up, cause):
    with pytest.raises(Unconvertible, match=cause) as caught:
        convert(KIND.v1(), V2, Converter(KIND.Old, KIND.New, up=up, down=KIND.down))
    assert "secret" not in str(caught.value)


def test_what_the_annotation_cannot_hold_fails_instead_of_being_lost():
    with pytest.raises(Unconvertible, match="the server allows 262144"):
        convert(KIND.v2(zone="x" * 300_000), V1)


def test_a_stored_object_is_never_completed_with_invented_values():
    old = KIND.v1()
    del old["spec"]["image"]
    with pytest.raises(Unconvertible, match="missing required field `image`"):
        convert(old, V2)


class Other(ck.Resource, api_version=V1):
    spec: OldSpec


class Wide(ck.Resource, api_version=V3, kind="Backup", scope="Cluster"):
    spec: Spec


async def later(obj):
    return obj


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Converter(Other, KIND.New, up=id, down=id), "are different kinds"),
        (lambda: Converter(Wide, KIND.New, up=id, down=id), "the same scope="),
        (lambda: Converter(KIND.New, KIND.New, up=id, down=id), "not Backup twice"),
        (lambda: Converter(KIND.V1, KIND.New, up=id, down=id), "two Resource classes"),
        (lambda: Converter(KIND.Old, KIND.New, up=later, down=id), "up is a plain `def`"),
        (lambda: Webhooks(KIND.converter, KIND.converter), "two converters are for"),
        (
            lambda: Webhooks(KIND.converter, Converter(KIND.New, Third, up=id, down=id)),
            "need the same second class",
        ),
        (lambda: ck.crd(KIND.New, Other), "are different kinds"),
        (lambda: ck.crd(KIND.New, KIND.Old), "needs a conversion webhook"),
        (lambda: ck.crd(KIND.New, backup_kind("example.com").New), "are both example.com/v2"),
        (lambda: ck.crd(KIND.New, KIND.Old, conversion={}), 'either "url" or "service"'),
        (lambda: ck.crd(KIND.New, KIND.Old, conversion={"service": "a"}), "is a mapping"),
        (lambda: ck.crd(KIND.New, KIND.Old, conversion={"url": None}), '"url" is text'),
    ],
)
def test_versions_that_cannot_work_together_are_refused_at_once(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make()


class Git(ck.Struct, tag="git"):
    url: str


class Bucket(ck.Struct, tag="bucket"):
    region: str


class Retention(pydantic.BaseModel):
    days: int


class Copied(ck.Struct):
    source: Git | Bucket
    retention: Retention


def test_a_draft_is_filled_for_its_own_variant_and_for_a_pydantic_model():
    shape = shape_of(Copied)
    assert ck.from_dict(Copied, filled({}, shape)).source == Git(url="")
    whole = ck.from_dict(Copied, filled({"source": {"type": "bucket"}}, shape))
    assert whole == Copied(source=Bucket(region=""), retention=Retention(days=0))
