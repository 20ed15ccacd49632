"""Checks the paths that a query names against the kind's class.

The server refuses a field selector that it does not know. A local copy takes any path, so there a
misspelt one would match nothing, and pass for an empty answer.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any, cast

from controllerkit.kinds import built_in_class
from controllerkit.objects import SELECTABLE, Kind, ListOptions, Shape, gvk_of, layout_of, shape_of

# A key, a position in a list, or `None` for every item.
Step = str | int | None


def check_field_selector(kind: Kind, options: ListOptions | None) -> None:
    """Raise `ValueError` for a path that leads to no single value, if the kind has a class."""
    if isinstance(options, ListOptions):
        for term in options.field_selector.requirements:
            _check_selected(cast(Hashable, kind), term.path)


@lru_cache(1024)
def _check_selected(kind: Any, path: str) -> None:
    cls = kind if isinstance(kind, type) else built_in_class(kind)
    if cls is None or (gvk := gvk_of(cls)) is None:
        return
    if path in SELECTABLE and SELECTABLE[path][0] == gvk.kind:
        return
    if not any(each.form in ("leaf", "any") for each in shapes_at(cls, path.split("."))):
        raise ValueError(f'cannot select by "{path}": in {cls.__name__} that is no single value')


def shapes_at(cls: type, steps: Sequence[Step]) -> list[Shape]:
    """What the class may hold at the end of a path. Raises `ValueError` if it leads nowhere."""
    shapes = [shape_of(cls)]
    for at, step in enumerate(steps):
        inner = [each for shape in shapes for each in _inside(shape, step)]
        if not inner:
            path = ".".join("[*]" if each is None else str(each) for each in steps[: at + 1])
            raise ValueError(f'{cls.__name__} has no field "{path}"; {_advice(shapes, step)}')
        shapes = [part for each in inner for part in _members(each)]
    return shapes


def _members(shape: Shape) -> Iterator[Shape]:
    if shape.form == "union":
        for part in shape.parts:
            yield from _members(part)
    else:
        yield shape


def _inside(shape: Shape, step: Step) -> list[Shape]:
    if shape.form == "any":
        return [shape]
    if shape.form == "list":
        return [] if isinstance(step, str) else [shape.parts[0]]
    if shape.form == "map":
        return [shape.parts[1]]
    if shape.form == "leaf":
        # A class that we cannot see into, such as a dataclass, may have any field.
        is_closed = shape.values or shape.type in (str, int, float, bool, bytes)
        return [] if is_closed else [shape]
    layout = layout_of(shape.type)
    if isinstance(step, str) and step in layout.members:
        return [layout.members[step].shape]
    return [_UNKNOWN] if layout.is_open or step is None or step in layout.implied else []


_UNKNOWN = Shape("any", object)


def _advice(shapes: list[Shape], step: Step) -> str:
    from difflib import get_close_matches

    if any(each.form == "list" for each in shapes):
        return "the path leads through a list"
    objects = (each for each in shapes if each.form == "object")
    known = [name for each in objects for name in layout_of(each.type).members]
    if close := get_close_matches(str(step), known, 1):
        return f'did you mean "{close[0]}"?'
    return "spell it as in the JSON, and declare it in the class if that lacks it"
