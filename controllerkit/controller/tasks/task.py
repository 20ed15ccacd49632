"""A task as its key's reconcile sees it, and the contexts that its function is given."""

import asyncio
import threading
from typing import TYPE_CHECKING, Generic, TypeVar

from controllerkit._log import Logger
from controllerkit.client import Client
from controllerkit.controller.blocking.sync_client import SyncClient
from controllerkit.controller.loop.run import RunScoped

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

    from controllerkit.controller.tasks.attempts import TaskRun

T = TypeVar("T")


class Task(Generic[T]):
    """What `ensure_task` returns.

    `done` is true once the function has returned, and `result` is then its value. Until then,
    `error` is what its last attempt raised, if anything.
    """

    __slots__ = ("done", "error", "name", "result")

    def __init__(self, name: str) -> None:
        self.name = name
        self.done = False
        self.result: T | None = None
        self.error: BaseException | None = None

    def __repr__(self) -> str:
        return f"<Task {self.name}{', done' if self.done else ''}>"


class AsyncStopping(asyncio.Event):
    def __bool__(self) -> bool:
        return self.is_set()


class ThreadStopping(threading.Event):
    def __bool__(self) -> bool:
        return self.is_set()


class TaskContext(RunScoped):
    """The first argument of an `async def` task, which is cancelled when it must stop."""

    __slots__ = ("_client", "_run", "_stopping")

    def __init__(self, client: Client, run: "TaskRun") -> None:
        self._client = client
        self._run = run
        self._stopping: asyncio.Event | None = None  # Made at first use, to save memory.

    @property
    def client(self) -> Client:
        """The controller's client. It writes only while this replica holds the key."""
        return self._client

    @property
    def log(self) -> "FilteringBoundLogger":
        """A structlog logger that adds the controller, the key, the task and the attempt."""
        return _logger(self._run)

    @property
    def stopping(self) -> asyncio.Event:
        """Set when the task must stop. It is also true from then on."""
        if self._stopping is None:
            self._stopping = AsyncStopping()
            self._run.when_stopping(self._stopping.set)
        return self._stopping


class SyncTaskContext(RunScoped):
    """The first argument of a plain `def` task, which has a thread and must watch `stopping`."""

    def __init__(self, client: SyncClient, run: "TaskRun") -> None:
        self._client = client
        self._run = run
        self._stopping = ThreadStopping()
        run.when_stopping(self._stopping.set)

    @property
    def client(self) -> SyncClient:
        """The controller's client. It writes only while this replica holds the key."""
        return self._client

    @property
    def log(self) -> "FilteringBoundLogger":
        """A structlog logger that adds the controller, the key, the task and the attempt."""
        return _logger(self._run)

    @property
    def stopping(self) -> threading.Event:
        """Set when the function must return. It is also true from then on."""
        return self._stopping


def _logger(run: "TaskRun") -> "FilteringBoundLogger":
    logger: FilteringBoundLogger = Logger(**run.log_fields()).bind()
    return logger
