"""Waiting for a condition instead of for a time."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any


async def eventually(condition: Callable[[], Any], timeout: float = 30) -> Any:
    """Return the first true value of a sync or async `condition`.

    An `AssertionError` means "not yet". `None` is not true, so a function of assertions ends with
    `return True`.
    """
    __tracebackhide__ = True
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout
    pause = 0.002
    while True:
        value = failure = None
        try:
            value = condition()
            if inspect.isawaitable(value):
                value = await value
        except AssertionError as error:
            value, failure = None, error
        if value:
            return value
        if loop.time() >= deadline:
            last = failure or repr(value)
            raise AssertionError(f"still not true after {timeout:g} s: {last}") from failure
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 0.1)
