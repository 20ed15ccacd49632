"""Which fields of an object changed."""

from collections.abc import Iterator
from typing import Any

Path = tuple[str, ...]

_ABSENT = object()
_BOOKKEEPING = {("metadata", "resourceVersion"), ("metadata", "generation")}


def changed_paths(old: Any, new: Any, at: Path = ()) -> Iterator[Path]:
    """The fields in which two JSON values differ. A list counts as one field."""
    if old == new or at in _BOOKKEEPING:
        return
    sides = [{} if side is _ABSENT else side for side in (old, new)]
    if all(isinstance(side, dict) for side in sides) and any(sides):
        for name in {**sides[0], **sides[1]}:
            before, after = (side.get(name, _ABSENT) for side in sides)
            yield from changed_paths(before, after, (*at, name))
    else:
        yield at
