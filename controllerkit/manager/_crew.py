"""The runnables of a manager: starting them in groups, and stopping them.

A group starts in this order: caches synced, services opened, `initial_sync`, workers. What needs
the lease waits after the first step until this replica leads. A group that fails to start leaves
nothing behind. Controllers stop before services, which their last runs may still use.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from controllerkit._tasks import Supervisor, call, finish
from controllerkit.controller import ControllerRunner, Host, Reconciler, Run, Runner
from controllerkit.errors import Error
from controllerkit.manager._runnables import check_names, identity
from controllerkit.manager._service import Service
from controllerkit.manager._together import together

RELIST_PATIENCE = 3.0

Member = Runner | Service
InitialSync = Callable[[Any], Awaitable[object] | object]


class Crew:
    """`accepts` tells which keys of controllers are this replica's; `None` means all."""

    def __init__(
        self,
        host: Host,
        fail: Callable[[BaseException], None],
        *,
        leading: bool,
        drain_timeout: float,
    ) -> None:
        self.host = host
        self.leading = leading
        self.drain_timeout = drain_timeout
        self.accepts: Callable[[Any], bool] | None = None
        self.abandoned: list[Run] = []  # Runs that ignored their cancellation at the end.
        self._fail = fail
        self._members: dict[Hashable, tuple[Any, Member]] = {}  # By the runnable's identity.
        self._joining: set[Member] = set()
        self._standby: list[tuple[list[Member], InitialSync | None]] = []
        # With the runnable, and an event that is set once its name and keys are free.
        self._leaving: dict[Member, tuple[Any, asyncio.Event]] = {}
        self._preparing: Supervisor[Member] = Supervisor(lambda member, error: None)
        self._tasks: Supervisor[Member] = Supervisor()
        self._closing = False

    def __contains__(self, runnable: object) -> bool:
        return identity(runnable) in self._members

    def members(self) -> list[Member]:
        return [member for _, member in self._members.values()]

    def everyone(self) -> list[Member]:
        """The members, and those on their way out."""
        return [*self.members(), *self._leaving]

    def runners(self) -> list[Runner]:
        """All that may have runs: those on their way out too."""
        return [m for m in self.everyone() if isinstance(m, Runner)]

    def sharded(self) -> list[ControllerRunner]:
        return [r for r in self.runners() if isinstance(r, ControllerRunner) and r.needs_lease]

    def on_standby(self, member: Member) -> bool:
        return not (self.leading or self._works_without_lease(member) or member in self._joining)

    async def start(
        self,
        runnables: Sequence[Any],
        initial_sync: InitialSync | None = None,
        *,
        replacing: Sequence[Any] = (),
        patient: bool = False,
        when_synced: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """`replacing` are stopped once the new ones are synced, and pass on their keys."""
        await self._wait_until_gone(runnables)
        if self._closing:
            raise Error("the manager is stopping")
        replaced = {identity(runnable) for runnable in replacing}
        staying = (m.name for key, (_, m) in self._members.items() if key not in replaced)
        if running := self._members_for(runnables):
            raise ValueError(f'"{running[0].name}" is already running')
        names = check_names(runnables, staying)
        group: list[Member] = []
        later: list[Member] = []
        try:
            for runnable, name in zip(runnables, names, strict=True):
                group.append(self._enlist(runnable, name))
            await together(self._prepare(m, patient) for m in group if isinstance(m, Runner))
            if when_synced is not None:
                await when_synced()
            await self._replace(replacing, group)
            if self.leading:
                await self._set_to_work(group, initial_sync)
            else:
                now = [m for m in group if self._works_without_lease(m)]
                if (later := [m for m in group if m not in now]) or initial_sync is not None:
                    self._standby.append((later, initial_sync))
                await self._set_to_work(now, None)
        except BaseException:
            self._standby = [entry for entry in self._standby if entry[0] is not later]
            # A shutdown that comes meanwhile must not hide why the start failed.
            with suppress(asyncio.CancelledError):
                await finish(self._dismiss(group))
            raise
        finally:
            self._joining.difference_update(group)

    async def stop(self, runnables: Sequence[Any]) -> None:
        """Those that do not run are ignored."""
        await self._dismiss(self._members_for(runnables))
        await self._wait_until_gone(runnables)

    async def catch_up(self, patience: float | None = RELIST_PATIENCE) -> None:
        """Return once the caches hold all that another replica may have written until now.

        After `patience` seconds, a kind that is failing holds back only its own controllers.
        """
        await together(cache.relist(patience) for cache in self.host.pool)

    async def lead(self) -> None:
        """Start what waited for the lease. Call `catch_up` first."""
        self.leading = True
        while self._standby:
            await self._set_to_work(*self._standby.pop(0))

    def abort(self) -> None:
        """Cancel, at once, everything that needed the lease."""
        self.leading = False
        for member in self.everyone():
            if not self._works_without_lease(member):
                member.halt()
                for run in member.runs() if isinstance(member, Runner) else ():
                    run.cancel()

    def halt(self) -> None:
        """Begin the shutdown: no run starts, and `close` sees to whoever was leaving."""
        self._closing = True
        self._tasks.cancel(*self._tasks)
        for runner in self.runners():
            runner.halt()

    async def close(self) -> None:
        await self._tasks.close()
        await self._preparing.close()
        everyone = self.everyone()
        runners = self.runners()
        await together(runner.drain(self.drain_timeout) for runner in runners)
        for member in reversed(everyone):
            if isinstance(member, Service):
                await member.close(self.drain_timeout)
        await together(runner.close() for runner in runners)
        self.abandoned = [run for runner in runners for run in runner.runs()]
        self._members.clear()
        self._leaving.clear()

    def _members_for(self, runnables: Sequence[Any]) -> list[Member]:
        return [self._members[identity(each)][1] for each in runnables if each in self]

    def _works_without_lease(self, member: Member) -> bool:
        sharded = self.accepts is not None and isinstance(member, ControllerRunner)
        return sharded or not member.needs_lease

    def _enlist(self, runnable: Any, name: str) -> Member:
        member: Member
        if isinstance(runnable, Reconciler):
            member = runnable._launch(self.host)
            if isinstance(member, ControllerRunner) and member.needs_lease:
                member.accepts = self.accepts
        else:
            member = Service(runnable, name, self.host.manager, self._fail)
        self._members[identity(runnable)] = (runnable, member)
        self._joining.add(member)
        return member

    async def _wait_until_gone(self, runnables: Sequence[Any]) -> None:
        awaited = set(map(identity, runnables))
        for runnable, gone in list(self._leaving.values()):
            if identity(runnable) in awaited:
                await gone.wait()

    async def _prepare(self, runner: Runner, patient: bool) -> None:
        """In a task of its own, so that a stop can end it before it acquires anything more."""
        if not runner.stopped:
            task = self._preparing.spawn(runner, runner.prepare(patient=patient))
            await self._preparing.wait(runner)
            if not task.cancelled():
                return task.result()
        raise Error(f'"{runner.name}" was stopped while it started')

    async def _replace(self, old: Sequence[Any], group: list[Member]) -> None:
        heirs = {m.lineage: m.reconciler for m in group if isinstance(m, Runner)}
        for member in self._members_for(old):
            if isinstance(member, Runner):
                member.reconciler._heir = heirs.get(member.lineage)
        await self.stop(old)

    async def _set_to_work(self, group: list[Member], initial_sync: InitialSync | None) -> None:
        for member in group:
            if isinstance(member, Service) and member in self.members():
                try:
                    await member.open()
                except Error:
                    # Only the caller of `start` is told of a stop; a takeover goes on without it.
                    if member in self._joining or member in self.members():
                        raise
        if initial_sync is not None:
            await call(initial_sync, self.host.manager)
        current = set(self.members())
        for member in group:
            if member not in current or not (self.leading or self._works_without_lease(member)):
                continue
            if isinstance(member, Runner):
                for other in self._leaving:
                    if isinstance(other, Runner) and other.name == member.name and other.running:
                        member.follow(other)
            member.begin()

    async def _dismiss(self, members: list[Member]) -> None:
        if self._closing:
            return
        chosen = set(members)
        present = [(key, m) for key, (_, m) in self._members.items() if m in chosen]
        for group, _ in self._standby:
            group[:] = [member for member in group if member not in chosen]
        self._standby = [entry for entry in self._standby if entry[0] or entry[1] is not None]
        runners_gone = []
        for key, member in sorted(present, key=lambda pair: isinstance(pair[1], Service)):
            gone = asyncio.Event()
            self._leaving[member] = (self._members.pop(key)[0], gone)
            if isinstance(member, Runner):
                member.halt()
                runners_gone.append(gone)
            task = self._tasks.spawn(member, self._see_off(member, gone, runners_gone))
            # Also if a shutdown takes over, or whoever waits would wait for ever.
            task.add_done_callback(partial(_announce, gone))
        for gone in [self._leaving[member][1] for _, member in present]:
            await gone.wait()

    async def _see_off(
        self, member: Member, gone: asyncio.Event, first: list[asyncio.Event]
    ) -> None:
        if isinstance(member, Service):
            for event in first:
                await event.wait()
            await member.close(self.drain_timeout)
        else:
            await self._preparing.stop(member)
            await member.drain(self.drain_timeout, spare=True)
            if member.runs():
                # These wait for the manager, and keep their caches until they end.
                member.hand_over()
                gone.set()
                await member.wait_idle()
            await member.close()
        del self._leaving[member]


def _announce(gone: asyncio.Event, _: object) -> None:
    gone.set()
