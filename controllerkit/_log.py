"""Loggers that import structlog at the first line logged, and never configure it."""

import traceback
from typing import Any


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
        # structlog pulls in rich, which alone takes about as long to import as aiohttp.
        import structlog

        return getattr(structlog.get_logger("controllerkit").bind(**self._bound), method)


log = Logger()
