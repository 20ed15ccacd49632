"""A cluster as one controller sees it, and as one of its runs does. Each read subscribes."""

import builtins
from collections.abc import Callable
from functools import partial
from typing import Any

from controllerkit._opaque import Opaque
from controllerkit._tasks import Supervisor
from controllerkit.apply import Memory
from controllerkit.cluster import Cluster, scoped_key
from controllerkit.controller._host import ManagerView
from controllerkit.controller._run import Run, Schedule, Trigger
from controllerkit.controller.dependencies._readers import Readers
from controllerkit.controller.dependencies._tracker import Tracker
from controllerkit.objects import Key, Kind, ListOptions
from controllerkit.watch import Cache, Entry, IndexValue, State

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
        self.applied: dict[Cache, Memory] = {}
        # Kinds whose schema does not store the generation of a condition.
        self.without_generations: set[Kind] = set()
        self._warned: set[tuple[str, str]] = set()
        self._subscriptions: dict[Cache, list[Callable[[], None]]] = {}
        self._undeclared: dict[Cache, bool] = {}  # With whether it is kept while no key reads it.
        self._gone: set[Cache] = set()  # Those of them whose kind is no longer served.
        self._releases: Supervisor[Cache] = Supervisor()
        self._closed = False

    async def cache_for(self, kind: Kind, *, keep: bool = True) -> Cache:
        """The synced cache of `kind`, good until the calling run ends.

        One that was not declared is started now. It is released once no key reads it, if its kind
        is no longer served or nobody asked to `keep` it.
        """
        if (cache := self.caches.get(kind)) is not None:
            return cache
        gvk = (await self.client.resolve(kind)).gvk
        if (cache := self.caches.get(gvk)) is None:
            cache = await self.hold(await self.cluster.caches.acquire(gvk), keep=keep)
        self.caches[kind] = self.caches[gvk] = cache
        return cache

    def listen(self, cache: Cache) -> None:
        """From now on, a change in `cache` wakes the keys that read what changed."""
        readers = self.readers[cache] = Readers(cache)
        applied = self.applied[cache] = Memory(self.field_manager)

        def on_change(old: Entry | None, new: Entry | None) -> None:
            if readers and old is not new:
                keys = readers.affected(old, new)
                if self.own is not None and self.own.same_kind(cache) and (entry := new or old):
                    keys.discard(entry.key)  # A list may hold the key's object, but `when` decides.
                self.tracker.wake_all(keys, cache, old, new)
            if new is None and old is not None:
                applied.forget(old.key)

        self._subscriptions[cache] = [cache.subscribe(on_change)]

    def event(self, obj: Any, reason: str, message: str, warning: bool) -> None:
        self.cluster.events.record(self.schedule.name, obj, reason, message, warning)

    def warn_once(self, event: str, resource: str, error: Exception) -> None:
        if (event, resource) not in self._warned:
            self._warned.add((event, resource))
            self.schedule.log.warning(event, resource=resource, error=str(error))

    async def close(self) -> None:
        self._closed = True
        await self._releases.close()
        while self.held:
            await self._release(self.held[-1])

    async def hold(self, cache: Cache, *, keep: bool) -> Cache:
        """Take over a cache that was just acquired from the pool, on the terms of `cache_for`."""
        pool = self.cluster.caches
        try:
            await cache.wait_synced(self.cluster.sync_timeout)
            if self._closed:
                raise RuntimeError(f'"{self.schedule.name}" has stopped, and its context with it')
        except BaseException:
            await pool.release(cache)
            raise
        if cache in self.readers:
            await pool.release(cache)  # It was acquired meanwhile, or is about to be released.
            return cache
        self.held.append(cache)
        self._undeclared[cache] = keep
        self.listen(cache)
        self.readers[cache].on_empty = partial(self._release_if_unread, cache)
        self._subscriptions[cache].append(cache.observe(partial(self._state_changed, cache)))
        self._release_if_unread(cache)
        if keep:
            log = self.schedule.log
            log.info("caching a kind that `owns` and `reads` do not name", kind=cache.name)
        return cache

    def _state_changed(self, cache: Cache) -> None:
        """The readers of a kind that has gone run once more, to show whether they still need it."""
        if cache.state is not State.WAITING_FOR_KIND:
            self._gone.discard(cache)
        elif cache not in self._gone:
            self._gone.add(cache)
            for key in self.readers[cache].everyone():
                self.schedule.add(key, Trigger.KIND_GONE)
            self._release_if_unread(cache)

    def _is_unread(self, cache: Cache) -> bool:
        kept = self._undeclared.get(cache, True) and cache not in self._gone
        return not (kept or self.readers[cache])

    def _release_if_unread(self, cache: Cache) -> None:
        if not self._closed and cache not in self._releases and self._is_unread(cache):
            self._releases.spawn(cache, self._release_after_runs(cache))

    async def _release_after_runs(self, cache: Cache) -> None:
        """A run may hold the cache and have yet to read it, so those under way end first."""
        await self.schedule.wait_for_present_runs()
        while self._is_unread(cache):
            self.caches = {kind: each for kind, each in self.caches.items() if each is not cache}
            await self.schedule.wait_for_present_runs()
            if self._is_unread(cache) and cache not in self.caches.values():
                await self._release(cache)
                return

    async def _release(self, cache: Cache) -> None:
        for unsubscribe in self._subscriptions.pop(cache, ()):
            unsubscribe()
        for by_cache in (self.readers, self.applied, self._undeclared):
            by_cache.pop(cache, None)
        self._gone.discard(cache)
        self.held.remove(cache)
        await self.cluster.caches.release(cache)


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
