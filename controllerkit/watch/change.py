"""One change to one object, as streams and informers report it."""

from enum import StrEnum
from functools import cached_property
from typing import Any, Generic, Protocol, TypeVar

from controllerkit.client import ApiResource
from controllerkit.objects import GVK, Key, Kind, gvk_of, kind_of

T = TypeVar("T")


class ChangeType(StrEnum):
    """What happened to an object."""

    ADD = "ADD"
    UPDATE = "UPDATE"
    DELETE = "DELETE"


class Undecoded(Protocol):
    """One state of an object, in a form that only its origin reads."""

    @property
    def key(self) -> Key: ...


class Origin(Protocol):
    """What holds the states of one kind: a cache, or an inventory's file."""

    @property
    def name(self) -> str: ...

    @property
    def resource(self) -> ApiResource | None: ...

    def decode(self, kind: Kind, state: Any, /) -> Any: ...


class Change(Generic[T]):
    """A change of `type` to the object `key`. `initial` is true if it came with the first list.

    `object` is decoded when first used, so one that does not fit its class raises `DecodeError`
    there, and disturbs no other change.
    """

    def __init__(
        self,
        origin: Origin,
        kind: Kind,
        old: Undecoded | None,
        new: Undecoded | None,
        initial: bool,
    ) -> None:
        entry = new or old
        assert entry is not None
        self.type = (
            ChangeType.UPDATE if old and new else ChangeType.ADD if new else ChangeType.DELETE
        )
        self.key: Key = entry.key
        self.initial = initial
        self._origin = origin
        self._kind = kind
        self._entry = entry
        self._old = old if new else None

    @property
    def gvk(self) -> GVK:
        """The object's kind."""
        resource = self._origin.resource
        gvk = resource.gvk if resource else gvk_of(self._kind) or gvk_of(kind_of(self.object))
        assert gvk is not None
        return gvk

    @cached_property
    def old(self) -> T | None:
        """For an update, the state before it."""
        old: T | None = self._origin.decode(self._kind, self._old) if self._old else None
        return old

    def __repr__(self) -> str:
        return f"<Change {self.type} {self._origin.name} {self.key}>"

    @cached_property
    def object(self) -> T:
        """The new state; for a delete, the last one."""
        obj: T = self._origin.decode(self._kind, self._entry)
        return obj
