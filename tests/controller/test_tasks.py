"""`ensure_task` keeps a function running for a key, and never two of one name."""

import asyncio
import gc
import threading
from contextlib import suppress
from itertools import pairwise

import aiohttp
import pytest
from structlog.testing import capture_logs

import controllerkit as ck
from controllerkit.controller import Run
from controllerkit.manager import snapshot_of
from controllerkit.testing import settle
from tests.support import eventually, virtual_time
from tests.support.operators import Gadget, config_map, gadget, runner_of

MAP = "v1/ConfigMap"


def wanted_tasks(runner):
    return {key: state.tasks for key, state in runner.keys.states() if state.tasks}


class Daemon:
    """An async task that notes its start and its end, and takes `linger` seconds to stop."""

    def __init__(self, linger=0):
        self.notes, self.linger = [], linger

    async def __call__(self, task_ctx, *args):
        self.notes.append(("start", *args))
        try:
            await asyncio.Event().wait()
        finally:
            assert task_ctx.stopping
            await asyncio.sleep(self.linger)
            self.notes.append(("end", *args))


async def run_once(jobs, seconds=1):
    jobs.enqueue("a")
    await asyncio.sleep(seconds)


@virtual_time
async def test_it_holds_no_worker_runs_once_and_its_end_wakes_the_key():
    calls, seen = [], []

    async def double(task_ctx, settings):
        calls.append(settings.pop("n"))  # Changing its own argument does not make it another task.
        await asyncio.sleep(100)
        return calls[-1] * 2

    async def reconcile(key, ctx):
        task = ctx.ensure_task("double", double, {"n": 21})
        seen.append((key, task.done, task.result))

    jobs = ck.Reconciler("jobs", reconcile, workers=1)
    async with ck.Manager(jobs) as manager:
        await run_once(jobs)
        await run_once(jobs)
        assert "tasks       double: running for" in str(manager.explain(jobs, "a"))
        assert __file__ in manager.explain(jobs, "a").tasks[0]
        await asyncio.sleep(200)
        assert manager.explain(jobs, "a").tasks == ("double: done",)
        await run_once(jobs, 200)
    assert calls == [21]
    assert seen == [("a", False, None)] * 2 + [("a", True, 42)] * 2


@virtual_time
async def test_other_arguments_stop_it_and_only_then_start_the_latest():
    daemon, size = Daemon(linger=10), 1

    async def reconcile(key, ctx):
        ctx.ensure_task("d", daemon, size)

    jobs = ck.Reconciler("jobs", reconcile)
    async with ck.Manager(jobs) as manager:
        for size in (1, 2, 3):  # noqa: B007
            await run_once(jobs)
        old, new = manager.explain(jobs, "a").tasks
        assert old.startswith("d: stopping, at") and new == "d: pending"
        await asyncio.sleep(20)
    assert daemon.notes == [("start", 1), ("end", 1), ("start", 3), ("end", 3)]


@virtual_time
async def test_only_a_successful_run_that_does_not_name_it_stops_it():
    daemon, outcome = Daemon(), "name"

    async def reconcile(key, ctx):
        if outcome == "name":
            ctx.ensure_task("d", daemon)
        elif outcome is not None:
            raise outcome

    jobs = ck.Reconciler("jobs", reconcile)
    async with ck.Manager(jobs) as manager:
        for outcome in ("name", ck.NotReady("Later"), ck.Error("no"), ck.PermanentError("no")):  # noqa: B007
            await run_once(jobs)
            assert daemon.notes == [("start",)]
        outcome = None
        await run_once(jobs)
        assert daemon.notes == [("start",), ("end",)]
        assert not wanted_tasks(runner_of(manager))


@virtual_time
async def test_one_that_raises_is_started_again_with_backoff_and_the_key_hears():
    now, starts, errors = asyncio.get_running_loop().time, [], []

    async def flaky(task_ctx):
        starts.append(now())
        if len(starts) < 6:
            raise OSError(f"attempt {len(starts)}")

    async def hopeless(task_ctx):
        errors.append("hopeless")
        raise ck.PermanentError("no such bucket")

    async def reconcile(key, ctx):
        errors.append(str(ctx.ensure_task("flaky", flaky).error))
        assert not ctx.ensure_task("hopeless", hopeless).done

    jobs = ck.Reconciler("jobs", reconcile)
    with capture_logs() as logs:
        async with ck.Manager(jobs) as manager:
            await run_once(jobs, 100)
            told = manager.explain(jobs, "a").tasks
    waits = [later - earlier for earlier, later in pairwise(starts)]
    assert waits == sorted(waits) and waits[0] >= 0.08 and 1.28 <= waits[-1] <= 1.61
    assert list(dict.fromkeys(errors)) == ["None", "hopeless", *(f"attempt {n}" for n in "12345")]
    assert errors[-1] == "None" and errors.count("hopeless") == 1
    assert told[0] == "flaky: done" and "given-up; last error" in told[1]
    assert [line["attempt"] for line in logs if line.get("task") == "flaky"] == [1, 2, 3, 4, 5]


@virtual_time
async def test_a_successor_waits_for_a_task_that_is_slow_to_stop_and_repeats_none_that_is_done():
    notes = []

    async def stubborn(task_ctx):
        notes.append("start")
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        while len(notes) < 3:
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(1)
        notes.append("end")

    async def once(task_ctx):
        notes.append("once")

    async def reconcile(key, ctx):
        ctx.ensure_task("stubborn", stubborn)
        ctx.ensure_task("once", once)

    jobs = ck.Reconciler("jobs", reconcile)
    async with ck.Manager(jobs, drain_timeout=5) as manager:
        await run_once(jobs)
        await manager.stop(jobs)
        await manager.start(jobs)
        await asyncio.sleep(100)
        notes.append("release")
        await asyncio.sleep(10)
        assert notes == ["start", "once", "release", "end", "start"]
    assert notes[-1] == "end" and not snapshot_of(manager).abandoned


@virtual_time
async def test_it_keeps_nothing_of_the_run_that_started_it():
    async def reconcile(key, ctx):
        ctx.ensure_task("d", Daemon())

    jobs = ck.Reconciler("jobs", reconcile, workers=1)
    async with ck.Manager(jobs) as manager:
        for key in range(20):
            jobs.enqueue(key)
        await asyncio.sleep(1)
        gc.collect()
        keys = runner_of(manager).keys
        kept = [x.key for x in gc.get_objects() if type(x) is Run and x.keys is keys]
        assert kept in ([], [19])  # An idle worker still has its last run.


@virtual_time
async def test_bad_input_is_refused_with_its_cause():
    daemon, contexts, errors = Daemon(), [], []

    async def reconcile(key, ctx):
        contexts.append(ctx)
        ctx.ensure_task("twice", daemon, 1)
        for arguments in [
            ("t", "backup"),
            ("t", daemon(None)),
            (daemon, daemon),
            ("", daemon),
            ("t", lambda: None),
            ("t", daemon, ctx),
            ("t", daemon, gadget("a")),
            ("t", daemon, {"maps": [config_map("a")]}),
            ("twice", daemon, 2),
        ]:
            try:
                ctx.ensure_task(*arguments)
            except (TypeError, ValueError) as error:
                errors.append(str(error))

    jobs = ck.Reconciler("jobs", reconcile)
    async with ck.Manager(jobs):
        await run_once(jobs)
        with pytest.raises(RuntimeError, match="run has ended"):
            contexts[0].ensure_task("late", daemon)
    causes = ["it is a str", "result of a call", "name comes first", "1 to 253", "its signature is"]
    causes += ["belongs to one run", "whole object", "whole object", "other arguments"]
    for cause, error in zip(causes, errors, strict=True):
        assert cause in error
    assert daemon.notes == [("start", 1), ("end", 1)]


async def test_it_stops_when_the_object_goes_even_if_the_run_fails(gadgets, kube_client, running):
    daemon = Daemon()

    async def reconcile(key, ctx):
        if await ctx.get(Gadget, key) is None:
            raise ck.NotReady("Gone")
        ctx.ensure_task("d", daemon)

    async with running(ck.Controller(Gadget, reconcile), http="127.0.0.1:0") as manager:
        for count in (1, 2):
            await kube_client.create(gadget("a"))
            await eventually(lambda count=count: daemon.notes.count(("start",)) == count)
            async with aiohttp.request("GET", f"http://{manager.http}/metrics") as reply:
                series = 'controllerkit_tasks{controller="gadget",state="running"} 1.0'
                assert series in await reply.text()
            await kube_client.delete(Gadget, "a")
            await settle(manager)
            assert daemon.notes == [("start",), ("end",)] * count


async def test_cleanup_waits_for_the_objects_tasks_and_the_finalizer_for_its_own(
    gadgets, kube_client, running
):
    notes, may_stop, may_finish = [], threading.Event(), asyncio.Event()

    def daemon(task_ctx):
        notes.append("daemon")
        task_ctx.stopping.wait()
        may_stop.wait(30)
        task_ctx.client.create(config_map("last-words"))

    async def archive(task_ctx):
        notes.append("archive")
        await may_finish.wait()
        return "archived"

    async def reconcile(key, ctx):
        if await ctx.get(Gadget, key):
            ctx.ensure_task("work", daemon)

    async def cleanup(obj, ctx):
        assert await ctx.get(MAP, "last-words", live=True)
        notes.append(ctx.ensure_task("work", archive).result)

    controller = ck.Controller(Gadget, reconcile, finalizer=ck.Finalizer("a.example/b", cleanup))
    obj = await kube_client.create(gadget("a"))
    async with running(controller) as manager:
        await eventually(lambda: notes)
        await kube_client.delete(Gadget, "a")
        await eventually(lambda: "StoppingTasks" in str(manager.explain(controller, "a")))
        assert notes == ["daemon"]
        may_stop.set()
        await eventually(lambda: "archive" in notes)
        await settle(manager)
        assert await kube_client.get(Gadget, "a")
        may_finish.set()
        await ck.until_deleted(kube_client, obj)
        await settle(manager)
        assert not wanted_tasks(runner_of(manager))
    assert notes.count("archive") == 1 and notes[-1] == "archived"


async def test_a_thread_that_outlives_the_drain_writes_nothing(gadgets, kube_client, running):
    started, errors = threading.Event(), []

    def deaf(task_ctx):
        started.set()
        try:
            while True:
                task_ctx.client.apply(config_map("beat"))
        except ck.Error as error:
            errors.append(str(error))

    async def reconcile(key, ctx):
        ctx.ensure_task("deaf", deaf)

    await kube_client.create(gadget("a"))
    async with running(ck.Controller(Gadget, reconcile), drain_timeout=0.1) as manager:
        await eventually(started.is_set)
    assert errors == ["this work timed out, was stopped or lost its lease, and may do nothing more"]
    assert not snapshot_of(manager).abandoned
