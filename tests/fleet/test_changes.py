"""Clusters that change in quick succession, and work that crosses from one to another."""

import asyncio
import gc
import weakref
from urllib.parse import urlsplit

import pytest
import yaml

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap, Namespace, ResourceQuota, Secret
from controllerkit.manager import snapshot_of
from controllerkit.testing import settle
from tests.client.servers import Tunnel, tcp_server
from tests.fleet.support import OURS, Audit, fleet_of, put, states, value_of
from tests.replicas.support import STEADY
from tests.support import eventually
from tests.support.operators import config_map


@pytest.mark.parametrize("live", [False, True])
async def test_status_and_events_are_refused_for_an_object_of_another_cluster(
    kube_client, running, east, live
):
    refusals = []

    async def reconcile(key, ctx):
        quota = await ctx.on("east").get(ResourceQuota, "q", live=live)
        try:
            async with ctx.status(quota) as status:
                status.hard = {"pods": "1"}
        except ck.PermanentError as error:
            refusals.append(str(error))
        try:
            ctx.event(quota, "Seen", "by the hub")
        except ck.PermanentError as error:
            refusals.append(str(error))
        async with ctx.on("east").status(quota) as status:
            status.hard = {"pods": "2"}

    for client in (kube_client, east.admin):
        await client.create(ResourceQuota(metadata=ck.ObjectMeta(name="q")))
    await put(kube_client, "a")
    controller = ck.Controller(ConfigMap, reconcile, options=OURS)
    async with running(controller, fleet=await fleet_of(east=east)) as manager:
        await settle(manager)
    assert "the status of" in refusals[0] and "an Event on" in refusals[1]
    assert all("is in another cluster" in each for each in refusals)
    assert (await east.admin.get(ResourceQuota, "q")).status.hard == {"pods": "2"}
    assert not (await kube_client.get(ResourceQuota, "q")).status.hard
    events = await kube_client.list("events.k8s.io/v1/Event", ck.ListOptions(kube_client.namespace))
    assert events == []


@pytest.mark.parametrize("same_client", [False, True])
async def test_a_put_that_follows_a_remove_at_once_stands(running, east, same_client):
    seen, fleet, client = Audit(), ck.Fleet(), east.client()
    await fleet.put("east", client)
    async with running(seen.controller(), fleet=fleet) as manager:
        await settle(manager)
        again = client if same_client else east.client()
        await asyncio.gather(fleet.remove("east"), fleet.put("east", again))
        await put(east.admin, "a")
        await eventually(lambda: seen == [("east", "a", "")])
        await fleet.remove("east")
        await fleet.put("east", again)
        await eventually(lambda: len(seen) == 2)


async def test_keys_do_not_reach_another_server_through_two_quick_swaps(running, east, west):
    seen, fleet = [], await fleet_of(east=east)

    async def poll(key, ctx):
        seen.append((key.name, await ctx.get(ConfigMap, key) is not None))
        return ck.Requeue(0.05)

    await put(east.admin, "a")
    await put(west.admin, "b")
    async with running(ck.Controller(ConfigMap, poll, options=OURS, per_cluster=True), fleet=fleet):
        await eventually(lambda: seen)
        await fleet.put("east", east.client())
        await fleet.put("east", west.client())
        await eventually(lambda: seen.count(("b", True)) > 5)
    assert ("a", False) not in seen


async def test_waiting_keys_and_finished_tasks_outlast_a_new_address_and_user(running, east):
    started, done, fleet = [], [], await fleet_of(east=east)

    async def seed(task_ctx):
        started.append(None)

    async def plant(key, ctx):
        done.append(ctx.on("east").ensure_task("seed", seed).done)

    planter = ck.Reconciler("planter", plant)
    audit = Audit().controller()
    async with running(planter, audit, fleet=fleet) as manager:
        planter.enqueue("a")
        audit.enqueue_after("later", 3600, cluster="east")
        await eventually(lambda: any(done))
        await settle(manager)
        await fleet.put("east", east.plane.client(user="other", namespace=east.admin.namespace))
        await eventually(lambda: states(manager)["east"] == "forbidden")
        await fleet.put("east", east.plane.client(namespace=east.admin.namespace))
        await settle(manager)
        later = ck.Key(east.admin.namespace, "later")
        assert manager.explain(audit, later, cluster="east").state == "delayed"
    assert len(started) == 1 and done[-1]


async def test_finished_tasks_do_not_keep_a_cluster_that_left(running, east):
    done, fleet = [], await fleet_of(east=east)

    async def work(task_ctx):
        pass

    async def reconcile(key, ctx):
        done.append(ctx.ensure_task("work", work).done)

    await put(east.admin, "a")
    controller = ck.Controller(ConfigMap, reconcile, options=OURS, per_cluster=True)
    async with running(controller, fleet=fleet) as manager:
        await eventually(lambda: any(done))
        cluster = weakref.ref(snapshot_of(manager).clusters.members["east"])
        await fleet.remove("east")
        await settle(manager)
        gc.collect()
        assert cluster() is None


async def test_set_namespaces_waits_for_runs_in_members(running, east):
    begun, proceed = asyncio.Event(), asyncio.Event()

    async def reconcile(key, ctx):
        begun.set()
        await proceed.wait()

    await put(east.admin, "a")
    controller = ck.Controller(ConfigMap, reconcile, options=OURS, per_cluster=True)
    fleet, home = await fleet_of(east=east), east.admin.namespace
    async with running(controller, fleet=fleet, namespaces=[home]) as manager:
        await begun.wait()
        change = asyncio.create_task(manager.set_namespaces([]))
        await eventually(lambda: not east.proxy.open_watches())
        waited = not change.done()
        proceed.set()
        assert await change and waited


async def test_a_selector_is_followed_in_each_member_by_plain_functions_too(
    kube_client, running, east, west
):
    home, cleaned = east.admin.namespace, []

    def report(key, ctx):
        if (obj := ctx.get(ConfigMap, key)) is not None:
            copy = config_map(f"{ctx.cluster_name}-{key.name}", obj.data)
            ctx.hub.apply_set("report", [copy])

    def cleanup(obj, ctx):
        ctx.hub.delete_set("report")
        cleaned.append(ctx.cluster_name)

    async def reported(name):
        return await value_of(kube_client, name)

    finalizer = ck.Finalizer("example.com/report", cleanup)
    controller = ck.Controller(
        ConfigMap, report, options=OURS, per_cluster=True, finalizer=finalizer
    )
    for member in (east, west):
        await put(member.admin, "a", "1")
    fleet, selector = await fleet_of(east=east, west=west), ck.ListOptions(labels=home)
    async with running(controller, fleet=fleet, namespaces=selector) as manager:
        await east.admin.patch(Namespace, home, {"metadata": {"labels": {home: ""}}})
        await eventually(lambda: reported("east-a"))
        assert await reported("west-a") is None
        await west.admin.patch(Namespace, home, {"metadata": {"labels": {home: ""}}})
        await eventually(lambda: reported("west-a"))
        await east.admin.patch(Namespace, home, {"metadata": {"labels": {home: None}}})
        await eventually(lambda: not east.proxy.open_watches(namespace=home))
        await east.admin.delete(ConfigMap, "a")
        await eventually(lambda: cleaned == ["east"])
        assert (await reported("east-a"), await reported("west-a")) == (None, "1")
        assert states(manager) == {"east": "running", "west": "running"}


@pytest.mark.parametrize("release", [False, True])
async def test_a_stop_in_the_middle_of_a_removal_ends(running, east, release):
    async def cleanup(obj, ctx):
        pass

    await put(east.admin, "a")
    for turns in (0, 1, 3, 6, 12, 25, 50):
        seen, fleet = Audit(), await fleet_of(east=east)
        controller = seen.controller(finalizer=ck.Finalizer("example.com/audit", cleanup))
        async with running(controller, fleet=fleet, drain_timeout=3600):
            await eventually(seen.__len__)
            removal = asyncio.create_task(fleet.remove("east", release=release))
            for _ in range(turns):
                await asyncio.sleep(0)
        (outcome,) = await asyncio.gather(removal, return_exceptions=True)
        assert outcome is None or "stop" in str(outcome)
    await eventually(lambda: not east.proxy.open_watches())


async def test_the_holder_of_a_clusters_shard_releases_it_without_being_the_leader(running, east):
    async def cleanup(obj, ctx):
        pass

    seen, fleet, lease = Audit(), await fleet_of(east=east), ck.Lease("op", **STEADY)
    controller = seen.controller(finalizer=ck.Finalizer("example.com/shard", cleanup))
    await put(east.admin, "a")
    async with running(lease=lease) as leader:
        await eventually(lambda: leader.is_leader)
        shards = ck.Shards("parts", 2, **STEADY)
        async with running(controller, fleet=fleet, lease=lease, shards=shards):
            await eventually(lambda: seen)
            await fleet.remove("east", release=True)
    assert not (await east.admin.get(ConfigMap, "a")).metadata.finalizers


async def test_a_secret_is_used_once_the_cluster_that_had_its_name_is_removed(
    kube_client, running, east, west
):
    seen, fleet = Audit(), ck.Fleet(secrets=ck.ListOptions(kube_client.namespace))
    await fleet.put("one", east.client())
    await put(west.admin, "w")
    text = {"kubeconfig": west.kubeconfig().decode()}
    await kube_client.create(Secret(metadata=ck.ObjectMeta(name="one"), string_data=text))
    async with running(seen.controller(), fleet=fleet):
        await fleet.remove("one")
        await eventually(lambda: seen == [("one", "w", "")])


@pytest.mark.parametrize("allow_proxy", [False, True])
async def test_a_secret_may_name_a_proxy_only_if_the_fleet_allows_it(
    kube_client, running, west, allow_proxy
):
    seen = Audit()
    fleet = ck.Fleet(secrets=ck.ListOptions(kube_client.namespace), allow_proxy=allow_proxy)
    await put(west.admin, "w")
    config = yaml.safe_load(west.kubeconfig())
    proxy = Tunnel(urlsplit(west.proxy.server).port)
    async with tcp_server(proxy) as port:
        config["clusters"][0]["cluster"]["proxy-url"] = f"http://127.0.0.1:{port}"
        text = {"kubeconfig": yaml.safe_dump(config)}
        await kube_client.create(Secret(metadata=ck.ObjectMeta(name="one"), string_data=text))
        async with running(seen.controller(), fleet=fleet):
            if allow_proxy:
                await eventually(lambda: seen == [("one", "w", "")])
            else:
                here = ck.ListOptions(kube_client.namespace)
                [event] = await eventually(lambda: kube_client.list("v1/Event", here))
                assert "pass allow_proxy=True" in event["message"]
        assert bool(proxy.asked) == allow_proxy


async def test_a_finished_task_runs_again_when_its_cluster_is_another_server(
    kube_client, running, east, west
):
    fleet = await fleet_of(one=east)

    async def seed(task_ctx):
        await task_ctx.client.apply(config_map("seed", {"v": "sown"}))

    async def reconcile(key, ctx):
        ctx.on("one").ensure_task("seed", seed)

    await put(kube_client, "a")
    async with running(ck.Controller(ConfigMap, reconcile, options=OURS), fleet=fleet) as manager:
        await eventually(lambda: value_of(east.admin, "seed"))
        await settle(manager)
        await fleet.put("one", west.client())
        await eventually(lambda: value_of(west.admin, "seed"))


@pytest.mark.parametrize("per_cluster", [True, False])
async def test_a_member_whose_namespaces_are_forbidden_shows_so_under_a_selector(
    running, east, per_cluster
):
    home, audit = east.admin.namespace, Audit()
    await put(east.admin, "a")
    await east.admin.patch(Namespace, home, {"metadata": {"labels": {home: ""}}})
    controllers = [audit.controller()] if per_cluster else []
    fleet, selector = await fleet_of(east=east), ck.ListOptions(labels=home)
    with east.proxy.answer(403, resource="namespaces") as refusal:
        async with running(*controllers, fleet=fleet, namespaces=selector) as manager:
            await eventually(lambda: states(manager) == {"east": "forbidden"}, 10)
            assert "Namespace" in manager.health().clusters["east"].reason
            assert refusal.hits and manager.health().ready and not audit
            refusal.clear()
            await eventually(lambda: states(manager) == {"east": "running"})
            await eventually(lambda: bool(audit) is per_cluster)


@pytest.mark.parametrize("kind", [ConfigMap, Secret], ids=["cached here", "read live here"])
async def test_an_event_is_recorded_on_what_was_also_read_live_at_the_hubs_other_address(
    control_plane, kube_client, running, kind
):
    async def reconcile(key, ctx):
        obj = await ctx.get(kind, key, live=kind is Secret)
        await ctx.on("itself").get(kind, key, live=True)
        ctx.event(obj, "Seen", "at both addresses")

    await put(kube_client, "a")
    await kube_client.create(Secret(metadata=ck.ObjectMeta(name="a")))
    fleet, here = ck.Fleet(), ck.ListOptions(kube_client.namespace)
    await fleet.put("itself", control_plane.client(namespace=kube_client.namespace))
    async with running(ck.Controller(ConfigMap, reconcile, options=OURS), fleet=fleet) as manager:
        await settle(manager)
        events = await eventually(lambda: kube_client.list("events.k8s.io/v1/Event", here), 10)
    assert [each["reason"] for each in events] == ["Seen"]
