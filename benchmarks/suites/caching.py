"""The benchmarks of filling a cache of Pods."""

from collections.abc import Callable
from functools import partial

from benchmarks import peers, pods
from benchmarks.model import (
    CPU,
    KERNEL,
    MEMORY,
    USER,
    WALL,
    Benchmark,
    Contender,
    Figures,
    Target,
    require,
)
from benchmarks.processes import Process, Report
from benchmarks.rig import Rig

PODS = {"pods": 20_000}
OURS, UNCOMPRESSED = "controllerkit", "controllerkit-uncompressed"
GO, RUST = peers.CONTROLLER_RUNTIME.name, peers.KUBE_RS.name
TENTH = "controllerkit-tenth"


async def read_every_pod(process: Process, count: int) -> Report:
    report = await process.report("done")
    require(report["checksum"] == pods.checksum(range(count)), "it did not read every Pod")
    return report


async def fill_cache(start: Callable[..., Process], rig: Rig) -> Figures:
    count = rig.settings["pods"]
    await pods.fill(rig.cluster, count)
    process = start(rig, count=count)
    done = await read_every_pod(process, count)
    return _cost(process, done)


async def fill_cache_with_a_tenth(rig: Rig) -> Figures:
    """A label selects them, so that the same Pods serve both sizes."""
    await pods.fill(rig.cluster, rig.settings["pods"])
    numbers = [number for number in range(rig.settings["pods"]) if not pods.tenth(number)]
    process = rig.start("ck_pods", workload="cache", count=len(numbers), labels=pods.FIRST_TENTH)
    done = await process.report("done")
    require(done["checksum"] == pods.checksum(numbers), "it did not read every Pod")
    return _cost(process, done)


def _cost(process: Process, done: Report) -> Figures:
    return {**process.figures(done), USER: done["cpu"] - done["kernel"], KERNEL: done["kernel"]}


def module(name: str, **fixed: object) -> Callable[..., Process]:
    """A function that starts this module of `contenders` on a rig."""
    return lambda rig, **settings: rig.start(name, **fixed, **settings)


def compiled(**fixed: object) -> Callable[..., Process]:
    """A function that starts the program of the contender's peer on a rig."""
    return lambda rig, **settings: rig.start_compiled(**fixed, **settings)


def kopf(name: str) -> Callable[..., Process]:
    def start(rig: Rig, namespace: str = "", **settings: object) -> Process:
        scope = f"--namespace={namespace}" if namespace else "--all-namespaces"
        flags = ("--standalone", "--quiet", scope, f"--module=benchmarks.contenders.{name}")
        return rig.start_module("kopf", "run", *flags, **settings)

    return start


CACHING = Contender(partial(fill_cache, module("ck_pods", workload="cache")))
_COMPILED = {
    peer.name: Contender(partial(fill_cache, compiled(workload="cache")), peer)
    for peer in (peers.CONTROLLER_RUNTIME, peers.KUBE_RS)
}


def _against_compiled(cpu: float, memory: float, wall: float) -> tuple[Target, ...]:
    return (
        Target(f"CPU / {GO}'s", (OURS, CPU), (GO, CPU), cpu),
        Target(f"user CPU / {GO}'s", (OURS, USER), (GO, USER), 1),
        Target(f"peak memory / {GO}'s", (OURS, MEMORY), (GO, MEMORY), memory),
        Target(f"wall time / {GO}'s", (OURS, WALL), (GO, WALL), wall),
        Target(f"peak memory / {RUST}'s", (OURS, MEMORY), (RUST, MEMORY), 1, "under"),
        Target(f"CPU / {RUST}'s", (OURS, CPU), (RUST, CPU)),
    )


CACHE = Benchmark(
    "cache",
    "{pods:,} Pods, from the start until each was reconciled once",
    {
        UNCOMPRESSED: Contender(
            partial(fill_cache, module("ck_pods", workload="cache", compress=False))
        ),
        OURS: CACHING,
        **_COMPILED,
        "kopf": Contender(partial(fill_cache, kopf("kopf_cache")), peers.KOPF),
        "cloudcoil": Contender(partial(fill_cache, module("cloudcoil_cache")), peers.CLOUDCOIL),
        "aiohttp": Contender(partial(fill_cache, module("bare", workload="cache")), peers.AIOHTTP),
    },
    (
        *_against_compiled(cpu=0.5, memory=0.15, wall=1),
        Target("CPU / kopf's", (OURS, CPU), ("kopf", CPU), 1 / 15),
        Target(f"uncompressed: CPU / {GO}'s", (UNCOMPRESSED, CPU), (GO, CPU), 0.8),
        Target("uncompressed: CPU / kopf's", (UNCOMPRESSED, CPU), ("kopf", CPU), 1 / 15),
        Target(f"uncompressed: peak memory / {GO}'s", (UNCOMPRESSED, MEMORY), (GO, MEMORY), 1 / 4),
        Target("CPU with compression / without", (OURS, CPU), (UNCOMPRESSED, CPU), 1.15, "under"),
        Target("CPU / cloudcoil's", (OURS, CPU), ("cloudcoil", CPU)),
        Target("CPU / bare aiohttp's", (OURS, CPU), ("aiohttp", CPU)),
    ),
    PODS,
)

LARGE_CACHE = Benchmark(
    "cache-large",
    "{pods:,} Pods, from the start until each was reconciled once",
    {TENTH: Contender(fill_cache_with_a_tenth), OURS: CACHING, **_COMPILED},
    (
        *_against_compiled(cpu=0.6, memory=0.2, wall=1.2),
        Target("CPU / that for a tenth", (OURS, CPU), (TENTH, CPU), 12),
        Target("peak memory / that for a tenth", (OURS, MEMORY), (TENTH, MEMORY), 12),
    ),
    {"pods": 150_000},
)
