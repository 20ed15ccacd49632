"""Controllers of typed Pods: the first sync, a stream of updates, a relist and a restart."""

import asyncio
import time
from datetime import datetime

import controllerkit as ck
from benchmarks.contenders import probe
from benchmarks.contenders.scenario import play
from controllerkit.kinds.core.v1 import Pod

PODS, NAMESPACES = ck.GVK.parse("v1/Pod"), ck.GVK.parse("v1/Namespace")


def cache(count, compress=True, labels=None):
    tally = probe.Tally(count)

    async def reconcile(key, ctx):
        pod = await ctx.get(Pod, key)
        if tally.add(key.name, pod.status.pod_ip):
            ctx.manager.request_stop()

    caches = [] if compress else [ck.CacheOptions(Pod, compress=False)]
    chosen = {"options": ck.ListOptions(labels=labels)} if labels else {}
    ck.run(ck.Manager(ck.Controller(Pod, reconcile, **chosen), caches=caches, sync_timeout=3600))


def standby(count, lease):
    tally, first, done = probe.Tally(count), probe.Tally(1, "leading"), asyncio.Event()

    async def reconcile(key, ctx):
        first.add("", "")
        if tally.add(key.name, (await ctx.get(Pod, key)).status.pod_ip):
            done.set()

    async def scenario():
        probe.report("standby")
        await done.wait()

    play(ck.Manager(ck.Controller(Pod, reconcile), lease=ck.Lease(lease, "default")), scenario)


def churn(namespace, count, last):
    synced, tally = probe.Tally(count, "ready"), probe.Tally(count)
    last, ready = datetime.fromisoformat(last), False

    async def reconcile(key, ctx):
        nonlocal ready
        status = (await ctx.get(Pod, key)).status
        if not ready:
            ready = synced.add(key.name, status.pod_ip)
        elif status.start_time == last and tally.add(key.name, status.pod_ip):
            ctx.manager.request_stop()

    ck.run(ck.Manager(ck.Controller(Pod, reconcile), namespaces=[namespace]))


class Changing:
    """A manager whose kinds change. It counts the reconciles of Pods and of the small kind."""

    def __init__(self, count):
        self.manager = ck.Manager(builder=ck.per_kind(self._controller))
        self.pod_runs = 0
        self.small_kind_ran = asyncio.Event()
        self._tally = probe.Tally(count, "ready")
        self._synced = asyncio.Event()

    async def start(self):
        await self.manager.restart([PODS])
        await self._synced.wait()

    def _controller(self, gvk):
        return ck.Controller(Pod, self._pod) if gvk == PODS else ck.Controller(gvk, self._small)

    async def _pod(self, key, ctx):
        self.pod_runs += 1
        if self._tally.add(key.name, (await ctx.get(Pod, key)).status.pod_ip):
            self._synced.set()

    async def _small(self, key):
        self.small_kind_ran.set()


async def timed(work):
    wall, cpu = time.monotonic(), time.process_time()
    await work
    return time.monotonic() - wall, time.process_time() - cpu


def stall(count):
    changing = Changing(count)

    async def scenario():
        await changing.start()
        relist = asyncio.create_task(timed(changing.manager.restart([PODS], force=True)))
        gaps = []
        while not relist.done():
            gaps.append(await timed(asyncio.sleep(0.001)))
        longest, busiest = map(max, zip(*gaps, strict=True))
        probe.report("done", relist=relist.result()[0], stall=longest, stall_cpu=busiest)

    play(changing.manager, scenario)


def kinds(count):
    changing = Changing(count)
    restart = changing.manager.restart

    async def scenario():
        await changing.start()
        before, adds, removals = changing.pod_runs, [], []
        for _ in range(5):
            changing.small_kind_ran.clear()
            adds.append(await timed(restart([PODS, NAMESPACES])))
            await changing.small_kind_ran.wait()
            removals.append(await timed(restart([PODS])))
        disturbed = changing.pod_runs - before
        add, remove = (
            [probe.percentile(column, 0.5) for column in zip(*rows, strict=True)]
            for rows in (adds, removals)
        )
        forced = await timed(restart([PODS], force=True))
        probe.report("done", add=add, remove=remove, forced=forced, disturbed=disturbed)

    play(changing.manager, scenario)


if __name__ == "__main__":
    given = probe.settings()
    globals()[given.pop("workload")](**given)
