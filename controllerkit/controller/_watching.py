"""The way from a controller's caches to its queue.

A controller works only while every kind that it declared can be read. It subscribes and takes
its snapshot of a cache in one step, so no change falls between the two.
"""

import asyncio
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from controllerkit._tasks import Supervisor
from controllerkit._text import describe
from controllerkit.controller._host import Host
from controllerkit.controller._predicates import Watch, on_entries
from controllerkit.controller._run import Run
from controllerkit.controller._runner import KeyFilter
from controllerkit.controller._tracking import TrackingRunner
from controllerkit.errors import DecodeError, Error
from controllerkit.objects import Key, Kind, ListOptions, as_key, gvk_of
from controllerkit.queue import Pending
from controllerkit.watch import Cache, Entry, State

if TYPE_CHECKING:
    from controllerkit.controller._controller import Controller

KeysOf = Callable[[Entry], Iterable[Key]]

_ENTRIES_BETWEEN_YIELDS = 256
_REMEMBERED_DELETES = 1000
_REMEMBERED_UNCLAIMED = 10_000
_UNREADABLE = (State.WAITING_FOR_KIND, State.FORBIDDEN)


class ControllerRunner(TrackingRunner):
    """A runner that is fed by caches."""

    own: Cache

    def __init__(self, controller: "Controller", host: Host) -> None:
        super().__init__(controller, host)
        self.controller = controller
        self._declared: list[Cache] = []
        self._others: list[tuple[Cache, KeysOf]] = []  # What wakes keys, besides `own`.
        self._unclaimed: dict[Hashable, None] = {}
        self._deleted: dict[Key, None] = {}
        self._feeding = False
        self._changed = asyncio.Event()
        self._background: Supervisor[str] = Supervisor()
        self._when = controller.when and on_entries(controller.when, self._decode)
        self._pause(True)

    @property
    def lineage(self) -> Hashable:
        """To a namesake of another kind, these keys would look like deleted objects."""
        gvk = self.own.resource.gvk if self.own.resource else gvk_of(self.controller.kind)
        return self.name, gvk and (gvk.group, gvk.kind)

    async def prepare(self, *, patient: bool) -> None:
        await self._acquire_all()
        for cache in dict.fromkeys(self._declared):
            self._cleanups.append(cache.observe(self._kinds_changed))
        try:
            async with asyncio.timeout(self.host.sync_timeout if patient else None):
                for cache in self._declared:
                    await cache.wait_synced(None if patient else self.host.sync_timeout)
        except (Error, TimeoutError):
            if not patient:
                raise
            self._background.spawn(f"{self.name} waiting", self._feed_when_synced())
        else:
            await self._feed()

    def status(self) -> tuple[State, str]:
        failing = [cache for cache in self._declared if cache.state is not State.RUNNING]
        if failing:
            cache = min(failing, key=lambda cache: cache.state not in _UNREADABLE)
            return cache.state, f"{cache.name}: {cache.error or 'not synced yet'}"
        return super().status() if self._feeding else (State.STARTING, "")

    def call(self, function: Callable[..., None], *args: Any) -> None:
        """Call `function` on the controller's event loop, from any thread."""
        try:
            here = asyncio.get_running_loop() is self.loop
        except RuntimeError:
            here = False
        if here:
            function(*args)
        else:
            self.loop.call_soon_threadsafe(function, *args)

    def restore(self, pending: Pending[Any]) -> None:
        super().restore(pending._replace(key=self._in_scope(pending.key)))

    def enqueue_all(self, cause: str) -> None:
        if not self._feeding:
            self.controller._wants_all = True
            return
        for key in self.own.store.entries:
            self._add_low(key, cause)

    async def replay(self, among: KeyFilter | None = None) -> None:
        """Queue what the caches hold, as if each object had just been added."""
        if not self._feeding:
            return
        everything, self.controller._wants_all = self.controller._wants_all, False
        for key in [key for key in self._unclaimed if among is None or among(key)]:
            del self._unclaimed[key]
            self.enqueue(key)

        def own(entry: Entry) -> Iterable[Key]:
            return (entry.key,) if everything or self._is_wanted(None, entry) else ()

        add = self.queue.add
        for cache, keys_of in [(self.own, own), *self._others]:
            for count, entry in enumerate(list(cache.store.entries.values()), 1):
                for key in keys_of(entry):
                    if among is None or among(key):
                        add(key, True)
                if count % _ENTRIES_BETWEEN_YIELDS == 0:
                    await asyncio.sleep(0)

    async def close(self) -> None:
        await self._background.close()
        await super().close()

    def _enqueue(self, key: Any) -> None:
        super()._enqueue(self._in_scope(key))

    def _in_scope(self, key: Key) -> Key:
        """A hand-fed key of the wrong scope would read as a deleted object."""
        resource = self.own.resource if self._feeding else None
        if resource is None or resource.namespaced == bool(key.namespace):
            return key
        return Key(self.client.namespace if resource.namespaced else "", key.name)

    async def _acquire_all(self) -> None:
        controller, pool = self.controller, self.host.pool
        if controller.informer is not None:
            self.own = self._hold(
                pool.adopt(controller.informer.shared_cache(self.host.manager.name))
            )
        else:
            self.own = await self._acquire(controller.kind, controller.options)
        # A kind that is also declared elsewhere is read beyond the controller's own options.
        by_identity: dict[Kind, Cache] = {await pool.identify(controller.kind): self.own}
        for kind in (*controller.owns, *controller.reads):
            by_identity[await pool.identify(kind)] = await self._acquire(kind)
        for watch in controller.watches:
            cache = await self._acquire(watch.kind, watch.options)
            self._others.append((cache, partial(self._mapped, cache, watch)))
            if watch.options is None:
                by_identity[await pool.identify(watch.kind)] = cache
        for kind in (controller.kind, *controller.owns, *controller.reads):
            self.caches[kind] = by_identity.get(await pool.identify(kind)) or self.own
        self.caches.update(by_identity)
        self.owned = list(dict.fromkeys(self.caches[kind] for kind in controller.owns))
        self._others[:0] = [(cache, self._owner_of) for cache in self.owned]

    async def _acquire(self, kind: Kind, options: ListOptions | None = None) -> Cache:
        return self._hold(await self.host.pool.acquire(kind, options))

    def _hold(self, cache: Cache) -> Cache:
        self._held.append(cache)
        self._declared.append(cache)
        return cache

    async def _feed_when_synced(self) -> None:
        while not all(cache.synced for cache in self._declared):
            self._changed.clear()
            await self._changed.wait()
        await self._feed()

    async def _feed(self) -> None:
        for cache in dict.fromkeys(self._declared):
            self._listen(cache)
        self._cleanups.append(self.own.subscribe(self._own_changed))
        for cache, keys_of in self._others:
            self._cleanups.append(cache.subscribe(partial(self._other_changed, cache, keys_of)))
        self._feeding = True
        for pending in self.queue.take_pending():  # Only now is their kind's scope known.
            self.restore(pending)
        await self.replay()
        if self.controller.resync is not None:
            self._background.spawn(f"{self.name} resync", self._resync(self.controller.resync))
        self._kinds_changed()

    async def _resync(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            self.enqueue_all("resync")

    def _kinds_changed(self) -> None:
        self._changed.set()
        unreadable = any(cache.stale or cache.state in _UNREADABLE for cache in self._declared)
        self._pause(unreadable or not self._feeding)

    def _add_low(self, key: Key, cause: str) -> None:
        if self.queue.pending(key) is None:
            self._causes[key] = cause
        self.queue.add(key, True)

    def _decode(self, entry: Entry) -> Any:
        return self.own.decode(self.controller.kind, entry)

    def _is_wanted(self, old: Entry | None, new: Entry) -> bool:
        if self._when is None:
            return True
        try:
            return bool(self._when(old, new))
        except Exception as error:
            # The reconcile reports an object that does not fit; a run too many is harmless.
            if not isinstance(error, DecodeError):
                self.log.failure("`when` failed", error, key=str(new.key))
            return True

    def _own_changed(self, old: Entry | None, new: Entry | None) -> None:
        if new is None:
            assert old is not None
            self.wake(old.key, self.own, old, None)
            self._deleted[old.key] = None
            if len(self._deleted) >= 2 * _REMEMBERED_DELETES:
                self._forget_oldest_deleted()
        elif old is new:
            self._add_low(new.key, "resync")
        else:
            if old is None:
                self._deleted.pop(new.key, None)
            if self._is_wanted(old, new):
                self.wake(new.key, self.own, old, new)

    def _forget_oldest_deleted(self) -> None:
        """A deleted key keeps its subscriptions, but under churn those must not pile up."""
        oldest = list(self._deleted)[:_REMEMBERED_DELETES]
        if not self.working and not self.stopped:  # A standby's queue is never drained.
            dropped = set(oldest)
            for pending in self.queue.take_pending():
                if pending.key not in dropped:
                    self.queue.restore(pending)
        for key in oldest:
            del self._deleted[key]
            if key not in self.running and self.queue.pending(key) is None:
                self._disown(key)

    def _other_changed(
        self, cache: Cache, keys_of: KeysOf, old: Entry | None, new: Entry | None
    ) -> None:
        if old is not new:
            for key in {key for entry in (old, new) if entry for key in keys_of(entry)}:
                self.wake(key, cache, old, new)

    def _owner_of(self, child: Entry) -> Iterable[Key]:
        owner, resource = child.owner, self.own.resource
        if owner is None:
            return ()
        entries = self.own.store.entries
        found = entries.get(Key(child.key.namespace, owner.name)) or entries.get(
            Key("", owner.name)
        )
        if found is None:
            return ()
        # A child of an earlier object of this name matters too: it may stand in the way.
        group = owner.api_version.rpartition("/")[0]
        same_kind = resource and (resource.gvk.group, resource.gvk.kind) == (group, owner.kind)
        return (found.key,) if same_kind or found.uid == owner.uid else ()

    def _mapped(self, cache: Cache, watch: Watch, entry: Entry) -> Iterable[Key]:
        namespaced = self.own.resource is None or self.own.resource.namespaced
        try:
            keys = watch.to_keys(cache.decode(watch.kind, entry))
            keys = [keys] if isinstance(keys, Key | str) else keys or ()
            return [as_key(key, entry.key.namespace if namespaced else "") for key in keys]
        except Exception as error:
            where = {"kind": cache.name, "object": str(entry.key)}
            self.log.error("`to_keys` failed", **where, error=describe(error))
            return ()

    def _disown(self, key: Hashable) -> None:
        """No cache would bring back a key that was fed by hand, should its shard become ours."""
        if self._causes.get(key) == "enqueue" and self.accepts and not self.accepts(key):
            self._unclaimed[key] = None
            if len(self._unclaimed) > _REMEMBERED_UNCLAIMED:
                del self._unclaimed[next(iter(self._unclaimed))]
        super()._disown(key)

    def _after_failure(self, run: Run, error: BaseException) -> None:
        super()._after_failure(run, error)
        entry = self.own.store.entries.get(run.key)
        if not isinstance(error, DecodeError) or entry is None or self.own.resource is None:
            return
        try:
            self._decode(entry)
        except DecodeError as misfit:  # And not some other object, or a garbled reply.
            gvk = self.own.resource.gvk
            metadata = {**entry.key._asdict(), "uid": entry.uid}
            obj = {"apiVersion": gvk.api_version, "kind": gvk.kind, "metadata": metadata}
            self.host.events.record(self.name, obj, "DecodeFailed", str(misfit), True)
