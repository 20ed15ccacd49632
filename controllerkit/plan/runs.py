"""Runs a manager's keys until they come to rest, and says which of them did not."""

import asyncio
import re
import traceback
from collections.abc import Callable, Collection, Iterator
from time import monotonic
from typing import Any

from controllerkit._guard import is_the_users, users_place, users_wait
from controllerkit._tasks import for_each
from controllerkit._text import describe
from controllerkit.controller import ObjectChange, Phase, Runner, current_run
from controllerkit.errors import Conflict, Error, NotReady
from controllerkit.manager import Manager, ManagerPhase, snapshot_of
from controllerkit.objects import Key
from controllerkit.plan import calls
from controllerkit.plan.journal import Gap, current_actor
from controllerkit.plan.overlay import Actor
from controllerkit.plan.planner import Planner
from controllerkit.plan.rollouts import Rollouts, finish_under_way
from controllerkit.watch import UNREADABLE, State

_POLL_SECONDS = 0.01
# A run that sends nothing for so long is taken to wait for a rollout.
_STALLED_SECONDS = 2.0
# A key that has just written and asks to run again this soon is in the middle of its work.
_SOON_SECONDS = 60
_MOST_STEPS = 20
_TRIES, _TRIES_AFTER_CONFLICTS = 3, 12
# Beyond one for each key, since a key that sums up the others may write once for each of them.
_MOST_WRITING_RUNS = 100
# How `require_ready` names a workload.
_UNREADY = re.compile(r'(Deployment|StatefulSet|DaemonSet|ReplicaSet|Job) "(.+?)" is not ready')
_RESTLESS = "it keeps changing objects, and does not come to rest"


class Runs:
    """With `namespaces`, a key outside them runs only if the plan changes or wakes it."""

    def __init__(self, manager: Manager, planner: Planner, namespaces: Collection[str]) -> None:
        self._manager = manager
        self._planner = planner
        self._journal = planner.journal
        self._namespaces = namespaces
        self._rollouts = Rollouts()
        self._awaited: set[tuple[str, Key]] = set()
        self._loose: set[asyncio.Task[Any]] = set()

    def wrap(self, call: Callable[[Any], Any]) -> Callable[[Any], Any]:
        async def planned(key: Any) -> Any:
            actor, run = current_actor(), current_run.get()
            assert actor is not None
            assert run is not None
            if not self._is_wanted(actor, run.keys.cause(key)):
                return None
            trace = self._journal.begin_run(actor)
            try:
                return await call(key)
            except NotReady:
                raise
            except Exception as error:
                frames = list(traceback.walk_tb(error.__traceback__))
                trace.failed_at = users_place(reversed(frames))
                raise
            finally:
                trace.writing_runs += trace.wrote
                if trace.writing_runs > _MOST_WRITING_RUNS + len(self._journal.keys):
                    self._stop(actor)

        return planned

    async def until_rest(self, on_poll: Callable[[], None]) -> None:
        while True:
            await self._until_idle(on_poll)
            overlays = self._planner.overlays
            if not (
                self._hasten()
                or self._rollouts.finish(overlays, None)
                or (any(self.waits()) and self._rollouts.finish(overlays, self.reconciled()))
                or await self._finish_rollouts_under_way()
                or await self._await_loose_tasks()
            ):
                return

    def waits(self) -> Iterator[tuple[Runner, Actor, NotReady]]:
        for runner in self.runners():
            for key, state in runner.keys.states():
                if state.wait is not None:
                    yield runner, _actor(runner, key), state.wait

    def timers(self) -> Iterator[float]:
        """The delay of each key that has succeeded, and asks to run again."""
        for runner in self.runners():
            for each in runner.queue.all_pending():
                state = runner.keys.peek(each.key)
                if each.delay and not (state.wait or state.failure):
                    yield each.delay

    def failures(self) -> Iterator[Gap]:
        for runner in self.runners():
            for key in runner.keys.failing:
                actor, error = _actor(runner, key), runner.keys.peek(key).failure
                assert error is not None
                text = str(error) if isinstance(error, Error) else describe(error)
                place = self._journal.keys[actor].failed_at
                yield Gap("failed", f"{text} ({place})" if place else text, actor)

    def runners(self) -> list[Runner]:
        return [each.runner for each in snapshot_of(self._manager).controllers]

    def busy_with(self) -> Iterator[str]:
        snapshot = snapshot_of(self._manager)
        for runner, _, runs in snapshot.controllers:
            yield from (
                f"{runner.name} runs {r.key} {users_wait(r.waits_at())}".strip() for r in runs
            )
        if snapshot.changing:
            yield "a start, stop or restart is under way"
        if any(watch.is_behind for watch in list(self._planner.watches)):
            yield "a watch has yet to be read"
        yield from snapshot.loading()
        for runner, status, _ in snapshot.controllers:
            if runner.view.cluster.state is not State.RUNNING or runner.phase is Phase.HALTED:
                continue
            if status.state is State.STARTING:
                yield f"{runner.name} is starting"
            elif runner.queue.has_ready() and not (
                status.state in UNREADABLE or runner.gate.paused
            ):
                yield f"{runner.name} has keys to run"

    async def _until_idle(self, on_poll: Callable[[], None]) -> None:
        planner, idle_polls = self._planner, 0
        while idle_polls < 2:
            await asyncio.sleep(_POLL_SECONDS)
            on_poll()
            if snapshot_of(self._manager).phase is not ManagerPhase.RUNNING:
                await self._manager.wait()
            idle_polls = 0 if any(self.busy_with()) else idle_polls + 1
            if not planner.under_way and monotonic() - planner.active_at > _STALLED_SECONDS:
                planner.active_at = monotonic()
                if any(runner.runs() for runner in self.runners()):
                    self._rollouts.finish(planner.overlays, self.reconciled())

    async def _finish_rollouts_under_way(self) -> bool:
        named = (_UNREADY.match(wait.message) for _, _, wait in self.waits())
        wanted = {(found[1], Key.parse(found[2])) for found in named if found} - self._awaited
        self._awaited |= wanted
        finished = []

        async def finish(workload: tuple[str, Key]) -> None:
            kind, key = workload
            for cluster in snapshot_of(self._manager).clusters.all():
                overlay = self._planner.overlay_at(cluster.client.raw.session.route)
                for cache in list(cluster.caches):
                    resource = cache.resource
                    if overlay and resource and resource.gvk.kind == kind and cache.get(key):
                        collection = calls.Collection.of(resource)
                        address = calls.Address(collection, resource.gvk.version, key)
                        if data := await cluster.client.raw.get(resource, key):
                            finished.append(finish_under_way(overlay, address, data))

        await for_each(wanted, finish)
        return any(finished)

    async def _await_loose_tasks(self) -> bool:
        """Give the code's own asyncio tasks a moment. Return whether there was a new one."""
        if not (new := set(loose_tasks()) - self._loose):
            return False
        self._loose |= new
        await asyncio.wait(new, timeout=_STALLED_SECONDS)
        return True

    def _hasten(self) -> bool:
        """Run the keys now whose delay is a part of their work. Return whether there was one."""
        found = False
        for runner in self.runners():
            for key, delay, retries, _ in () if runner.gate.paused else runner.queue.all_pending():
                if delay and self._is_midway(runner, key, delay, retries):
                    runner.queue.add(key)
                    found = True
        return found

    def _is_midway(self, runner: Runner, key: Any, delay: float, retries: int) -> bool:
        actor, failure = _actor(runner, key), runner.keys.peek(key).failure
        if (trace := self._journal.keys.get(actor)) is None or trace.is_stopped:
            return False
        if failure is not None:
            return retries < (_TRIES_AFTER_CONFLICTS if isinstance(failure, Conflict) else _TRIES)
        if runner.keys.governor.holds_back(key):
            self._stop(actor)
        elif delay <= _SOON_SECONDS and trace.wrote:
            trace.steps += 1
            if trace.steps <= _MOST_STEPS:
                return True
            if trace.wrote_content:  # Otherwise it only polls, and says so in a status.
                self._stop(actor)
        return False

    def _stop(self, actor: Actor) -> None:
        self._journal.keys[actor].is_stopped = True
        self._journal.add("unsettled", _RESTLESS, actor)

    def _is_wanted(self, actor: Actor, cause: object) -> bool:
        if (trace := self._journal.keys.get(actor)) is not None:
            return not trace.is_stopped
        key = actor.key
        if not self._namespaces or (
            isinstance(key, Key) and (key.namespace or key.name) in self._namespaces
        ):
            return True
        if cause in ("enqueue", "enqueue_all"):
            return True
        causes = (key, cause.key) if isinstance(cause, ObjectChange) else (key,)
        return any(not each.written.isdisjoint(causes) for each in self._planner.overlays)

    def reconciled(self) -> set[calls.Collection]:
        own = (runner.view.own for runner in self.runners())
        found = (cache.resource for cache in own if cache is not None)
        return {calls.Collection.of(each) for each in found if each}


def loose_tasks() -> dict[asyncio.Task[Any], str]:
    """The asyncio tasks that the user's code has started, each with its function's name."""
    found: dict[asyncio.Task[Any], str] = {}
    for task in asyncio.all_tasks():
        outer = task.get_coro()
        # Within a run, a coroutine of ours is put around the user's.
        for work in (outer, getattr(outer, "cr_await", None)):
            if (code := getattr(work, "cr_code", None)) and is_the_users(code.co_filename):
                found.setdefault(task, code.co_name)
    return found


def _actor(runner: Runner, key: Any) -> Actor:
    return Actor(runner.name, runner.keys.cluster, key)
