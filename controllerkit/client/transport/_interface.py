"""What `Connection` needs from an HTTP protocol. No library's type or exception crosses it.

A transport reports a failure of the network as an `OSError`, and never sends a request again that
the server may have acted on.
"""

from collections.abc import Callable, Iterable
from typing import Protocol

from controllerkit.client.config import Headers, Identity
from controllerkit.client.transport._request import Request


class Fenced(Exception):
    """Carries the exception of `Request.before` through a transport, whatever its class."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class NotOffered(Exception):
    """The server does not speak this transport's protocol. Nothing was sent."""


class Attempt:
    """One try at a request. `sent` is true once bytes of it may have reached the server."""

    __slots__ = ("_before", "sent")

    def __init__(self, before: Callable[[], None] | None) -> None:
        self._before = before
        self.sent = False

    def begin(self) -> None:
        """Call this with a connection in hand, and write the request without awaiting first.

        It is the last moment at which a write can be fenced.
        """
        if self._before is not None:
            try:
                self._before()
            except Exception as error:
                raise Fenced(error) from None
        self.sent = True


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
    """The connections of one protocol to one server."""

    async def open(
        self, request: Request, headers: Headers, identity: Identity, attempt: Attempt
    ) -> Response:
        """Send the request with exactly these headers, and wait for the head of its response."""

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


def join_headers(fields: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Index a response's headers by name. The values of a repeated one are joined by commas."""
    headers: dict[str, str] = {}
    for name, value in fields:
        name = name.lower()
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers
