"""The benchmarks of more objects, more owners and more namespaces."""

import contextlib
from collections.abc import Awaitable, Callable
from functools import partial

import psutil

from benchmarks import objects
from benchmarks.contenders import probe
from benchmarks.model import CPU, MEMORY, WALL, Benchmark, Contender, Figures, Target, require
from benchmarks.processes import Process, Report
from benchmarks.rig import Rig
from benchmarks.suites.caching import OURS

FILES = "open sockets and files"


async def grow(size: str, rig: Rig) -> Figures:
    count = rig.settings[size]
    namespace = await objects.config_maps(rig.cluster, count)
    process = rig.start("ck_small", workload="growth", namespace=namespace, count=count)
    ready, done = await process.report("ready"), await process.report("done")
    pairs = ((objects.name(n), objects.name((n + 1) % count)) for n in range(count))
    expected = sum(probe.checksum(*pair) for pair in pairs)
    require(done["checksum"] == expected, "it did not read the neighbour of every object")
    return _between(process, ready, done)


def _between(process: Process, first: Report, last: Report) -> Figures:
    """What importing costs is taken off, since it would flatter the ratio."""
    before, after = process.figures(first), process.figures(last)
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


async def lead(size: str, rig: Rig) -> Figures:
    namespaces = await objects.tenants(rig.cluster, rig.settings[size])
    process = rig.start("ck_small", workload="lead", namespaces=namespaces)
    ready, done = await process.report("ready"), await process.report("done")
    expected = sum(probe.checksum(one, one) for one in namespaces)
    require(done["checksum"] == expected, "it did not read the object of every namespace")
    return _between(process, ready, done)


async def list_by_label(size: str, rig: Rig) -> Figures:
    count = rig.settings[size]
    await objects.owners(rig.cluster, count)
    process = rig.start("ck_small", workload="owners", namespace=objects.OWNERS, count=count)
    ready, done = await process.report("ready"), await process.report("done")
    names = map(objects.name, range(count))
    expected = sum(probe.checksum(name, f"{name}-0 {name}-1 {name}-2") for name in names)
    require(done["checksum"] == expected, "it did not list the objects of every owner")
    return _between(process, ready, done)


def _tenfold(name: str, title: str, run: Callable[[str, Rig], Awaitable[Figures]]) -> Benchmark:
    return Benchmark(
        name,
        "From {small:,} to {large:,} " + title,
        {size: Contender(partial(run, size)) for size in ("small", "large")},
        (Target("CPU, large / small", ("large", CPU), ("small", CPU), 12),),
        {"small": 100, "large": 1000},
    )


MORE_NAMESPACES = _tenfold("more-namespaces", "namespaces, under a Lease", lead)
MORE_OWNERS = _tenfold("more-owners", "owners, each listing by a label of its own", list_by_label)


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
    },
    (
        Target("open sockets and files at the peak", (OURS, FILES), limit=40, bound="under"),
        Target(
            "peak memory / that of cluster-wide watches",
            (OURS, MEMORY),
            ("cluster-wide", MEMORY),
            1.5,
        ),
    ),
    {"namespaces": 500},
)
