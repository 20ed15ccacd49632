"""Loggers that import structlog at the first line logged, and never configure it."""

from typing import Any


class Logger:
    """A structlog logger with `bound` on every line."""

    __slots__ = ("_bound",)

    def __init__(self, **bound: Any) -> None:
        self._bound = bound

    def __getattr__(self, method: str) -> Any:
        # structlog pulls in rich, which alone takes about as long to import as aiohttp.
        import structlog

        return getattr(structlog.get_logger("controllerkit").bind(**self._bound), method)


log = Logger()
