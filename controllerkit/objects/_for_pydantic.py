"""Our classes as types of pydantic's, and so as the requests and responses of FastAPI.

pydantic asks a class for its hooks, and only they import it. What is validated is on its way to
the server, so unknown keys and whatever a `Schema` forbids are refused.
"""

import dataclasses
import re
import sys
from typing import Any, NoReturn

import msgspec

from controllerkit.errors import DecodeError
from controllerkit.objects._decode import decoder, from_dict
from controllerkit.objects._encode import to_json
from controllerkit.objects._memo import per_class
from controllerkit.objects._pydantic import STORED
from controllerkit.objects._quantity import Quantity, stored_quantity
from controllerkit.objects._struct import Struct


def add_hooks() -> None:
    """The classes cannot declare these themselves, since reading and writing build on them."""
    for cls in (Struct, Quantity):
        cls.__get_pydantic_core_schema__ = classmethod(_core_schema)  # type: ignore[union-attr]
        cls.__get_pydantic_json_schema__ = classmethod(_json_schema)  # type: ignore[union-attr]
    for name in ("__dataclass_fields__", "__dataclass_params__"):
        setattr(Struct, name, _AsDataclass(name))


class _AsDataclass:
    """Describes a struct as a dataclass, in a program that uses FastAPI.

    FastAPI takes a parameter from the body only if its class is a pydantic model, a collection or a
    dataclass. It would look for any other in the query string.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, cls: type[Struct]) -> Any:
        if "fastapi" not in sys.modules:
            raise AttributeError(self._name)
        return getattr(_dataclass(cls), self._name)


@per_class
def _dataclass(cls: type[Struct]) -> type:
    fields = [
        (name, Any, dataclasses.field(repr=name not in cls.__hidden__))
        for name in cls.__struct_fields__
    ]
    return dataclasses.make_dataclass(cls.__name__, fields, repr=False, kw_only=True)


def _core_schema(cls: Any, source: Any, handler: Any) -> Any:
    from pydantic_core import core_schema

    return core_schema.with_info_plain_validator_function(
        lambda value, info: _validated(cls, value, stored=info.context == STORED),
        ref=f"{cls.__module__}.{cls.__name__}:{id(cls)}",
        serialization=core_schema.plain_serializer_function_ser_schema(to_json),
    )


def _json_schema(cls: Any, schema: Any, handler: Any) -> Any:
    from controllerkit.objects.schema import as_json_schema

    return {"title": cls.__name__, **as_json_schema(_request_schema(cls))}


@per_class
def _request_schema(cls: Any) -> dict[str, Any]:
    from controllerkit.objects.schema import request_schema

    return request_schema(cls)


def _validated(cls: Any, value: Any, *, stored: bool) -> Any:
    if isinstance(value, cls):
        return value
    from controllerkit.objects.schema import violations

    try:
        if cls is Quantity:
            return _quantity(value, stored)
        if stored:
            return decoder(cls)(msgspec.json.encode(value))
        obj = from_dict(cls, value)
        problems = list(violations(to_json(obj), _request_schema(cls)))
    except (DecodeError, TypeError, ValueError) as error:
        reason, _, path = str(error).partition(" - at `$")
        path, _, rest = path.partition("`")
        steps = re.findall(r"\[(\d+)\]|\.([^.\[\]]+)", path)
        reason += hint[0] if (hint := re.match(r'; did you mean ".*?"\?', rest)) else ""
        problems = [(tuple(name or int(at) for at, name in steps), reason)]
    return _refuse(cls, problems) if problems else obj


def _quantity(value: Any, stored: bool) -> Quantity:
    try:
        return stored_quantity(value) if stored else Quantity(value)
    except ValueError:
        raise ValueError('Expected a quantity, such as "500m" or "1.5Gi"') from None


def _refuse(cls: Any, problems: list[tuple[tuple[Any, ...], str]]) -> NoReturn:
    from pydantic_core import InitErrorDetails, PydanticCustomError, ValidationError

    errors = [
        # Without the input, which pydantic would print and which may be a Secret.
        InitErrorDetails(
            type=PydanticCustomError("value_error", "{reason}", {"reason": reason}),
            loc=path,
            input=None,
        )
        for path, reason in problems
    ]
    raise ValidationError.from_exception_data(cls.__name__, errors) from None
