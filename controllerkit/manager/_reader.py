"""Cached reads from outside a reconcile."""

import builtins
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from controllerkit.controller import Host, covers, fetch, make_current, scoped_key
from controllerkit.objects import Key, Kind, ListOptions
from controllerkit.watch import Cache, IndexValue


class Reader:
    """Borrows a cache that a controller holds; one that nobody holds is started and kept."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._kept: set[Cache] = set()
        self._closed = False

    async def get(self, kind: Kind, key: Key | str) -> Any:
        manager = self._host.manager
        async with self._cache(kind) as cache:
            key = scoped_key(cache, key, manager.client.namespace)
            entry = cache.store.entries.get(key)
            if entry is None and not covers(cache, key):
                entry = await fetch(manager.client, cache, key, manager.name)
            return entry and cache.decode(kind, entry)

    async def list(
        self, kind: Kind, options: ListOptions | None, index: IndexValue | None
    ) -> builtins.list[Any]:
        async with self._cache(kind) as cache:
            return [cache.decode(kind, e) for e in cache.store.select(cache.query(options, index))]

    async def close(self) -> None:
        self._closed = True
        while self._kept:
            await self._host.pool.release(self._kept.pop())

    @asynccontextmanager
    async def _cache(self, kind: Kind) -> AsyncIterator[Cache]:
        pool = self._host.pool
        borrowed = await pool.find(kind) is not None
        cache = await pool.acquire(kind)
        try:
            await cache.wait_synced(self._host.sync_timeout)
            if not (borrowed or self._closed or cache in self._kept):
                self._kept.add(pool.adopt(cache))
            await make_current(pool, cache)
            yield cache
        finally:
            await pool.release(cache)
