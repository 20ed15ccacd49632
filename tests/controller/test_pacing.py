"""After a step that held the event loop, other work has its turns before the next such step."""

import asyncio
import time

import pytest

import controllerkit as ck
from tests.support import eventually


@pytest.mark.parametrize("where", ["at the start", "after an await", "in a task"])
async def test_work_of_many_turns_waits_for_few_blocks(where):
    blocks, go = [], asyncio.Event()

    async def block(*_):
        if where != "at the start":
            await go.wait()
        time.sleep(0.03)
        blocks.append(None)

    async def reconcile(key, ctx):
        if where == "in a task":
            ctx.ensure_task("block", block)
        else:
            await block()

    both = [ck.Reconciler(name, reconcile, workers=16) for name in "ab"]
    async with ck.Manager(*both):
        for jobs in both:
            for key in range(16):
                jobs.enqueue(key)
        await asyncio.sleep(0.01)
        go.set()
        for _ in range(20):
            await asyncio.sleep(0)
        assert 0 < len(blocks) < 16
        await eventually(lambda: len(blocks) == 32)


async def test_a_run_that_waits_for_its_turn_is_cancelled_at_once():
    outcomes, go = [], asyncio.Event()

    async def reconcile(key):
        try:
            await go.wait()
            time.sleep(0.2)
            outcomes.append("ran")
        except asyncio.CancelledError:
            outcomes.append("cancelled")
            raise

    jobs = ck.Reconciler("jobs", reconcile, workers=8)
    async with ck.Manager(jobs, drain_timeout=0) as manager:
        for key in range(8):
            jobs.enqueue(key)
        await eventually(lambda: manager.explain(jobs, 7).state == "running")
        go.set()
        await eventually(lambda: outcomes)
        assert __file__ in manager.explain(jobs, 7).waits_at[0]
    assert len(outcomes) == 8 and outcomes.count("cancelled") >= 4
