"""The cluster as one run sees it. Each read subscribes first, with no await in between."""

import builtins
from typing import TYPE_CHECKING, Any

from controllerkit._opaque import Opaque
from controllerkit.controller._reads import covers, fetch, make_current, scoped_key
from controllerkit.controller._run import Run
from controllerkit.controller._trace import trace_of
from controllerkit.objects import Key, Kind, ListOptions
from controllerkit.watch import Cache, Entry, IndexValue

if TYPE_CHECKING:
    from controllerkit.controller._tracking import TrackingRunner


class View(Opaque, eq=False):
    runner: "TrackingRunner"
    run: Run
    statuses: dict[str, Any] | None = None  # What this run last wrote, by the object's UID.

    @property
    def namespace(self) -> str:
        key = self.run.key
        return (isinstance(key, Key) and key.namespace) or self.runner.client.namespace

    async def get(self, kind: Kind, key: Key | str) -> tuple[Cache, Entry | None]:
        runner, run = self.runner, self.run
        cache = runner.caches.get(kind) or await runner.cache_for(kind)
        own = runner.own
        if key is not run.key or cache is not own:
            key = scoped_key(cache, key, self.namespace)
        if own is not None and key == run.key and (cache is own or cache.name == own.name):
            # `when` decides what wakes this one, and outside `options` it does not exist.
            await make_current(runner.host.pool, own)
            return own, own.store.entries.get(key)
        assert isinstance(key, Key)
        await make_current(runner.host.pool, cache)
        runner.subscribe(run, cache, key)
        entry = cache.store.entries.get(key)
        if entry is None and not covers(cache, key):
            trace_of(run).read_unwatched = True
            entry = await self.fetch(cache, key)
        return cache, entry

    async def list(
        self, kind: Kind, options: ListOptions | None, index: IndexValue | None
    ) -> tuple[Cache, builtins.list[Entry]]:
        cache = await self.runner.cache_for(kind)
        query = cache.query(options, index)
        await make_current(self.runner.host.pool, cache)
        self.runner.subscribe(self.run, cache, query)
        return cache, cache.store.select(query)

    async def fetch(self, cache: Cache, key: Key) -> Entry | None:
        return await fetch(self.runner.client, cache, key, self.runner.host.manager.name)
