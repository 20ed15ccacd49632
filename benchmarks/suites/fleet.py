"""The benchmark of a fleet: what each idle cluster costs, and how that grows."""

from functools import partial

from benchmarks.contenders import probe
from benchmarks.model import CPU, MEMORY, Benchmark, Contender, Figures, Target, require
from benchmarks.rig import Rig

SOCKETS, EACH = "sockets for each cluster", "MB for each cluster"
_NAMESPACE = "fleet"
_RESOURCES = ("configmaps", "secrets", "serviceaccounts", "limitranges", "resourcequotas")


async def join(size: str, rig: Rig) -> Figures:
    """What the manager costs with its first cluster is taken off."""
    count = rig.settings[size]
    await rig.cluster.create("/api/v1/namespaces", {"metadata": {"name": _NAMESPACE}})
    for resource in _RESOURCES:
        body = {"metadata": {"name": "one", "labels": {"fleet": ""}}}
        await rig.cluster.create(f"/api/v1/namespaces/{_NAMESPACE}/{resource}", body)
    process = rig.start("ck_fleet", count=count, resources=_RESOURCES, namespace=_NAMESPACE)
    ready, done = await process.report("ready"), await process.report("done")
    pairs = (f"cluster-{number}/{kind}" for number in range(count) for kind in _RESOURCES)
    expected = sum(probe.checksum(pair, "one") for pair in pairs)
    reconciled = await process.report("reconciled")
    require(reconciled["checksum"] == expected, "it did not read every kind in every cluster")
    before, after = process.figures(ready), process.figures(done)
    added = {name: after[name] - before[name] for name in after}
    return added | {SOCKETS: (done["files"] - ready["files"]) / count, EACH: added[MEMORY] / count}


FLEET = Benchmark(
    "fleet",
    "From {small:,} to {large:,} clusters, with five kinds each",
    {size: Contender(partial(join, size)) for size in ("small", "large")},
    (
        Target("sockets for each idle cluster", ("large", SOCKETS), limit=2),
        Target("MB for each idle cluster", ("large", EACH), limit=1.5),
        Target("CPU, large / small", ("large", CPU), ("small", CPU), 12),
    ),
    {"small": 20, "large": 200},
)
