"""`NotReady` ends a run that must wait. It is neither a failure nor a success."""

import asyncio
import gc
import pickle
import weakref

import pytest
from structlog.testing import capture_logs

import controllerkit as ck
from controllerkit.testing import settle
from tests.support import eventually, virtual_time
from tests.support.operators import Gadget, Runs, config_map, gadget, runner_of

MAP = "v1/ConfigMap"


@virtual_time
async def test_it_has_no_backoff_and_no_error_and_after_adds_a_timer():
    now, times = asyncio.get_running_loop().time, []

    async def reconcile(key):
        times.append(round(now() - start))
        if len(times) < 4:
            raise ck.NotReady("Warming", "not yet", after=30)

    jobs, start = ck.Reconciler("jobs", reconcile, max_retries=0), now()
    with capture_logs() as logs:
        async with ck.Manager(jobs) as manager:
            jobs.enqueue("a")
            await asyncio.sleep(45)
            told = manager.explain(jobs, "a")
            await asyncio.sleep(1000)
            assert manager.explain(jobs, "a").waiting_for is None
            assert runner_of(manager).outcomes.results == {"waiting": 3}
    assert times == [0, 30, 60, 90]
    assert (told.state, told.retries, told.last_error) == ("waiting", 0, None)
    assert "waits for   Warming: not yet" in str(told)
    assert [line["log_level"] for line in logs] == ["info"]


@virtual_time
async def test_it_passes_through_a_task_group_and_handlers_of_errors():
    async def wait():
        raise ck.NotReady("Later")

    async def reconcile(key):
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(wait())
        except* ck.Error:
            pass

    jobs = ck.Reconciler("jobs", reconcile)
    async with ck.Manager(jobs) as manager:
        jobs.enqueue("a")
        await asyncio.sleep(1)
        assert manager.explain(jobs, "a").waiting_for == "Later"


async def test_it_adds_to_the_subscriptions_and_keeps_the_finalizer(gadgets, kube_client, running):
    runs = Runs()

    async def reconcile(key, ctx):
        runs[key.name] += 1
        if await ctx.get(MAP, "stop"):
            raise ck.NotReady("Stopped")
        await ctx.get(MAP, "later")

    async def cleanup(obj, ctx):
        if await ctx.get(MAP, "stop"):
            raise ck.NotReady("Stopped")

    finalizer = ck.Finalizer("example.com/hold", cleanup)
    controller = ck.Controller(Gadget, reconcile, reads=[MAP], finalizer=finalizer)
    obj = await kube_client.create(gadget("a"))
    async with running(controller) as manager:
        await settle(manager)
        await kube_client.create(config_map("stop"))
        await settle(manager)
        before = runs["a"]
        await kube_client.create(config_map("later"))
        await eventually(lambda: runs["a"] > before)
        await kube_client.delete(Gadget, "a")
        await settle(manager)
        assert (await kube_client.get(Gadget, "a")).metadata.finalizers == [finalizer.name]
        await kube_client.delete(MAP, "stop")
        await ck.until_deleted(kube_client, obj)


def test_bad_arguments_are_refused_and_it_survives_a_copy():
    for arguments in (("",), (None,), ("A", "", -1), ("A", "", float("nan")), ("A", "", "5s")):
        with pytest.raises(ValueError, match=r"a reason is|after must"):
            ck.NotReady(*arguments)
    copy = pickle.loads(pickle.dumps(ck.NotReady("A", "b", after=2)))
    assert (str(copy), copy.after) == ("A: b", 2)


async def test_a_wait_frees_the_runs_objects_without_the_garbage_collector():
    class Read:
        pass

    kept = []

    async def reconcile(key, ctx):
        kept.append(weakref.ref(read := Read()))
        raise ck.NotReady("Busy", type(read).__name__)

    jobs = ck.Reconciler("jobs", reconcile)
    gc.disable()
    try:
        async with ck.Manager(jobs) as manager:
            jobs.enqueue("a")
            await settle(manager)
            assert kept[0]() is None
    finally:
        gc.enable()
