"""Checking the user's callbacks when they are given."""

import inspect
from typing import Any


def is_async(callback: object) -> bool:
    return inspect.iscoroutinefunction(callback) or inspect.iscoroutinefunction(
        type(callback).__call__
    )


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
        return  # Some built-ins, such as `set.add`, do not tell.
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


def is_blocking(reconcile: object) -> bool:
    """Whether `reconcile(key, ctx)` gets a `SyncContext`. A lambda passes its `Context` on."""
    return not is_async(reconcile) and getattr(reconcile, "__name__", "") != "<lambda>"
