"""Adds to a type's schema what its annotation says, or says why the server would refuse that.

The limits of `msgspec.Meta` and of pydantic are checked on reads, so the server must enforce them
too. A `Schema` can then only narrow what the class reads, and never widen it.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from controllerkit._json import Json
from controllerkit._text import suggestion
from controllerkit.objects.model.annotations import Schema, Unfit
from controllerkit.objects.model.encode import to_json
from controllerkit.objects.schema.nodes import (
    ANY_QUANTITY,
    BYTES_OR_EMPTY,
    EMBEDDED,
    INT_OR_STRING,
    LIST_TYPE,
    MAP_KEYS,
    MAP_TYPE,
    PRESERVE,
    QUANTITY,
    RULES,
    children,
)
from controllerkit.objects.schema.patterns import flaw, from_python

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
    "list_type": (LIST_TYPE, ("array",)),
    "list_map_keys": (MAP_KEYS, ("array",)),
    "map_type": (MAP_TYPE, ("object",)),
    "preserve_unknown_fields": (PRESERVE, ("object",)),
    "embedded_resource": (EMBEDDED, ("object",)),
    "rules": (RULES, ()),
}
_OF_NUMBERS = ("ge", "gt", "le", "lt", "multiple_of", "max_digits", "decimal_places")
_UNITS = {"string": "Length", "array": "Items", "object": "Properties"}
_RULE_KEYS = ("rule", "message", "messageExpression", "reason", "fieldPath", "optionalOldSelf")
_CEL_TEXT = re.compile(r"""r'[^']*'|r"[^"]*"|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|//.*""")
_CEL_FIELD = re.compile(r"(?<![\w.])(?:self|oldSelf)\.\??([A-Za-z]\w*)\b(?!\s*\()")


def constrain(schema: Json, extras: tuple[Any, ...], path: str) -> Json:
    """Apply the arguments of `Annotated`. Of two `Schema`s with one keyword, the outer counts."""
    stated: Json = {}
    for each in extras:
        if isinstance(each, Schema):
            given = ((name, getattr(each, name)) for name in _KEYWORDS)
            stated |= {
                n: v for n, v in given if v is not None and (v is not False or n == "default")
            }
            continue
        for limit in _limits(each, schema, path):
            _narrow(schema, limit)
        if isinstance(text := getattr(each, "description", None), str):
            schema["description"] = text
    if not extras:
        return schema
    _narrow(schema, _keywords(stated, schema, path))
    for node in (schema, *schema.get("allOf", ())):
        _check_limits(node, schema.get("type") == "integer" or INT_OR_STRING in schema, path)
    if schema.get("type") == "array":
        _check_list(schema, path)
    if EMBEDDED in schema:
        _check_embedded(schema, path)
    if "rules" in stated:
        _check_rules(schema, path)
    return schema


def _limits(extra: Any, schema: Json, path: str) -> Iterator[Json]:
    """What a `msgspec.Meta`, or a constraint of pydantic's, checks. They use the same names."""
    kind = schema.get("type")
    if getattr(extra, "tz", None) is False:
        raise Unfit(f"{path}: the server stores only times with a zone, so not Meta(tz=False)")
    for name in () if _is_number(schema) else _OF_NUMBERS:
        if getattr(extra, name, None) is not None:
            raise Unfit(
                f"{path}: the server cannot check {name}= on a value that it stores as text; use "
                "an int or a float, or a CEL rule in its place"
            )
    for name, bound in (("ge", "minimum"), ("gt", "minimum"), ("le", "maximum"), ("lt", "maximum")):
        if (value := getattr(extra, name, None)) is None:
            continue
        if kind == "integer" and name[1] == "t":
            # The server takes 1.0000000001 for an integer that is above 1.
            yield {bound: math.floor(value) + 1 if name == "gt" else math.ceil(value) - 1}
        else:
            exclusive = {f"exclusive{bound.title()}": True} if name[1] == "t" else {}
            yield {bound: value if isinstance(value, int) else float(value), **exclusive}
    if (step := getattr(extra, "multiple_of", None)) is not None:
        if kind == "number" and isinstance(extra, msgspec.Meta):
            raise Unfit(
                f"{path}: the server rounds where Meta(multiple_of=...) does not, so it would "
                "store floats that cannot be read; use Schema(multiple_of=...)"
            )
        yield {"multipleOf": to_json(step)}
    for side in ("min", "max"):
        if (size := getattr(extra, f"{side}_length", None)) is None:
            continue
        if schema.get("anyOf") == BYTES_OR_EMPTY:
            yield _byte_count(side, size)
        elif unit := _UNITS.get("string" if INT_OR_STRING in schema else str(kind)):
            yield {side + unit: size}
    if (pattern := getattr(extra, "pattern", None)) is not None:
        flags = "(?i)" if getattr(pattern, "flags", 0) & re.IGNORECASE else ""
        yield {"pattern": flags + from_python(getattr(pattern, "pattern", pattern))}


def _is_number(schema: Json) -> bool:
    return schema.get("type") in _NUMBERS or INT_OR_STRING in schema


def _byte_count(side: str, size: int) -> Json:
    """A limit on bytes as one on their base64, where each `=` stands for a byte that is missing."""
    rounded = math.ceil if side == "min" else math.floor
    return {
        "anyOf": [
            {"pattern": f"(^|[^=]){'=' * pad}$", f"{side}Length": 4 * rounded((size + pad) / 3)}
            for pad in range(3)
        ]
    }


def _narrow(schema: Json, more: Json) -> None:
    """Add keywords. A check that they would replace moves to `allOf`, where it still holds."""
    for key in ("minimum", "maximum"):
        if key in more and key in schema:
            names = (key, f"exclusive{key.title()}")
            schema.setdefault("allOf", []).append({k: schema.pop(k) for k in names if k in schema})
    for key, value in more.items():
        if key == "anyOf":
            schema.setdefault("allOf", []).append({key: value})
            continue
        is_check = not key.startswith("x-") and key not in ("description", "default")
        if is_check and schema.get(key, value) != value:
            schema.setdefault("allOf", []).append({key: schema[key]})
        schema[key] = value
    if schema.get("format") == "byte" and schema.get("anyOf") == BYTES_OR_EMPTY:
        del schema["anyOf"]


def _keywords(stated: Json, schema: Json, path: str) -> Json:
    if (
        "type" not in schema
        and PRESERVE in schema
        and {"embedded_resource", "map_type"} & {*stated}
    ):
        schema["type"] = "object"
    kinds = {"integer", "string"} if INT_OR_STRING in schema else {schema.get("type")}
    keywords = {}
    for name, value in stated.items():
        keyword, applies_to = _KEYWORDS[name]
        takes_any = kinds == {None} and keyword not in (LIST_TYPE, MAP_KEYS)
        if applies_to and kinds.isdisjoint(applies_to) and not takes_any:
            kind = schema.get("type", "Any" if PRESERVE in schema else "int | str")
            raise Unfit(f"{path}: Schema({name}=...) does not apply to type {kind}")
        if name == "rules":
            value = [{"rule": rule} if isinstance(rule, str) else rule for rule in value]
        keywords[keyword] = to_json(value)
    if stated.get("list_type") in ("atomic", "set") and "list_map_keys" not in stated:
        schema.pop(MAP_KEYS, None)
    if "pattern" in stated and schema.get("pattern") == QUANTITY:
        schema["pattern"] = ANY_QUANTITY
    return keywords


def _check_limits(node: Json, is_integer: bool, path: str) -> None:
    if "pattern" in node and (reason := flaw(node["pattern"])):
        raise Unfit(f"{path}: the server's RE2 refuses the pattern {node['pattern']!r}: {reason}")
    if (step := node.get("multipleOf", 1)) <= 0 or (is_integer and step != int(step)):
        raise Unfit(f"{path}: multiple_of must be positive, and whole for an int")
    for bound, inwards in (("minimum", 1), ("maximum", -1)):
        if is_integer and bound in node:
            _make_whole(node, bound, inwards)
    for low, high in (("minimum", "maximum"), *((f"min{u}", f"max{u}") for u in _UNITS.values())):
        if low in node and high in node and node[low] > node[high]:
            raise Unfit(f"{path}: {low} {node[low]} is above {high} {node[high]}")


def _make_whole(node: Json, bound: str, inwards: int) -> None:
    """The server holds a bound as a float, and cuts it to an int64 to compare it with one."""
    limit, flag = node[bound], f"exclusive{bound.title()}"
    if float(limit) * inwards <= -(2**63):  # It would overflow, and no int64 is beyond it.
        del node[bound]
        node.pop(flag, None)
    elif limit != int(limit):
        node[bound] = math.ceil(limit) if inwards > 0 else math.floor(limit)
        node.pop(flag, None)
    elif (int(float(limit)) - limit) * inwards < 0:
        node[bound] = int(math.nextafter(limit, inwards * math.inf))


def _check_list(schema: Json, path: str) -> None:
    items = schema["items"]
    if MAP_KEYS in schema or schema.get(LIST_TYPE) == "map":
        _check_map_keys(schema, path)
    if schema.get(LIST_TYPE, "atomic") != "atomic" and items.get("nullable"):
        raise Unfit(f'{path}: the items of a list_type="{schema[LIST_TYPE]}" cannot be None')
    if schema.get(LIST_TYPE) == "set":
        # With atomic items the server would install it, and then fail each apply of such a list.
        merging = (
            items.get(MAP_TYPE) if items.get("type") == "object" else items.get(LIST_TYPE, "atomic")
        )
        if merging != "atomic":
            raise Unfit(
                f'{path}: list_type="set" is for scalars, and the server cannot apply one of '
                "objects or lists; name the fields that identify an item in list_map_keys"
            )


def _check_map_keys(schema: Json, path: str) -> None:
    if schema.setdefault(LIST_TYPE, "map") != "map" or not schema.get(MAP_KEYS):
        raise Unfit(f'{path}: list_type="map" and list_map_keys go together')
    items, schema[MAP_KEYS] = schema["items"], list(dict.fromkeys(schema[MAP_KEYS]))
    for key in schema[MAP_KEYS]:
        member = items.get("properties", {}).get(key)
        if member is None or member.get("type") in ("object", "array"):
            raise Unfit(f"{path}: the list's key {key!r} must be the wire name of a scalar field")
        if key not in items.get("required", ()) and "default" not in member:
            raise Unfit(f"{path}: the list's key {key!r} must be required or have a default")


def _check_embedded(schema: Json, path: str) -> None:
    properties = schema.get("properties", {})
    if "additionalProperties" in schema:
        raise Unfit(f"{path}: an embedded resource is a Resource, a Struct, Any or dict[str, Any]")
    for name, kind in (("apiVersion", "string"), ("kind", "string"), ("metadata", "object")):
        if name in properties and properties[name].get("type") != kind:
            raise Unfit(f"{path}: the {name} of an embedded resource must be of type {kind}")
        if name not in properties and name != "metadata" and PRESERVE not in schema:
            raise Unfit(f"{path}: an embedded resource needs the field {name}")


def _code(schema: Json) -> str:
    """The rules of one node, without their string literals."""
    return _CEL_TEXT.sub("", "\n".join(rule["rule"] for rule in schema.get(RULES, ())))


def _check_rules(schema: Json, path: str) -> None:
    for rule in schema[RULES]:
        if not (isinstance(rule.get("rule"), str) and rule["rule"].strip()):
            raise Unfit(f'{path}: each of the rules needs a "rule" that holds CEL')
        for key in rule.keys() - _RULE_KEYS:
            raise Unfit(f"{path}: a rule has the unknown key {key!r}{suggestion(key, _RULE_KEYS)}")
    if schema[RULES] and "type" not in schema and INT_OR_STRING not in schema:
        raise Unfit(f"{path}: a rule cannot see a value of type Any")
    code, known = _code(schema), schema.get("properties", {})
    # A key that is no CEL name is escaped with two underscores.
    for name in _CEL_FIELD.findall(code) if known and EMBEDDED not in schema else ():
        if name not in known and "__" not in name:
            hint = suggestion(name, known)
            raise Unfit(f"{path}: a rule uses self.{name}, which is no field's wire name{hint}")
    _type_bytes(schema, set(re.findall(r"\w+", code)))


def _type_bytes(schema: Json, words: set[str]) -> None:
    """CEL takes a value for bytes only by its format, so one that a rule names gets that back."""
    if schema.get("anyOf") == BYTES_OR_EMPTY and schema.get("default") != "":
        _narrow(schema, {"format": "byte"})
    for name, child in children(schema):
        if name is None or name in words:
            _type_bytes(child, words)


def compares_with_old(schema: Json) -> bool:
    """Whether a rule at any depth uses `oldSelf`."""
    own = RULES in schema and re.search(r"\boldSelf\b", _code(schema))
    return bool(own) or any(compares_with_old(child) for _, child in children(schema))
