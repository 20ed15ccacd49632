"""A small HTTP/1.1 server for GET requests, on h11.

Nearly every operator serves probes, and importing aiohttp's server for them would be its largest
cost at the start. Once `close` returns, no socket or task is left.
"""

import asyncio
import os
import socket
import ssl
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from email.utils import formatdate
from http import HTTPStatus
from typing import Any, NamedTuple, cast

import h11
from yarl import URL

from controllerkit._listen import listen
from controllerkit._log import log
from controllerkit._tasks import Supervisor

# How long a client may take to send a request or to read a reply. It is longer than the usual
# intervals between scrapes, so that Prometheus keeps its connection.
IDLE_SECONDS = 300.0
_SHUTDOWN_SECONDS = 1
_READ_BYTES = 2**14
_LONGEST_HEAD = 2**17  # A proxy in front may add long tokens and cookies.
_MOST_CONNECTIONS = 64
_ACCEPTED_AT_ONCE, _BACKLOG = 4, 128


class Request(NamedTuple):
    """Header names are in lower case. `peer` is the client's IP address."""

    query: Mapping[str, str]
    headers: Mapping[str, str]
    peer: str


class Response(NamedTuple):
    body: str | bytes
    status: int = 200
    content_type: str = "text/plain; charset=utf-8"
    headers: tuple[tuple[str, str], ...] = ()


Handler = Callable[[Request], Awaitable[Response]]


class Server:
    """Serves a handler at each path of `routes`, from `open` until `close`, once.

    Past a limit, a new connection ends the one that has gone longest without a request. So clients
    that hold connections can neither keep a probe out nor use up the operator's descriptors.
    """

    def __init__(
        self, routes: Mapping[str, Handler], what: str, tls: ssl.SSLContext | None = None
    ) -> None:
        self._routes, self._what, self._tls = routes, what, tls
        self._listener: asyncio.Server | None = None
        self._connections: Supervisor[asyncio.StreamWriter] = Supervisor()
        self._answering: set[asyncio.StreamWriter] = set()
        self._by_last_use: dict[asyncio.StreamWriter, None] = {}
        self._limit = _connection_limit()
        self._closed = False

    async def open(self, host: str, port: int) -> int:
        """Start to listen, and return the port."""

        def create(*address: Any, **options: Any) -> Awaitable[asyncio.Server]:
            # asyncio accepts a whole backlog before `_accept` hears of any of it.
            options |= {"backlog": _ACCEPTED_AT_ONCE, "limit": _READ_BYTES}
            return asyncio.start_server(self._accept, *address, **options)

        self._listener = await listen(create, host, port, self._what)
        for listening in self._listener.sockets:
            with socket.socket(fileno=os.dup(listening.fileno())) as same:
                same.listen(_BACKLOG)  # The kernel's queue takes no descriptors.
        return int(self._listener.sockets[0].getsockname()[1])

    async def close(self) -> None:
        """Stop listening, and give the requests that are being answered a moment to end."""
        self._closed = True
        if self._listener is not None:
            self._listener.close()
        await self._connections.wait(*self._answering, timeout=_SHUTDOWN_SECONDS)
        await self._connections.close()
        await asyncio.sleep(0)  # A transport closes its socket in the loop's next turn.

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._closed:
            writer.transport.abort()
            return
        if len(self._by_last_use) >= self._limit:
            idle = (each for each in self._by_last_use if each not in self._answering)
            self._drop(next(idle, None) or next(iter(self._by_last_use)))
        self._by_last_use[writer] = None
        # With no buffer, `drain` waits until the kernel has the whole reply, so `abort` loses none.
        writer.transport.set_write_buffer_limits(0)
        if self._tls is not None:
            # `_serve` starts TLS, so that unfinished handshakes count towards the limit.
            cast(asyncio.Transport, writer.transport).pause_reading()
        task = self._connections.spawn(writer, self._serve(reader, writer))
        task.add_done_callback(lambda _: self._drop(writer))

    def _drop(self, writer: asyncio.StreamWriter) -> None:
        self._by_last_use.pop(writer, None)
        self._connections.cancel(writer)
        writer.transport.abort()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        http = h11.Connection(h11.SERVER, max_incomplete_event_size=_LONGEST_HEAD)
        peer = (writer.get_extra_info("peername") or ("",))[0]
        with suppress(OSError):  # The client has gone, or has timed out.
            if self._tls is not None:
                await writer.start_tls(self._tls)
            try:
                while not self._closed and (request := await _receive(http, reader)):
                    self._answering.add(writer)
                    self._by_last_use[writer] = self._by_last_use.pop(writer, None)
                    response = await self._answer(request, peer)
                    await _send(http, writer, response, with_body=request.method != b"HEAD")
                    self._answering.remove(writer)
                    if http.our_state is not h11.DONE:
                        return
                    http.start_next_cycle()
            except h11.RemoteProtocolError as error:
                refusal = Response("", error.error_status_hint, headers=(("Connection", "close"),))
                await _send(http, writer, refusal, with_body=False)
            finally:
                self._answering.discard(writer)

    async def _answer(self, request: h11.Request, peer: str) -> Response:
        target = request.target.decode()
        try:
            url = URL(f"http://server{target}" if target[0] == "/" else target, encoded=True)
        except ValueError:
            return _refusal(400)
        headers = {name.decode(): value.decode("latin-1") for name, value in request.headers}
        asked = Request(url.query, headers, peer)
        return await dispatch(self._routes, request.method.decode(), url.path, asked)


async def dispatch(
    routes: Mapping[str, Handler], method: str, path: str, request: Request
) -> Response:
    if (handler := routes.get(path)) is None:
        return _refusal(404)
    if method not in ("GET", "HEAD"):
        return _refusal(405, ("Allow", "GET,HEAD"))
    try:
        return await handler(request)
    except Exception as error:
        log.failure("cannot answer a request", error, path=path)
        return _refusal(500)


def _connection_limit() -> int:
    descriptors = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return (
        _MOST_CONNECTIONS if descriptors < 0 else max(4, min(descriptors // 8, _MOST_CONNECTIONS))
    )


def _refusal(status: int, *headers: tuple[str, str]) -> Response:
    return Response(f"{status}: {HTTPStatus(status).phrase}", status, headers=headers)


async def _receive(http: h11.Connection, reader: asyncio.StreamReader) -> h11.Request | None:
    """Read the next request and drop its body. Returns `None` if the client has closed."""
    request = None
    async with asyncio.timeout(IDLE_SECONDS):
        await asyncio.sleep(0)  # Requests that are already buffered must not hold up other clients.
        while True:
            event = http.next_event()
            if event is h11.NEED_DATA:
                http.receive_data(await reader.read(_READ_BYTES))
            elif isinstance(event, h11.Request):
                request = event
            elif not isinstance(event, h11.Data):
                return request


async def _send(
    http: h11.Connection, writer: asyncio.StreamWriter, response: Response, *, with_body: bool
) -> None:
    body, status = response.body, HTTPStatus(response.status)
    data = body.encode(errors="replace") if isinstance(body, str) else body
    headers = [
        ("Content-Type", response.content_type),
        ("Content-Length", str(len(data))),
        ("Date", formatdate(usegmt=True)),
    ]
    head = h11.Response(
        status_code=status, reason=status.phrase, headers=[*headers, *response.headers]
    )
    events = (head, h11.Data(data if with_body else b""), h11.EndOfMessage())
    writer.write(b"".join(http.send(event) or b"" for event in events))
    async with asyncio.timeout(IDLE_SECONDS):
        await writer.drain()
