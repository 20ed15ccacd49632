"""What follows a run: nothing, a wait, a requeue, a retry, giving up, or a run for new changes.

This is the only place that decides it.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable
from itertools import filterfalse
from typing import Any

from controllerkit._bounded import BoundedDict
from controllerkit._log import Logger
from controllerkit._tasks import call
from controllerkit._text import describe
from controllerkit.controller._reconciler import Reconciler
from controllerkit.controller._run import (
    Requeue,
    Run,
    Schedule,
    Trigger,
    log_failed_attempt,
    not_ready,
)
from controllerkit.controller._showing import Showing
from controllerkit.controller.dependencies._own_writes import paths_of
from controllerkit.controller.dependencies._tracker import Tracker
from controllerkit.errors import Conflict, NotReady, PermanentError
from controllerkit.queue import ExponentialBackoff

SELF_WAKES = 32
UNWATCHED_SECONDS = 60.0
REMEMBERED_ABSENT = 1000
_SLOWEST_SELF_WAKE = 60.0
_REMEMBERED_FAILURES = 20_000
_FAILURES_WITH_TRACEBACKS = 32


class Outcomes:
    """`results` counts the runs that were no plain success. `failures` has each key's last error.

    `waiting` has the keys whose last run raised `NotReady`. A controller sets `exists` and
    `on_failure`, which need its cache.
    """

    def __init__(
        self,
        reconciler: Reconciler[Any],
        schedule: Schedule,
        tracker: Tracker,
        showing: Showing | None,
    ) -> None:
        self.results: Counter[str] = Counter()
        self.failures: BoundedDict[Hashable, BaseException] = BoundedDict(_REMEMBERED_FAILURES)
        self.waiting: BoundedDict[Hashable, NotReady] = BoundedDict(_REMEMBERED_FAILURES)
        self.exists: Callable[[Any], object] | None = None
        self.on_failure: Callable[[Run, BaseException], None] = lambda run, error: None
        self._reconciler = reconciler
        self._schedule = schedule
        self._queue = schedule.queue
        self._tracker = tracker
        self._showing = showing
        # A key whose object does not exist keeps its subscriptions. So that they cannot pile up,
        # only the most recent such keys are kept.
        self._absent: BoundedDict[Hashable, None] = BoundedDict(REMEMBERED_ABSENT, self._expire)

    async def returned(self, run: Run, result: object) -> None:
        if result is not None and not isinstance(result, Requeue):
            wrong = f"a reconcile returns None or Requeue, not {type(result).__name__}"
            await self.raised(run, PermanentError(wrong))
            return
        self._clear(run.key)
        after = None if result is None else self._schedule.delay_of(result)
        if self._schedule.tracked:
            self._tracker.commit(run)
            self._follow_success(run, after)
        if after is not None:
            self.results["requeue_after" if after else "requeue"] += 1
            self._queue.add_after(run.key, after)

    async def raised(self, run: Run, error: BaseException) -> None:
        key, limit = run.key, self._reconciler.max_retries
        run.failed = True
        if run.cancelled:
            self.results["cancelled"] += 1
            self._queue.add(key)
            return
        if isinstance(error, asyncio.CancelledError) and run.task.cancelling():
            self._queue.add(key)
            raise error  # The worker itself was cancelled, as when the event loop closes.
        if (wait := not_ready(error, cleaning=run.cleaning)) is not None:
            self._wait(run, wait)
            return
        self.waiting.pop(key, None)
        retries = self._queue.retries(key)
        give_up = isinstance(error, PermanentError) or (limit is not None and retries >= limit)
        self.results["error"] += 1
        self._report(run, error, give_up)
        await self.show_failure(run, error)
        if give_up:
            self.results["terminal"] += 1
            self._queue.forget(key)
            await self._tell_given_up(key, error)
        if self._schedule.tracked:
            self._follow_failure(run)
        self.on_failure(run, error)
        if not give_up:
            self._retry(key, retries)

    async def show_failure(self, run: Run, error: BaseException) -> None:
        if self._showing is not None:
            await self._showing.failure(run, error)

    def forget(self, key: Hashable) -> None:
        """Drop all that is known of a key that will not run here."""
        self._clear(key)
        self._tracker.forget(key)

    def _clear(self, key: Hashable) -> None:
        self._queue.forget(key)
        self.failures.pop(key, None)
        self.waiting.pop(key, None)

    def _wait(self, run: Run, wait: NotReady) -> None:
        """The run did not get to its end, so the key keeps what its earlier runs read as well."""
        before = self.waiting.get(run.key)
        if before is None or before.reason != wait.reason:
            Logger(**run.log_fields()).info("not ready; waiting", reason=str(wait))
            if self._showing is not None:
                self._showing.new_wait(run, wait)
        self._clear(run.key)
        self.waiting[run.key] = NotReady(wait.reason, wait.message, wait.after)  # No traceback.
        self.results["waiting"] += 1
        if self._schedule.tracked:
            self._follow_success(run, wait.after)
        if wait.after is not None:
            self._queue.add_after(run.key, wait.after)

    def _note_if_absent(self, key: Hashable) -> bool:
        if self.exists is None or self.exists(key):
            return self.exists is None
        if self._tracker.knows(key) or key in self.failures or key in self.waiting:
            self._absent[key] = None
        return True

    def _expire(self, key: Hashable) -> None:
        """Forget the oldest absent key, unless it has work left. Its next run notes it again."""
        idle = key not in self._schedule.running and self._queue.pending(key) is None
        idle = idle and not self._tracker.tasks.is_alive(key)
        if idle and self.exists is not None and not self.exists(key):
            self.forget(key)

    def _follow_success(self, run: Run, after: float | None) -> None:
        """Queue the key again for changes during its run. Slow it if they are all its own."""
        key, activity, causes = run.key, run.record(), self._schedule.causes
        wakes = self._tracker.self_wakes.pop(key, 0) + 1
        absent = self._note_if_absent(key)
        if after is not None or activity.read_unwatched:
            if self._queue.pending(key) is None:
                causes[key] = Trigger.UNWATCHED if after is None else Trigger.REQUEUE
        elif absent and self._queue.pending(key) is None:
            causes.pop(key, None)
        if activity.read_unwatched:
            self._queue.add_after(key, UNWATCHED_SECONDS)
        if not (changes := activity.changes):
            return
        # To prove that a change was the run's own write, objects must be decoded. So a cheap guess
        # is used until the key has woken itself so often that it is about to be slowed.
        is_own = activity.writes.caused if wakes > SELF_WAKES else activity.writes.candidates
        foreign = next(filterfalse(is_own, changes), None)
        if foreign is not None or after == 0:
            self._tracker.wake_now(key, *(foreign or changes[-1]))
            return
        self._tracker.self_wakes[key] = wakes
        if wakes <= SELF_WAKES:
            self._tracker.wake_now(key, *changes[-1])
            return
        if wakes == SELF_WAKES + 1:
            fields = sorted({".".join(path) for change in changes for path in paths_of(change)})
            log = self._schedule.log
            log.warning("key keeps waking itself; slowing it", key=str(key), fields=fields)
        causes[key] = Trigger.OWN_WRITE
        self._queue.add_after(key, min(2.0 ** min(wakes - SELF_WAKES - 1, 10), _SLOWEST_SELF_WAKE))

    def _follow_failure(self, run: Run) -> None:
        """Somebody else's change cuts the backoff short. The run's own writes do not."""
        key, activity = run.key, run.record()
        self._tracker.self_wakes.pop(key, None)
        self._note_if_absent(key)
        if activity.read_unwatched:
            self._queue.add_after(key, UNWATCHED_SECONDS)
        foreign = next(filterfalse(activity.writes.caused, activity.changes), None)
        if foreign is not None:
            self._tracker.wake_now(key, *foreign)
        elif self._queue.pending(key) is None or activity.read_unwatched:
            self._schedule.causes[key] = Trigger.RETRY

    def _retry(self, key: Hashable, retries: int) -> None:
        try:
            self._queue.add_rate_limited(key)
        except (Exception, SystemExit) as error:
            log = self._schedule.log
            log.failure("the rate limiter failed; using the default", error, key=str(key))
            self._queue.add_after(key, ExponentialBackoff().delay(key, retries))

    def _report(self, run: Run, error: BaseException, give_up: bool) -> None:
        before = self.failures.get(run.key)
        self.failures[run.key] = error
        event = "reconcile failed; giving up" if give_up else "reconcile failed; will retry"
        if isinstance(error, Conflict) and not give_up:
            Logger(**run.log_fields(), error=describe(error)).info(event)
        else:
            log_failed_attempt(run, event, error, before)
        if len(self.failures) > _FAILURES_WITH_TRACEBACKS:
            _drop_tracebacks(error)

    async def _tell_given_up(self, key: Hashable, error: BaseException) -> None:
        if self._reconciler.on_give_up is not None:
            try:
                await call(self._reconciler.on_give_up, key, error)
            except (Exception, asyncio.CancelledError, SystemExit) as failure:
                self._schedule.log.failure("on_give_up failed", failure, key=str(key))


def _drop_tracebacks(error: BaseException | None) -> None:
    """Free the memory of a failed run: its traceback refers to every object that it had read."""
    while error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
