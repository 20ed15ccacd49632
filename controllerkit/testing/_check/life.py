"""One life of the operator, from its start to its crash.

Its runs take turns, in a fixed order, and its requeues and retries wait for `fire_timers`.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Any

from controllerkit._json import Json
from controllerkit.client import Client
from controllerkit.controller import (
    Controller,
    Inbox,
    Phase,
    Reconciler,
    Run,
    Runner,
    current_run,
    wrapping_runs,
)
from controllerkit.manager import Manager, WebhookServer, connect, run_alone, snapshot_of
from controllerkit.objects import Key
from controllerkit.testing._check.places import is_a_crash, place_of_run, with_place
from controllerkit.testing._check.tap import Tap
from controllerkit.testing._check.world import Ref, uid_of
from controllerkit.watch import Cache, Query, State

# A repair that only a later timer brings is too late.
LONGEST_TIMER = 600
# A run that sends nothing for so long may wait for the cluster, or for another run.
_STALL_SECONDS = 0.1
LONGEST_TURN = 2
_MOST_RUNS = 150

Callback = Callable[[Any], Awaitable[Any]]


def caches_of(manager: Manager) -> list[Cache]:
    return list(snapshot_of(manager).clusters.hub.caches)


class Life:
    """With `in_turns` off, its runs overlap as they would in a cluster.

    `runs` counts those of each key, and `crashes` tells of each in which the code broke.
    """

    def __init__(self, manager: Manager, client: Client, tap: Tap) -> None:
        others = [each for each in manager.runnables if not isinstance(each, WebhookServer)]
        manager.runnables, manager.drain_timeout = tuple(others), 1
        run_alone(manager)
        connect(manager, client)
        self.manager = manager
        self.in_turns = True
        self.runs: Counter[str] = Counter()
        self.crashes: list[str] = []
        self._tap = tap
        self._turns: dict[Run, asyncio.Future[None]] = {}
        self._attempts: dict[tuple[Run, float], float] = {}

    async def start(self) -> None:
        with wrapping_runs(self._in_turn):
            await self.manager.__aenter__()

    async def kill(self) -> None:
        """Stop it so that it writes nothing more, and hands no key to its next life."""
        runners = self.runners()
        self._tap.is_dead = True
        for runner in runners:
            runner.inbox.successor = Inbox()
            runner.abort()
        self._tap.bury()
        try:
            with suppress(Exception):
                await self.manager.__aexit__(None)
        finally:
            for runner in runners:
                runner.inbox.successor = None

    def runners(self) -> list[Runner]:
        return [each.runner for each in snapshot_of(self.manager).controllers]

    def reconciles(self, obj: Json) -> bool:
        return any(each.keys.uid_of(Key.of(obj)) == uid_of(obj) for each in self.runners())

    def waits_for(self, ref: Ref) -> bool:
        return any(ref.key in each.keys.waiting for each in self.runners())

    def listed(self) -> set[tuple[str, str, str]]:
        """The group, the plural and the namespace of each list that a key depends on."""
        found = set(self._tap.listed)
        for _, state in (each for runner in self.runners() for each in runner.keys.states()):
            for readers, what in state.reads:
                cache: Cache | None = getattr(readers, "cache", None)
                if cache is not None and cache.resource and isinstance(what, Query):
                    found.add(
                        (cache.resource.gvk.group, cache.resource.plural, what.namespace or "")
                    )
        return found

    async def run_round(self) -> bool:
        """Give a turn to each run that waits for one. Return whether there was any."""
        for _ in range(5):  # From a change in a cache, a worker takes so long to get here.
            await asyncio.sleep(0)
        tap, end = self._tap, self._tap.waited + LONGEST_TURN
        while any(map(_is_about_to_run, self.runners())) and tap.waited < end and not tap.is_dead:
            await tap.pause(0.001)
        runs = sorted(self._turns, key=_name)
        for run in runs:
            if (turn := self._turns.get(run)) and not turn.done() and not tap.is_dead:
                self.runs[_name(run)] += 1
                turn.set_result(None)
                if self.in_turns:
                    await self._until_ended(run)
        for run in () if self.in_turns else runs:
            await self._until_ended(run)
        return bool(runs)

    def busy_with(self) -> str | None:
        """What it has yet to do now, apart from its tasks."""
        snapshot = snapshot_of(self.manager)
        for runner, status, runs in snapshot.controllers:
            for run in [*runs, *runner.tasks.stopping()]:
                return f"{_name(run)} does not end ({place_of_run(run) or run.waits_at()[-1]})"
            if status.state is State.STARTING and runner.phase is not Phase.HALTED:
                return f"{runner.name} does not start"
            if runner.phase is Phase.WORKING and not runner.gate.paused:
                for pending in runner.queue.all_pending():
                    if not pending.delay:
                        return f"{runner.name} has yet to run {pending.key}"
        return "a start or a stop does not end" if snapshot.changing else None

    def tasks(self) -> dict[str, float]:
        """The functions of the tasks that are at work, and for how long each has been awaited."""
        now, found = self._tap.waited, dict[str, float]()
        for run in (each for runner in self.runners() for each in runner.tasks.runs()):
            name = getattr(run.entry.fn, "__qualname__", run.entry.task.name)
            seconds = now - self._attempts.setdefault((run, run.started), now)
            found[name] = min(seconds, found.get(name, seconds))
        return found

    def hot_key(self) -> str | None:
        """A key that runs again and again, though nothing else changes."""
        for runner in self.runners():
            for key, state in runner.keys.states():
                is_contested = state.wait is not None and state.wait.reason == "Contested"
                if is_contested or (state.follows_on and state.not_before):
                    return f"{runner.name} {key}"
        return next((name for name, count in self.runs.items() if count > _MOST_RUNS), None)

    def failures(self) -> Iterator[str]:
        if (error := snapshot_of(self.manager).error) is not None:
            yield f"the manager stops: {with_place(error)}"
        for runner in self.runners():
            for key in sorted(runner.keys.failing, key=str):
                if (error := runner.keys.peek(key).failure) is not None:
                    yield f"{runner.name} {key} keeps failing: {with_place(error)}"

    def waits(self) -> Iterator[str]:
        for runner in self.runners():
            for key in sorted(runner.keys.waiting, key=str):
                yield f"{runner.name} {key} still waits: {runner.keys.peek(key).wait}"

    def timers(self) -> list[float]:
        """The seconds until each requeue, retry and resync that counts."""
        runners = self.runners()
        delays = [pending.delay for each in runners for pending in each.queue.all_pending()]
        return [each for each in (*delays, *map(_resync, runners)) if 0 < each <= LONGEST_TIMER]

    def may_act_later(self) -> bool:
        has_services = not all(isinstance(each, Reconciler) for each in self.manager.runnables)
        return bool(has_services or self.timers() or self.tasks())

    def fire_timers(self) -> None:
        """Run them now. The clock stays, so that no run finds more to do for being a later one."""
        for runner in self.runners():
            for pending in runner.queue.take_pending():
                is_due = pending.delay <= LONGEST_TIMER
                runner.queue.restore(pending._replace(delay=0) if is_due else pending)
            if 0 < _resync(runner) <= LONGEST_TIMER:
                runner.inbox.put_all()

    def wake_all(self) -> None:
        for runner in self.runners():
            runner.inbox.put_all()

    def _in_turn(self, call: Callback) -> Callback:
        async def in_turn(key: Any) -> Any:
            run = current_run.get()
            assert run is not None
            run.keys.queue.hold_delays()
            self._turns[run] = turn = asyncio.get_running_loop().create_future()
            try:
                await turn
            finally:
                del self._turns[run]
            try:
                return await call(key)
            except Exception as error:
                if is_a_crash(error):
                    self.crashes.append(f"{_name(run)} crashes: {with_place(error)}")
                raise

        return in_turn

    async def _until_ended(self, run: Run) -> None:
        tap = self._tap
        seen, since, began = tap.begun, tap.waited, tap.waited
        while run.active and not tap.is_dead:
            if seen != tap.begun or tap.begun > tap.ended:
                seen, since = tap.begun, tap.waited
            if tap.waited - since > _STALL_SECONDS or tap.waited - began > LONGEST_TURN:
                return
            await tap.pause(0.01, until=run.keys.runs_changed)


def _is_about_to_run(runner: Runner) -> bool:
    """Whether a key is due and a worker free, which rests or waits for the rate."""
    is_free = runner.phase is Phase.WORKING and len(runner.runs()) < runner.reconciler.workers
    return is_free and runner.queue.has_ready() and not runner.gate.paused


def _name(run: Run) -> str:
    return f"{run.keys.name} {run.key}"


def _resync(runner: Runner) -> float:
    return (isinstance(runner.reconciler, Controller) and runner.reconciler.resync) or 0
