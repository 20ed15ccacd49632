"""Running coroutines side by side. None outlives the call, and errors come in no group."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from controllerkit._tasks import finish

T = TypeVar("T")


async def together(works: Iterable[Coroutine[Any, Any, object]]) -> None:
    """Run all at once. The first error ends the rest, and is raised."""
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
    """As `together`, with only so many under way."""
    todo = list(items)

    async def worker() -> None:
        while todo:
            await work(todo.pop())

    await together(worker() for _ in range(min(at_once, len(todo))))


async def _collect(tasks: list[asyncio.Task[object]]) -> None:
    await asyncio.gather(*tasks, return_exceptions=True)
