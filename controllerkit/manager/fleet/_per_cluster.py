"""A controller that runs in each cluster of the fleet, as one runnable.

Every cluster has a runner of its own, with its own queue and workers, so none holds another back.
A runner starts once its cluster has answered and its predecessor there has ended. With shards, a
cluster counts as one key, and only the replica that holds it has a runner for it.
"""

import asyncio
import threading
from dataclasses import dataclass, field

from controllerkit._log import with_origin
from controllerkit._tasks import Supervisor, together
from controllerkit.cluster import Cluster, ClusterId, Clusters
from controllerkit.controller import (
    Controller,
    Inbox,
    KeyFilter,
    ManagerView,
    Phase,
    Receiver,
    Runner,
    Runtime,
    Status,
    inbox_of,
    release_finalizers,
)
from controllerkit.errors import Error
from controllerkit.manager._runnable import OtherWork
from controllerkit.manager._service import current_work
from controllerkit.objects import Key
from controllerkit.watch import State

_RETRY_SECONDS = 2.0


@dataclass(eq=False)
class _ClusterRunner:
    """A runner in one cluster. `drained` is set once it is leaving and needs the client no more."""

    name: str
    cluster: Cluster
    runner: Runner
    leaving: bool = False
    drained: asyncio.Event = field(default_factory=asyncio.Event)


class PerCluster:
    shardable = True

    def __init__(
        self,
        controller: Controller,
        manager: ManagerView,
        runtime: Runtime,
        clusters: Clusters,
        registry: "dict[PerCluster, None]",
        drain_timeout: float,
    ) -> None:
        self.name = controller.name
        self.needs_lease = controller.needs_lease
        self.phase = Phase.NEW
        self._controller = controller
        self._manager = manager
        self._runtime = runtime
        self._clusters = clusters
        self._registry = registry
        self._drain_timeout = drain_timeout
        self._accepts: KeyFilter | None = None
        self._placed: dict[str, _ClusterRunner] = {}
        self._last_run_in: dict[str, Cluster] = {}
        # The keys that waited when a name got another client, with the cluster that they are of.
        self._set_aside: dict[str, tuple[ClusterId, Inbox]] = {}
        self._suspended: set[Cluster] = set()
        self._starting: Supervisor[_ClusterRunner] = Supervisor()
        self._leaving: Supervisor[_ClusterRunner] = Supervisor()
        # Keys go to each cluster's own inbox. The controller's main inbox gets a receiver that does
        # nothing, which marks it as running so that it cannot be started twice.
        loop, ignore = asyncio.get_running_loop(), lambda *_: None
        self._receiver = Receiver(threading.get_ident(), loop, ignore, ignore, ignore)
        inbox_of(controller).attach(self._receiver, self.name)

    @property
    def busy(self) -> bool:
        return any(runner.busy for runner in self.runners())

    @property
    def changing(self) -> bool:
        return bool(self._leaving)

    def status(self) -> Status:
        """Only the phase. Health shows a failure under its cluster, and the manager stays ready."""
        return Status(State.RUNNING if self.phase is Phase.WORKING else State.STARTING)

    def runners(self) -> list[Runner]:
        return [placed.runner for placed in self._placed.values()]

    async def prepare(self, accepts: KeyFilter | None, *, tolerant: bool) -> None:
        self._accepts = accepts
        self._registry[self] = self._clusters.observers[self._update] = None
        for name in self._clusters.names():
            self._update(name)

    async def open(self) -> None:
        pass

    def begin(self) -> None:
        if self.phase is Phase.NEW:
            self.phase = Phase.WORKING
            for runner in self.runners():
                runner.begin()

    async def gain(self, among: KeyFilter) -> None:
        for name in self._clusters.names():
            if among(Key("", name)):
                if (placed := self._placed.get(name)) is not None and not placed.leaving:
                    await placed.runner.gain(lambda key: True)
                self._update(name)

    def halt(self) -> None:
        self.phase = Phase.HALTED
        for runner in self.runners():
            runner.halt()

    def abort(self) -> None:
        self.phase = Phase.HALTED
        for runner in self.runners():
            runner.abort()

    async def drain(
        self, timeout: float, among: KeyFilter | None = None, *, spare: bool = False
    ) -> None:
        moving = [p for name, p in self._placed.items() if among is None or among(Key("", name))]
        if self.phase is Phase.HALTED:
            await together(placed.runner.drain(timeout, spare=spare) for placed in moving)
            return
        for placed in moving:
            self._retire(placed)
        for placed in moving:
            await placed.drained.wait()

    async def stop(self, timeout: float) -> None:
        await self._starting.close()
        await together(runner.stop(timeout) for runner in self.runners())
        inbox_of(self._controller).detach(self._receiver, ())

    async def close(self) -> None:
        self._clusters.observers.pop(self._update, None)
        self._registry.pop(self, None)
        await self._leaving.close()
        await together(runner.close() for runner in self.runners())

    async def wait_until_drained(self, cluster: Cluster) -> None:
        """Wait until no run needs this cluster, which has left."""
        for placed in list(self._placed.values()):
            if placed.cluster is cluster and placed.leaving:
                await placed.drained.wait()

    async def suspend(self, cluster: Cluster) -> None:
        """Run in this cluster no more, until `resume`."""
        self._suspended.add(cluster)
        self._update(cluster.name or "")
        await self.wait_until_drained(cluster)

    def resume(self, cluster: Cluster) -> None:
        self._suspended.discard(cluster)
        self._update(cluster.name or "")

    async def release_finalizers(self, cluster: Cluster) -> None:
        """Remove our finalizers, if this replica holds the cluster. The writes are fenced."""
        if self.phase is Phase.WORKING and self._is_ours(cluster.name or ""):
            current_work.set(
                OtherWork(self.needs_lease, self.shardable, Key("", cluster.name or ""))
            )
            await release_finalizers(self._controller, cluster, self._manager.client.namespace)

    def _is_ours(self, name: str) -> bool:
        return self._accepts is None or self._accepts(Key("", name))

    def _update(self, name: str) -> None:
        """Start or stop the runner of one cluster, as that cluster's state calls for."""
        cluster, placed = self._clusters.members.get(name), self._placed.get(name)
        self._set_keys_aside(name, cluster)
        if self.phase is Phase.HALTED:
            return
        if cluster in self._suspended or not self._is_ours(name):
            cluster = None
        if placed is not None and placed.cluster is not cluster:
            self._retire(placed)
        elif placed is not None:
            placed.runner.cluster_changed()
        elif cluster is not None and cluster.state is State.RUNNING:
            self._place(name, cluster)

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
        runner = Runner(self._controller, self._manager, self._clusters, cluster, self._runtime)
        placed = self._placed[name] = _ClusterRunner(name, cluster, runner)
        self._starting.spawn(placed, self._start(placed))
        if self.phase is Phase.WORKING:
            runner.begin()  # Its workers are paused until its caches are synced.

    async def _start(self, placed: _ClusterRunner) -> None:
        accepts = self._accepts and (lambda key: self._is_ours(placed.name))
        with with_origin(placed.cluster.origin):
            try:
                await placed.runner.prepare(accepts, tolerant=True)
            except Error as error:
                placed.runner.keys.log.warning("cannot start; still trying", error=str(error))
                await asyncio.sleep(_RETRY_SECONDS)
                self._retire(placed)

    def _retire(self, placed: _ClusterRunner) -> None:
        if not placed.leaving and self.phase is not Phase.HALTED:
            placed.leaving = True
            placed.runner.halt()
            task = self._leaving.spawn(placed, self._drain_and_close(placed))
            task.add_done_callback(lambda _: placed.drained.set())
        elif not placed.leaving:
            placed.drained.set()

    async def _drain_and_close(self, placed: _ClusterRunner) -> None:
        runner = placed.runner
        with with_origin(placed.cluster.origin):
            await self._starting.stop(placed)
            await runner.drain(self._drain_timeout, spare=True)
            await runner.stop(self._drain_timeout)
            self._runtime.finished_tasks.pop(runner.handover_id, None)  # They hold the old client.
            placed.drained.set()
            await runner.wait_idle()
            await runner.close()
        del self._placed[placed.name]
        self._update(placed.name)
