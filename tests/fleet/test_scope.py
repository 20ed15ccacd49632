"""The manager's `namespaces`, and that a list says where, hold in each cluster of a fleet."""

import asyncio

import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap, Secret
from tests.fleet.support import OURS, fleet_of, put


@pytest.mark.parametrize("per_cluster", [False, True])
async def test_another_clusters_context_keeps_to_the_scope(kube_client, running, east, per_cluster):
    here, contexts, done = kube_client.namespace, asyncio.Queue(), asyncio.Event()
    own, other = (east.admin, kube_client) if per_cluster else (kube_client, east.admin)
    outside = ck.ObjectMeta(namespace="kube-system", name=here)
    await other.create(Secret(metadata=outside))
    await other.create(Secret(metadata=ck.ObjectMeta(name="ours")))
    await put(own, "a")

    async def reconcile(key, ctx):
        contexts.put_nowait(ctx.hub if per_cluster else ctx.on("east"))
        await done.wait()

    controller = ck.Controller(ConfigMap, reconcile, options=OURS, per_cluster=per_cluster)
    fleet = await fleet_of(east=east)
    async with running(controller, fleet=fleet, namespaces=[here, "kube-public"]):
        try:
            ctx = await contexts.get()
            for live in (False, True):
                with pytest.raises(ck.PermanentError, match="must say where"):
                    await ctx.list(Secret, live=live)
                found = await ctx.list(Secret, ck.ListOptions(ck.ALL_NAMESPACES), live=live)
                assert list(map(ck.Key.of, found)) == [(here, "ours")]
                with pytest.raises(ck.PermanentError, match="outside"):
                    await ctx.get(Secret, ck.Key("kube-system", here), live=live)
            for write in (ctx.apply, ctx.create_if_missing):
                with pytest.raises(ck.PermanentError, match="outside"):
                    await write(ConfigMap(metadata=outside))
        finally:
            done.set()
    await other.delete(Secret, ck.Key("kube-system", here))
