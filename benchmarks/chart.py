"""The chart, as SVG: what each contender needs to take in the Pods, and each target's result."""

from collections.abc import Iterator, Sequence
from xml.sax.saxutils import escape

from benchmarks.model import CPU, MEMORY, WALL
from benchmarks.results import Outcome, Results
from benchmarks.suites import BENCHMARKS
from benchmarks.tables import Verdict, number, verdicts

_WIDTH, _ROW = 900, 20
_INK, _GREY, _BLUE, _ORANGE = "#1f2328", "#9aa3ad", "#0969da", "#c24e00"
_LONGEST_USE = 2


def draw(results: Results) -> str:
    rows: list[str] = []
    if (cache := results.benchmarks.get("cache")) is not None:
        rows += _cache(cache)
    rows += _targets([v for v in verdicts(results) if v.result in ("met", "missed")])
    height = _ROW * (len(rows) + 1)
    body = "\n".join(
        f'<g transform="translate(0 {_ROW * place})">{row}</g>' for place, row in enumerate(rows, 1)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" '
        f'width="{_WIDTH}" height="{height}" font-family="sans-serif" font-size="12" '
        f'fill="{_INK}">\n<title>Benchmark results</title>\n'
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>\n{body}\n</svg>\n'
    )


def _cache(outcome: Outcome) -> Iterator[str]:
    benchmark, known = BENCHMARKS["cache"], outcome.medians()
    medians = {name: known[name] for name in benchmark.contenders if known.get(name)}
    panels = {CPU: 200, MEMORY: 435, WALL: 670}
    yield _text(12, benchmark.title.format_map(outcome.settings), 'font-weight="bold"')
    yield "".join(_text(x, figure) for figure, x in panels.items())
    for name, figures in medians.items():
        row = _text(190, name, 'text-anchor="end"')
        for figure, x in panels.items():
            width = 170 * figures[figure] / max(each[figure] for each in medians.values())
            row += _bar(x, width, _BLUE if name.startswith("controllerkit") else _GREY)
            row += _text(x + width + 5, number(figures[figure]))
        yield row
    yield ""


def _targets(found: Sequence[Verdict]) -> Iterator[str]:
    left, unit = 400, 130
    title = "Targets: a bar that ends before the line meets its target"
    yield _text(12, title, 'font-weight="bold"')
    for verdict in found:
        colour = _BLUE if verdict.result == "met" else _ORANGE
        result = f"{verdict.measured} ({verdict.goal}): {verdict.result}"
        yield (
            _text(left - 10, f"{verdict.benchmark}: {verdict.target.label}", 'text-anchor="end"')
            + _bar(left, unit * _use(verdict), colour)
            + f'<path d="M{left + unit} -14v{_ROW}" stroke="{_INK}"/>'
            + _text(left + unit * _LONGEST_USE + 8, result)
        )


def _use(verdict: Verdict) -> float:
    """How much of its allowance a figure uses: 1 is exactly the target."""
    used, allowed = verdict.value or 0, verdict.target.limit or 0
    if verdict.target.bound == "at least":
        used, allowed = allowed, used
    if allowed <= 0:
        return _LONGEST_USE if used > 0 else 0
    return min(max(used / allowed, 0), _LONGEST_USE)


def _text(x: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" {attributes}>{escape(text)}</text>'


def _bar(x: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="-11" width="{max(width, 1):.1f}" height="14" fill="{colour}"/>'
