"""The benchmarks of a running controller: updates coming in, writes going out, and latency."""

import asyncio
import contextlib
import random
import secrets
import time
from collections.abc import Callable
from functools import partial

from benchmarks import objects, peers, pods, released
from benchmarks.cluster import Cluster
from benchmarks.contenders import probe, rest
from benchmarks.model import CPU, MEMORY, WALL, Benchmark, Contender, Figures, Target, require
from benchmarks.processes import Process
from benchmarks.rig import Rig
from benchmarks.suites.caching import GO, OURS, PODS, RUST, compiled, kopf, module

UPDATES_A_SECOND = 1000
RECONCILE_MS = 5
P99 = "p99 (ms)"
RELEASED = released.twin(OURS)


async def churn(start: Callable[..., Process], rig: Rig) -> Figures:
    """Each Pod of one namespace gets a new start time, round after round."""
    cluster, count, updates = rig.cluster, rig.settings["pods"], rig.settings["updates"]
    await pods.fill(cluster, count)
    await cluster.compact()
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
        RELEASED: released.on_release(
            Contender(partial(churn, module("ck_pods", workload="churn")))
        ),
        "aiohttp": Contender(partial(churn, module("bare", workload="churn")), peers.AIOHTTP),
    },
    (
        Target(f"CPU / {GO}'s", (OURS, CPU), (GO, CPU), 1),
        Target(f"CPU / {RUST}'s", (OURS, CPU), (RUST, CPU)),
        Target("CPU / a bare watch's", (OURS, CPU), ("aiohttp", CPU), 1.5),
        Target(f"CPU / {released.VERSION}'s", (OURS, CPU), (RELEASED, CPU), 1.1),
    ),
    {**PODS, "updates": 20_000},
)


async def _statuses_set(cluster: Cluster, path: str, count: int, opened: asyncio.Event) -> float:
    """Return the time at which the last Widget had the right status."""
    left = {objects.name(number): objects.size(number) for number in range(count)}
    async with contextlib.aclosing(rest.watch(cluster.api, path, opened.set)) as widgets:
        while left:
            widget = await anext(widgets)
            name = widget["metadata"]["name"]
            if name in left and widget.get("status", {}).get("size") == left[name]:
                del left[name]
    return time.monotonic()


async def write_statuses(start: Callable[..., Process], rig: Rig) -> Figures:
    count, opened = rig.settings["objects"], asyncio.Event()
    namespace, path = await objects.widgets(rig.cluster, count)
    watching = asyncio.create_task(_statuses_set(rig.cluster, path, count, opened))
    watching.add_done_callback(lambda _: opened.set())
    try:
        await opened.wait()
        process = start(rig, namespace=namespace)
        await process.until(watching.done, "every Widget had its status")
    finally:
        watching.cancel()
        await asyncio.wait([watching])
    await process.quiet()  # Handling the echoes of its writes is part of the cost.
    return {**process.usage(), WALL: watching.result() - process.started}


WRITES = Benchmark(
    "writes",
    "Setting the status of {objects:,} custom objects",
    {
        OURS: Contender(partial(write_statuses, module("ck_writes"))),
        "controllerkit-http1": Contender(partial(write_statuses, module("ck_writes", http1=True))),
        "controllerkit-uvloop": Contender(
            partial(write_statuses, module("ck_writes", uvloop=True))
        ),
        "kopf": Contender(partial(write_statuses, kopf("kopf_writes")), peers.KOPF),
        "cloudcoil": Contender(
            partial(write_statuses, module("cloudcoil_writes")), peers.CLOUDCOIL
        ),
        "aiohttp": Contender(
            partial(write_statuses, module("bare", workload="writes")), peers.AIOHTTP
        ),
        "aiohttp-watching": Contender(
            partial(write_statuses, module("bare", workload="writes", watching=True)), peers.AIOHTTP
        ),
    },
    (
        Target("CPU / bare aiohttp's", (OURS, CPU), ("aiohttp", CPU)),
        Target("CPU on HTTP/2 / on HTTP/1.1", (OURS, CPU), ("controllerkit-http1", CPU)),
        Target("CPU / kopf's", (OURS, CPU), ("kopf", CPU), 1 / 4),
        Target("CPU / cloudcoil's", (OURS, CPU), ("cloudcoil", CPU)),
        Target("CPU / that of bare aiohttp with a watch", (OURS, CPU), ("aiohttp-watching", CPU)),
        Target("CPU on uvloop / on asyncio's loop", ("controllerkit-uvloop", CPU), (OURS, CPU)),
    ),
    {"objects": 2000},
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
