"""From a class to the structural schema of the values that it reads, or the reason for none."""

import inspect
import re
import uuid
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any

import msgspec

from controllerkit._json import Json
from controllerkit.objects.model.annotations import Schema, Unfit
from controllerkit.objects.model.conditions import Condition
from controllerkit.objects.model.encode import to_json
from controllerkit.objects.model.meta import LabelSelector, ObjectMeta
from controllerkit.objects.model.quantity import Quantity
from controllerkit.objects.model.resource import Resource
from controllerkit.objects.model.shape import (
    Member,
    Shape,
    is_model,
    is_pydantic,
    layout_of,
    shape_of,
    tag_of,
)
from controllerkit.objects.schema.constraints import compares_with_old, constrain
from controllerkit.objects.schema.docstrings import field_docstrings
from controllerkit.objects.schema.nodes import (
    BYTES_OR_EMPTY,
    DECIMAL,
    EMBEDDED,
    INT_OR_STRING,
    LIST_TYPE,
    MAP_KEYS,
    MAP_TYPE,
    NO_STRING,
    PRESERVE,
    QUANTITY,
    closed_to_lists,
)
from controllerkit.objects.schema.unions import tagged_union
from controllerkit.objects.schema.validation import violations

_STRING: Json = {"type": "string"}
_INT_OR_STRING: Json = {"anyOf": [{"type": "integer"}, {"type": "string"}], INT_OR_STRING: True}
# ISO 8601, with no more digits than a `timedelta` holds. `\B` demands a part after P and after T.
_DURATION = (
    r"^-?P\B([0-9]{1,5}Y)?([0-9]{1,5}M)?([0-9]{1,5}W)?([0-9]{1,8}D)?"
    r"(T\B([0-9]{1,5}H)?([0-9]{1,7}M)?([0-9]{1,9}(\.[0-9]{1,6})?S)?)?$"
)
_LEAVES: dict[Any, Json] = {
    str: _STRING,
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"type": "number"},
    bytes: {"type": "string", "anyOf": BYTES_OR_EMPTY},
    datetime: {"type": "string", "format": "date-time"},
    date: {"type": "string", "format": "date"},
    uuid.UUID: {"type": "string", "format": "uuid"},
    Quantity: {**_INT_OR_STRING, "pattern": QUANTITY},
}
# The metadata of a template: the server prunes whatever a schema does not list.
_METADATA: Json = {
    "type": "object",
    "properties": {
        "name": _STRING,
        "namespace": _STRING,
        "generateName": _STRING,
        "labels": {"type": "object", "additionalProperties": _STRING},
        "annotations": {"type": "object", "additionalProperties": _STRING},
        "finalizers": {"type": "array", "items": _STRING},
    },
}
# The formats that mean the same to pydantic and to the server.
_SHARED_FORMATS = ("date", "date-time", "email", "ipv4", "ipv6", "password", "uri", "uuid")
_NOT_BESIDE_STATUS = ("enum", "minProperties", "maxProperties", MAP_TYPE, EMBEDDED)


def root_schema(cls: type[Resource], constraints: Schema | None) -> Json:
    """The schema of a whole object in its CRD. Raises `Unfit`."""
    schema = constrain(_Builder().schema(shape_of(cls), ""), (constraints,), "the class")
    if "default" in schema:
        raise Unfit("the class: a whole object can have no default")
    if (status := schema["properties"].get("status")) is not None:
        # An object is created without a status, so `status` can have no default.
        status.pop("default", None)
        if "status" in schema.get("required", ()):
            raise Unfit("status: new objects have none, so declare it `... | None = None`")
        for keyword in schema.keys() & _NOT_BESIDE_STATUS:
            raise Unfit(f"the class: the server allows no {keyword} on a kind with a status")
    return closed_to_lists(schema)


def request_schema(cls: Any) -> Json:
    """The schema of any class of ours. What a CRD cannot express may be anything here."""
    return _RequestBuilder().schema(shape_of(cls), cls.__name__)


def _name(shape: Shape) -> str:
    return shape.type.__name__ if isinstance(shape.type, type) else str(shape.type)


class _Builder:
    """Builds one class's schema. Paths in its errors are Python's names, such as `spec.ports[]`."""

    def __init__(self) -> None:
        self._open: list[Any] = []

    def schema(self, shape: Shape, path: str, description: str | None = None) -> Json:
        match shape.form:
            case "any":
                schema: Json = {PRESERVE: True}
            case "leaf":
                schema = _leaf(shape, path)
            case "list":
                schema = self._list(shape, path)
            case "map":
                schema = self._map(shape, path)
            case "union":
                schema = self._union(shape, path)
            case "object":
                schema = self._object(shape, path)
        if description:
            schema["description"] = description
        constrain(schema, self._text_limits(shape) + shape.extras, path)
        if (
            "items" in schema
            and schema.get(LIST_TYPE) != "map"
            and compares_with_old(schema["items"])
        ):
            raise Unfit(f"{path}: a rule in a list can use oldSelf only if it has list_map_keys")
        _check_default(schema, path)
        return schema

    def _text_limits(self, shape: Shape) -> tuple[Any, ...]:
        """What pydantic asks of text, by the field's own settings or else by its model's."""
        if not (shape.in_pydantic and shape.type is str):
            return ()
        found = {}
        for name in ("min_length", "max_length", "strip_whitespace"):
            values = [getattr(self._open[-1], "model_config", {}).get(f"str_{name}")]
            values += [getattr(each, name, None) for each in shape.extras]
            found[name] = next((each for each in reversed(values) if each is not None), None)
        if found.pop("strip_whitespace") and (least := found["min_length"]):
            found["pattern"] = r"\S" if least == 1 else rf"(?s)\S.{{{least - 2},}}\S"
        return (msgspec.Meta(**found),) if any(v is not None for v in found.values()) else ()

    def _element(self, shape: Shape, path: str) -> Json:
        """Unlike a field, an item that is `None` is written as null."""
        schema = self.schema(shape, f"{path}[]")
        if shape.nullable and (shape.form != "any" or "type" in schema):
            schema["nullable"] = True
            if "enum" in schema:  # The server would hold a null against it, but not below `allOf`.
                schema.setdefault("allOf", []).append({"enum": schema.pop("enum")})
        return schema

    def _list(self, shape: Shape, path: str) -> Json:
        [item] = shape.parts
        schema: Json = {"type": "array", "items": self._element(item, path)}
        is_set = shape.cls in (set, frozenset)
        if is_set and not _is_hashable(item):
            raise Unfit(
                f"{path}: a set cannot hold every {_name(item)}; use a list, or a frozen class "
                "without lists and dicts"
            )
        if item.type is Condition and not item.nullable:
            schema |= {LIST_TYPE: "map", MAP_KEYS: ["type"]}
        elif (
            is_set and not item.nullable and schema["items"].get("type") not in ("object", "array")
        ):
            schema[LIST_TYPE] = "set"
        return schema

    def _map(self, shape: Shape, path: str) -> Json:
        key, value = shape.parts
        keys = self.schema(key, path)
        if keys.get("type") != "string":
            raise Unfit(f"{path}: the keys of a dict must be strings, not {_name(key)}")
        if "enum" in keys:
            properties = {name: self._element(value, path) for name in keys["enum"]}
            return {"type": "object", "properties": properties}
        if keys.keys() - {"type", "description"}:
            raise Unfit(
                f"{path}: the server cannot check the keys of a dict; use str, an enum or a Literal"
            )
        if value.form == "any" and not value.extras:
            return {"type": "object", PRESERVE: True}
        return {"type": "object", "additionalProperties": self._element(value, path)}

    def _union(self, shape: Shape, path: str) -> Json:
        schemas = [self.schema(member, path) for member in shape.parts]
        if all(member.form == "object" for member in shape.parts) and (tag := tag_of(shape)):
            return tagged_union(schemas, tag, path)
        found = {schema.get("type") for schema in schemas}
        if len(found) == 1 and all(schema.keys() == {"type", "enum"} for schema in schemas):
            return _enum([value for schema in schemas for value in schema["enum"]], path)
        if found == {"integer", "string"}:
            return _int_or_string(schemas, path)
        if found == {"integer", "number"} and len(schemas) == 2:
            if (number := schemas[0] | {"type": "number"}) == schemas[1] | {"type": "number"}:
                return number
            raise Unfit(f"{path}: the int and the float need the same constraints")
        raise Unfit(
            f"{path}: a CRD has no union but `int | str` and one of tagged classes, so not "
            f"{' | '.join(map(_name, shape.parts))}; use one optional field for each, or Any"
        )

    def _metadata(self, path: str) -> Json:
        return dict(to_json(_METADATA)) if path else {"type": "object"}

    def _object(self, shape: Shape, path: str) -> Json:
        return self._metadata(path) if shape.type is ObjectMeta else self._class(shape, path)

    def _class(self, shape: Shape, path: str) -> Json:
        cls = shape.cls
        if shape.type in self._open:
            raise Unfit(
                f"{path}: {cls.__name__} contains itself, and a CRD cannot be recursive; "
                "use dict[str, Any] here"
            )
        if is_model(cls) or (not is_pydantic(cls) and cls.__struct_config__.array_like):
            raise _unsupported(shape, path)
        try:
            layout = layout_of(shape.type)
        except (NameError, TypeError) as error:
            raise Unfit(f"{path or 'the class'}: cannot read its annotations: {error}") from None
        properties = {
            tag: _enum(values, path)
            for tag, values in layout.tags.items()
            if tag not in layout.members
        }
        schema: Json = {"type": "object", "properties": properties}
        if cls.__doc__ and not cls.__module__.startswith("controllerkit."):
            schema["description"] = inspect.cleandoc(cls.__doc__)
        if issubclass(cls, Resource):
            properties |= {"apiVersion": dict(_STRING), "kind": dict(_STRING)}
        docstrings = field_docstrings(cls)
        self._open.append(shape.type)
        try:
            for wire, member in layout.members.items():
                at = f"{path}.{member.name}".lstrip(".")
                if wire == "metadata" and issubclass(cls, Resource):
                    properties[wire] = self._metadata(path)
                else:
                    properties[wire] = self._member(cls, member, at, docstrings.get(member.name))
                if member.required:
                    schema.setdefault("required", []).append(wire)
        finally:
            self._open.pop()
        if layout.is_open:
            schema[PRESERVE] = True
        if cls is LabelSelector:
            schema[MAP_TYPE] = "atomic"
        if cls is Condition:
            properties["status"]["enum"] = ["True", "False", "Unknown"]
        return schema

    def _member(self, cls: Any, member: Member, path: str, docstring: str | None) -> Json:
        schema = self.schema(member.shape, path, docstring)
        if member.required and member.shape.nullable and member.shape.form != "any":
            raise Unfit(f"{path}: None is never stored, so this field needs `= None`")
        try:
            if not is_pydantic(cls):
                msgspec.json.Decoder(member.annotation)
        except TypeError as error:
            raise Unfit(f"{path}: msgspec cannot read it: {error}") from None
        default = member.default
        if cls is Condition or isinstance(default, ObjectMeta | msgspec.UnsetType | None):
            return schema
        if default is not msgspec.NODEFAULT:
            try:
                schema["default"] = _written(cls, member)
            except (TypeError, ValueError) as error:
                raise Unfit(f"{path}: its default cannot be written: {error}") from None
            _check_default(schema, path)
        return schema


class _RequestBuilder(_Builder):
    def _metadata(self, path: str) -> Json:
        return self._class(shape_of(ObjectMeta), path)

    def _member(self, cls: Any, member: Member, path: str, docstring: str | None) -> Json:
        try:
            return super()._member(cls, member, path, docstring)
        except Unfit:
            return {}


def _written(cls: Any, member: Member) -> Any:
    """A field's default as JSON. In a pydantic model, only the model knows how it is written."""
    if not is_pydantic(cls):
        return to_json(member.default)
    wire = next(wire for wire, each in layout_of(cls).members.items() if each is member)
    return to_json(cls.model_construct()).get(wire)


def _check_default(schema: Json, path: str) -> None:
    if schema.get("default") is None:
        schema.pop("default", None)
        return
    for where, reason in violations(schema["default"], schema):
        inside = f"has a {'.'.join(map(str, where))} that " if where else ""
        raise Unfit(f"{path}: the default {schema['default']!r} {inside}{reason}")


def _is_hashable(shape: Shape) -> bool:
    if shape.form == "object":
        members = layout_of(shape.type).members.values()
        is_closed = not layout_of(shape.type).is_open
        config = getattr(shape.cls, "__struct_config__", None)
        frozen = config.frozen if config else shape.cls.__hash__ is not None
        return frozen and is_closed and all(_is_hashable(each.shape) for each in members)
    if shape.form == "list" and shape.cls not in (tuple, frozenset):
        return False
    return shape.form not in ("any", "map") and all(map(_is_hashable, shape.parts))


def _leaf(shape: Shape, path: str) -> Json:
    if (values := shape.values) is not None:
        return _enum(values, path)
    if shape.in_pydantic and (shape.type is bytes or shape.type not in _LEAVES):
        return _pydantic_leaf(shape, path)
    if shape.type not in _LEAVES:
        raise _unsupported(shape, path)
    return dict(to_json(_LEAVES[shape.type]))


def _pydantic_leaf(shape: Shape, path: str) -> Json:
    """A scalar that only pydantic knows, such as a URL, a secret or a decimal."""
    from pydantic import PydanticUserError, TypeAdapter

    encoders = [each for each in shape.extras if hasattr(each, "encoder")]
    annotation: Any = Annotated[shape.type, None, *encoders]
    try:
        found = TypeAdapter(annotation).json_schema(mode="serialization")
    except (PydanticUserError, NameError):
        raise _unsupported(shape, path) from None
    if found.get("type") not in ("string", "integer", "number", "boolean"):
        raise _unsupported(shape, path)
    if found.get("format") == "base64":
        return dict(to_json(_LEAVES[bytes]))
    schema: Json = {key: found[key] for key in ("type", "minLength", "maxLength") if key in found}
    if found.get("format") in _SHARED_FORMATS:
        schema["format"] = found["format"]
    if shape.type is Decimal:
        schema["pattern"] = f"^{DECIMAL}([eE][+-]?[0-9]{{1,6}})?$"
    if shape.type is timedelta and schema["type"] == "string":
        schema["pattern"] = _DURATION
    return schema


def _unsupported(shape: Shape, path: str) -> Unfit:
    return Unfit(
        f"{path}: {_name(shape)} has no schema, so it is unsupported; use str, int, float, bool, "
        "bytes, datetime, Quantity, an enum, a Struct, a pydantic model, or a list or dict of these"
    )


def _int_or_string(members: list[Json], path: str) -> Json:
    """The schema of `int | str`, with each member's constraints.

    A bound or a pattern applies only to values of its own type, so it can stay. An enum would apply
    to both types, so it becomes a pattern or bounds. So would a format, which therefore gets an
    alternative that no string meets.
    """
    schema: Json = to_json(_INT_OR_STRING)
    for kind in ("integer", "string"):
        first, *others = (each for each in members if each["type"] == kind)
        if others and not all("enum" in each for each in (first, *others)):
            raise Unfit(f"{path}: a union can have only one type that is written as a {kind}")
        own = {key: first[key] for key in first if key not in ("type", "enum", "anyOf", "allOf")}
        checks = list(first.get("allOf", ()))
        formats = [{"format": own.pop("format")}] if "format" in own else first.get("anyOf")
        if formats and kind == "string":
            checks.append({"anyOf": [*formats, dict(NO_STRING)]})
        if values := [value for each in (first, *others) for value in each.get("enum", ())]:
            if kind == "integer":
                checks.append({"anyOf": [{"minimum": each, "maximum": each} for each in values]})
            else:
                checks += [{"pattern": own["pattern"]}] if "pattern" in own else []
                own["pattern"] = f"^({'|'.join(map(re.escape, values))})$"
        schema |= own
        if checks:
            schema.setdefault("allOf", []).extend(checks)
    return schema


def _enum(values: list[Any], path: str) -> Json:
    found = {type(value) for value in values}
    if len(found) != 1 or not found <= {str, int, bool}:
        raise Unfit(f"{path}: the values of an enum must be all strings or all integers")
    return {**_LEAVES[found.pop()], "enum": values}
