"""Keeps a member of the group running for one controller in each cluster of the fleet.

Each has its own queue and workers, so no cluster holds another back. It starts once its cluster has
answered and its predecessor there has ended. With shards, a cluster counts as one key, and only the
replica that holds it has a member for it.
"""

import asyncio

from controllerkit._log import log
from controllerkit._tasks import Supervisor
from controllerkit.cluster import Cluster, ClusterId, Clusters
from controllerkit.controller import (
    Controller,
    Inbox,
    KeyFilter,
    Runtime,
    Status,
    release_finalizers,
)
from controllerkit.errors import Error
from controllerkit.manager.group import GroupMember, RunnableGroup
from controllerkit.manager.service import current_work
from controllerkit.objects import Key
from controllerkit.watch import State

_RETRY_SECONDS = 2.0


class PerCluster:
    """The runnable of `member`. It runs none of the user's code itself."""

    busy = False

    def __init__(
        self,
        member: GroupMember,
        group: RunnableGroup,
        clusters: Clusters,
        runtime: Runtime,
        accepts: KeyFilter | None,
    ) -> None:
        self._controller: Controller = member.given
        self._member = member
        self._group = group
        self._clusters = clusters
        self._runtime = runtime
        self._accepts = accepts
        self._working = False
        self._placed: dict[str, GroupMember] = {}
        self._last_run_in: dict[str, Cluster] = {}
        # The keys that waited when a name got another client, with the cluster that they are of.
        self._set_aside: dict[str, tuple[ClusterId, Inbox]] = {}
        self._suspended: set[Cluster] = set()
        self._starting: Supervisor[GroupMember] = Supervisor()
        self._controller._inbox.reserve(member.name)

    def status(self) -> Status:
        """Health shows a failure under its cluster, and the manager stays ready."""
        return Status(State.RUNNING if self._working else State.STARTING)

    async def sync(self, *, tolerant: bool) -> None:
        """This waits for no cluster."""
        self._clusters.observers[self._update] = None
        await self.gain(lambda key: True)

    def begin(self) -> None:
        self._working = True
        for placed in self._placed.values():
            self._group.begin(placed)

    async def gain(self, among: KeyFilter) -> None:
        for name in self._clusters.names():
            if among(Key("", name)):
                self._update(name)

    def abort(self) -> None:
        self._working = False

    async def stop(self, timeout: float) -> None:
        self.abort()
        self._clusters.observers.pop(self._update, None)
        await self._starting.close()
        self._controller._inbox.release()

    def suspend(self, cluster: Cluster) -> None:
        """Run in this cluster no more, until `resume`."""
        self._suspended.add(cluster)
        self._update(cluster.name or "")

    def resume(self, cluster: Cluster) -> None:
        self._suspended.discard(cluster)
        self._update(cluster.name or "")

    async def release_finalizers(self, cluster: Cluster) -> None:
        """Remove our finalizers, if this replica holds the cluster. The writes are fenced."""
        name, home = cluster.name or "", self._clusters.hub.client.namespace
        if self._working and self._group.is_active(self._member) and self._is_ours(name):
            current_work.set(self._member.work._replace(shard_key=Key("", name)))
            await release_finalizers(self._controller, cluster, home)

    def _is_ours(self, name: str) -> bool:
        return self._accepts is None or self._accepts(Key("", name))

    def _update(self, name: str) -> None:
        """Add or dismiss the member for one cluster, as that cluster's state calls for."""
        cluster, placed = self._clusters.members.get(name), self._placed.get(name)
        self._set_keys_aside(name, cluster)
        if not self._group.is_active(self._member):
            return
        if cluster in self._suspended or not self._is_ours(name):
            cluster = None
        if placed is None:
            if cluster is not None and cluster.state is State.RUNNING:
                self._place(name, cluster)
        elif placed.cluster is not cluster:
            self._group.dismiss([placed])
        elif placed.runner is not None:
            placed.runner.cluster_changed()

    def _set_keys_aside(self, name: str, cluster: Cluster | None) -> None:
        """In another cluster, the key of an object that is not there would read as a deletion."""
        inboxes, last = self._controller._cluster_inboxes, self._last_run_in.get(name)
        if cluster is None:
            for by_name in (inboxes, self._last_run_in, self._set_aside):
                by_name.pop(name, None)
        elif last is not None and last is not cluster:
            self._set_aside[name] = self._last_run_in.pop(name).id, inboxes.pop(name, Inbox())

    def _place(self, name: str, cluster: Cluster) -> None:
        self._last_run_in[name] = cluster
        if (aside := self._set_aside.pop(name, None)) and aside[0].matches(cluster.id):
            self._controller._inbox_for(name).take_over(aside[1])
        placed = self._placed[name] = self._group.add_in_cluster(self._member, cluster, self._ended)
        self._starting.spawn(placed, self._start(placed))

    async def _start(self, placed: GroupMember) -> None:
        try:
            await self._group.prepare(placed, tolerant=True)
        except Error as error:
            if self._group.is_active(placed):
                with placed.logging():
                    log.warning(
                        "cannot start; still trying", controller=placed.name, error=str(error)
                    )
                await asyncio.sleep(_RETRY_SECONDS)
                self._group.dismiss([placed])
        else:
            if self._working:
                self._group.begin(placed)

    def _ended(self, placed: GroupMember) -> None:
        assert placed.cluster is not None and placed.cluster.name is not None
        self._starting.cancel(placed)
        del self._placed[placed.cluster.name]
        if self._group.is_active(self._member):
            if placed.runner is not None:  # Its finished tasks hold the old client.
                self._runtime.finished_tasks.pop(placed.runner.handover_id, None)
            self._update(placed.cluster.name)
