"""What is sent, what came back, and the counts of both."""

from collections import Counter
from collections.abc import Callable
from typing import Protocol

import aiohttp
from multidict import CIMultiDictProxy

from controllerkit._metrics import Histogram
from controllerkit._opaque import Opaque
from controllerkit.client.config import Headers


class Request(Opaque):
    """One request. `target` is the encoded path and query."""

    method: str
    target: str
    headers: Headers = ()
    body: bytes | None = None
    timeout: float | None = None
    retry: bool = True
    # Sending it twice does no harm.
    repeatable: bool = False
    # Uses the connections that are kept for Lease renewals.
    priority: bool = False
    # Waits for the rate limit and, unless it streams, for a connection slot.
    queued: bool = True
    # A successful body is left unread.
    stream: bool = False
    # Its caller needs a real `aiohttp.ClientResponse`.
    bridged: bool = False
    # Called with a connection in hand, before the first byte.
    before: Callable[[], None] | None = None


class Response(Protocol):
    """As much of an `aiohttp.ClientResponse` as a reply needs."""

    @property
    def status(self) -> int: ...

    @property
    def headers(self) -> CIMultiDictProxy[str]: ...

    @property
    def content(self) -> aiohttp.StreamReader: ...

    def close(self) -> None: ...


class Reply(Opaque):
    """An answer of any status. `close` ends a streamed one."""

    status: int
    response: Response
    body: bytes
    close: Callable[[], None]

    @property
    def retry_after(self) -> float | None:
        """The seconds that the `Retry-After` header asks for, as a number or as a date."""
        text = self.response.headers.get("Retry-After", "").strip()
        if text.isascii() and text.replace(".", "", 1).isdigit():
            return min(float(text), 86400.0)
        if not text:
            return None

        import time
        from email.utils import parsedate_to_datetime

        try:
            return min(max(0.0, parsedate_to_datetime(text).timestamp() - time.time()), 86400.0)
        except (ValueError, OverflowError):
            return None


class Metrics:
    """Attempts by `(code, method, host)`, and their durations by `(verb, host)`."""

    def __init__(self) -> None:
        self.requests: Counter[tuple[str, str, str]] = Counter()
        self.durations: dict[tuple[str, str], Histogram] = {}

    def record(self, code: str, method: str, host: str, seconds: float) -> None:
        self.requests[code, method, host] += 1
        histogram = self.durations.get((method, host))
        if histogram is None:
            histogram = self.durations[method, host] = Histogram()
        histogram.observe(seconds)
