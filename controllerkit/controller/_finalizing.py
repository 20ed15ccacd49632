"""The wrapper that sends a terminating object to `cleanup`, and the others to `reconcile`.

That holds whatever `when` says, and also for a stray: an object that has left the controller's
selector and still has its finalizer.
"""

from typing import Any

from controllerkit._tasks import call
from controllerkit.controller._finalizer import Finalizer, holds, set_finalizer
from controllerkit.controller._sources import Sources
from controllerkit.controller._workers import Callback
from controllerkit.controller.context._context import Context
from controllerkit.controller.context._sync import with_sync_context
from controllerkit.controller.context._view import ClusterView, RunView
from controllerkit.objects import Key


class Finalizing:
    def __init__(
        self, reconcile: Callback, finalizer: Finalizer, sources: Sources, view: ClusterView
    ) -> None:
        self._reconcile = reconcile
        self._finalizer = finalizer
        cleanup = finalizer.cleanup
        self._cleanup = with_sync_context(cleanup) if finalizer.blocking else cleanup
        self._sources = sources
        self._view = view

    async def call(self, key: Key) -> Any:
        sources, finalizer, view = self._sources, self._finalizer, self._view
        own, cluster = sources.own, view.cluster
        await cluster.make_current(own)
        entry = own.get(key)
        selected = entry is not None
        stray = sources.strays.get(key) if entry is None and sources.strays else None
        if stray is not None and sources.is_stray(stray):
            # Our own watch may lag, and must not bring a live state after the clean-up began.
            await cluster.caches.writer(own).refresh(key)
            selected, entry = own.get(key) is not None, own.get(key) or stray
        if entry is None:
            return await self._reconcile(key)
        resource = own.resource or await view.client.resolve(sources.controller.kind)
        if not entry.terminating:
            if await set_finalizer(view.client, resource, finalizer, entry, present=True):
                return await self._reconcile(key)
            return None  # It is being deleted, and the watch will say so.
        run = view.tracker.begin(key)
        run.cleaning = True
        ctx = Context(RunView(view, run))
        if holds(finalizer, entry, selected) and not (selected and own.whole):
            entry = await cluster.fetch(own, key)
        if entry is None or not entry.terminating or not holds(finalizer, entry, selected):
            return None
        tasks = view.tracker.tasks.begin_cleanup(run)
        result = await call(self._cleanup, sources.decode(entry), ctx)
        if result is None and not tasks.unfinished:
            latest = own.get(key)
            entry = latest if latest and latest.uid == entry.uid else entry
            await set_finalizer(view.client, resource, finalizer, entry, present=False)
            view.tracker.tasks.forget(key)
        return result
