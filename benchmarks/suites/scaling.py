"""The benchmarks of more: more objects, more replicas, more kinds and more namespaces."""

import asyncio
import contextlib
import secrets
import time
from collections import Counter
from functools import partial

import psutil

from benchmarks import objects, released
from benchmarks.contenders import probe
from benchmarks.model import CPU, MEMORY, WALL, Benchmark, Contender, Figures, Target, require
from benchmarks.processes import Process
from benchmarks.rig import Rig
from benchmarks.suites.caching import OURS

RATE, RUNNING = "reconciles a second", "share of kinds running"
FILES = "open sockets and files"
RELEASED = released.twin(OURS)
_SHARDS = 32


async def grow(size: str, rig: Rig) -> Figures:
    """What importing costs is taken off, since it would flatter the ratio."""
    count = rig.settings[size]
    namespace = await objects.config_maps(rig.cluster, count)
    process = rig.start("ck_small", workload="growth", namespace=namespace, count=count)
    ready, done = await process.report("ready"), await process.report("done")
    pairs = ((objects.name(n), objects.name((n + 1) % count)) for n in range(count))
    expected = sum(probe.checksum(*pair) for pair in pairs)
    require(done["checksum"] == expected, "it did not read the neighbour of every object")
    before, after = process.figures(ready), process.figures(done)
    return {name: after[name] - before[name] for name in after}


GROWTH = Benchmark(
    "growth",
    "From {small:,} to {large:,} small objects, with a read subscription each",
    {size: Contender(partial(grow, size)) for size in ("small", "large")},
    (
        Target("CPU, large / small", ("large", CPU), ("small", CPU), 12),
        Target("peak memory, large / small", ("large", MEMORY), ("small", MEMORY), 12),
        Target("wall time, large / small", ("large", WALL), ("small", WALL)),
    ),
    {"small": 20_000, "large": 200_000},
)


async def _shared_out(rig: Rig, namespace: str, name: str, processes: list[Process]) -> None:
    path = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
    selector = f"controllerkit.dev/shards={name},controllerkit.dev/shard"
    while True:
        leases = (await rig.cluster.get(path, labelSelector=selector))["items"]
        held = Counter(filter(None, (lease["spec"].get("holderIdentity") for lease in leases)))
        if list(held.values()) == [_SHARDS // len(processes)] * len(processes):
            break
        for process in processes:
            process.check("the shards were shared out")
        await asyncio.sleep(0.1)
    for process in processes:
        await process.quiet()


async def shard(replicas: int, rig: Rig) -> Figures:
    count, name, trigger = rig.settings["objects"], f"run-{secrets.token_hex(4)}", objects.name(0)
    namespace = await objects.config_maps(rig.cluster, count)
    settings = {"workload": "shards", "namespace": namespace, "name": name, "trigger": trigger}
    processes = [rig.start("ck_small", **settings) for _ in range(replicas)]
    await _shared_out(rig, namespace, name, processes)
    started = time.monotonic()
    path = f"/api/v1/namespaces/{namespace}/configmaps/{trigger}"
    await rig.cluster.patch(path, {"data": {"value": name}})
    # Each look takes time from a replica, and the reports carry their own times.
    while len(reports := [r for process in processes for r in process.reports("worked")]) < count:
        for process in processes:
            process.check("every key was reconciled")
        await asyncio.sleep(0.25)
    names = sorted(report["name"] for report in reports)
    require(names == list(map(objects.name, range(count))), "not every key ran exactly once")
    seconds = max(report["at"] for report in reports) - started
    usage = [process.usage() for process in processes]
    totals = {figure: sum(each[figure] for each in usage) for figure in (CPU, MEMORY)}
    return {RATE: count / seconds, **totals, WALL: seconds}


SHARDS = Benchmark(
    "shards",
    "{objects:,} CPU-bound reconciles on sharded replicas",
    {"one-replica": Contender(partial(shard, 1)), "two-replicas": Contender(partial(shard, 2))},
    (
        Target(
            "throughput of two replicas / one",
            ("two-replicas", RATE),
            ("one-replica", RATE),
            1.6,
            "at least",
        ),
    ),
    {"objects": 1000},
)


async def run_many_kinds(rig: Rig) -> Figures:
    kinds = await objects.kinds(rig.cluster, rig.settings["kinds"])
    process = rig.start("ck_small", workload="many_kinds", kinds=kinds)
    expected = sum(probe.checksum(kind, objects.size(n)) for n, kind in enumerate(kinds))
    reconciled = await process.report("reconciled")
    require(reconciled["checksum"] == expected, "it did not read the object of every kind")
    done = await process.report("done")
    return {RUNNING: done["running"], **process.figures(done)}


MANY_KINDS = Benchmark(
    "many-kinds",
    "One manager with {kinds:,} kinds",
    {OURS: Contender(run_many_kinds), RELEASED: released.on_release(Contender(run_many_kinds))},
    (
        Target("kinds running / kinds asked for", (OURS, RUNNING), limit=1, bound="at least"),
        Target(f"peak memory / {released.VERSION}'s", (OURS, MEMORY), (RELEASED, MEMORY), 1 / 2),
        Target(f"CPU / {released.VERSION}'s", (OURS, CPU), (RELEASED, CPU)),
    ),
    {"kinds": 300},
)


async def run_many_namespaces(rig: Rig, cluster_wide: bool = False) -> Figures:
    namespaces = await objects.tenants(rig.cluster, rig.settings["namespaces"])
    resources = objects.TENANT_RESOURCES
    settings = {"resources": resources, "namespaces": namespaces, "cluster_wide": cluster_wide}
    process = rig.start("ck_small", workload="many_namespaces", **settings)
    observed, most_files = psutil.Process(process.popen.pid), 0

    def is_done() -> bool:
        nonlocal most_files
        with contextlib.suppress(psutil.Error):
            most_files = max(most_files, observed.num_fds())
        return bool(process.reports("done"))

    await process.until(is_done, "every object was reconciled")
    expected = sum(probe.checksum(f"{kind}/{one}", one) for kind in resources for one in namespaces)
    reconciled = await process.report("reconciled")
    require(reconciled["checksum"] == expected, "it did not read the objects of every namespace")
    return {FILES: most_files, **process.figures(await process.report("done"))}


MANY_NAMESPACES = Benchmark(
    "namespaces",
    "Three kinds in each of {namespaces:,} namespaces, until each object was reconciled",
    {
        "cluster-wide": Contender(partial(run_many_namespaces, cluster_wide=True), ours=False),
        OURS: Contender(run_many_namespaces),
        RELEASED: released.on_release(Contender(run_many_namespaces)),
    },
    (
        Target("open sockets and files at the peak", (OURS, FILES), limit=40, bound="under"),
        Target(f"CPU / {released.VERSION}'s", (OURS, CPU), (RELEASED, CPU), 1 / 4),
        Target(
            "peak memory / that of cluster-wide watches",
            (OURS, MEMORY),
            ("cluster-wide", MEMORY),
            1.5,
        ),
    ),
    {"namespaces": 500},
)
