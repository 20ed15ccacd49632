"""Hooks as the real API server calls them."""

import asyncio
import contextlib
import threading

import pytest
from kubernetes_asyncio.client import V1ConfigMap
from structlog.testing import capture_logs

from controllerkit.admission import Deny, Mutator, Validator
from controllerkit.errors import ApiError, Forbidden
from controllerkit.kinds.core.v1 import ConfigMap
from controllerkit.manager import Lease, Manager
from controllerkit.objects import Key, Resource, Struct, to_dict
from tests.support import eventually

MAP = "v1/ConfigMap"


class Port(Struct):
    port: int


class PartialSpec(Struct):
    ports: list[Port]
    publish_not_ready_addresses: bool = True


class PartialService(Resource, api_version="v1", kind="Service"):
    spec: PartialSpec


def config_map(name="a", labels=None, **data):
    metadata = {"name": name, "labels": labels or {}}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def refuse(old, new, request):
    raise Deny("refused")


@pytest.fixture
async def admit(webhooks, authority, kube_client, kube_namespace):
    """Serves hooks, and returns once the API server calls them."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(*hooks, running=lambda server: server):
            # The server takes a moment to see a configuration. Each gets a hook that shows it has.
            sorts = {type(hook) for hook in hooks}
            probes = [sort(MAP, refuse, name="probe", labels=sort.verb) for sort in sorts]
            server = webhooks(*probes, *hooks)
            await stack.enter_async_context(running(server))
            kinds = {hook.kind: await kube_client.resolve(hook.kind) for hook in (*probes, *hooks)}
            address = {"url": f"https://127.0.0.1:{server.port}", "caBundle": authority.bundle}
            for each in server.configurations(
                kube_namespace, address, resolve=kinds.__getitem__, namespaces=[kube_namespace]
            ):
                await kube_client.create(each)
                kind = f"{each['apiVersion']}/{each['kind']}"
                stack.push_async_callback(kube_client.delete, kind, kube_namespace)
            for sort in sorts:
                await eventually(lambda verb=sort.verb: probed(verb))

        async def probed(verb):
            try:
                await kube_client.create(config_map("probe", {verb: ""}), dry_run=True)
            except Forbidden as error:
                return "refused" in str(error)
            return False

        yield start


async def test_a_validator_sees_the_old_and_new_object_and_may_deny(admit, kube_client):
    seen = []

    async def frozen(old, new, request):
        seen.append((old and old.data, new and new.data, request.operation, request.dry_run))
        assert request.key == Key(kube_client.namespace, "a")
        assert "system:authenticated" in request.user.groups
        if old is not None:
            raise Deny("a is frozen ❄")

    operations = ["CREATE", "UPDATE", "DELETE"]
    await admit(Validator(ConfigMap, frozen, operations=operations, labels="frozen"))
    await kube_client.create(config_map("other"))
    for dry_run in (True, False):
        await kube_client.create(config_map(labels={"frozen": ""}, n="1"), dry_run=dry_run)
    with pytest.raises(Forbidden, match="a is frozen ❄"):
        await kube_client.patch(MAP, "a", {"data": {"n": "2"}})
    with pytest.raises(Forbidden, match="a is frozen"):
        await kube_client.delete(MAP, "a")
    assert seen == [
        (None, {"n": "1"}, "CREATE", True),
        (None, {"n": "1"}, "CREATE", False),
        ({"n": "1"}, {"n": "2"}, "UPDATE", False),
        ({"n": "1"}, None, "DELETE", False),
    ]


@pytest.mark.parametrize("kind", [ConfigMap, V1ConfigMap, MAP, "configmaps"])
async def test_a_mutators_edits_are_stored(admit, kube_client, kind):
    def edit(old, new, request):
        assert threading.current_thread() is not threading.main_thread()
        plain = isinstance(new, dict)
        (new["metadata"]["labels"] if plain else new.metadata.labels)["example.com/by"] = "hook"
        data = new["data"] if plain else new.data
        data["face"] = data.pop("old") + "😀"

    await admit(Mutator(kind, edit, labels="edit"))
    stored = await kube_client.create(config_map(labels={"edit": ""}, old="x", kept="y"))
    assert stored["metadata"]["labels"] == {"edit": "", "example.com/by": "hook"}
    assert stored["data"] == {"face": "x😀", "kept": "y"}


async def test_a_mutator_changes_nothing_that_it_did_not_edit(admit, kube_client):
    async def edit(old, new, request):
        new.spec.ports.reverse()
        new.spec.ports[0].port = 8443

    await admit(Mutator(PartialService, edit))
    ports = [{"name": "http", "port": 80}, {"name": "tls", "port": 443, "targetPort": 9}]
    spec = {"ports": ports, "selector": {"app": "a"}, "clusterIP": "None"}
    body = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "a"}, "spec": spec}
    stored = (await kube_client.create(body))["spec"]
    ports = [(each["name"], each["port"], each["targetPort"]) for each in stored["ports"]]
    assert ports == [("tls", 8443, 9), ("http", 80, 80)]
    assert stored["selector"] == {"app": "a"}
    assert "publishNotReadyAddresses" not in stored


async def test_kubectl_shows_warnings(admit, control_plane, kube_namespace):
    async def warn(old, new, request):
        request.warn("size is\nignored")

    await admit(Validator(MAP, warn))
    process = await asyncio.create_subprocess_exec(
        *(control_plane.kubectl, "--kubeconfig", control_plane.kubeconfig),
        *("create", "configmap", "a", "-n", kube_namespace),
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
    )
    assert b"Warning: size is ignored\n" in (await process.communicate())[1]
    assert process.returncode == 0


@pytest.mark.parametrize("error", [KeyError, TimeoutError, asyncio.CancelledError])
async def test_a_hook_that_raises_denies_and_only_the_log_says_why(admit, kube_client, error):
    async def broken(old, new, request):
        raise error("inner detail")

    await admit(Validator(MAP, broken, labels="try", failure_policy="Ignore"))
    with capture_logs() as logs, pytest.raises(ApiError, match="denied the request") as caught:
        await kube_client.create(config_map(labels={"try": ""}, password="hunter2"))
    assert "inner detail" not in str(caught.value)
    assert "Traceback" not in str(caught.value)
    assert any("inner detail" in line.get("exception", "") for line in logs)
    assert "hunter2" not in str(logs)
    assert await kube_client.get(MAP, "a") is None


async def test_the_largest_object_fits_in_a_review(admit, kube_client):
    sizes = []

    async def measure(old, new, request):
        sizes.append(len(to_dict(new)["data"]["text"]))

    await admit(Validator(ConfigMap, measure, labels="big"))
    await kube_client.create(config_map(labels={"big": ""}, text="<" * 1_000_000))
    await kube_client.patch(MAP, "a", {"data": {"more": "x"}})
    await kube_client.delete(MAP, "a")
    assert sizes == [1_000_000] * 2


async def test_a_manager_serves_webhooks(admit, kube_client):
    hook = Validator(MAP, refuse, labels="try")
    await admit(hook, running=lambda server: Manager(server, client=kube_client))
    with pytest.raises(Forbidden, match="refused"):
        await kube_client.create(config_map(labels={"try": ""}))


async def test_a_standby_serves_webhooks(admit, kube_client, control_plane, kube_namespace):
    held = {"holderIdentity": "other", "leaseDurationSeconds": 3600}
    lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "op"}}
    await kube_client.create({**lease, "spec": held})
    managers = []

    def standby(server):
        client = control_plane.client(namespace=kube_namespace)
        managers.append(Manager(server, client=client, lease=Lease("op")))
        return managers[0]

    await admit(Validator(MAP, refuse, labels="try"), running=standby)
    with pytest.raises(Forbidden, match="refused"):
        await kube_client.create(config_map(labels={"try": ""}))
    assert not managers[0].is_leader
