"""Keeps a controller's keys from running in a namespace that is paused, or outside the scope.

A key of a paused namespace is parked until all of the controller's kinds can be read there again.
A key whose namespace has left the scope is dropped, unless its object was really deleted or waits
for the controller's finalizer.
"""

from collections.abc import Callable, Collection, Iterable

from controllerkit._bounded import BoundedDict
from controllerkit.controller._host import Status
from controllerkit.controller._outcomes import Outcomes
from controllerkit.controller._run import ObjectChange
from controllerkit.controller.context._view import ClusterView
from controllerkit.objects import Key
from controllerkit.queue import Pending
from controllerkit.watch import Cache, Departure

_REMEMBERED_DELETES = 10_000


class NamespaceGate:
    """`declared` are the controller's caches, with `own` among them."""

    def __init__(
        self,
        view: ClusterView,
        outcomes: Outcomes,
        own: Cache,
        declared: Collection[Cache],
        awaits_cleanup: Callable[[Key], object],
    ) -> None:
        self._view = view
        self._schedule = view.schedule
        self._outcomes = outcomes
        self._own = own
        self._pool = view.cluster.caches
        self._declared = declared
        self._awaits_cleanup = awaits_cleanup
        self._troubled: list[Cache] = []
        self._parked: dict[str, dict[Key, None]] = {}
        # Keys outside the scope whose objects were really deleted. Each is owed one last run, and
        # the value says whether that run has begun.
        self._deleted: BoundedDict[Key, bool] = BoundedDict(_REMEMBERED_DELETES)
        view.deleted = self._deleted

    def update(self) -> None:
        """Call this whenever the state of a cache may have changed."""
        self._troubled = [cache for cache in self._declared if cache.troubled]
        # While all caches work and the scope is fixed, the workers skip this check of each key.
        may_withhold = self._troubled or self._pool.is_dynamic(self._own)
        self._schedule.withholds = self.withholds if may_withhold else None
        for namespace in [each for each in self._parked if not self.pause_in(each)]:
            for key in self._parked.pop(namespace):
                self._schedule.queue.add(key)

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
            return any(cache.paused_in(key.namespace) for cache in self._troubled)
        if self._awaits_cleanup(key):
            self._deleted.pop(key, None)
            return False
        if key not in self._deleted or (self._deleted[key] and key not in self._outcomes.failures):
            return True
        self._deleted[key] = True
        return False

    def has_left(self, key: Key) -> bool:
        """Whether the key is outside the scope, and has no clean-up to finish."""
        return self._pool.has_left(self._own, key.namespace) and not self._awaits_cleanup(key)

    def set_aside(self, key: Key) -> None:
        """Park a key that `withholds` has refused, or forget it if it is outside the scope."""
        if self._pool.has_left(self._own, key.namespace):
            self._deleted.pop(key, None)
            self._outcomes.forget(key)
        else:
            self._parked.setdefault(key.namespace, {})[key] = None

    def is_parked(self, key: Key) -> bool:
        return key in self._parked.get(key.namespace, ())

    def take_parked(self) -> Iterable[Pending[Key]]:
        parked, self._parked = self._parked, {}
        return [Pending(key, 0, 0, False) for keys in parked.values() for key in keys]

    def left(self, departure: Departure) -> None:
        """Drop the keys that have left the scope, but not the last run of a deleted one."""
        schedule, own = self._schedule, self._own
        existed = {entry.key for entry in departure.entries}
        for key in existed:
            self._deleted.pop(key, None)

        def is_absent(key: Key) -> bool:
            return key not in existed and own.excludes(key.namespace)

        for run in schedule.runs():
            if is_absent(run.key) and departure.is_complete(run.key.namespace):
                changes = run.activity.changes if run.activity else ()
                self._deleted[run.key] = not any(each.cache is own for each in changes)
        parked = [key for keys in self._parked.values() for key in keys]
        for key in filter(is_absent, [*parked, *(p.key for p in schedule.queue.all_pending())]):
            cause = schedule.causes.get(key)
            is_owed = isinstance(cause, ObjectChange) or key in self._outcomes.failures
            if cause == ObjectChange("delete", own.name, key) or (
                is_owed and departure.is_complete(key.namespace)
            ):
                self._deleted[key] = False
        for key in existed:
            if key.namespace in departure.gone:
                self._deleted[key] = False
                schedule.add(key, ObjectChange("delete", own.name, key))
            elif key in schedule.running or schedule.queue.pending(key):
                schedule.queue.add(key, True)  # It is dropped when its turn comes.
            else:
                self._outcomes.forget(key)
