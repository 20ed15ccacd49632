"""Loggers that import structlog at the first line logged, and never configure it."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

Origin = Callable[[], dict[str, str]]

# Gives the manager and the cluster for which the present task works. Every line names them.
origin: ContextVar[Origin] = ContextVar("controllerkit_origin", default=dict)


@contextmanager
def with_origin(fields: Origin) -> Iterator[None]:
    """Lines logged in this block, and by supervised tasks that it starts, get `fields()`."""
    token = origin.set(fields)
    try:
        yield
    finally:
        origin.reset(token)


class Logger:
    """A structlog logger with `bound` on every line."""

    __slots__ = ("_bound",)

    def __init__(self, **bound: Any) -> None:
        self._bound = bound

    def failure(self, event: str, error: BaseException, **fields: Any) -> None:
        """Log an error with its traceback as text.

        Given `exc_info`, structlog's default renderer would print local variables, secrets too.
        """
        self.error(event, exception="".join(traceback.format_exception(error)).rstrip(), **fields)

    def __getattr__(self, method: str) -> Any:
        # structlog imports rich, which is slow.
        import structlog

        fields = origin.get()() | self._bound
        return getattr(structlog.get_logger("controllerkit").bind(**fields), method)


log = Logger()
