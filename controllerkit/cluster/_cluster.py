"""One cluster, as a manager and its controllers read and write it.

A cached read includes every write made through `client`, and never calls an object missing unless
a watch covers it or the server has said so.
"""

import asyncio
import builtins
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, Protocol

from controllerkit._tasks import together
from controllerkit.client import Client, Write, split_members
from controllerkit.cluster._decoding import decode_all
from controllerkit.cluster._events import EventRecorder
from controllerkit.objects import Key, Kind, ListOptions, as_key
from controllerkit.watch import Cache, CacheOptions, Entry, EntryMaker, IndexValue, Pool, Reply

RELIST_PATIENCE = 3.0


class WriteObserver(Protocol):
    """What a manager does around each write to any of its clusters."""

    def check_write(self) -> None:
        """Raise if the calling code may not write now."""

    def record_write(self, reply: Reply) -> None: ...


def scoped_key(cache: Cache, key: Key | str, namespace: str) -> Key:
    """Check `key`. A string is a name in `namespace`, if the kind has namespaces."""
    key = as_key(key, namespace)
    if cache.resource is None:
        return key
    if not cache.resource.namespaced:
        return Key("", key.name)
    if not key.namespace:
        raise ValueError(f'{cache.name} is namespaced, and the key "{key}" has no namespace')
    return key


class Cluster:
    """Writes through `client` are fenced and reach the caches; those through `unfenced` do not."""

    def __init__(
        self,
        client: Client,
        observer: WriteObserver,
        *,
        manager: str,
        caches: Sequence[CacheOptions],
        namespaces: Sequence[str] | None,
        sync_timeout: float,
    ) -> None:
        self.manager = manager
        self.sync_timeout = sync_timeout
        self.client = client.view(hooks=self, field_manager=manager)
        self.unfenced = client.view(field_manager=manager)
        self.caches = Pool(self.unfenced, caches, namespaces, manager)
        self.events = EventRecorder(self.unfenced, manager)
        self._observer = observer
        self._long_lists = asyncio.Lock()
        self._kept: set[Cache] | None = set()  # Started by `get` or `list`; `None` once closed.

    def before_write(self, write: Write) -> None:
        self._observer.check_write()

    async def after_write(self, write: Write, reply: bytes | None) -> None:
        if "watch" in write.resource.verbs:  # The others are reviews, which store nothing.
            answer = Reply(write, reply)
            self._observer.record_write(answer)
            await self.caches.show(answer)

    async def make_current(self, cache: Cache) -> None:
        """Raise if the cache cannot be read, and look up writes whose outcome it does not know."""
        cache.check()
        if (writer := self.caches.writer(cache)).unsure:
            await writer.confirm_all()

    async def entry(self, cache: Cache, key: Key) -> Entry | None:
        """The cached object. A miss that the cache does not cover is put to the server."""
        await self.make_current(cache)
        entry = cache.get(key)
        return entry if entry is not None or cache.covers(key) else await self.fetch(cache, key)

    async def fetch(self, cache: Cache, key: Key) -> Entry | None:
        """Read the whole object from the server, as an entry that no cache holds."""
        assert cache.resource is not None
        data = await self.client.raw.get(cache.resource, key)
        return None if data is None else self.uncached_entry(data)

    def uncached_entry(self, data: bytes) -> Entry:
        return EntryMaker(manager=self.manager, compress=False).make(split_members(data))

    async def get(self, kind: Kind, key: Key | str) -> Any:
        """A cached read from outside a reconcile."""
        async with self._cache_of(kind) as cache:
            entry = await self.entry(cache, scoped_key(cache, key, self.client.namespace))
            return entry and cache.decode(kind, entry)

    async def list(
        self, kind: Kind, options: ListOptions | None, index: IndexValue | None
    ) -> builtins.list[Any]:
        async with self._cache_of(kind) as cache:
            await self.make_current(cache)
            entries = cache.select(cache.query(options, index))
            return await decode_all(cache, kind, entries, self._long_lists)

    async def catch_up(self, patience: float | None = RELIST_PATIENCE) -> None:
        """Return once the caches hold all that another replica may have written until now.

        After `patience` seconds, a kind that is failing holds back only its own controllers.
        """
        await together(cache.catch_up(patience) for cache in self.caches)

    async def close(self) -> None:
        kept, self._kept = self._kept or set(), None
        for cache in kept:
            await self.caches.release(cache)

    @asynccontextmanager
    async def _cache_of(self, kind: Kind) -> AsyncIterator[Cache]:
        """Borrow the cache that a controller holds. One that nobody holds is started and kept."""
        borrowed = await self.caches.find(kind) is not None
        cache = await self.caches.acquire(kind)
        try:
            await cache.wait_synced(self.sync_timeout)
            if not (borrowed or self._kept is None or cache in self._kept):
                self._kept.add(self.caches.adopt(cache))
            yield cache
        finally:
            await self.caches.release(cache)
