"""A controller with a finalizer: a terminating object goes to `cleanup`, not to `reconcile`.

That holds whatever `when` says, and also for a stray: an object that has left the controller's
selector and still has its finalizer.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from controllerkit._tasks import call
from controllerkit.controller._context import Context
from controllerkit.controller._finalizers import Finalizer, holds, set_finalizer
from controllerkit.controller._host import Host
from controllerkit.controller._reads import fetch, is_whole, make_current
from controllerkit.controller._watching import ControllerRunner
from controllerkit.objects import Key, ListOptions
from controllerkit.watch import Cache, Entry

if TYPE_CHECKING:
    from controllerkit.controller._controller import Controller


class FinalizingRunner(ControllerRunner):
    def __init__(self, controller: "Controller", host: Host, finalizer: Finalizer) -> None:
        super().__init__(controller, host)
        self._finalizer = finalizer
        self._strays: Cache | None = None  # The metadata of all objects, selected or not.
        self._call = self._reconcile_or_finalize

    async def _acquire_all(self) -> None:
        await super()._acquire_all()
        if self.own.narrowed:
            options = ListOptions(namespace=self.own.options.namespace)
            cache = await self.host.pool.acquire(self.controller.kind, options, headers=True)
            self._strays = self._hold(cache)
            self._others.append((cache, self._key_if_stray))

    def _key_if_stray(self, entry: Entry) -> Iterable[Key]:
        assert self._strays is not None
        key = entry.key
        if key in self.own.store.entries or self._strays.store.entries.get(key) is not entry:
            return ()
        return (key,) if self._is_stray(entry) else ()

    def _is_stray(self, entry: Entry) -> bool:
        return entry.terminating and holds(self._finalizer, entry, selected=False)

    def _is_wanted(self, old: Entry | None, new: Entry) -> bool:
        return new.terminating or super()._is_wanted(old, new)

    async def _reconcile_or_finalize(self, key: Key) -> Any:
        own, finalizer = self.own, self._finalizer
        await make_current(self.host.pool, own)
        entry = own.store.entries.get(key)
        selected = entry is not None
        if entry is None and self._strays is not None:
            stray = self._strays.store.entries.get(key)
            if stray is not None and self._is_stray(stray):
                # Our own watch may lag, and must not bring a live state after the clean-up began.
                await self.host.pool.writer(own).refresh(key)
                selected = key in own.store.entries
                entry = own.store.entries.get(key, stray)
        if entry is None:
            return await self._reconcile_key(key)
        resource = own.resource or await self.client.resolve(self.controller.kind)
        if not entry.terminating:
            if await set_finalizer(self.client, resource, finalizer, entry, present=True):
                return await self._reconcile_key(key)
            return None  # It is on its way out, and the watch will say so.
        ctx = Context(self, self._begin_tracking(key))
        if holds(finalizer, entry, selected=selected) and not (selected and is_whole(own)):
            entry = await fetch(self.client, own, key, self.host.manager.name)
        if entry is None or not entry.terminating or not holds(finalizer, entry, selected=selected):
            return None
        result = await call(finalizer.cleanup, self._decode(entry), ctx)
        if result is None:
            latest = own.store.entries.get(key)
            entry = latest if latest and latest.uid == entry.uid else entry
            await set_finalizer(self.client, resource, finalizer, entry, present=False)
        return result
