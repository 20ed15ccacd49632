"""Rewrites the figures in the READMEs, and the manual's chart. The other text stays."""

from pathlib import Path

from benchmarks import chart, summary, tables
from benchmarks.results import Results
from benchmarks.suites import BENCHMARKS
from controllerkit.errors import ConfigError


def marks(part: str) -> tuple[str, str]:
    """The lines between which this part stands."""
    begin = f"<!-- {part.title()}: written by `python -m benchmarks report`. -->"
    return begin, f"<!-- End of the {part}. -->"


def write_all(root: Path, results: Results) -> None:
    write_tables(root / "benchmarks" / "README.md", results)
    _fill(root / "README.md", "summary", [summary.overview(results), summary.losses(results)])
    (root / "docs" / "performance.svg").write_text(chart.draw(results), encoding="utf-8")


def write_tables(page: Path, results: Results) -> None:
    figures = [
        tables.conditions(results),
        "### Targets",
        tables.targets_table(tables.verdicts(results)),
        *(
            tables.figures_table(benchmark, results.benchmarks[name])
            for name, benchmark in BENCHMARKS.items()
            if name in results.benchmarks
        ),
    ]
    _fill(page, "figures", figures)


def _fill(path: Path, part: str, paragraphs: list[str]) -> None:
    first, last = marks(part)
    before, begin, rest = path.read_text(encoding="utf-8").partition(first)
    _, end, after = rest.partition(last)
    if not (begin and end):
        raise ConfigError(f"{path} needs the line {first} and, below it, {last}")
    text = before + "\n\n".join([first, *filter(None, paragraphs), last]) + after
    path.write_text(text, encoding="utf-8")
