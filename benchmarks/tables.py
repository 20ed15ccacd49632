"""Results as Markdown tables, for the terminal and for the manual alike."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.model import SENT, Benchmark, Target
from benchmarks.results import Outcome, Results, Series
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
    text = table(["Benchmark", "Comparison", "Measured", "Target", "Result"], rows)
    if any(verdict.mixed and verdict.measured for verdict in found):
        text += "\n\n† The two sides were measured by different invocations."
    return text


def figures_table(benchmark: Benchmark, outcome: Outcome) -> str:
    """Medians, with the lowest and the highest run in brackets.

    Figures that are named "phase: figure" get a table of their own, with medians alone. The
    counts of requests get another.
    """
    medians = outcome.medians()
    names = list(filter(medians.__contains__, benchmark.contenders))
    figures = list(dict.fromkeys(name for each in medians.values() for name in each))
    sent = sorted(figure for figure in figures if figure.startswith(SENT))
    columns, rows = [each for each in figures if ": " not in each and each not in sent], []
    for name in names:
        series, cells = outcome.contenders[name], dict.fromkeys(columns, "")
        for figure in filter(medians[name].__contains__, columns):
            cells[figure] = _with_spread(series, figure)
        rows.append([name, "failed" if series.problem else str(len(series.runs)), *cells.values()])
    title = benchmark.title.format_map(outcome.settings)
    if unusual := [n for n in ("burst", "duplicates", "failures") if outcome.settings.get(n)]:
        chosen = (f"{name} {outcome.settings[name]}" for name in (*unusual, "limiter"))
        title += f" ({', '.join(chosen)})"
    parts = [f"### {benchmark.name}", f"{title}.", table(["Contender", "Runs", *columns], rows)]
    if by_phase := [figure.split(": ", 1) for figure in figures if ": " in figure]:
        phases, columns = (list(dict.fromkeys(each)) for each in zip(*by_phase, strict=True))
        rows = [
            [phase, name, *(number(medians[name][f"{phase}: {column}"]) for column in columns)]
            for phase in phases
            for name in filter(medians.__getitem__, names)
        ]
        parts.append(table(["Phase", "Contender", *columns], rows))
    if sent:
        counted = [name for name in names if not medians[name].keys().isdisjoint(sent)]
        rows = [
            [each.removeprefix(SENT), *(_with_spread(outcome.contenders[n], each) for n in counted)]
            for each in sent
        ]
        parts.append(table(["Requests", *counted], rows))
    return "\n\n".join(parts)


def _with_spread(series: Series, figure: str) -> str:
    low, high = map(number, series.spread(figure))
    return number(series.medians().get(figure, 0)) + f" ({low} to {high})" * (low != high)


def conditions(results: Results) -> str:
    """Hardware, versions and commands."""
    facts: dict[str, dict[str, None]] = {}
    for each in results.invocations.values():
        known = {"Hardware": each.hardware, **each.versions, "Date": each.date}
        for name, value in {**known, "Command": f"`{each.command}`"}.items():
            facts.setdefault(name, {})[value] = None
    return table(["Condition", "Value"], [[name, "; ".join(each)] for name, each in facts.items()])


def _stress(result: str) -> str:
    return f"**{result}**" if result in ("missed", "failed") else result


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [[cell.replace("|", "\\|") for cell in line] for line in (header, *rows)]
    # One very long cell should not widen its whole column.
    widths = [min(48, max(map(len, column))) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
