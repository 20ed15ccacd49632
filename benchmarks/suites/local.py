"""The benchmarks of one process alone: the queue, and importing."""

import statistics
from functools import partial

from benchmarks.model import Benchmark, Contender, Figures, Target, require
from benchmarks.rig import Rig

RATE, TURN, IMPORTING = "keys a second", "longest turn (ms)", "import (ms)"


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
        Target("longest wait of a timer and a read", ("Reconciler", TURN), limit=100, unit="ms"),
    ),
    {"keys": 1_000_000},
    needs_cluster=False,
)


async def import_module(module: str, export: str, rig: Rig) -> Figures:
    samples = []
    for _ in range(5):
        process = rig.start("importing", module)
        done = await process.report("done")
        require(export in done["names"], f"{module} has no {export}")
        samples.append({IMPORTING: done["seconds"] * 1000, **process.figures(done)})
        await process.until(lambda p=process: p.popen.poll() is not None, "it exited")
    return {name: statistics.median(sample[name] for sample in samples) for name in samples[0]}


IMPORT = Benchmark(
    "import",
    "Importing the package in a new process",
    {
        "controllerkit": Contender(partial(import_module, "controllerkit", "Manager")),
        "aiohttp": Contender(partial(import_module, "aiohttp", "ClientSession"), ours=False),
    },
    (Target("time / aiohttp's", ("controllerkit", IMPORTING), ("aiohttp", IMPORTING), 1.5),),
    needs_cluster=False,
)
