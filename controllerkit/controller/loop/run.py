"""One run of one key: what caused it, what it records, and how it may end."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Any

import msgspec

from controllerkit._log import Logger
from controllerkit._stacks import stack_of
from controllerkit._text import describe
from controllerkit.controller.loop.activity import Activity, CacheChange, NamedTasks
from controllerkit.controller.loop.pacing import paced_work
from controllerkit.controller.loop.runtime import check_moment
from controllerkit.errors import ApiError, Error, NotReady
from controllerkit.objects import Key
from controllerkit.watch import Reply

if TYPE_CHECKING:
    from controllerkit.controller.loop.key_table import KeyTable

KeyFilter = Callable[[Any], bool]

# The cause that we put into an `AlreadyExists` when the existing object is being deleted.
LEAVING = "Terminating"

CANCEL_GRACE_SECONDS = 2.0
# How soon to run a key again whose write was refused because something is being deleted. It needs
# a timer, since the key may watch nothing that shows when the namespace or the CRD is back.
_DELETION_SECONDS = 30


@dataclass(frozen=True)
class Requeue:
    """Return this from a reconcile to run the key again in `after` seconds, or `at` a moment.

    A change runs it sooner. A moment that has passed means now.
    """

    after: float = 0
    at: datetime | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not 0 <= self.after < float("inf"):
            raise ValueError(f"after must be a number of seconds, 0 or more, got {self.after}")
        if self.at is not None:
            check_moment("at", self.at)
            if self.after:
                raise ValueError("Requeue takes `after` or `at`, not both")


class Revoked(Error):
    """Raised in a thread or a task that uses its context or writes after it was cancelled."""

    def __str__(self) -> str:
        return "this work timed out, was stopped or lost its lease, and may do nothing more"


class TimedOut(Error):
    """How an object shows that its run was cancelled for the controller's `timeout`."""


class ExitCalled(RuntimeError):
    """Takes the place of a `SystemExit` from the user's code."""


class Interrupted(SystemExit):
    """Raised in code that holds the event loop. As a `SystemExit`, it passes `except Exception`."""

    def __init__(self, problem: str, retry_after: float) -> None:
        super().__init__(problem)
        self.retry_after = retry_after


class BlockedLoop(RuntimeError):
    """Takes the place of an `Interrupted`, which is its cause and shows the line."""

    retry_after = 0.0


class RunScoped:
    """Marks a context, or a part of one, that is valid only during the run that was given it."""

    __slots__ = ()


def not_ready(error: BaseException, *, cleaning: bool = False) -> NotReady | None:
    """The `NotReady` that this error amounts to, or `None` if it is a real failure.

    An exception group counts if all of its members do. So does a write that the server refused only
    because something is being deleted, except in a `cleanup`: there the refusal holds up that very
    deletion, so it stays an error.
    """
    if isinstance(error, BaseExceptionGroup):
        waits = [not_ready(each, cleaning=cleaning) for each in error.exceptions]
        return waits[0] if all(waits) else None
    if isinstance(error, ApiError) and not cleaning and _is_about_deletion(error):
        return NotReady("Terminating", str(error), after=_DELETION_SECONDS)
    return error if isinstance(error, NotReady) else None


def as_failure(error: BaseException) -> BaseException:
    """The error itself, unless it is a `SystemExit`, which must not end the process."""
    failure: BaseException
    if isinstance(error, Interrupted):
        failure = BlockedLoop(str(error))
        failure.retry_after = error.retry_after
    elif isinstance(error, SystemExit):
        failure = ExitCalled(f"the code called sys.exit({error.code!r})")
    elif isinstance(error, BaseExceptionGroup) and error.subgroup(SystemExit):
        failure = ExitCalled("the code called sys.exit")
    else:
        return error
    failure.__cause__ = error
    return failure


def retry_after(error: BaseException | None) -> float:
    """How long the other keys get before a run that blocked them is retried. Otherwise 0."""
    if isinstance(error, BaseExceptionGroup):
        return max(map(retry_after, error.exceptions))
    return error.retry_after if isinstance(error, BlockedLoop) else 0


def _is_about_deletion(error: ApiError) -> bool:
    return any(map(error.has_cause, ("NamespaceTerminating", LEAVING))) or (
        error.status in (403, 405) and bool(error.search("resource definition is terminating"))
    )


def log_failed_attempt(
    run: "Run", event: str, error: BaseException, previous: BaseException | None
) -> None:
    """Log a traceback only for an error that is not one of ours, and not a repeat of the last."""
    log = Logger(**run.log_fields(), error=describe(error))
    if isinstance(error, Error) or (previous is not None and describe(previous) == describe(error)):
        log.error(event)
    else:
        log.failure(event, error)


class Trigger(StrEnum):
    """What queued a key, other than a change to an object."""

    START = "start"
    ENQUEUE = "enqueue"
    ENQUEUE_ALL = "enqueue_all"
    RESYNC = "resync"
    RETRY = "retry"
    REQUEUE = "requeue"
    UNWATCHED = "a read that no watch covers"
    KIND_GONE = "a kind that it read is no longer served"
    SCOPE = "a namespace that it read left or came back"
    CLUSTER = "a cluster that joined, left, went down or came back"
    TASK = "the end of a task"


class ObjectChange(msgspec.Struct, gc=False):
    """The add, update or delete that queued a key."""

    verb: str
    kind: str
    key: Key

    @classmethod
    def of(cls, change: CacheChange) -> "ObjectChange":
        cache, old, new = change
        entry = new or old
        assert entry is not None
        return cls("update" if old and new else "add" if new else "delete", cache.name, entry.key)

    def __str__(self) -> str:
        return f"{self.verb} of {self.kind} {self.key}"


Cause = Trigger | ObjectChange


class Run(msgspec.Struct, eq=False):
    """A key while a worker holds it. It is a struct because one is made for every run."""

    keys: "KeyTable"
    key: Any
    task: asyncio.Task[None]
    started: float
    # What it read and wrote, and what changed meanwhile, once there is any of that.
    activity: Activity | None = None
    # How many of its calls wait for the manager, which therefore must not wait for it.
    manager_calls: int = 0
    # Called when it ends, if a successor of its controller is waiting for this key.
    pass_on: Callable[[], None] | None = None
    cancelled: bool = False
    # Whether it calls a finalizer's `cleanup`, which may still create children.
    cleaning: bool = False
    reported_stuck: bool = False
    # The ID of the thread in which its plain function runs, or 0 while that thread is starting.
    thread: int | None = None
    # Whether its code goes on although it was cancelled. The fence then refuses its writes.
    revoked: bool = False
    # Its writes in order, if somebody has asked for a report of it.
    written: list[Reply] | None = None
    # When its timeout is next looked at, by the event loop's clock. A sweep fills this in.
    due: float | None = None
    timed_out: TimedOut | None = None
    # Whether its callback has failed, so that the timeout no longer applies.
    failed: bool = False
    # Whether another worker has taken the place of its own, since it outlasts its timeout.
    replaced: bool = False
    # The conditions of its object that show its failure, once an Event does.
    shown: frozenset[str] | None = None

    @property
    def active(self) -> bool:
        """Whether the run is still going. A task that it left behind may ask after its end."""
        return self.keys.running.get(self.key) is self

    @property
    def shard_key(self) -> Any:
        """The key that decides its shard. All keys of one cluster of the fleet share a shard."""
        return self.keys.work.shard_key or self.key

    def record(self) -> Activity:
        if self.activity is None:
            self.activity = Activity()
        return self.activity

    def record_write(self, reply: Reply) -> None:
        if self.written is not None:
            self.written.append(reply)
        if self.active:
            self.record().writes.add(reply)

    def named_tasks(self) -> NamedTasks:
        activity = self.record()
        if activity.tasks is None:
            activity.tasks = NamedTasks()
        return activity.tasks

    def now(self) -> datetime:
        return self.keys.runtime.clock.now()

    def delay_of(self, requeue: Requeue) -> float:
        if requeue.at is None:
            return requeue.after
        return max(0.0, (requeue.at - self.now()).total_seconds())

    def log_fields(self) -> dict[str, Any]:
        keys = self.keys
        return {
            "controller": keys.name,
            "key": str(self.key),
            "attempt": keys.queue.retries(self.key) + 1,
            "woken_by": str(keys.cause(self.key)),
        }

    @property
    def may_write(self) -> bool:
        return not self.revoked or (recording_timeout.get() and not self.cancelled)

    def cancel(self) -> None:
        if not self.cancelled:
            self.cancelled, self.revoked = True, self.thread is not None
            self.task.cancel()

    def waits_at(self) -> list[str]:
        """The stack at which the run waits, outermost frame first, without this package's."""
        if self.thread is not None:
            return _calls_in(self.thread) or ["a thread"]
        places = []
        step: Any = self.task.get_coro()
        while frame := getattr(step, "cr_frame", None) or getattr(step, "gi_frame", None):
            if not frame.f_globals.get("__name__", "").startswith("controllerkit.controller."):
                code = frame.f_code
                places.append(f"{code.co_filename}:{frame.f_lineno} in {code.co_qualname}")
            awaited = getattr(step, "cr_await", None) or getattr(step, "gi_yieldfrom", None)
            step = paced_work(frame) or awaited
        return places or ["a thread"]


def _calls_in(thread: int) -> list[str]:
    places: list[str] = []
    with stack_of(thread) as stack:
        for frame, line in stack:
            module, code = frame.f_globals.get("__name__", ""), frame.f_code
            if code.co_qualname == "in_thread.<locals>.enter":
                return places[::-1]
            if not module.startswith("controllerkit.controller."):
                places.append(f"{code.co_filename}:{line} in {code.co_qualname}")
    return []


current_run: ContextVar[Run | None] = ContextVar("controllerkit_run", default=None)
# Set while we record a run's timeout in a status, which is the one write that a revoked run gets.
recording_timeout: ContextVar[bool] = ContextVar("controllerkit_recording_timeout", default=False)
