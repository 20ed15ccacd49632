"""What a run on the hub gets from a cluster that leaves the fleet while the run is using it."""

import asyncio

import pytest
from kubernetes_asyncio.client import CoreV1Api

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap
from tests.fleet.support import OURS, fleet_of, put
from tests.support import eventually
from tests.support.operators import config_map


async def first_line(client):
    return await anext(client.logs("pod"))


async def until(client, waiting):
    await ck.until(client, ConfigMap, "b", lambda _: waiting.set())


async def until_deleted(client, waiting):
    await ck.until_deleted(client, await client.get(ConfigMap, "b"), lambda _: waiting.set())


async def changes(client, waiting):
    async with ck.changes(client, ConfigMap, ck.ListOptions(client.namespace)) as stream:
        async for _ in stream:
            waiting.set()


async def outcomes_of_a_removal(kube_client, running, east, use):
    """Remove the cluster once `use(ctx, ready, removed)` sets `ready`, and return its results."""
    fleet, ready, removed, outcomes = (
        await fleet_of(east=east),
        asyncio.Event(),
        asyncio.Event(),
        [],
    )

    async def reconcile(key, ctx):
        if not outcomes:
            outcomes.extend(await use(ctx.on("east"), ready, removed))

    async with running(ck.Controller(ConfigMap, reconcile, options=OURS), fleet=fleet) as manager:
        await eventually(lambda: manager.health().clusters["east"].state == "running")
        await put(kube_client, "a")
        await eventually(ready.is_set)
        await fleet.remove("east")
        removed.set()
        return await eventually(lambda: outcomes)


async def test_every_later_call_raises_unreachable(kube_client, running, east):
    async def use(there, ready, removed):
        await there.get(ConfigMap, "b")
        ready.set()
        await removed.wait()
        client = there.client
        return await asyncio.gather(
            there.get(ConfigMap, "b"),
            there.list(ConfigMap),
            there.apply(config_map("b", {})),
            client.get(ConfigMap, "b"),
            client.kinds(),
            client.exec("pod", ["true"]),
            first_line(client),
            client.api(CoreV1Api).delete_namespaced_config_map("b", east.admin.namespace),
            until(client, ready),
            return_exceptions=True,
        )

    outcomes = await outcomes_of_a_removal(kube_client, running, east, use)
    assert [type(outcome) for outcome in outcomes] == [ck.Unreachable] * 9


@pytest.mark.parametrize("wait", [until, until_deleted, changes])
async def test_a_wait_or_a_stream_ends_with_its_cluster(kube_client, running, east, wait):
    def use(there, ready, removed):
        return asyncio.gather(wait(there.client, ready), return_exceptions=True)

    await put(east.admin, "b")
    (error,) = await outcomes_of_a_removal(kube_client, running, east, use)
    assert isinstance(error, ck.Unreachable)
    assert "it has left the fleet" in str(error)
