"""Converting the API server's drafts, so that server-side apply works across versions.

To find what an apply has stopped sending, the server cuts those fields out of the object, converts
that draft to the version of every other field manager and back, and looks at which fields are left.
It takes their values from the whole object. So for a draft, which fields exist is all that counts:

- It may lack required fields, even its whole spec. They are filled in for the converter.
- A default that a class adds would look like a field that is still wanted, so it is left out.
- The annotation holds many fields and the server sees it as one. So each field in it also gets an
  empty annotation, a mark, which the server keeps or cuts out as it would the field.
"""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import msgspec.inspect as types
from msgspec import NODEFAULT, UNSET

from controllerkit.objects import item_key, to_json

Json = dict[str, Any]

_EMPTY: dict[type[types.Type], Any] = {
    types.BoolType: False,
    types.IntType: 0,
    types.FloatType: 0,
    types.DictType: {},
    types.DateTimeType: "1970-01-01T00:00:00Z",
    types.DateType: "1970-01-01",
    types.UUIDType: "00000000-0000-0000-0000-000000000000",
    types.CustomType: "0",  # A quantity.
}


def is_draft(metadata: Mapping[str, Any]) -> bool:
    """Whether this is not an object on its way to or from etcd, which has a UID and no version.

    An object that is converted for an admission webhook counts as a draft too, and loses nothing.
    """
    return "resourceVersion" in metadata or "uid" not in metadata


def filled(value: Any, shape: types.Type, model: Any = None) -> Any:
    """`value` with each missing required field taken from `model`, or else empty."""
    shape = _plain(shape)
    if isinstance(shape, types.StructType) and (value is UNSET or isinstance(value, dict)):
        result = {} if value is UNSET else dict(value)
        for field in shape.fields:
            name = field.encode_name
            if result.get(name) is not None:
                result[name] = filled(result[name], field.type, _member(model, name))
            elif field.required:
                result[name] = filled(UNSET, field.type, _member(model, name))
        return result
    if value is UNSET:
        return _empty(shape) if model is None else model
    if isinstance(shape, types.CollectionType) and isinstance(value, list):
        first = model[0] if isinstance(model, list) and model else None
        return [filled(item, shape.item_type, first) for item in value]
    if isinstance(shape, types.DictType) and isinstance(value, dict):
        return {k: filled(item, shape.value_type, _member(model, k)) for k, item in value.items()}
    return value


def without_defaults(value: Any, shape: types.Type, source: Any) -> Any:
    """`value` without the fields that hold their default, unless `source` has them too."""
    shape = _plain(shape)
    if isinstance(shape, types.StructType) and isinstance(value, dict):
        result = dict(value)
        for field in shape.fields:
            if (name := field.encode_name) not in value or name == "metadata":
                continue
            if _member(source, name) is None and value[name] == _default(field):
                del result[name]
            else:
                result[name] = without_defaults(value[name], field.type, _member(source, name))
        return result
    if isinstance(shape, types.CollectionType) and isinstance(value, list):
        sources = source if isinstance(source, list) and len(source) == len(value) else None
        return [
            without_defaults(item, shape.item_type, sources and sources[at])
            for at, item in enumerate(value)
        ]
    if isinstance(shape, types.DictType) and isinstance(value, dict):
        return {
            name: without_defaults(item, shape.value_type, _member(source, name))
            for name, item in value.items()
        }
    return value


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


def _plain(shape: types.Type) -> types.Type:
    """The type without its annotations and without `None`."""
    if isinstance(shape, types.Metadata):
        return _plain(shape.type)
    if isinstance(shape, types.UnionType):
        return _plain(next(each for each in shape.types if not isinstance(each, types.NoneType)))
    return shape


def _member(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None


def _empty(shape: types.Type) -> Any:
    if isinstance(shape, types.LiteralType):
        return shape.values[0]
    if isinstance(shape, types.EnumType):
        return next(iter(shape.cls)).value
    return [] if isinstance(shape, types.CollectionType) else _EMPTY.get(type(shape), "")


def _default(field: types.Field) -> Any:
    default = field.default if field.default_factory is NODEFAULT else field.default_factory()
    return UNSET if default is NODEFAULT else to_json(default)
