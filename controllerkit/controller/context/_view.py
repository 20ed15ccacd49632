"""A cluster as one controller sees it, and as one of its runs does. Each read subscribes."""

import builtins
from collections.abc import Callable
from typing import Any

from controllerkit._opaque import Opaque
from controllerkit.cluster import Cluster, scoped_key
from controllerkit.controller._host import ManagerView
from controllerkit.controller._run import Run, Schedule
from controllerkit.controller.dependencies._readers import Readers
from controllerkit.controller.dependencies._tracker import Tracker
from controllerkit.objects import Key, Kind, ListOptions
from controllerkit.watch import Cache, Entry, IndexValue

_FIELD_MANAGER_LENGTH = 128


class ClusterView:
    """A client under the controller's field manager, and the caches that the controller holds.

    `own` is the cache of the controller's own kind, and `owned` those of its `owns`.
    """

    def __init__(
        self, cluster: Cluster, manager: ManagerView, schedule: Schedule, tracker: Tracker
    ) -> None:
        self.cluster = cluster
        self.manager = manager
        self.schedule = schedule
        self.tracker = tracker
        self.field_manager = f"{manager.name}/{schedule.name}"[:_FIELD_MANAGER_LENGTH]
        self.client = cluster.client.view(field_manager=self.field_manager)
        self.caches: dict[Kind, Cache] = {}
        self.own: Cache | None = None
        self.owned: list[Cache] = []
        self.held: list[Cache] = []
        self.readers: dict[Cache, Readers] = {}
        self.applied: dict[Cache, dict[Key, tuple[bytes, bytes]]] = {}
        self._subscriptions: list[Callable[[], None]] = []
        self._closed = False

    async def cache_for(self, kind: Kind) -> Cache:
        """The synced cache of `kind`. One that was not declared is started now, and kept."""
        if (cache := self.caches.get(kind)) is not None:
            return cache
        pool = self.cluster.caches
        gvk = (await self.client.resolve(kind)).gvk
        if gvk not in self.caches:
            cache = await pool.acquire(gvk)
            try:
                await cache.wait_synced(self.cluster.sync_timeout)
                if self._closed:
                    name = self.schedule.name
                    raise RuntimeError(f'"{name}" has stopped, and its context with it')
            except BaseException:
                await pool.release(cache)
                raise
            self.held.append(cache)
            if self.caches.setdefault(gvk, cache) is cache and cache not in self.readers:
                self.listen(cache)
                log = self.schedule.log
                log.info("caching a kind that `owns` and `reads` do not name", kind=str(gvk))
        return self.caches.setdefault(kind, self.caches[gvk])

    def listen(self, cache: Cache) -> None:
        """From now on, a change in `cache` wakes the keys that read what changed."""
        readers = self.readers[cache] = Readers(cache)
        applied = self.applied[cache] = {}

        def on_change(old: Entry | None, new: Entry | None) -> None:
            if readers and old is not new:
                keys = readers.affected(old, new)
                if self.own is not None and self.own.same_kind(cache) and (entry := new or old):
                    keys.discard(entry.key)  # A list may hold the key's object, but `when` decides.
                for key in keys:
                    self.tracker.wake(key, cache, old, new)
            if new is None and old is not None:
                applied.pop(old.key, None)

        self._subscriptions.append(cache.subscribe(on_change))

    def event(self, obj: Any, reason: str, message: str, warning: bool) -> None:
        self.cluster.events.record(self.schedule.name, obj, reason, message, warning)

    async def close(self) -> None:
        self._closed = True
        while self._subscriptions:
            self._subscriptions.pop()()
        while self.held:
            await self.cluster.caches.release(self.held.pop())


class RunView(Opaque, eq=False):
    shared: ClusterView
    run: Run
    statuses: dict[str, Any] | None = None  # What this run last wrote, by the object's UID.

    @property
    def namespace(self) -> str:
        key = self.run.key
        return (isinstance(key, Key) and key.namespace) or self.shared.client.namespace

    async def get(self, kind: Kind, key: Key | str) -> tuple[Cache, Entry | None]:
        shared, run = self.shared, self.run
        cache = shared.caches.get(kind) or await shared.cache_for(kind)
        own = shared.own
        if key is not run.key or cache is not own:
            key = scoped_key(cache, key, self.namespace)
        assert isinstance(key, Key)
        if own is not None and key == run.key and own.same_kind(cache):
            # `when` decides what wakes the key's own object, which exists only inside `options`.
            await shared.cluster.make_current(own)
            return own, own.get(key)
        shared.tracker.subscribe(run, shared.readers[cache], key)
        if cache.get(key) is None and not cache.covers(key):
            run.record().read_unwatched = True
        return cache, await shared.cluster.entry(cache, key)

    async def list(
        self, kind: Kind, options: ListOptions | None, index: IndexValue | None
    ) -> tuple[Cache, builtins.list[Entry]]:
        shared = self.shared
        cache = await shared.cache_for(kind)
        query = cache.query(options, index)
        shared.tracker.subscribe(self.run, shared.readers[cache], query)
        await shared.cluster.make_current(cache)
        return cache, cache.select(query)
