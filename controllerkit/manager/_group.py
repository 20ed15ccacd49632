"""The runnable group: starting a manager's runnables in batches, and stopping them.

A batch starts in this order: caches synced, services opened, `initial_sync`, workers. What needs
the lease waits after the first step until this replica leads. A batch that fails to start leaves
nothing behind. Controllers are drained before services stop, as their last runs may use those.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from controllerkit._masking import masking
from controllerkit._tasks import Supervisor, finish, together
from controllerkit.controller import Run, Runner
from controllerkit.errors import Error
from controllerkit.manager._awaited import call_to_its_end
from controllerkit.manager._runnable import (
    Coordinator,
    OtherWork,
    Runnable,
    Work,
    check_names,
    identity,
)

InitialSync = Callable[[Any], Awaitable[object] | object]


class Stage(Enum):
    JOINING = auto()  # The call that starts it has yet to return.
    JOINED = auto()
    LEAVING = auto()


@dataclass(eq=False)
class GroupMember:
    """A runnable in the group, with the object that the user has `given` for it.

    `gone` is set once a successor may take its name and its keys.
    """

    given: Any
    runnable: Runnable
    stage: Stage = Stage.JOINING
    drained: asyncio.Event = field(default_factory=asyncio.Event)
    gone: asyncio.Event = field(default_factory=asyncio.Event)

    def announce_end(self, _: object) -> None:
        self.drained.set()
        self.gone.set()


class RunnableGroup:
    """`launch(given, name)` makes the runnable for what the user passed."""

    def __init__(
        self, manager: object, launch: Callable[[Any, str], Runnable], drain_timeout: float
    ) -> None:
        self.coordinators: list[Coordinator] = []
        self.drain_timeout = drain_timeout
        self.abandoned: list[Run] = []  # Runs that ignored their cancellation at the end.
        self._manager = manager
        self._launch = launch
        self._members: dict[GroupMember, Hashable] = {}  # With the identity of what was given.
        self._deferred: list[tuple[list[GroupMember], InitialSync | None]] = []
        self._preparing: Supervisor[GroupMember] = Supervisor(lambda member, error: None)
        self._tasks: Supervisor[GroupMember] = Supervisor()
        self._closing = False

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
        everyone = (member.runnable for member in self._members)
        return [each for each in everyone if self.coordinator_of(each) is coordinator]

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
    ) -> None:
        """Start a batch. `replacing` are stopped once the batch is synced, and pass on their keys.

        If `tolerant`, a controller whose kind cannot be read yet waits, and fails no start.
        """
        await self._wait_until_gone(given)
        if self._closing:
            raise Error("the manager is stopping")
        if running := self._find(given):
            raise ValueError(f'"{running[0].runnable.name}" is already running')
        staying = set(self._present(self._members)) - set(self._find(replacing))
        names = check_names(given, (member.runnable.name for member in staying))
        batch: list[GroupMember] = []
        later: list[GroupMember] = []
        try:
            for each, name in zip(given, names, strict=True):
                batch.append(GroupMember(each, self._launch(each, name)))
                self._members[batch[-1]] = identity(each)
            # If no step needs the whole batch, each runnable begins as soon as it is synced.
            eager = tolerant and not (replacing or initial_sync or when_synced)
            await together(self._prepare(member, tolerant, eager) for member in batch)
            if when_synced is not None:
                await when_synced()
            await self._replace(replacing, batch)
            if self.may_begin(OtherWork()):
                await self._begin(batch, initial_sync)
            else:
                later = [member for member in batch if not self.may_begin(member.runnable)]
                self._deferred.append((later, initial_sync))
                await self._begin([member for member in batch if member not in later], None)
        except BaseException:
            self._deferred = [entry for entry in self._deferred if entry[0] is not later]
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

    async def begin_deferred(self) -> None:
        """Start what waited for the lease."""
        while self._deferred:
            await self._begin(*self._deferred.pop(0))

    def halt(self) -> None:
        """Begin the shutdown: no run starts, and stops under way are left for `close` to finish."""
        self._closing = True
        self._tasks.cancel(*self._tasks)
        for member in self._members:
            member.runnable.halt()

    async def close(self) -> None:
        await self._tasks.close()
        await self._preparing.close()
        everyone, runners = [member.runnable for member in self.members()], self.runners()
        await together(each.drain(self.drain_timeout) for each in everyone)
        for each in reversed(everyone):
            await each.stop(self.drain_timeout)
        await together(each.close() for each in everyone)
        self.abandoned = [run for runner in runners for run in runner.work()]
        self._members.clear()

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

    async def _prepare(self, member: GroupMember, tolerant: bool, eager: bool) -> None:
        """Sync a runnable's caches, in a task of its own so that a stop can cancel just that."""
        if self._present([member]) and not self._closing:
            coordinator = self.coordinator_of(member.runnable)
            accepts = coordinator.accepts if coordinator else None
            task = self._preparing.spawn(
                member, member.runnable.prepare(accepts, tolerant=tolerant)
            )
            await self._preparing.wait(member)
            if not task.cancelled():
                task.result()
                return await self._begin([member], None) if eager else None
        raise Error(f'"{member.runnable.name}" was stopped while it started')

    async def _replace(self, old: Sequence[Any], batch: list[GroupMember]) -> None:
        successors = {runner.handover_id: runner.inbox for runner in _runners(batch)}
        for runner in _runners(self._find(old)):
            runner.inbox.successor = successors.get(runner.handover_id)
        await self.stop(old)

    async def _begin(self, batch: list[GroupMember], initial_sync: InitialSync | None) -> None:
        starting = [member for member in batch if member.stage is Stage.JOINING]
        for member in batch:
            try:
                if self._present([member]):
                    await member.runnable.open()
            except Error:
                # A runnable may be stopped while it opens. That fails the `start` call that waits
                # for it, but a replica that has just won the lease goes on with the others.
                if member in starting or self._present([member]):
                    raise
        if initial_sync is not None:
            with masking():
                await call_to_its_end(initial_sync, self._manager)
        for member in self._present(batch):
            if self.may_begin(member.runnable):
                member.runnable.begin()

    async def _remove(self, members: list[GroupMember]) -> None:
        if self._closing:
            return
        members = self._present(members)
        for batch, _ in self._deferred:
            batch[:] = [member for member in batch if member not in members]
        self._deferred = [entry for entry in self._deferred if entry[0] or entry[1] is not None]
        for member in members:
            member.stage = Stage.LEAVING
            member.runnable.halt()
            task = self._tasks.spawn(member, self._drain_and_close(member, members))
            # A callback also runs if a shutdown cancels the task, so no waiter is left hanging.
            task.add_done_callback(member.announce_end)
        for member in members:
            await member.gone.wait()

    async def _drain_and_close(self, member: GroupMember, batch: list[GroupMember]) -> None:
        runnable = member.runnable
        await self._preparing.stop(member)
        await runnable.drain(self.drain_timeout, spare=True)
        member.drained.set()
        for other in batch:
            await other.drained.wait()
        await runnable.stop(self.drain_timeout)
        for runner in runnable.runners():
            if runner.busy:
                # These runs are inside a call to the manager, which may be this very stop. Let that
                # call return, and keep their caches until they end.
                member.gone.set()
                await runner.wait_idle()
        await runnable.close()
        del self._members[member]


def _runners(members: Iterable[GroupMember]) -> list[Runner]:
    return [runner for member in members for runner in member.runnable.runners()]
