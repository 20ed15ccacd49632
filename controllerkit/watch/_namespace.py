"""The informer of one namespace: a reflector, and the part of a cache that it fills.

Readers see the state before a relist or after it, never a part. A key can be ahead of the watch,
because the reply to a write was stored at once: until the watch passes that version, whatever
it says about the key is old news and is dropped.
"""

import asyncio
import heapq
from enum import Enum, auto
from typing import Protocol

from controllerkit.client import ApiResource, Members, RawEvent
from controllerkit.errors import ApiError, Error, Unreachable
from controllerkit.objects import Key
from controllerkit.watch._entry import Entry, EntryMaker, header_of
from controllerkit.watch._reflector import Reflector, State, version_number
from controllerkit.watch._source import Source
from controllerkit.watch._store import Store

_ITEMS_BETWEEN_YIELDS = 128


class Contents(Enum):
    """How far an informer's part of the cache can be trusted."""

    INCOMPLETE = auto()  # Its first list and its first watch have yet to succeed.
    SYNCED = auto()
    STALE = auto()  # It may lack another replica's writes, and the list for those is overdue.


class Target(Protocol):
    """What an informer needs of its cache."""

    name: str
    store: Store
    maker: EntryMaker

    def set_resource(self, resource: ApiResource) -> None: ...

    def put(self, key: Key, entry: Entry | None) -> None: ...

    async def put_all(self, changes: list[tuple[Key, Entry | None]]) -> None: ...

    def state_changed(self, informer: "NamespaceInformer") -> None: ...


class NamespaceInformer:
    """Fills the part of `cache` in `namespace`, or all of it."""

    def __init__(self, cache: Target, source: Source, namespace: str | None) -> None:
        self.reflector = Reflector(source, self, cache.name)
        self.source = source
        self.namespace = namespace
        self.contents = Contents.INCOMPLETE
        self.needs_writes = False  # Until a list is under way, the next one will hold them.
        self.lists_begun = 0
        self.last_list = 0  # The number, in `lists_begun`, of the last list that was completed.
        self._wanted_list = 0
        self._cache = cache
        self._position = 0
        self._ahead: dict[Key, int] = {}
        self._ahead_order: list[tuple[int, Key]] = []
        self._listing: dict[Key, Entry] = {}
        self._rewound = False

    def fault(self) -> Error | None:
        """Why reads would give answers that nothing keeps current, if they would."""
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

    def gets_ahead(self, key: Key, version: int) -> bool:
        """Whether the state of `key` at `version` is news. If so, the caller must `put` it now."""
        if version:
            if version <= self._position or version <= self._ahead.get(key, 0):
                return False
            self.reflector.witness(version)
            self._ahead[key] = version
            heapq.heappush(self._ahead_order, (version, key))
        return True

    def put(self, key: Key, entry: Entry | None) -> None:
        old = self._cache.store.entries.get(key)
        if entry is None or old is None or (entry.uid, entry.version) != (old.uid, old.version):
            self._cache.put(key, entry)

    async def begin_list(self, resource: ApiResource | None, *, rewound: bool) -> None:
        self._listing = {}
        self._rewound = rewound
        self.needs_writes = True
        self.lists_begun += 1
        if rewound:
            self._position = 0
            self._ahead.clear()
            self._ahead_order.clear()
        if resource is not None:
            self._cache.set_resource(resource)

    async def add_page(self, items: list[Members]) -> None:
        stored, listing = self._cache.store.entries, self._listing
        for count, members in enumerate(items, 1):
            entry = self._relisted(members) if stored else self._cache.maker.make(members)
            listing[entry.key] = entry
            if count % _ITEMS_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)

    async def end_list(self, version: str) -> None:
        listing, self._listing = self._listing, {}
        self._advance(version)
        stored, ahead = self._cache.store.entries, self._ahead
        changes: list[tuple[Key, Entry | None]] = [
            (key, None)
            for key in stored
            if key not in listing and key not in ahead and self._covers(key)
        ]
        changes += [
            item
            for item in listing.items()
            if stored.get(item[0]) is not item[1] and item[0] not in ahead
        ]
        del listing
        await self._cache.put_all(changes)
        self.last_list = self.lists_begun
        if self.contents is Contents.STALE and self.last_list >= self._wanted_list:
            self.contents = Contents.SYNCED
        self._cache.state_changed(self)

    async def add_events(self, events: list[RawEvent], version: str) -> None:
        put, ahead = self._cache.put, self._ahead
        for event in events:
            members, header = event.object, None
            if ahead or event.type == "DELETED":
                header = header_of(members)
                key = Key(header.namespace, header.name)
                if version_number(header.resource_version) <= ahead.get(key, -1):
                    continue
                if event.type == "DELETED":
                    put(key, None)
                    continue
            entry = self._cache.maker.make(members, header)
            put(entry.key, entry)
        self._advance(version)
        if len(events) > _ITEMS_BETWEEN_YIELDS:
            await asyncio.sleep(0)

    def state_changed(self, state: State, error: Error | None) -> None:
        if state is State.RUNNING and self.contents is Contents.INCOMPLETE:
            self.contents = Contents.SYNCED
        if error is not None:
            self._listing = {}
            self.needs_writes = self.last_list > 0
        self._cache.state_changed(self)

    def _relisted(self, members: Members) -> Entry:
        """The stored entry itself, if the object has not changed."""
        header = header_of(members)
        old = self._cache.store.entries.get(Key(header.namespace, header.name))
        if old is None or (old.uid, old.version) != (header.uid, header.resource_version):
            return self._cache.maker.make(members, header)
        if old.version and not self._rewound:
            return old
        new = self._cache.maker.make(members, header)
        return old if new.data == old.data else new

    def _covers(self, key: Key) -> bool:
        """A key with no namespace may be left from when the kind was cluster-scoped."""
        return self.namespace is None or key.namespace in (self.namespace, "")

    def _advance(self, version: str) -> None:
        self._position = version_number(version)
        order = self._ahead_order
        while order and order[0][0] <= self._position:
            passed, key = heapq.heappop(order)
            if self._ahead.get(key) == passed:
                del self._ahead[key]
