"""The pool of workers that takes keys from the queue and calls one callback with each.

No key is held twice, not even by a reconciler and its successor, and no key is lost: one whose run
is cancelled goes back into the queue.
"""

import asyncio
import itertools
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

from controllerkit._masking import begin_masking, mask_error
from controllerkit._measurements import Histogram
from controllerkit._tasks import Supervisor
from controllerkit.controller.host import Phase
from controllerkit.controller.loop.gate import Gate
from controllerkit.controller.loop.key_table import KeyTable
from controllerkit.controller.loop.outcomes import Outcomes
from controllerkit.controller.loop.run import (
    CANCEL_GRACE_SECONDS,
    KeyFilter,
    Run,
    TimedOut,
    as_failure,
    current_run,
    recording_timeout,
)
from controllerkit.errors import NotReady
from controllerkit.queue import NO_KEY

STUCK_SECONDS = 60.0
_SECONDS_BETWEEN_YIELDS = 0.0003
_SHORTEST_SWEEP = 0.01
# Each run that outlasts its timeout may hold a thread, so only this many give up their worker.
_MOST_REPLACED = 100

Callback = Callable[[Any], Any]


def _is_in_a_run() -> bool:
    return (run := current_run.get()) is not None and run.active


class Workers:
    """`count` workers call `call`. `hand_over` empties the queue after `halt`."""

    def __init__(
        self,
        keys: KeyTable,
        gate: Gate,
        call: Callback,
        outcomes: Outcomes,
        hand_over: Callable[[], None],
        count: int,
        timeout: float | None,
    ) -> None:
        self.phase = Phase.NEW
        self.durations = Histogram()
        self._keys = keys
        self._gate = gate
        self._call = call
        self._outcomes = outcomes
        self._hand_over = hand_over
        self._count = count
        self._timeout = timeout
        self._numbers = itertools.count()
        self._tasks: Supervisor[str] = Supervisor(self._replace_task)

    def begin(self) -> None:
        self.phase = Phase.WORKING
        for _ in range(self._count):
            self._tasks.spawn(self._worker_name(), self._paced_worker())
        self._tasks.spawn(self._watchdog_name(), self._watch_runs())

    def halt(self) -> None:
        """Start no more runs."""
        self.phase = Phase.HALTED
        self._tasks.cancel(*self._idle_tasks())

    async def drain(self, timeout: float | None, among: KeyFilter | None, spare: bool) -> None:
        """Let runs finish for `timeout`, then cancel them, and wait a little for that.

        With `spare`, a run that is inside a call such as `manager.restart` is neither awaited nor
        cancelled, since that call may be the one that drains it.
        """
        keys, log = self._keys, self._keys.log

        def left() -> list[Run]:
            return [run for run in keys.runs(among) if not (spare and run.manager_calls)]

        def uncancelled() -> list[Run]:
            return [run for run in left() if not run.cancelled]

        await keys.runs_changed.until(lambda: not uncancelled(), timeout)
        for run in uncancelled():
            log.warning("cancelling a reconcile", key=str(run.key), at=run.waits_at()[0])
            run.cancel()
        if not await keys.runs_changed.until(lambda: not left(), CANCEL_GRACE_SECONDS):
            for run in left():
                log.error("reconcile ignores cancellation", key=str(run.key), at=run.waits_at()[0])

    async def close(self) -> None:
        """End the workers. One whose run has ignored its cancellation is left behind."""
        self.halt()
        await self._tasks.stop(*self._idle_tasks())

    def _paced_worker(self) -> Coroutine[Any, Any, None]:
        return self._keys.runtime.pacer.run(self._work, self._keys, _is_in_a_run)

    async def _work(self) -> None:
        keys, task = self._keys, asyncio.current_task()
        assert task is not None
        # A sweep can tell from `started` when a run is due, unless the loop has its own time.
        loop_time, limit = task.get_loop().time, self._timeout
        has_own_time = limit and abs(loop_time() - monotonic()) > 1
        secrets, pacer, halted = begin_masking(), keys.runtime.pacer, Phase.HALTED
        states, retried = keys.with_state, keys.queue.retried
        while self.phase is not halted:
            if (key := self._gate.take()) is NO_KEY:
                current_run.set(None)
                key = await self._gate.next_key()
            run = keys.running[key] = Run(keys, key, task, monotonic())
            if has_own_time:
                run.due = loop_time() + (limit or 0)
            current_run.set(run)
            try:
                result = await self._call(key)
            except (Exception, asyncio.CancelledError, SystemExit, BaseExceptionGroup) as error:
                await self._outcomes.conclude(run, None, _failure_of(run, error))
            else:
                # A run that has recorded nothing, of a key with no past, needs no conclusion.
                if result is not None or run.activity or key in states or key in retried:
                    await self._outcomes.conclude(run, result, None)
            finally:
                del keys.running[key]
                keys.queue.done(key)
                # A cancelled timer's context keeps the run alive a while, so free what it read.
                run.activity = None
                # Only the run was cancelled, by us or by its own task group. Its worker goes on.
                while task.cancelling():
                    task.uncancel()
                if run.pass_on is not None:
                    run.pass_on()
                if self.phase is halted:
                    self._hand_over()
                keys.runs_changed.notify()
            if secrets.any:
                secrets = begin_masking()
            now = monotonic()
            self.durations.observe(now - run.started)
            if run.replaced:
                return
            # Callbacks that never wait must not starve timers and sockets.
            if now - pacer.step_began > _SECONDS_BETWEEN_YIELDS:
                await asyncio.sleep(0)

    def _replace_task(self, name: str, error: BaseException) -> None:
        """Start a task again that has died. A callback can kill its worker by cancelling it."""
        if self.phase is Phase.WORKING:
            self._keys.log.failure("a worker ended; starting another", error)
            is_worker = name != self._watchdog_name()
            self._tasks.spawn(name, self._paced_worker() if is_worker else self._watch_runs())

    def _worker_name(self) -> str:
        return f"{self._keys.name} worker {next(self._numbers)}"

    def _watchdog_name(self) -> str:
        return f"{self._keys.name} watchdog"

    def _idle_tasks(self) -> list[str]:
        busy = {run.task for run in self._keys.runs()}
        return [name for name in self._tasks if self._tasks[name] not in busy]

    async def _watch_runs(self) -> None:
        """Report stuck runs and time them out. One sweep for all spares each run a timer.

        Sweeps are at most a timeout apart, so each run is seen before it is due.
        """
        now, limit = asyncio.get_running_loop().time, self._timeout
        period = max(min(STUCK_SECONDS / 4, limit or STUCK_SECONDS), _SHORTEST_SWEEP)
        while True:
            await asyncio.sleep(min([period, *(due - now() for due in self._sweep(now()))]))

    def _sweep(self, now: float) -> list[float]:
        """Act on the runs that are due, and return the moments at which the others are."""
        later, limit = [], self._timeout
        for run in self._keys.runs():
            age = monotonic() - run.started
            if age > STUCK_SECONDS and not run.reported_stuck:
                run.reported_stuck = True
                where = {"key": str(run.key), "seconds": round(age), "at": run.waits_at()}
                self._keys.log.warning("reconcile is still running", **where)
            if limit is None or run.cancelled or run.failed or run.replaced:
                continue
            if run.due is None:
                run.due = now + limit - age
            if run.due > now:
                later.append(run.due)
            elif run.timed_out is None:
                run.timed_out = TimedOut(f"the reconcile ran longer than {limit:g} s")
                self._outcomes.results["timeout"] += 1
                run.task.cancel()
                run.due = now + CANCEL_GRACE_SECONDS
                later.append(run.due)
            elif sum(each.replaced for each in self._keys.runs()) < _MOST_REPLACED:
                run.replaced = True
                self._tasks.spawn(self._worker_name(), self._take_place_of(run))
        return later

    async def _take_place_of(self, run: Run) -> None:
        """A thread cannot be cancelled. It keeps its key, but must not hold up the other keys."""
        assert run.timed_out is not None
        log = self._keys.log
        log.error("reconcile goes on past its timeout", key=str(run.key), at=run.waits_at()[0])
        current_run.set(run)
        recording_timeout.set(True)
        await self._outcomes.show_failure(run, run.timed_out)
        recording_timeout.set(False)
        current_run.set(None)
        if self.phase is Phase.WORKING:
            await self._paced_worker()


def _failure_of(run: Run, error: BaseException) -> BaseException:
    if run.timed_out and isinstance(error, asyncio.CancelledError) and run.task.cancelling() < 2:
        failure: BaseException = TimeoutError(str(run.timed_out))
        failure.__cause__ = error
    else:
        failure = as_failure(error)
    # A plain wait has masked its own text, and nothing else of it is shown.
    if type(failure) is not NotReady or failure.__context__ or failure.__cause__:
        mask_error(failure)
    return failure
