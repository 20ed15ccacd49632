"""Moves the members that a class does not declare into its inline field, before decoding.

msgspec drops undeclared members, so they are first gathered under the inline field's own wire
name. Only the parts of an object that lead to such a class are visited.
"""

from collections.abc import Callable
from typing import Any

from controllerkit.objects.model.shape import (
    Layout,
    Shape,
    classes_in,
    narrowed,
    own_structs,
    shape_of,
)
from controllerkit.objects.model.struct import INLINE, WITH_INLINE_FIELD


def gatherer(cls: type[Any]) -> Callable[[Any], None] | None:
    """A function that edits the decoded JSON of `cls` in place; `None` without inline fields."""
    if not WITH_INLINE_FIELD:
        return None
    structs = own_structs(cls)
    declared = {
        each: layout.implied.union(layout.members)
        for each, layout in structs.items()
        if layout.is_open
    }
    if not declared:
        return None
    routes, root = _routes(structs, set(declared)), shape_of(cls)

    def gather(value: Any, shape: Shape) -> None:
        shape = narrowed(shape, value)
        if shape.form == "object" and isinstance(value, dict):
            if (known := declared.get(shape.type)) is not None:
                value[INLINE] = {name: value.pop(name) for name in list(value) if name not in known}
            for wire, part in routes.get(shape.type, ()):
                gather(value.get(wire), part)
        elif shape.parts and isinstance(value, list | dict):
            for item in value.values() if isinstance(value, dict) else value:
                gather(item, shape.parts[-1])

    return lambda value: gather(value, root)


def _routes(structs: dict[Any, Layout], goals: set[Any]) -> dict[Any, list[tuple[str, Shape]]]:
    """Each struct's members through which one of `goals` is reached."""
    while True:
        routes = {
            cls: [
                (wire, member.shape)
                for wire, member in layout.members.items()
                if not goals.isdisjoint(classes_in(member.shape))
            ]
            for cls, layout in structs.items()
        }
        nearer = {cls for cls, members in routes.items() if members}
        if nearer <= goals:
            return routes
        goals = goals | nearer
