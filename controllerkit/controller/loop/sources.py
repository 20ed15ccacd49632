"""The sources of a controller, which turn changes in its caches into keys.

A controller works only while every kind that it declared can be read. It subscribes to a cache and
goes through what it holds in one step, so no change falls between the two.
"""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from controllerkit._masking import masking_objects
from controllerkit._signal import Signal
from controllerkit._tasks import Supervisor
from controllerkit._text import describe
from controllerkit.controller.context.cluster_view import ClusterView
from controllerkit.controller.controller import Controller
from controllerkit.controller.finalizers.finalized import FinalizedObjects
from controllerkit.controller.host import Phase, Status
from controllerkit.controller.loop.activity import CacheChange
from controllerkit.controller.loop.declared import DeclaredCaches
from controllerkit.controller.loop.grouping import Grouping
from controllerkit.controller.loop.inbox import Inbox
from controllerkit.controller.loop.namespace_gate import NamespaceGate
from controllerkit.controller.loop.run import KeyFilter, Trigger
from controllerkit.controller.predicates import Watch, on_entries
from controllerkit.errors import DecodeError
from controllerkit.objects import Key, as_key, gvk_of
from controllerkit.watch import UNREADABLE, Cache, Entry, State

_ENTRIES_BETWEEN_YIELDS = 256
_QUEUED_DELETES = 1000
_PATIENCE_AFTER_AN_ERROR = 1.0


class Source(NamedTuple):
    """A cache, and the keys that each of its objects wakes."""

    cache: Cache
    keys_of: Callable[[Entry], Iterable[Key]]


class Sources:
    """While `paused`, no key may run. `changed` is notified when that may have changed."""

    def __init__(
        self,
        controller: Controller,
        caches: DeclaredCaches,
        finalized: FinalizedObjects | None,
        grouping: Grouping | None,
        inbox: Inbox,
        view: ClusterView,
        phase: Callable[[], Phase],
    ) -> None:
        self.controller = controller
        self.own = caches.own
        self.paused = True
        self.changed = Signal()
        self._declared = list(dict.fromkeys(caches.held))
        awaits_cleanup = finalized.unselected.find if finalized is not None else lambda key: None
        self.namespaces = NamespaceGate(view, self.own, self._declared, awaits_cleanup)
        self._finalized = finalized
        self._grouping = grouping
        self._inbox = inbox
        self._view = view
        self._keys = view.keys
        self._phase = phase
        self._others = [Source(cache, self._owner_of) for cache in caches.owned]
        self._others += [Source(c, partial(self._mapped, c, watch)) for c, watch in caches.watched]
        if finalized is not None and caches.without_selector is not None:
            self._others.append(Source(caches.without_selector, finalized.unselected.key_of))
        self._deleted: dict[Key, None] = {}  # Keys deleted before the workers began, oldest first.
        self._feeding = False
        self._subscriptions: list[Callable[[], None]] = []
        self._tasks: Supervisor[str] = Supervisor()
        self._when = controller.when and on_entries(controller.when, self._decode)

    @property
    def group_kind(self) -> tuple[str, str] | None:
        gvk = self.own.gvk or gvk_of(self.controller.kind)
        return (gvk.group, gvk.kind) if gvk else None

    async def start(self, *, tolerant: bool) -> None:
        """Sync the caches and queue what they hold.

        If `tolerant`, a kind that cannot be read is no error, and the sync goes on afterwards.
        """
        self._subscriptions += [cache.observe(self.update) for cache in self._declared]
        timeout = self._view.cluster.sync_timeout
        for cache in () if tolerant else self._declared:
            await self._view.cluster.caches.wait_synced(cache, timeout)
        if not tolerant or await self._settles_soon(timeout):
            await self._feed()
        else:
            self._tasks.spawn(f"{self._keys.name} waiting", self._feed_when_synced())

    async def close(self) -> None:
        await self._tasks.close()
        while self._subscriptions:
            self._subscriptions.pop()()
        if self._finalized is not None:
            await self._finalized.unselected.close()

    def update(self) -> None:
        """Pause or resume the workers, as the state of the cluster and the caches calls for."""
        down = self._view.cluster.state is not State.RUNNING
        self.paused = down or not self._feeding or any(cache.paused for cache in self._declared)
        self.namespaces.update()
        self.changed.notify()

    def problem(self) -> Status | None:
        """Why the controller takes no keys, or works from a cache that may be behind."""
        status = self._view.cluster.caches.status
        failing = [cache for cache in self._declared if status(cache)[0] is not State.RUNNING]
        if failing:
            cache = min(failing, key=lambda cache: cache.state not in UNREADABLE)
            return Status(cache.state, f"{cache.name}: {cache.error or 'not synced yet'}")
        return None if self._feeding else Status(State.STARTING)

    def scoped(self, key: Key) -> Key:
        """Add or drop the namespace of a key from `enqueue`, to fit its kind's scope.

        A key that did not fit would match no object, and its run would take that for a deletion.
        """
        resource = self.own.resource if self._feeding else None
        if resource is None or resource.namespaced == bool(key.namespace):
            return key
        return Key(self._view.client.namespace if resource.namespaced else "", key.name)

    def enqueue_all(self, cause: Trigger) -> None:
        if not self._feeding:
            self._inbox.wants_all = True
            return
        for entry in self.own.entries():
            self._keys.add_low_priority(entry.key, cause)

    async def replay(self, among: KeyFilter | None = None) -> None:
        """Queue what the caches hold, as if each object had just been added."""
        if not self._feeding:
            return
        everything, self._inbox.wants_all = self._inbox.wants_all, False

        def own_key(entry: Entry) -> Iterable[Key]:
            return (entry.key,) if everything or self._is_wanted(None, entry) else ()

        add = self._keys.queue.add
        if self._finalized is not None:
            self._finalized.unselected.replay(among)
        for cache, keys_of in [Source(self.own, own_key), *self._others]:
            for count, entry in enumerate(list(cache.entries()), 1):
                for key in keys_of(entry):
                    if among is None or among(key):
                        add(key, True)
                if count % _ENTRIES_BETWEEN_YIELDS == 0:
                    await asyncio.sleep(0)

    def _decode(self, entry: Entry) -> Any:
        return self.own.decode(self.controller.kind, entry)

    async def _settles_soon(self, timeout: float) -> bool:
        """Wait for the caches, but not for long once one of them is failing."""
        now = asyncio.get_running_loop().time
        deadline = now() + timeout
        while waiting := [cache for cache in self._declared if not cache.settled]:
            if any(cache.state in UNREADABLE and cache.paused for cache in waiting):
                return False
            if any(cache.error for cache in waiting):
                deadline = min(deadline, now() + _PATIENCE_AFTER_AN_ERROR)
            if not await self.changed.next(deadline - now()):
                return False
        return True

    async def _feed_when_synced(self) -> None:
        await self.changed.until(lambda: all(cache.settled for cache in self._declared))
        await self._feed()

    async def _feed(self) -> None:
        for cache in self._declared:
            self._view.listen(cache)
        self._subscriptions.append(self.own.subscribe(self._own_changed))
        for source in self._others:
            self._subscriptions.append(source.cache.subscribe(partial(self._other_changed, source)))
        self._subscriptions.append(self.own.observe_leaving(self.namespaces.left))
        if self._finalized is not None:
            self._subscriptions += self._finalized.follow()
        self._feeding = True
        for pending in self._keys.queue.take_pending():  # The kind's scope is now known.
            self._keys.restore(pending._replace(key=self.scoped(pending.key)))
        await self.replay()
        if self.controller.resync is not None:
            self._tasks.spawn(f"{self._keys.name} resync", self._resync(self.controller.resync))
        self.update()

    async def _resync(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            self.enqueue_all(Trigger.RESYNC)

    def _is_wanted(self, old: Entry | None, new: Entry) -> bool:
        if self._when is None or (new.terminating and self.controller.finalizer is not None):
            return True
        try:
            return bool(self._when(old, new))
        except (Exception, SystemExit) as error:
            # An extra run is harmless. If the object does not fit its class, that run reports it.
            if not isinstance(error, DecodeError):
                with masking_objects(old.data if old else None, new.data):
                    self._keys.log.failure("`when` failed", error, key=str(new.key))
            return True

    def _own_changed(self, old: Entry | None, new: Entry | None) -> None:
        if self._grouping is not None and old is not new:
            self._grouping.changed(old, new)
        if new is None:
            assert old is not None
            self._view.tasks.object_gone(old.key)
            self._keys.wake((old.key,), CacheChange(self.own, old, None))
            if self._phase() is Phase.NEW:
                self._note_deleted_on_standby(old.key)
        elif old is new:
            self._keys.add_low_priority(new.key, Trigger.RESYNC)
        else:
            if old is None:
                self._deleted.pop(new.key, None)
            if self._is_wanted(old, new):
                self._keys.wake((new.key,), CacheChange(self.own, old, new))

    def _note_deleted_on_standby(self, key: Key) -> None:
        """A standby's queue is never drained, so under churn it drops the oldest deleted keys."""
        self._deleted[key] = None
        if len(self._deleted) >= 2 * _QUEUED_DELETES:
            queue, oldest = self._keys.queue, set(list(self._deleted)[:_QUEUED_DELETES])
            for pending in queue.take_pending():
                if pending.key not in oldest:
                    queue.restore(pending)
            for each in oldest:
                del self._deleted[each]
                self._keys.forget(each)

    def _other_changed(self, source: Source, old: Entry | None, new: Entry | None) -> None:
        if old is not new:
            keys = {key for entry in (old, new) if entry for key in source.keys_of(entry)}
            self._keys.wake(keys, CacheChange(source.cache, old, new))

    def _owner_of(self, child: Entry) -> Iterable[Key]:
        owner, own = child.owner, self.own
        if owner is None:
            return ()
        found = own.get(Key(child.key.namespace, owner.name)) or own.get(Key("", owner.name))
        if found is None:
            return ()
        if found.uid == owner.uid:
            return (found.key,)
        # The child of a deleted owner of the same name counts too: it may hold a name that the new
        # owner's child needs.
        same_kind = self.group_kind == (owner.api_version.rpartition("/")[0], owner.kind)
        return (found.key,) if same_kind else ()

    def _mapped(self, cache: Cache, watch: Watch, entry: Entry) -> Iterable[Key]:
        namespaced = self.own.resource is None or self.own.resource.namespaced
        try:
            keys = watch.to_keys(cache.decode(watch.kind, entry))
            keys = [keys] if isinstance(keys, Key | str) else keys or ()
            return [as_key(key, entry.key.namespace if namespaced else "") for key in keys]
        except (Exception, SystemExit) as error:
            where = {"kind": cache.name, "object": str(entry.key)}
            with masking_objects(entry.data):
                self._keys.log.error("`to_keys` failed", **where, error=describe(error))
            return ()
