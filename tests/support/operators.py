"""Small objects and recorders for tests of controllers and managers."""

import asyncio
import secrets
from collections import Counter
from contextlib import asynccontextmanager

import pytest

import controllerkit as ck
from controllerkit.admission import Webhooks
from controllerkit.manager import snapshot_of
from controllerkit.testing import install, register_webhooks
from tests.support import eventually


class GadgetSpec(ck.Struct):
    size: int = 0


class GadgetStatus(ck.Struct):
    note: str | None = None
    count: int = 0
    observed_generation: int | None = None
    conditions: list[ck.Condition] = []


class Gadget(ck.Resource, api_version="controller.tests.example.com/v1"):
    spec: GadgetSpec
    status: GadgetStatus | None = None


def gadget(name, size=0, **metadata):
    return Gadget(metadata=ck.ObjectMeta(name=name, **metadata), spec=GadgetSpec(size=size))


def config_map(name, data=None, **metadata):
    metadata = {"name": name, **metadata} if name else metadata
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data or {}}


def new_kinds(count):
    """CRDs that no other test uses, by GVK."""
    group = f"g{secrets.token_hex(4)}.example.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        ck.GVK(group, "v1", f"Thing{n}"): {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"thing{n}s.{group}"},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": f"Thing{n}", "plural": f"thing{n}s"},
                "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
            },
        }
        for n in range(count)
    }


def thing(gvk, name, **fields):
    return {"apiVersion": gvk.api_version, "kind": gvk.kind, "metadata": {"name": name}, **fields}


class Runs(Counter):
    """A reconcile that counts its runs by name."""

    async def __call__(self, key):
        self[key.name] += 1


def runner_of(manager, controller=None):
    """The running parts of this controller, or of the manager's only one."""
    runners = [each.runner for each in snapshot_of(manager).controllers]
    (runner,) = [each for each in runners if controller in (None, each.reconciler)]
    return runner


def caches_of(manager):
    return list(snapshot_of(manager).clusters.hub.caches)


async def quiet(manager):
    """Wait until the caches are current and no key is queued or running. Failures may remain."""

    def idle():
        runners = (each.runner for each in snapshot_of(manager).controllers)
        return not any(runner.keys.running or len(runner.queue) for runner in runners)

    await eventually(idle)
    for cluster in snapshot_of(manager).clusters.all():
        await cluster.catch_up(patience=None)
    await asyncio.sleep(0)
    await eventually(idle)


@pytest.fixture
async def gadgets(kube_client):
    await install(kube_client, Gadget)


@pytest.fixture
def running(proxy, kube_namespace):
    """`async with running(controller) as manager`: through the proxy, in the test's namespace."""

    @asynccontextmanager
    async def run(*runnables, client=None, **options):
        options = {"name": "controllerkit", "namespaces": [kube_namespace], **options}
        async with ck.Manager(*runnables, client=client or proxy.client(), **options) as manager:
            yield manager

    return run


async def collector_has_seen(client, *objects):
    """Wait until the garbage collector knows all that exists of these objects' kinds.

    It ignores a deletion's policy for children that it has yet to see. So each object is created
    with an owner that does not exist, and is awaited to go.
    """
    nobody = {"apiVersion": "v1", "kind": "ConfigMap", "name": "nobody", "uid": "0"}
    for obj in objects:
        canary = obj | {"metadata": {"generateName": "canary-", "ownerReferences": [nobody]}}
        await ck.until_deleted(client, await client.create(canary), timeout=30)


@pytest.fixture
async def owner(kube_client, gadgets):
    return await kube_client.create(gadget("owner"))


@pytest.fixture
def operator(running):
    """`async with operator() as in_run`, where `await in_run(fn)` calls `fn(ctx)` as one run.

    The run's key is "job", or `key`. Keywords go to the manager.
    """

    @asynccontextmanager
    async def start(owns=("v1/ConfigMap", "apps/v1/Deployment", "v1/Secret"), **options):
        jobs = {}

        async def reconcile(key, ctx):
            if key.name in jobs:
                function, future = jobs.pop(key.name)
                try:
                    future.set_result(await function(ctx))
                except Exception as error:
                    future.set_exception(error)

        async def run(function, key="job"):
            jobs[key] = (function, future := asyncio.get_running_loop().create_future())
            controller.enqueue(key)
            return await future

        controller = ck.Controller(Gadget, reconcile, owns=owns)
        async with running(controller, **{"name": "op", **options}) as run.manager:
            yield run

    return start


@pytest.fixture
async def in_run(operator, gadgets):
    async with operator() as run:
        yield run


@pytest.fixture
def serving(kube_client):
    """`async with serving(*hooks)`: the API server calls them for the test's namespace."""

    @asynccontextmanager
    async def serve(*hooks):
        webhooks, namespaces = Webhooks(*hooks), [kube_client.namespace]
        async with register_webhooks(kube_client, webhooks, namespaces=namespaces), webhooks:
            yield webhooks

    return serve
