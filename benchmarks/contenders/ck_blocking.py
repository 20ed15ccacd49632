"""A reconcile that waits, as `def` or as `async def`; and keys that each keep an idle task."""

import asyncio
import time

import controllerkit as ck
from benchmarks.contenders import probe
from benchmarks.contenders.scenario import play

WAIT_SECONDS, WORKERS = 0.02, 32
MAP = "v1/ConfigMap"


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


async def waiting(manager, keys, style):
    seen = set()

    def plain(key, ctx):
        ctx.get(MAP, "settings")
        time.sleep(WAIT_SECONDS)
        seen.add(key)

    async def asynchronous(key, ctx):
        await ctx.get(MAP, "settings")
        await asyncio.sleep(WAIT_SECONDS)
        seen.add(key)

    jobs = ck.Reconciler("jobs", plain if style == "def" else asynchronous, workers=WORKERS)
    await manager.get(MAP, "settings")  # The cache is filled before the clock starts.
    await manager.start(jobs)
    started = time.perf_counter()
    for key in range(keys):
        jobs.enqueue(key)
    await until(lambda: len(seen) == keys)
    probe.report("done", seconds=time.perf_counter() - started, total=sum(seen))


async def idle(manager, keys, style):
    """Every key runs once without a task first, so that the growth is that of the tasks alone."""
    ran, running, wanted = set(), [], False

    async def daemon(task_ctx, key):
        running.append(key)
        await asyncio.sleep(3600)

    async def reconcile(key, ctx):
        ran.add(key)
        if wanted:
            ctx.ensure_task("daemon", daemon, key)

    jobs = ck.Reconciler("jobs", reconcile)
    await manager.start(jobs)
    for key in range(keys):
        jobs.enqueue(key)
    await until(lambda: len(ran) == keys)
    probe.report("before")
    wanted = True
    for key in range(keys):
        jobs.enqueue(key)
    await until(lambda: len(running) == keys)
    probe.report("done", total=sum(running))


def main(workload, keys, style=None):
    manager = ck.Manager()
    scenario = {"waiting": waiting, "idle": idle}[workload]
    play(manager, lambda: scenario(manager, keys, style))


if __name__ == "__main__":
    main(**probe.settings())
