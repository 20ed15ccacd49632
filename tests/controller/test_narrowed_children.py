"""Children whose cache is narrowed, by the controller's namespace or by a selector."""

import pytest

import controllerkit as ck
from controllerkit.testing import settle
from tests.support import eventually
from tests.support.operators import Gadget, config_map, gadget

MAP = "v1/ConfigMap"
pytestmark = pytest.mark.usefixtures("gadgets")


@pytest.mark.parametrize("also_read", [False, True])
async def test_the_namespace_in_options_narrows_owns(kube_client, running, proxy, also_read):
    async def reconcile(key, ctx):
        owner = await ctx.get(Gadget, key)
        await ctx.apply(config_map("child"), owner)
        await ctx.prune(owner)

    home = kube_client.namespace
    await kube_client.create(gadget("a"))
    controller = ck.Controller(
        Gadget, reconcile, options=ck.ListOptions(home), owns=[MAP], reads=[MAP] * also_read
    )
    async with running(controller, name="shop", namespaces=None) as manager:
        await settle(manager)
        await kube_client.delete(MAP, "child")
        await ck.until(kube_client, MAP, "child", lambda child: child is not None, timeout=30)
    watched = {each.namespace for each in proxy.sent(verb="watch", resource="configmaps")}
    assert watched == {"" if also_read else home}


@pytest.mark.parametrize("labels", [{"app": "shop"}, {"app": "blog"}])
async def test_prune_raises_if_its_cache_leaves_out_a_child(kube_client, running, labels):
    outcomes = []

    async def reconcile(key, ctx):
        owner = await ctx.get(Gadget, key)
        await ctx.apply(config_map("child", labels=labels), owner)
        await ctx.create_if_missing(config_map("never-pruned"), owner)
        try:
            await ctx.prune(owner)
            outcomes.append("pruned")
        except ck.PermanentError as error:
            outcomes.append(str(error))

    await kube_client.create(gadget("a"))
    caches = [ck.CacheOptions(MAP, options=ck.ListOptions(labels="app=shop"))]
    async with running(ck.Controller(Gadget, reconcile, owns=[MAP]), name="shop", caches=caches):
        await eventually(lambda: outcomes)
    assert ("pruned" if labels["app"] == "shop" else "leaves out the child") in outcomes[0]
