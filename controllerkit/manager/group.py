"""The runnable group: starting a manager's runnables in batches, and stopping them.

A batch starts in this order: caches synced, services opened, `initial_sync`, workers. What needs
the lease waits after the first step until this replica leads. A batch that fails to start leaves
nothing behind. Controllers are drained before services stop, as their last runs may use those.

A `per_cluster` controller is one member, which adds a further one for each cluster that it runs in.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from time import monotonic
from typing import TYPE_CHECKING, Any, cast

from controllerkit._log import with_origin
from controllerkit._masking import masking
from controllerkit._tasks import Supervisor, finish, together
from controllerkit.cluster import Cluster
from controllerkit.controller import Controller, KeyFilter, ManagerView, Run, Runner, Work
from controllerkit.errors import Error
from controllerkit.manager.awaited import call_to_its_end
from controllerkit.manager.runnable import (
    Coordinator,
    Runnable,
    check_names,
    identity,
    work_of,
)
from controllerkit.manager.service import Service, work_began
from controllerkit.manager.term import Term
from controllerkit.objects import Key, gvk_of

if TYPE_CHECKING:
    from controllerkit.manager.fleet.per_cluster import PerCluster

InitialSync = Callable[[Any], Awaitable[object] | object]


class Stage(Enum):
    JOINING = auto()  # The call that starts it has yet to return.
    JOINED = auto()
    LEAVING = auto()


@dataclass(eq=False)
class GroupMember:
    """What the user has `given`, and its `runnable` once that has been made.

    `cluster` is the member of the fleet in which it runs, if it does. `gone` is set once a
    successor may take its name and its keys, and `on_end` is called when it has left the group.
    """

    given: Any
    name: str
    work: Work
    cluster: Cluster | None = None
    on_end: Callable[["GroupMember"], None] | None = None
    runnable: Runnable | None = None
    stage: Stage = Stage.JOINING
    drained: asyncio.Event = field(default_factory=asyncio.Event)
    gone: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def runner(self) -> Runner | None:
        return self.runnable if isinstance(self.runnable, Runner) else None

    @property
    def handover_id(self) -> Hashable:
        """As that of a runner. A `per_cluster` controller has one, whichever clusters it is in."""
        if isinstance(self.given, Controller) and self.given.per_cluster:
            gvk = gvk_of(self.given.kind)
            return self.name, (gvk.group, gvk.kind) if gvk else str(self.given.kind)
        return self.runner and self.runner.handover_id

    def logging(self) -> AbstractContextManager[object]:
        return nullcontext() if self.cluster is None else with_origin(self.cluster.origin)

    def announce_end(self, _: object) -> None:
        self.drained.set()
        self.gone.set()


Launch = Callable[[GroupMember, KeyFilter | None], Awaitable[Runnable]]


class RunnableGroup:
    """`launch(member, accepts)` makes a runnable, for the keys that this replica `accepts`."""

    def __init__(self, manager: ManagerView, launch: Launch, drain_timeout: float) -> None:
        self.coordinators: list[Coordinator] = []
        # Whether a runnable or an `initial_sync` of this name is run. A plan leaves some out.
        self.runs: Callable[[Any, str], bool] = lambda given, name: True
        self.drain_timeout = drain_timeout
        self.abandoned: list[Run] = []  # Runs that ignored their cancellation at the end.
        self._manager = manager
        self._launch = launch
        self._members: dict[GroupMember, Hashable] = {}  # With the identity of what was given.
        self._preparing: Supervisor[GroupMember] = Supervisor(lambda member, error: None)
        self._tasks: Supervisor[GroupMember] = Supervisor()
        self._closing = False
        self.term = Term(self)

    def __contains__(self, given: object) -> bool:
        return bool(self._find([given]))

    def members(self) -> list[GroupMember]:
        """All runnables, oldest first, but with those that are being stopped at the end."""
        return sorted(self._members, key=lambda member: member.stage is Stage.LEAVING)

    def runners(self) -> list[Runner]:
        return _runners(self.members())

    def coordinator_of(self, work: Work) -> Coordinator | None:
        for coordinator in self.coordinators if work.needs_lease else ():
            if coordinator.governs(work):
                return coordinator
        return None

    def governed_by(self, coordinator: Coordinator) -> list[Runnable]:
        return [member.runnable for member in self._governed(coordinator) if member.runnable]

    def is_active(self, member: GroupMember) -> bool:
        return bool(self._present([member])) and not self._closing

    def may_begin(self, work: Work) -> bool:
        coordinator = self.coordinator_of(work)
        return coordinator is None or coordinator.admits

    async def start(
        self,
        given: Sequence[Any],
        initial_sync: InitialSync | None = None,
        *,
        replacing: Sequence[Any] = (),
        tolerant: bool = False,
        when_synced: Callable[[], Awaitable[None]] | None = None,
        for_one_term: bool = False,
    ) -> None:
        """Start a batch. `replacing` are stopped once the batch is synced, and pass on their keys.

        If `tolerant`, a controller whose kind cannot be read yet waits, and fails no start.
        A batch `for_one_term` is stopped when the lease is lost, since its caller will run anew.
        """
        await self._wait_until_gone(given)
        if self._closing:
            raise Error("the manager is stopping")
        if running := self._find(given):
            raise ValueError(f'"{running[0].name}" is already running')
        staying = set(self._present(self._members)) - set(self._find(replacing))
        names = check_names(self._manager.name, given, (member.name for member in staying))
        batch = [
            GroupMember(each, name, work_of(each)) for each, name in zip(given, names, strict=True)
        ]
        self._members.update((member, identity(member.given)) for member in batch)
        try:
            # If no step needs the whole batch, each runnable begins as soon as it is synced.
            eager = tolerant and not (replacing or initial_sync or when_synced)
            await together(self.prepare(member, tolerant, eager) for member in batch)
            if when_synced is not None:
                await when_synced()
            await self._replace(replacing, batch)
            await self.term.add(batch, initial_sync, for_one_term)
        except BaseException:
            # A shutdown that comes meanwhile must not hide why the start failed.
            with suppress(asyncio.CancelledError):
                await finish(self._remove(batch))
            raise
        for member in self._present(batch):
            member.stage = Stage.JOINED

    async def stop(self, given: Sequence[Any]) -> None:
        """Drain and stop these runnables. Any that is not running is ignored."""
        await self._remove(self._find(given))
        await self._wait_until_gone(given)

    def add_in_cluster(
        self, parent: GroupMember, cluster: Cluster, on_end: Callable[[GroupMember], None]
    ) -> GroupMember:
        """Add a `per_cluster` controller's member for one cluster. `prepare` and `begin` follow."""
        work = parent.work._replace(shard_key=Key("", cluster.name or ""))
        member = GroupMember(parent.given, parent.name, work, cluster, on_end, stage=Stage.JOINED)
        self._members[member] = identity(parent.given)
        return member

    async def prepare(self, member: GroupMember, tolerant: bool, eager: bool = False) -> None:
        """Make and sync a runnable, in a task of its own so that a stop can cancel just that."""
        if self.is_active(member):
            task = self._preparing.spawn(member, self._launch_and_sync(member, tolerant))
            await self._preparing.wait(member)
            if not task.cancelled():
                task.result()
                return await self.begin_batch([member], None) if eager else None
        raise Error(f'"{member.name}" was stopped while it started')

    def begin(self, member: GroupMember) -> None:
        if member.runnable is not None and self.is_active(member) and self.may_begin(member.work):
            member.runnable.begin()

    def dismiss(self, members: Iterable[GroupMember]) -> list[GroupMember]:
        """Start to drain and stop these members, and return those that were not leaving yet."""
        leaving = [] if self._closing else self._present(members)
        self.term.remove(leaving)
        self._preparing.cancel(*leaving)
        for runner in _runners(leaving):
            runner.halt()
        for member in leaving:
            member.stage = Stage.LEAVING
            task = self._tasks.spawn(member, self._drain_and_close(member, leaving))
            # A callback also runs if a shutdown cancels the task, so no waiter is left hanging.
            task.add_done_callback(member.announce_end)
        return leaving

    async def wait_until_left(self, cluster: Cluster) -> None:
        """Wait until no member that is leaving this cluster needs its client."""
        for member in list(self._members):
            if member.cluster is cluster and member.stage is Stage.LEAVING:
                await member.gone.wait()

    async def gain(self, coordinator: Coordinator, among: KeyFilter) -> None:
        """Start work on the keys and the clusters that have become this replica's."""
        for member in self._governed(coordinator):
            if member.cluster is None and member.runnable is not None:
                await cast("Runner | PerCluster", member.runnable).gain(among)
            elif member.runner is not None and among(member.work.shard_key):
                await member.runner.gain(lambda key: True)

    async def give_up(self, coordinator: Coordinator, among: KeyFilter) -> None:
        """Drain these keys and clusters, and return once none of their code runs."""

        async def drain(member: GroupMember) -> None:
            if member.cluster is None and member.runner is not None:
                await member.runner.drain(self.drain_timeout, among)
                await member.runner.wait_idle(among)
            elif member.cluster is not None and among(member.work.shard_key):
                await self._remove([member])
                if member.runner is not None:
                    await member.runner.wait_idle()

        await together(map(drain, self._governed(coordinator)))

    def launched(self, coordinator: Coordinator) -> list[GroupMember]:
        """Its members that may have begun: those that are not still being made or synced."""
        members = self._governed(coordinator)
        return [each for each in members if each.runnable and each not in self._preparing]

    async def relaunch(self, member: GroupMember) -> None:
        """Replace an aborted runnable with one that has not begun. Caches and keys are kept."""

        async def replace(old: Runnable) -> None:
            await old.stop(self.drain_timeout)
            try:
                await self._launch_and_sync(member, tolerant=True)
            finally:
                if isinstance(old, Runner) and old is not member.runnable:
                    await finish(old.close())

        if member.runnable is not None and self.is_active(member):
            task = self._preparing.spawn(member, replace(member.runnable))
            await self._preparing.wait(member)
            if not task.cancelled():
                task.result()

    def halt(self) -> None:
        """Begin the shutdown: no run starts, and stops under way are left for `close` to finish."""
        self._closing = True
        self._tasks.cancel(*self._tasks)
        for runner in self.runners():
            runner.halt()

    async def close(self) -> None:
        await self._tasks.close()
        await self._preparing.close()
        members, runners = self.members(), self.runners()
        await together(runner.drain(self.drain_timeout) for runner in runners)
        for member in reversed(members):
            if member.runnable is not None:
                await member.runnable.stop(self.drain_timeout)
        await together(runner.close() for runner in runners)
        self.abandoned = [run for runner in runners for run in runner.work()]
        self._members.clear()

    def _governed(self, coordinator: Coordinator) -> list[GroupMember]:
        return [each for each in self._members if self.coordinator_of(each.work) is coordinator]

    def _present(self, members: Iterable[GroupMember]) -> list[GroupMember]:
        return [m for m in members if m in self._members and m.stage is not Stage.LEAVING]

    def _find(self, given: Sequence[Any]) -> list[GroupMember]:
        wanted = set(map(identity, given))
        return self._present(member for member, found in self._members.items() if found in wanted)

    async def _wait_until_gone(self, given: Sequence[Any]) -> None:
        wanted = set(map(identity, given))
        for member, found in list(self._members.items()):
            if found in wanted and member.stage is Stage.LEAVING:
                await member.gone.wait()

    async def _launch_and_sync(self, member: GroupMember, tolerant: bool) -> None:
        coordinator = self.coordinator_of(member.work)
        with member.logging():
            accepts = coordinator.accepts if coordinator else None
            member.runnable = await self._launch(member, accepts)
            await member.runnable.sync(tolerant=tolerant)

    async def _replace(self, old: Sequence[Any], batch: list[GroupMember]) -> None:
        successors = {member.handover_id: member.given for member in batch}
        for member in self._find(old):
            if member.runner is not None and member.handover_id in successors:
                member.runner.pass_keys_to(successors[member.handover_id])
        await self.stop(old)

    async def begin_batch(self, batch: list[GroupMember], initial_sync: InitialSync | None) -> None:
        starting = [member for member in batch if member.stage is Stage.JOINING]
        for member in batch:
            try:
                if isinstance(member.runnable, Service) and self._present([member]):
                    await member.runnable.open()
            except Error:
                # A runnable may be stopped while it opens. That fails the `start` call that waits
                # for it, but a replica that has just won the lease goes on with the others.
                if member in starting or self._present([member]):
                    raise
        if initial_sync is not None and self.runs(initial_sync, "initial_sync"):
            token = work_began.set(monotonic())
            try:
                with masking():
                    await call_to_its_end(initial_sync, self._manager)
            finally:
                work_began.reset(token)
        for member in batch:
            self.begin(member)

    async def _remove(self, members: list[GroupMember]) -> None:
        for member in self.dismiss(members):
            await member.gone.wait()

    async def _drain_and_close(self, member: GroupMember, batch: list[GroupMember]) -> None:
        await self._preparing.stop(member)
        with member.logging():
            if (runner := member.runner) is not None:
                await runner.drain(self.drain_timeout, spare=True)
            member.drained.set()
            for other in batch:
                await other.drained.wait()
            if member.runnable is not None:
                await member.runnable.stop(self.drain_timeout)
            if runner is not None:
                if runner.busy:
                    # These runs are inside a call to the manager, which may be this very stop. Let
                    # that call return, and keep their caches until they end.
                    member.gone.set()
                    await runner.wait_idle()
                await runner.close()
        del self._members[member]
        if member.on_end is not None:
            member.on_end(member)


def _runners(members: Iterable[GroupMember]) -> list[Runner]:
    return [member.runner for member in members if member.runner is not None]
