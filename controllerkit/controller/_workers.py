"""The pool of workers that takes keys from a schedule and calls one callback with each.

No key is held twice, not even by a reconciler and its successor, and no key is lost: one whose run
is cancelled goes back into the queue.
"""

import asyncio
import itertools
from collections.abc import Callable, Coroutine, Hashable
from functools import partial
from time import monotonic
from typing import Any

from controllerkit._masking import begin_masking, mask_error
from controllerkit._metrics import Histogram
from controllerkit._tasks import Supervisor
from controllerkit.controller._host import Phase
from controllerkit.controller._outcomes import Outcomes
from controllerkit.controller._run import (
    CANCEL_GRACE_SECONDS,
    KeyFilter,
    Run,
    Schedule,
    TimedOut,
    as_failure,
    current_run,
    recording_timeout,
)
from controllerkit.queue import NO_KEY

STUCK_SECONDS = 60.0
_SHORTEST_SWEEP = 0.01
# Each run that outlasts its timeout may hold a thread, so only this many give up their worker.
_MOST_REPLACED = 100

Callback = Callable[[Any], Any]


def _is_in_a_run() -> bool:
    return (run := current_run.get()) is not None and run.active


class Workers:
    """`on_refused` hears of keys that may not run; `hand_over` empties the queue after `halt`."""

    _call: Callback

    def __init__(
        self,
        schedule: Schedule,
        outcomes: Outcomes,
        on_refused: Callable[[Any], None],
        hand_over: Callable[[], None],
    ) -> None:
        self.phase = Phase.NEW
        self.durations = Histogram()
        self._schedule = schedule
        self._outcomes = outcomes
        self._on_refused = on_refused
        self._hand_over = hand_over
        self._resumed: asyncio.Event | None = None  # Present while the workers are paused.
        self._timeout: float | None = None
        self._numbers = itertools.count()
        self._tasks: Supervisor[str] = Supervisor(self._replace_task)

    def begin(self, call: Callback, count: int, timeout: float | None) -> None:
        self.phase = Phase.WORKING
        self._call, self._timeout = call, timeout
        for _ in range(count):
            self._tasks.spawn(self._worker_name(), self._paced_worker())
        self._tasks.spawn(self._watchdog_name(), self._watch_runs())

    @property
    def paused(self) -> bool:
        return self._resumed is not None

    def pause(self, paused: bool) -> None:
        if paused:
            self._resumed = self._resumed or asyncio.Event()
        elif self._resumed is not None:
            self._resumed.set()
            self._resumed = None

    def halt(self) -> None:
        """Start no more runs."""
        self.phase = Phase.HALTED
        self._tasks.cancel(*self._idle_tasks())

    async def drain(self, timeout: float | None, among: KeyFilter | None, spare: bool) -> None:
        """Let runs finish for `timeout`, then cancel them, and wait a little for that.

        With `spare`, a run that is inside a call such as `manager.restart` is neither awaited nor
        cancelled, since that call may be the one that drains it.
        """
        schedule, log = self._schedule, self._schedule.log

        def left() -> list[Run]:
            return [run for run in schedule.runs(among) if not (spare and run.manager_calls)]

        def uncancelled() -> list[Run]:
            return [run for run in left() if not run.cancelled]

        await schedule.wait_until_none(uncancelled, timeout)
        for run in uncancelled():
            log.warning("cancelling a reconcile", key=str(run.key), at=run.waits_at()[0])
            run.cancel()
        if not await schedule.wait_until_none(left, CANCEL_GRACE_SECONDS):
            for run in left():
                log.error("reconcile ignores cancellation", key=str(run.key), at=run.waits_at()[0])

    async def close(self) -> None:
        """End the workers. One whose run has ignored its cancellation is left behind."""
        self.halt()
        await self._tasks.stop(*self._idle_tasks())

    def _paced_worker(self) -> Coroutine[Any, Any, None]:
        return self._schedule.runtime.pacer.run(self._work, self._schedule, _is_in_a_run)

    async def _work(self) -> None:
        schedule, outcomes, call = self._schedule, self._outcomes, self._call
        queue, running, waiters = schedule.queue, schedule.running, schedule.waiters
        take, done, set_run = queue.take, queue.done, current_run.set
        failures, waiting = outcomes.failures, outcomes.waiting
        observe, halted = self.durations.observe, Phase.HALTED
        task = asyncio.current_task()
        assert task is not None
        # A sweep can tell from `started` when a run is due, unless the loop has its own time.
        loop_time, limit = task.get_loop().time, self._timeout
        has_own_time = limit and abs(loop_time() - monotonic()) > 1
        now, secrets = monotonic(), begin_masking()
        while self.phase is not halted:
            if (key := take()) is NO_KEY:
                set_run(None)
                key = await queue.get()
                now = monotonic()
            if (
                self._resumed
                or key in running
                or (schedule.accepts and not schedule.accepts(key))
                or (schedule.withholds and schedule.withholds(key))
            ):
                await self._set_aside(key)
                now = monotonic()
                continue
            run = running[key] = Run(schedule, key, task, now)
            if has_own_time:
                run.due = loop_time() + (limit or 0)
            set_run(run)
            try:
                result = await call(key)
            except (Exception, asyncio.CancelledError, SystemExit, BaseExceptionGroup) as error:
                await outcomes.raised(run, _failure_of(run, error))
            else:
                if result is not None or run.activity or failures or waiting or queue.retried:
                    await outcomes.returned(run, result)
            finally:
                del running[key]
                done(key)
                # A cancelled timer's context keeps the run alive for a while, so free what it read.
                run.activity = None
                if secrets.any:
                    secrets = begin_masking()
                if run.pass_on or waiters or self.phase is halted or task.cancelling():
                    self._released(run)
            now = monotonic()
            observe(now - run.started)
            if run.replaced:
                return
            # Callbacks that never wait must not starve timers and sockets.
            if now > schedule.yield_at:
                await asyncio.sleep(0)
                schedule.note_turn()
                now = monotonic()

    async def _set_aside(self, key: Hashable) -> None:
        queue = self._schedule.queue
        queue.done(key)
        if (run := self._schedule.running.get(key)) is not None:
            run.pass_on = partial(self._take_from_predecessor, key)
        elif self._resumed is not None:
            queue.add(key)
            await self._resumed.wait()
        else:
            self._on_refused(key)

    def _take_from_predecessor(self, key: Hashable) -> None:
        self._schedule.queue.add(key)
        if self.phase is Phase.HALTED:
            self._hand_over()

    def _released(self, run: Run) -> None:
        # Only the run was cancelled, by us or by a task group of its own. Its worker goes on.
        while run.task.cancelling():
            run.task.uncancel()
        if run.pass_on is not None:
            run.pass_on()
        if self.phase is Phase.HALTED:
            self._hand_over()
        self._schedule.notify()

    def _replace_task(self, name: str, error: BaseException) -> None:
        """Start a task again that has died. A callback can kill its worker by cancelling it."""
        if self.phase is Phase.WORKING:
            self._schedule.log.failure("a worker ended; starting another", error)
            is_worker = name != self._watchdog_name()
            self._tasks.spawn(name, self._paced_worker() if is_worker else self._watch_runs())

    def _worker_name(self) -> str:
        return f"{self._schedule.name} worker {next(self._numbers)}"

    def _watchdog_name(self) -> str:
        return f"{self._schedule.name} watchdog"

    def _idle_tasks(self) -> list[str]:
        busy = {run.task for run in self._schedule.runs()}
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
        for run in self._schedule.runs():
            age = monotonic() - run.started
            if age > STUCK_SECONDS and not run.reported_stuck:
                run.reported_stuck = True
                where = {"key": str(run.key), "seconds": round(age), "at": run.waits_at()}
                self._schedule.log.warning("reconcile is still running", **where)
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
            elif sum(each.replaced for each in self._schedule.runs()) < _MOST_REPLACED:
                run.replaced = True
                self._tasks.spawn(self._worker_name(), self._take_place_of(run))
        return later

    async def _take_place_of(self, run: Run) -> None:
        """A thread cannot be cancelled. It keeps its key, but must not hold up the other keys."""
        assert run.timed_out is not None
        log = self._schedule.log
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
    mask_error(failure)
    return failure
