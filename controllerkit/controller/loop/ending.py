"""The end of a reconcile, a cleanup or a task's attempt. Only here does one count as a success."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from controllerkit._calls import Calls, NeverAwaited, current_calls, notice_dropped_coroutines
from controllerkit.controller.loop.run import as_failure, current_run, not_ready


async def to_its_end(callback: Callable[..., Any], *args: Any, daemon: bool = False) -> Any:
    """Await `callback(*args)`, then its calls that are still under way, then what they held up.

    This raises if a call was never awaited. A `daemon` may never return, so its calls are looked
    at as it makes them.
    """
    calls, run = Calls(daemon=daemon), current_run.get()
    assert run is not None
    current_calls.set(calls)
    notice_dropped_coroutines()
    try:
        result = await callback(*args)
        if run.timed_out:
            raise TimeoutError(str(run.timed_out))  # The code swallowed its cancellation.
        if run.cleaning:
            await asyncio.sleep(0)  # A task that it has just made gets to its first call.
        if not calls.have_ended_well():
            await calls.wait_for_tasks(of_any_call=run.cleaning or bool(calls.postponed))
            await calls.check()
        while calls.postponed:
            await calls.postponed.pop(0)(None)
        if calls.wait is not None:
            raise calls.wait
    except (Exception, asyncio.CancelledError, SystemExit, BaseExceptionGroup) as raised:
        error = await _what_failed(calls, as_failure(raised), cleaning=run.cleaning)
        while calls.postponed:
            with suppress(Exception):  # The run's own error says more.
                await calls.postponed.pop(0)(error)
        try:
            if error is raised:
                raise
            raise error from raised
        finally:
            del error  # Its traceback has this frame, and that cycle would keep all that was read.
    finally:
        calls.end()
        current_calls.set(None)
    return result


async def _what_failed(calls: Calls, error: BaseException, *, cleaning: bool) -> BaseException:
    """A wait gets no retry, and may be for the very thing that a forgotten call was to do."""
    if isinstance(error, asyncio.CancelledError):
        return error
    forgotten = await calls.unstarted()
    if forgotten is None:
        unseen = calls.take_unseen_errors() if not_ready(error, cleaning=cleaning) else ()
        return next((each for each in unseen if not not_ready(each, cleaning=cleaning)), error)
    calls.forgotten = forgotten
    calls.discard_unstarted()
    if not_ready(error, cleaning=cleaning):
        return NeverAwaited(forgotten)
    if not isinstance(error, NeverAwaited):
        error.add_note(forgotten)
    return error
