import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap, Pod, Secret
from controllerkit.testing import install, settle


class SiteStatus(ck.Struct):
    phase: str = ""


class Site(ck.Resource, api_version="grants.example.com/v1"):
    pages: list[str]
    status: SiteStatus | None = None


async def test_the_generated_rbac_is_enough_for_all_that_a_context_does(
    control_plane, kube_client, kube_namespace
):
    async def reconcile(key, ctx):
        if (site := await ctx.get(Site, key)) is None:
            return
        async with ctx.status(site) as status:
            await ctx.get(Secret, "absent", live=True)
            for page in site.pages:
                await ctx.apply(ConfigMap(metadata=ck.ObjectMeta(name=page)), owner=site)
            await ctx.prune(site)
            ctx.event(site, "Built", "the pages are there")
            status.phase = "built"

    async def cleanup(site, ctx):
        return None

    finalizer = ck.Finalizer("example.com/cleanup", cleanup)
    sites = ck.Controller(Site, reconcile, owns=[ConfigMap], reads=[Secret], finalizer=finalizer)
    manager = ck.Manager(sites, name="sites", namespaces=[kube_namespace])
    here = ck.ListOptions(namespace=kube_namespace)
    await install(kube_client, Site)
    async with control_plane.client_for(manager) as client, manager:
        await kube_client.create(Site(metadata=ck.ObjectMeta(name="s"), pages=["a", "b"]))
        await settle(manager, timeout=30)
        await kube_client.patch(Site, "s", {"pages": ["b"]})
        await settle(manager, timeout=30)
        assert [c.metadata.name for c in await kube_client.list(ConfigMap, here)] == ["b"]
        assert (await kube_client.get(Site, "s")).status.phase == "built"
        [event] = await kube_client.list("events.k8s.io/v1/Event", here)
        assert event["series"]["count"] > 1
        await kube_client.delete(Site, "s")
        await settle(manager, timeout=30)
        assert await kube_client.get(Site, "s") is None

        for beyond in (
            client.list(Pod, here),
            client.list(Secret),
            manager.client.create(Secret(metadata=ck.ObjectMeta(name="x"))),
            client.delete(Site, "s"),
        ):
            with pytest.raises(ck.Forbidden):
                await beyond


async def test_a_granted_user_has_the_rights_of_the_builders_kinds(control_plane, kube_namespace):
    builder = ck.per_kind(lambda gvk: ck.Controller(gvk, print))
    manager = ck.Manager(builder=builder, namespaces=[kube_namespace])
    user = await control_plane.grant(manager, kinds=["pods"])
    here = ck.ListOptions(namespace=kube_namespace)
    async with ck.Client(control_plane.kubeconfig_for(user)) as client:
        assert await client.list(Pod, here) == []
        with pytest.raises(ck.Forbidden):
            await client.list(Secret, here)


async def test_a_running_manager_cannot_change_its_client(control_plane):
    async with ck.Manager() as manager:
        with pytest.raises(RuntimeError, match=r"enter client_for\(manager\) first"):
            await control_plane.client_for(manager).__aenter__()


async def test_the_start_check_is_no_write_to_a_proxy(proxy, kube_namespace):
    manager = ck.Manager(ck.Controller(Pod, print), namespaces=[kube_namespace])
    async with proxy.client_for(manager) as client:
        with proxy.no_writes():
            async with manager:
                assert proxy.sent(resource="selfsubjectrulesreviews")
                assert proxy.open_watches(resource="pods")
        with pytest.raises(ck.Forbidden):
            await client.list(Pod)


@pytest.mark.parametrize("replicas", [{"lease": ck.Lease("op")}, {"shards": ck.Shards("op", 4)}])
async def test_settle_waits_for_what_a_replica_takes_with_its_generated_rights(
    control_plane, kube_client, kube_namespace, replicas
):
    seen = []
    await kube_client.create(Secret(metadata=ck.ObjectMeta(name="a")))
    secrets = ck.Controller(Secret, seen.append)
    manager = ck.Manager(secrets, namespaces=[kube_namespace], **replicas)
    async with control_plane.client_for(manager), manager:
        await settle(manager, timeout=30)
        assert seen == [ck.Key(kube_namespace, "a")]
