"""Passes on to a run what Python and asyncio report when they free a coroutine or a future."""

import logging
import os
import re
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from controllerkit._calls.calls import current_calls
from controllerkit._calls.marking import calls_of
from controllerkit._stacks import PACKAGE

_DROPPED = re.compile("coroutine '(.*)' was never awaited")
_CONTEXTS = ("controllerkit.controller", "controllerkit.admission", "controllerkit.manager")


def notice_dropped_coroutines() -> None:
    """Have Python's warning about a coroutine that was never awaited fail the run that dropped it.

    That is the only trace of the user's own async helper, which never got to call anything. Code
    that handles warnings replaces the hook, so each run calls this.
    """
    if isinstance(warnings.showwarning, _WarningHook):
        return
    # By default a warning is shown once for each line, and the run's retry would pass.
    warnings.filterwarnings("always", _DROPPED.pattern, RuntimeWarning)
    warnings.showwarning = _WarningHook(warnings.showwarning)
    logging.getLogger("asyncio").addFilter(_pass_error_to_its_run)


def _pass_error_to_its_run(record: logging.LogRecord) -> bool:
    """asyncio's log is the only trace of a call that failed in a `gather` without `await`."""
    error = record.exc_info[1] if record.exc_info else None
    if error is None or "exception was never retrieved" not in str(record.msg):
        return True
    for frame, _ in traceback.walk_tb(error.__traceback__):
        calls = calls_of(frame)
        if calls is not None and not calls.ended and calls.unseen is None:
            calls.unseen = error
            return bool(calls.daemon)  # Any other run soon ends, and reports it then.
    return True


class _WarningHook:
    def __init__(self, show: Callable[..., None]) -> None:
        self._show = show

    def __call__(
        self, message: Any, category: Any, filename: str, lineno: int, *rest: Any, **keywords: Any
    ) -> None:
        calls, found = current_calls.get(), _DROPPED.match(str(message))
        if calls is None or calls.ended or found is None or not _has_context(filename):
            self._show(message, category, filename, lineno, *rest, **keywords)
        elif calls.forgotten is None:
            where = f"{found[1].rpartition('<locals>.')[2]}(...)"
            if not filename.startswith(PACKAGE):
                where += f" at {os.path.basename(filename)}:{lineno}"
            calls.forgotten = f"{where} was never awaited, so it did nothing; put `await` before it"


def _has_context(filename: str) -> bool:
    """Whether the running code of this file holds a context. A library's slip must fail no run."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    frame = next((each for each in frames if each.f_code.co_filename == filename), None)
    return frame is not None and any(
        type(value).__module__.startswith(_CONTEXTS) for value in frame.f_locals.values()
    )
