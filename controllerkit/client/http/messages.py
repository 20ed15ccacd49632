"""What `Connection` needs from an HTTP protocol. No library's type or exception crosses it.

A transport reports a failure of the network as an `OSError`, and never sends a request again that
the server may have acted on.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Protocol

from controllerkit._measurements import Histogram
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
    # Waits for the rate limit and, unless it is long-running, for a slot.
    queued: bool = True
    # A successful body is left unread, in `Reply.stream`.
    stream: bool = False
    # A stream that stays open, such as a watch. It is not compressed.
    long_running: bool = False
    # Seconds without a byte after which a stream counts as cut. By default a long-running one has
    # no limit, and any other has its timeout.
    silence: float | None = None
    # Its caller needs `Reply.native`.
    bridged: bool = False
    # Seconds after which a bridged stream fails, however lively it is.
    lifetime: float | None = None
    # Asks for a WebSocket, which comes in `Reply.socket`. Despite its GET, it counts as a write.
    upgrade: bool = False
    # Called with a connection in hand, before the first byte, and again before a withheld body.
    before: Callable[[], None] | None = None
    # How often bytes of it may have reached the server.
    times_sent: int = 0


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


class Fenced(Exception):
    """Carries the exception of `Request.before` through a transport, whatever its class."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class NotOffered(Exception):
    """The server does not speak this transport's protocol. Nothing was sent."""


class Attempt:
    """One try at a request. `sent` is true once bytes of it may have reached the server."""

    __slots__ = ("_before", "sent", "sent_at")

    def __init__(self, before: Callable[[], None] | None) -> None:
        self._before = before
        self.sent, self.sent_at = False, 0.0

    def begin(self) -> None:
        """Call this with a connection in hand, and write the request without awaiting first.

        It is the last moment at which a write can be fenced.
        """
        if self._before is not None:
            try:
                self._before()
            except Exception as error:
                raise Fenced(error) from None
        self.sent, self.sent_at = True, time.monotonic()


class Response(Protocol):
    """A response whose head has arrived. Header names are in lower case."""

    status: int
    headers: dict[str, str]

    @property
    def native(self) -> object:
        """The library's own response, if the request was `bridged`."""

    async def read(self) -> bytes:
        """Return the next bytes of the body as the server sent them, and `b""` at its end."""

    def gather(self) -> None:
        """Hint that a long body comes in small pieces, which may wait a moment to be read."""

    def close(self) -> None:
        """Give up the rest of the body. A `read` that is waiting raises."""


class Transport(Protocol):
    """Connections to one server. Its `open` sends a request, and waits for the response's head."""

    def suspect(self) -> None:
        """A request went unanswered. Send no other on a connection that may be just as dead.

        A balancer that has lost a backend leaves its connections silent, while new ones work.
        """

    async def close(self) -> None:
        """Drop every connection, without waiting for the server."""


class WebSocket(Protocol):
    """An open WebSocket. `native` is the library's own, for the generated APIs."""

    @property
    def native(self) -> object: ...

    @property
    def protocol(self) -> str:
        """The subprotocol that the server chose."""

    async def send(self, message: bytes) -> None:
        """Send one binary message, or raise `Unreachable`."""

    async def receive(self) -> bytes | None:
        """Return the next message, or `None` after a clean close. A cut raises `Unreachable`."""

    async def aclose(self) -> None: ...


def decode_headers(fields: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    decoded = [(n.decode("latin-1"), v.decode("utf-8", "surrogateescape")) for n, v in fields]
    return join_headers(decoded)


def join_headers(fields: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Index a response's headers by name. The values of a repeated one are joined by commas."""
    headers: dict[str, str] = {}
    for name, value in fields:
        name = name.lower()
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers
