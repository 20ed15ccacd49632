"""The benchmark of a takeover: from a free Lease to a standby's first reconcile.

It runs on quiet Pods and on busy ones, since a server can prove more about a kind that changes.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator
from functools import partial

from benchmarks import pods
from benchmarks.cluster import Cluster
from benchmarks.model import CPU, Benchmark, Contender, Figures, Target, require
from benchmarks.rig import Rig
from benchmarks.suites.caching import OURS, PODS, read_every_pod

SERVER, FIRST = "server's CPU (s)", "first reconcile (s)"
BUSY = f"{OURS}-busy"

_CHANGES_A_SECOND = 10
_LEASES = "/apis/coordination.k8s.io/v1/namespaces/default/leases"
_LEASE = "takeover"


@contextlib.asynccontextmanager
async def _with_pods(rig: Rig, busy: bool) -> AsyncIterator[None]:
    """As in any cluster, the latest write was not to a Pod. With `busy`, one Pod keeps changing."""
    cluster = rig.cluster
    await pods.fill(cluster, rig.settings["pods"])
    template = await pods.template(cluster)
    await _give_lease_to(cluster, f"predecessor-{time.time_ns()}")

    async def change() -> None:
        for second in itertools.count(pods.EPOCH + 1):
            await cluster.put([[pods.stored(template, 0, second)]])
            await asyncio.sleep(1 / _CHANGES_A_SECOND)

    changing = asyncio.create_task(change() if busy else asyncio.sleep(0))
    try:
        yield
        require(not (busy and changing.done()), "the Pod stopped changing")
    finally:
        changing.cancel()
        await asyncio.wait([changing])


async def _give_lease_to(cluster: Cluster, holder: str) -> None:
    await cluster.create(_LEASES, {"metadata": {"name": _LEASE}})
    spec = {"holderIdentity": holder, "leaseDurationSeconds": 3600}
    await cluster.patch(f"{_LEASES}/{_LEASE}", {"spec": spec})


async def take_over(rig: Rig, busy: bool) -> Figures:
    count, cluster = rig.settings["pods"], rig.cluster
    async with _with_pods(rig, busy):
        process = rig.start("ck_pods", workload="standby", count=count, lease=_LEASE)
        ready = await process.report("standby")
        await asyncio.gather(cluster.collect_garbage(), asyncio.sleep(1))
        require(not process.reports("leading"), "it worked without the Lease")
        before, began = cluster.cpu_seconds(), time.monotonic()
        await _give_lease_to(cluster, "")
        leading = await process.report("leading")
        server = cluster.cpu_seconds() - before
        await read_every_pod(process, count)
    return {FIRST: leading["at"] - began, CPU: leading["cpu"] - ready["cpu"], SERVER: server}


TAKEOVER = Benchmark(
    "takeover",
    "A takeover with {pods:,} Pods cached, from the Lease's release",
    {name: Contender(partial(take_over, busy=name == BUSY)) for name in (OURS, BUSY)},
    (
        Target("quiet Pods: time to the first reconcile", (OURS, FIRST), unit="s"),
        Target("busy Pods: time to the first reconcile", (BUSY, FIRST), unit="s"),
    ),
    PODS,
)
