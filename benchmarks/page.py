"""Rewrites the figures in the manual's page, its chart and the README. The other text stays."""

from collections.abc import Mapping
from pathlib import Path

from benchmarks import chart, summary, tables
from benchmarks.results import Results
from benchmarks.suites import BENCHMARKS
from controllerkit.errors import ConfigError


def marks(part: str) -> tuple[str, str]:
    """The lines between which this part stands."""
    begin = f"<!-- {part.title()}: written by `python -m benchmarks report`. -->"
    return begin, f"<!-- End of the {part}. -->"


def rewrite(page: Path, results: Results, readme: Path | None = None) -> None:
    picture = page.with_suffix(".svg")
    image = (
        f"![CPU, memory and wall time beside controller-runtime, kube-rs and kopf]({picture.name})"
    )
    overview = [summary.overview(results), summary.losses(results)]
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
    texts = {page: _filled(page, {"summary": [image, *overview], "figures": figures})}
    if readme:
        texts[readme] = _filled(readme, {"summary": overview})
    for path, text in {**texts, picture: chart.draw(results)}.items():
        path.write_text(text, encoding="utf-8")


def _filled(path: Path, parts: Mapping[str, list[str]]) -> str:
    text = path.read_text(encoding="utf-8")
    for part, paragraphs in parts.items():
        first, last = marks(part)
        before, begin, rest = text.partition(first)
        _, end, after = rest.partition(last)
        if not (begin and end):
            raise ConfigError(f"{path} needs the line {first} and, below it, {last}")
        text = before + "\n\n".join([first, *filter(None, paragraphs), last]) + after
    return text
