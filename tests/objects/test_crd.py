import enum
import json
import subprocess
from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from uuid import UUID

import pytest
from msgspec import Meta

import controllerkit.objects as ck
from controllerkit.errors import DecodeError, Invalid
from controllerkit.kinds.core.v1 import PodTemplateSpec
from controllerkit.testing import install


class Tier(enum.Enum):
    GOLD = "gold"
    IRON = "iron"


class Port(ck.Struct):
    name: str
    target: int | str = 80


class Tuning(ck.Struct):
    ratio: float = 0.5


class Spec(ck.Struct):
    """What to run."""

    image: Annotated[str, ck.Schema(pattern="^[a-z]+$", max_length=20)]
    replicas: Annotated[int, ck.Schema(minimum=0, maximum=9)] = 1
    tier: Tier = Tier.IRON
    mode: Literal["a", "b"] | None = None
    surge: Annotated[int, ck.Schema(minimum=0)] | Literal["auto", "1.5 x"] | None = None
    ports: Annotated[list[Port], ck.Schema(list_type="map", list_map_keys=["name"])] = []
    zones: set[str] = set()
    tuning: Tuning = Tuning()
    memory: dict[str, ck.Quantity] = {}
    since: datetime | None = None
    blob: bytes | None = None
    values: dict[str, Any] = {}
    anything: Any = None
    selector: ck.LabelSelector | None = None
    template: PodTemplateSpec | None = None


class Status(ck.Struct):
    replicas: int = 0
    conditions: list[ck.Condition] = []


class Gadget(
    ck.Resource,
    api_version="crd.example.com/v1",
    short_names=["gdg"],
    columns=[
        ck.Column("Wanted", ".spec.replicas"),
        ck.Column("Age", ".metadata.creationTimestamp"),
    ],
    scale=ck.Scale(),
    schema=ck.Schema(rules=["self.metadata.name != 'reserved'"]),
):
    spec: Annotated[
        Spec, ck.Schema(rules=[{"rule": "self.image == oldSelf.image", "message": "is fixed"}])
    ]
    status: Status | None = None


def gadget(name="a", **spec):
    return Gadget(metadata=ck.ObjectMeta(name=name), spec=Spec(**{"image": "web", **spec}))


@pytest.fixture
async def client(kube_client):
    await install(kube_client, Gadget)
    return kube_client


async def test_server_stores_every_type_without_loss(client):
    template = {
        "metadata": {"labels": {"a": "b"}},
        "spec": {"containers": [{"name": "a", "resources": {"limits": {"cpu": "1"}}}]},
    }
    sent = gadget(
        ports=[Port(name="a", target="http"), Port(name="b")],
        zones={"b", "a"},
        memory={"a": ck.Quantity("1.5Gi")},
        since=datetime(2025, 1, 1, tzinfo=UTC),
        blob=b"\xff",
        values={"deep": [{"a": 1}]},
        anything=[1, "a"],
        selector=ck.LabelSelector(match_labels={"a": "b"}),
        template=ck.decoder(PodTemplateSpec)(ck.encode(template)),
    )
    assert (await client.apply(sent)).spec == sent.spec


async def test_server_fills_in_the_defaults_of_the_class(client):
    bare = ck.to_dict(gadget()) | {"spec": {"image": "web"}}
    stored = await client.create(bare)
    assert stored["spec"] == {
        "image": "web",
        "replicas": 1,
        "tier": "iron",
        "tuning": {"ratio": 0.5},
    }


async def test_none_and_null_mean_unset_so_the_default_holds(kube_client):
    class CapSpec(ck.Struct):
        limit: int | None = 5

    class Cap(ck.Resource, api_version=Gadget.api_version):
        spec: CapSpec

    await install(kube_client, Cap)
    unset = Cap(metadata=ck.ObjectMeta(name="none"), spec=CapSpec(limit=None))
    null = ck.to_dict(unset) | {"metadata": {"name": "null"}, "spec": {"limit": None}}
    assert (await kube_client.create(null))["spec"] == {"limit": 5}
    assert (await kube_client.apply(unset)).spec.limit == 5
    # So an apply can leave such a field to another writer.
    await kube_client.patch(Cap, "none", {"spec": {"limit": 7}}, field_manager="other")
    assert (await kube_client.apply(unset, force=True)).spec.limit == 7


async def test_server_enforces_bounds_patterns_and_rules(client):
    for surge in (3, "1.5 x"):
        await client.apply(gadget(surge=surge))
    for wrong, cause in [
        (gadget("b", replicas=10), "spec.replicas"),
        (gadget("b", image="A"), "spec.image"),
        (gadget("b", mode="c"), "spec.mode"),
        (gadget("b", surge=-1), "spec.surge"),
        (gadget("b", surge="125 x"), "spec.surge"),
        (gadget("b", memory={"a": "lots"}), "spec.memory"),
        (gadget("reserved"), "failed rule"),
        (gadget(image="other"), "is fixed"),
    ]:
        with pytest.raises(Invalid, match=cause):
            await client.apply(wrong)


async def test_status_scale_columns_and_short_name_work(
    client, control_plane, kube_namespace, tmp_path
):
    obj = await client.create(gadget())
    obj.status = Status(replicas=2)
    ck.set_condition(obj.status, "Ready", True, "Fine")
    assert (await client.update(obj, subresource="status")).status == obj.status
    path = f"/apis/crd.example.com/v1/namespaces/{kube_namespace}/gadgets/a/scale"
    scale = json.loads(await client.raw.request("GET", path))
    assert (scale["spec"]["replicas"], scale["status"]["replicas"]) == (1, 2)
    flags = [f"--kubeconfig={control_plane.kubeconfig}", f"--cache-dir={tmp_path}"]
    table = subprocess.check_output(
        [control_plane.kubectl, *flags, "get", "gdg", "-n", kube_namespace], text=True
    )
    assert table.split()[:5] == ["NAME", "WANTED", "AGE", "a", "1"]


class Tree(ck.Struct):
    children: "list[Tree]" = []


class Holder(ck.Struct):
    port: int | None = None


class Plain:
    pass


class Named(ck.Struct, tag=True):
    id: str


class Numbered(ck.Struct, tag=True):
    id: int


def kind_with(annotation, default=..., **keywords):
    namespace = {"__annotations__": {"item": annotation}, "__module__": __name__}
    spec = type(ck.Struct)(
        "Spec", (ck.Struct,), namespace | ({} if default is ... else {"item": default})
    )
    keywords = {"api_version": "crd.example.com/v1", **keywords}
    return type(ck.Struct)("Thing", (ck.Resource,), {"__annotations__": {"spec": spec}}, **keywords)


@pytest.mark.parametrize(
    ("annotation", "default", "cause"),
    [
        (Tree, ..., r"\.children\[\]: Tree contains itself"),
        (str | Port, ..., ": a CRD has no union"),
        (dict[int, str], ..., ": the keys of a dict must be strings"),
        (complex, ..., ": complex has no schema"),
        (tuple[int, str], ..., ": tuple.* has no schema"),
        (Literal["a", 1], ..., ": the values of an enum"),
        (int | None, ..., ": None is never stored"),
        (int, "one", ": the default 'one' is not of type integer"),
        (Annotated[int, ck.Schema(minimum=1)], 0, ": the default 0 is below minimum 1"),
        (Annotated[int, ck.Schema(minimum=2, maximum=1)], ..., ": minimum 2 is above"),
        (Annotated[str, ck.Schema(minimum=1)], ..., ": Schema.minimum.* does not apply"),
        (Annotated[list[Port], ck.Schema(list_type="map")], ..., ": .* go together"),
        (Annotated[list[Holder], ck.Schema(list_map_keys=["port"])], ..., ": .* must be required"),
        (Plain, ..., ": Plain has no schema, so it is unsupported"),
        (dict[str, list[Plain]], ..., r"\[\]\[\]: Plain has no schema"),
        (Port | Holder, ..., ": a CRD has no union"),
        (Named | Numbered, ..., r"\.id: the variants of a union differ here in their type"),
        (Tier | Literal["tin"], ..., ": msgspec cannot read it"),
        (set[Port], ..., ": a set cannot hold every Port"),
        (set[Any], ..., ": a set cannot hold"),
        (dict[UUID, str], ..., ": the server cannot check the keys"),
        (Annotated[float, Meta(multiple_of=0.1)], ..., ": the server rounds"),
        (Annotated[datetime, Meta(tz=False)], ..., ": the server stores only times with a zone"),
        (Annotated[str, Meta(pattern="^(?!x)")], ..., r": .* RE2 .* it has no \(\?!"),
        (Annotated[str, Meta(pattern=r"(a)\1")], ..., r": .* RE2 .* it has no \\1"),
        (Annotated[str, ck.Schema(pattern="a{1001}")], ..., ": .* more than 1000 times"),
        (Annotated[str, ck.Schema(pattern="*.yaml")], ..., ": .* nothing to repeat"),
        (Annotated[str, ck.Schema(pattern="(a")], ..., ": .* do not match"),
        (Annotated[str, ck.Schema(pattern="^a$")], "", ": the default '' does not match"),
        (Annotated[str, Meta(pattern=r"^\S+$")], "", ": the default '' does not match"),
        (Annotated[str, ck.Schema(format="email")], "", ": the default '' is not of format"),
        (Annotated[float, Meta(gt=0)], 0, ": the default 0 is at the exclusive minimum"),
        (Annotated[int, ck.Schema(default="a")] | None, None, ": the default 'a' is not of type"),
        (Spec, Spec(image="a", replicas=10), ": the default .* has a replicas that is above"),
        (datetime, datetime.min, ": its default cannot be written"),
        (Annotated[list[Port], ck.Schema(list_type="set")], ..., ": .* in list_map_keys"),
        (Annotated[list[int | None], ck.Schema(list_type="set")], ..., ": .* cannot be None"),
        (Annotated[Any, ck.Schema(list_type="set")], ..., ": .* does not apply to type Any"),
        (Annotated[Port, ck.Schema(embedded_resource=True)], ..., ": .* needs the field apiV"),
        (Annotated[Any, ck.Schema(rules=["true"])], ..., ": a rule cannot see"),
        (Annotated[Port, ck.Schema(rules=["self.nam != ''"])], ..., ': .* did you mean "name"'),
        (Annotated[int, ck.Schema(rules=[{"rule": "true", "mesage": ""}])], ..., ": .* unknown"),
        (list[Annotated[int, ck.Schema(rules=["self == oldSelf"])]], ..., ": .* oldSelf only if"),
    ],
)
def test_field_without_a_valid_schema_is_named_with_the_reason(annotation, default, cause):
    with pytest.raises(TypeError, match=rf"Thing cannot become a CRD: spec\.item{cause}"):
        ck.crd(kind_with(annotation, default))


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"api_version": "apps/v1"}, "needs a dot"),
        ({"schema": ck.Schema(default={})}, "no default"),
        ({"columns": [ck.Column("", ".spec.item")]}, "needs a name"),
        ({"plural": "Things"}, "lower-case"),
        ({"columns": [ck.Column("A", ".spec.itme")]}, 'did you mean "item"'),
        ({"columns": [ck.Column("A", "spec.item")]}, "must start with"),
        ({"scale": ck.Scale(".spec.item")}, "of type integer"),
    ],
)
def test_keyword_that_the_server_would_refuse_or_ignore_is_named(keywords, cause):
    with pytest.raises(TypeError, match=cause):
        ck.crd(kind_with(str, **keywords))


@pytest.mark.parametrize("value", [{"a": 1}, "a"])
def test_reading_a_plain_class_names_it_and_the_field(value):
    with pytest.raises(DecodeError, match=r"Plain is unsupported.* at `\$.spec.item`"):
        ck.from_dict(kind_with(Plain), {"spec": {"item": value}})


def test_descriptions_give_way_when_etcd_would_not_store_them():
    long = "a" * 2**21
    assert len(json.dumps(ck.crd(kind_with(Annotated[str, ck.Schema(description=long)])))) < 1000
    with pytest.raises(TypeError, match="etcd stores"):
        ck.crd(kind_with(str, long))
