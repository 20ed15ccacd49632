"""Checks of the user's callbacks, and of how each is to be called."""

import inspect
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from threading import get_ident
from typing import Any

_MOST_LAYERS = 32
_NEVER_AWAITED = "coroutine .* was never awaited"
# Python adds the second line for a coroutine that was made while origins were tracked.
_DROPPED_HERE = re.compile(f"({_NEVER_AWAITED})\nCoroutine created at")


def is_async(callback: object) -> bool:
    while isinstance(callback, partial):
        callback = callback.func
    return inspect.iscoroutinefunction(callback) or inspect.iscoroutinefunction(
        type(callback).__call__
    )


def leads_to_async(callback: object) -> bool:
    """Whether it is async, or is a decorator's plain wrapper around something that is."""
    return any(map(is_async, _layers(callback)))


def is_lambda(callback: object) -> bool:
    *_, innermost = _layers(callback)
    return getattr(innermost, "__name__", "") == "<lambda>"


def _layers(callback: Any) -> Iterator[Any]:
    """The callback, and each one inside it that a partial, a decorator or an object calls."""
    for _ in range(_MOST_LAYERS):
        yield callback
        if isinstance(callback, partial):
            callback = callback.func
        elif hasattr(callback, "__wrapped__"):
            callback = callback.__wrapped__
        elif inspect.isfunction(method := type(callback).__call__):
            callback = method
        else:
            return


def check_arguments(callback: Any, what: str, *names: str) -> None:
    """Raise unless `callback` can be called with arguments of these names."""
    wanted = f"{what} must be callable as {what}({', '.join(names)})"
    if not callable(callback):
        raise TypeError(f"{wanted}, but it is a {type(callback).__name__}")
    if inspect.isgeneratorfunction(callback) or inspect.isasyncgenfunction(callback):
        raise TypeError(f"{wanted}, but it is a generator")
    try:
        signature = inspect.signature(callback)
    except ValueError:
        return  # Some built-ins, such as `set.add`, have no signature to check.
    try:
        signature.bind(*names)
    except TypeError:
        raise TypeError(f"{wanted}, but its signature is {signature}") from None


def check_filter(callback: Any, what: str, *names: str) -> None:
    check_arguments(callback, what, *names)
    if is_async(callback):
        raise TypeError(f"{what} runs for each event, and must be a plain function, not async")


def takes_context(reconcile: Any) -> bool:
    """Whether it is `reconcile(key, ctx)` rather than `reconcile(key)`. Raises if neither."""
    try:
        check_arguments(reconcile, "reconcile", "key")
    except TypeError:
        try:
            check_arguments(reconcile, "reconcile", "key", "ctx")
        except TypeError as error:
            raise TypeError(str(error).replace(" as ", " as reconcile(key) or ", 1)) from None
        return True
    return False


def refusing_dropped_calls(cleanup: Callable[..., Any]) -> Callable[..., Any]:
    """Make a plain `cleanup` that runs on the event loop fail if it drops a coroutine.

    Its `ctx` is async, so a call that nobody awaits does nothing. Were that taken for a success,
    the finalizer would be removed with the work undone. Python's own warning is used to notice it,
    because that also covers the user's async helpers, and passes a coroutine that is returned or
    given to a task. Origins are tracked during the call, to pass older garbage that happens to be
    collected then.
    """

    def checked(*args: Any) -> Any:
        dropped: list[str] = []
        thread: int | None = get_ident()
        show, depth = warnings.showwarning, sys.get_coroutine_origin_tracking_depth()

        def note(message: Warning | str, *rest: Any, **keywords: Any) -> None:
            if get_ident() == thread and (found := _DROPPED_HERE.match(str(message))):
                dropped.append(found[1])
            else:
                show(message, *rest, **keywords)

        with warnings.catch_warnings():
            warnings.filterwarnings("always", _NEVER_AWAITED, RuntimeWarning)
            warnings.showwarning = note
            sys.set_coroutine_origin_tracking_depth(depth or 1)
            try:
                result = cleanup(*args)
            finally:
                sys.set_coroutine_origin_tracking_depth(depth)
                # Another thread's `catch_warnings` may put `note` back. It must then hide nothing.
                warnings.showwarning, thread = show, None
        if not dropped:
            return result
        if inspect.iscoroutine(result):
            result.close()
        raise TypeError(
            f"the cleanup is a plain function, and its {dropped[0]}, so the finalizer stays; "
            "make it `async def` and await the call, or give the Finalizer blocking=True"
        )

    return checked
