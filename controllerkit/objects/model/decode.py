"""From JSON bytes to objects. An error names the field's path and never holds its value."""

import functools
import re
import sys
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any, TypeVar, overload

import msgspec

from controllerkit._masking import note_secret
from controllerkit._text import printable, suggestion
from controllerkit.errors import DecodeError
from controllerkit.objects.model.encode import to_dict
from controllerkit.objects.model.generated_models import read_model
from controllerkit.objects.model.inline import gatherer
from controllerkit.objects.model.keys import GVK, not_an_object
from controllerkit.objects.model.kinds import Kind, gvk_of
from controllerkit.objects.model.lineage import classes_of, note_classes, note_whole
from controllerkit.objects.model.memo import per_class
from controllerkit.objects.model.meta import ObjectMeta
from controllerkit.objects.model.pydantic_fields import read_pydantic
from controllerkit.objects.model.quantity import Quantity, stored_quantity
from controllerkit.objects.model.resource import Resource
from controllerkit.objects.model.shape import (
    holds_pydantic,
    is_model,
    is_pydantic,
    own_structs,
    shape_of,
    unknown_keys,
)
from controllerkit.objects.model.stored_values import respelt
from controllerkit.objects.model.struct import Struct

T = TypeVar("T")

_QUOTED_VALUE = re.compile(r"^(Invalid (?:enum )?value) .*?( - at `\$[^`]*`)?$", re.DOTALL)
# A path inside a pydantic model, after which msgspec has put the path to the model.
_TWO_PATHS = re.compile(r" - at `\$([^`]*)` - at `\$([^`]*)`$")
_MOST_UNKNOWN_KEYS = 5


# A cluster uses few distinct quantities, and they are immutable.
@functools.lru_cache(maxsize=4096, typed=True)
def _decode_quantity(cls: type[Any], value: Any) -> Quantity:
    if cls is not Quantity:
        raise TypeError
    return stored_quantity(value)


def _decode_custom(cls: Any, value: Any) -> Any:
    if is_pydantic(cls):
        return read_pydantic(cls, value)
    if cls is not Quantity:
        raise TypeError(f"{cls.__name__} is unsupported: make it a Struct or a pydantic model")
    try:
        return _decode_quantity(cls, value)
    except (TypeError, ValueError):
        raise ValueError("Expected a quantity") from None


def _failure(name: str, error: Exception) -> DecodeError:
    if isinstance(error, RecursionError):
        return DecodeError("the object is nested too deeply to decode")
    if isinstance(error, UnicodeError):
        return DecodeError("the object is not valid UTF-8")
    reason = _TWO_PATHS.sub(r" - at `$\2\1`", _QUOTED_VALUE.sub(r"\1\2", str(error)))
    return DecodeError(f"the object does not fit {name}: {reason}")


def _may_hold_pydantic(cls: type[Any]) -> bool:
    return "pydantic" in sys.modules and (
        is_pydantic(cls)
        or any(
            holds_pydantic(member.shape)
            for layout in own_structs(cls).values()
            for member in layout.members.values()
        )
    )


def _class_decoder(cls: type[Any]) -> Callable[[bytes], Any]:
    try:
        careful = fast = msgspec.json.Decoder(cls, dec_hook=_decode_custom).decode
        if not _may_hold_pydantic(cls):  # Then a known quantity costs no call into Python.
            fast = msgspec.json.Decoder(cls, dec_hook=_decode_quantity).decode
    except (TypeError, NameError) as error:
        raise TypeError(f"{cls.__name__} has a field that cannot be read: {error}") from None
    gather = gatherer(cls)

    def decode(data: bytes) -> Any:
        try:
            if gather is not None:
                gather(parsed := msgspec.json.decode(data))
                data = msgspec.json.encode(parsed)
            try:
                return fast(data)
            except msgspec.ValidationError:
                pass  # Not handled here, since its text may hold the value.
            return careful(msgspec.json.encode(respelt(msgspec.json.decode(data), shape_of(cls))))
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise _failure(cls.__name__, error) from None

    return decode


_parse_dict = msgspec.json.Decoder(dict).decode


def _decode_dict(data: bytes) -> Any:
    try:
        parsed = _parse_dict(data)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise _failure("a dict", error) from None
    if parsed.get("kind") == "Secret":
        note_secret(bytes(data))
    note_whole(parsed)
    return parsed


def _decode_secret(decode: Callable[[bytes], Any], data: bytes) -> Any:
    note_secret(bytes(data))
    return decode(data)


def _decode_model(cls: type[Any], data: bytes) -> Any:
    try:
        return read_model(cls, _decode_dict(data))
    except RecursionError as error:
        raise _failure(cls.__name__, error) from None


@per_class
def decoder(kind: Kind) -> Callable[[bytes], Any]:
    """The function that reads this kind's JSON, or raises `DecodeError`.

    It gives an instance for a class (any `Struct` will do), and a dict for a GVK or a string.
    Every read passes here, so this is where a run learns which Secrets to mask.
    """
    if isinstance(kind, type) and (issubclass(kind, Struct) or is_pydantic(kind)):
        decode = _class_decoder(kind)
        is_secret = issubclass(kind, Resource) and getattr(kind, "kind", None) == "Secret"
        return functools.partial(_decode_secret, decode) if is_secret else decode
    if isinstance(kind, type) and is_model(kind):
        return functools.partial(_decode_model, kind)
    gvk_of(kind)
    return _decode_dict


@overload
def from_dict(kind: type[T], data: Mapping[str, Any], *, strict: bool = True) -> T: ...
@overload
def from_dict(
    kind: GVK | str, data: Mapping[str, Any], *, strict: bool = True
) -> dict[str, Any]: ...
def from_dict(kind: Kind, data: Mapping[str, Any], *, strict: bool = True) -> Any:
    """The inverse of `to_dict`: an instance of a `Resource`, another `Struct` or a model.

    Raises `DecodeError` if the data does not fit, or names another kind or version. A key that
    the class lacks, at any depth, is an error too. It is dropped instead with `strict=False`, and
    in an object with a `metadata.uid`, which comes from a server that may know newer fields.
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
    plain = to_dict(data)
    if strict and isinstance(kind, type):
        _refuse_unknown_keys(kind, plain)
    obj = decode(msgspec.json.encode(plain))
    note_classes(obj, classes_of(data))
    return obj


def _refuse_unknown_keys(cls: type[Any], data: dict[str, Any]) -> None:
    metadata = data if cls is ObjectMeta else data.get("metadata")
    if isinstance(metadata, dict) and metadata.get("uid"):
        return
    found = [
        f"Unknown key - at `{path}.{key}`{suggestion(key, [*layout.members, *layout.implied])}"
        for path, key, layout in islice(unknown_keys(data, shape_of(cls)), _MOST_UNKNOWN_KEYS)
    ]
    if found:
        reasons = f"{', and '.join(found)} (strict=False drops unknown keys)"
        raise DecodeError(printable(f"the object does not fit {cls.__name__}: {reasons}"))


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
