"""A kind without the status subresource, where each write of the status is a new generation."""

import json

import pytest

import controllerkit as ck
from controllerkit.testing import install, settle
from tests.support.operators import new_kinds, thing


@pytest.mark.parametrize("blocks", [["Ready"], ["Ready", "Other"]])
@pytest.mark.parametrize("status", [{}, {"observedGeneration": 0}])
async def test_a_status_does_not_chase_the_generation_that_it_raises(
    kube_client, running, proxy, blocks, status
):
    [(kind, crd)] = new_kinds(1).items()
    await install(kube_client, crd)
    await kube_client.create(thing(kind, "a", status=status))

    async def reconcile(key, ctx):
        obj = await ctx.get(kind, key)
        for condition in blocks:
            async with ctx.status(obj, condition=condition):
                pass

    async with running(ck.Controller(kind, reconcile)) as manager:
        await settle(manager, timeout=5)
        await kube_client.patch(kind, "a", {"spec": {"size": 2}})
        await settle(manager, timeout=5)
    stored = await kube_client.get(kind, "a")
    assert len(proxy.sent(verb="patch")) <= len(blocks) + 2
    assert [each["type"] for each in stored["status"]["conditions"]] == blocks
    assert ck.readiness(stored)
    if status:
        assert stored["status"]["observedGeneration"] == stored["metadata"]["generation"]


async def test_a_refused_status_names_the_rule_that_allows_it(control_plane, kube_client):
    [(kind, crd)] = new_kinds(1).items()
    await install(kube_client, crd)
    await kube_client.create(thing(kind, "a"))

    async def reconcile(key, ctx):
        async with ctx.status(await ctx.get(kind, key)) as status:
            status["seen"] = True

    async def run(rules):
        controller = ck.Controller(kind, reconcile, rbac=rules, max_retries=0)
        manager = ck.Manager(controller, namespaces=[kube_client.namespace])
        async with control_plane.client_for(manager), manager:
            await settle(manager)

    with pytest.raises(ck.Forbidden, match="no status subresource") as refused:
        await run([])
    await run(json.loads(str(refused.value).split("rbac=")[1]))
    assert (await kube_client.get(kind, "a"))["status"] == {"seen": True}
