"""What follows a run: nothing, a wait, a requeue, a retry, giving up, or a run for new changes.

`Outcomes.conclude` is the only place that decides it.
"""

import asyncio
from collections import Counter
from collections.abc import Hashable
from itertools import filterfalse
from typing import Any

from controllerkit._backoff import Backoff
from controllerkit._log import Logger
from controllerkit._tasks import call
from controllerkit._text import describe
from controllerkit.controller.loop.activity import Activity, paths_of
from controllerkit.controller.loop.key_table import KeyTable
from controllerkit.controller.loop.run import (
    ObjectChange,
    Requeue,
    Run,
    Trigger,
    log_failed_attempt,
    not_ready,
    retry_after,
)
from controllerkit.controller.loop.showing import Showing
from controllerkit.controller.reconciler import Reconciler
from controllerkit.errors import Conflict, NotReady, PermanentError
from controllerkit.queue import ExponentialBackoff

SELF_WAKES = 32
UNWATCHED_SECONDS = 60.0
_SELF_WAKE_PAUSES = Backoff(1, 60)
_FAILURES_WITH_TRACEBACKS = 32


class Outcomes:
    """`results` counts the runs that were no plain success. A plain reconciler has no `showing`."""

    def __init__(
        self, reconciler: Reconciler[Any], keys: KeyTable, showing: Showing | None
    ) -> None:
        self.results: Counter[str] = Counter()
        self._reconciler = reconciler
        self._keys = keys
        self._queue = keys.queue
        self._showing = showing

    def is_uneventful(self, run: Run) -> bool:
        """Whether a run that returned `None` has left `conclude` nothing to do."""
        key = run.key
        return run.activity is None and key not in self._keys and key not in self._queue.retried

    async def conclude(self, run: Run, result: object, error: BaseException | None) -> None:
        """Record how the run has ended, and queue its key for whatever calls for another."""
        keys, key = self._keys, run.key
        if result is not None and not isinstance(result, Requeue):
            wrong = f"a reconcile returns None or Requeue, not {type(result).__name__}"
            result, error = None, PermanentError(wrong)
        run.failed = error is not None
        after, retry = None, False
        if error is None:
            after = None if result is None else run.delay_of(result)
            self._note_success(run, after)
        elif run.cancelled:
            self.results["cancelled"] += 1
            self._queue.add(key)
            return
        elif isinstance(error, asyncio.CancelledError) and run.task.cancelling():
            self._queue.add(key)
            raise error  # The worker itself was cancelled, as when the event loop closes.
        elif (wait := not_ready(error, cleaning=run.cleaning)) is not None:
            after, error = wait.after, None
            self._note_wait(run, wait)
        else:
            retry = await self._note_failure(run, error)

        # Of all the reasons to run the key again, the earliest wins.
        self._follow_changes(run, failed=error is not None, requeued=after == 0)
        if retry and (rest := retry_after(error)):
            keys.add_after(key, rest, Trigger.RETRY)
        elif retry:
            self._retry(key)
        if after is not None:
            keys.add_after(key, after, Trigger.REQUEUE)
        if run.activity is not None and run.activity.read_unwatched:
            keys.add_after(key, UNWATCHED_SECONDS, Trigger.UNWATCHED)
        keys.rest(key)

    async def show_failure(self, run: Run, error: BaseException) -> None:
        if self._showing is not None:
            await self._showing.failure(run, error)

    def _note_success(self, run: Run, after: float | None) -> None:
        self._queue.forget(run.key)
        self._keys.note_ending(run.key)
        self._keys.commit(run)
        if after is not None:
            self.results["requeue_after" if after else "requeue"] += 1

    def _note_wait(self, run: Run, wait: NotReady) -> None:
        """The run did not get to its end, so the key keeps what its earlier runs read as well."""
        before = self._keys.peek(run.key).wait
        is_new = before is None or before.reason != wait.reason
        if is_new and (self._showing is None or self._showing.new_wait(run, wait)):
            Logger(**run.log_fields()).info("not ready; waiting", reason=str(wait))
        self._queue.forget(run.key)
        # Its traceback refers to all that the run has read, and so would keep that in memory.
        wait.__traceback__ = wait.__cause__ = wait.__context__ = None
        self._keys.note_ending(run.key, wait=wait)
        self.results["waiting"] += 1

    async def _note_failure(self, run: Run, error: BaseException) -> bool:
        """Tell all who must know of it, and return whether the key gets a retry."""
        key, limit = run.key, self._reconciler.max_retries
        is_spent = limit is not None and self._queue.retries(key) >= limit
        give_up = is_spent or isinstance(error, PermanentError)
        before = self._keys.peek(key).failure
        self._keys.note_ending(key, failure=error)
        self.results["error"] += 1
        event = "reconcile failed; giving up" if give_up else "reconcile failed; will retry"
        if isinstance(error, Conflict) and not give_up:
            Logger(**run.log_fields(), error=describe(error)).info(event)
        else:
            log_failed_attempt(run, event, error, before)
        if len(self._keys.failing) > _FAILURES_WITH_TRACEBACKS:
            _drop_tracebacks(error)
        await self.show_failure(run, error)
        if give_up:
            self.results["terminal"] += 1
            self._queue.forget(key)
            await self._tell_given_up(key, error)
        return not give_up

    def _follow_changes(self, run: Run, *, failed: bool, requeued: bool) -> None:
        """Queue the key for the changes that reached it while it ran.

        Its own writes do not cut a backoff short, and a key that keeps waking itself is slowed.
        """
        keys, key, activity = self._keys, run.key, run.activity
        if wakes := keys.peek(key).self_wakes:
            keys.state(key).self_wakes = 0
        if activity is None or not (changes := activity.changes):
            return
        # To prove that a change was the run's own write, objects must be decoded. So a cheap guess
        # is used unless the key would be held back.
        writes = activity.writes
        is_own = writes.caused if failed or wakes >= SELF_WAKES else writes.candidates
        foreign = next(filterfalse(is_own, changes), None)
        if foreign is not None or requeued:
            keys.add(key, ObjectChange.of(foreign or changes[-1]))
        elif not failed:
            keys.state(key).self_wakes = wakes + 1
            if wakes < SELF_WAKES:
                keys.add(key, ObjectChange.of(changes[-1]))
            else:
                self._slow_down(key, activity, wakes - SELF_WAKES)

    def _slow_down(self, key: Hashable, activity: Activity, times: int) -> None:
        if not times:
            fields = sorted({".".join(path) for c in activity.changes for path in paths_of(c)})
            self._keys.log.warning(
                "key keeps waking itself; slowing it", key=str(key), fields=fields
            )
        self._keys.add_after(key, _SELF_WAKE_PAUSES.delay(times), Trigger.OWN_WRITE)

    def _retry(self, key: Hashable) -> None:
        retries = self._queue.retries(key)
        if self._queue.pending(key) is None:
            self._keys.note_cause(key, Trigger.RETRY)
        try:
            self._queue.add_rate_limited(key)
        except (Exception, SystemExit) as error:
            self._keys.log.failure(
                "the rate limiter failed; using the default", error, key=str(key)
            )
            self._queue.add_after(key, ExponentialBackoff().delay(key, retries))

    async def _tell_given_up(self, key: Hashable, error: BaseException) -> None:
        if self._reconciler.on_give_up is not None:
            try:
                await call(self._reconciler.on_give_up, key, error)
            except (Exception, asyncio.CancelledError, SystemExit) as failure:
                self._keys.log.failure("on_give_up failed", failure, key=str(key))


def _drop_tracebacks(error: BaseException | None) -> None:
    """Free the memory of a failed run: its traceback refers to every object that it had read."""
    while error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
