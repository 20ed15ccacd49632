"""What the runs of one controller share, and the clusters as they see them.

A run that names a cluster is woken when that cluster joins, leaves, goes down or comes back. A run
that asks for all names is woken when any does.
"""

import asyncio
from typing import Any, cast

from controllerkit._tasks import Supervisor
from controllerkit.cluster import Cluster, Clusters
from controllerkit.controller.context.cluster_view import ClusterView
from controllerkit.controller.controller import Controller
from controllerkit.controller.field_manager import field_manager_of
from controllerkit.controller.host import ManagerView
from controllerkit.controller.loop.declared import DeclaredCaches
from controllerkit.controller.loop.key_table import KeyTable
from controllerkit.controller.loop.run import Run, Trigger
from controllerkit.controller.loop.subscriptions import Topics
from controllerkit.controller.reconciler import Reconciler
from controllerkit.controller.tasks.task_table import Tasks
from controllerkit.errors import Unreachable

_ALL = "all"  # The topic of one cluster is its name in quotes, so no name can be taken for this.


class _Down:
    """Stands in for the view of a cluster that cannot be reached, so that every use raises."""

    def __init__(self, error: Unreachable) -> None:
        self._error = error

    def __getattr__(self, name: str) -> Any:
        raise Unreachable(str(self._error))


class ControllerView:
    """`home` is the view of the cluster in which the controller runs, and has its `caches`."""

    def __init__(
        self,
        reconciler: Reconciler[Any],
        manager: ManagerView,
        keys: KeyTable,
        tasks: Tasks,
        clusters: Clusters,
        cluster: Cluster,
        caches: DeclaredCaches | None,
    ) -> None:
        declared = reconciler if isinstance(reconciler, Controller) else None
        options = (declared.options, *(w.options for w in declared.watches)) if declared else ()
        self.manager = manager
        self.keys = keys
        self.tasks = tasks
        self.field_manager = field_manager_of(manager.name, reconciler.name)
        # The field manager from before its manager had a name, if it has one now.
        former = field_manager_of("controllerkit", reconciler.name)
        self.former_field_manager = None if former == self.field_manager else former
        self.owns = declared.owns if declared else ()
        finalizer = declared.finalizer if declared else None
        self.finalizers = (finalizer.name, *finalizer.replaces) if finalizer else ()
        # Whether the manager or the controller was given one.
        self.has_name = manager.has_name or not (declared and declared._has_default_name)
        self.named_namespaces = frozenset(o.namespace for o in options if o and o.namespace)
        self.conditions: set[str] = set()  # Those that blocks have kept on the keys' own objects.
        self.long_lists = asyncio.Lock()  # Long lists are decoded one at a time.
        self.home = ClusterView(self, cluster, caches)
        self._clusters = clusters
        self._views: dict[str | None, ClusterView] = {}
        self._readers = Topics("clusters")
        self._closing: Supervisor[ClusterView] = Supervisor()
        self._left: set[ClusterView] = set()
        self._closed = False

    def names(self, run: Run) -> list[str]:
        self._subscribe(run, _ALL)
        return self._clusters.names()

    def view(self, run: Run, name: str | None) -> ClusterView:
        """The view of a member, or of the hub for `None`."""
        if self._closed:
            raise RuntimeError(f'"{self.keys.name}" has stopped, so its `ctx` is unusable')
        cluster = self._clusters.hub
        if name is not None:
            self._subscribe(run, f'"{name}"')
            try:
                cluster = self._clusters.reach(name)
            except Unreachable as error:
                return cast(ClusterView, _Down(error))
        if name not in self._views:
            self._views[name] = ClusterView(self, cluster, None)
        return self._views[name]

    def views(self) -> list[ClusterView]:
        return [self.home, *self._views.values()]

    async def close(self) -> None:
        self._closed = True
        self._clusters.observers.pop(self._changed, None)
        await self._closing.close()
        for view in (*self._views.values(), *self._left, self.home):
            await view.close()

    def _subscribe(self, run: Run, what: str) -> None:
        if not self._closed:
            self._clusters.observers[self._changed] = None
            self.keys.subscribe(run, self._readers, what)

    def _changed(self, name: str) -> None:
        view = self._views.get(name)
        if view is not None and view.cluster is not self._clusters.members.get(name):
            self._left.add(self._views.pop(name))
            self._closing.spawn(view, self._close_after_runs(view))
        for key in {*self._readers.readers_of(_ALL), *self._readers.readers_of(f'"{name}"')}:
            self.keys.add(key, Trigger.CLUSTER)

    async def _close_after_runs(self, view: ClusterView) -> None:
        await view.keys.wait_for_present_runs()
        for readers in view.readers.values():
            view.keys.unsubscribe_all(readers)
        await view.close()
        self._left.discard(view)
