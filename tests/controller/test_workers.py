"""Whatever a callback does, it costs no worker and no key."""

import asyncio

import uvloop

import controllerkit as ck
from controllerkit.queue import WorkQueue
from tests.support import eventually
from tests.support.operators import Runs


def workers(name):
    return [t for t in asyncio.all_tasks() if f"{name} worker" in t.get_name()]


def test_delays_work_on_uvloop():
    async def main():
        queue = WorkQueue()
        queue.add_after("a", 0.0001)
        queue.add_after("b", 0.005)
        assert {await queue.get(), await queue.get()} == {"a", "b"}

    uvloop.run(main())


def test_many_failing_keys_cost_no_worker_on_uvloop():
    async def main():
        runs = Runs()

        async def reconcile(key):
            runs[key] += 1
            if runs[key] < 6:
                raise ck.Conflict("busy", 409, "Conflict")

        reconciler = ck.Reconciler("r", reconcile)
        async with ck.Manager(reconciler):
            for number in range(200):
                reconciler.enqueue(number)
            await eventually(lambda: runs.total() == 1200 or len(workers("r")) < 4)
            assert len(workers("r")) == 4

    uvloop.run(main())


async def test_error_handed_over_by_another_task_leaves_that_task_running():
    requests, seen = asyncio.Queue(), []

    async def batcher(manager):
        while True:
            future = await requests.get()
            try:
                if not seen:
                    raise OSError("the backend is down")
                future.set_result(None)
            except OSError as error:
                future.set_exception(error)
            seen.append(future)

    async def reconcile(key):
        requests.put_nowait(future := asyncio.get_running_loop().create_future())
        await future

    reconciler = ck.Reconciler("r", reconcile)
    async with ck.Manager(reconciler, batcher, drain_timeout=0):
        reconciler.enqueue("a")
        await eventually(lambda: len(seen) == 2, timeout=2)


async def test_one_error_object_raised_twice_costs_no_worker():
    error, runs = ck.PermanentError("not configured"), Runs()

    async def reconcile(key):
        runs[key] += 1
        await asyncio.sleep(0)
        raise error

    reconciler = ck.Reconciler("r", reconcile)
    async with ck.Manager(reconciler, drain_timeout=0):
        for number in range(20):
            reconciler.enqueue(number)
        await eventually(lambda: len(runs) == 20, timeout=2)
        assert [task.get_coro().cr_frame is not None for task in workers("r")] == [True] * 4


async def test_rate_limiter_that_raises_costs_no_worker_and_no_key():
    class Table:
        def delay(self, key, retries):
            return [0.001, 0.002][retries]

    runs = Runs()

    async def reconcile(key):
        runs[key] += 1
        if key == "bad":
            raise ValueError("no")

    reconciler = ck.Reconciler("r", reconcile, workers=1, rate_limiter=Table())
    async with ck.Manager(reconciler) as manager:
        reconciler.enqueue("bad")
        await eventually(lambda: runs["bad"] >= 3)
        reconciler.enqueue("good")
        await eventually(lambda: runs["good"] or not manager.health().ready, timeout=2)


async def test_failed_task_group_does_not_make_a_leaked_cancellation_fatal():
    runs = Runs()

    async def fail():
        raise ValueError("no")

    async def reconcile(key):
        runs[key] += 1
        if runs[key] == 1:
            async with asyncio.TaskGroup() as group:
                group.create_task(fail())
        if runs[key] == 2:
            (future := asyncio.get_running_loop().create_future()).cancel()
            await future

    reconciler = ck.Reconciler("r", reconcile, workers=1)
    async with ck.Manager(reconciler):
        reconciler.enqueue("a")
        await eventually(lambda: runs["a"] == 3, timeout=2)


async def test_callback_that_cancels_its_own_task_costs_no_worker():
    runs = Runs()

    async def reconcile(key):
        runs[key] += 1
        if runs[key] == 1:
            asyncio.current_task().cancel()
            await asyncio.Future()

    reconciler = ck.Reconciler("r", reconcile, workers=1)
    reconciler.enqueue("a")
    async with ck.Manager(reconciler):
        await eventually(lambda: runs["a"] == 2)
