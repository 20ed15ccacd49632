"""A set beside a controller's children, and beside its own record."""

import pytest

import controllerkit as ck
from controllerkit.testing import settle
from tests.sets.support import PRUNE, manifest, names, settings, stored
from tests.support.operators import Gadget, gadget


@pytest.mark.usefixtures("gadgets")
async def test_prune_leaves_a_sets_objects_to_their_set(kube_client, running, proxy):
    owner = await kube_client.create(gadget("a"))
    reference = {"apiVersion": Gadget.api_version, "kind": "Gadget", "name": "a"}
    reference |= {"uid": owner.metadata.uid, "controller": True}

    async def reconcile(key, ctx):
        await ctx.apply(settings("child"), owner)
        await ctx.prune(owner)
        await ctx.apply_set("app", [settings("member", ownerReferences=[reference])], orphan=True)

    async with running(ck.Controller(Gadget, reconcile, owns=["v1/ConfigMap"])) as manager:
        await settle(manager, timeout=5)
    assert not proxy.sent(verb="delete")


async def test_the_namespace_of_the_record_stays_while_the_set_has_objects(client):
    home = f"{client.namespace}-record"
    namespace = manifest("Namespace", home, {"annotations": {PRUNE: "enabled"}})
    await ck.apply_set(client, "app", [namespace, settings("a")], record_namespace=home)
    await ck.apply_set(client, "app", [settings("a")], record_namespace=home)
    assert "deletionTimestamp" not in (await stored(client, namespace))["metadata"]
    result = await ck.delete_set(client, "app", record_namespace=home, timeout=60)
    assert names(result.pruned) == ["a", home]
