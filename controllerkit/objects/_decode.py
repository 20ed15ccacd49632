"""From JSON bytes to objects. An error names the field's path and never holds its value."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

import msgspec
import msgspec.inspect as types

from controllerkit._text import printable
from controllerkit.errors import DecodeError
from controllerkit.objects._encode import to_dict
from controllerkit.objects._inline import gatherer
from controllerkit.objects._keys import GVK, not_an_object
from controllerkit.objects._kinds import Kind, gvk_of
from controllerkit.objects._lineage import classes_of, note_classes
from controllerkit.objects._memo import per_class
from controllerkit.objects._meta import ObjectMeta
from controllerkit.objects._models import is_model, read_model
from controllerkit.objects._quantity import Quantity, stored_quantity
from controllerkit.objects._resource import Resource
from controllerkit.objects._stored import respelt
from controllerkit.objects._struct import Struct

T = TypeVar("T")

_UNHASHABLE = re.compile(r"^unhashable type: '\w+'")
_QUOTED_VALUE = re.compile(r"^(Invalid (?:enum )?value) .*?( - at `\$[^`]*`)?$", re.DOTALL)


def _decode_custom(cls: type[Any], value: Any) -> Any:
    if cls is not Quantity:
        raise TypeError(f"{cls.__name__} is not a type that JSON can hold")
    try:
        return stored_quantity(value)
    except (TypeError, ValueError):
        raise ValueError("Expected a quantity") from None


# A cluster uses few distinct quantities, and they are immutable.
_decode_remembered = functools.lru_cache(maxsize=4096, typed=True)(_decode_custom)


def _failure(name: str, error: Exception) -> DecodeError:
    if isinstance(error, RecursionError):
        return DecodeError("the object is nested too deeply to decode")
    if isinstance(error, UnicodeError):
        return DecodeError("the object is not valid UTF-8")
    reason = _QUOTED_VALUE.sub(r"\1\2", str(error))
    reason = _UNHASHABLE.sub("Expected a quantity", reason)
    return DecodeError(f"the object does not fit {name}: {reason}")


def _struct_decoder(cls: type[Any]) -> Callable[[bytes], Any]:
    try:
        fast = msgspec.json.Decoder(cls, dec_hook=_decode_remembered).decode
    except (TypeError, NameError) as error:
        raise TypeError(f"{cls.__name__} has a field that cannot be read: {error}") from None
    shape = functools.cache(lambda: types.type_info(cls))

    gather = gatherer(cls)

    def decode(data: bytes) -> Any:
        try:
            if gather is not None:
                gather(parsed := msgspec.json.decode(data))
                data = msgspec.json.encode(parsed)
            try:
                return fast(data)
            except msgspec.ValidationError:
                return fast(msgspec.json.encode(respelt(msgspec.json.decode(data), shape())))
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise _failure(cls.__name__, error) from None

    return decode


_parse_dict = msgspec.json.Decoder(dict).decode


def _decode_dict(data: bytes) -> Any:
    try:
        return _parse_dict(data)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise _failure("a dict", error) from None


def _decode_model(cls: type[Any], data: bytes) -> Any:
    try:
        return read_model(cls, _decode_dict(data))
    except RecursionError as error:
        raise _failure(cls.__name__, error) from None


@per_class
def decoder(kind: Kind) -> Callable[[bytes], Any]:
    """The function that reads this kind's JSON, or raises `DecodeError`.

    It gives an instance for a class (any `Struct` will do), and a dict for a GVK or a string.
    """
    if isinstance(kind, type) and issubclass(kind, Struct):
        return _struct_decoder(kind)
    if isinstance(kind, type) and is_model(kind):
        return functools.partial(_decode_model, kind)
    gvk_of(kind)
    return _decode_dict


@overload
def from_dict(kind: type[T], data: Mapping[str, Any]) -> T: ...
@overload
def from_dict(kind: GVK | str, data: Mapping[str, Any]) -> dict[str, Any]: ...
def from_dict(kind: Kind, data: Mapping[str, Any]) -> Any:
    """The inverse of `to_dict`: an instance of a `Resource`, another `Struct` or a model.

    Raises `DecodeError` if the data does not fit, or names another kind or version.
    """
    if not isinstance(data, Mapping):
        raise TypeError(f"expected a dict, not {type(data).__name__}")
    decode = decoder(kind)
    try:
        gvk = gvk_of(kind)
    except TypeError:
        gvk = None  # A part of an object has no kind.
    for field, wanted in (("kind", gvk.kind), ("apiVersion", gvk.api_version)) if gvk else ():
        if (found := data.get(field) or wanted) != wanted:
            raise DecodeError(printable(f'the object is no {gvk}: its {field} is "{found}"'))
    obj = decode(msgspec.json.encode(to_dict(data)))
    note_classes(obj, classes_of(data))
    return obj


def metadata_of(obj: Any) -> ObjectMeta:
    """An object's metadata: a `Resource`'s own, and a copy for a model or a dict."""
    if isinstance(obj, Resource):
        return obj.metadata
    if isinstance(obj, Mapping):
        fields = obj.get("metadata")
    elif is_model(type(obj)):
        fields = getattr(obj, "metadata", None)
    else:
        raise not_an_object(obj)
    meta: ObjectMeta = decoder(ObjectMeta)(msgspec.json.encode(to_dict(fields or {})))
    return meta
