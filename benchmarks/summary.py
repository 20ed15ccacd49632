"""The few figures that stand in the README and the chart: ours beside the peers'."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.model import CPU, MEMORY, WALL, Target
from benchmarks.results import Outcome, Results
from benchmarks.suites.caching import GO, OURS, RUST
from benchmarks.suites.operating import SERVER
from benchmarks.tables import number, table

CONTENDERS = (OURS, GO, RUST, "kopf")
NAMES = {CPU: "CPU", MEMORY: "peak memory", WALL: "wall time", SERVER: "the API server's CPU"}

_WORKLOADS = {
    "operator": ("An operator of {apps:,} apps", (CPU, MEMORY, WALL, SERVER)),
    "cache": ("Caching {pods:,} Pods", (CPU, MEMORY, WALL)),
    "cache-large": ("Caching {pods:,} Pods", (CPU, MEMORY, WALL)),
    "churn": ("{updates:,} updates through a watch", (CPU,)),
}


@dataclass(frozen=True)
class Workload:
    title: str
    figures: tuple[str, ...]
    outcome: Outcome

    def values(self, figure: str) -> dict[str, float]:
        """The median of each contender that has this figure."""
        medians = self.outcome.medians()
        return {
            name: medians[name][figure] for name in CONTENDERS if figure in medians.get(name, ())
        }


def workloads(results: Results) -> Iterator[Workload]:
    for name, (title, figures) in _WORKLOADS.items():
        if outcome := results.benchmarks.get(name):
            workload = Workload(title.format_map(outcome.settings), figures, outcome)
            if workload.values(CPU):
                yield workload


def with_unit(figure: str, value: float) -> str:
    return f"{value:,.0f} MB" if figure == MEMORY else f"{value:.{value < 100:d}f} s"


def overview(results: Results) -> str:
    """One table, in which the best figure of each row is bold."""
    rows = []
    for workload in workloads(results):
        for figure in workload.figures:
            values = workload.values(figure)
            cells = {name: with_unit(figure, value) for name, value in values.items()}
            best = min(values, key=values.__getitem__)
            cells[best] = f"**{cells[best]}**"
            title = workload.title if figure == workload.figures[0] else ""
            rows.append([title, NAMES[figure], *(cells.get(name, "") for name in CONTENDERS)])
    return table(["Workload", "Cost", *CONTENDERS], rows)


def losses(results: Results) -> str:
    """Every figure of the overview in which a peer is ahead."""
    lines = []
    for workload in workloads(results):
        parts = []
        for figure in workload.figures:
            ratios = {
                peer: workload.outcome.value(Target("", (OURS, figure), (peer, figure))) or 0
                for peer in CONTENDERS[1:]
            }
            if behind := [f"{number(r)} times {peer}'s" for peer, r in ratios.items() if r > 1]:
                parts.append(f"{NAMES[figure]} is {' and '.join(behind)}")
        if parts:
            lines.append(f"- {workload.title}: {'; '.join(parts)}.")
    return "\n".join(["Where controllerkit loses:\n", *lines]) if lines else ""
