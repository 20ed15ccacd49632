"""Waiting until a manager has nothing left to do, and moving its delays forward."""

import asyncio
import math
from collections.abc import Callable, Coroutine, Hashable, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, suppress
from typing import Any

from controllerkit._checks import check_positive
from controllerkit._tasks import deadline, together
from controllerkit._text import abridged
from controllerkit.cluster import Cluster
from controllerkit.controller import Phase, Runner
from controllerkit.errors import KindNotServed, Unreachable, WaitTimeout
from controllerkit.manager import Manager, ManagerPhase, snapshot_of
from controllerkit.watch import UNREADABLE, State, relist

_POLL_SECONDS = 0.002
# A failure may be transient, so `settle` waits through short backoffs, this many times for a key.
_SHORT_BACKOFF_SECONDS = 0.5
_RETRIES = 10


async def settle(manager: Manager, timeout: float = 10) -> None:
    """Return when the manager has seen all that the server holds, and has nothing to do now.

    It lists every cached kind again. A `FaultProxy` records those lists, and they overtake delayed
    or dropped events. It also waits until Events are sent, and a free Lease or shard is taken.
    It does not wait for a requeue, on a standby, or for a kind that is forbidden or not served.

    A failing key gets up to ten retries that are each due within 0.5 s. If it still fails, or was
    given up, its error is raised. After `timeout` seconds, that error is raised too, or else a
    `WaitTimeout` that says what is busy.
    """
    watcher = _Watcher(manager, waits_for_retries=True)
    try:
        async with watcher.within(timeout):
            await watcher.until_quiet()
    except WaitTimeout as error:
        if (failure := watcher.failure()) is None:
            raise
        failure.add_note(str(error))
    else:
        failure = watcher.failure()
    if failure is not None:
        raise failure


async def skip_ahead(manager: Manager, seconds: float, timeout: float = 10) -> None:
    """Run every requeue and retry that the next `seconds` would bring, in order, without waiting.

    `ctx.now()` moves forward and stays there. The system's and the server's clocks do not, and
    neither do `resync`, Leases or a task's backoff. A key that fails is no error here; `settle`
    raises that.
    """
    if not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
        raise ValueError(f"seconds must be a finite number, 0 or more, got {seconds!r}")
    watcher = _Watcher(manager, waits_for_retries=False)
    async with watcher.within(timeout):
        await watcher.until_quiet()
        while seconds > 0:
            waiting = [(r.queue, r.queue.take_pending()) for r in watcher.runners()]
            step = min([seconds, *(p.delay for _, keys in waiting for p in keys if p.delay)])
            for queue, keys in waiting:
                for pending in keys:
                    queue.restore(pending._replace(delay=pending.delay - step))
            snapshot_of(manager).clock.advance(step)
            seconds -= step
            await watcher.until_idle()
        await watcher.until_quiet()


class _Watcher:
    def __init__(self, manager: Manager, *, waits_for_retries: bool) -> None:
        if not isinstance(manager, Manager):
            raise TypeError(f"expected a Manager, not {type(manager).__name__}")
        self._manager = manager
        self._waits_for_retries = waits_for_retries
        self._first_retries: dict[tuple[Runner, Hashable], int] = {}
        self._doing = "objects keep changing"

    def runners(self) -> list[Runner]:
        return [each.runner for each in snapshot_of(self._manager).controllers]

    def within(self, timeout: float) -> AbstractAsyncContextManager[object]:
        def overdue() -> WaitTimeout:
            reasons = [*self._work(), *self._manager.health().problems] or [self._doing]
            why = "; ".join(abridged(reasons, 5))
            return WaitTimeout(f"the manager is still busy after {timeout:g} s: {why}")

        check_positive("timeout", timeout)
        return deadline(timeout, overdue)

    async def until_quiet(self) -> None:
        """List every kind again, and repeat until that brings no change or causes no run."""
        await self.until_idle()
        while True:
            changes: list[None] = []
            runs = self._count_runs()
            with ExitStack() as stack:
                for cache in [cache for each in self._clusters() for cache in each.caches]:
                    stack.callback(cache.subscribe(_counter(changes)))
                self._doing = "Events are being sent"
                await self._in_each(lambda cluster: cluster.events.flush())
                self._doing = "the caches are being listed again"
                await self._in_each(_await_new_kinds)
                await self._in_each(lambda each: together(relist(cache) for cache in each.caches))
                self._doing = "objects keep changing"
                await self.until_idle()
            if not changes or runs == self._count_runs():
                await self._in_each(lambda cluster: cluster.events.flush())
                return

    async def until_idle(self) -> None:
        pause = 0.0
        while True:
            await asyncio.sleep(pause)
            snapshot = snapshot_of(self._manager)
            if snapshot.error is not None:
                await self._manager.wait()
            if snapshot.phase not in (ManagerPhase.STARTING, ManagerPhase.RUNNING):
                raise RuntimeError(f"the manager is {snapshot.phase.value}")
            if next(self._work(), None) is None:
                return
            pause = _POLL_SECONDS

    def failure(self) -> BaseException | None:
        failures = [(runner, key) for runner in self.runners() for key in runner.keys.failing]
        if not failures:
            return None
        runner, key = failures[0]
        error = runner.keys.peek(key).failure
        assert error is not None
        others = f" (failing keys in all: {len(failures)})" if failures[1:] else ""
        note = f'controller "{runner.name}" still fails for {key}{others}'
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        return error

    def _work(self) -> Iterator[str]:
        snapshot = snapshot_of(self._manager)
        if snapshot.changing:
            yield "a start, stop or restart is under way"
        if snapshot.in_transition:
            yield "it is taking its lease or its shards"
        yield from snapshot.loading()
        for runner, status, runs in snapshot.controllers:
            for run in runs:
                if not self._is_out_of_retries(runner, run.key):
                    yield f"{runner.name} runs {run.key} at {run.waits_at()[0]}"
            for task in runner.tasks.stopping():
                yield f"{runner.name} waits for a task of {task.key} at {task.waits_at()[0]}"
            if runner.view.cluster.state is not State.RUNNING:
                continue
            if status.state is State.STARTING and runner.phase is not Phase.HALTED:
                yield f"{runner.name} is starting"
            if runner.phase is not Phase.WORKING or (
                status.state in UNREADABLE and runner.gate.paused
            ):
                continue
            for key, delay, retries, _ in runner.queue.all_pending():
                soon = retries and self._waits_for_retries and delay <= _SHORT_BACKOFF_SECONDS
                if (soon or not delay) and not self._is_out_of_retries(runner, key):
                    yield f"{runner.name} has yet to run {key}"

    def _is_out_of_retries(self, runner: Runner, key: Hashable) -> bool:
        if not self._waits_for_retries:
            return False
        retries = runner.queue.retries(key)
        return retries - self._first_retries.setdefault((runner, key), retries) >= _RETRIES

    def _count_runs(self) -> int:
        return sum(sum(runner.workers.durations.counts) for runner in self.runners())

    def _clusters(self) -> list[Cluster]:
        """The clusters that answer. Nothing can be done in the others, so they are not awaited."""
        clusters = snapshot_of(self._manager).clusters.all()
        return [each for each in clusters if each.state is State.RUNNING]

    async def _in_each(self, work: Callable[[Cluster], Coroutine[Any, Any, None]]) -> None:
        async def unless_down(cluster: Cluster) -> None:
            try:
                await cluster.guard(work(cluster))
            except Unreachable:
                if cluster.name is None:
                    raise

        await together(map(unless_down, self._clusters()))


async def _await_new_kinds(cluster: Cluster) -> None:
    """Wait for caches whose kind has just been installed. They look only every few seconds."""
    for cache in cluster.caches:
        with suppress(KindNotServed):
            while cache.state is State.WAITING_FOR_KIND and cache in cluster.caches:
                await cluster.client.resolve(cache.spec.kind, refresh=True)
                await asyncio.sleep(0.05)


def _counter(changes: list[None]) -> Callable[[Any, Any], None]:
    def count(old: Any, new: Any) -> None:
        if old is not new:
            changes.append(None)

    return count
