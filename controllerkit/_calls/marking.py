"""Marks the functions and blocks whose calls a run keeps track of."""

import asyncio
import functools
import inspect
import sys
from collections.abc import Callable
from sys import _getframe
from types import FrameType
from typing import Any, TypeVar

from controllerkit._calls.calls import BLOCK, Calls, current_calls

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)


def must_await(function: F) -> F:
    """Mark an async function, so that a run that calls it and never awaits it fails."""

    @functools.wraps(function)
    async def in_its_task(calls: Calls, args: Any, keywords: Any) -> Any:
        if not calls.ended:
            calls.tasks[asyncio.current_task()] = None
        return await function(*args, **keywords)

    def call(*args: Any, **keywords: Any) -> Any:
        if (calls := current_calls.get()) is None:
            return function(*args, **keywords)
        if len(calls.made) >= calls.sweep_at:
            calls.sweep()
        coroutine, caller = in_its_task(calls, args, keywords), _getframe(1)
        calls.made.append((coroutine, caller.f_code, caller.f_lasti))
        return coroutine

    # Mocks made from a class ask which of its methods are async.
    if sys.version_info >= (3, 12):
        inspect.markcoroutinefunction(call)
    else:
        flags = call.__code__.co_flags | inspect.CO_COROUTINE
        call.__code__ = call.__code__.replace(co_flags=flags)
    return functools.wraps(function)(call)  # type: ignore[return-value]


def calls_of(frame: FrameType) -> Calls | None:
    """If this is the frame of a marked function, the calls of the run that made it."""
    return frame.f_locals.get("calls") if frame.f_globals is globals() else None


def must_await_methods(cls: C) -> C:
    """Mark each public async method of a class with `must_await`."""
    for name, member in list(vars(cls).items()):
        if not name.startswith("_") and inspect.iscoroutinefunction(member):
            setattr(cls, name, must_await(member))
    return cls


def must_enter(name: str) -> Callable[[], None]:
    """Note a block that the caller's caller has made. Entering it must call what this returns."""
    if (calls := current_calls.get()) is None:
        return lambda: None
    token: Any = _block()
    token.__qualname__ = name + BLOCK
    caller: FrameType = _getframe(2)
    calls.made.append((token, caller.f_code, caller.f_lasti))
    return token.close  # type: ignore[no-any-return]


async def _block() -> None:
    """Stands for a block among the calls. It counts as not started until it is closed."""
