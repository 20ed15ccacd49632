"""One client's connection to the proxy, in HTTP/1.1 or HTTP/2. Each request on it gets a `Relay`.

A fault that cuts a request closes its connection in HTTP/1.1, and resets only its stream in HTTP/2,
so that it never meets a request that it does not match.
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import Any

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError

from controllerkit._signal import Signal
from controllerkit.testing._proxy_http1 import BROKEN, LAST_CHUNK, Head, chunk, read_body, read_head
from controllerkit.testing._relay import ProxyState, Relay, Upstream


class _Protocol(asyncio.StreamReaderProtocol):
    def __init__(self, reader: asyncio.StreamReader, on_lost: Callable[[], None]) -> None:
        super().__init__(reader)
        self._on_lost = on_lost

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._on_lost()


class ClientConnection:
    """Serves one socket, in a task that the proxy's supervisor keeps under this object."""

    def __init__(self, state: ProxyState, accepted: socket.socket) -> None:
        self._state = state
        self._unclaimed: socket.socket | None = accepted
        self._transport: asyncio.Transport | None = None
        state.tasks.spawn(self, self._serve(accepted)).add_done_callback(self._release)

    def cut(self) -> None:
        """Drop the connection now. A write that the proxy still holds is lost with it."""
        self._state.tasks.cancel(self)
        for relay in self._relays():
            relay.stop()
        if self._transport is not None:
            self._transport.abort()

    def _relays(self) -> list[Relay]:
        return [relay for relay in self._state.relays() if relay.upstream.owner is self]

    def _release(self, _: object) -> None:
        # A task that is cancelled before its first step never hands its socket to a transport.
        if self._unclaimed is not None:
            self._unclaimed.close()

    def _client_left(self) -> None:
        self._state.tasks.cancel(self)
        for relay in self._relays():
            relay.client_left()

    async def _serve(self, accepted: socket.socket) -> None:
        self._unclaimed, loop = None, asyncio.get_running_loop()
        reader = asyncio.StreamReader(1 << 20)
        protocol = _Protocol(reader, self._client_left)
        try:
            transport, _ = await loop.connect_accepted_socket(
                lambda: protocol, accepted, ssl=self._state.server_tls
            )
        except OSError:
            return
        self._transport = transport
        writer = asyncio.StreamWriter(transport, protocol, reader, loop)
        upstream = Upstream(self._state, self, writer.get_extra_info("peercert"))
        try:
            with contextlib.suppress(*BROKEN, ProtocolError):
                tls = writer.get_extra_info("ssl_object")
                if tls is not None and tls.selected_alpn_protocol() == "h2":
                    await _Http2(self._state, upstream, writer).serve(reader)
                else:
                    await _Http1(self._state, upstream, writer).serve(reader)
            writer.close()
            with contextlib.suppress(OSError):
                await writer.wait_closed()
        finally:
            transport.abort()
            upstream.close()


class _Http1:
    """Serves one request after another, and is the `Downstream` of each."""

    def __init__(self, state: ProxyState, upstream: Upstream, writer: asyncio.StreamWriter) -> None:
        self._state, self._upstream, self._writer = state, upstream, writer
        self._chunked = False

    async def serve(self, reader: asyncio.StreamReader) -> None:
        while not self._writer.is_closing():
            head = await read_head(reader)
            if head.get("expect").lower() == "100-continue":
                self._writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            body = b"".join([piece async for piece in read_body(reader, head)])
            upgrading = reader if head.get("upgrade") else None
            await self._state.tasks.wait(
                Relay(self._state, self._upstream, self, head, body, upgrading)
            )
            if head.get("connection").lower() == "close":
                return

    async def send_head(self, head: Head) -> None:
        self._chunked = head.chunked
        await self._write(head.encode())

    async def send_body(self, data: bytes) -> None:
        await self._write(chunk(data) if self._chunked else data)

    def end(self) -> None:
        if self._chunked:
            self._writer.write(LAST_CHUNK)

    def cut(self, *, now: bool) -> None:
        if now:
            self._writer.transport.abort()
        else:
            self._writer.close()

    async def _write(self, data: bytes) -> None:
        self._writer.write(data)
        await self._writer.drain()


class _Http2:
    """Serves up to 100 requests at once, as the API server does."""

    def __init__(self, state: ProxyState, upstream: Upstream, writer: asyncio.StreamWriter) -> None:
        self.h2 = H2Connection(H2Configuration(client_side=False, header_encoding="latin-1"))
        self.writer = writer
        self.window_changed = Signal()
        self.relays: dict[int, Relay] = {}
        self._state, self._upstream = state, upstream
        self._arriving: dict[int, tuple[Head, bytearray]] = {}

    async def serve(self, reader: asyncio.StreamReader) -> None:
        self.h2.initiate_connection()
        self.flush()
        while data := await reader.read(1 << 18):
            for event in self.h2.receive_data(data):
                if isinstance(event, events.ConnectionTerminated):
                    return
                self._handle(event)
            # While every request on it is silent, so is the connection: it answers no ping.
            silent = self.relays and all(relay.silent for relay in self.relays.values())
            if self._arriving or not silent:
                self.flush()

    def flush(self) -> None:
        if (data := self.h2.data_to_send()) and not self.writer.is_closing():
            self.writer.write(data)

    def _handle(self, event: Any) -> None:
        match event:
            case events.RequestReceived():
                self._arriving[event.stream_id] = _request_head(event.headers), bytearray()
            case events.DataReceived():
                self._arriving[event.stream_id][1].extend(event.data)
                self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            case events.StreamEnded():
                head, body = self._arriving.pop(event.stream_id)
                stream = _Stream(self, event.stream_id)
                self.relays[event.stream_id] = Relay(
                    self._state, self._upstream, stream, head, bytes(body)
                )
            case events.StreamReset():
                self._arriving.pop(event.stream_id, None)
                if relay := self.relays.pop(event.stream_id, None):
                    relay.client_left()
            case events.WindowUpdated() | events.RemoteSettingsChanged():
                self.window_changed.notify()


class _Stream:
    """The `Downstream` of one HTTP/2 request."""

    def __init__(self, connection: _Http2, number: int) -> None:
        self._connection, self._h2, self._number = connection, connection.h2, number

    async def send_head(self, head: Head) -> None:
        fields = [(":status", head.line.split(" ")[1]), *head.fields]
        encoded = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in fields]
        self._h2.send_headers(self._number, encoded)
        self._connection.flush()

    async def send_body(self, data: bytes) -> None:
        rest, h2, changed = memoryview(data), self._h2, self._connection.window_changed
        while rest:
            size = min(h2.local_flow_control_window(self._number), h2.max_outbound_frame_size)
            if size > 0:
                h2.send_data(self._number, rest[:size])
                rest = rest[size:]
            else:
                self._connection.flush()
                await changed.next()
        self._connection.flush()
        await self._connection.writer.drain()

    def end(self) -> None:
        self._close(lambda: self._h2.end_stream(self._number))

    def cut(self, *, now: bool) -> None:
        self._close(lambda: self._h2.reset_stream(self._number, ErrorCodes.INTERNAL_ERROR))

    def _close(self, say_so: Callable[[], None]) -> None:
        if self._connection.relays.pop(self._number, None):
            with contextlib.suppress(ProtocolError):  # The client has closed the connection.
                say_so()
            self._connection.flush()


def _request_head(fields: list[Any]) -> Head:
    pseudo = dict(fields)
    plain = [field for field in fields if not field[0].startswith(":")]
    line = f"{pseudo[':method']} {pseudo.get(':path', '')} HTTP/1.1"
    return Head(line, [("host", pseudo.get(":authority", "")), *plain])
