"""One HTTP/1.1 connection, on the `httptools` parser. It carries one request at a time.

It is used again only after exactly one whole reply to one whole request, so that no reply can
reach another request's caller.
"""

import asyncio
from collections.abc import Callable

import httptools

from controllerkit.client.http import sockets
from controllerkit.client.http.dial import Link
from controllerkit.client.http.incoming import Incoming
from controllerkit.client.http.messages import Fenced, decode_headers
from controllerkit.client.http.reading import Reader
from controllerkit.client.http.sockets import CUT

# A Warning header can be long, and there is one for each unknown field.
_MOST_HEADER_BYTES = 2**20
_MOST_HEADERS = 1024
_MOST_UNREAD = 2**19
_NOT_HTTP = "its reply is not HTTP"


class Http1Response(Incoming):
    """`withheld` is the request's body while it waits for the server's `100 Continue`."""

    def __init__(self, connection: "Http1Connection", streamed: bool, bodiless: bool) -> None:
        super().__init__(connection.loop, streamed)
        self.bodiless = bodiless
        self.withheld: tuple[bytes, Callable[[], None]] | None = None
        self._connection = connection

    def gather(self) -> None:
        if self._connection.response is self:
            self._connection.gather()

    def close(self) -> None:
        self._chunks.clear()
        if self._connection.response is self:
            self._connection.abort()

    def _on_read(self, size: int) -> None:
        if self._connection.response is self and self.unread < _MOST_UNREAD:
            self._connection.resume()


class Http1Connection(Reader):
    """Calls `on_free` when it can take another request, and when it has closed."""

    _link: Link | None = None

    def __init__(self, on_free: Callable[["Http1Connection"], None]) -> None:
        self.response: Http1Response | None = None
        self.loop = asyncio.get_running_loop()
        self.closed = False
        self.uses = 0
        self._on_free = on_free
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._fields: list[tuple[bytes, bytes]] = []
        # What has come since the request, or since the last piece of the body.
        self._framing_bytes = 0
        self._paused = self._reusable = False

    def start(self, link: Link) -> None:
        self._link = link

    @property
    def is_open(self) -> bool:
        """A socket that has failed says so a turn of the loop before `connection_lost`."""
        return self._link is not None and not self._link.tcp.is_closing()

    def send(self, data: bytes, *, streamed: bool, bodiless: bool) -> Http1Response:
        assert self._link is not None
        self.uses += 1
        self._framing_bytes, self._reusable = 0, False
        response = self.response = Http1Response(self, streamed, bodiless)
        self._link.transport.write(data)
        return response

    def gather(self) -> None:
        assert self._link is not None
        sockets.gather(self._link.tcp)

    def resume(self) -> None:
        if self._paused and self._link is not None:
            self._paused = False
            self._link.transport.resume_reading()

    def abort(self, cause: str | Exception = CUT) -> None:
        if not self.closed:
            # The parser refers back to this object, and would keep its buffers until a collection.
            self.closed, self._parser = True, None
            self._end(OSError(cause) if isinstance(cause, str) else cause)
            if self._link is not None:
                self._link.tcp.abort()
                self._link = None
            self._on_free(self)

    def eof_received(self) -> None:
        if (response := self.response) and response.status and _ends_at_close(response.headers):
            self._end(None)
        self.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        if exc is None:  # Under TLS, a server may hang up without a word. Go takes that as an end.
            self.eof_received()
        else:
            self.abort(sockets.explain(exc, 0))

    def data_received(self, data: bytes) -> None:
        if self.response is None or self._parser is None:
            self.abort()
            return
        self._framing_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.abort(_NOT_HTTP)
        if self._link is None:
            return
        if self.response is None:
            if self._reusable and not self._link.transport.get_write_buffer_size():
                self.resume()
                self._on_free(self)
            else:
                self.abort()
        elif self._framing_bytes > _MOST_HEADER_BYTES:
            self.abort(f"its reply has more than {_MOST_HEADER_BYTES:,} bytes of headers")
        elif self.response.unread >= _MOST_UNREAD and not self._paused:
            self._paused = True
            self._link.transport.pause_reading()

    def on_message_begin(self) -> None:
        self._fields, self._reusable = [], False

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self._fields) < _MOST_HEADERS:
            self._fields.append((name, value))
        else:
            self.abort(f"its reply has more than {_MOST_HEADERS:,} headers")

    def on_headers_complete(self) -> None:
        if (response := self.response) is None or self._parser is None:
            return
        status = self._parser.get_status_code()
        if status >= 200:
            response.on_head(status, decode_headers(self._fields))
            if response.bodiless:  # The parser would wait for the body that the head describes.
                self._end(None)
                self.abort()
        elif status < 100 or status == 101:
            self.abort(_NOT_HTTP)
        elif status == 100 and response.withheld is not None:
            self._send_body(response, *response.withheld)

    def on_body(self, data: bytes) -> None:
        if self.response is not None:
            self._framing_bytes = 0
            self.response.on_data(data)

    def on_message_complete(self) -> None:
        if (response := self.response) and response.status and self._parser is not None:
            self._reusable = self._parser.should_keep_alive() and response.withheld is None
            self._end(None)

    def _send_body(self, response: Http1Response, body: bytes, before: Callable[[], None]) -> None:
        if response.abandoned or self._link is None:
            self.abort()
            return
        try:
            before()
        except Fenced as fenced:
            self.abort(fenced)
        else:
            response.withheld = None
            self._link.transport.write(body)

    def _end(self, failure: Exception | None) -> None:
        if (response := self.response) is not None:
            self.response = None
            response.on_end(failure)


def _ends_at_close(headers: dict[str, str]) -> bool:
    chunked = "chunked" in headers.get("transfer-encoding", "").lower()
    return not chunked and "content-length" not in headers
