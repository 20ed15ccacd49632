"""Our classes as types of pydantic's, and so as the requests and responses of FastAPI.

pydantic asks a class for its hooks, and only they import it. What is validated is on its way to
the server, so unknown keys and whatever a `Schema` forbids are refused.
"""

import functools
import re
import sys
from typing import Any, NoReturn

import msgspec

from controllerkit.errors import DecodeError
from controllerkit.objects.model.decode import decoder, from_dict
from controllerkit.objects.model.encode import to_json
from controllerkit.objects.model.memo import per_class
from controllerkit.objects.model.pydantic_fields import STORED
from controllerkit.objects.model.quantity import Quantity, stored_quantity
from controllerkit.objects.model.struct import Struct


def add_hooks() -> None:
    """The classes cannot declare these themselves, since reading and writing build on them."""
    hooks = {
        "__get_pydantic_core_schema__": classmethod(_core_schema),
        "__get_pydantic_json_schema__": classmethod(_json_schema),
        "__pydantic_serializer__": _Serializer(),
        "__dataclass_fields__": _ForFastApi(),
    }
    for cls in (Struct, Quantity):
        for name, hook in hooks.items():
            setattr(cls, name, hook)


class _Serializer:
    """How pydantic writes a value that no annotation describes, as in a `dict[str, Any]`."""

    def __get__(self, instance: object, cls: type[Any]) -> Any:
        if instance is None or "pydantic_core" not in sys.modules:
            raise AttributeError("__pydantic_serializer__")
        return _serializer()


@functools.cache
def _serializer() -> Any:
    from pydantic_core import SchemaSerializer, core_schema

    writing = core_schema.plain_serializer_function_ser_schema(to_json)
    return SchemaSerializer(core_schema.any_schema(serialization=writing))


class _ForFastApi:
    """Answers FastAPI's calls of `is_dataclass`, since it has no hook for other classes.

    It takes a parameter from the body only if that is a pydantic model, a collection or a
    dataclass, so there the answer is yes. Its encoder of unannotated responses would write a
    dataclass by its Python names, so there the answer is no, and the encoder gets ours. For any
    other caller a struct is no dataclass.
    """

    def __get__(self, instance: object, cls: type[Any]) -> dict[str, Any]:
        caller = sys._getframe(1).f_back  # That of `is_dataclass`.
        module = caller.f_globals.get("__name__", "") if caller else ""
        if module == "fastapi.encoders":
            sys.modules[module].ENCODERS_BY_TYPE.setdefault(cls, to_json)
        elif module.startswith("fastapi.") and issubclass(cls, Struct):
            return {}
        raise AttributeError("__dataclass_fields__")


def _core_schema(cls: Any, source: Any, handler: Any) -> Any:
    from pydantic_core import core_schema

    def validate(value: Any, info: Any) -> Any:
        return _validated(cls, value, stored=info.context == STORED)

    validate.__name__ = cls.__name__  # In an error, pydantic names a union's member by it.
    return core_schema.with_info_plain_validator_function(
        validate,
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
