"""Calls user code whose mere return is taken for a yes: a webhook, and `initial_sync`."""

from collections.abc import Callable
from typing import Any

from controllerkit._calls import Calls, NeverAwaited, current_calls, notice_dropped_coroutines
from controllerkit._tasks import call


async def call_to_its_end(callback: Callable[..., Any], *args: Any) -> Any:
    """Like `call`, but this raises if the callback made a call that it never awaited."""
    token = current_calls.set(calls := Calls())
    notice_dropped_coroutines()
    try:
        result = await call(callback, *args)
        await calls.check()
        return result
    except NeverAwaited:
        calls.discard_unstarted()
        raise
    finally:
        calls.end()
        current_calls.reset(token)
