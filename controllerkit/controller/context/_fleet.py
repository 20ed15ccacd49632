"""The clusters other than its own, as one controller's runs see them.

A run that names a cluster is woken when that cluster joins, leaves, goes down or comes back. A run
that asks for all names is woken when any does.
"""

from typing import Any, cast

from controllerkit._tasks import Supervisor
from controllerkit.cluster import Cluster, Clusters
from controllerkit.controller._run import Run, Trigger
from controllerkit.controller.context._view import ClusterView
from controllerkit.controller.dependencies._topics import Topics
from controllerkit.errors import Unreachable

_ALL = "all"  # The topic of one cluster is its name in quotes, so no name can be taken for this.


class _Down:
    """Stands in for the view of a cluster that cannot be reached, so that every use raises."""

    def __init__(self, error: Unreachable) -> None:
        self._error = error

    def __getattr__(self, name: str) -> Any:
        raise Unreachable(str(self._error))


class FleetViews:
    """`home` is the view of the cluster in which the controller runs."""

    def __init__(self, clusters: Clusters, home: ClusterView) -> None:
        self.home, home.others = home, self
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
            raise RuntimeError(f'"{self.home.keys.name}" has stopped, so its `ctx` is unusable')
        cluster = self._clusters.hub
        if name is not None:
            self._subscribe(run, f'"{name}"')
            try:
                cluster = self._clusters.reach(name)
            except Unreachable as error:
                return cast(ClusterView, _Down(error))
        return self._views.get(name) or self._open(cluster)

    def views(self) -> list[ClusterView]:
        return [self.home, *self._views.values()]

    async def close(self) -> None:
        self._closed = True
        self._clusters.observers.pop(self._changed, None)
        await self._closing.close()
        for view in (*self._views.values(), *self._left):
            await view.close()

    def _open(self, cluster: Cluster) -> ClusterView:
        home = self.home
        view = self._views[cluster.name] = ClusterView(cluster, home.manager, home.keys, home.tasks)
        view.owns, view.others, view.has_name = home.owns, self, home.has_name
        view.has_finalizer, view.named_namespaces = home.has_finalizer, home.named_namespaces
        return view

    def _subscribe(self, run: Run, what: str) -> None:
        if not self._closed:
            self._clusters.observers[self._changed] = None
            self.home.keys.subscribe(run, self._readers, what)

    def _changed(self, name: str) -> None:
        view = self._views.get(name)
        if view is not None and view.cluster is not self._clusters.members.get(name):
            self._left.add(self._views.pop(name))
            self._closing.spawn(view, self._close_after_runs(view))
        for key in {*self._readers.readers_of(_ALL), *self._readers.readers_of(f'"{name}"')}:
            self.home.keys.add(key, Trigger.CLUSTER)

    async def _close_after_runs(self, view: ClusterView) -> None:
        await view.keys.wait_for_present_runs()
        for readers in view.readers.values():
            view.keys.unsubscribe_all(readers)
        await view.close()
        self._left.discard(view)
