"""What a benchmark is: contenders, the figures that they give, and targets for their ratios."""

import operator
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from benchmarks.peers import Compiled, Peer

if TYPE_CHECKING:
    from benchmarks.rig import Rig

Figures = dict[str, float]
Figure = tuple[str, str]
"""A contender, and the name of one of its figures."""

CPU, MEMORY, WALL = "CPU (s)", "peak (MB)", "wall (s)"
USER, KERNEL = "user CPU (s)", "kernel CPU (s)"
SENT = "sent "
"""Starts the name of a figure that counts the requests of one verb and resource."""

_BOUNDS = {"at most": operator.le, "under": operator.lt, "at least": operator.ge}


class Failed(Exception):
    """A contender did not do its work, so its run gives no figures."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Failed(problem)


@dataclass(frozen=True)
class Contender:
    """`run(rig)` makes one run. It raises `Failed` unless the work was done.

    `ours` is false for a baseline that needs no `peer` environment. With a `checkout`, the
    contender, the examples and the package come from there.
    """

    run: Callable[["Rig"], Awaitable[Figures]]
    peer: Peer | Compiled | None = None
    ours: bool = True
    checkout: Path | None = None


@dataclass(frozen=True)
class Target:
    """A bound on `figure / base`, or on `figure - base` with a `unit`, or on `figure` alone.

    Without a `limit` the ratio is only shown.
    """

    label: str
    figure: Figure
    base: Figure | None = None
    limit: float | None = None
    bound: Literal["at most", "under", "at least"] = "at most"
    unit: str = ""

    @property
    def contenders(self) -> set[str]:
        return {figure[0] for figure in (self.figure, self.base) if figure}

    def value(self, figures: Mapping[str, Figures]) -> float | None:
        """`None` if a figure that it needs was not measured."""
        try:
            value = figures[self.figure[0]][self.figure[1]]
            if self.base is None:
                return value
            base = figures[self.base[0]][self.base[1]]
            return value - base if self.unit else value / base
        except (KeyError, ZeroDivisionError):
            return None

    def is_met(self, value: float) -> bool:
        return self.limit is None or _BOUNDS[self.bound](value, self.limit)


@dataclass(frozen=True)
class Benchmark:
    """`sizes` are at full scale, and fill the fields of `title`."""

    name: str
    title: str
    contenders: Mapping[str, Contender]
    targets: tuple[Target, ...]
    sizes: Mapping[str, int] = field(default_factory=dict)
    needs_cluster: bool = True

    def scaled(self, scale: float) -> dict[str, int]:
        return {name: max(2, round(size * scale)) for name, size in self.sizes.items()}
