"""Keeps a controller's keys from running in a namespace that is paused, or outside the scope.

A key of a paused namespace is parked until all of the controller's kinds can be read there again.
A key whose namespace has left the scope is dropped, unless its object was really deleted or waits
for the controller's finalizer.
"""

from collections.abc import Callable, Collection, Iterable

from controllerkit.controller.context.cluster_view import ClusterView
from controllerkit.controller.host import Status
from controllerkit.controller.loop.key_table import LastRun
from controllerkit.controller.loop.run import ObjectChange
from controllerkit.objects import Key
from controllerkit.queue import Pending
from controllerkit.watch import Cache, Departure


class NamespaceGate:
    """`declared` are the controller's caches, with `own` among them."""

    def __init__(
        self,
        view: ClusterView,
        own: Cache,
        declared: Collection[Cache],
        awaits_cleanup: Callable[[Key], object],
    ) -> None:
        self._keys = view.keys
        self._own = own
        self._pool = view.cluster.caches
        self._declared = declared
        self._awaits_cleanup = awaits_cleanup
        self._troubled: list[Cache] = []
        self._parked: dict[str, dict[Key, None]] = {}

    def update(self) -> None:
        """Call this whenever the state of a cache may have changed."""
        self._troubled = [cache for cache in self._declared if cache.troubled]
        for namespace in [each for each in self._parked if not self.pause_in(each)]:
            for key in self._parked.pop(namespace):
                self._keys.queue.add(key)

    def pause_in(self, namespace: str) -> Status | None:
        """Why this namespace is paused, if it is."""
        for cache in self._troubled:
            if (informer := cache.paused_in(namespace)) is not None:
                reflector = informer.reflector
                return Status(
                    reflector.state, f"{cache.name}: {reflector.error or 'not synced yet'}"
                )
        return None

    def withholds(self, key: Key) -> bool:
        """Whether the key must not run now. A worker asks this right before it would run it."""
        if not self._pool.has_left(self._own, key.namespace):
            return bool(self._troubled) and self.pause_in(key.namespace) is not None
        state = self._keys.peek(key)
        if self._awaits_cleanup(key):
            self._note_last_run(key, None)
        elif state.last_run is LastRun.OWED or (state.last_run and state.failure is not None):
            self._note_last_run(key, LastRun.BEGUN)
        else:
            return True
        return False

    def has_left(self, key: Key) -> bool:
        """Whether the key is outside the scope, and has no clean-up to finish."""
        return self._pool.has_left(self._own, key.namespace) and not self._awaits_cleanup(key)

    def set_aside(self, key: Key) -> None:
        """Park a key that `withholds` has refused, or forget it if it is outside the scope."""
        if self._pool.has_left(self._own, key.namespace):
            self._keys.forget(key)
        else:
            self._parked.setdefault(key.namespace, {})[key] = None

    def is_parked(self, key: Key) -> bool:
        return key in self._parked.get(key.namespace, ())

    def take_parked(self) -> Iterable[Pending[Key]]:
        parked, self._parked = self._parked, {}
        return [Pending(key, 0, 0, False) for keys in parked.values() for key in keys]

    def left(self, departure: Departure) -> None:
        """Drop the keys that have left the scope, but not the last run of a deleted one."""
        keys, own = self._keys, self._own
        existed = {entry.key for entry in departure.entries}
        for key in existed:
            self._note_last_run(key, None)

        def is_absent(key: Key) -> bool:
            return key not in existed and own.excludes(key.namespace)

        for run in keys.runs():
            if is_absent(run.key) and departure.is_complete(run.key.namespace):
                changes = run.activity.changes if run.activity else ()
                is_news = any(each.cache is own for each in changes)
                self._note_last_run(run.key, LastRun.OWED if is_news else LastRun.BEGUN)
        parked = [key for keys in self._parked.values() for key in keys]
        for key in filter(is_absent, [*parked, *(p.key for p in keys.queue.all_pending())]):
            cause = keys.cause(key)
            is_owed = isinstance(cause, ObjectChange) or key in keys.failing
            if cause == ObjectChange("delete", own.name, key) or (
                is_owed and departure.is_complete(key.namespace)
            ):
                self._note_last_run(key, LastRun.OWED)
        for key in existed:
            if key.namespace in departure.gone:
                self._note_last_run(key, LastRun.OWED)
                keys.add(key, ObjectChange("delete", own.name, key))
            elif key in keys.running or keys.queue.pending(key):
                keys.queue.add(key, True)  # It is dropped when its turn comes.
            else:
                self._keys.forget(key)

    def _note_last_run(self, key: Key, last_run: LastRun | None) -> None:
        self._keys.state(key).last_run = last_run
        self._keys.tidy(key)
