"""The wrapper that sends a terminating object to `cleanup`, and the others to `reconcile`.

That holds whatever `when` says, and also for an object that has left the controller's selector or
the manager's namespaces but still has the finalizer of this installation.
"""

from typing import Any

from controllerkit._tasks import for_each
from controllerkit.cluster import Cluster
from controllerkit.controller.context.cluster_view import ClusterView
from controllerkit.controller.context.context import Context
from controllerkit.controller.context.owners import OwnerGone
from controllerkit.controller.context.run_view import RunView
from controllerkit.controller.controller import Controller
from controllerkit.controller.field_manager import field_manager_of
from controllerkit.controller.finalizers.finalized import FinalizedObjects
from controllerkit.controller.finalizers.finalizer import Finalizer, holds, set_finalizer
from controllerkit.controller.finalizers.installation import Installation
from controllerkit.controller.finalizers.vanished import VanishedObjects
from controllerkit.controller.loop.calling import adapt
from controllerkit.controller.loop.run import Run
from controllerkit.controller.loop.workers import Callback
from controllerkit.errors import Forbidden, KindNotServed
from controllerkit.objects import Key, Kind
from controllerkit.watch import Cache, Entry, relist


class Finalizing:
    def __init__(
        self,
        reconcile: Callback,
        finalizer: Finalizer,
        finalized: FinalizedObjects,
        view: ClusterView,
        kind: Kind,
        own: Cache,
    ) -> None:
        self._reconcile = reconcile
        self._finalizer = finalizer
        self._cleanup = adapt(finalizer.cleanup)
        self._finalized = finalized
        self._kind = kind
        self._own = own
        self._view = view

    async def call(self, key: Key) -> Any:
        finalized, finalizer, view = self._finalized, self._finalizer, self._view
        own, cluster = self._own, view.cluster
        await cluster.make_current(own, key.namespace, key.name, in_run=True)
        if (vanished := finalized.vanished.first(key)) is not None:
            return await self._clean_up_after(vanished, finalized.vanished)
        entry = own.get(key)
        selected = entry is not None
        left_behind = finalized.unselected.find(key) if entry is None else None
        if left_behind is not None:
            # The controller's own watch may lag behind the one that found this object. Bring it up
            # to date now, or an older event would cause a reconcile after the clean-up has begun.
            await cluster.caches.writers[own].refresh(key)
            selected, entry = own.get(key) is not None, own.get(key) or left_behind
        if entry is None or (not entry.terminating and finalized.is_claimed(entry)):
            return await self._reconcile(key)
        client = view.client
        resource = own.resource or await view.client.resolve(self._kind)
        if not entry.terminating:
            if await set_finalizer(client, resource, finalizer, entry, finalized.installation):
                finalized.note_claim(entry)
                return await self._reconcile(key)
            return None  # The object is being deleted. The watch will report that and wake the key.
        run = view.keys.running[key]
        run.cleaning = True
        if holds(finalizer, entry, selected) and not (selected and own.whole):
            data = await client.raw.get(resource, key)
            entry = None if data is None else cluster.uncached_entry(data)
        if entry is None or not entry.terminating or not holds(finalizer, entry, selected):
            return None
        result, is_done = await self._clean_up(run, entry)
        if is_done:
            latest = own.get(key)
            entry = latest if latest and latest.uid == entry.uid else entry
            await set_finalizer(client, resource, finalizer, entry, None)
            view.keys.drop_tasks(key)
        return result

    async def _clean_up(self, run: Run, entry: Entry) -> tuple[Any, bool]:
        """Call `cleanup`. Return its result, and whether it has nothing left to do."""
        tasks, view = self._view.tasks.begin_cleanup(run), RunView(self._view, run)
        view.note_read((entry,))
        result = await self._cleanup(self._own.decode(self._kind, entry), Context(view))
        return result, result is None and not tasks.unfinished

    async def _clean_up_after(self, last: Entry, vanished: VanishedObjects) -> Any:
        """A new object of the same name waits for this, as it would have for the finalizer."""
        run = self._view.keys.running[last.key]
        run.cleaning = True
        try:
            result, is_done = await self._clean_up(run, last)
        except OwnerGone as error:
            event = "the cleanup of an object that vanished cannot make children for it"
            self._view.keys.log.error(event, key=str(last.key), error=str(error))
            result, is_done = None, True
        if is_done:
            self._view.keys.drop_tasks(last.key)
            vanished.done(last.key)
        return result


async def release_finalizers(controller: Controller, cluster: Cluster, home: str) -> None:
    """Take this installation's finalizer off every object in the cluster, without any clean-up.

    `home` is the operator's own namespace.
    """
    if (finalizer := controller.finalizer) is None:
        return
    client, pool = cluster.client, cluster.caches
    try:
        resource = await client.resolve(controller.kind)
    except KindNotServed:
        return

    field_manager = field_manager_of(cluster.manager, controller.name)
    objects = await pool.options_for(controller.kind, controller.options)
    installation = Installation(finalizer.name, field_manager, home, objects, pool)

    async def release(entry: Entry) -> None:
        if installation.may_own(entry):
            await set_finalizer(client, resource, finalizer, entry, None)

    async def release_in(namespace: str | None) -> None:
        cache = await pool.acquire_outside(resource.gvk, namespace)
        try:
            await cluster.guard(cluster.caches.wait_synced(cache, cluster.sync_timeout))
            await cluster.guard(relist(cache))  # A cache that others hold already may be behind.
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
