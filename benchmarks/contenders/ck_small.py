"""Controllers of small objects: latency, growth, owners and many namespaces."""

import asyncio
import contextlib
import time

import controllerkit as ck
from benchmarks.contenders import probe
from benchmarks.contenders.scenario import play
from controllerkit.kinds.core.v1 import ConfigMap, Secret


def latency(namespace, count, writes, token, reconcile_seconds=0):
    """With `reconcile_seconds`, the first list is still being worked off as the writes come."""
    starts, runs = {}, 0

    async def reconcile(key, ctx):
        nonlocal runs
        started = time.monotonic()
        runs += 1
        if runs == (1 if reconcile_seconds else count):
            probe.report("ready")
        if (await ctx.get(ConfigMap, key)).data["value"] == token and key.name not in starts:
            starts[key.name] = started
            if len(starts) == writes:
                probe.report("done", starts=starts)
                ctx.manager.request_stop()
        if reconcile_seconds:
            if runs % count == 0:
                controller.enqueue_all()  # Only a scaled-down backlog runs dry.
            await asyncio.sleep(reconcile_seconds)

    controller = ck.Controller(ConfigMap, reconcile)
    ck.run(ck.Manager(controller, namespaces=[namespace]))


def growth(namespace, count):
    tally = probe.Tally(count)

    async def reconcile(key, ctx):
        own = await ctx.get(ConfigMap, key)
        other = await ctx.get(ConfigMap, own.data["next"])
        if tally.add(key.name, other.metadata.name):
            ctx.manager.request_stop()

    probe.report("ready")
    controller = ck.Controller(ConfigMap, reconcile)
    ck.run(ck.Manager(controller, namespaces=[namespace], sync_timeout=600))


def owners(namespace, count):
    tally = probe.Tally(count)

    async def reconcile(key, ctx):
        found = await ctx.list(Secret, ck.ListOptions(labels=key.name))
        if tally.add(key.name, " ".join(each.metadata.name for each in found)):
            ctx.manager.request_stop()

    controller = ck.Controller(ConfigMap, reconcile, reads=[Secret])
    _run_once_ready(ck.Manager(controller, namespaces=[namespace]))


def lead(namespaces):
    tally = probe.Tally(len(namespaces))

    async def reconcile(key, ctx):
        if tally.add(key.namespace, (await ctx.get(ConfigMap, key)).metadata.labels["tenant"]):
            ctx.manager.request_stop()

    controller, lease = ck.Controller(ConfigMap, reconcile), ck.Lease("leader", "default")
    _run_once_ready(ck.Manager(controller, namespaces=namespaces, lease=lease, sync_timeout=600))


def _run_once_ready(manager):
    """Report when `ck.run` has set logging up, so that fewer imports count as work."""

    @contextlib.asynccontextmanager
    async def program():
        probe.report("ready")
        async with manager:
            yield manager

    ck.run(program())


def many_namespaces(resources, namespaces, cluster_wide):
    tally, complete = probe.Tally(len(resources) * len(namespaces), "reconciled"), asyncio.Event()

    def controller(kind):
        async def reconcile(key, ctx):
            labels = (await ctx.get(kind, key))["metadata"]["labels"]
            if tally.add(f"{kind}/{key.namespace}", labels["tenant"]):
                complete.set()

        return ck.Controller(kind, reconcile)

    async def scenario():
        await complete.wait()
        while not manager.health().ready:
            await asyncio.sleep(0.05)
        probe.report("done")

    manager = ck.Manager(
        *map(controller, resources),
        namespaces=None if cluster_wide else namespaces,
        caches=[
            ck.CacheOptions(kind, options=ck.ListOptions(labels="tenant")) for kind in resources
        ],
        sync_timeout=600,
    )
    play(manager, scenario)


if __name__ == "__main__":
    given = probe.settings()
    globals()[given.pop("workload")](**given)
