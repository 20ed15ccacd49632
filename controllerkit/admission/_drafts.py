"""Converting the API server's drafts, so that server-side apply works across versions.

To find what an apply has stopped sending, the server cuts those fields out of the object, converts
that draft to the version of every other field manager and back, and looks at which fields are left.
It takes their values from the whole object. So for a draft, which fields exist is all that counts:

- It may lack required fields, even its whole spec. They are filled in for the converter.
- A default that a class adds would look like a field that is still wanted, so it is left out.
- The annotation holds many fields and the server sees it as one. So each field in it also gets an
  empty annotation, a mark, which the server keeps or cuts out as it would the field.
"""

import copy
import hashlib
from collections.abc import Callable, Mapping
from datetime import date, datetime
from typing import Any
from uuid import UUID

from msgspec import NODEFAULT, UNSET

from controllerkit._json import Json
from controllerkit.objects import Quantity, Shape, item_key, layout_of, narrowed, parts_of, to_json

_EMPTY: dict[Any, Any] = {
    bool: False,
    int: 0,
    float: 0,
    datetime: "1970-01-01T00:00:00Z",
    date: "1970-01-01",
    UUID: "00000000-0000-0000-0000-000000000000",
    Quantity: "0",
}


def is_draft(metadata: Mapping[str, Any]) -> bool:
    """Whether this is not an object on its way to or from etcd, which has a UID and no version.

    An object that is converted for an admission webhook counts as a draft too, and loses nothing.
    """
    return "resourceVersion" in metadata or "uid" not in metadata


def filled(value: Any, shape: Shape, model: Any = None) -> Any:
    """`value` with each missing required field taken from `model`, or else empty."""
    if value is UNSET:
        if shape.form == "union":
            return filled(UNSET, shape.parts[0]) if model is None else model
        if shape.form != "object":
            return _empty(shape) if model is None else model
        tags = layout_of(shape.type).tags
        value = {tag: values[0] for tag, values in tags.items() if len(values) == 1}
    shape = narrowed(shape, value)
    result = copy.copy(value)
    for key, part in parts_of(value, shape):
        if value[key] is not None:
            result[key] = filled(value[key], part, _member(model, 0 if type(key) is int else key))
    if shape.form == "object" and isinstance(value, dict):
        for name, member in layout_of(shape.type).members.items():
            if member.required and result.get(name) is None:
                result[name] = filled(UNSET, member.shape, _member(model, name))
    return result


def without_defaults(value: Any, shape: Shape, source: Any) -> Any:
    """`value` without the fields that hold their default, unless `source` has them too."""
    if shape.form == "union":
        return value  # The server owns it as a whole.
    if isinstance(value, list) and not (isinstance(source, list) and len(source) == len(value)):
        source = None
    result = copy.copy(value)
    for key, part in parts_of(value, shape):
        in_object = shape.form == "object"
        if in_object and key == "metadata":
            continue
        if in_object and _member(source, key) is None and value[key] == _default(shape, key):
            del result[key]
        else:
            result[key] = without_defaults(value[key], part, _member(source, key))
    return result


def mark_prefix(version: str) -> str:
    return f"{version}.conversion.controllerkit.dev/"


def marks(version: str, plain: Json, full: Json) -> dict[str, str]:
    """An annotation for each field of `full` that `plain` lacks, or has with another value."""
    found: dict[str, str] = {}
    _where_kept(plain, full, "", lambda path: not found.setdefault(_mark(version, path), ""))
    return found


def only_marked(version: str, plain: Json, full: Json, annotations: Mapping[str, str]) -> Json:
    """`full`, but as in `plain` wherever the server has cut out the mark."""
    result: Json = _where_kept(plain, full, "", lambda path: _mark(version, path) in annotations)
    return result


def _mark(version: str, path: str) -> str:
    return mark_prefix(version) + hashlib.sha256(path.encode()).hexdigest()[:12]


def _where_kept(plain: Any, full: Any, path: str, keeps: Callable[[str], bool]) -> Any:
    if plain == full:
        return full
    members = _members(full)
    known = {} if plain is UNSET else _members(plain)
    if (plain is UNSET or members is None or known is None) and not keeps(path):
        return plain
    if members is None or known is None:
        return full
    each = {
        name: _where_kept(known.get(name, UNSET), value, f"{path}/{name}", keeps)
        for name, value in members.items()
    }
    kept = {name: value for name, value in each.items() if value is not UNSET}
    return kept if isinstance(full, dict) else list(kept.values())


def _members(value: Any) -> Json | None:
    """An object's fields, or a list's items by their keys, which the server owns one by one."""
    if isinstance(value, list):
        keyed = {item_key(item): item for item in value}
        return keyed if len(keyed) == len(value) and "" not in keyed else None
    return value if isinstance(value, dict) else None


def _member(value: Any, key: str | int) -> Any:
    if isinstance(value, list) and isinstance(key, int):
        return value[key] if key < len(value) else None
    return value.get(key) if isinstance(value, dict) else None


def _empty(shape: Shape) -> Any:
    if shape.values:
        return shape.values[0]
    return {"list": [], "map": {}}.get(shape.form, _EMPTY.get(shape.cls, ""))


def _default(shape: Shape, name: str) -> Any:
    member = layout_of(shape.type).members[name]
    default = member.default if member.factory is None else member.factory()
    return UNSET if default is NODEFAULT else to_json(default)
