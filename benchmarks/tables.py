"""Results as Markdown tables, for the terminal and for the manual alike."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.model import Benchmark, Target
from benchmarks.results import Outcome, Results
from benchmarks.suites import BENCHMARKS


@dataclass(frozen=True)
class Verdict:
    """`mixed` means that the two sides come from different invocations."""

    benchmark: str
    target: Target
    value: float | None
    result: str
    mixed: bool = False

    @property
    def measured(self) -> str:
        if self.value is None:
            return ""
        return f"{number(self.value)} {self.target.unit}".strip() + " †" * self.mixed

    @property
    def goal(self) -> str:
        target = self.target
        if target.limit is None:
            return ""
        return f"{target.bound} {target.limit:.3g} {target.unit}".strip()


def number(value: float) -> str:
    """Three significant digits, and never an exponent."""
    if value == round(value) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.{2 - math.floor(math.log10(abs(value)))}f}"


def judge(benchmark: Benchmark, outcome: Outcome | None) -> Iterator[Verdict]:
    outcome = outcome or Outcome({})
    for target in benchmark.targets:
        sides = [outcome.contenders[n] for n in target.contenders if n in outcome.contenders]
        value = outcome.value(target)
        if value is None:
            result = "failed" if any(side.problem for side in sides) else "not measured"
        elif target.limit is None:
            result = ""
        else:
            result = "met" if target.is_met(value) else "missed"
        mixed = len({side.invocation for side in sides}) > 1
        yield Verdict(benchmark.name, target, value, result, mixed)


def verdicts(results: Results, names: Sequence[str] = tuple(BENCHMARKS)) -> list[Verdict]:
    return [v for name in names for v in judge(BENCHMARKS[name], results.benchmarks.get(name))]


def targets_table(found: Sequence[Verdict]) -> str:
    rows = [
        [f"`{v.benchmark}`", v.target.label, v.measured, v.goal, _stress(v.result)] for v in found
    ]
    table = _table(["Benchmark", "Comparison", "Measured", "Target", "Result"], rows)
    if any(verdict.mixed and verdict.measured for verdict in found):
        table += "\n\n† The two sides were measured by different invocations."
    return table


def figures_table(benchmark: Benchmark, outcome: Outcome) -> str:
    """Medians, with the lowest and the highest run in brackets."""
    medians = outcome.medians()
    columns = list(dict.fromkeys(name for figures in medians.values() for name in figures))
    rows = []
    for name in filter(medians.__contains__, benchmark.contenders):
        series, cells = outcome.contenders[name], dict.fromkeys(columns, "")
        for figure, median in medians[name].items():
            low, high = map(number, series.spread(figure))
            cells[figure] = number(median) + (f" ({low} to {high})" if low != high else "")
        rows.append([name, "failed" if series.problem else str(len(series.runs)), *cells.values()])
    title = benchmark.title.format_map(outcome.settings)
    if unusual := [n for n in ("burst", "duplicates", "failures") if outcome.settings.get(n)]:
        chosen = (f"{name} {outcome.settings[name]}" for name in (*unusual, "limiter"))
        title += f" ({', '.join(chosen)})"
    return f"### {benchmark.name}\n\n{title}.\n\n{_table(['Contender', 'Runs', *columns], rows)}"


def conditions(results: Results) -> str:
    """Hardware, versions and commands."""
    facts: dict[str, list[str]] = {}
    for each in results.invocations.values():
        known = {"Hardware": each.hardware, **each.versions, "Date": each.date}
        for name, value in {**known, "Command": f"`{each.command}`"}.items():
            facts.setdefault(name, []).append(value)
    rows = [[name, _joined(values)] for name, values in facts.items()]
    return _table(["Condition", "Value"], rows)


def _joined(values: list[str]) -> str:
    """Each value once. Versions that differ only in their commit become one, with every commit."""
    commits: dict[tuple[str, str], list[str]] = {}
    for value in dict.fromkeys(values):
        found = re.fullmatch(r"(\S+ \()(\S+)(\).*)", value)
        before, commit, after = found.groups() if found else (value, "", "")
        commits.setdefault((before, after), []).append(commit)
    return "; ".join(before + ", ".join(each) + after for (before, after), each in commits.items())


def _stress(result: str) -> str:
    return f"**{result}**" if result in ("missed", "failed") else result


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [[cell.replace("|", "\\|") for cell in line] for line in (header, *rows)]
    # One very long cell should not widen its whole column.
    widths = [min(48, max(map(len, column))) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
