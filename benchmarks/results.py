"""The results file. New figures replace old ones contender by contender.

Each contender's figures name the invocation that made them, so a ratio across two is known as such.
"""

import os
import statistics
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.model import Figures, Target
from controllerkit.errors import ConfigError


class Invocation(msgspec.Struct):
    command: str
    date: str
    hardware: str
    versions: dict[str, str]


class Series(msgspec.Struct, omit_defaults=True):
    """One contender's runs. After a `problem` it has none, since they cannot be trusted."""

    invocation: str
    runs: list[Figures] = []
    problem: str | None = None

    def medians(self) -> Figures:
        """A count that some runs lack is 0 in those."""
        names = dict.fromkeys(name for run in self.runs for name in run)
        return {name: statistics.median(run.get(name, 0) for run in self.runs) for name in names}

    def spread(self, name: str) -> tuple[float, float]:
        values = [run.get(name, 0) for run in self.runs]
        return min(values), max(values)


class Outcome(msgspec.Struct):
    """One benchmark's figures. `ratios` follow from them, and are there for other programs."""

    settings: dict[str, Any]
    contenders: dict[str, Series] = {}
    ratios: list[dict[str, Any]] = []

    def medians(self) -> dict[str, Figures]:
        return {name: series.medians() for name, series in self.contenders.items()}

    def value(self, target: Target) -> float | None:
        """The median over the rounds of the target's value in each, or `None` if one has none.

        A machine that changes speed does so for both sides of a round. Runs of different
        invocations were never neighbours, so there the medians are compared.
        """
        sides = {name: self.contenders.get(name, Series("")) for name in target.contenders}
        if len({side.invocation for side in sides.values()}) > 1:
            return target.value(self.medians())
        rounds = zip(*(side.runs for side in sides.values()), strict=False)
        values = [target.value(dict(zip(sides, runs, strict=True))) for runs in rounds]
        return statistics.median(values) if values and None not in values else None


class Results(msgspec.Struct, forbid_unknown_fields=True):
    invocations: dict[str, Invocation]
    benchmarks: dict[str, Outcome]

    def merge(self, new: "Results") -> None:
        """Figures that were measured with other settings do not compare, and are dropped."""
        for name, outcome in new.benchmarks.items():
            old = self.benchmarks.get(name)
            kept = old.contenders if old and old.settings == outcome.settings else {}
            self.benchmarks[name] = Outcome(outcome.settings, {**kept, **outcome.contenders})
        used = {s.invocation for o in self.benchmarks.values() for s in o.contenders.values()}
        known = {**self.invocations, **new.invocations}
        self.invocations = {name: each for name, each in known.items() if name in used}


def load(path: Path) -> Results:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Results)
    except (OSError, msgspec.DecodeError) as error:
        raise ConfigError(f"cannot read results from {path}: {error}") from None


def save(path: Path, results: Results) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(results), indent=1) + b"\n")
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise ConfigError(f"cannot write results to {path}: {error.strerror}") from None
