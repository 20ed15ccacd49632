"""How a reconcile or a cleanup that takes a context is called."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from controllerkit.controller.argument_checks import is_async, is_lambda, leads_to_async
from controllerkit.controller.blocking.portal import Portal, in_thread
from controllerkit.controller.blocking.sync_context import SyncContext
from controllerkit.controller.context.context import Context
from controllerkit.controller.loop.ending import to_its_end
from controllerkit.controller.loop.run import current_run
from controllerkit.errors import PermanentError


def adapt(callback: Callable[..., Any]) -> Callable[[Any, Context], Awaitable[Any]]:
    """Make `callback(subject, ctx)` awaitable, whatever its style.

    An async function runs on the event loop. So do a lambda and a decorator's wrapper around an
    async function, which must return an awaitable. Any other runs in a thread, with a
    `SyncContext`. The result comes only once every call that the callback made has ended.
    """
    if is_async(callback):
        return partial(to_its_end, callback)
    if leads_to_async(callback):
        fix = "a decorator of an async function returned nothing to await; make it `async def`"
    elif is_lambda(callback):
        fix = (
            "a lambda gets an async context, yet this one returned nothing to await; "
            "give a plain function itself, or in functools.partial, and it runs in a thread"
        )
    else:
        return partial(to_its_end, _in_thread, callback)
    return partial(to_its_end, _expecting_awaitable, callback, fix)


def _expecting_awaitable(callback: Callable[..., Any], fix: str, *args: Any) -> Any:
    if not inspect.isawaitable(result := callback(*args)):
        raise PermanentError(fix)
    return result


def _in_thread(callback: Callable[..., Any], subject: Any, ctx: Context) -> Any:
    run = current_run.get()
    assert run is not None
    portal = Portal(run)
    return in_thread(callback, subject, SyncContext(ctx, portal), portal=portal)
