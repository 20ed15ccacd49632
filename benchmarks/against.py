"""Another checkout as a baseline: its own contenders, examples and package, on today's harness."""

import dataclasses
from collections.abc import Collection
from pathlib import Path

from benchmarks.model import CPU, MEMORY, WALL, Benchmark, Target

NEEDED = ("controllerkit", "benchmarks/contenders", "pyproject.toml", "constraints.txt")


def twin(name: str) -> str:
    """What the contender `name` is called when it comes from the other checkout."""
    return f"{name}-other"


def with_twins(benchmark: Benchmark, names: Collection[str], checkout: Path) -> Benchmark:
    """Give each of our contenders in `names` a twin that runs next to it, and compare the two."""
    contenders, targets = {}, list(benchmark.targets)
    judged = [target.figure for target in benchmark.targets]
    for name, contender in benchmark.contenders.items():
        contenders[name] = contender
        if name in names and contender.ours and not contender.peer:
            contenders[twin(name)] = dataclasses.replace(contender, checkout=checkout)
            own = [figure for whose, figure in judged if whose == name]
            targets += (
                Target(f"{name}: {figure} / the other's", (name, figure), (twin(name), figure))
                for figure in dict.fromkeys([*own, CPU, MEMORY, WALL])
            )
    return dataclasses.replace(benchmark, contenders=contenders, targets=tuple(targets))
