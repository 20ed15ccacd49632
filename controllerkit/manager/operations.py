"""A manager's starts, stops and restarts, each in a task that a shutdown can cancel."""

import asyncio
import itertools
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

from controllerkit._log import log
from controllerkit._tasks import Supervisor, finish
from controllerkit.controller import current_run
from controllerkit.manager.service import GRACE_SECONDS

T = TypeVar("T")


class Operations:
    """One that its caller cancels has `patience` seconds to undo what it has done."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._tasks: Supervisor[int] = Supervisor(lambda number, error: None)
        self._numbers = itertools.count()

    @property
    def under_way(self) -> bool:
        return bool(self._tasks)

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        """Start an operation that nobody awaits."""
        self._tasks.spawn(next(self._numbers), work).add_done_callback(_log_unawaited_failure)

    async def run(self, work: Coroutine[Any, Any, T], *, cancellable: bool) -> asyncio.Task[T]:
        """Return its task once that has ended. Unless `cancellable`, it outlasts its caller."""
        number = next(self._numbers)
        task = self._tasks.spawn(number, work)
        if (run := current_run.get()) is not None:
            run.manager_calls += 1
            run.keys.runs_changed.notify()
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            task.add_done_callback(_log_unawaited_failure)
            if cancellable:
                await finish(self._cancel([number], self._patience))
            raise
        finally:
            if run is not None:
                run.manager_calls -= 1
        return task

    async def cancel_all(self) -> None:
        await self._cancel(self._tasks, 0)

    async def _cancel(self, numbers: Iterable[int], patience: float) -> None:
        self._tasks.cancel(*numbers)
        if await self._tasks.wait(*numbers, timeout=patience + GRACE_SECONDS):
            log.error("a builder or an initial_sync ignores cancellation")


def _log_unawaited_failure(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and (error := task.exception()) is not None:
        log.failure("a start, stop or restart failed after its caller had left", error)
