"""The benchmark of a long life: memory must level off while objects come and go."""

import asyncio
import itertools

import controllerkit as ck
from benchmarks import objects
from benchmarks.model import CPU, MEMORY, Benchmark, Contender, Figures, Target
from benchmarks.rig import Rig
from benchmarks.suites.caching import OURS
from controllerkit.kinds.core.v1 import ConfigMap

ADDED = "added in the last quarter (MB)"
_STATES, _AT_ONCE, _PATIENCE = 3, 4, 60


async def _live(client: ck.Client, number: int) -> None:
    """Create an owner, change it twice and delete it, each time after the operator has followed."""
    metadata = ck.ObjectMeta(name=objects.name(number), namespace=objects.OWNERS)
    for state in range(number * _STATES, (number + 1) * _STATES):
        owner = await client.apply(ConfigMap(metadata=metadata, data={"number": str(state)}))
        await ck.until(client, ConfigMap, ck.Key.of(owner), _is_done, _PATIENCE)
    await client.delete(ConfigMap, ck.Key.of(owner))
    await ck.until_deleted(client, owner, timeout=_PATIENCE)


def _is_done(owner: ConfigMap) -> bool:
    return (owner.metadata.annotations or {}).get("done") == (owner.data or {})["number"]


async def come_and_go(rig: Rig) -> Figures:
    for name in (objects.OWNERS, "hub", "member"):
        await rig.cluster.create("/api/v1/namespaces", {"metadata": {"name": name}})
    process = rig.start("ck_memory", namespace=objects.OWNERS)
    await process.report("ready")
    numbers, peaks = itertools.count(), []
    in_a_lane = max(1, rig.settings["changes"] // (_STATES + 1) // _AT_ONCE // 4)

    async def lane(client: ck.Client) -> None:
        for _ in range(in_a_lane):
            await _live(client, next(numbers))

    async with ck.Client(rig.cluster.address.kubeconfig) as client:
        for _ in range(4):
            await asyncio.gather(*(lane(client) for _ in range(_AT_ONCE)))
            peaks.append(process.usage()[MEMORY])
    by_quarter = {f"peak after quarter {n} (MB)": peak for n, peak in enumerate(peaks, 1)}
    return {CPU: process.usage()[CPU], **by_quarter, ADDED: peaks[-1] - peaks[-2]}


LONG_LIFE = Benchmark(
    "memory",
    "{changes:,} changes to owners that have sets in two clusters, tasks and shards",
    {OURS: Contender(come_and_go)},
    (Target("MB added in the last quarter", (OURS, ADDED), limit=1),),
    {"changes": 6400},
)
