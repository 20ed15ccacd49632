"""Ending a run because an object is missing or not ready, and a condition's text for an error."""

import re
from collections.abc import Iterable
from typing import Any

from controllerkit._text import printable
from controllerkit.errors import Error, NotReady, PermanentError
from controllerkit.objects import GVK, Key, Readiness, gvk_of, kind_of, readiness

# What the API server accepts as the reason of a condition.
_REASON = re.compile(r"[A-Za-z]([A-Za-z0-9_,:]{0,1022}[A-Za-z0-9_])?")


class ObjectFailed(PermanentError):
    """An object that a run needs has failed. Only a change to it, which wakes the key, can help."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def missing(gvk: GVK | None, key: Key) -> NotReady:
    kind = gvk.kind if gvk else "Object"
    return NotReady(f"{kind.replace('-', '')}Missing", printable(f'{kind} "{key}" does not exist'))


def require_ready(objects: Iterable[Any]) -> None:
    """Raise for a failed object before any unready one, since waiting would hide the failure."""
    unready = [(obj, found) for obj in objects if not (found := readiness(obj))]
    for obj, found in unready:
        if found.failed:
            raise ObjectFailed(found.reason, _sentence(obj, "has failed", found))
    for obj, found in unready:
        raise NotReady(found.reason, _sentence(obj, "is not ready", found))


def _sentence(obj: Any, state: str, found: Readiness) -> str:
    if obj is None or (gvk := gvk_of(kind_of(obj))) is None:
        return "a required object does not exist"
    return printable(f'{gvk.kind} "{Key.of(obj)}" {state}: {found}')


def reason_and_message(error: BaseException) -> tuple[str, str]:
    """A condition's reason and message for `error`.

    An exception that is not ours gives only its class, since its text may hold secrets.
    """
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, NotReady):
        if _REASON.fullmatch(error.reason):
            return error.reason, error.message
        return "NotReady", str(error)
    if isinstance(error, ObjectFailed):
        return error.reason, str(error)
    name = type(error).__name__
    reason = name if _REASON.fullmatch(name) else "Error"
    return reason, str(error) if isinstance(error, Error) else name
