"""A hub and the clusters of its fleet, which join, leave and go silent."""

import asyncio
import gc

import psutil
import pytest
from structlog.testing import capture_logs

import controllerkit as ck
from controllerkit.cluster import Cluster
from controllerkit.kinds.core.v1 import ConfigMap, Secret
from controllerkit.testing import settle
from controllerkit.watch import Cache
from tests.fleet.support import OURS, Audit, Placer, fleet_of, put, states, value_of
from tests.support import eventually
from tests.support.operators import config_map


def holds(member, name, value):
    async def check():
        return await value_of(member.admin, name) == value

    return eventually(check)


async def test_a_change_reaches_every_cluster_drift_is_mended_and_idling_is_free(
    kube_client, proxy, running, east, west
):
    placer = Placer()
    controller = placer.controller()
    await put(kube_client, "a", "1")
    async with running(controller, fleet=await fleet_of(east=east, west=west)) as manager:
        await settle(manager)
        assert [await value_of(each.admin, "copy-a") for each in (east, west)] == ["1", "1"]
        await put(kube_client, "a", "2")
        await asyncio.gather(holds(east, "copy-a", "2"), holds(west, "copy-a", "2"))
        await west.admin.patch(ConfigMap, "copy-a", {"data": {"v": "drift"}})
        await east.admin.delete(ConfigMap, "copy-a")
        await asyncio.gather(holds(east, "copy-a", "2"), holds(west, "copy-a", "2"))
        await settle(manager)

        proxies = (proxy, east.proxy, west.proxy)
        await eventually(lambda: all(each.open_watches() for each in proxies))
        for each in (*proxies, placer):
            getattr(each, "requests", each).clear()
        controller.enqueue_all()
        await eventually(lambda: placer == {"east": True, "west": True})
        assert [each.requests for each in proxies] == [[], [], []]
        assert 'clusters "east"' in manager.explain(controller, "a").subscriptions
    assert await value_of(kube_client, "copy-a") is None


async def test_a_per_cluster_controller_works_in_each_cluster_and_not_on_the_hub(
    kube_client, running, east, west
):
    async def audit(key, ctx):
        if (obj := await ctx.get(ConfigMap, key)) is not None:
            rule = await ctx.hub.require(ConfigMap, "rule")
            assert ctx.hub.cluster_name is None and ctx.hub.on(ctx.cluster_name) is ctx
            value = f"{ctx.cluster_name} {rule.data['v']}"
            await ctx.apply(config_map(f"{key.name}-report", {"v": value}), owner=obj)
            ctx.event(obj, "Audited", value)

    controller = ck.Controller(ConfigMap, audit, options=OURS, owns=[ConfigMap], per_cluster=True)
    for client in (kube_client, east.admin, west.admin):
        await put(client, "a")
    async with running(controller, fleet=await fleet_of(east=east, west=west)) as manager:
        await settle(manager)
        told = manager.explain(controller, "a", cluster="west")
        assert (told.state, told.cluster) == ("waiting", "west")
        with pytest.raises(ValueError, match="runs in: east, west"):
            manager.explain(controller, "a")
        await kube_client.create(config_map("rule", {"v": "strict"}))
        await settle(manager)
    for name, member in (("east", east), ("west", west)):
        report = await member.admin.get(ConfigMap, "a-report")
        assert report.data == {"v": f"{name} strict"}
        assert report.metadata.managed_fields[0].manager == "controllerkit/configmap"
        events = await member.admin.list(
            "events.k8s.io/v1/Event", ck.ListOptions(report.metadata.namespace)
        )
        waited = f'ConfigMap "{kube_client.namespace}/rule" does not exist'
        assert {each["note"] for each in events} == {waited, f"{name} strict"}
    assert await value_of(kube_client, "a-report") is None


async def test_keys_are_fed_to_one_cluster_also_before_it_has_joined(running, east, west):
    seen = Audit()
    controller, fleet = seen.controller(), await fleet_of(east=east)
    controller.enqueue("early", cluster="west")
    with pytest.raises(ValueError, match="name one with cluster="):
        controller.enqueue("a")
    await put(east.admin, "a")
    async with running(controller, fleet=fleet) as manager:
        await fleet.put("west", west.client())
        await settle(manager)
        controller.enqueue_all()
        await settle(manager)
    assert sorted(seen) == [("east", "a", ""), ("east", "a", ""), ("west", "early", None)]


async def test_silent_clusters_delay_no_healthy_one_and_no_shutdown(
    kube_client, running, east, west
):
    seen, placer, fleet = Audit(), Placer(), ck.Fleet()
    silent = [f"dark-{number}" for number in range(4)]
    await put(kube_client, "a", "1")
    await put(east.admin, "b")
    with west.proxy.go_silent() as silence:
        for name in silent:
            await fleet.put(name, west.client(timeout=3600))
        # Anything that waited for one of them would outlast the test.
        options = {"sync_timeout": 3600, "drain_timeout": 3600}
        async with running(
            seen.controller(), placer.controller(), fleet=fleet, **options
        ) as manager:
            await fleet.put("east", east.client())
            await holds(east, "copy-a", "1")
            await eventually(lambda: seen == [("east", "b", "")])
            await settle(manager, timeout=30)
            assert placer == dict.fromkeys(silent, False) | {"east": True}
            assert states(manager) == dict.fromkeys(silent, "disconnected") | {"east": "running"}
            assert manager.health().ready and silence.hits >= 4


async def test_a_cluster_that_goes_silent_fails_its_calls_and_wakes_keys_on_its_return(
    kube_client, running, east, west
):
    placer, fleet = Placer(), await fleet_of(west=west)
    await fleet.put("east", east.client(timeout=3600))
    await put(kube_client, "a", "1")
    async with running(placer.controller(), fleet=fleet) as manager:
        await settle(manager)
        with east.proxy.go_silent():
            await put(kube_client, "a", "2")
            await holds(west, "copy-a", "2")
            await eventually(lambda: placer == {"east": False, "west": True})
            assert states(manager) == {"east": "disconnected", "west": "running"}
        east.proxy.cut_connections()
        await holds(east, "copy-a", "2")


async def test_a_call_that_fails_in_a_healthy_cluster_is_tried_again(kube_client, running, east):
    await put(kube_client, "a", "1")
    with east.proxy.cut_replies(times=1, verb="patch") as cut:
        placer = Placer()
        async with running(placer.controller(), fleet=await fleet_of(east=east)):
            await eventually(lambda: cut.hits and placer == {"east": True})


async def test_an_owner_from_another_cluster_is_refused(kube_client, running, east):
    async def place(key, ctx):
        await ctx.on("east").apply(config_map("child"), owner=await ctx.get(ConfigMap, key))

    await put(kube_client, "a")
    await put(east.admin, "a")  # An object of the same name is not the owner.
    controller = ck.Controller(ConfigMap, place, options=OURS)
    async with running(controller, fleet=await fleet_of(east=east)) as manager:
        with pytest.raises(ck.PermanentError, match="in another cluster than its child"):
            await settle(manager)
    assert not east.proxy.sent(verb="patch")


async def test_an_owner_that_was_listed_live_in_another_cluster_is_refused(
    kube_client, running, east
):
    async def adopt(key, ctx):
        there = ck.ListOptions(east.admin.namespace, fields="metadata.name=theirs")
        [owner] = await ctx.on("east").list(ConfigMap, there, live=True)
        await ctx.apply(config_map("child"), owner=owner)

    await put(kube_client, "a")
    await put(east.admin, "theirs")
    controller = ck.Controller(ConfigMap, adopt, options=OURS)
    async with running(controller, fleet=await fleet_of(east=east)) as manager:
        with pytest.raises(ck.PermanentError, match="in another cluster than its child"):
            await settle(manager)


async def test_a_controller_on_another_clusters_informer_is_refused(running, east):
    await put(east.admin, "a")
    informer, runs = ck.Informer(east.admin, ConfigMap, OURS), []
    with pytest.raises(ck.ConfigError, match="put its client into a Fleet"):
        async with running(ck.Controller(informer, runs.append)):
            pass
    assert runs == []


async def test_an_informer_may_have_another_address_and_user_for_the_managers_cluster(
    kube_client, running
):
    await put(kube_client, "a")
    informer = ck.Informer(kube_client, ConfigMap, OURS.replace(namespace=kube_client.namespace))
    runs = []
    async with running(ck.Controller(informer, runs.append)):
        await eventually(lambda: runs)


@pytest.mark.parametrize("release", [False, True])
async def test_removing_a_cluster_deletes_nothing_and_may_release_finalizers(
    running, east, release
):
    cleaned = []

    async def cleanup(obj, ctx):
        cleaned.append(obj)

    await put(east.admin, "a")
    await east.admin.patch(ConfigMap, "a", {"metadata": {"finalizers": ["example.com/theirs"]}})
    seen, fleet = Audit(), await fleet_of(east=east)
    async with running(
        seen.controller(finalizer=ck.Finalizer("example.com/ours", cleanup)), fleet=fleet
    ) as manager:
        await settle(manager)
        if release:
            with east.proxy.answer(403, verb="patch"), pytest.raises(ck.Forbidden):
                await fleet.remove("east", release=True)
            await settle(manager)
            assert manager.explain("configmap", "a", cluster="east").state == "idle"
        await fleet.remove("east", release=release)
        assert states(manager) == {}
        await eventually(lambda: not east.proxy.open_watches())
    finalizers = (await east.admin.get(ConfigMap, "a")).metadata.finalizers
    assert finalizers == ["example.com/theirs"] + ([] if release else ["example.com/ours"])
    assert cleaned == [] and {value for _, _, value in seen} == {""}


async def test_a_reconcile_can_put_and_remove_clusters_even_its_own(kube_client, running, east):
    fleet = ck.Fleet()

    async def join(key, ctx):
        await fleet.put("east", east.client())

    async def leave(key, ctx):
        await fleet.remove(ctx.cluster_name)
        with pytest.raises(ck.Unreachable, match="left the fleet"):
            await ctx.client.get(ConfigMap, key)
        left.set()

    left = asyncio.Event()
    await put(kube_client, "a")
    await put(east.admin, "a")
    controllers = (
        ck.Controller(ConfigMap, join, options=OURS, name="join"),
        ck.Controller(ConfigMap, leave, options=OURS, per_cluster=True),
    )
    async with running(*controllers, fleet=fleet, drain_timeout=3600) as manager:
        await asyncio.wait_for(left.wait(), 30)
        await settle(manager)


async def test_a_builder_can_return_per_cluster_controllers(running, east):
    seen = []

    def factory(gvk):
        return ck.Controller(gvk, lambda key: seen.append(gvk.kind), options=OURS, per_cluster=True)

    await put(east.admin, "a")
    await east.admin.create(Secret(metadata=ck.ObjectMeta(name="a", labels={"test": ""})))
    async with running(builder=ck.per_kind(factory), fleet=await fleet_of(east=east)) as manager:
        for kinds in ([ConfigMap], [ConfigMap, Secret], [Secret]):
            await manager.restart(kinds)
            await settle(manager)
        assert seen == ["ConfigMap", "Secret"]
        await eventually(lambda: {r.resource for r in east.proxy.open_watches()} == {"secrets"})


async def test_logs_and_metrics_name_the_cluster(kube_client, running, visitor, east):
    async def fail(key, ctx):
        raise ck.PermanentError("no")

    for client in (kube_client, east.admin):
        await put(client, "a")
    controllers = [
        ck.Controller(ConfigMap, fail, options=OURS, name=name, per_cluster=name == "each")
        for name in ("hub", "each")
    ]
    options = {"fleet": await fleet_of(east=east), "http": "127.0.0.1:0", "name": "op"}
    with capture_logs() as logs:
        async with running(*controllers, **options) as manager:
            await eventually(lambda: sum(line["log_level"] == "error" for line in logs) == 2)
            seen = await visitor.scrape(manager)
            _, text = await visitor.get(manager, "/explain?controller=each&key=a&cluster=east")
            hub = manager.client.server.removeprefix("https://")
    errors = {(e["manager"], e["cluster"], e["controller"]) for e in logs if "error" in e}
    assert errors == {("op", hub, "hub"), ("op", "east", "each")}
    assert all("manager" in line for line in logs)
    assert "in east: given-up" in text
    assert seen["controllerkit_failing_keys", "hub"] == 1
    assert seen["controllerkit_failing_keys", "east", "each"] == 1
    assert seen["controllerkit_cluster_up", "east"] == 1


async def test_clusters_come_and_go_without_a_trace(kube_client, running, visitor, east):
    seen, placer, fleet = Audit(), Placer(), ck.Fleet()
    await put(kube_client, "a", "1")
    await put(east.admin, "b")
    async with running(
        seen.controller(), placer.controller(), fleet=fleet, http="127.0.0.1:0"
    ) as manager:

        async def visit(name):
            await fleet.put(name, east.client())
            await eventually(lambda: placer.get(name) and seen and seen[-1][0] == name)
            await fleet.remove(name)
            await eventually(lambda: name not in placer)

        async def level():
            series = {each for each in await visitor.scrape(manager) if "python" not in each[0]}
            gc.collect()
            kept = sum(isinstance(each, Cache | Cluster) for each in gc.get_objects())
            return series, len(asyncio.all_tasks()), psutil.Process().num_fds(), kept

        async def is_back():
            now = await level()
            assert now[0] - before[0] == set()
            assert all(a <= b for a, b in zip(now[1:], before[1:], strict=True)), (
                now[1:],
                before[1:],
            )
            return True

        await visit("first")
        await settle(manager)
        before = await level()
        for number in range(200):
            await visit(f"c{number}")
        await eventually(is_back)
    assert not east.proxy.sent(verb="delete")


async def test_what_needs_a_fleet_says_so(running, kube_client):
    with pytest.raises(ValueError, match="has no `fleet`"):
        async with running(Audit().controller()):
            pass
    with pytest.raises(ValueError, match="follows one cluster"):
        ck.Controller(ck.Informer(kube_client, ConfigMap), print, per_cluster=True)
    with pytest.raises(TypeError, match="client takes"):
        await ck.Fleet().put("a", "kubeconfig")
