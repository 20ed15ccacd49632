import asyncio
import time

import prometheus_client

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap
from controllerkit.manager.observability import metrics
from controllerkit.queue import ExponentialBackoff
from controllerkit.testing import settle
from tests.support import eventually

ANY_PORT = "127.0.0.1:0"


async def test_runs_are_counted_under_controller_runtimes_names(visitor):
    async def reconcile(key):
        if key == "broken":
            raise OSError("down")
        if key == "hopeless":
            raise ck.PermanentError("never")
        return ck.Requeue(after=600) if key == "later" else None

    jobs = ck.Reconciler("jobs", reconcile, workers=3, rate_limiter=ExponentialBackoff(600, 600))
    async with ck.Manager(jobs, http=ANY_PORT) as manager:
        for key in ("a", "b", "c", "broken", "hopeless", "later"):
            jobs.enqueue(key)
        await eventually(lambda: manager.explain(jobs, "later").state == "delayed")
        seen = await visitor.scrape(manager)
    expected = {
        ("controller_runtime_reconcile_total", "jobs", "success"): 3,
        ("controller_runtime_reconcile_total", "jobs", "error"): 2,
        ("controller_runtime_reconcile_total", "jobs", "requeue"): 0,
        ("controller_runtime_reconcile_total", "jobs", "requeue_after"): 1,
        ("controller_runtime_reconcile_errors_total", "jobs"): 2,
        ("controller_runtime_terminal_reconcile_errors_total", "jobs"): 1,
        ("controller_runtime_reconcile_time_seconds_count", "jobs"): 6,
        ("controller_runtime_reconcile_time_seconds_bucket", "jobs", "+Inf"): 6,
        ("controller_runtime_max_concurrent_reconciles", "jobs"): 3,
        ("controller_runtime_active_workers", "jobs"): 0,
        ("workqueue_adds_total", "jobs", "jobs"): 6,
        ("workqueue_retries_total", "jobs", "jobs"): 1,
        ("workqueue_depth", "jobs", "jobs"): 0,
        ("controllerkit_failing_keys", "jobs"): 2,
    }
    assert {series: seen[series] for series in expected} == expected


async def test_a_reconcile_that_never_returns_shows_without_its_key_or_place(visitor, monkeypatch):
    monkeypatch.setattr(metrics, "STUCK_SECONDS", 0)
    odd = 'a "key"\nwith \\ in it'

    async def hang(key):
        await asyncio.Event().wait()

    slow = ck.Reconciler("slow", hang, workers=1)
    async with ck.Manager(slow, http=ANY_PORT, drain_timeout=0) as manager:
        slow.enqueue(odd)
        slow.enqueue("next")
        seen = await visitor.scrape(manager)
    assert seen["controllerkit_stuck_reconcile_seconds", "slow"] > 0
    assert not [series for series in seen if odd in series or ".py" in str(series)]
    assert seen["workqueue_depth", "slow", "slow"] == 1
    assert seen["controller_runtime_active_workers", "slow"] == 1
    assert seen["workqueue_longest_running_processor_seconds", "slow", "slow"] > 0


async def test_caches_requests_and_the_lease_show_and_a_stopped_controller_leaves_nothing(
    kube_client, kube_namespace, visitor
):
    await kube_client.create(ConfigMap(metadata=ck.ObjectMeta(name="a")))
    maps = ck.Controller(ConfigMap, lambda key: None)
    manager = ck.Manager(
        maps, client=kube_client, namespaces=[kube_namespace], http=ANY_PORT, lease=ck.Lease("op")
    )
    async with manager:
        await settle(manager)
        seen = await visitor.scrape(manager)
        await manager.stop(maps)
        after = await visitor.scrape(manager)
    host = kube_client.server.removeprefix("https://")
    assert seen["controllerkit_cache_objects", "v1/ConfigMap"] == 1
    assert seen["controllerkit_watch_up", "v1/ConfigMap"] == 1
    assert 0 <= seen["controllerkit_watch_silence_seconds", "v1/ConfigMap"] < 90
    assert seen["leader_election_master_status", "op"] == 1
    assert seen["rest_client_requests_total", "200", host, "GET"] > 0
    assert seen["rest_client_request_duration_seconds_count", host, "POST"] > 0
    assert not [series for series in after if {"configmap", "v1/ConfigMap"} & set(series)]


async def test_held_shards_are_counted(kube_client, kube_namespace, visitor):
    shards = ck.Shards("op", count=3)
    manager = ck.Manager(
        ck.Controller(ConfigMap, print),
        client=kube_client,
        namespaces=[kube_namespace],
        http=ANY_PORT,
        shards=shards,
    )
    async with manager:
        await settle(manager, timeout=30)
        assert (await visitor.scrape(manager))["controllerkit_shards_held", "op"] == 3


async def test_the_default_registry_is_served_too_and_managers_stay_apart(visitor):
    own = prometheus_client.Counter("shop_orders", "Orders.")
    clash = prometheus_client.Gauge("workqueue_depth", "Taken.", ["name"])
    own.inc(2)
    clash.labels("theirs").set(7)
    first, second = (ck.Manager(ck.Reconciler(name, print), http=ANY_PORT) for name in "ab")
    try:
        async with first, second:
            seen = await visitor.scrape(first)
    finally:
        prometheus_client.REGISTRY.unregister(own)
        prometheus_client.REGISTRY.unregister(clash)
    assert seen["shop_orders_total",] == 2
    assert any(series[0] == "python_info" for series in seen)
    assert [series[1:] for series in seen if series[0] == "workqueue_depth"] == [("a", "a")]


async def test_a_blocked_event_loop_shows_as_lag(visitor):
    async with ck.Manager(http=ANY_PORT) as manager:
        await visitor.get(manager, "/healthz")
        time.sleep(0.4)

        async def shows():
            return (await visitor.scrape(manager))[
                "controllerkit_event_loop_lag_seconds_sum",
            ] >= 0.1

        await eventually(shows, timeout=2)


async def test_hundreds_of_controllers_that_came_and_went_leave_no_series(
    kube_client, kube_namespace, visitor
):
    await kube_client.create(ConfigMap(metadata=ck.ObjectMeta(name="a")))
    ran = asyncio.Event()

    async def reconcile(key):
        ran.set()
        raise OSError("down")

    async def series_after(names):
        for name in names:
            ran.clear()
            controller = ck.Controller(ConfigMap, reconcile, name=f"c{name}")
            await manager.start(controller)
            await ran.wait()
            await manager.stop(controller)
        return set(await visitor.scrape(manager))

    manager = ck.Manager(client=kube_client, namespaces=[kube_namespace], http=ANY_PORT)
    async with manager:
        level = await series_after(["first"])
        assert await series_after(range(200)) == level
