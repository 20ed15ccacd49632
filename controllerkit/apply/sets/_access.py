"""How a set sees its objects: straight from the server, or through a controller's caches."""

from collections.abc import Iterable
from typing import Protocol

from controllerkit.apply._desired import Desired
from controllerkit.apply._engine import Applied, Check, entry_of
from controllerkit.client import ApiResource, Client
from controllerkit.objects import GVK, Key
from controllerkit.watch import Entry


class Access(Protocol):
    """Any answer may be stale, since every write that rests on one is guarded by its version."""

    async def get(self, resource: ApiResource, key: Key, *, expected: bool) -> Entry | None:
        """A member. `None` may also mean that it has no mark, or was not `expected` to exist."""

    async def peek(self, resource: ApiResource, key: Key) -> Entry | None:
        """As `get`, but `None` if that would take a request."""

    def cached(self) -> Iterable[tuple[GVK, Entry]]:
        """The objects with the set's label that are known without a request."""

    async def get_record(self, resource: ApiResource, key: Key) -> Entry | None:
        """A part of the set's record."""

    async def apply(
        self, desired: Desired, live: Entry | None, check: Check, dry_run: bool
    ) -> Applied:
        """Apply a member."""


async def read(client: Client, resource: ApiResource, key: Key) -> Entry | None:
    """The object as the server has it now."""
    data = await client.raw.get(resource, key)
    return None if data is None else entry_of(data, client.raw.field_manager)
