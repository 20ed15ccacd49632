"""Supervised tasks by key: each has an owner that hears of its failure and awaits its end.

They are native asyncio tasks, so they may be started and stopped from different tasks, and a
`finally: await ...` in a user's callback runs as it would anywhere else in asyncio.
"""

import asyncio
import contextvars
import inspect
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from typing import Any, Generic, TypeVar

from controllerkit._log import Origin, log, origin

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


def _log_failure(key: Hashable, error: BaseException) -> None:
    log.failure("background task failed", error, task=str(key))


class Supervisor(Generic[K]):
    """Runs at most one task for each key, and reports failures to `on_failure(key, error)`."""

    def __init__(self, on_failure: Callable[[K, BaseException], None] = _log_failure) -> None:
        self._on_failure = on_failure
        self._tasks: dict[K, asyncio.Task[Any]] = {}
        self._stopping: set[K] = set()
        self._origin: Origin | None = None

    def __contains__(self, key: K) -> bool:
        return key in self._tasks

    def __getitem__(self, key: K) -> asyncio.Task[Any]:
        return self._tasks[key]

    def __iter__(self) -> Iterator[K]:
        return iter(list(self._tasks))

    def __len__(self) -> int:
        return len(self._tasks)

    def spawn(self, key: K, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start `work` in a fresh `contextvars` context.

        Only the log fields that name the manager and cluster carry over. They are taken once, from
        the first caller that has them, so all of a supervisor's tasks log alike.
        """
        if key in self._tasks:
            work.close()
            raise RuntimeError(f"a task for {key} is already running")
        context, self._origin = contextvars.Context(), self._origin or origin.get()
        context.run(origin.set, self._origin)
        task = asyncio.create_task(work, name=f"controllerkit {key}", context=context)
        self._tasks[key] = task
        task.add_done_callback(lambda _: self._ended(key, task), context=context)
        return task

    def cancel(self, *keys: K) -> None:
        """Cancel these tasks, each only once, without waiting for them."""
        for key in keys:
            if key in self._tasks and key not in self._stopping:
                self._stopping.add(key)
                self._tasks[key].cancel()

    async def wait(self, *keys: K, timeout: float | None = None) -> list[K]:
        """Wait for these tasks to end, and return the keys of those that have not."""
        tasks = {self._tasks[key]: key for key in keys if key in self._tasks}
        if not tasks:
            return []
        _, pending = await asyncio.wait(tasks, timeout=timeout)
        return [tasks[task] for task in pending]

    async def stop(self, *keys: K) -> None:
        """Cancel these tasks and wait for their end, even if the caller is cancelled."""
        self.cancel(*keys)
        await finish(self.wait(*keys))

    async def close(self) -> None:
        """Stop every task."""
        while self._tasks:
            await self.stop(*self._tasks)

    def _ended(self, key: K, task: asyncio.Task[Any]) -> None:
        del self._tasks[key]
        expected = key in self._stopping
        self._stopping.discard(key)
        if not task.cancelled():
            if (error := task.exception()) is not None:
                self._on_failure(key, error)
        elif not expected:
            self._on_failure(key, RuntimeError(f"{key} was cancelled by something else"))


async def call(callback: Callable[..., Any], *args: Any) -> Any:
    """Call a callback that may be async."""
    try:
        result = callback(*args)
        return await result if inspect.isawaitable(result) else result
    except SystemExit as error:
        raise RuntimeError(f"the code called sys.exit({error.code!r})") from error


@asynccontextmanager
async def deadline(
    seconds: float | None, overdue: Callable[[], Exception]
) -> AsyncIterator[asyncio.Timeout]:
    """Cancel the block after `seconds` and raise `overdue()`. Other timeouts pass through."""
    try:
        async with asyncio.timeout(seconds) as scope:
            yield scope
    except TimeoutError:
        if scope.expired():
            raise overdue() from None
        raise


def shielded() -> AbstractContextManager[object]:
    """A block that no cancelled anyio scope around it interrupts.

    A program that has not imported anyio has no such scope, and is spared the import.
    """
    if "anyio" not in sys.modules:
        return nullcontext()
    import anyio

    return anyio.CancelScope(shield=True)


async def finish(work: Coroutine[Any, Any, T]) -> T:
    """Run clean-up to its end. A cancellation of the caller is raised only afterwards."""
    task = asyncio.create_task(work)
    cancelled: asyncio.CancelledError | None = None
    # Without the shield, a caller inside a cancelled anyio scope would spin here.
    with shielded():
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancelled = error
    result = task.result()
    if cancelled is not None:
        raise cancelled
    return result


async def together(works: Iterable[Coroutine[Any, Any, object]]) -> None:
    """Run the coroutines concurrently. The first error cancels the rest, and is raised."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await finish(_collect(tasks))
        raise


async def for_each(
    items: Iterable[T], work: Callable[[T], Coroutine[Any, Any, None]], at_once: int = 8
) -> None:
    """Call `work` for each item as `together` would, at most `at_once` at a time."""
    todo = list(items)

    async def worker() -> None:
        while todo:
            await work(todo.pop())

    await together(worker() for _ in range(min(at_once, len(todo))))


async def _collect(tasks: list[asyncio.Task[object]]) -> None:
    await asyncio.gather(*tasks, return_exceptions=True)
