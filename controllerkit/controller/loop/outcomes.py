"""What follows a run: nothing, a wait, a requeue, a retry, giving up, or a run for new changes.

`Outcomes.conclude` is the only place that decides it.
"""

import asyncio
from collections import Counter
from collections.abc import Hashable
from itertools import filterfalse
from typing import Any

from controllerkit._log import Logger
from controllerkit._tasks import call
from controllerkit._text import describe
from controllerkit.controller.loop.governor import AT_ONCE_SECONDS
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

UNWATCHED_SECONDS = 60.0
_LONGEST_OWN_RETRY = 60.0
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

    async def conclude(self, run: Run, result: object, error: BaseException | None) -> None:
        """Record how the run has ended, and queue its key for whatever calls for another."""
        keys, key, governor = self._keys, run.key, self._keys.governor
        earlier_failure = keys.peek(key).failure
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
        cause = Trigger.RETRY if retry else Trigger.REQUEUE
        if retry:
            after = retry_after(error) or self._backoff(key)
        if run.activity is not None and run.activity.enqueued_itself:
            after = 0
        at_once = after is not None and after < AT_ONCE_SECONDS
        holds = bool(after) and (result is None or _is_a_retry(run, after or 0, earlier_failure))
        governor.count(run, at_once=at_once, is_requeue=result is not None)
        self._follow_changes(run, failed=error is not None, holds=holds)
        if after is not None:
            keys.add_after(key, max(after, governor.pause(key)) if at_once else after, cause)
        if holds:
            keys.state(key).wait_holds = True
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

    def _follow_changes(self, run: Run, *, failed: bool, holds: bool) -> None:
        """Queue the key for the changes that reached it while it ran.

        A failed run's own writes do not count, nor does its object's status if its wait `holds`.
        """
        keys, key, activity = self._keys, run.key, run.activity
        if activity is None or not (changes := activity.changes):
            return
        if holds:
            changes = [change for change in changes if not keys.is_own_status(key, change)]
        if failed:
            changes = list(filterfalse(activity.writes.caused, changes))
        for change in changes:
            keys.governor.judge(key, change, run)
        if changes:
            cause = ObjectChange.of(
                next(filterfalse(activity.writes.candidates, changes), changes[-1])
            )
            if pause := keys.governor.pause(key):
                keys.add_after(key, pause, cause)
            else:
                keys.add(key, cause)

    def _backoff(self, key: Hashable) -> float:
        """Count a retry, and return the seconds until it is due."""
        retries = self._queue.retries(key)
        try:
            return self._queue.count_retry(key)
        except (Exception, SystemExit) as error:
            self._keys.log.failure(
                "the rate limiter failed; using the default", error, key=str(key)
            )
            return ExponentialBackoff().delay(key, retries)

    async def _tell_given_up(self, key: Hashable, error: BaseException) -> None:
        if self._reconciler.on_give_up is not None:
            try:
                await call(self._reconciler.on_give_up, key, error)
            except (Exception, asyncio.CancelledError, SystemExit) as failure:
                self._keys.log.failure("on_give_up failed", failure, key=str(key))


def _is_a_retry(run: Run, after: float, earlier_failure: BaseException | None) -> bool:
    """Whether a `Requeue` is the code's own backoff, and not the poll of a run that went well.

    A key that has recovered and sleeps for an hour must still see its object's status change.
    """
    if run.shown is not None:
        return True
    has_failed = earlier_failure is not None and not isinstance(earlier_failure, Conflict)
    return has_failed and after <= _LONGEST_OWN_RETRY


def _drop_tracebacks(error: BaseException | None) -> None:
    """Free the memory of a failed run: its traceback refers to every object that it had read."""
    while error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
