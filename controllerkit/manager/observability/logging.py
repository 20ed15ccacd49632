"""The log set-up of a program that `run` starts: readable on a terminal, and JSON elsewhere."""

import logging
import os
import sys
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

from controllerkit._masking import mask_line
from controllerkit._text import printable
from controllerkit.controller import current_run
from controllerkit.errors import ConfigError

Line = MutableMapping[str, Any]

_LEVEL = "CONTROLLERKIT_LOG_LEVEL"


def _add_run(logger: object, method: str, line: Line) -> Line:
    """Add the fields of `ctx.log` to lines from the user's own loggers."""
    if (run := current_run.get()) is not None:
        for name, value in run.log_fields().items():
            line.setdefault(name, value)
    return line


def _escape(logger: object, method: str, line: Line) -> Line:
    """Keep control characters in a line's values from reaching the terminal."""
    for name, value in line.items():
        if isinstance(value, str):
            parts = value.split("\n") if name == "exception" else [value]
            line[name] = "\n".join(map(printable, parts))
    return line


@contextmanager
def _without_rich() -> Iterator[None]:
    """structlog loads rich if it can, for tracebacks with local variables, which we never print.

    That would be a fifth of the time to import an operator, and 5 MB.
    """
    if "rich" in sys.modules:
        yield
        return
    sys.modules["rich"] = None  # type: ignore[assignment]  # This makes its import fail.
    try:
        yield
    finally:
        del sys.modules["rich"]


def configure_logging() -> None:
    """Configure structlog, unless the program already has."""
    with _without_rich():
        import structlog

    if structlog.is_configured():
        return
    name = os.environ.get(_LEVEL) or "info"
    if (level := logging.getLevelNamesMapping().get(name.upper())) is None:
        raise ConfigError(f"{_LEVEL} is {name!r}; use debug, info, warning or error")
    processors: list[Any] = [
        structlog.contextvars.merge_contextvars,
        _add_run,
        mask_line,
        structlog.processors.add_log_level,
    ]
    if sys.stderr.isatty():
        renderer = structlog.dev.ConsoleRenderer(
            colors=not os.environ.get("NO_COLOR"),
            exception_formatter=structlog.dev.plain_traceback,
        )
        processors += [structlog.processors.TimeStamper("%H:%M:%S", utc=False), _escape, renderer]
    else:
        processors += [structlog.processors.TimeStamper("iso"), structlog.processors.JSONRenderer()]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
