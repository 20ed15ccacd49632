"""Keeps a `sys.exit` in an asyncio task that a run has made from ending the event loop."""

import asyncio
import inspect
from collections.abc import Coroutine
from typing import Any

from controllerkit._calls import is_our_code
from controllerkit.controller.loop.run import as_failure, current_run


def contain_exits(loop: asyncio.AbstractEventLoop) -> None:
    """Give the loop a task factory. asyncio lets a task's `SystemExit` pass whoever awaits it."""
    if loop.get_task_factory() is None:
        loop.set_task_factory(_make_task)


def _make_task(loop: asyncio.AbstractEventLoop, work: Any, **keywords: Any) -> asyncio.Task[Any]:
    if current_run.get() is None or not inspect.iscoroutine(work) or is_our_code(work.cr_code):
        return asyncio.Task(work, loop=loop, **keywords)
    task = asyncio.Task(_contained(work), loop=loop, **keywords)
    task.add_done_callback(lambda _: work.close())  # It may be cancelled before it starts.
    return task


async def _contained(work: Coroutine[Any, Any, Any]) -> Any:
    try:
        return await work
    except SystemExit as error:
        raise as_failure(error) from error
