"""From objects to JSON. Of a struct's fields only `None` is left out; a dict keeps its nulls."""

import contextlib
import enum
import math
import typing
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec.structs import astuple

from controllerkit.objects.model.annotations import MICROSECONDS
from controllerkit.objects.model.generated_models import model_gvk
from controllerkit.objects.model.keys import not_an_object
from controllerkit.objects.model.lineage import note_classes
from controllerkit.objects.model.memo import per_class
from controllerkit.objects.model.meta import ObjectMeta
from controllerkit.objects.model.pydantic_fields import write_pydantic
from controllerkit.objects.model.quantity import Quantity
from controllerkit.objects.model.resource import Resource, declaration_of
from controllerkit.objects.model.shape import is_model, is_pydantic
from controllerkit.objects.model.struct import INLINE, Struct

_PLAIN = frozenset({str, int, bool, type(None)})
_MICRO_TIMES_OF_MODELS = frozenset(
    {"acquireTime", "renewTime", "pingTime", "eventTime", "lastObservedTime"}
)


def _time(value: datetime, *, micro: bool = False) -> str:
    if value.tzinfo is UTC and type(value) is datetime and not micro:  # Any time that was read.
        text: str = msgspec.to_builtins(value)  # Several times as fast as `isoformat`.
        return text
    if value.utcoffset() is None:
        raise ValueError("a datetime in an object needs a time zone: use datetime.now(UTC)")
    if 1 < value.year < 9999:  # Otherwise UTC may take it past the years that Python holds.
        value = value.astimezone(UTC)
    return value.isoformat(timespec="microseconds" if micro else "auto").replace("+00:00", "Z")


def _has_microseconds(annotation: Any) -> bool:
    return annotation is MICROSECONDS or any(map(_has_microseconds, typing.get_args(annotation)))


class _Layout(msgspec.Struct, frozen=True):
    """What writing needs to know of a struct's class."""

    # `apiVersion` and `kind`, if it is a kind, and its tag.
    start: dict[str, Any]
    wire_names: tuple[str, ...]
    is_metadata: bool


@per_class
def _layout(cls: Any) -> _Layout:
    is_kind = issubclass(cls, Resource) and cls.__declaration__ is not None
    start = {"apiVersion": cls.api_version, "kind": cls.kind} if is_kind else {}
    if (config := cls.__struct_config__).tag is not None:
        start[config.tag_field] = config.tag
    return _Layout(start, cls.__struct_encode_fields__, issubclass(cls, ObjectMeta))


@per_class
def _micro_times(cls: Any) -> frozenset[str]:
    fields = msgspec.structs.fields(cls)
    return frozenset(each.encode_name for each in fields if _has_microseconds(each.type))


def _struct(obj: Any) -> dict[str, Any]:
    layout = _layout(type(obj))
    result: dict[str, Any] = layout.start.copy()
    for wire, value in zip(layout.wire_names, astuple(obj)):  # noqa: B905  # `strict` is slow.
        if value is None:
            continue
        if type(value) in _PLAIN:
            result[wire] = value
        elif isinstance(value, Struct):
            result[wire] = _struct(value)
        elif isinstance(value, datetime):
            result[wire] = _time(value, micro=wire in _micro_times(type(obj)))
        elif value is not msgspec.UNSET:
            result[wire] = to_json(value)
    if INLINE in result:
        for name, value in result.pop(INLINE).items():
            if name in result or (name != INLINE and name in obj.__struct_encode_fields__):
                raise ValueError(
                    f"{type(obj).__name__} declares {name!r}, so its inline field cannot hold it"
                )
            result[name] = value
    if layout.is_metadata:
        for wire in ("name", "namespace"):
            if result.get(wire) == "":
                del result[wire]
    return result


def _model(obj: Any) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for name, wire in obj.attribute_map.items():
        value = getattr(obj, name)
        if isinstance(value, datetime):
            result[wire] = _time(value, micro=wire in _MICRO_TIMES_OF_MODELS)
        elif value is not None:
            result[wire] = to_json(value)
    return result


def _key(key: Any) -> str:
    text = to_json(key)
    if type(text) not in (str, int):
        raise TypeError(f"a key in an object is a string, not {type(key).__name__}")
    return str(text)


def to_json(value: Any) -> Any:
    """A fresh copy of any value, made of JSON's types only."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, msgspec.Struct):
        return _struct(value)
    if isinstance(value, (list, tuple)):
        return [each if type(each) in _PLAIN else to_json(each) for each in value]
    if isinstance(value, (dict, Mapping)):
        return {
            key if type(key) is str else _key(key): each if type(each) in _PLAIN else to_json(each)
            for key, each in value.items()
        }
    if isinstance(value, Quantity):
        return str(value)
    if isinstance(value, datetime):
        return _time(value)
    if isinstance(value, enum.Enum):
        return to_json(value.value)
    if isinstance(value, str):
        return str(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            # msgspec would write null, which in a patch deletes the field.
            raise ValueError(f"JSON cannot hold the number {value}")
        # The server stores 1.0 as 1, and then takes another 1.0 for a change.
        return int(value) if value.is_integer() and abs(value) < 2**63 else float(value)
    if isinstance(value, set | frozenset):
        return sorted(map(to_json, value), key=msgspec.json.encode)
    if is_model(type(value)):
        return _model(value)
    if is_pydantic(type(value)):
        return write_pydantic(value, to_json)
    return msgspec.to_builtins(value)


def to_dict(obj: Any) -> dict[str, Any]:
    """A fresh dict in wire names, from a `Resource` or other `Struct`, a model or a dict."""
    is_struct = isinstance(obj, Struct)
    if not is_struct and not (
        isinstance(obj, Mapping) or is_model(type(obj)) or is_pydantic(type(obj))
    ):
        raise not_an_object(obj, "Struct")
    try:
        result: dict[str, Any] = _struct(obj) if is_struct else to_json(obj)
    except RecursionError:
        raise ValueError("the object contains itself, or is nested too deeply") from None
    if isinstance(obj, Resource):
        declaration_of(type(obj))
        note_classes(result, (type(obj),))
    elif not is_struct and is_model(type(obj)):
        with contextlib.suppress(TypeError):  # Only a top-level model has a kind.
            gvk = model_gvk(type(obj))
            result = {"apiVersion": gvk.api_version, "kind": gvk.kind, **result}
            note_classes(result, (type(obj),))
    return result


def encode(obj: Any) -> bytes:
    """An object's JSON, in UTF-8."""
    return msgspec.json.encode(to_dict(obj))
