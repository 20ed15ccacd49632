"""A cluster as one controller sees it: its client, and the caches that it holds there."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from controllerkit._log import with_origin
from controllerkit._tasks import Supervisor
from controllerkit.apply import Memory
from controllerkit.cluster import Cluster
from controllerkit.controller.loop.activity import CacheChange
from controllerkit.controller.loop.run import Run, Trigger
from controllerkit.controller.loop.subscriptions import Readers, SetMembers, Topics
from controllerkit.objects import Key, Kind
from controllerkit.watch import Cache, Departure, Entry, State

if TYPE_CHECKING:
    from controllerkit.controller.context.controller_view import ControllerView
    from controllerkit.controller.loop.declared import DeclaredCaches

_SCOPE = "the manager's namespaces"


def _holds(cache: Cache, key: Key, uid: str) -> bool:
    return (entry := cache.get(key)) is not None and entry.uid == uid and cache.resource is not None


class ClusterView:
    """A client under the controller's field manager, and the caches that the controller holds.

    `own` is the cache of the controller's own kind, which only the view of its own cluster has.
    """

    def __init__(
        self, controller: "ControllerView", cluster: Cluster, declared: "DeclaredCaches | None"
    ) -> None:
        self.controller = controller
        self.cluster = cluster
        self.manager = controller.manager
        self.keys = controller.keys
        self.tasks = controller.tasks
        self.field_manager = controller.field_manager
        self.client = cluster.client.view(field_manager=self.field_manager)
        self.own = declared.own if declared else None
        self.caches: dict[Kind, Cache] = dict(declared.by_kind) if declared else {}
        self.held: list[Cache] = list(declared.held) if declared else []
        self.readers: dict[Cache, Readers] = {}
        self.paused_reads = Topics("the end of a pause of")  # By the name of the cache.
        self.refused = Topics("a change of")  # Keys that reached outside the scope.
        self.set_members = SetMembers()
        self.applied: dict[Cache, Memory] = {}
        # Kinds whose schema does not store the generation of a condition.
        self.without_generations: set[Kind] = set()
        self._subscriptions: dict[Cache, list[Callable[[], None]]] = {}
        self._undeclared: dict[Cache, bool] = {}  # With whether it is kept while no key reads it.
        self._gone: set[Cache] = set()  # Those of them whose kind is no longer served.
        self._releases: Supervisor[Cache] = Supervisor()
        self._closed = False

    async def cache_for(self, kind: Kind) -> Cache:
        """The synced cache of `kind`, good until the calling run ends.

        One that was not declared is started now. It is released once no key reads it and its kind
        is no longer served.
        """
        if (cache := self.caches.get(kind)) is not None:
            return cache
        gvk = (await self.client.resolve(kind)).gvk
        if (cache := self.caches.get(gvk)) is None:
            acquired = await self.cluster.guard(self.cluster.caches.acquire(gvk))
            cache = await self.hold(acquired, keep=True)
        self.caches[kind] = self.caches[gvk] = cache
        return cache

    def listen(self, cache: Cache) -> None:
        """From now on, a change in `cache` wakes the keys that read what changed."""
        on_empty = partial(self._release_if_unread, cache)
        readers = self.readers[cache] = Readers(cache, self.cluster.name, on_empty)
        applied = self.applied[cache] = Memory(self.field_manager)

        def on_change(old: Entry | None, new: Entry | None) -> None:
            if readers and old is not new:
                keys = readers.affected(old, new)
                if self.own is not None and self.own.same_kind(cache) and (entry := new or old):
                    keys.discard(entry.key)  # `when` decides for a key's own object.
                if keys:
                    self.keys.wake(keys, CacheChange(cache, old, new))
            # What is remembered of a version does not hold for other contents under that version.
            if old is not None and (new is None or (new is not old and new.version == old.version)):
                applied.forget(old.key)

        def on_leave(departure: Departure) -> None:
            for entry in departure.entries:
                applied.forget(entry.key)
            for key in readers.outside_scope(lists_too=bool(departure.entries)):
                own, pool = self.own, self.cluster.caches
                if not (isinstance(key, Key) and own and pool.has_left(own, key.namespace)):
                    self.keys.add_low_priority(key, Trigger.SCOPE)

        recoveries = cache.recoveries

        def on_state() -> None:
            """Wake the keys whose read met a paused namespace, once one has resumed or left."""
            nonlocal recoveries
            if recoveries != cache.recoveries or not cache.troubled:
                recoveries = cache.recoveries
                for key in self.paused_reads.readers_of(cache.name):
                    self.keys.add(key, Trigger.SCOPE)

        self._subscriptions[cache] = [
            cache.subscribe(on_change),
            cache.observe_leaving(on_leave),
            cache.observe(on_state),
        ]

    def wake_on_new_scope(self, run: Run) -> None:
        """Call this when the scope has refused a run, which a wider one might not."""
        if not self._closed:
            self.cluster.caches.scope_observers[self._scope_changed] = None
            self.keys.subscribe(run, self.refused, _SCOPE)

    def _scope_changed(self) -> None:
        for key in self.refused.readers_of(_SCOPE):
            self.keys.add_low_priority(key, Trigger.SCOPE)

    def has_cached(self, key: Key, uid: str) -> bool:
        """Whether the controller has this object in a cache of this cluster."""
        return any(_holds(cache, key, uid) for cache in self.held)

    def event(self, obj: Any, reason: str, message: str, warning: bool) -> None:
        with with_origin(self.cluster.origin):
            self.cluster.events.record(self.keys.name, obj, reason, message, warning)

    async def close(self) -> None:
        self._closed = True
        self.cluster.caches.scope_observers.pop(self._scope_changed, None)
        await self._releases.close()
        while self.held:
            await self._release(self.held[-1])

    async def hold(self, cache: Cache, *, keep: bool) -> Cache:
        """Take over a cache that was just acquired. Unless `keep`, it goes when no key reads it."""
        pool = self.cluster.caches
        try:
            await self.cluster.guard(
                pool.wait_synced(cache, self.cluster.sync_timeout, partly=True)
            )
            if self._closed:
                raise RuntimeError(f'"{self.keys.name}" has stopped, so its `ctx` is unusable')
        except BaseException:
            await pool.release(cache)
            raise
        if cache in self.readers:
            await pool.release(cache)  # It was acquired meanwhile, or is about to be released.
            return cache
        self.held.append(cache)
        self._undeclared[cache] = keep
        self.listen(cache)
        self._subscriptions[cache].append(cache.observe(partial(self._state_changed, cache)))
        self._release_if_unread(cache)
        if keep and self.cluster.name == self.keys.cluster:
            log = self.keys.log
            log.info("caching a kind that `owns` and `reads` do not name", kind=cache.name)
        return cache

    def _state_changed(self, cache: Cache) -> None:
        """When a kind is no longer served, its readers run again, to show if they still read it."""
        if cache.state is not State.WAITING_FOR_KIND:
            self._gone.discard(cache)
        elif cache not in self._gone:
            self._gone.add(cache)
            for key in self.readers[cache].everyone():
                self.keys.add(key, Trigger.KIND_GONE)
            self._release_if_unread(cache)

    def _is_unread(self, cache: Cache) -> bool:
        kept = self._undeclared.get(cache, True) and cache not in self._gone
        return not (kept or self.readers[cache])

    def _release_if_unread(self, cache: Cache) -> None:
        if not self._closed and cache not in self._releases and self._is_unread(cache):
            self._releases.spawn(cache, self._release_after_runs(cache))

    async def _release_after_runs(self, cache: Cache) -> None:
        """A run may hold the cache and have yet to read it, so those under way end first."""
        await self.keys.wait_for_present_runs()
        while self._is_unread(cache):
            self.caches = {kind: each for kind, each in self.caches.items() if each is not cache}
            await self.keys.wait_for_present_runs()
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
