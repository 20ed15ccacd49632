"""The runner, which puts together the parts of a reconciler while it runs in one cluster.

Sources and the inbox add keys to the table. Workers take them and call the callback, inside its
wrappers. The outcomes decide what follows each run.
"""

import asyncio
import threading
from collections.abc import Hashable
from functools import partial
from typing import Any

from controllerkit._bounded import BoundedDict
from controllerkit._log import with_origin
from controllerkit._tasks import together
from controllerkit.cluster import Cluster, Clusters
from controllerkit.controller._callbacks import is_async
from controllerkit.controller._calling import adapt
from controllerkit.controller._controller import Controller
from controllerkit.controller._finalizing import Finalizing
from controllerkit.controller._host import ManagerView, Phase, Status, Work
from controllerkit.controller._inbox import Receiver
from controllerkit.controller._keys import KeyTable
from controllerkit.controller._namespaces import NamespaceGate
from controllerkit.controller._outcomes import Outcomes
from controllerkit.controller._reconciler import Reconciler
from controllerkit.controller._run import KeyFilter, Run, Trigger
from controllerkit.controller._runtime import Runtime
from controllerkit.controller._showing import Showing
from controllerkit.controller._sources import Sources
from controllerkit.controller._tracing import traced
from controllerkit.controller._workers import Callback, Workers
from controllerkit.controller.context._context import Context
from controllerkit.controller.context._fleet import FleetViews
from controllerkit.controller.context._view import ClusterView, RunView
from controllerkit.controller.tasks._tasks import Tasks
from controllerkit.controller.threads._portal import in_thread
from controllerkit.queue import Pending
from controllerkit.watch import State

_REMEMBERED_UNCLAIMED = 10_000


class Runner:
    """`sources` is `None` for a plain reconciler, which only its inbox feeds."""

    def __init__(
        self,
        reconciler: Reconciler[Any],
        manager: ManagerView,
        clusters: Clusters,
        cluster: Cluster,
        runtime: Runtime,
        work: Work,
        accepts: KeyFilter | None,
    ) -> None:
        controller = reconciler if isinstance(reconciler, Controller) else None
        self.reconciler = reconciler
        self.name = reconciler.name
        self.inbox = reconciler._inbox_for(cluster.name)
        object_of = (
            (lambda key: self.view.own.get(key) if self.view.own else None) if controller else None
        )
        self.keys = keys = KeyTable(
            self.name, cluster.name, work, accepts, reconciler.rate_limiter, runtime, object_of
        )
        self.queue = keys.queue
        self.waits = self.queue.time_waits()
        self.tasks = Tasks(keys)
        self.view: ClusterView = ClusterView(cluster, manager, keys, self.tasks)
        # A controller without a context only reads, and its generated roles allow no Event.
        writes = controller and (controller._takes_context or controller.finalizer)
        showing = Showing(self.view, controller.kind) if controller and writes else None
        self.outcomes = Outcomes(reconciler, keys, showing)
        self.workers = Workers(keys, self.outcomes, self._refused, self._hand_over)
        self._others = FleetViews(clusters, self.view)
        self.sources: Sources | None = None
        if controller is not None:
            self.sources = Sources(controller, self.inbox, self.view, self.workers)
        self._call = self._callback()
        # Keys from `enqueue` whose shard was another replica's. They are queued again if the shard
        # moves here, since no cache would produce them.
        self._unclaimed: BoundedDict[Hashable, None] = BoundedDict(_REMEMBERED_UNCLAIMED)
        self._receiver = Receiver(
            threading.get_ident(),
            asyncio.get_running_loop(),
            self._enqueue,
            self._restore,
            self._enqueue_all,
        )
        self.inbox.attach(self._receiver, self.name)

    @property
    def phase(self) -> Phase:
        return self.workers.phase

    @property
    def busy(self) -> bool:
        return bool(self.work())

    @property
    def handover_id(self) -> Hashable:
        """A stopped runner hands its waiting keys to a new one with the same ID.

        The kind is part of it: a controller of another kind would take them for deleted objects.
        """
        return self.name, self.keys.cluster, self.sources and self.sources.group_kind

    @property
    def gate(self) -> NamespaceGate | None:
        return self.sources.gate if self.sources else None

    def runs(self, among: KeyFilter | None = None) -> list[Run]:
        return self.keys.runs(among)

    def work(self, among: KeyFilter | None = None) -> list[Run]:
        """Its runs and its tasks: all of the user's code that may still act for these keys."""
        return [*self.runs(among), *self.tasks.runs(among)]

    def status(self) -> Status:
        problem = self.sources and self.sources.problem()
        return problem or Status(State.RUNNING if self.phase is Phase.WORKING else State.STARTING)

    async def sync(self, *, tolerant: bool) -> None:
        if self.sources is not None:
            await self.sources.start(tolerant=tolerant)

    def begin(self) -> None:
        if self.phase is Phase.NEW:
            self.tasks.inherit(self.keys.runtime.finished_tasks.pop(self.handover_id, []))
            call = self.keys.runtime.wrap(traced(self.name, self._call))
            with with_origin(self.view.cluster.origin):
                self.workers.begin(call, self.reconciler.workers, self.reconciler.timeout)

    async def gain(self, among: KeyFilter) -> None:
        """Queue these keys, which have become this replica's."""
        for key in [key for key in self._unclaimed if among(key)]:
            del self._unclaimed[key]
            self._enqueue(key)
        if self.sources is not None:
            await self.sources.replay(among)

    def cluster_changed(self) -> None:
        if self.sources is not None:
            self.sources.update()

    def pass_keys_to(self, successor: Reconciler[Any]) -> None:
        """The keys that wait at the stop, and those that come after it, go to this reconciler."""
        self.inbox.successor = successor._inbox_for(self.keys.cluster)

    def halt(self) -> None:
        self.workers.halt()
        self.tasks.halt()

    def abort(self) -> None:
        self.halt()
        for run in self.work():
            run.cancel()

    async def drain(
        self, timeout: float, among: KeyFilter | None = None, *, spare: bool = False
    ) -> None:
        await together(
            [self.workers.drain(timeout, among, spare), self.tasks.drain(timeout, among)]
        )

    async def stop(self, timeout: float) -> None:
        if finished := self.tasks.finished():
            self.keys.runtime.finished_tasks[self.handover_id] = finished
        self._hand_over()

    async def wait_idle(self, among: KeyFilter | None = None) -> None:
        await self.keys.runs_changed.until(lambda: not self.runs(among))
        await self.tasks.wait_until_ended(among)

    async def close(self) -> None:
        if self.sources is not None:
            await self.sources.close()
        await self.workers.close()
        await self._others.close()
        await self.view.close()
        self._hand_over()

    def _callback(self) -> Callback:
        reconciler, view, running = self.reconciler, self.view, self.keys.running
        reconcile = reconciler.reconcile
        if reconciler._takes_context:
            reconcile = adapt(reconcile)
        elif not is_async(reconcile):
            reconcile = partial(in_thread, reconcile)

        def with_context(key: Hashable) -> Any:
            return reconcile(key, Context(RunView(view, running[key])))

        call = with_context if reconciler._takes_context else reconcile
        if self.sources is None or (finalizer := self.sources.controller.finalizer) is None:
            return call
        return Finalizing(call, finalizer, self.sources, view).call

    def _enqueue(self, key: Any) -> None:
        self.keys.add(self.sources.scoped(key) if self.sources else key, Trigger.ENQUEUE)

    def _restore(self, pending: Pending[Any]) -> None:
        key = self.sources.scoped(pending.key) if self.sources else pending.key
        self.keys.restore(pending._replace(key=key))

    def _enqueue_all(self) -> None:
        if self.sources is not None:
            self.sources.enqueue_all(Trigger.ENQUEUE_ALL)

    def _refused(self, key: Any) -> None:
        gate = self.gate
        if gate is not None and self.keys.is_ours(key):
            gate.set_aside(key)
            return
        if self.keys.cause(key) is Trigger.ENQUEUE:
            self._unclaimed[key] = None
        self.keys.forget(key)

    def _hand_over(self) -> None:
        parked = self.gate.take_parked() if self.gate else ()
        self.inbox.detach(self._receiver, [*self.queue.take_pending(), *parked])
