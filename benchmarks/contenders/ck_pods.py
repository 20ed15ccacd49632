"""Controllers of typed Pods: the first sync, a takeover and a stream of updates."""

import asyncio
from datetime import datetime

import controllerkit as ck
from benchmarks.contenders import probe
from benchmarks.contenders.scenario import play
from controllerkit.kinds.core.v1 import Pod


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


if __name__ == "__main__":
    given = probe.settings()
    globals()[given.pop("workload")](**given)
