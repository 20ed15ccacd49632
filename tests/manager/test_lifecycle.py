import asyncio
import gc
import socket
from contextlib import asynccontextmanager, suppress

import pytest
from structlog.testing import capture_logs

import controllerkit as ck
from tests.support import eventually, virtual_time
from tests.support.operators import Runs, config_map, quiet

MAP = "v1/ConfigMap"


class Slow(list):
    """A reconcile that takes as many seconds as its key says."""

    async def __call__(self, key):
        try:
            await asyncio.sleep(key)
        except asyncio.CancelledError:
            self.append(("cancelled", key))
            raise
        self.append(("done", key))


async def test_entering_syncs_then_runs_initial_sync_then_workers_and_loses_no_event(
    kube_client, running
):
    order = []

    async def initial_sync(manager):
        order.append([obj["metadata"]["name"] for obj in await manager.list(MAP)])
        await kube_client.create(config_map("during"))
        await kube_client.delete(MAP, "before")
        await eventually(lambda: manager.get(MAP, "during"))
        order.append("synced")

    async def reconcile(key):
        order.append(key.name)

    await kube_client.create(config_map("before"))
    async with running(ck.Controller(MAP, reconcile), initial_sync=initial_sync) as manager:
        await quiet(manager)
        assert manager.health().ready
    assert (order[:2], set(order[2:])) == ([["before"], "synced"], {"before", "during"})
    assert not manager.health().ready


async def test_controllers_of_one_kind_share_one_informer(running, proxy):
    controllers = [ck.Controller(MAP, Runs()), ck.Controller("cm", Runs(), reads=["configmaps"])]
    async with running(*controllers) as manager:
        await manager.list("configmaps")
        assert [r.verb for r in proxy.sent(resource="configmaps")] == ["list", "watch"]
        assert list(manager.health().kinds) == [MAP]


async def test_namespaces_narrow_namespaced_kinds_only(kube_client, kube_namespace, running):
    names = [f"{kube_namespace}-{suffix}" for suffix in "abc"]
    seen = set()

    async def reconcile(key):
        seen.add(key)

    for name in names:
        await kube_client.create(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}
        )
        await kube_client.create(config_map("x", namespace=name))
    controllers = [ck.Controller(kind, reconcile) for kind in (MAP, "namespaces")]
    async with running(*controllers, namespaces=names[:2]) as manager:
        await quiet(manager)
    assert {key.namespace for key in seen if key.name == "x"} == set(names[:2])
    assert {ck.Key("", name) for name in names} <= seen


@pytest.mark.parametrize(
    ("kind", "error", "message"),
    [
        ("configmapz", ck.KindNotServed, 'did you mean "configmaps?"'),
        ("example.com/v9/Nothing", ck.KindNotServed, "example.com/v9"),
        ("secrets", ck.Forbidden, "secrets"),
    ],
)
async def test_failed_start_names_the_cause_and_leaves_nothing(
    running, proxy, kind, error, message
):
    proxy.answer(403, resource="secrets")
    with pytest.raises(error, match=message):
        async with running(ck.Controller(MAP, Runs()), ck.Controller(kind, Runs(), name="bad")):
            pytest.fail("entered")
    await eventually(lambda: not proxy.open_watches())


async def test_cache_that_never_syncs_ends_the_start_at_sync_timeout(running, proxy):
    proxy.go_silent(resource="configmaps")
    with pytest.raises(ck.Unreachable, match=r"ConfigMap did not sync within 0\.5 s"):
        async with running(ck.Controller(MAP, Runs()), sync_timeout=0.5):
            pytest.fail("entered")


async def test_missing_kubeconfig_matters_only_when_a_cluster_is_needed():
    async with ck.Manager(ck.Reconciler("local", Runs())) as manager:
        with pytest.raises(ck.ConfigError, match="kubeconfig"):
            await manager.start(ck.Controller(MAP, Runs()))
        assert manager.health().ready


async def test_unreachable_cluster_holds_back_no_other(kube_client, running, proxy):
    proxy.go_silent()
    stuck = asyncio.create_task(running(ck.Controller(MAP, Runs())).__aenter__())
    await eventually(lambda: proxy.requests)
    runs = Runs()
    await kube_client.create(config_map("a"))
    async with running(ck.Controller(MAP, runs), client=kube_client):
        await eventually(lambda: runs["a"])
    assert not stuck.done()
    stuck.cancel()
    await asyncio.wait([stuck])


@virtual_time
async def test_leaving_drains_then_cancels_and_keeps_the_keys():
    slow = Slow()
    reconciler = ck.Reconciler("slow", slow, workers=2)
    for key in (10, 100, 1):
        reconciler.enqueue(key)
    async with ck.Manager(reconciler, drain_timeout=25):
        await asyncio.sleep(1)
    assert slow == [("done", 10), ("cancelled", 100)]
    async with ck.Manager(reconciler):
        await asyncio.sleep(200)
    assert slow[2:] == [("done", 1), ("done", 100)]


@virtual_time
async def test_callback_that_ignores_cancellation_is_named_and_holds_nobody():
    give_in = asyncio.Event()

    async def stubborn(key):
        while not give_in.is_set():
            try:
                await give_in.wait()
            except asyncio.CancelledError:
                continue

    reconciler = ck.Reconciler("stubborn", stubborn)
    reconciler.enqueue("held")
    start = asyncio.get_running_loop().time()
    with capture_logs() as logs:
        async with ck.Manager(reconciler, drain_timeout=5):
            await asyncio.sleep(1)
    assert asyncio.get_running_loop().time() - start < 10
    assert (logs[-1]["event"], logs[-1]["key"]) == ("reconcile ignores cancellation", "held")
    give_in.set()
    await asyncio.sleep(1)


@virtual_time
async def test_may_be_entered_and_left_in_different_tasks_and_wraps_no_error():
    manager = ck.Manager(ck.Reconciler("a", Slow()))
    await asyncio.create_task(manager.__aenter__())
    await asyncio.create_task(manager.__aexit__(None, None, None))
    with pytest.raises(ZeroDivisionError):
        async with ck.Manager(ck.Reconciler("a", Slow())):
            raise ZeroDivisionError


@virtual_time
async def test_services_open_before_workers_and_close_after_them():
    order = Slow()

    @asynccontextmanager
    async def database():
        order.append("opened")
        yield
        order.append("closed")

    async def ticker(manager):
        order.append("ticking")
        await asyncio.sleep(1)
        manager.request_stop()

    reconciler = ck.Reconciler("slow", order)
    reconciler.enqueue(5)
    sync = lambda manager: order.append("synced")  # noqa: E731
    async with ck.Manager(reconciler, database(), ticker, initial_sync=sync) as manager:
        await manager.wait()
    assert order == ["opened", "synced", "ticking", ("done", 5), "closed"]


@pytest.mark.parametrize("waits", [True, False])
@virtual_time
async def test_failed_service_stops_the_manager_and_its_error_is_raised(waits):
    async def broken(manager):
        await asyncio.sleep(1)
        raise OSError("disk on fire")

    slow = Slow()
    reconciler = ck.Reconciler("slow", slow)
    reconciler.enqueue_after(1, 10)
    with pytest.raises(OSError, match="disk on fire"):
        async with ck.Manager(reconciler, broken) as manager:
            await (manager.wait() if waits else asyncio.sleep(100))
    assert "disk on fire" in manager.health().problems[0]
    assert not slow


@virtual_time
async def test_group_that_fails_to_start_leaves_the_others_running():
    @asynccontextmanager
    async def broken():
        raise OSError("port taken")
        yield

    slow = Slow()
    first, second = ck.Reconciler("first", slow), ck.Reconciler("second", slow)
    async with ck.Manager(first) as manager:
        with pytest.raises(OSError, match="port taken"):
            await manager.start(second, broken())
        with pytest.raises(ValueError, match='named "first"'):
            await manager.start(ck.Reconciler("first", slow))
        with pytest.raises(ValueError, match="already running"):
            await manager.start(first)
        first.enqueue(1)
        second.enqueue(2)
        await asyncio.sleep(10)
        assert (slow, list(manager.health().controllers)) == ([("done", 1)], ["first"])
        await manager.start(second)
        await asyncio.sleep(10)
    assert slow[1:] == [("done", 2)]


@virtual_time
async def test_reconcile_may_stop_its_own_controller():
    done = []

    async def reconcile(key, ctx):
        await ctx.manager.stop(reconciler)
        done.append(asyncio.get_running_loop().time() - start)

    reconciler = ck.Reconciler("once", reconcile)
    for key in "ab":
        reconciler.enqueue(key)
    start = asyncio.get_running_loop().time()
    async with ck.Manager(reconciler) as manager:
        await asyncio.sleep(100)
        assert not manager.health().controllers
    assert done
    assert max(done) < 1


async def test_hundreds_of_starts_and_stops_return_everything_to_its_level(kube_client, running):
    def level():
        gc.collect()
        objects = gc.get_objects()
        ours = sum(type(o).__name__ in ("ControllerRunner", "Cache") for o in objects)
        sockets = sum(isinstance(o, socket.socket) and o.fileno() >= 0 for o in objects)
        return len(asyncio.all_tasks()), ours, sockets

    runs = Runs()
    controller = ck.Controller(MAP, runs)
    await kube_client.create(config_map("a"))
    async with running(client=kube_client) as manager:
        tasks, ours, sockets = level()
        for _ in range(200):
            runs.clear()
            await manager.start(controller)
            while not runs:
                await asyncio.sleep(0)
            await manager.stop(controller)
        await eventually(lambda: level() <= (tasks, ours, sockets + 1))


async def test_entering_the_managers_own_client_does_not_close_it(control_plane, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(control_plane.kubeconfig))
    manager = ck.Manager()
    async with manager.client:
        pass
    async with manager:
        async with manager.client:
            pass
        assert await manager.client.get("namespaces", "default")


@virtual_time
async def test_second_stop_also_waits_for_the_drain():
    started, release = asyncio.Event(), asyncio.Event()

    async def reconcile(key):
        started.set()
        await release.wait()

    reconciler = ck.Reconciler("r", reconcile)
    async with ck.Manager(reconciler) as manager:
        reconciler.enqueue("a")
        await started.wait()
        stops = [asyncio.create_task(manager.stop(reconciler)) for _ in range(2)]
        early, _ = await asyncio.wait(stops, timeout=0.2)
        release.set()
        await asyncio.gather(*stops)
        assert not early


async def test_stop_during_a_start_leaves_nothing_behind(running):
    controller = ck.Controller("configmaps", Runs(), resync=60)
    async with running() as manager:
        start = asyncio.create_task(manager.start(controller))
        await eventually(lambda: controller.name in manager.health().controllers)
        await manager.stop(controller)
        await asyncio.gather(start, return_exceptions=True)
    left = [t for t in asyncio.all_tasks() if t.get_name().startswith("controllerkit")]
    left = [t for t in left if "controllerkit.testing" not in t.get_name()]  # Not the proxy's.
    names = [t.get_name() for t in left]
    for task in left:
        task.cancel()
    assert not names


async def test_start_says_so_when_its_service_is_stopped_while_it_opens():
    entering = asyncio.Event()

    class Slow:
        async def __aenter__(self):
            entering.set()
            await asyncio.Future()

        async def __aexit__(self, *_):
            pass

    async with ck.Manager() as manager:
        start = asyncio.create_task(manager.start(slow := Slow()))
        await entering.wait()
        await manager.stop(slow)
        (result,) = await asyncio.gather(start, return_exceptions=True)
        assert str(result) == '"slow" was stopped while it started'


@virtual_time
async def test_shutdown_is_bounded_when_initial_sync_ignores_cancellation():
    entered, release = asyncio.Event(), asyncio.Event()

    async def stubborn(manager):
        entered.set()
        while not release.is_set():
            with suppress(asyncio.CancelledError):
                await release.wait()

    manager = await ck.Manager(drain_timeout=0).__aenter__()
    start = asyncio.create_task(manager.start(initial_sync=stubborn))
    await entered.wait()
    leave = asyncio.create_task(manager.__aexit__(None))
    _, hung = await asyncio.wait([leave], timeout=5)
    release.set()
    await asyncio.gather(start, leave, return_exceptions=True)
    assert not hung


def test_names_that_differ_only_beyond_the_field_manager_are_refused():
    async def reconcile(key): ...

    twins = [ck.Reconciler("x" * 125 + end, reconcile) for end in "ab"]
    assert ck.Manager(*twins, name="m")
    with pytest.raises(ValueError, match="would write as one field manager"):
        ck.Manager(*twins, name="longer")
