"""Reads, writes and their errors, against the real API server."""

import asyncio
import contextlib
import uuid
from functools import partial

import pytest
from structlog.testing import capture_logs

from controllerkit.client import MAX_DEPTH
from controllerkit.errors import (
    AlreadyExists,
    ApiError,
    Conflict,
    DecodeError,
    FieldConflict,
    Forbidden,
    Invalid,
    KindNotServed,
    NotFound,
)
from controllerkit.objects import Key, ListOptions, ObjectMeta, Resource, Struct, crd
from controllerkit.testing import install
from tests.client.servers import b64, config_map
from tests.support import eventually

MAPS = "v1/ConfigMap"


class Map(Resource, api_version="v1", kind="ConfigMap"):
    data: dict[str, str] | None = None


class Port(Struct):
    name: str
    port: int


class ServiceSpec(Struct):
    ports: list[Port]


class Service(Resource, api_version="v1"):
    spec: ServiceSpec


def widgets():
    """A definition in a group of its own, whose objects may hold anything, and its kind."""

    class Widget(Resource, api_version=f"g{uuid.uuid4().hex[:8]}.example.com/v1"):
        spec: dict | None = None

    definition = crd(Widget)
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    definition["spec"]["versions"][0]["schema"] = {"openAPIV3Schema": schema}
    return definition, Widget


async def test_class_in_gives_instance_out_and_text_gives_dicts(kube_client, kube_namespace):
    made = await kube_client.create(Map(metadata=ObjectMeta(name="a"), data={"k": "1"}))
    assert (made.metadata.namespace, made.data) == (kube_namespace, {"k": "1"})
    assert await kube_client.get(Map, "a") == made
    assert (await kube_client.get("cm", Key(kube_namespace, "a")))["data"] == {"k": "1"}
    made.data = {"k": "2"}
    assert (await kube_client.update(made)).data == {"k": "2"}
    [item] = await kube_client.list(MAPS, ListOptions(kube_namespace, fields="metadata.name=a"))
    assert (item["apiVersion"], item["kind"], item["data"]) == ("v1", "ConfigMap", {"k": "2"})
    assert await kube_client.delete(Map, "a") is True
    assert await kube_client.delete(Map, "a") is False
    assert await kube_client.get(Map, "a") is None
    assert await kube_client.get(Map, Key("no-such-namespace", "a")) is None


async def test_server_may_generate_the_name(kube_client):
    made = await kube_client.create(Map(metadata=ObjectMeta(generate_name="job-")))
    assert made.metadata.name.startswith("job-")


async def test_cluster_scoped_kind_ignores_namespaces_and_any_name_stays_a_name(kube_client):
    name = f"a:b c?watch=1#é&{uuid.uuid4()}"
    role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole"}
    await kube_client.apply(role | {"metadata": {"name": name}})
    assert (await kube_client.get("clusterroles", name))["metadata"]["name"] == name
    options = ListOptions("default", fields={"metadata.name": name})
    assert len(await kube_client.list("clusterroles", options)) == 1
    assert await kube_client.delete("clusterroles", Key("default", name))


async def test_wrong_arguments_send_nothing(client, proxy):
    for error, call in [
        (ValueError, client.get(MAPS, "kube-system/x")),
        (ValueError, client.delete(MAPS, "")),
        (ValueError, client.delete(MAPS, "..")),
        (ValueError, client.delete(MAPS, "x", propagation="now")),
        (ValueError, client.apply(config_map("../secrets/x"))),
        (ValueError, client.update(config_map(""))),
        (ValueError, client.create(config_map("x", k="\ud800"))),
        (ValueError, client.patch(MAPS, "x", {}, type="apply")),
        (TypeError, client.patch(MAPS, "x", {}, type="json")),
        (TypeError, client.patch(MAPS, "x", "{}")),
        (TypeError, client.list(MAPS, "app=web")),
        (TypeError, client.get(42, "x")),
        (TypeError, client.create(config_map("x") | {"metadata": "x"})),
    ]:
        with pytest.raises(error):
            await call
    assert not proxy.requests


async def test_three_kinds_of_409_are_told_apart(kube_client):
    first = await kube_client.apply(config_map("a", k="1"))
    with pytest.raises(AlreadyExists):
        await kube_client.create(config_map("a"))
    with pytest.raises(FieldConflict, match=r"controllerkit.*\.data\.k"):
        await kube_client.apply(config_map("a", k="2"), field_manager="other & co")
    taken = await kube_client.apply(config_map("a", k="2"), True, field_manager="other & co")
    assert [entry["manager"] for entry in taken["metadata"]["managedFields"]] == ["other & co"]
    with pytest.raises(Conflict) as caught:
        await kube_client.update(first)
    assert (caught.value.status, caught.value.reason) == (409, "Conflict")


async def test_refusals_have_their_classes(kube_client):
    with pytest.raises(Invalid, match='cannot create configmaps "A_B" in namespace'):
        await kube_client.create(config_map("A_B"))
    with pytest.raises(Invalid):
        await kube_client.apply(config_map("a") | {"dta": {}})
    with pytest.raises(NotFound):
        await kube_client.patch(MAPS, "gone", {})
    with pytest.raises(NotFound):
        await kube_client.update(Map(metadata=ObjectMeta(name="gone")))
    with pytest.raises(NotFound, match="nowhere"):
        await kube_client.create(Map(metadata=ObjectMeta(name="a", namespace="nowhere")))


async def test_forbidden_names_verb_resource_and_namespace(control_plane):
    since = ListOptions(resource_version="1")
    async with control_plane.client(user="nobody", namespace="shop") as client:
        for doing, call in [
            ('list secrets in namespace "shop"', client.list("secrets", ListOptions("shop"))),
            ("watch deployments.apps in all namespaces", anext(client.watch("deploy", since))),
            ('get nodes "n"', client.get("nodes", "n")),
            ('delete pods "p" in namespace "shop"', client.delete("pods", "p")),
        ]:
            with pytest.raises(Forbidden, match=f'^cannot {doing}: .*"nobody"'):
                await call


async def test_secret_data_never_reaches_an_error(kube_client):
    stored, sent = b64(b"the stored password"), "the sent password!"
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"}}
    await kube_client.create(secret | {"data": {"old": stored}})
    for call in [
        kube_client.patch("secrets", "s", {"data": {"new": sent}}),
        kube_client.patch("secrets", "s", {"data": {"new": sent}}, "strategic"),
        kube_client.patch(
            "secrets", "s", [{"op": "add", "path": "/data/n", "value": sent}], "json"
        ),
        kube_client.patch("secrets", "s", [{"op": "add", "path": "/type", "value": 1}], "json"),
        kube_client.apply(secret | {"stringData": {"pin": 987654}}),
        kube_client.apply(secret | {"stringData": [sent]}),
        kube_client.update(secret | {"stringData": {"pin": 987654}}),
    ]:
        with pytest.raises(Invalid) as caught:
            await call
        shown = f"{caught.value!r} {caught.value.details}"
        assert not [part for part in (stored, sent, "987654") if part in shown], shown


async def test_apply_keeps_every_character_and_takes_what_was_read(kube_client):
    codes = [*range(0x100), 0x2028, 0x2029, 0xFEFF, 0xFFFD, 0xFFFE, 0xFFFF, 0x1F600, 0x10FFFF]
    data = {"all": "".join(map(chr, codes)), "del": "\x7f", "nel": "a \x85 b", "slash": "\\\x80/"}
    applied = await kube_client.apply(config_map("a", **data))
    assert applied["data"] == data
    assert applied["metadata"]["managedFields"]
    assert await kube_client.apply(applied) == applied


async def test_update_keeps_the_fields_that_the_class_does_not_know(kube_client):
    ports = [{"name": "a", "port": 1, "targetPort": 11}, {"name": "b", "port": 2, "targetPort": 22}]
    spec = {"ports": ports, "selector": {"app": "web"}, "clusterIP": "None"}
    await kube_client.create(
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "s"}, "spec": spec}
    )
    service = await kube_client.get(Service, "s")
    service.spec.ports.reverse()
    service.spec.ports[0].port = 3
    await kube_client.update(service)
    stored = (await kube_client.get("svc", "s"))["spec"]
    assert stored["selector"] == {"app": "web"}
    assert [(port["port"], port["targetPort"]) for port in stored["ports"]] == [(3, 22), (1, 11)]
    with pytest.raises(Conflict):
        await kube_client.update(service)


async def test_patches_of_each_type_and_of_subresources(kube_client):
    class Controller(Resource, api_version="v1", kind="ReplicationController"):
        spec: dict
        status: dict | None = None

    containers = [{"name": "a", "image": "a"}]
    template = {"metadata": {"labels": {"a": "b"}}, "spec": {"containers": containers}}
    spec = {"replicas": 0, "template": template, "minReadySeconds": 1}
    await kube_client.create(Controller(metadata=ObjectMeta(name="c"), spec=spec))

    async def patch(*arguments):
        return await kube_client.patch(Controller, "c", *arguments)

    assert "minReadySeconds" not in (await patch({"spec": {"minReadySeconds": None}})).spec
    step = {"op": "add", "path": "/spec/minReadySeconds", "value": 2}
    assert (await patch([step], "json")).spec["minReadySeconds"] == 2
    more = {"spec": {"template": {"spec": {"containers": [{"name": "b", "image": "b"}]}}}}
    assert len((await patch(more, "strategic")).spec["template"]["spec"]["containers"]) == 2
    assert (await patch({"status": {"replicas": 7}}, "merge", "status")).status["replicas"] == 7
    scaled = await patch({"spec": {"replicas": 0}}, "merge", "scale")
    assert "template" in scaled.spec
    scaled.metadata.resource_version, scaled.status = None, {"replicas": 8}
    assert (await kube_client.update(scaled, subresource="status")).status["replicas"] == 8
    with pytest.raises(KindNotServed, match='configmaps has no subresource "status"'):
        await kube_client.patch(MAPS, "c", {}, subresource="status")


async def test_dry_runs_change_nothing(kube_client):
    before = await kube_client.create(config_map("a", k="1"))
    assert await kube_client.create(config_map("b"), dry_run=True)
    for call in (kube_client.update, kube_client.apply):
        assert (await call(config_map("a", k="1", n="2"), dry_run=True))["data"]["n"] == "2"
    assert "data" not in await kube_client.patch(MAPS, "a", {"data": None}, dry_run=True)
    assert await kube_client.delete(MAPS, "a", dry_run=True)
    assert await kube_client.delete(MAPS, "a", propagation="Orphan", dry_run=True)
    assert [await kube_client.get(MAPS, name) for name in "ab"] == [before, None]


async def test_delete_honours_preconditions(client, proxy):
    meta = (await client.create(config_map("a")))["metadata"]
    for wrong in ({"uid": str(uuid.uuid4())}, {"resource_version": "1"}):
        with pytest.raises(Conflict):
            await client.delete(MAPS, "a", **wrong)
    assert await client.delete(MAPS, "a", uid=meta["uid"], propagation="Background", grace_period=0)
    assert proxy.requests[-1].body == {
        "preconditions": {"uid": meta["uid"]},
        "propagationPolicy": "Background",
        "gracePeriodSeconds": 0,
    }


async def test_list_reads_all_pages_and_starts_over_if_its_token_expires(client, proxy):
    for name in "abcde":
        await client.create(Map(metadata=ObjectMeta(name=name, labels={"in": "yes"})))
    options = ListOptions(client.namespace, labels="in in (yes)", limit=2)
    page = await client.list_page(Map, options)
    assert (len(page.items), bool(page.continue_token)) == (2, True)
    pinned = options.replace(
        resource_version=page.resource_version, raw={"resourceVersionMatch": "Exact"}
    )
    with proxy.answer(410, times=1, where=lambda request: "continue" in request.query) as fault:
        assert [item.metadata.name for item in await client.list(Map, pinned)] == list("abcde")
    assert fault.hits == 1
    with (
        proxy.answer(410, where=lambda request: "continue" in request.query),
        pytest.raises(ApiError, match="410"),
    ):
        await client.list(Map, options)


async def test_object_that_does_not_fit_is_named_with_its_field(kube_client, kube_namespace):
    class Numbers(Resource, api_version="v1", kind="ConfigMap"):
        data: dict[str, int] | None = None

    await kube_client.create(config_map("odd", k="private"))
    with pytest.raises(DecodeError, match=rf'"{kube_namespace}/odd".*\$\.data') as caught:
        await kube_client.list(Numbers, ListOptions(kube_namespace, fields="metadata.name=odd"))
    assert "private" not in str(caught.value)


async def test_servers_warning_is_logged_once(kube_client):
    with capture_logs() as logs:
        for name in "ab":
            path = f"/api/v1/namespaces/{kube_client.namespace}/configmaps"
            await kube_client.raw.request("POST", path, body=config_map(name) | {"dta": {}})
    assert [line["warning"] for line in logs] == ['unknown field "dta"']


async def test_kind_is_served_from_its_install_to_its_removal(kube_client, control_plane):
    definition, Widget = widgets()
    name = definition["metadata"]["name"]
    for kind in (Widget, name):
        with pytest.raises(KindNotServed):
            await kube_client.resolve(kind)
    async with control_plane.client() as installer:
        await install(installer, definition)
    made = await kube_client.create(Widget(metadata=ObjectMeta(name="w")))
    resource = await kube_client.resolve(Widget)
    assert (resource.plural, resource.scope) == ("widgets", "Namespaced")

    options = ListOptions(resource_version=made.metadata.resource_version)
    async with contextlib.aclosing(kube_client.watch(Widget, options)) as events:
        await kube_client.patch(Widget, "w", {"spec": {"a": 1}})
        assert (await anext(events)).type == "MODIFIED"
        assert await kube_client.resolve(name) == resource
        await kube_client.delete("crd", name)
        assert [event.type async for event in events] == ["DELETED"]

    async def gone():
        [outcome] = await asyncio.gather(kube_client.get(Widget, "w"), return_exceptions=True)
        return isinstance(outcome, KindNotServed)

    await eventually(gone)
    for call in (
        kube_client.raw.list(resource, ListOptions()),
        kube_client.raw.watch(resource, ListOptions(), timeout_seconds=1).__aenter__(),
        kube_client.create(Widget(metadata=ObjectMeta(name="w"))),
        kube_client.delete(name, "w"),
    ):
        with pytest.raises(KindNotServed):
            await call


async def test_too_deep_object_holds_back_no_other(kube_client, kube_namespace):
    definition, Widget = widgets()
    await install(kube_client, definition)
    resource, options = await kube_client.resolve(Widget), ListOptions(kube_namespace)
    nested = []
    for _ in range(MAX_DEPTH - 3):
        nested = [nested]
    fine = await kube_client.create(Widget(metadata=ObjectMeta(name="fine"), spec={"a": nested}))
    assert (await kube_client.update(fine)).spec == {"a": nested}

    head = f'"apiVersion":"{Widget.api_version}","kind":"Widget","metadata":{{"name":"deep"}}'
    await kube_client.raw.request(
        "POST",
        f"/apis/{Widget.api_version}/namespaces/{kube_namespace}/widgets",
        body=f'{{{head},"spec":{{"a":{"[" * 9000}{"]" * 9000}}}}}'.encode(),
    )
    assert len((await kube_client.raw.list(resource, options)).items) == 2
    options = options.replace(resource_version=fine.metadata.resource_version)
    await kube_client.delete(Widget, "fine")
    events = []
    async with kube_client.raw.watch(resource, options, timeout_seconds=60) as batches:
        while len(events) < 2:
            events += [event.type for event in await anext(batches) if event.type != "BOOKMARK"]
    assert events == ["ADDED", "DELETED"]
    assert await kube_client.delete(Widget, "deep")


@pytest.mark.parametrize("kind", ["batch/v1/Job", "v1/ReplicationController"])
async def test_delete_takes_the_pods_along_unless_told_to_orphan(kube_client, kind):
    version, _, name = kind.rpartition("/")
    pod = {"containers": [{"name": "a", "image": "a"}]}
    pod["restartPolicy"] = "Never" if name == "Job" else "Always"

    async def owners(app):
        options = ListOptions(kube_client.namespace, labels={"app": app})
        pods = await kube_client.list("v1/Pod", options)
        return [len(each["metadata"].get("ownerReferences", ())) for each in pods]

    async def has(app, expected):
        return await owners(app) == expected

    for app, propagation, left in (("a", None, []), ("b", "Orphan", [0])):
        spec = {"template": {"metadata": {"labels": {"app": app}}, "spec": pod}}
        start = {"apiVersion": version, "kind": name, "metadata": {"name": app}}
        await kube_client.create(start | {"spec": spec})
        await eventually(partial(has, app, [1]))
        await kube_client.delete(kind, app, propagation=propagation)
        await eventually(partial(has, app, left))
