"""The workers of one reconciler, from its start to its stop.

No key is held twice, not even by a reconciler and its successor, and no key is lost: what is
cancelled or left in the queue goes back to the reconciler, or on to its successor.
"""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from time import monotonic
from typing import TYPE_CHECKING, Any

from controllerkit._log import Logger
from controllerkit._metrics import Histogram
from controllerkit._tasks import Supervisor, call
from controllerkit._text import describe
from controllerkit.controller._callbacks import in_threads, is_async
from controllerkit.controller._host import Host
from controllerkit.controller._run import Requeue, Run, current_run
from controllerkit.controller._spans import traced
from controllerkit.errors import Conflict, Error, PermanentError
from controllerkit.queue import NO_KEY, ExponentialBackoff, Pending, WorkersQueue
from controllerkit.watch import State

if TYPE_CHECKING:
    from controllerkit.controller._reconciler import Reconciler

STUCK_SECONDS = 60.0
CANCEL_GRACE_SECONDS = 2.0
_SECONDS_BETWEEN_YIELDS = 0.0003
_REMEMBERED_FAILURES = 20_000
_FAILURES_WITH_TRACEBACKS = 32

KeyFilter = Callable[[Any], bool]


def _drop_tracebacks(error: BaseException | None) -> None:
    """A traceback pins all that its run had read."""
    while error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        error = error.__cause__ or error.__context__


class Runner:
    """`results` counts the runs that were no plain success; `durations` counts them all."""

    def __init__(self, reconciler: "Reconciler[Any]", host: Host) -> None:
        self.reconciler = reconciler
        self.name = reconciler.name
        self.needs_lease = reconciler.needs_lease
        self.host = host
        self.log = Logger(controller=self.name)
        self.thread = threading.get_ident()
        self.loop = asyncio.get_running_loop()
        self.durations = Histogram()
        self.results: Counter[str] = Counter()
        self.queue: WorkersQueue[Any] = WorkersQueue(reconciler.rate_limiter)
        self.waits = self.queue.time_waits()
        self.enqueue: Callable[[Any], None] = self.queue.add
        self.running: dict[Hashable, Run] = {}  # Shared with a predecessor that still has runs.
        self.failures: dict[Hashable, BaseException] = {}
        self.accepts: KeyFilter | None = None  # Keys that this refuses are another replica's.
        self.working = False
        self.stopped = False
        reconcile = reconciler.reconcile
        self._reconcile: Callable[..., Any] = (
            reconcile if is_async(reconcile) else in_threads(reconcile, reconciler.workers)
        )
        self._call: Callable[[Any], Any] = self._reconcile
        self._resumed: asyncio.Event | None = None  # Present while the workers are paused.
        self._progress: list[asyncio.Event] = []
        self._yield_at = 0.0
        self._tasks: Supervisor[str] = Supervisor(self._replace_task)

    @property
    def lineage(self) -> Hashable:
        """Keys pass to a successor for which this is equal."""
        return self.name

    async def prepare(self, *, patient: bool) -> None:
        """Get ready to work. If `patient`, a kind that cannot be read yet is no error."""

    def follow(self, predecessor: "Runner") -> None:
        """Take no key while `predecessor` holds it. Call this before `begin`."""
        self.running = predecessor.running

    def begin(self) -> None:
        if self.stopped or self.working:
            return
        self.working = True
        self._call = traced(self.name, self._call)
        for number in range(self.reconciler.workers):
            self._tasks.spawn(f"{self.name} worker {number}", self._work())
        self._tasks.spawn(f"{self.name} watchdog", self._report_stuck_runs())

    def runs(self, among: KeyFilter | None = None) -> list[Run]:
        mine = (run for run in self.running.values() if run.runner is self)
        return [run for run in mine if among is None or among(run.key)]

    def status(self) -> tuple[State, str]:
        return (State.RUNNING if self.working else State.STARTING), ""

    def cause(self, key: Hashable) -> str:
        """What woke `key` last."""
        return "retry" if self.queue.retries(key) else "enqueue"

    def restore(self, pending: Pending[Any]) -> None:
        self.queue.restore(pending)

    def halt(self) -> None:
        """Start no more runs."""
        self.stopped, self.working = True, False
        self._tasks.cancel(*self._idle_tasks())

    async def drain(
        self, timeout: float | None, among: KeyFilter | None = None, *, spare: bool = False
    ) -> None:
        """Let runs finish for `timeout`, then cancel them, and wait a little for that.

        With `spare`, runs that wait for the manager are neither awaited nor cancelled.
        """

        def left() -> list[Run]:
            return [run for run in self.runs(among) if not (spare and run.manager_calls)]

        def uncancelled() -> list[Run]:
            return [run for run in left() if not run.cancelled]

        await self._wait_until_none(uncancelled, timeout)
        for run in uncancelled():
            self.log.warning("cancelling a reconcile", key=str(run.key), at=run.waits_at()[0])
            run.cancel()
        if not await self._wait_until_none(left, CANCEL_GRACE_SECONDS):
            for run in left():
                where = run.waits_at()[0]
                self.log.error("reconcile ignores cancellation", key=str(run.key), at=where)

    async def wait_idle(self) -> None:
        await self._wait_until_none(self.runs, None)

    def notify(self) -> None:
        """Tell `drain` to look at the runs again."""
        for event in self._progress:
            event.set()

    def note_turn(self) -> None:
        """The event loop has just had a turn, so the workers need not give it another yet."""
        self._yield_at = monotonic() + _SECONDS_BETWEEN_YIELDS

    def hand_over(self) -> None:
        """Give waiting keys back to the reconciler, which keeps them or passes them on."""
        self.reconciler._retire(self, self.queue.take_pending())

    async def close(self) -> None:
        """Release everything. A run that ignored its cancellation is left behind."""
        self.halt()
        await self._tasks.stop(*self._idle_tasks())
        self.hand_over()

    def _replace_task(self, name: str, error: BaseException) -> None:
        """A callback can end its worker, by cancelling the task that it runs in."""
        if self.working:
            self.log.failure("a worker ended; starting another", error)
            is_worker = not name.endswith("watchdog")
            self._tasks.spawn(name, self._work() if is_worker else self._report_stuck_runs())

    def _idle_tasks(self) -> list[str]:
        busy = {run.task for run in self.runs()}
        return [name for name in self._tasks if self._tasks[name] not in busy]

    def _pause(self, paused: bool) -> None:
        if paused:
            self._resumed = self._resumed or asyncio.Event()
        elif self._resumed is not None:
            self._resumed.set()
            self._resumed = None

    async def _work(self) -> None:
        queue, running, durations = self.queue, self.running, self.durations
        call = self._call if self.reconciler.timeout is None else self._timed
        take, done, set_run = queue.take, queue.done, current_run.set
        task = asyncio.current_task()
        assert task is not None
        now = monotonic()
        while not self.stopped:
            if (key := take()) is NO_KEY:
                set_run(None)
                key = await queue.get()
                now = monotonic()
            if self._resumed or key in running or (self.accepts and not self.accepts(key)):
                await self._set_aside(key)
                now = monotonic()
                continue
            run = running[key] = Run(self, key, task, now)
            set_run(run)
            try:
                result = await call(key)
            except (Exception, asyncio.CancelledError) as error:
                await self._failed(run, error)
            else:
                if result is not None or run.trace or self.failures or queue.retried:
                    await self._returned(run, result)
            finally:
                del running[key]
                done(key)
                if run.wanted_by or self._progress or self.stopped or task.cancelling():
                    self._released(run)
            now = monotonic()
            durations.observe(now - run.started)
            # Callbacks that never wait must not starve timers and sockets.
            if now > self._yield_at:
                await asyncio.sleep(0)
                now = monotonic()
                self._yield_at = now + _SECONDS_BETWEEN_YIELDS

    async def _timed(self, key: Hashable) -> Any:
        deadline = asyncio.timeout(self.reconciler.timeout)
        try:
            async with deadline:
                return await self._call(key)
        except TimeoutError as error:
            if not deadline.expired():
                raise
            self.results["timeout"] += 1
            limit = self.reconciler.timeout
            raise TimeoutError(f"the reconcile ran longer than {limit:g} s") from error.__cause__

    async def _set_aside(self, key: Hashable) -> None:
        self.queue.done(key)
        if key in self.running:
            self.running[key].wanted_by = self
        elif self._resumed is not None:
            self.queue.add(key)
            await self._resumed.wait()
        else:
            self._disown(key)

    def _disown(self, key: Hashable) -> None:
        self.queue.forget(key)
        self.failures.pop(key, None)

    def _released(self, run: Run) -> None:
        # Only the run was cancelled, by us or by a task group of its own. Its worker goes on.
        while run.task.cancelling():
            run.task.uncancel()
        if (successor := run.wanted_by) is not None:
            successor.queue.add(run.key)
            if successor.stopped:
                successor.hand_over()
        if self.stopped:
            self.hand_over()
        self.notify()

    async def _returned(self, run: Run, result: object) -> None:
        if result is not None and not isinstance(result, Requeue):
            wrong = f"a reconcile returns None or Requeue, not {type(result).__name__}"
            await self._failed(run, PermanentError(wrong))
            return
        self.queue.forget(run.key)
        self.failures.pop(run.key, None)
        self._after_success(run, result)
        if result is not None:
            self.results["requeue_after" if result.after else "requeue"] += 1
            self.queue.add_after(run.key, result.after)

    async def _failed(self, run: Run, error: BaseException) -> None:
        key, limit = run.key, self.reconciler.max_retries
        if run.cancelled:
            self.results["cancelled"] += 1
            self.queue.add(key)
            return
        if isinstance(error, asyncio.CancelledError) and run.task.cancelling():
            self.queue.add(key)
            raise error  # The worker itself was cancelled, as when the event loop closes.
        retries = self.queue.retries(key)
        give_up = isinstance(error, PermanentError) or (limit is not None and retries >= limit)
        self.results["error"] += 1
        self._remember(run, error, give_up)
        if give_up:
            self.results["terminal"] += 1
            self.queue.forget(key)
            await self._tell_given_up(key, error)
        self._after_failure(run, error)
        if not give_up:
            self._retry(key, retries)

    def _retry(self, key: Hashable, retries: int) -> None:
        try:
            self.queue.add_rate_limited(key)
        except Exception as error:
            self.log.failure("the rate limiter failed; using the default", error, key=str(key))
            self.queue.add_after(key, ExponentialBackoff().delay(key, retries))

    def _remember(self, run: Run, error: BaseException, give_up: bool) -> None:
        before = self.failures.pop(run.key, None)
        self.failures[run.key] = error
        if len(self.failures) > _REMEMBERED_FAILURES:
            del self.failures[next(iter(self.failures))]
        log = Logger(**run.log_fields(), error=describe(error))
        event = "reconcile failed; giving up" if give_up else "reconcile failed; will retry"
        if isinstance(error, Conflict) and not give_up:
            log.info(event)
        elif isinstance(error, Error) or (before and describe(before) == describe(error)):
            log.error(event)
        else:
            log.failure(event, error)
        if len(self.failures) > _FAILURES_WITH_TRACEBACKS:
            _drop_tracebacks(error)

    async def _tell_given_up(self, key: Hashable, error: BaseException) -> None:
        if self.reconciler.on_give_up is not None:
            try:
                await call(self.reconciler.on_give_up, key, error)
            except (Exception, asyncio.CancelledError) as failure:
                self.log.failure("on_give_up failed", failure, key=str(key))

    def _after_success(self, run: Run, result: Requeue | None) -> None:
        pass

    def _after_failure(self, run: Run, error: BaseException) -> None:
        pass

    async def _wait_until_none(self, runs: Callable[[], list[Run]], timeout: float | None) -> bool:
        event = asyncio.Event()
        self._progress.append(event)
        try:
            async with asyncio.timeout(timeout):
                while runs():
                    await event.wait()
                    event.clear()
        except TimeoutError:
            return not runs()
        finally:
            self._progress.remove(event)
        return True

    async def _report_stuck_runs(self) -> None:
        while True:
            await asyncio.sleep(STUCK_SECONDS / 4)
            for run in self.runs():
                if not run.reported_stuck and (age := monotonic() - run.started) > STUCK_SECONDS:
                    run.reported_stuck = True
                    self.log.warning(
                        "reconcile is still running",
                        key=str(run.key),
                        seconds=round(age),
                        at=run.waits_at(),
                    )
