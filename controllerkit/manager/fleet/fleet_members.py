"""Clusters join and leave the fleet.

Each client gets a `Cluster` of its own, so nothing that was cached through one is served for the
next. Joining never waits, and a cluster's controllers are drained before its client is closed.
"""

from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from controllerkit._signal import Signal
from controllerkit._tasks import Supervisor, together
from controllerkit.client import Client
from controllerkit.cluster import Cluster, Clusters
from controllerkit.manager.fleet.cluster_secrets import ClusterSecrets
from controllerkit.manager.fleet.fleet import Fleet
from controllerkit.manager.fleet.per_cluster import PerCluster
from controllerkit.manager.group import RunnableGroup, Stage
from controllerkit.watch import State

_FIRST_ANSWER_SECONDS = 1.0

Operate = Callable[[Coroutine[Any, Any, None]], Awaitable[None]]


class Members:
    """`connect` makes a member's `Cluster`, and `operate` runs work as a task of the manager's."""

    def __init__(
        self,
        fleet: Fleet,
        clusters: Clusters,
        group: RunnableGroup,
        connect: Callable[[Client, str, Callable[[], None]], Cluster],
        operate: Operate,
    ) -> None:
        self._group = group
        self._fleet = fleet
        self._clusters = clusters
        self._connect = connect
        self._operate = operate
        self._secrets: ClusterSecrets | None = None
        self._changed = Signal()
        self._leaving: dict[Cluster, None] = {}
        self._tasks: Supervisor[Cluster] = Supervisor()

    @property
    def changing(self) -> bool:
        """Whether a cluster is leaving, or a controller is being added to one or taken from it."""
        return bool(self._leaving) or any(
            each.stage is Stage.LEAVING or (not each.runner and each.cluster.state is State.RUNNING)
            for each in self._group.members()
            if each.cluster is not None
        )

    async def open(self) -> None:
        fleet, hub = self._fleet, self._clusters.hub
        if fleet._membership is not None:
            raise RuntimeError("this fleet belongs to another running manager; give each its own")
        fleet._membership = self
        for name, client in fleet._clients.items():
            self._join(name, client)
        if fleet.secrets is not None:
            self._secrets = ClusterSecrets(
                hub, fleet.secrets, fleet.allow_proxy, fleet._clients, self._join
            )
            await self._secrets.start()
        # Wait briefly for the members' first answers. Otherwise the first runs after a restart
        # would report every cluster as down.
        members = self._clusters.members.values()
        await self._changed.until(
            lambda: all(each.state is not State.STARTING for each in members), _FIRST_ANSWER_SECONDS
        )

    async def close(self) -> None:
        if self._fleet._membership is self:
            self._fleet._membership = None
        if self._secrets is not None:
            self._secrets.stop()
        members = self._clusters.members
        await self._tasks.close()
        everyone = [*members.values(), *self._leaving]
        members.clear()
        await together(cluster.close() for cluster in everyone)

    def put(self, name: str, client: Client) -> None:
        self._refuse_if_from_secret(name)
        self._join(name, client)

    async def remove(self, name: str, release: bool) -> None:
        self._refuse_if_from_secret(name)
        if (cluster := self._clusters.members.get(name)) is None:
            return
        if not release:
            self._take_out(name, cluster)  # At once, or it would undo a `put` that follows.
        await self._operate(self._remove(name, cluster, release))

    def _refuse_if_from_secret(self, name: str) -> None:
        if name not in self._fleet._clients and name in self._clusters.names():
            raise ValueError(f'the cluster "{name}" comes from a Secret; change or delete that')

    def _join(self, name: str, client: Client | str | None) -> None:
        """Give the cluster `name` a client, or the reason why it has none. `None` removes it."""
        clusters, cluster = self._clusters, None
        if isinstance(client, Client):
            cluster = self._connect(client, name, partial(self._state_changed, name))
            cluster.open()
        old = clusters.members.pop(name, None)
        clusters.refused.pop(name, None)
        if cluster is not None:
            clusters.members[name] = cluster
        elif isinstance(client, str):
            clusters.refused[name] = client
        if cluster is None or old is not None:
            clusters.announce(name)  # A new cluster is announced only after its first probe.
        if old is not None:
            self._leaving[old] = None
            self._tasks.spawn(old, self._drain_and_close(old))

    def _state_changed(self, name: str) -> None:
        """Start a member's watch of Namespaces once it answers, if a selector needs one.

        Left to the first read, a member that forbids the watch would count as healthy until then.
        """
        cluster = self._clusters.members.get(name)
        if cluster is not None and cluster.state is State.RUNNING:
            pool = cluster.caches
            if pool.selector is not None and pool.selector.cache not in pool:
                pool.adopt(pool.selector.cache)
        self._clusters.announce(name)
        self._changed.notify()

    async def _drain_and_close(self, cluster: Cluster) -> None:
        await self._group.wait_until_left(cluster)
        await cluster.close()
        del self._leaving[cluster]

    async def _remove(self, name: str, cluster: Cluster, release: bool) -> None:
        if release:
            runnables = (member.runnable for member in self._group.members())
            controllers = [each for each in runnables if isinstance(each, PerCluster)]
            try:
                for each in controllers:
                    each.suspend(cluster)
                await self._group.wait_until_left(cluster)
                await together(each.release_finalizers(cluster) for each in controllers)
                self._take_out(name, cluster)
            finally:
                for each in controllers:
                    each.resume(cluster)
        await self._tasks.wait(cluster)

    def _take_out(self, name: str, cluster: Cluster) -> None:
        if self._clusters.members.get(name) is cluster:
            self._fleet._clients.pop(name, None)
            self._join(name, None)
            if self._secrets is not None:
                self._secrets.name_freed(name)
