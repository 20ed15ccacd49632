"""Checks a value against a schema as the server does, but for CEL. No reason quotes the value."""

import ipaddress
import math
import re
import uuid
from collections.abc import Callable, Iterator
from datetime import date
from typing import Any

from controllerkit._json import Json, canonical
from controllerkit.objects.model.stored_values import stored_time
from controllerkit.objects.schema.nodes import EMBEDDED, LIST_TYPE, MAP_KEYS, PRESERVE
from controllerkit.objects.schema.patterns import may_match

Path = tuple[str | int, ...]

_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}
_SIZES: dict[type, str] = {str: "Length", list: "Items", dict: "Properties"}
# Each returns something false, or raises `ValueError`, only for text that the server refuses.
_FORMATS: dict[str, Callable[[str], object]] = {
    "byte": re.compile(r"(?=.)([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?").fullmatch,
    "date": date.fromisoformat,
    "date-time": stored_time,
    "ipv4": ipaddress.ip_address,
    "ipv6": ipaddress.IPv6Address,
    "cidr": lambda text: "/" in text and ipaddress.ip_interface(text),
    "email": re.compile(".@.").search,
    "uri": re.compile(r"/|\*$|[A-Za-z][-+.\w]*:").match,
    "duration": re.compile(r"\d").search,
    "hostname": re.compile(r"[^\s/:@]+").fullmatch,
    "mac": re.compile(r"[0-9A-Fa-f]+([-:.][0-9A-Fa-f]+)+").fullmatch,
    **dict.fromkeys(("uuid", "uuid3", "uuid4", "uuid5"), uuid.UUID),
}


def violations(value: Any, schema: Json, path: Path = ()) -> Iterator[tuple[Path, str]]:
    """Where a JSON value breaks its schema, and how."""
    if value is None:
        if "type" in schema and not schema.get("nullable"):
            yield path, "is null"
        return
    if "type" in schema and type(value) not in _TYPES[schema["type"]]:
        yield path, f"is not of type {schema['type']}"
        return
    yield from ((path, reason) for reason in _reasons(value, schema))
    for each in schema.get("allOf", ()):
        yield from violations(value, each, path)
    for choices in (schema[key] for key in ("anyOf", "oneOf") if key in schema):
        found = [list(violations(value, each, path)) for each in choices]
        if all(found):
            yield from min(found, key=len)
    if isinstance(value, list) and "items" in schema:
        for at, item in enumerate(value):
            yield from violations(item, schema["items"], (*path, at))
    elif isinstance(value, dict):
        yield from _members(value, schema, path)


def _members(value: Json, schema: Json, path: Path) -> Iterator[tuple[Path, str]]:
    identity = ("apiVersion", "kind") if schema.get(EMBEDDED) else ()
    for name in (*schema.get("required", ()), *identity):
        if name not in value:
            yield (*path, name), "is required"
    is_closed = "type" in schema and not schema.get(PRESERVE)
    for name, member in value.items():
        inner = schema.get("properties", {}).get(name, schema.get("additionalProperties"))
        if inner is not None:
            yield from violations(member, inner, (*path, name))
        elif is_closed and not (identity and name in (*identity, "metadata")):
            yield (*path, name), "is not stored by the server"


def _reasons(value: Any, schema: Json) -> Iterator[str]:
    if "enum" in schema and value not in schema["enum"]:
        yield "is not in the enum"
    if "not" in schema and not any(violations(value, schema["not"])):
        yield "mixes the fields of two variants"
    if type(value) in (int, float):
        yield from _of_number(value, schema)
    elif unit := _SIZES.get(type(value)):
        if len(value) < schema.get(f"min{unit}", 0):
            yield f"is below min{unit} {schema[f'min{unit}']}"
        if len(value) > schema.get(f"max{unit}", math.inf):
            yield f"is above max{unit} {schema[f'max{unit}']}"
            return  # A limit on the length also bounds the time that a pattern takes.
    if isinstance(value, str):
        if "pattern" in schema and not may_match(schema["pattern"], value):
            yield f"does not match the pattern {schema['pattern']}"
        if not _has_format(value, schema.get("format", "")):
            yield f"is not of format {schema['format']}"
    elif isinstance(value, list) and schema.get(LIST_TYPE) in ("set", "map"):
        keys = schema.get(MAP_KEYS)
        identities = ([e.get(k) for k in keys] if keys and type(e) is dict else e for e in value)
        if len({canonical(each) for each in identities}) < len(value):
            yield "has an item twice"


def _of_number(value: float, schema: Json) -> Iterator[str]:
    for bound, side, sign in (("minimum", "below", -1), ("maximum", "above", 1)):
        if bound in schema and sign * value > sign * schema[bound]:
            yield f"is {side} {bound} {schema[bound]}"
        elif value == schema.get(bound) and schema.get(f"exclusive{bound.title()}"):
            yield f"is at the exclusive {bound} {schema[bound]}"
    if step := schema.get("multipleOf"):
        rest = abs(value) % step
        if min(rest, step - rest) > (0 if type(rest) is int else 1e-9 * max(abs(value), step)):
            yield f"is no multiple of {step}"


def _has_format(text: str, name: str) -> bool:
    try:
        return name not in _FORMATS or bool(_FORMATS[name](text))
    except ValueError:
        return False
