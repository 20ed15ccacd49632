"""A real restart, compaction and restore, each met by a controller, a stream and waits at once."""

import asyncio

import pytest

import controllerkit as ck
from controllerkit.testing import FaultProxy
from controllerkit.watch import reflector
from tests.support import eventually, virtual_time
from tests.watch.support import (
    MAPS,
    Script,
    config_map,
    create_all,
    full_lists,
    listen,
    new_namespace,
    ours,
    set_data,
    summary,
)

SECRET = ck.GVK.parse("v1/Secret")
CHANGES = [("ADD", "new", "1"), ("DELETE", "gone", "1"), ("UPDATE", "changed", "2")]


async def follow_through(plane, namespace, disaster):
    """`disaster` runs while all are cut off, and must make exactly the `CHANGES`."""
    runs = []

    async def reconcile(key):
        runs.append(key.name)

    async with (
        FaultProxy(plane, namespace=namespace) as proxy,
        proxy.client() as client,
        ck.Informer(client, MAPS, ours(client)) as informer,
        ck.Manager(ck.Controller(informer, reconcile), client=client) as manager,
        ck.changes(client, MAPS, ours(client)) as stream,
        asyncio.TaskGroup() as waits,
    ):
        heard = listen(informer)
        waits.create_task(ck.until(client, MAPS, "changed", lambda o: o["data"]["n"] == "2", 100))
        waits.create_task(ck.until_deleted(client, informer.get("gone"), timeout=100))
        while len(stream):
            await anext(stream)
        await eventually(lambda: len(proxy.open_watches()) == 4 and len(runs) == 3)
        runs.clear()
        with proxy.refuse_connections():
            await disaster()
        await eventually(lambda: len(runs) >= 3 and len(stream) >= 3 and manager.health().ready)
        assert sorted([summary(await anext(stream)) for _ in CHANGES]) == sorted(heard) == CHANGES
        assert (sorted(runs), len(stream)) == (["changed", "gone", "new"], 0)
    assert len(full_lists(proxy)) == 4 * 2


@pytest.fixture
async def admin(own_control_plane, monkeypatch):
    monkeypatch.setitem(reflector._LONGEST_PAUSE, reflector.State.DISCONNECTED, 0.2)
    async with own_control_plane.client() as client:
        namespace = await new_namespace(client)
    async with own_control_plane.client(namespace=namespace) as client:
        yield client


async def test_after_a_compaction_and_a_restart_all_relist_once_and_converge(
    own_control_plane, admin
):
    async def disaster():
        await admin.delete(MAPS, "gone")
        await set_data(admin, "changed", n="2")
        await admin.create(config_map("new", n="1"))
        await own_control_plane.compact()
        await own_control_plane.restart_api_server()

    await create_all(admin, [config_map(name, n="1") for name in ("same", "changed", "gone")])
    await follow_through(own_control_plane, admin.namespace, disaster)


async def test_after_etcd_is_restored_all_notice_that_they_are_ahead_and_converge(
    own_control_plane, admin
):
    await create_all(
        admin, [config_map("same", n="1"), config_map("changed", n="2"), config_map("new", n="1")]
    )
    snapshot = await own_control_plane.snapshot()
    await admin.delete(MAPS, "new")
    await set_data(admin, "changed", n="1")
    await admin.create(config_map("gone", n="1"))
    # More writes than a starting server makes, so that it stays behind our version.
    await create_all(admin, [config_map(f"filler-{n}", {}) for n in range(150)])
    await follow_through(
        own_control_plane, admin.namespace, lambda: own_control_plane.restore(snapshot)
    )


@virtual_time
async def test_a_restore_that_cuts_no_connection_is_noticed_by_its_silence():
    """Behind a gateway, a watch from the future is accepted, hears nothing and ends normally."""

    class Silent(Script):
        async def watch(self, options):
            await asyncio.sleep(30)
            for event in ():
                yield event

    script = Silent()
    script.put("undone")
    async with ck.Informer(script, MAPS) as informer:
        informer._cache.informers[None].source.watch_seconds = 72
        script.objects, script.version = {}, 1
        await eventually(lambda: informer.list() == [], timeout=90)


async def test_a_create_that_is_answered_below_the_caches_version_proves_a_restore(
    own_control_plane, admin
):
    """No watch is cut, so nothing else could tell, and the cache of Secrets learns it too."""
    child = {"apiVersion": "v1", "kind": "ConfigMap"}
    child["metadata"] = {"generateName": "child-", "labels": {"child": "yes"}}
    children, made = ck.ListOptions(admin.namespace, labels="child"), []

    async def keep_five(key, ctx):
        while len(await ctx.list(MAPS, children)) < 5 and len(made) < 20:
            made.append(await ctx.client.create(child))

    snapshot = await own_control_plane.snapshot()
    await admin.create({"apiVersion": "v1", "kind": SECRET.kind, "metadata": {"name": "undone"}})
    await create_all(admin, [config_map(f"filler-{n}", {}) for n in range(150)])
    controller = ck.Controller("v1/Service", keep_five, reads=[MAPS, SECRET])
    async with (
        FaultProxy(own_control_plane, namespace=admin.namespace) as proxy,
        ck.Manager(controller, client=proxy.client(), namespaces=[admin.namespace]) as manager,
    ):
        watches = proxy.open_watches()
        proxy.go_silent(where=watches.__contains__)
        await own_control_plane.restore(snapshot)
        assert await manager.get(SECRET, "undone") and len(proxy.sent(verb="watch")) == 3
        controller.enqueue(ck.Key(admin.namespace, "owner"))

        async def has_converged():
            ready = manager.health().ready and len(made) >= 5
            return ready and await manager.get(SECRET, "undone") is None

        await eventually(has_converged)
        assert len(await manager.list(MAPS)) == len(await admin.list(MAPS, children)) == 5


async def test_a_cache_that_notices_a_restore_tells_one_whose_version_was_overtaken(
    own_control_plane, admin
):
    snapshot = await own_control_plane.snapshot()
    await admin.create({"apiVersion": "v1", "kind": SECRET.kind, "metadata": {"name": "undone"}})
    async with (
        FaultProxy(own_control_plane, namespace=admin.namespace) as proxy,
        proxy.client() as one,
        proxy.client() as another,
        ck.Informer(one, SECRET, ck.ListOptions(admin.namespace)) as overtaken,
        ck.Informer(another, MAPS, ours(admin)) as ahead,
    ):
        await create_all(admin, [config_map(f"filler-{n}") for n in range(150)])
        await eventually(lambda: len(ahead.list()) == 150)
        with proxy.answer(503, resource="configmaps"):
            with proxy.refuse_connections():
                await own_control_plane.restore(snapshot)
                await create_all(admin, [config_map(f"later-{n}") for n in range(20)])
            await eventually(lambda: overtaken._cache.state is reflector.State.RUNNING)
            assert overtaken.get("undone")
        await eventually(lambda: overtaken.list() == [] and len(ahead.list()) == 20)
