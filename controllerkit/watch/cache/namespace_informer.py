"""The informer of one namespace: a reflector, and the part of a cache that it fills.

Readers see the state before a relist or after it, never a part. A key can be ahead of the watch,
because the reply to a write was stored at once: until the watch passes that version, whatever
it says about the key is older, and is dropped.
"""

import asyncio
import heapq
import math
from collections.abc import Collection
from contextlib import suppress
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from controllerkit.client import ApiResource, Members, RawEvent, version_number
from controllerkit.errors import ApiError, Error, Unreachable
from controllerkit.objects import Key
from controllerkit.watch.cache.entry import Entry, header_of
from controllerkit.watch.reflector import Reflector, State
from controllerkit.watch.source import Source

if TYPE_CHECKING:
    from controllerkit.watch.cache.cache import Cache

UNREADABLE = (State.FORBIDDEN, State.WAITING_FOR_KIND, State.UNWATCHABLE)
_ITEMS_BETWEEN_YIELDS = 128
_BUSY_CHANGES, _BUSY_SECONDS = 3, 1  # A kind is busy if it changed so often in that time.


class Contents(Enum):
    """How far an informer's part of the cache can be trusted."""

    INCOMPLETE = auto()  # Its first list and its first watch have yet to succeed.
    SYNCED = auto()
    STALE = auto()  # It may lack another replica's writes, and the list for those is overdue.


class Departure(NamedTuple):
    """Namespaces have left a cache's scope, with these `entries`. The `gone` ones were deleted.

    `readable` has those that could be read until now, where `None` stands for all.
    """

    entries: list[Entry]
    gone: Collection[str]
    readable: Collection[str | None]

    def is_complete(self, namespace: str) -> bool:
        """Whether an object of this namespace that is not among `entries` does not exist."""
        return namespace in self.gone or namespace in self.readable or None in self.readable


def _is_same(old: Entry, new: Entry) -> bool:
    if (old.uid, old.version, old.managers) != (new.uid, new.version, new.managers):
        return False
    if old.packed == new.packed or old.data == new.data:
        return True
    # A list of metadata and the reply to a write order the same members differently.
    try:
        return bool(msgspec.json.decode(old.data) == msgspec.json.decode(new.data))
    except (RecursionError, msgspec.DecodeError):
        return False


class NamespaceInformer:
    """Fills the part of `cache` in `namespace`, or all of it."""

    def __init__(self, cache: "Cache", source: Source, namespace: str | None) -> None:
        self.reflector = Reflector(source, self, cache.name)
        self.source = source
        self.namespace = namespace
        self.contents = Contents.INCOMPLETE
        # Whether replies to writes must be stored. A list that has yet to begin will include them.
        self.needs_writes = False
        self.lists_begun = 0
        self.last_list = 0  # The number, in `lists_begun`, of the last list that was completed.
        self._wanted_list = 0
        self._cache = cache
        self._position = 0
        self._changed_at = (-math.inf,) * _BUSY_CHANGES
        self._ahead: dict[Key, int] = {}
        self._ahead_order: list[tuple[int, Key]] = []
        self._ahead_at_list: dict[Key, int] = {}
        self._listing: dict[Key, Entry] = {}
        # While its part is empty, a list need not look for deletions, which takes an index.
        self._may_have_entries = bool(cache.store.entries)

    @property
    def paused(self) -> bool:
        """Whether its part cannot be read. One that has only lost its connection can."""
        return self.contents is not Contents.SYNCED or self.reflector.state in UNREADABLE

    def fault(self) -> Error | None:
        """The error that reads must raise, if this part cannot be kept current."""
        error = self.reflector.error
        if self.contents is Contents.STALE:
            cause = error or "under way"
            return Unreachable(f"{self._cache.name} has yet to be listed again: {cause}")
        if self.reflector.state is not State.DISCONNECTED:
            return error
        # A busy server, or a connection that is lost after a good list, is routine.
        busy = isinstance(error, ApiError) and (error.status in (410, 429) or error.status >= 500)
        lost = isinstance(error, Unreachable) and self.last_list > 0
        return None if busy or lost or self.contents is Contents.SYNCED else error

    def relist(self) -> int:
        """Ask for a new list. Return the value of `last_list` at which it is complete."""
        self._wanted_list = self.lists_begun + 1
        self.reflector.relist()
        return self._wanted_list

    def mark_stale(self) -> None:
        """Serve no read until the list that was last asked for has arrived."""
        if self.contents is Contents.SYNCED:
            self.contents = Contents.STALE
            self._cache.state_changed(self)

    async def proves_current(self) -> bool:
        """Whether the watch passes the server's present version soon, as a busy kind's does."""
        # Wait for the next change only as long as the last few changes took together.
        patience = asyncio.get_running_loop().time() - self._changed_at[0]
        if patience > _BUSY_SECONDS or self.contents is not Contents.SYNCED:
            return False
        with suppress(Error, TimeoutError):
            async with asyncio.timeout(_BUSY_SECONDS) as scope:
                before, target = self._position, version_number(await self.source.probe())
                scope.reschedule(asyncio.get_running_loop().time() + patience)
                while 0 < before <= self._position < target:
                    await asyncio.sleep(0.005)
                return 0 < before <= target <= self._position
        return False

    def gets_ahead(self, key: Key, version: int) -> bool:
        """Whether `version` is newer than the cached `key`. If so, the caller must `put` it now."""
        if version:
            if version <= self._position or version <= self._ahead.get(key, 0):
                return False
            self.reflector.witness(version)
            self._ahead[key] = version
            heapq.heappush(self._ahead_order, (version, key))
        return True

    def put(self, key: Key, entry: Entry | None) -> None:
        self._may_have_entries = True
        old = self._cache.store.entries.get(key)
        if entry is None or old is None or (entry.uid, entry.version) != (old.uid, old.version):
            self._cache.put(key, entry)

    async def begin_list(self, resource: ApiResource | None, *, rewound: bool) -> None:
        self._listing = {}
        self.needs_writes = True
        self.lists_begun += 1
        if rewound:
            self.went_back()
        self._ahead_at_list = dict(self._ahead)
        if resource is not None:
            self._cache.set_resource(resource)

    async def add_page(self, items: list[Members]) -> None:
        stored, listing = self._cache.store.entries, self._listing
        for count, members in enumerate(items, 1):
            entry = self._relisted(members) if stored else self._cache.maker.make(members)
            listing[entry.key] = entry
            if count % _ITEMS_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)

    async def restart_list(self) -> None:
        self._listing = {}

    async def end_list(self, version: str) -> None:
        listing, self._listing = self._listing, {}
        self._advance(version)
        if not self._position:
            # A list without a version still holds every write that was answered before it began.
            self._ahead = dict(self._ahead.items() - self._ahead_at_list.items())
            self._ahead_order = sorted((at, key) for key, at in self._ahead.items())
        self._ahead_at_list = {}
        stored, ahead = self._cache.store.entries, self._ahead
        changes: list[tuple[Key, Entry | None]] = [
            (key, None)
            for key in (self._cache.store.keys_in(self.namespace) if self._may_have_entries else ())
            if key not in listing and key not in ahead
        ]
        changes += [
            item
            for item in listing.items()
            if stored.get(item[0]) is not item[1] and item[0] not in ahead
        ]
        del listing
        self._may_have_entries = True
        await self._cache.put_all(changes)
        self.last_list = self.lists_begun
        if self.contents is Contents.STALE and self.last_list >= self._wanted_list:
            self.contents = Contents.SYNCED
        self._cache.state_changed(self)

    async def add_events(self, events: list[RawEvent], version: str) -> None:
        put, ahead, stored = self._cache.put, self._ahead, self._cache.store.entries
        for event in events:
            members, header = event.object, None
            if ahead or event.type == "DELETED":
                header = header_of(members)
                key = Key(header.namespace, header.name)
                if event.type == "DELETED" and header.finalizers and not header.deletion_timestamp:
                    self._cache.vanishing.tell(None, self._cache.maker.make(dict(members), header))
                if version_number(header.resource_version) <= ahead.get(key, -1):
                    continue
                if event.type == "DELETED":
                    put(key, None)
                    continue
            entry = self._cache.maker.make(members, header)
            # A watch from no version begins by adding all that exists.
            if version or (old := stored.get(entry.key)) is None or old.data != entry.data:
                put(entry.key, entry)
        self._advance(version)
        if events:
            self._cache.maker.trim(len(stored))
            self._changed_at = (*self._changed_at[1:], asyncio.get_running_loop().time())
        if len(events) > _ITEMS_BETWEEN_YIELDS:
            await asyncio.sleep(0)

    def state_changed(self, state: State, error: Error | None) -> None:
        if state is State.RUNNING and self.contents is Contents.INCOMPLETE:
            self.contents = Contents.SYNCED
        if error is not None:
            self._listing = {}
            self.needs_writes = self.last_list > 0
        self._cache.state_changed(self)

    def went_back(self) -> None:
        self._position = 0
        self._ahead.clear()
        self._ahead_order.clear()

    def _relisted(self, members: Members) -> Entry:
        """The entry for a listed object: the stored one if it has not changed, else a new one.

        Equal versions prove nothing. A CRD's new default or conversion changes an object without a
        write, and a restored etcd gives out versions a second time.
        """
        new = self._cache.maker.make(members)
        old = self._cache.store.entries.get(new.key)
        return old if old is not None and _is_same(old, new) else new

    def _advance(self, version: str) -> None:
        self._position = version_number(version)
        order = self._ahead_order
        while order and order[0][0] <= self._position:
            passed, key = heapq.heappop(order)
            if self._ahead.get(key) == passed:
                del self._ahead[key]
