"""Which fields of an object changed."""

from collections.abc import Iterator
from typing import Any

Path = tuple[str, ...]

_ABSENT = object()
_DEEPEST = 32
_BOOKKEEPING = {("metadata", "resourceVersion"), ("metadata", "generation")}


def changed_paths(old: Any, new: Any, at: Path = ()) -> Iterator[Path]:
    """The fields in which two JSON values differ. Lists and very deep parts count as one."""
    if at in _BOOKKEEPING or _equal(old, new):
        return
    sides: list[Any] = [{} if side is _ABSENT else side for side in (old, new)]
    if all(isinstance(side, dict) for side in sides) and any(sides) and len(at) < _DEEPEST:
        for name in {**sides[0], **sides[1]}:
            before, after = (side.get(name, _ABSENT) for side in sides)
            yield from changed_paths(before, after, (*at, name))
    else:
        yield at


def _equal(old: Any, new: Any) -> bool:
    try:
        return bool(old == new)
    except RecursionError:
        return False
