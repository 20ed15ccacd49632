"""`Struct`: a keyword-only msgspec struct with camelCase wire names and a repr fit for logs."""

import copy
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar, dataclass_transform, overload

import msgspec

from controllerkit._text import suggestion

T = TypeVar("T")

_MSGSPEC_KEYWORDS = (
    *("frozen", "eq", "order", "rename", "weakref", "dict", "gc", "cache_hash"),
    *("tag", "tag_field"),
)

# The wire name under which msgspec sees an inline field. It never reaches the server.
INLINE = "<inline>"
# While this is empty, as in most programs, no decoder has to look for such a class.
WITH_INLINE_FIELD: "weakref.WeakSet[type]" = weakref.WeakSet()


class _Field(NamedTuple):
    name: str | None
    default: Any
    default_factory: Any
    repr: bool


class Constant(NamedTuple):
    """The factory behind a mutable default: each instance gets its own copy."""

    value: Any

    def __call__(self) -> Any:
        return copy.deepcopy(self.value)


class _Hidden:
    def __repr__(self) -> str:
        return "<hidden>"


HIDDEN = _Hidden()


@overload
def field(*, default: T, name: str | None = None, repr: bool = True) -> T: ...
@overload
def field(*, default_factory: Callable[[], T], name: str | None = None, repr: bool = True) -> T: ...
@overload
def field(*, default_factory: Callable[[], T], inline: bool, repr: bool = True) -> T: ...
@overload
def field(*, name: str | None = None, repr: bool = True) -> Any: ...
def field(
    *,
    default: Any = msgspec.NODEFAULT,
    default_factory: Any = msgspec.NODEFAULT,
    name: str | None = None,
    repr: bool = True,
    inline: bool = False,
) -> Any:
    """Configure a field: `name` is its spelling on the wire, and `repr=False` hides its value.

    With `inline=True`, a `dict[str, Any]` holds the members that the class does not declare.
    They are written beside the declared ones.

    Writing raises `ValueError` if the inline field holds a declared name. A kind that has an inline
    field is parsed twice on each read.
    """
    if inline:
        if name is not None or default_factory is msgspec.NODEFAULT:
            raise TypeError("an inline field takes default_factory=dict, and no name")
        name = INLINE
    if default is not msgspec.NODEFAULT and default_factory is not msgspec.NODEFAULT:
        raise TypeError("a field takes default or default_factory, not both")
    return _Field(name, default, default_factory, repr)


def _is_mutable(value: Any) -> bool:
    """Whether msgspec would refuse this default. It copies empty collections by itself."""
    return isinstance(value, msgspec.Struct) or (
        isinstance(value, list | dict | set) and bool(value)
    )


def _is_field(name: str, namespace: dict[str, Any]) -> bool:
    annotations = namespace.get("__annotations__", {})
    if sys.version_info >= (3, 14):
        import annotationlib

        if annotate := annotationlib.get_annotate_from_class_namespace(namespace):
            annotations = annotationlib.call_annotate_function(
                annotate, annotationlib.Format.FORWARDREF
            )
    return name in annotations and "ClassVar" not in str(annotations[name])


class _Meta(msgspec.StructMeta):
    """msgspec neither inherits `kw_only` nor passes on class keywords; this does both."""

    def __new__(
        mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any], /, **keywords: Any
    ) -> Any:
        hidden = []
        for attribute, value in namespace.items():
            if value is None or attribute[0] == "_":
                continue
            if type(value) is _Field:
                wire_name, default, factory, shown = value
                if _is_mutable(default):
                    default, factory = msgspec.NODEFAULT, Constant(default)
                namespace[attribute] = msgspec.field(  # type: ignore[call-overload]
                    name=wire_name, default=default, default_factory=factory
                )
                if not shown:
                    hidden.append(attribute)
            elif _is_mutable(value) and _is_field(attribute, namespace):
                copier: Any = Constant(value)
                namespace[attribute] = msgspec.field(default_factory=copier)
        options = {key: keywords.pop(key) for key in _MSGSPEC_KEYWORDS if key in keywords}
        cls: Any = super().__new__(mcs, name, bases, namespace, kw_only=True, **options)
        if INLINE in cls.__struct_encode_fields__:
            WITH_INLINE_FIELD.add(cls)
        if hidden:
            cls.__hidden__ = cls.__hidden__.union(hidden)
        for keyword in keywords:
            if keyword not in cls.__keywords__:
                hint = suggestion(keyword, cls.__keywords__)
                raise TypeError(f"class {name} has the unknown keyword {keyword!r}{hint}")
        if cls.__keywords__:
            cls.__declare__(**keywords)
        return cls


if TYPE_CHECKING:
    # mypy checks class keywords only on a class that has no metaclass.
    @dataclass_transform(kw_only_default=True, field_specifiers=(field,))
    class _Base:
        __struct_fields__: ClassVar[tuple[str, ...]]
        __struct_encode_fields__: ClassVar[tuple[str, ...]]
        __keywords__: ClassVar[tuple[str, ...]]
        __hidden__: ClassVar[frozenset[str]]

        def __init_subclass__(
            cls, *, tag: bool | str | int = ..., tag_field: str = ..., frozen: bool = ...
        ) -> None: ...

else:

    class _Base(msgspec.Struct, metaclass=_Meta, rename="camel"):
        __keywords__ = ()
        __hidden__ = frozenset()


class Struct(_Base):
    """The base of a spec, a status, or any other part of an object.

    Fields are keyword-only, snake_case in Python and camelCase on the wire. Only `None` is left
    out when writing. Each instance gets its own copy of a mutable default.

    `None` means unset, as a nil pointer does in Go. So a field `limit: int | None = 5` that is
    written as `None` reads back as 5, and the server gives a `null` in a manifest the default too.
    If "no limit" must be told from the default, give it a value of its own, such as 0.

    A JSON `null` reads as the field's default, unless the field takes `None`. A `datetime` is
    written in UTC, and a stored time outside the years 1 to 9999 reads as the nearest one inside.

    The class keyword `tag` makes it a variant of a union. The tag is written in the key
    `tag_field`, which is `"type"` by default.
    """

    def __rich_repr__(self) -> Iterator[tuple[str, Any]]:
        for name in self.__struct_fields__:
            value = getattr(self, name)
            if value is not None:
                yield name, HIDDEN if name in self.__hidden__ else value

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in self.__rich_repr__())
        return f"{type(self).__name__}({shown})"
