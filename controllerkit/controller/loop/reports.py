"""A report of each run, for the tools that show or test reconciles.

Reports come from a wrapper around the callback, so they cost nothing unless a tool asks for them.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from controllerkit.controller.loop.run import (
    ObjectChange,
    Trigger,
    as_failure,
    current_run,
    not_ready,
)
from controllerkit.controller.loop.workers import Callback
from controllerkit.errors import NotReady
from controllerkit.watch import Reply

Wrapper = Callable[[Callback], Callback]

_wrappers: ContextVar[tuple[Wrapper, ...]] = ContextVar("controllerkit_wrappers", default=())


@dataclass(kw_only=True)
class RunReport:
    """One run that has ended. `writes` are those that the server accepted, in order."""

    controller: str
    cluster: str | None
    key: Any
    cause: Trigger | ObjectChange
    attempt: int
    writes: list[Reply]
    result: object = None
    waiting: NotReady | None = None
    error: BaseException | None = None


@contextmanager
def wrapping_runs(wrapper: Wrapper) -> Iterator[None]:
    """Put `wrapper` around the callbacks of every manager that is entered inside this block."""
    token = _wrappers.set((*_wrappers.get(), wrapper))
    try:
        yield
    finally:
        _wrappers.reset(token)


def current_wrapper() -> Wrapper:
    """The wrappers of all enclosing `wrapping_runs` blocks, as one.

    A manager takes this when it is entered, since its tasks inherit no context variables.
    """
    wrappers = _wrappers.get()

    def wrap(call: Callback) -> Callback:
        for wrapper in wrappers:
            call = wrapper(call)
        return call

    return wrap


def reporting(listener: Callable[[RunReport], None]) -> Wrapper:
    """A wrapper that tells `listener` of each run as it ends. The listener must not raise."""

    def wrap(call: Callback) -> Callback:
        async def reported(key: Any) -> Any:
            run = current_run.get()
            assert run is not None
            keys, run.written = run.keys, []
            report = RunReport(
                controller=keys.name,
                cluster=keys.cluster,
                key=key,
                cause=keys.cause(key),
                attempt=keys.queue.retries(key) + 1,
                writes=run.written,
            )
            try:
                report.result = await call(key)
            except (Exception, asyncio.CancelledError, SystemExit) as error:
                report.waiting = not_ready(error, cleaning=run.cleaning)
                report.error = None if report.waiting else as_failure(error)
                raise
            finally:
                run.written = None
                listener(report)
            return report.result

        return reported

    return wrap
