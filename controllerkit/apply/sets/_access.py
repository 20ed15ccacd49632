"""How a set sees its objects: straight from the server, or through a controller's caches."""

from collections.abc import Iterable
from typing import Protocol

from controllerkit.apply._desired import Desired
from controllerkit.apply._engine import Applied, Check, entry_of
from controllerkit.client import ApiResource, Client
from controllerkit.objects import GVK, Key
from controllerkit.watch import Entry


class Access(Protocol):
    """A set's reads and applies.

    A read may be stale, because every write that depends on one carries its `resourceVersion`.
    """

    async def get(self, resource: ApiResource, key: Key, *, expected: bool) -> Entry | None:
        """Read an object of the set.

        Besides a missing object, `None` may stand for one without a set's label, or one that is not
        `expected` to exist and so was not looked up.
        """

    async def peek(self, resource: ApiResource, key: Key) -> Entry | None:
        """As `get`, but `None` if that would take a request."""

    def cached(self) -> Iterable[tuple[GVK, Entry]]:
        """The objects with the set's label that are known without a request."""

    async def get_record(self, resource: ApiResource, key: Key) -> Entry | None:
        """Read one ConfigMap of the set's record."""

    async def apply(
        self, desired: Desired, live: Entry | None, check: Check, dry_run: bool
    ) -> Applied:
        """Apply a member."""


async def read(client: Client, resource: ApiResource, key: Key) -> Entry | None:
    """The object as the server has it now."""
    data = await client.raw.get(resource, key)
    return None if data is None else entry_of(data, client.raw.field_manager)
