"""The sources of a controller, which turn changes in its caches into keys.

A controller works only while every kind that it declared can be read. It subscribes to a cache and
goes through what it holds in one step, so no change falls between the two.
"""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from controllerkit._masking import masking_objects
from controllerkit._tasks import Supervisor
from controllerkit._text import describe
from controllerkit.client import Client
from controllerkit.controller._controller import Controller, has_default_name
from controllerkit.controller._finalized import FinalizedObjects
from controllerkit.controller._host import Phase, Status
from controllerkit.controller._inbox import Inbox
from controllerkit.controller._namespaces import NamespaceGate
from controllerkit.controller._predicates import Watch, on_entries
from controllerkit.controller._run import KeyFilter, Trigger
from controllerkit.controller._workers import Workers
from controllerkit.controller.context._view import ClusterView
from controllerkit.controller.dependencies._own_writes import CacheChange
from controllerkit.errors import ConfigError, DecodeError
from controllerkit.objects import Key, Kind, ListOptions, as_key, gvk_of
from controllerkit.watch import UNREADABLE, Cache, Entry, State

_ENTRIES_BETWEEN_YIELDS = 256
_QUEUED_DELETES = 1000
_PATIENCE_AFTER_AN_ERROR = 1.0


class Source(NamedTuple):
    """A cache, and the keys that each of its objects wakes."""

    cache: Cache
    keys_of: Callable[[Entry], Iterable[Key]]


class Sources:
    """`own` is the cache of the controller's kind. It exists once `start` has acquired it."""

    own: Cache

    def __init__(
        self,
        controller: Controller,
        inbox: Inbox,
        view: ClusterView,
        workers: Workers,
    ) -> None:
        self.controller = controller
        self.finalized: FinalizedObjects | None = None
        self.gate: NamespaceGate | None = None
        self._inbox = inbox
        self._view = view
        self._keys = view.keys
        self._workers = workers
        self._declared: dict[Cache, None] = {}
        self._others: list[Source] = []
        self._deleted: dict[Key, None] = {}  # Keys deleted before the workers began, oldest first.
        self._feeding = False
        self._changed = asyncio.Event()
        self._subscriptions: list[Callable[[], None]] = []
        self._tasks: Supervisor[str] = Supervisor()
        self._when = controller.when and on_entries(controller.when, self.decode)
        workers.pause(True)

    @property
    def group_kind(self) -> tuple[str, str] | None:
        own = self._view.own
        gvk = (own and own.gvk) or gvk_of(self.controller.kind)
        return (gvk.group, gvk.kind) if gvk else None

    async def start(self, *, tolerant: bool) -> None:
        """Sync the caches and queue what they hold.

        If `tolerant`, a kind that cannot be read is no error, and the sync goes on afterwards.
        """
        await self._acquire_all()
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
        if self.finalized is not None:
            await self.finalized.unselected.close()

    def update(self) -> None:
        """Pause or resume the workers, as the state of the cluster and the caches calls for."""
        self._changed.set()
        down = self._view.cluster.state is not State.RUNNING
        self._workers.pause(down or not self._feeding or any(c.paused for c in self._declared))
        if self.gate is not None:
            self.gate.update()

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
        if self.finalized is not None:
            self.finalized.unselected.replay(among)
        for cache, keys_of in [Source(self.own, own_key), *self._others]:
            for count, entry in enumerate(list(cache.entries()), 1):
                for key in keys_of(entry):
                    if among is None or among(key):
                        add(key, True)
                if count % _ENTRIES_BETWEEN_YIELDS == 0:
                    await asyncio.sleep(0)

    def decode(self, entry: Entry) -> Any:
        return self.own.decode(self.controller.kind, entry)

    async def _acquire_all(self) -> None:
        controller, view, pool = self.controller, self._view, self._view.cluster.caches
        if controller.informer is not None:
            source = controller.informer.source
            if isinstance(source, Client) and not await view.cluster.is_reached_by(source):
                raise ConfigError(
                    f'the informer of "{controller.name}" is not known to follow the manager\'s '
                    "cluster; give it the manager's client, or put its client into a Fleet and "
                    "give the controller a kind and per_cluster=True"
                )
            own = self._declare(pool.adopt(controller.informer.shared_cache(view.manager.name)))
        else:
            own = await self._acquire(controller.kind, controller.options)
        self.own = view.own = own
        # If `owns`, `reads` or `watches` name the controller's own kind too, reads of that kind use
        # the wider cache, which the controller's `options` do not narrow.
        by_identity: dict[Kind, Cache] = {await pool.identify(controller.kind): own}
        for kind in controller.reads:
            by_identity[await pool.identify(kind)] = await self._acquire(kind)
        # The namespace in `options` also narrows the children's kinds, unless `reads` names them.
        read = {await pool.identify(kind) for kind in controller.reads}
        children = await pool.for_children(controller.kind, controller.options)
        for kind in controller.owns:
            if (identity := await pool.identify(kind)) not in read:
                by_identity[identity] = await self._acquire(kind, children)
        for watch in controller.watches:
            cache = await self._acquire(watch.kind, watch.options)
            self._others.append(Source(cache, partial(self._mapped, cache, watch)))
            if watch.options is None:
                by_identity[await pool.identify(watch.kind)] = cache
        for kind in (controller.kind, *controller.owns, *controller.reads):
            view.caches[kind] = by_identity.get(await pool.identify(kind)) or own
        view.caches.update(by_identity)
        view.owns, view.has_finalizer = controller.owns, controller.finalizer is not None
        view.has_name = view.manager.has_name or not has_default_name(controller)
        given = (controller.options, *(watch.options for watch in controller.watches))
        view.named_namespaces = frozenset(o.namespace for o in given if o and o.namespace)
        owned = dict.fromkeys(view.caches[kind] for kind in controller.owns)
        self._others[:0] = [Source(cache, self._owner_of) for cache in owned]
        if controller.finalizer is not None:
            self.finalized = FinalizedObjects(
                view, controller.kind, own, controller.finalizer, self._is_working
            )
            unselected = self.finalized.unselected
            if (headers := await unselected.acquire()) is not None:
                self._others.append(Source(self._declare(headers), unselected.key_of))

    def _is_working(self) -> bool:
        return self._workers.phase is Phase.WORKING

    async def _acquire(self, kind: Kind, options: ListOptions | None = None) -> Cache:
        return self._declare(await self._view.cluster.caches.acquire(kind, options))

    def _declare(self, cache: Cache) -> Cache:
        self._view.held.append(cache)
        self._declared[cache] = None
        return cache

    async def _settles_soon(self, timeout: float) -> bool:
        """Wait for the caches, but not for long once one of them is failing."""
        now = asyncio.get_running_loop().time
        deadline = now() + timeout
        while waiting := [cache for cache in self._declared if not cache.settled]:
            if any(cache.state in UNREADABLE and cache.paused for cache in waiting):
                return False
            if any(cache.error for cache in waiting):
                deadline = min(deadline, now() + _PATIENCE_AFTER_AN_ERROR)
            self._changed.clear()
            try:
                async with asyncio.timeout_at(deadline):
                    await self._changed.wait()
            except TimeoutError:
                return False
        return True

    async def _feed_when_synced(self) -> None:
        while not all(cache.settled for cache in self._declared):
            self._changed.clear()
            await self._changed.wait()
        await self._feed()

    async def _feed(self) -> None:
        for cache in self._declared:
            self._view.listen(cache)
        self._subscriptions.append(self.own.subscribe(self._own_changed))
        for source in self._others:
            self._subscriptions.append(source.cache.subscribe(partial(self._other_changed, source)))
        finalized = self.finalized
        awaits_cleanup = finalized.unselected.find if finalized is not None else lambda key: None
        self.gate = NamespaceGate(self._view, self.own, self._declared, awaits_cleanup)
        self._subscriptions.append(self.own.observe_leaving(self.gate.left))
        if finalized is not None:
            self._subscriptions += finalized.follow()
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
        if new is None:
            assert old is not None
            self._view.tasks.object_gone(old.key)
            self._keys.wake((old.key,), CacheChange(self.own, old, None))
            if self._workers.phase is Phase.NEW:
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
