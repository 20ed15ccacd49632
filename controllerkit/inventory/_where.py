"""Predicates on nested fields, as plain data. A comparison holds only within one JSON type."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

Scalar: TypeAlias = str | int | float | bool | None
Steps: TypeAlias = tuple[str | int | None, ...]  # `None` stands for `[*]`.

# These are well inside what the parser and the expression tree of any SQLite can take.
MAX_COMPARISONS = 200
MAX_NESTING = 8
MAX_STEPS = 64
MAX_WILDCARDS = 4

_STEP = re.compile(r'\.([^.\[\]"\s]+)|\[([0-9]{1,9})\]|\[("(?:[^"\\]|\\.)*")\]|\[\*\]')


def parse_path(path: str) -> Steps:
    """Split `spec.containers[0].image` or `metadata.labels["a.b/c"]` into keys and indexes."""
    if not isinstance(path, str):
        raise TypeError(f"a field's path is a str, not {type(path).__name__}")
    text, at = path if path.startswith("[") else f".{path}", 0
    steps: list[str | int | None] = []
    while at < len(text):
        found = _STEP.match(text, at)
        if found is None or len(steps) == MAX_STEPS:
            raise ValueError(
                f"{path[:200]!r} is not a field's path, such as spec.containers[0].image"
                ' or metadata.labels["example.com/name"]'
            )
        plain, index, quoted = found.groups()
        steps.append(plain or (int(index) if index else quoted and json.loads(quoted)))
        at = found.end()
    if steps.count(None) > MAX_WILDCARDS:
        raise ValueError(f"a path takes [*] at most {MAX_WILDCARDS} times")
    return tuple(steps)


@dataclass(frozen=True)
class Predicate:
    """A condition on an object. `Field` makes one; `a & b` and `a | b` combine them."""

    _op: str
    _path: Steps = ()
    _values: tuple[Scalar, ...] = ()
    _parts: tuple["Predicate", ...] = ()
    _comparisons: int = 1
    _nesting: int = 0

    def __and__(self, other: "Predicate") -> "Predicate":
        return _joined("and", self, other)

    def __or__(self, other: "Predicate") -> "Predicate":
        return _joined("or", self, other)

    def _paths(self) -> list[Steps]:
        return [steps for part in self._parts for steps in part._paths()] or [self._path]

    def __bool__(self) -> bool:
        raise TypeError("combine predicates as (a == 1) & (b == 2), not with `and` or `or`")


def _joined(op: str, *sides: Predicate) -> Predicate:
    if not all(isinstance(side, Predicate) for side in sides):
        raise TypeError("combine predicates as (a == 1) & (b == 2), with the parentheses")
    parts = tuple(part for side in sides for part in (side._parts if side._op == op else [side]))
    comparisons = sum(part._comparisons for part in parts)
    nesting = 1 + max(part._nesting for part in parts)
    if comparisons > MAX_COMPARISONS:
        raise ValueError(f"a predicate holds at most {MAX_COMPARISONS} comparisons; use is_in")
    if nesting > MAX_NESTING:
        raise ValueError(f"a predicate nests at most {MAX_NESTING} levels of and and or")
    return Predicate(op, _parts=parts, _comparisons=comparisons, _nesting=nesting)


class Field:
    """A field in wire names, such as `status.phase`. Comparing it gives a `Predicate`.

    A missing field equals `None`, differs from every other value, and is neither less nor greater.
    With `[*]`, as in `spec.containers[*].image`, a comparison holds if it does for any element,
    and `!=` holds if no element is equal. Two comparisons may be met by different elements.

    A path takes `[*]` up to 4 times, for lists or maps. One predicate holds up to 200 comparisons,
    nested up to 8 deep.
    """

    def __init__(self, path: str) -> None:
        self._path = parse_path(path)

    def __eq__(self, value: Scalar) -> Predicate:  # type: ignore[override]
        return self.is_in([value])

    def __ne__(self, value: Scalar) -> Predicate:  # type: ignore[override]
        return Predicate("!=", self._path, (_checked(value),))

    def __lt__(self, value: str | float) -> Predicate:
        return self._ordered("<", value)

    def __le__(self, value: str | float) -> Predicate:
        return self._ordered("<=", value)

    def __gt__(self, value: str | float) -> Predicate:
        return self._ordered(">", value)

    def __ge__(self, value: str | float) -> Predicate:
        return self._ordered(">=", value)

    def is_in(self, values: Iterable[Scalar]) -> Predicate:
        """Holds if the field equals one of `values`, of which there may be any number."""
        if isinstance(values, str | bytes | dict):
            raise TypeError(f"is_in takes a list of values, not a {type(values).__name__}")
        return Predicate("in", self._path, tuple(_checked(value) for value in values))

    def _ordered(self, op: str, value: Scalar) -> Predicate:
        if value is None or isinstance(value, bool):
            raise TypeError(f"{op} takes a number or a str, not {value}")
        return Predicate(op, self._path, (_checked(value),))


def _checked(value: Scalar) -> Scalar:
    if not isinstance(value, str | int | float | None):
        raise TypeError(
            f"a field is compared with a str, a number, a bool or None, not {type(value).__name__}"
        )
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"JSON has no {value}")
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ValueError("a field is compared with integers of at most 64 bits")
    return value


def from_json(data: Any, depth: int = 0) -> Predicate:
    """Read `["and", ["=", "status.phase", "Running"], ["in", "spec.priority", [1, 2]]]`."""
    match data:
        case ["and" | "or" as op, *parts] if parts and depth < MAX_NESTING:
            return _joined(op, *(from_json(part, depth + 1) for part in parts))
        case ["=", str(path), value]:
            return Field(path).is_in([value])
        case ["!=", str(path), value]:
            return Field(path).__ne__(value)
        case ["in", str(path), list(values)]:
            return Field(path).is_in(values)
        case ["<" | "<=" | ">" | ">=" as op, str(path), value]:
            return Field(path)._ordered(op, value)
    raise ValueError(
        'where is [OPERATOR, FIELD, VALUE] with one of = != < <= > >= in, or ["and" or "or", ...]'
        f" nested at most {MAX_NESTING} deep"
    )
