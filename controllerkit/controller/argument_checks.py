"""Checks of the arguments and callbacks that controllers, tasks, fleets and webhooks are given."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from controllerkit.objects import Kind, gvk_of

_NAME_BYTES = 253


def check_printable_name(what: str, name: str) -> None:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= _NAME_BYTES):
        raise ValueError(f"{what} is 1 to 253 bytes of printable characters, got {name!r:.300}")


def checked_kinds(what: str, kinds: Iterable[Kind]) -> tuple[Kind, ...]:
    if isinstance(kinds, str | type) or hasattr(kinds, "api_version"):
        raise TypeError(f"{what} is a list of kinds: write {what}=[...]")
    found = tuple(kinds)
    for kind in found:
        gvk_of(kind)
    return found


def policy_rule(rule: Mapping[str, Any]) -> dict[str, list[str]]:
    known = {"apiGroups", "resources", "resourceNames", "nonResourceURLs", "verbs"}
    if (
        not isinstance(rule, Mapping)
        or not known >= rule.keys() >= {"verbs"}
        or not all(isinstance(values, list | tuple) for values in rule.values())
    ):
        raise ValueError(
            'an rbac rule is like {"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}, '
            f"got {rule!r}"
        )
    return {name: list(values) for name, values in rule.items()}


_MOST_LAYERS = 32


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
