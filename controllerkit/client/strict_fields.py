"""Strict field validation, for the fields that the code wrote.

The server refuses every field that it does not know. Some of those are no mistake: a class's
default, one of our own additions, or a field that was read and has since left the schema. Such a
write is sent again without them. Paths here have no list positions: `spec.ports.name`.
"""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import msgspec

from controllerkit.objects import to_json

# The second form is that of an apply. A patch's error first quotes the whole object.
_UNKNOWN = re.compile(r'unknown field "((?:[^"\\]|\\.)*)"')
_UNDECLARED = re.compile(r"(?:^|\s)\.(\S.*?): field not declared in schema")
_POSITION = re.compile(r'\[(?:[^\]"]|"(?:[^"\\]|\\.)*")*\]')


def unknown_fields(message: str) -> dict[str, str]:
    """The fields that a refusal calls unknown: each one's path, and the server's spelling of it."""
    _, strict, causes = message.rpartition("strict decoding error")
    found = _UNKNOWN.findall(causes) if strict else _UNDECLARED.findall(message)
    return {_POSITION.sub("", each): each for each in found}


def is_all_ours(body: Any, ours: Collection[str], at: str = "") -> bool:
    """Whether JSON holds only our own additions, so that there is nothing to check."""
    if at in ours or not (ours and body):
        return at in ours
    if isinstance(body, dict):
        return all(is_all_ours(each, ours, _join(at, name)) for name, each in body.items())
    return isinstance(body, list) and all(is_all_ours(each, ours, at) for each in body)


def mistaken(
    unknown: Collection[str], source: Any, ours: Collection[str], read: Collection[Any]
) -> list[str]:
    """Those of the `unknown` paths at or below which the code wrote something into `source`.

    What lies within `ours`, or is in one of the objects that were `read`, does not count.
    """
    written = {path for path in _written(source, "") if not any(_within(path, o) for o in ours)}
    for obj in read:
        written.difference_update(_written(obj, ""))
    # These still name a field that the schema has lost since the object was last written.
    managed = {path for obj in (*read, source) for path in _managed(obj)}
    return [
        path
        for path in unknown
        if path not in managed and any(_within(each, path) for each in written)
    ]


def without(value: Any, paths: Collection[str], at: str = "") -> Any:
    """A copy of JSON without these fields."""
    if isinstance(value, list):
        return [without(item, paths, at) for item in value]
    if not isinstance(value, dict):
        return value
    members = ((name, each, _join(at, name)) for name, each in value.items())
    return {name: without(each, paths, path) for name, each, path in members if path not in paths}


def _written(value: Any, at: str) -> Iterator[str]:
    """The paths of the innermost values, bar the fields of a struct that have their default."""
    if isinstance(value, msgspec.Struct):
        plain, given = to_json(value), {}
        for field in msgspec.structs.fields(value):
            each, default = getattr(value, field.name), field.default
            if field.default_factory is not msgspec.NODEFAULT:
                default = field.default_factory()
            if field.encode_name in plain:
                del plain[field.encode_name]
                if each != default:
                    given[field.encode_name] = each
        for name, each in (given | plain).items():  # What remains of `plain` is an inline field.
            yield from _written(each, _join(at, name))
    elif isinstance(value, Mapping) and value:
        for name, each in value.items():
            yield from _written(each, _join(at, str(to_json(name))))
    elif isinstance(value, list | tuple | set | frozenset) and value:
        for item in value:
            yield from _written(item, at)
    elif hasattr(value, "attribute_map"):
        yield from _written(to_json(value), at)
    else:
        yield at


def _managed(obj: Any) -> Iterator[str]:
    def paths(fields: dict[str, Any], at: str) -> Iterator[str]:
        for name, inner in fields.items():
            yield (path := _join(at, name[2:]) if name.startswith("f:") else at)
            yield from paths(inner, path)

    with contextlib.suppress(AttributeError, KeyError, TypeError):
        for record in to_json(obj)["metadata"]["managedFields"]:
            yield from paths(record.get("fieldsV1") or {}, "")


def _join(at: str, name: str) -> str:
    return f"{at}.{name}" if at else name


def _within(path: str, parent: str) -> bool:
    return path == parent or path.startswith(f"{parent}.")
