"""Moves the members that a class does not declare into its inline field, before decoding.

msgspec drops undeclared members, so they are first gathered under the inline field's own wire
name. Only the parts of an object that lead to such a class are visited.
"""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec.inspect as types

from controllerkit.objects._resource import Resource
from controllerkit.objects._struct import INLINE, WITH_INLINE_FIELD


def gatherer(cls: type[Any]) -> Callable[[Any], None] | None:
    """A function that edits the decoded JSON of `cls` in place; `None` without inline fields."""
    if not WITH_INLINE_FIELD:
        return None
    root = types.type_info(cls)
    structs = _reachable(root)
    declared = {
        each: {field.encode_name for field in struct.fields} - {INLINE}
        | ({"apiVersion", "kind"} if issubclass(each, Resource) else set())
        for each, struct in structs.items()
        if each in WITH_INLINE_FIELD
    }
    if not declared:
        return None
    routes = _routes(structs, set(declared))

    def gather(value: Any, expected: types.Type) -> None:
        if isinstance(expected, types.Metadata):
            gather(value, expected.type)
        elif isinstance(expected, types.UnionType):
            for member in expected.types:
                gather(value, member)
        elif isinstance(expected, types.CollectionType) and isinstance(value, list):
            for item in value:
                gather(item, expected.item_type)
        elif isinstance(expected, types.DictType) and isinstance(value, dict):
            for item in value.values():
                gather(item, expected.value_type)
        elif isinstance(expected, types.StructType) and isinstance(value, dict):
            if (known := declared.get(expected.cls)) is not None:
                value[INLINE] = {name: value.pop(name) for name in list(value) if name not in known}
            for field in routes[expected.cls]:
                gather(value.get(field.encode_name), field.type)

    return lambda value: gather(value, root)


def _structs_in(expected: types.Type) -> Iterator[types.StructType]:
    """The structs that a value of this type can be, or hold in lists and dicts."""
    if isinstance(expected, types.StructType):
        yield expected
    elif isinstance(expected, types.Metadata):
        yield from _structs_in(expected.type)
    elif isinstance(expected, types.UnionType):
        for member in expected.types:
            yield from _structs_in(member)
    elif isinstance(expected, types.CollectionType):
        yield from _structs_in(expected.item_type)
    elif isinstance(expected, types.DictType):
        yield from _structs_in(expected.value_type)


def _reachable(root: types.Type) -> dict[type, types.StructType]:
    found: dict[type, types.StructType] = {}
    pending = list(_structs_in(root))
    while pending:
        if (struct := pending.pop()).cls not in found:
            found[struct.cls] = struct
            pending += (each for field in struct.fields for each in _structs_in(field.type))
    return found


def _routes(
    structs: dict[type, types.StructType], goals: set[type]
) -> dict[type, list[types.Field]]:
    """Each struct's fields through which one of `goals` is reached."""
    while True:
        routes = {
            cls: [
                field
                for field in struct.fields
                if any(each.cls in goals for each in _structs_in(field.type))
            ]
            for cls, struct in structs.items()
        }
        nearer = {cls for cls, fields in routes.items() if fields}
        if nearer <= goals:
            return routes
        goals = goals | nearer
