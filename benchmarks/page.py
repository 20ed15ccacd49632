"""Rewrites the figures in the manual's page, and the chart beside it. The other text stays."""

from pathlib import Path

from benchmarks import chart, tables
from benchmarks.results import Results
from benchmarks.suites import BENCHMARKS
from controllerkit.errors import ConfigError

BEGIN = "<!-- Figures: written by `python -m benchmarks report`. -->"
END = "<!-- End of the figures. -->"


def rewrite(page: Path, results: Results) -> None:
    before, begin, rest = page.read_text(encoding="utf-8").partition(BEGIN)
    _, end, after = rest.partition(END)
    if not (begin and end):
        raise ConfigError(f"{page} needs the line {BEGIN} and, below it, {END}")
    picture = page.with_suffix(".svg")
    parts = [
        f"![The cache's cost beside its peers', and each result beside its target]({picture.name})",
        tables.targets_table(tables.verdicts(results)),
        tables.conditions(results),
        *(
            tables.figures_table(benchmark, results.benchmarks[name])
            for name, benchmark in BENCHMARKS.items()
            if name in results.benchmarks
        ),
    ]
    picture.write_text(chart.draw(results), encoding="utf-8")
    page.write_text(before + "\n\n".join([BEGIN, *parts, END]) + after, encoding="utf-8")
