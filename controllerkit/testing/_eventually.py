"""Waiting for a condition instead of for a time."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, overload

from controllerkit._checks import check_positive

T = TypeVar("T")


@overload
async def eventually(condition: Callable[[], Awaitable[T | None]], timeout: float = 30) -> T: ...
@overload
async def eventually(condition: Callable[[], T | None], timeout: float = 30) -> T: ...
async def eventually(condition: Callable[[], Any], timeout: float = 30) -> Any:
    """Call a plain or async `condition` until it gives a true value, and return that.

    An `AssertionError` means "not yet", and after `timeout` seconds the last one is raised. `None`
    is not true, so a function of assertions ends with `return True`.
    """
    __tracebackhide__ = True
    if not callable(condition):
        if inspect.iscoroutine(condition):
            condition.close()
        raise TypeError("eventually calls its condition again and again: write `lambda: ...`")
    check_positive("timeout", timeout)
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
