"""The one reading of type annotations: what JSON a struct, a pydantic model or a model stands for.

Schemas, strict checks and repairs of stored values all walk a `Shape`. msgspec's own inspection
would not do, since it drops a `Schema` and cannot see into other libraries' classes. A class's
members are looked up only when a walk gets there, so a class may contain itself.
"""

import collections.abc
import enum
import types
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import NODEFAULT
from msgspec.structs import replace

from controllerkit.objects.model.memo import per_class
from controllerkit.objects.model.struct import INLINE, Constant

_LISTS = (list, set, frozenset, collections.abc.Sequence, collections.abc.MutableSequence)
_MAPS = (dict, collections.abc.Mapping, collections.abc.MutableMapping)


class Shape(msgspec.Struct, frozen=True, eq=False):
    """An annotation, with aliases, `Annotated` and `None` taken off."""

    form: Literal["any", "leaf", "list", "map", "object", "union"]
    type: Any
    # A list's item, a map's key and value, or a union's members.
    parts: "tuple[Shape, ...]" = ()
    # What `Annotated` said, innermost first.
    extras: tuple[Any, ...] = ()
    nullable: bool = False
    # Whether pydantic reads the value, rather than msgspec.
    in_pydantic: bool = False

    @property
    def cls(self) -> Any:
        """The type without its arguments."""
        return typing.get_origin(self.type) or self.type

    @property
    def values(self) -> list[Any] | None:
        """The JSON values of a `Literal` or an `Enum`."""
        if self.cls is Literal:
            given = [each for each in typing.get_args(self.type) if each is not None]
        elif isinstance(self.type, enum.EnumMeta):
            given = list(self.type)
        else:
            return None
        return [each.value if isinstance(each, enum.Enum) else each for each in given]


class Member(msgspec.Struct, frozen=True):
    """A field of a class. `default` is `NODEFAULT` unless it is a constant."""

    name: str
    annotation: Any
    shape: Shape
    required: bool
    default: Any
    factory: Callable[[], Any] | None = None


class Layout(msgspec.Struct, frozen=True):
    """The JSON object of a class. Its `members` are keyed by their wire names."""

    members: dict[str, Member]
    # Keys that the class takes, though they are no members: a tag, `apiVersion`, another spelling.
    implied: frozenset[str] = frozenset()
    # Whether it keeps the keys that it does not declare.
    is_open: bool = False
    # The values to which the class fixes a key, which tell it from the others in a union.
    tags: dict[str, list[Any]] = {}


ANY = Shape("any", Any, nullable=True)


def is_model(cls: Any) -> bool:
    """Whether the OpenAPI generator made this class, as it did those of kubernetes_asyncio."""
    return hasattr(cls, "openapi_types") and hasattr(cls, "attribute_map")


def is_pydantic(cls: Any) -> bool:
    return isinstance(cls, type) and hasattr(cls, "model_validate_json")


def shape_of(annotation: Any, in_pydantic: bool = False, within: tuple[Any, ...] = ()) -> Shape:
    """`within` holds the aliases that are being expanded, since one may contain itself."""

    def inner(each: Any) -> Shape:
        return shape_of(each, in_pydantic, (*within, annotation))

    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if annotation is Any or (in_pydantic and getattr(annotation, "__name__", "") == "JsonValue"):
        return ANY
    if origin is Annotated or origin is typing.Final:
        shape = inner(arguments[0])
        return replace(shape, extras=(*shape.extras, *_flattened(arguments[1:])))
    if origin in (typing.Union, types.UnionType):
        members = [inner(each) for each in arguments if each not in _ABSENT]
        nullable = type(None) in arguments or any(each.nullable for each in members)
        if len(members) == 1:
            return replace(members[0], nullable=nullable)
        flat = [part for each in members for part in (each.parts if _is_bare(each) else [each])]
        return Shape("union", annotation, tuple(flat), (), nullable, in_pydantic)
    if origin in _LISTS or (origin is tuple and arguments[1:] == (...,)):
        return Shape("list", annotation, (inner(arguments[0]) if arguments else ANY,))
    if origin in _MAPS:
        return Shape("map", annotation, tuple(map(inner, arguments or (str, Any))))
    if is_pydantic(origin) and is_root_model(origin):
        if annotation not in within:
            root = _pydantic_shape(origin.model_fields["root"], (*within, annotation))
            return replace(root, in_pydantic=True)
    elif isinstance(origin, msgspec.StructMeta) or is_pydantic(origin) or is_model(origin):
        return Shape("object", annotation)
    for alias in ("__supertype__", "__value__"):  # NewType, and the `type` statement
        if hasattr(annotation, alias) and annotation not in within:
            return inner(getattr(annotation, alias))
    return Shape("leaf", annotation, (), (), origin is Literal and None in arguments, in_pydantic)


_ABSENT = (type(None), msgspec.UnsetType)


def _is_bare(shape: Shape) -> bool:
    return shape.form == "union" and not shape.extras


def is_root_model(cls: Any) -> bool:
    from pydantic import RootModel

    return issubclass(cls, RootModel)


def _flattened(extras: tuple[Any, ...]) -> Iterator[Any]:
    for each in extras:
        yield each
        if isinstance(inner := getattr(each, "metadata", None), list):  # A `pydantic.Field`.
            yield from inner


def _pydantic_shape(field: Any, within: tuple[Any, ...] = ()) -> Shape:
    shape = shape_of(field.annotation, True, within)
    return replace(shape, extras=(*shape.extras, *_flattened((field,))))


@per_class
def layout_of(annotation: Any) -> Layout:
    """The layout of an "object". Raises `NameError` or `TypeError` for unreadable annotations."""
    cls = typing.get_origin(annotation) or annotation
    if is_pydantic(cls):
        return _pydantic_layout(cls)
    if is_model(cls):
        return _model_layout(cls)
    members = {}
    for each in msgspec.structs.fields(annotation):
        factory: Any = each.default_factory
        default = factory.value if isinstance(factory, Constant) else each.default
        shape = shape_of(each.type)
        factory = None if factory is NODEFAULT else factory
        members[each.encode_name] = Member(
            each.name, each.type, shape, each.required, default, factory
        )
    config = cls.__struct_config__
    tags = {} if config.tag is None else {config.tag_field: [config.tag]}
    implied = {*tags, *(("apiVersion", "kind") if hasattr(cls, "__declaration__") else ())}
    is_open = members.pop(INLINE, None) is not None
    return Layout(members, frozenset(implied), is_open, tags)


def _pydantic_layout(cls: Any) -> Layout:
    cls.model_rebuild(raise_errors=False)  # A forward reference may have been defined since.
    config, members, implied = cls.model_config, {}, set()
    for name, field in cls.model_fields.items():
        wire, alias = field.serialization_alias or name, field.validation_alias or name
        read = {each for each in getattr(alias, "choices", [alias]) if isinstance(each, str)}
        if config.get("populate_by_name") or config.get("validate_by_name"):
            read.add(name)
        if wire not in read:
            raise TypeError(f"{cls.__name__}.{name} is written as {wire!r}, but not read so")
        implied |= read
        required = field.is_required()
        default = NODEFAULT if required or field.default_factory else field.default
        takes_data = getattr(field, "default_factory_takes_validated_data", False)
        factory = None if takes_data else field.default_factory
        if isinstance(default, list | dict | set) and not default:
            default, factory = NODEFAULT, type(default)  # As msgspec does in a struct.
        shape = _pydantic_shape(field)
        members[wire] = Member(name, field.annotation, shape, required, default, factory)
    tags = {wire: values for wire, each in members.items() if (values := each.shape.values)}
    return Layout(members, frozenset(implied), config.get("extra") == "allow", tags)


def _model_layout(cls: Any) -> Layout:
    members = {}
    for name, wire in cls.attribute_map.items():
        annotation = _spelt(cls.openapi_types[name])
        members[wire] = Member(name, annotation, shape_of(annotation), False, NODEFAULT)
    return Layout(members)


def _spelt(spelling: str) -> Any:
    """The annotation for a type as a model's `openapi_types` spells it."""
    import datetime

    from kubernetes_asyncio.client import models

    if spelling.startswith("list["):
        return types.GenericAlias(list, _spelt(spelling[5:-1]))
    if spelling.startswith("dict"):
        return types.GenericAlias(dict, (str, _spelt(spelling[5:-1].partition(",")[2].strip())))
    scalars = {each.__name__: each for each in (str, int, float, bool, datetime.datetime)}
    return scalars.get(spelling) or getattr(models, spelling, Any)


def tag_of(union: Shape) -> str | None:
    """The key whose value tells the classes of a union apart, if there is one."""
    layouts = [layout_of(each.type) for each in union.parts if each.form == "object"]
    for wire in layouts[0].tags if layouts else ():
        if all(wire in each.tags for each in layouts):
            values = [value for each in layouts for value in each.tags[wire]]
            if len(set(values)) == len(values):
                return wire
    return None


def narrowed(shape: Shape, value: Any) -> Shape:
    """Of a union, the member that reads this JSON value; `ANY` if that cannot be told."""
    if shape.form != "union":
        return shape
    if isinstance(value, dict):
        found = [each for each in shape.parts if each.form in ("object", "map")]
        if len(found) > 1 and (tag := tag_of(shape)):
            classes = (each for each in found if each.form == "object")
            found = [each for each in classes if value.get(tag) in layout_of(each.type).tags[tag]]
    elif isinstance(value, list):
        found = [each for each in shape.parts if each.form == "list"]
    else:
        leaves = (each for each in shape.parts if each.form == "leaf")
        found = [each for each in leaves if is_number(each) != isinstance(value, str)]
    return narrowed(found[0], value) if len(found) == 1 else ANY


def is_number(leaf: Shape) -> bool:
    return leaf.type in (int, float) or type((leaf.values or [None])[0]) is int


def parts_of(value: Any, shape: Shape) -> list[tuple[Any, Shape]]:
    """The key or position, and the shape, of each part of a JSON value that its shape declares."""
    if shape.form == "list" and isinstance(value, list):
        return [(at, shape.parts[0]) for at in range(len(value))]
    if shape.form == "map" and isinstance(value, dict):
        return [(key, shape.parts[1]) for key in value]
    if shape.form == "object" and isinstance(value, dict):
        members = layout_of(shape.type).members
        return [(key, members[key].shape) for key in value if key in members]
    return []


def unknown_keys(value: Any, shape: Shape, path: str = "$") -> Iterator[tuple[str, str, Layout]]:
    """Each key of a JSON value that its class lacks, after the path to it, and with that class."""
    shape = narrowed(shape, value)
    if shape.form == "object" and isinstance(value, dict):
        layout = layout_of(shape.type)
        for key in () if layout.is_open else value:
            if key not in layout.members and key not in layout.implied:
                yield path, key, layout
    for key, part in parts_of(value, shape):
        if part.form != "leaf":
            step = f"[{key}]" if isinstance(key, int) else f".{key}"
            yield from unknown_keys(value[key], part, path + step)


def classes_in(shape: Shape) -> Iterator[Any]:
    """The classes that a value of this shape can be, or hold in lists and maps."""
    if shape.form == "object":
        yield shape.type
    for part in shape.parts:
        yield from classes_in(part)


def holds_pydantic(shape: Shape) -> bool:
    return shape.in_pydantic or is_pydantic(shape.type) or any(map(holds_pydantic, shape.parts))


def own_structs(cls: Any) -> dict[Any, Layout]:
    """The user's structs that a struct is or holds. Ours, and pydantic models, are not entered."""
    found: dict[Any, Layout] = {}
    pending = [cls]
    while pending:
        each = pending.pop()
        if not (each in found or is_pydantic(each) or each.__module__.startswith("controllerkit.")):
            found[each] = layout = layout_of(each)
            pending += (c for member in layout.members.values() for c in classes_in(member.shape))
    return found
