"""The benchmarks of a running controller: the cost of updates, and their latency."""

import asyncio
import random
import secrets
import time
from collections.abc import Callable
from functools import partial

from benchmarks import objects, peers, pods
from benchmarks.contenders import probe
from benchmarks.model import CPU, MEMORY, WALL, Benchmark, Contender, Figures, Target, require
from benchmarks.processes import Process
from benchmarks.rig import Rig
from benchmarks.suites.caching import GO, OURS, PODS, RUST, compiled, module

UPDATES_A_SECOND = 1000
RECONCILE_MS = 5
P99 = "p99 (ms)"


async def churn(start: Callable[..., Process], rig: Rig) -> Figures:
    """Each Pod of one namespace gets a new start time, round after round."""
    cluster, count, updates = rig.cluster, rig.settings["pods"], rig.settings["updates"]
    await pods.fill(cluster, count)
    template, numbers = await pods.template(cluster), range(0, count, pods.NAMESPACES)
    first = pods.EPOCH + random.randrange(1, 10**8)
    rounds = range(first, first + max(1, updates // len(numbers)))
    process = start(
        rig, namespace=pods.namespace(0), count=len(numbers), last=pods.timestamp(rounds[-1])
    )
    ready = await process.report("ready")
    for started in rounds:
        batches = ([pods.stored(template, number, started)] for number in numbers)
        await cluster.put(batches, UPDATES_A_SECOND)
    done = await process.report("done")
    require(done["checksum"] == pods.checksum(numbers), "it missed the last state of a Pod")
    return {CPU: done["cpu"] - ready["cpu"], MEMORY: done["peak"], WALL: done["at"] - ready["at"]}


CHURN = Benchmark(
    "churn",
    "{updates:,} updates of Pods through a watch",
    {
        OURS: Contender(partial(churn, module("ck_pods", workload="churn"))),
        GO: Contender(partial(churn, compiled(workload="churn")), peers.CONTROLLER_RUNTIME),
        RUST: Contender(partial(churn, compiled(workload="churn")), peers.KUBE_RS),
        "aiohttp": Contender(partial(churn, module("bare", workload="churn")), peers.AIOHTTP),
    },
    (
        Target(f"CPU / {GO}'s", (OURS, CPU), (GO, CPU), 0.6),
        Target(f"CPU / {RUST}'s", (OURS, CPU), (RUST, CPU)),
        Target("CPU / a bare watch's", (OURS, CPU), ("aiohttp", CPU), 1.5),
    ),
    {**PODS, "updates": 20_000},
)


async def latency(start: Callable[..., Process], rig: Rig) -> Figures:
    cluster, count, writes = rig.cluster, rig.settings["objects"], rig.settings["writes"]
    namespace, token = await objects.config_maps(cluster, count), secrets.token_hex(4)
    process = start(rig, namespace=namespace, count=count, writes=writes, token=token)
    await process.report("ready")
    replies, chance = {}, random.Random(0)
    # These objects are at the far end of a backlog.
    for name in map(objects.name, range(count - writes, count)):
        await asyncio.sleep(chance.uniform(0.001, 0.004))
        path = f"/api/v1/namespaces/{namespace}/configmaps/{name}"
        await cluster.patch(path, {"data": {"value": token}})
        replies[name] = time.monotonic()
    done = await process.report("done")
    require(done["starts"].keys() == replies.keys(), "it did not see every write")
    delays = [(done["starts"][name] - reply) * 1000 for name, reply in replies.items()]
    shares = {f"p{p} (ms)": probe.percentile(delays, p / 100) for p in (50, 90, 99)}
    return {**shares, **process.figures(done)}


LATENCY = Benchmark(
    "latency",
    "From the reply to the reconcile, for {writes:,} writes among {objects:,} ConfigMaps",
    {
        OURS: Contender(partial(latency, module("ck_small", workload="latency"))),
        "controllerkit-backlog": Contender(
            partial(
                latency,
                module("ck_small", workload="latency", reconcile_seconds=RECONCILE_MS / 1000),
            )
        ),
        "aiohttp": Contender(partial(latency, module("bare", workload="latency")), peers.AIOHTTP),
    },
    (
        Target("p99 above a bare watch's", (OURS, P99), ("aiohttp", P99), 2, unit="ms"),
        Target(
            f"the same behind a backlog of {RECONCILE_MS} ms reconciles",
            ("controllerkit-backlog", P99),
            ("aiohttp", P99),
            2 + RECONCILE_MS,
            unit="ms",
        ),
    ),
    {"objects": 20_000, "writes": 1000},
)
