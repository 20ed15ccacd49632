"""The chart, as SVG: what each contender needs for each workload of the summary."""

from collections.abc import Iterator
from xml.sax.saxutils import escape

from benchmarks import summary
from benchmarks.model import CPU, MEMORY, WALL
from benchmarks.results import Results
from benchmarks.suites.caching import OURS

_WIDTH, _ROW, _LONGEST_BAR = 900, 20, 170
_INK, _GREY, _BLUE = "#1f2328", "#9aa3ad", "#0969da"
_PANELS = {CPU: 150, MEMORY: 400, WALL: 650}


def draw(results: Results) -> str:
    rows = [row for workload in summary.workloads(results) for row in _rows(workload)][:-1]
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


def _rows(workload: summary.Workload) -> Iterator[str]:
    panels = {figure: x for figure, x in _PANELS.items() if figure in workload.figures}
    yield _text(12, workload.title, 'font-weight="bold"')
    yield "".join(_text(x, summary.NAMES[figure]) for figure, x in panels.items())
    for name in workload.values(CPU):
        row = _text(140, name, 'text-anchor="end"')
        for figure, x in panels.items():
            values = workload.values(figure)
            width = _LONGEST_BAR * values[name] / max(values.values())
            row += _bar(x, width, _BLUE if name == OURS else _GREY)
            row += _text(x + width + 5, summary.with_unit(figure, values[name]))
        yield row
    yield ""


def _text(x: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" {attributes}>{escape(text)}</text>'


def _bar(x: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="-11" width="{max(width, 1):.1f}" height="14" fill="{colour}"/>'
