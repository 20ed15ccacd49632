"""How a set sees its objects: straight from the server, or through a controller's caches."""

from collections.abc import Iterable
from typing import Protocol

from controllerkit.apply.desired import Desired
from controllerkit.apply.engine import Applied, Check
from controllerkit.apply.sets.marks import SetName
from controllerkit.apply.sets.members import Member
from controllerkit.apply.sets.search import Found
from controllerkit.client import ApiResource
from controllerkit.objects import Key
from controllerkit.watch import Entry


class Access(Protocol):
    """A set's reads and applies.

    A read may be stale, because every write that depends on one carries its `resourceVersion`.
    """

    # How long an apply waits for a listed object that is being deleted, to create it again.
    patience: float

    async def get(self, resource: ApiResource, key: Key, *, expected: bool) -> Entry | None:
        """Read an object of the set.

        Besides a missing object, `None` may stand for one without a set's label, or one that is not
        `expected` to exist and so was not looked up.
        """

    async def peek(self, resource: ApiResource, key: Key) -> Entry | None:
        """As `get`, but `None` if that would take a request."""

    def cached(self) -> Iterable[tuple[ApiResource, Entry]]:
        """The objects with the set's label that are known without a request."""

    async def members_like(self, new: list[Member], name: SetName, is_empty: bool) -> list[Found]:
        """The set's objects of the kinds of `new`, as far as they can be listed.

        Unless its record `is_empty`, this need not send a request for them.
        """

    async def get_record(self, resource: ApiResource, key: Key) -> Entry | None:
        """Read one ConfigMap of the set's record."""

    async def apply(
        self, desired: Desired, live: Entry | None, check: Check, dry_run: bool
    ) -> Applied:
        """Apply a member."""
