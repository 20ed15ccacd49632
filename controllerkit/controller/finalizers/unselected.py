"""Finding objects that wait for a controller's finalizer, and that its own cache does not hold.

Such an object has left the controller's selector, or its namespace has left the manager's scope,
and no other installation has claimed it since.
Only metadata is watched to find them. Outside the scope, one watch covers the whole cluster if that
is permitted. Otherwise each namespace that left is watched while an object there has the finalizer.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

from controllerkit._signal import Signal
from controllerkit._tasks import Supervisor
from controllerkit.controller.context.cluster_view import ClusterView
from controllerkit.controller.finalizers.finalizer import Finalizer, holds
from controllerkit.controller.finalizers.installation import Installation
from controllerkit.controller.loop.run import KeyFilter, ObjectChange
from controllerkit.objects import Key, Kind
from controllerkit.watch import Cache, Departure, Entry, State


class UnselectedObjects:
    def __init__(
        self,
        view: ClusterView,
        kind: Kind,
        own: Cache,
        without_selector: Cache | None,
        finalizer: Finalizer,
        installation: Installation,
    ) -> None:
        self._view = view
        self._kind = kind
        self._own = own
        self._finalizer = finalizer
        self._installation = installation
        self.without_selector = without_selector
        self._outside: dict[str | None, Cache] = {}
        self._may_watch_all = True
        self._tasks: Supervisor[str | None] = Supervisor()

    def start(self) -> None:
        own, pool = self._own, self._view.cluster.caches
        # A fixed list may have been longer before the last restart.
        is_confined = pool.namespaces is not None and not own.options.namespace
        has_outside = pool.is_dynamic(own) or is_confined
        if has_outside and own.resource is not None and own.resource.namespaced:
            self._watch(None)

    async def close(self) -> None:
        await self._tasks.close()

    def find(self, key: Key) -> Entry | None:
        cache = self.without_selector
        if self._is_outside(key):
            cache = self._outside.get(key.namespace) or self._outside.get(None)
        entry = cache.get(key) if cache is not None and self._own.get(key) is None else None
        return entry if entry is not None and entry.terminating and self._is_held(entry) else None

    def key_of(self, entry: Entry) -> Iterable[Key]:
        return (entry.key,) if self.find(entry.key) is entry else ()

    def replay(self, among: KeyFilter | None = None) -> None:
        """Queue the objects outside the scope that wait for their clean-up."""
        for cache in self._outside.values():
            for entry in cache.entries():
                if entry.terminating and (among is None or among(entry.key)):
                    self._changed(cache, None, entry)

    def left(self, departure: Departure) -> None:
        self._watch(None)
        for namespace in {
            entry.key.namespace for entry in departure.entries if self._is_held(entry)
        }:
            if namespace not in departure.gone and not self._sees_all():
                self._watch(namespace)
        self.replay()

    def _is_held(self, entry: Entry) -> bool:
        if not holds(self._finalizer, entry, False):
            return False
        if self._is_outside(entry.key) and not self._view.cluster.caches.is_dynamic(self._own):
            # Without a claim, nothing says that this namespace was ever ours.
            return self._installation.has_claimed(entry)
        return self._installation.may_own(entry)

    def _is_outside(self, key: Key) -> bool:
        return self._own.informer_for(key) is None

    def _sees_all(self) -> bool:
        return None in self._outside and self._outside[None].synced

    def _watch(self, namespace: str | None) -> None:
        if namespace not in self._tasks and (namespace is not None or self._may_watch_all):
            self._tasks.spawn(namespace, self._follow(namespace))

    async def _follow(self, namespace: str | None) -> None:
        pool, changed = self._view.cluster.caches, Signal()
        cache = self._outside[namespace] = await pool.acquire_outside(self._kind, namespace)
        try:
            with ExitStack() as stack:
                stack.callback(cache.subscribe(partial(self._changed, cache)))
                stack.callback(cache.observe(changed.notify))
                if namespace is not None:
                    stack.callback(cache.subscribe(changed.notify))
                    stack.callback(self._own.observe(changed.notify))
                self.replay()
                await changed.until(lambda: not self._is_needed(namespace, cache))
            if cache.state is State.FORBIDDEN:
                self._may_watch_all = self._may_watch_all and namespace is not None
                log, where = self._view.keys.log, namespace or "the whole cluster"
                log.info("cannot look for finalizers outside the scope", where=where)
        finally:
            del self._outside[namespace]
            # `find` preferred this cache to the cluster-wide one, which may have seen more by now.
            self.replay()
            await pool.release(cache)

    def _is_needed(self, namespace: str | None, cache: Cache) -> bool:
        if cache.state is State.FORBIDDEN:
            return False
        if namespace is None:
            return True
        held = not cache.synced or any(map(self._is_held, cache.entries()))
        return held and self._own.excludes(namespace) and not self._sees_all()

    def _changed(self, cache: Cache, old: Entry | None, new: Entry | None) -> None:
        if new is not None and self._is_outside(new.key) and self.find(new.key):
            self._view.keys.add(new.key, ObjectChange("update", cache.name, new.key))
