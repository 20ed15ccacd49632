"""The runner, which puts together the parts of a reconciler while it runs in one cluster.

Sources and the inbox add keys to the table. The gate passes on those that may run, and workers call
the callback with each. The outcomes decide what follows each run.
"""

import asyncio
import threading
from collections.abc import Hashable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Self

from controllerkit._log import with_origin
from controllerkit._tasks import together
from controllerkit.cluster import Cluster, Clusters
from controllerkit.controller.argument_checks import is_async
from controllerkit.controller.blocking.portal import in_thread
from controllerkit.controller.context.cluster_view import ClusterView
from controllerkit.controller.context.context import Context
from controllerkit.controller.context.controller_view import ControllerView
from controllerkit.controller.context.run_view import RunView
from controllerkit.controller.controller import Controller
from controllerkit.controller.finalizers.finalized import FinalizedObjects
from controllerkit.controller.finalizers.finalizing import Finalizing
from controllerkit.controller.host import ManagerView, Phase, Status, Work
from controllerkit.controller.loop.calling import adapt
from controllerkit.controller.loop.declared import DeclaredCaches, acquire_caches
from controllerkit.controller.loop.gate import Gate
from controllerkit.controller.loop.grouping import Grouping, ObjectGrouping
from controllerkit.controller.loop.inbox import Receiver
from controllerkit.controller.loop.key_table import KeyTable
from controllerkit.controller.loop.outcomes import Outcomes
from controllerkit.controller.loop.run import KeyFilter, Run, Trigger, current_run
from controllerkit.controller.loop.runtime import Runtime, UnderWay
from controllerkit.controller.loop.showing import Showing
from controllerkit.controller.loop.sources import Sources
from controllerkit.controller.loop.tracing import traced
from controllerkit.controller.loop.workers import Callback, Workers
from controllerkit.controller.reconciler import Reconciler
from controllerkit.controller.tasks.task_table import Tasks
from controllerkit.queue import Pending, WorkersQueue
from controllerkit.watch import Cache, State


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
        caches: DeclaredCaches | None,
    ) -> None:
        self.reconciler = reconciler
        self.name = name = reconciler.name
        self.inbox = reconciler._inbox_for(cluster.name)
        own = caches.own if caches else None
        under_way = runtime.under_way(name, cluster.name)
        grouping = self._grouping(under_way, own)
        queue = WorkersQueue[Any](reconciler.rate_limiter) if grouping is None else grouping.queue
        self.keys: KeyTable = KeyTable(name, cluster.name, work, accepts, queue, runtime, own)
        keys = self.keys
        self.queue = keys.queue
        self.waits = self.queue.time_waits()
        self.tasks = Tasks(keys)
        self._views = ControllerView(
            reconciler, manager, keys, self.tasks, clusters, cluster, caches
        )
        self.view = view = self._views.home
        call, sources, showing = _callback(reconciler, view), None, None
        if isinstance(reconciler, Controller) and caches is not None:
            kind, finalized = reconciler.kind, None
            if (finalizer := reconciler.finalizer) is not None:
                finalized = FinalizedObjects(view, kind, caches, finalizer, self._is_working)
                call = Finalizing(call, finalizer, finalized, view, kind, caches.own).call
            sources = Sources(
                reconciler, caches, finalized, grouping, self.inbox, view, lambda: self.phase
            )
            # A controller without a context only reads, and its generated roles allow no Event.
            if reconciler._takes_context or finalizer is not None:
                showing = Showing(view, kind)
        if grouping is not None:
            call = grouping.checked(call)
        self.sources = sources
        self.gate = Gate(keys, sources, reconciler.rate, self._take_back)
        self.outcomes = Outcomes(reconciler, keys, showing)
        self.workers: Workers = Workers(
            keys,
            self.gate,
            runtime.wrap(traced(name, call)),
            self.outcomes,
            self._hand_over,
            reconciler.workers,
            reconciler.timeout,
        )
        self._receiver = Receiver(
            threading.get_ident(),
            asyncio.get_running_loop(),
            self._enqueue,
            self._restore,
            self._enqueue_all,
        )
        self.inbox.attach(self._receiver, self.name)

    @classmethod
    async def create(
        cls,
        reconciler: Reconciler[Any],
        manager: ManagerView,
        clusters: Clusters,
        cluster: Cluster,
        runtime: Runtime,
        work: Work,
        accepts: KeyFilter | None,
    ) -> Self:
        """Acquire a controller's caches, which the runner then holds until `close`."""
        async with AsyncExitStack() as undo:
            caches = None
            if isinstance(reconciler, Controller):
                caches = await acquire_caches(reconciler, cluster, undo)
            runner = cls(reconciler, manager, clusters, cluster, runtime, work, accepts, caches)
            undo.pop_all()
        return runner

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
            with with_origin(self.view.cluster.origin):
                self.workers.begin()

    async def gain(self, among: KeyFilter) -> None:
        """Queue these keys, which have become this replica's."""
        self.gate.claim(among)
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
        await self._views.close()
        self._hand_over()

    def _grouping(self, under_way: UnderWay, own: Cache | None) -> Grouping | None:
        reconciler = self.reconciler
        if reconciler.group_by is None:
            return None
        shared = reconciler.group_by, under_way.groups, reconciler.rate_limiter
        if own is None or not isinstance(reconciler, Controller):
            return Grouping(*shared)
        return ObjectGrouping(*shared, own, reconciler.kind, lambda k: self.keys.peek(k).vanished)

    def _is_working(self) -> bool:
        return self.phase is Phase.WORKING

    def _enqueue(self, key: Any) -> None:
        keys, key = self.keys, self.sources.scoped(key) if self.sources else key
        if (
            key in keys.running
            and (run := keys.running[key]) is current_run.get()
            and run.keys is keys
        ):
            run.record().enqueued_itself = True  # That is a requeue, which the governor must see.
        else:
            keys.add(key, Trigger.ENQUEUE)

    def _restore(self, pending: Pending[Any]) -> None:
        key = self.sources.scoped(pending.key) if self.sources else pending.key
        self.keys.restore(pending._replace(key=key))

    def _enqueue_all(self) -> None:
        if self.sources is not None:
            self.sources.enqueue_all(Trigger.ENQUEUE_ALL)

    def _take_back(self, key: Any) -> None:
        self.queue.add(key)
        if self.phase is Phase.HALTED:
            self._hand_over()

    def _hand_over(self) -> None:
        parked = self.sources.namespaces.take_parked() if self.sources else ()
        self.inbox.detach(self._receiver, [*self.queue.take_pending(), *parked])


def _callback(reconciler: Reconciler[Any], view: ClusterView) -> Callback:
    """The reconcile as a function of the key alone, whose result is awaited."""
    reconcile, running = reconciler.reconcile, view.keys.running
    if not reconciler._takes_context:
        return reconcile if is_async(reconcile) else partial(in_thread, reconcile)
    adapted = adapt(reconcile)
    return lambda key: adapted(key, Context(RunView(view, running[key])))
