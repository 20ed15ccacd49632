"""What `crds=` means to a running manager and to the test kit."""

from typing import Any

import pytest
from structlog.testing import capture_logs

import controllerkit as ck
from controllerkit.admission import Webhooks
from controllerkit.kinds.core.v1 import Secret
from controllerkit.testing import eventually, install, register_webhooks, settle
from tests.versions import conftest as versions

kind = versions.kind

CRD = "apiextensions.k8s.io/v1/CustomResourceDefinition"


class Port(ck.Struct):
    name: str = ""


class NamedPort(Port):
    number: int = 0


class OldSpec(ck.Struct):
    ports: list[Port] = []
    by_name: dict[str, Port] = {}
    free: dict[str, Any] = {}
    removed: str = ""


class Spec(ck.Struct):
    ports: list[NamedPort] = []
    by_name: dict[str, NamedPort] = {}
    free: Port | None = None
    added: str = ""


class Status(ck.Struct):
    conditions: list[ck.Condition] = []


@pytest.fixture
async def shops(kube_client):
    class Old(ck.Resource, api_version=f"{kube_client.namespace}.example.com/v1", kind="Shop"):
        spec: OldSpec | None = None

    class Shop(ck.Resource, api_version=Old.api_version):
        spec: Spec | None = None
        status: Status | None = None

    yield Old, Shop
    await kube_client.delete(CRD, ck.crd(Shop)["metadata"]["name"])


def operator(cls, namespace, reconcile=lambda key: None):
    return ck.Manager(ck.Controller(cls, reconcile), crds=[cls], namespaces=[namespace])


async def warnings_of(plane, manager):
    with capture_logs() as logs:
        async with plane.client_for(manager), manager:
            await settle(manager)
    return [line for line in logs if line["log_level"] != "info" and line["log_level"] != "debug"]


async def test_a_crd_that_drops_fields_is_named_under_the_generated_roles(
    control_plane, kube_client, shops
):
    old, new = shops
    await install(kube_client, old)
    [warning] = await warnings_of(control_plane, operator(new, kube_client.namespace))
    assert warning["crd"] == ck.crd(new)["metadata"]["name"]
    assert warning["fields"] == [
        "spec.ports[].number",
        "spec.byName.*.number",
        "spec.added",
        "status",
    ]
    assert await warnings_of(control_plane, operator(old, kube_client.namespace)) == []


async def test_a_tenant_gets_an_event_when_the_crd_drops_the_condition(
    control_plane, kube_client, shops
):
    (old, new), home = shops, kube_client.namespace

    class Outdated(ck.Resource, api_version=old.api_version, kind="Shop"):
        status: Port | None = None

    async def reconcile(key, ctx):
        async with ctx.status(await ctx.get(new, key), condition="Ready"):
            raise ck.NotReady("NoSecret", "the Secret is missing")

    async def is_told():
        events = await kube_client.list("events.k8s.io/v1/Event", ck.ListOptions(home))
        return any("the Secret is missing" in each["note"] for each in events)

    await install(kube_client, Outdated)
    await kube_client.create(new(metadata=ck.ObjectMeta(name="a")))
    manager = operator(new, home, reconcile)
    async with control_plane.client_for(manager), manager:
        await eventually(is_told)


@pytest.mark.parametrize("fault", ["forbidden", "malformed", "silent"])
async def test_a_schema_that_cannot_be_read_is_quiet_and_delays_nothing(
    proxy, kube_client, shops, fault
):
    old, new = shops
    await install(kube_client, old)
    await kube_client.create(old(metadata=ck.ObjectMeta(name="a")))
    schemas, runs = {"where": lambda request: request.path.startswith("/openapi")}, []
    if fault == "silent":
        proxy.go_silent(**schemas)
    else:
        proxy.answer(403 if fault == "forbidden" else 200, "<html>", **schemas)
    manager = operator(new, kube_client.namespace, runs.append)
    with capture_logs() as logs:
        async with proxy.client_for(manager), manager:
            await eventually(lambda: runs and proxy.sent(**schemas))
            assert manager.health().ready
            if fault != "silent":
                await settle(manager)
    assert {line["log_level"] for line in logs} <= {"debug", "info"}


@pytest.mark.parametrize(
    ("crds", "error", "message"),
    [
        (Secret, TypeError, r"write crds=\[...\]"),
        (["Shop"], TypeError, "classes of this operator's kinds, not a str"),
        ([Spec], TypeError, "not Spec"),
        ([Secret], ValueError, "built into Kubernetes"),
    ],
)
def test_what_cannot_have_a_crd_is_refused(crds, error, message):
    with pytest.raises(error, match=message):
        ck.Manager(crds=crds)


async def test_the_kit_keeps_the_crd_of_a_converted_kind_that_is_not_ours(kube_client, kind):
    manager = ck.Manager(Webhooks(kind.converter), client=kube_client, crds=[])
    with pytest.raises(ck.ConfigError, match="converted but not installed"):
        await register_webhooks(kube_client, manager).__aenter__()
    theirs = ck.crd(kind.Old, kind.New, conversion={"url": "https://127.0.0.1:1"})
    theirs["spec"]["names"]["shortNames"] = ["theirs"]
    await install(kube_client, theirs)
    before = await kube_client.get(CRD, kind.name)
    async with register_webhooks(kube_client, manager), manager:
        await kube_client.create(kind.v1())
        assert (await eventually(lambda: read_or_none(kube_client, kind.New))).spec.images == [
            "tar"
        ]
    after = await kube_client.get(CRD, kind.name)
    assert after["spec"] | {"conversion": None} == before["spec"] | {"conversion": None}


async def read_or_none(client, cls):
    try:
        return await client.get(cls, "a")
    except ck.ApiError:
        return None


async def test_the_version_that_crds_names_first_is_stored(kube_client, kind):
    manager = ck.Manager(Webhooks(kind.converter), client=kube_client, crds=[kind.Old])
    async with register_webhooks(kube_client, manager), manager:
        versions = (await kube_client.get(CRD, kind.name))["spec"]["versions"]
    assert [(each["name"], each["storage"]) for each in versions] == [("v1", True), ("v2", False)]
