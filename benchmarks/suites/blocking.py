"""The cost of Python's other ways of working: a plain `def` reconcile, and long tasks."""

from functools import partial

from benchmarks.model import Benchmark, Contender, Figures, Target, require
from benchmarks.rig import Rig

RATE, EACH = "runs a second", "memory for each (kB)"


async def wait_in_each_run(style: str, rig: Rig) -> Figures:
    keys = rig.settings["runs"]
    process = rig.start("ck_blocking", workload="waiting", keys=keys, style=style)
    done = await process.report("done")
    require(done["total"] == sum(range(keys)), "not every key ran")
    return {RATE: keys / done["seconds"], **process.figures(done)}


BLOCKING = Benchmark(
    "blocking",
    "{runs:,} runs on 32 workers, each with a cached read and a wait of 20 ms",
    {style: Contender(partial(wait_in_each_run, style)) for style in ("def", "async-def")},
    (
        Target(
            "def's throughput / async def's", ("def", RATE), ("async-def", RATE), 0.9, "at least"
        ),
    ),
    {"runs": 4800},
)


async def keep_idle_tasks(rig: Rig) -> Figures:
    keys = rig.settings["tasks"]
    process = rig.start("ck_blocking", workload="idle", keys=keys)
    before, done = await process.report("before"), await process.report("done")
    require(done["total"] == sum(range(keys)), "not every task started")
    return {EACH: (done["peak"] - before["peak"]) * 2**20 / 1000 / keys, **process.figures(done)}


TASKS = Benchmark(
    "tasks",
    "{tasks:,} keys with an idle async task each",
    {"controllerkit": Contender(keep_idle_tasks)},
    (Target("memory of an idle task", ("controllerkit", EACH), limit=5, bound="under", unit="kB"),),
    {"tasks": 10_000},
    needs_cluster=False,
)
