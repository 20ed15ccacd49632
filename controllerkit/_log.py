"""Loggers that import structlog at the first line logged, and never configure it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from controllerkit._masking import current_secrets, insert_processor, is_masking, mask_line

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
    """A structlog logger with `bound` on every line. It shows no Secret and no local variable."""

    __slots__ = ("_bound",)

    def __init__(self, **bound: Any) -> None:
        self._bound = bound

    def failure(self, event: str, error: BaseException, **fields: Any) -> None:
        """Log an error with its traceback as text."""
        self.error(event, exc_info=error, **fields)

    def __getattr__(self, method: str) -> Any:
        # structlog imports rich, which is slow.
        import structlog

        processors = [p for p in structlog.get_config()["processors"] if not is_masking(p)]
        insert_processor(processors, partial(mask_line, secrets=current_secrets()))
        logger = structlog.wrap_logger(None, processors, logger_factory_args=("controllerkit",))
        return getattr(logger.bind(**origin.get()() | self._bound), method)


log = Logger()
