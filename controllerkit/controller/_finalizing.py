"""The wrapper that sends a terminating object to `cleanup`, and the others to `reconcile`.

That holds whatever `when` says, and also for an object that has left the controller's selector or
the manager's namespaces but still has the finalizer.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from controllerkit._tasks import call, for_each
from controllerkit.client import Client, Write
from controllerkit.cluster import Cluster
from controllerkit.controller._callbacks import is_async, refusing_dropped_calls
from controllerkit.controller._controller import Controller
from controllerkit.controller._finalizer import Finalizer, holds, is_in_place, set_finalizer
from controllerkit.controller._sources import Sources
from controllerkit.controller._workers import Callback
from controllerkit.controller.context._context import Context
from controllerkit.controller.context._sync import with_sync_context
from controllerkit.controller.context._view import ClusterView, RunView
from controllerkit.errors import Forbidden, KindNotServed
from controllerkit.objects import Key
from controllerkit.watch import Entry


class Finalizing:
    def __init__(
        self, reconcile: Callback, finalizer: Finalizer, sources: Sources, view: ClusterView
    ) -> None:
        self._reconcile = reconcile
        self._finalizer = finalizer
        self._cleanup: Callable[..., Any] = finalizer.cleanup
        if finalizer.blocking:
            self._cleanup = with_sync_context(finalizer.cleanup)
        elif not is_async(finalizer.cleanup):
            self._cleanup = refusing_dropped_calls(finalizer.cleanup)
        self._sources = sources
        self._view = view

    async def call(self, key: Key) -> Any:
        sources, finalizer, view = self._sources, self._finalizer, self._view
        own, cluster = sources.own, view.cluster
        await cluster.make_current(own, key.namespace)
        entry = own.get(key)
        selected = entry is not None
        left_behind = sources.unselected.find(key) if entry is None and sources.unselected else None
        if left_behind is not None:
            # The controller's own watch may lag behind the one that found this object. Bring it up
            # to date now, or an older event would cause a reconcile after the clean-up has begun.
            await cluster.caches.writer(own).refresh(key)
            selected, entry = own.get(key) is not None, own.get(key) or left_behind
        if entry is None or (not entry.terminating and is_in_place(finalizer, entry)):
            return await self._reconcile(key)
        client = self._client()
        resource = own.resource or await view.client.resolve(sources.controller.kind)
        if not entry.terminating:
            if await set_finalizer(client, resource, finalizer, entry, present=True):
                return await self._reconcile(key)
            return None  # The object is being deleted. The watch will report that and wake the key.
        run = view.tracker.begin(key)
        run.cleaning = True
        ctx = Context(RunView(view, run))
        if holds(finalizer, entry, selected) and not (selected and own.whole):
            data = await client.raw.get(resource, key)
            entry = None if data is None else cluster.uncached_entry(data)
        if entry is None or not entry.terminating or not holds(finalizer, entry, selected):
            return None
        tasks = view.tracker.tasks.begin_cleanup(run)
        result = await call(self._cleanup, sources.decode(entry), ctx)
        if result is None and not tasks.unfinished:
            latest = own.get(key)
            entry = latest if latest and latest.uid == entry.uid else entry
            await set_finalizer(client, resource, finalizer, entry, present=False)
            view.tracker.tasks.forget(key)
        return result

    def _client(self) -> Client:
        """The client for the object's own cluster, which a user's informer may have chosen."""
        view = self._view
        if (foreign := view.foreign_client()) is None:
            return view.client
        return foreign.view(hooks=_FenceOnly(view.cluster), field_manager=view.field_manager)


class _FenceOnly(NamedTuple):
    """Fences writes to another server, and keeps them out of this cluster's caches."""

    cluster: Cluster

    def before_write(self, write: Write) -> None:
        self.cluster.before_write(write)

    async def after_write(self, write: Write, reply: bytes | None) -> None:
        pass


async def release_finalizers(controller: Controller, cluster: Cluster) -> None:
    """Take the controller's finalizer off every object in the cluster, without any clean-up."""
    if (finalizer := controller.finalizer) is None:
        return
    client, pool = cluster.client, cluster.caches
    try:
        resource = await client.resolve(controller.kind)
    except KindNotServed:
        return

    async def release(entry: Entry) -> None:
        await set_finalizer(client, resource, finalizer, entry, present=False)

    async def release_in(namespace: str | None) -> None:
        cache = await pool.acquire_outside(resource.gvk, namespace)
        try:
            await cluster.guard(cache.wait_synced(cluster.sync_timeout))
            await cluster.guard(cache.relist())  # A cache that others hold already may be behind.
            await for_each([e for e in cache.entries() if holds(finalizer, e, False)], release)
        finally:
            await pool.release(cache)

    only = controller.options.namespace if controller.options else None
    if only or (pool.namespaces is not None and not pool.dynamic and resource.namespaced):
        await for_each([only] if only else pool.namespaces or (), release_in)
        return
    try:
        await release_in(None)
    except Forbidden:
        if pool.namespaces is None or not resource.namespaced:
            raise
        await for_each(pool.namespaces, release_in)
