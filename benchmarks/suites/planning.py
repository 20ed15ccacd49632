"""The benchmark of `controllerkit plan`: beside a restart, and as the number of changes grows."""

from functools import partial

from benchmarks import webapps
from benchmarks.model import CPU, MEMORY, Benchmark, Contender, Figures, Target, require
from benchmarks.processes import Process
from benchmarks.rig import Rig
from benchmarks.suites.caching import OURS

TENTH = f"{OURS}-tenth"
RESTART, EMPTY, CHANGED = "restart", "empty plan", "plan of a change"


async def plan(rig: Rig, share: int) -> Figures:
    count = max(1, rig.settings["apps"] // share)
    world, where = webapps.World(rig.cluster, count), {"namespace": webapps.NAMESPACE}
    found: dict[str, Figures] = {}
    async with world.fresh():
        operator = rig.start("ck_operator", count=count, **where)
        await operator.until(partial(world.all_ready, "False"), "all rolled out")
        await world.roll_out(1)
        await operator.until(partial(world.all_ready, "True"), "all were ready")
        await _end(operator)

        operator = rig.start("ck_operator", count=count, **where)
        await operator.report("reconciled")
        found[RESTART] = await _end(operator)

        summaries = {EMPTY: f"No changes for {count:,} ", CHANGED: f"{count:,} of {count:,} "}
        for code, (phase, summary) in enumerate(summaries.items()):
            process = rig.start("ck_plan", changed=phase == CHANGED, **where)
            report = await process.report("done")
            is_right = report["code"] == code and "".join(report["summary"]).startswith(summary)
            require(is_right, f"the {phase} ended with {report['code']}: {report['summary']}")
            found[phase] = process.figures(report)
        await world.check(1)
    return {f"{phase}: {name}": found[phase][name] for phase in found for name in (CPU, MEMORY)}


async def _end(operator: Process) -> Figures:
    await operator.quiet()
    usage = operator.usage()
    operator.popen.kill()
    await operator.until(lambda: operator.popen.poll() is not None, "it exited")
    return usage


def _growth(label: str, figure: str) -> Target:
    name = f"{CHANGED}: {figure}"
    return Target(f"all apps change: {label} / that for a tenth", (OURS, name), (TENTH, name), 12)


PLAN = Benchmark(
    "plan",
    "A plan for {apps:,} WebApps",
    {OURS: Contender(partial(plan, share=1)), TENTH: Contender(partial(plan, share=10))},
    (
        Target(
            "an empty plan's CPU / a restart's",
            (OURS, f"{EMPTY}: {CPU}"),
            (OURS, f"{RESTART}: {CPU}"),
            2,
        ),
        _growth("CPU", CPU),
        _growth("peak memory", MEMORY),
    ),
    {"apps": 1000},
)
