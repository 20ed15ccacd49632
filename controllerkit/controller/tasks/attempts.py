"""One task from its start to its end: attempts, with backoff between them, until one returns."""

import asyncio
from collections.abc import Callable, Hashable
from enum import StrEnum
from time import monotonic
from typing import Any, NamedTuple

import msgspec

from controllerkit._backoff import Backoff
from controllerkit._log import Logger
from controllerkit._masking import Secrets, begin_masking, mask_error
from controllerkit.client import Client
from controllerkit.cluster import Cluster
from controllerkit.controller.argument_checks import leads_to_async
from controllerkit.controller.blocking.portal import Portal, in_thread
from controllerkit.controller.blocking.sync_client import sync_client
from controllerkit.controller.loop.ending import to_its_end
from controllerkit.controller.loop.run import (
    Run,
    Trigger,
    current_run,
    log_failed_attempt,
    retry_after,
)
from controllerkit.controller.tasks.task import SyncTaskContext, Task, TaskContext
from controllerkit.controller.tasks.task_identity import Arguments
from controllerkit.errors import Error, PermanentError

_BACKOFF = Backoff(0.1, 300, jitter=0.2)
# An attempt that lasted this long was working, so its failure starts the backoff afresh.
_HEALTHY_SECONDS = 600.0


class TaskState(StrEnum):
    PENDING = "pending"  # An earlier task of its name has yet to end.
    RUNNING = "running"
    BACKING_OFF = "backing-off"
    STOPPING = "stopping"
    DONE = "done"
    GIVEN_UP = "given-up"


class TaskEntry(msgspec.Struct, eq=False):
    """A task that a key wants. `uid` is that of the key's object, if it has one."""

    key: Hashable
    task: Task[Any]
    fn: Callable[..., Any]
    arguments: Arguments
    client: Client
    cluster: Cluster
    uid: str | None
    of_cleanup: bool
    state: TaskState = TaskState.PENDING
    retries: int = 0
    run: "TaskRun | None" = None  # While its code runs.
    # Its arguments may come from its run's Secrets, and its result from its own.
    secrets: Secrets = msgspec.field(default_factory=Secrets)

    @property
    def over(self) -> bool:
        return self.state in (TaskState.DONE, TaskState.GIVEN_UP)

    def __repr__(self) -> str:
        return f"<TaskEntry {self.task.name}>"  # Its arguments may be credentials.


class TaskRun(Run, eq=False, kw_only=True):
    """A task while any of its code may run. The fence treats it as a run of its key."""

    entry: TaskEntry
    on_stop: Callable[[], None] | None = None

    def log_fields(self) -> dict[str, Any]:
        entry, fields = self.entry, {"controller": self.keys.name, "key": str(self.key)}
        return {**fields, "task": entry.task.name, "attempt": entry.retries + 1}

    def when_stopping(self, tell: Callable[[], None]) -> None:
        self.on_stop = tell
        if self.entry.state is TaskState.STOPPING:
            tell()

    def stop(self) -> None:
        """Ask it to end. It may still write while it does."""
        if self.entry.state is not TaskState.STOPPING and not self.entry.over:
            self.entry.state = TaskState.STOPPING
            if self.on_stop is not None:
                self.on_stop()
            if self.thread is None:
                self.task.cancel()

    def cancel(self) -> None:
        """Ask it to end, and let it write nothing more."""
        if not self.cancelled:
            self.cancelled = self.revoked = True
            self.stop()
            self.task.cancel()


class Counts(NamedTuple):
    """A controller's tasks: how many are in each state, and how many attempts have failed."""

    states: dict[TaskState, int]
    errors: int


async def attempts(run: TaskRun, on_error: Callable[[], None]) -> None:
    entry, task = run.entry, run.entry.task
    current_run.set(run)
    begin_masking(entry.secrets)
    while True:
        run.started = monotonic()
        try:
            result = await to_its_end(_call, run, daemon=True)
        except (Exception, asyncio.CancelledError) as error:
            if entry.state is TaskState.STOPPING:
                if not isinstance(error, asyncio.CancelledError | Error):
                    Logger(**run.log_fields()).failure("task failed while it stopped", error)
                return
            if isinstance(error, asyncio.CancelledError) and run.task.cancelling():
                raise  # As when the event loop closes.
            on_error()
            _note_failure(run, error)
        else:
            if entry.state is not TaskState.STOPPING:
                entry.state, task.result, task.error, task.done = TaskState.DONE, result, None, True
            return
        if entry.over:
            return
        run.keys.add(entry.key, Trigger.TASK)
        await asyncio.sleep(_backoff(run))
        entry.state, entry.retries = TaskState.RUNNING, entry.retries + 1


def _call(run: TaskRun) -> Any:
    entry = run.entry
    if leads_to_async(entry.fn):
        return entry.fn(TaskContext(entry.client, run), *entry.arguments.values)
    portal = Portal(run)
    ctx = SyncTaskContext(sync_client(entry.client, portal), run)
    return in_thread(entry.fn, ctx, *entry.arguments.values, portal=portal)


def _note_failure(run: TaskRun, error: BaseException) -> None:
    entry, give_up = run.entry, isinstance(error, PermanentError)
    event = "task failed; giving up" if give_up else "task failed; will start it again"
    mask_error(error)
    before, entry.task.error = entry.task.error, error
    log_failed_attempt(run, event, error, before)
    entry.state = TaskState.GIVEN_UP if give_up else TaskState.BACKING_OFF


def _backoff(run: TaskRun) -> float:
    if monotonic() - run.started > _HEALTHY_SECONDS:
        run.entry.retries = 0
    return max(_BACKOFF.delay(run.entry.retries), retry_after(run.entry.task.error))
