"""Masks log lines: ours, and those that other code logs through structlog or `logging`."""

import asyncio
import logging
import sys
import traceback
from collections.abc import Callable, MutableMapping
from typing import Any

from controllerkit._masking.copies import without_values
from controllerkit._masking.finder import HIDDEN
from controllerkit._masking.known_secrets import (
    Secrets,
    current_secrets,
    knows_secrets,
    mask,
    mask_value,
    masking,
    on_first_secret,
    secrets_of_all_runs,
)

Line = MutableMapping[str, Any]


def mask_line(logger: object, method: str, line: Line, secrets: Secrets | None = None) -> Line:
    """A structlog processor. It turns `exc_info` into text, as renderers print local variables.

    `secrets` are those of the logger's run, for a thread that has not inherited the run's context.
    """
    if current_secrets() is None and (secrets := secrets or _of_a_stray_line()):
        with masking(secrets):
            return mask_line(logger, method, line)
    if raised := line.pop("exc_info", method == "exception"):
        if isinstance(raised, tuple):
            raised = raised[1]
        if error := raised if isinstance(raised, BaseException) else sys.exception():
            line["exception"] = "".join(traceback.format_exception(error)).rstrip()
    if method == "exception":
        line["exc_info"] = False  # Or a later processor would fetch the error again.
    line.update({name: mask_value(value) for name, value in line.items()})
    return line


def insert_processor(processors: list[Any], processor: Callable[..., Line]) -> None:
    """Put it ahead of all that may render, and after what adds the context's fields."""
    from structlog.contextvars import merge_contextvars

    if merge_contextvars in processors:
        processors.insert(processors.index(merge_contextvars) + 1, processor)
    if processors[:1] != [merge_contextvars]:
        processors.insert(0, processor)


def is_masking(processor: object) -> bool:
    return processor is mask_line or processor is _mask_line_of_run


def _cover_other_loggers() -> None:
    """Hook into structlog and `logging`. The hooks act only while a run knows a Secret.

    Each such run checks for them, since a program may configure its logging at any time.
    """
    if not isinstance(factory := logging.getLogRecordFactory(), _MaskingFactory):
        logging.setLogRecordFactory(_MaskingFactory(factory))
    if (structlog := sys.modules.get("structlog")) and hasattr(structlog, "get_config"):
        processors = structlog.get_config()["processors"]
        if mask_line in processors or _mask_line_of_run in processors:
            return
        if not isinstance(processors, list):
            structlog.configure(processors=(processors := list(processors)))
        insert_processor(processors, _mask_line_of_run)  # In place, for loggers that are cached.


def _mask_line_of_run(logger: object, method: str, line: Line) -> Line:
    if knows_secrets():
        return mask_line(logger, method, line)
    if (secrets := _of_a_stray_line()) is None:
        return line
    masked = mask_line(logger, method, dict(line), secrets)
    return masked if HIDDEN in repr(masked) else line  # It may have nothing to do with a run.


class _MaskingFactory:
    def __init__(self, make: Callable[..., logging.LogRecord]) -> None:
        self._make = make

    def __call__(self, *args: Any, **kwargs: Any) -> logging.LogRecord:
        record = self._make(*args, **kwargs)
        # asyncio reports a task's error once the task is freed, which may be in any context.
        secrets = secrets_of_all_runs() if record.name == "asyncio" else _of_a_stray_line()
        if (secrets := secrets or current_secrets()) is not None and secrets.any:
            with masking(secrets):
                _mask_record(record)
            record.__dict__ = _MaskedFields(record.__dict__)
        return record


def _mask_record(record: logging.LogRecord) -> None:
    record.args = mask_value(record.args) if isinstance(record.args, dict) else record.args
    if isinstance(record.args, tuple):
        record.args = tuple(map(without_values, record.args))
    if not record.args:
        record.msg = mask_value(record.msg)
    try:
        if (masked := mask(text := record.getMessage())) is not text:
            record.msg, record.args = masked, ()
    except Exception:  # `logging` reports a bad format by printing the arguments.
        record.msg, record.args = mask_value(record.msg), mask_value(record.args)
    if record.exc_info and (error := record.exc_info[1]) is not None:
        text = "".join(traceback.format_exception(error)).rstrip()
        if (masked := mask(text)) is not text:
            record.exc_info, record.exc_text = None, masked


class _MaskedFields(dict[str, Any]):
    """A record's attributes. `logging` adds those of `extra=` after the factory has returned."""

    def __setitem__(self, name: str, value: Any) -> None:
        with masking(_of_a_stray_line() or current_secrets()):
            super().__setitem__(name, mask_value(value))


def _of_a_stray_line() -> Secrets | None:
    """A thread of `run_in_executor`, or of a library's pool, does not inherit its run's context."""
    if current_secrets() is not None:
        return None
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return secrets_of_all_runs()
    return None


on_first_secret.append(_cover_other_loggers)
