"""From type annotations to structural OpenAPI schemas, or the reason why there is none."""

import collections.abc
import enum
import inspect
import re
import types
import typing
import uuid
from datetime import date, datetime
from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from controllerkit.objects._conditions import Condition
from controllerkit.objects._encode import to_json
from controllerkit.objects._meta import LabelSelector, ObjectMeta
from controllerkit.objects._quantity import Quantity
from controllerkit.objects._resource import Resource
from controllerkit.objects._schema import Schema
from controllerkit.objects._struct import INLINE, Constant

Json: TypeAlias = dict[str, Any]

_PRESERVE = "x-kubernetes-preserve-unknown-fields"
_LIST_TYPE = "x-kubernetes-list-type"
_MAP_KEYS = "x-kubernetes-list-map-keys"
_STRING: Json = {"type": "string"}
_INT_OR_STRING: Json = {
    "anyOf": [{"type": "integer"}, {"type": "string"}],
    "x-kubernetes-int-or-string": True,
}
_QUANTITY = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[eE][+-]?[0-9]{1,9}|[numkMGTPE])?$"
_FIXED: dict[Any, Json] = {
    str: _STRING,
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"type": "number"},
    bytes: {"type": "string", "format": "byte"},
    datetime: {"type": "string", "format": "date-time"},
    date: {"type": "string", "format": "date"},
    uuid.UUID: {"type": "string", "format": "uuid"},
    Quantity: {**_INT_OR_STRING, "pattern": _QUANTITY},
    Any: {_PRESERVE: True},
    # The metadata of a template: the server prunes whatever a schema does not list.
    ObjectMeta: {
        "type": "object",
        "properties": {
            "name": _STRING,
            "namespace": _STRING,
            "generateName": _STRING,
            "labels": {"type": "object", "additionalProperties": _STRING},
            "annotations": {"type": "object", "additionalProperties": _STRING},
            "finalizers": {"type": "array", "items": _STRING},
        },
    },
}
_LISTS = (list, set, frozenset, tuple, collections.abc.Sequence)
_MAPS = (dict, collections.abc.Mapping)
_NUMBERS = ("integer", "number")

# Each field of Schema: its OpenAPI keyword, and the types that it applies to (none: all).
_KEYWORDS: dict[str, tuple[str, tuple[str, ...]]] = {
    "description": ("description", ()),
    "default": ("default", ()),
    "minimum": ("minimum", _NUMBERS),
    "maximum": ("maximum", _NUMBERS),
    "exclusive_minimum": ("exclusiveMinimum", _NUMBERS),
    "exclusive_maximum": ("exclusiveMaximum", _NUMBERS),
    "multiple_of": ("multipleOf", _NUMBERS),
    "min_length": ("minLength", ("string",)),
    "max_length": ("maxLength", ("string",)),
    "pattern": ("pattern", ("string",)),
    "format": ("format", ()),
    "enum": ("enum", ()),
    "min_items": ("minItems", ("array",)),
    "max_items": ("maxItems", ("array",)),
    "min_properties": ("minProperties", ("object",)),
    "max_properties": ("maxProperties", ("object",)),
    "list_type": (_LIST_TYPE, ("array",)),
    "list_map_keys": (_MAP_KEYS, ("array",)),
    "map_type": ("x-kubernetes-map-type", ("object",)),
    "preserve_unknown_fields": (_PRESERVE, ("object",)),
    "embedded_resource": ("x-kubernetes-embedded-resource", ("object",)),
    "rules": ("x-kubernetes-validations", ()),
}


class Unfit(Exception):
    """Why a class has no valid CRD."""


def _name(annotation: Any) -> str:
    return annotation.__name__ if isinstance(annotation, type) else str(annotation)


class SchemaBuilder:
    """Builds one class's schema. Paths in its errors are Python's names, such as `spec.ports[]`."""

    def __init__(self) -> None:
        self._open: list[type] = []

    def root(self, cls: type[Resource], constraints: Schema | None) -> Json:
        """The schema of a whole object."""
        schema = self._struct(cls, "")
        if "status" in schema["properties"]:
            # An object is created without a status, so `status` can have no default.
            schema["properties"]["status"].pop("default", None)
            if "status" in schema.get("required", ()):
                raise Unfit("status: new objects have none, so declare it `... | None = None`")
        return _constrain(schema, constraints or Schema(), "the class")

    def _schema(self, annotation: Any, path: str) -> Json:
        origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
        if origin is Annotated:
            schema = self._schema(arguments[0], path)
            for constraints in arguments[1:]:
                if isinstance(constraints, Schema):
                    _constrain(schema, constraints, path)
            return schema
        if origin in (typing.Union, types.UnionType):
            return self._union([each for each in arguments if each is not type(None)], path)
        if origin is Literal:
            return _enum([each for each in arguments if each is not None], path)
        if origin in _FIXED:
            return dict(to_json(_FIXED[origin]))
        if origin in _LISTS and (origin is not tuple or arguments[1:] == (...,)):
            return self._list(origin, arguments[0] if arguments else Any, path)
        if origin in _MAPS:
            key, value = arguments or (str, Any)
            if self._schema(key, path).get("type") != "string":
                raise Unfit(f"{path}: the keys of a dict must be strings, not {_name(key)}")
            if value is Any:
                return {"type": "object", _PRESERVE: True}
            return {"type": "object", "additionalProperties": self._schema(value, f"{path}[]")}
        if isinstance(annotation, type) and issubclass(annotation, enum.Enum):
            return _enum([member.value for member in annotation], path)
        if isinstance(annotation, type) and issubclass(annotation, msgspec.Struct):
            return self._struct(annotation, path)
        for alias in ("__supertype__", "__value__"):  # NewType, and the `type` statement
            if hasattr(annotation, alias):
                return self._schema(getattr(annotation, alias), path)
        raise Unfit(
            f"{path}: {_name(annotation)} has no schema; use str, int, float, bool, bytes, "
            "datetime, Quantity, an enum, a Struct, or a list or dict of these"
        )

    def _union(self, members: list[Any], path: str) -> Json:
        schemas = [self._schema(member, path) for member in members]
        if len(schemas) == 1:
            return schemas[0]
        found = {schema.get("type") for schema in schemas}
        if found == {"integer", "string"}:
            return _int_or_string(schemas)
        if found == {"integer", "number"}:
            return {"type": "number"}
        if len(found) == 1 and all("enum" in schema for schema in schemas):
            return _enum([value for schema in schemas for value in schema["enum"]], path)
        raise Unfit(
            f"{path}: a CRD has no union but `int | str`, so not "
            f"{' | '.join(map(_name, members))}; use one optional field for each, or Any"
        )

    def _list(self, origin: Any, item: Any, path: str) -> Json:
        schema: Json = {"type": "array", "items": self._schema(item, f"{path}[]")}
        if item is Condition:
            schema |= {_LIST_TYPE: "map", _MAP_KEYS: ["type"]}
        elif origin in (set, frozenset) and schema["items"].get("type") not in ("object", "array"):
            schema[_LIST_TYPE] = "set"
        return schema

    def _struct(self, cls: Any, path: str) -> Json:
        if cls in self._open:
            raise Unfit(
                f"{path}: {cls.__name__} contains itself, and a CRD cannot be recursive; "
                "use dict[str, Any] here"
            )
        try:
            fields = msgspec.structs.fields(cls)
        except (NameError, TypeError) as error:
            raise Unfit(f"{path or 'the class'}: cannot read its annotations: {error}") from None
        schema: Json = {"type": "object", "properties": {}}
        if cls.__doc__ and not cls.__module__.startswith("controllerkit."):
            schema["description"] = inspect.cleandoc(cls.__doc__)
        if issubclass(cls, Resource):
            fields = tuple(each for each in fields if each.name != "metadata")
            schema["properties"] = {
                "apiVersion": {"type": "string"},
                "kind": {"type": "string"},
                "metadata": self._schema(ObjectMeta, path) if path else {"type": "object"},
            }
        self._open.append(cls)
        for each in fields:
            if each.encode_name == INLINE:
                schema[_PRESERVE] = True
                continue
            at = f"{path}.{each.name}".lstrip(".")
            member = schema["properties"][each.encode_name] = self._schema(each.type, at)
            if each.required and not _is_optional(each.type):
                schema.setdefault("required", []).append(each.encode_name)
            elif each.required:
                raise Unfit(f"{at}: None is never stored, so this field needs `= None`")
            elif cls is not Condition:
                _set_default(member, each, at)
        self._open.pop()
        if cls is LabelSelector:
            schema["x-kubernetes-map-type"] = "atomic"
        if cls is Condition:
            schema["properties"]["status"]["enum"] = ["True", "False", "Unknown"]
        return schema


def _is_optional(annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return _is_optional(arguments[0])
    return origin in (typing.Union, types.UnionType) and type(None) in arguments


def _int_or_string(members: list[Json]) -> Json:
    """The schema of `int | str`, with each member's constraints.

    A bound or a pattern applies only to values of its own type, so it can stay. An enum or a format
    would apply to both types, so a string enum becomes a pattern and the rest is dropped.
    """
    schema: Json = to_json(_INT_OR_STRING)
    if len(members) == 2:
        for member in members:
            schema |= {key: member[key] for key in member if key not in ("type", "enum", "format")}
            if member["type"] == "string" and "enum" in member:
                schema["pattern"] = f"^({'|'.join(map(re.escape, member['enum']))})$"
    return schema


def _enum(values: list[Any], path: str) -> Json:
    found = {type(value) for value in values}
    if len(found) != 1 or not found <= {str, int, bool}:
        raise Unfit(f"{path}: the values of an enum must be all strings or all integers")
    return {**_FIXED[found.pop()], "enum": values}


def _set_default(schema: Json, field: msgspec.structs.FieldInfo, path: str) -> None:
    """Publish a constant default. What another factory returns may differ from call to call."""
    factory: Any = field.default_factory
    if isinstance(factory, Constant):
        value = factory()
    elif field.default is not msgspec.NODEFAULT:
        value = field.default
    else:
        return
    if value is None or isinstance(value, ObjectMeta):
        return
    value = to_json(value)
    if reason := _violation(value, schema):
        raise Unfit(f"{path}: the default {value!r} {reason}")
    schema["default"] = value


def _violation(value: Any, schema: Json) -> str | None:
    """The usual ways in which a default contradicts its own schema; the server checks the rest."""
    found = _FIXED.get(type(value), {}).get("type")
    expected = schema.get("type", found)
    if found and found != expected and (found, expected) != ("integer", "number"):
        return f"is not of type {expected}"
    if "enum" in schema and value not in schema["enum"]:
        return "is not in the enum"
    if found in _NUMBERS:
        size, low, high = value, "minimum", "maximum"
    elif isinstance(value, str):
        size, low, high = len(value), "minLength", "maxLength"
    elif isinstance(value, list):
        size, low, high = len(value), "minItems", "maxItems"
    else:
        return None
    if size < schema.get(low, size):
        return f"is below {low} {schema[low]}"
    if size > schema.get(high, size):
        return f"is above {high} {schema[high]}"
    return None


def _constrain(schema: Json, constraints: Schema, path: str) -> Json:
    for name, (keyword, applies_to) in _KEYWORDS.items():
        value = getattr(constraints, name)
        if value is None or (value is False and name != "default"):
            continue
        if applies_to and "type" in schema and schema["type"] not in applies_to:
            raise Unfit(f"{path}: Schema({name}=...) does not apply to type {schema['type']}")
        if name == "rules":
            value = [{"rule": rule} if isinstance(rule, str) else rule for rule in value]
            if not all(rule.get("rule") for rule in value):
                raise Unfit(f'{path}: each of the rules needs a "rule" that holds CEL')
        schema[keyword] = to_json(value)
    for low, high in (("minimum", "maximum"), ("minLength", "maxLength"), ("minItems", "maxItems")):
        if low in schema and high in schema and schema[low] > schema[high]:
            raise Unfit(f"{path}: {low} {schema[low]} is above {high} {schema[high]}")
    if constraints.list_type in ("atomic", "set") and not constraints.list_map_keys:
        schema.pop(_MAP_KEYS, None)
    if _MAP_KEYS in schema or schema.get(_LIST_TYPE) == "map":
        _check_map_keys(schema, path)
    return schema


def _check_map_keys(schema: Json, path: str) -> None:
    if schema.setdefault(_LIST_TYPE, "map") != "map" or not schema.get(_MAP_KEYS):
        raise Unfit(f'{path}: list_type="map" and list_map_keys go together')
    items = schema.get("items", {})
    for key in schema[_MAP_KEYS]:
        member = items.get("properties", {}).get(key)
        if member is None or member.get("type") in ("object", "array"):
            raise Unfit(f"{path}: the list's key {key!r} must be the wire name of a scalar field")
        if key not in items.get("required", ()) and "default" not in member:
            raise Unfit(f"{path}: the list's key {key!r} must be required or have a default")
