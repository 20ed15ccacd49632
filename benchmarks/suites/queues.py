"""The benchmark of the work queue, which needs no cluster."""

from functools import partial

from benchmarks.model import Benchmark, Contender, Figures, Target, require
from benchmarks.rig import Rig

RATE, TURN = "keys a second", "longest turn (ms)"


async def carry_keys(workload: str, rig: Rig) -> Figures:
    keys = rig.settings["keys"]
    process = rig.start("queues", workload=workload, **rig.settings)
    carried = await process.report("carried")
    require(carried["total"] == sum(range(keys)), "not every key reached a worker")
    waits = (await process.report("done"))["waits"]
    return {
        RATE: keys / carried["seconds"],
        **{f"wait p{p} (ms)": wait * 1000 for p, wait in zip((50, 90, 99), waits, strict=True)},
        TURN: carried["turn"] * 1000,
        **process.figures(carried),
    }


QUEUE = Benchmark(
    "queue",
    "{keys:,} keys through {workers} workers",
    {
        "WorkQueue": Contender(partial(carry_keys, "plain")),
        "WorkQueue-metrics": Contender(partial(carry_keys, "metrics")),
        "Reconciler": Contender(partial(carry_keys, "reconciler")),
        "Reconciler-groups": Contender(partial(carry_keys, "groups")),
        "asyncio.Queue": Contender(partial(carry_keys, "bare"), ours=False),
    },
    (
        Target(
            "throughput / asyncio.Queue's",
            ("WorkQueue", RATE),
            ("asyncio.Queue", RATE),
            1,
            "at least",
        ),
        Target(
            "throughput with metrics / without",
            ("WorkQueue-metrics", RATE),
            ("WorkQueue", RATE),
            0.85,
            "at least",
        ),
        Target(
            "a Reconciler's throughput / asyncio.Queue's",
            ("Reconciler", RATE),
            ("asyncio.Queue", RATE),
            1 / 3,
            "at least",
        ),
        Target(
            "throughput with 10,000 groups / with none",
            ("Reconciler-groups", RATE),
            ("Reconciler", RATE),
            0.5,
            "at least",
        ),
        Target("longest wait of a timer and a read", ("Reconciler", TURN), limit=100, unit="ms"),
    ),
    {"keys": 1_000_000},
    needs_cluster=False,
)
