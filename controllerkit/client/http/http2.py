"""One HTTP/2 connection, on the `h2` package.

A stream that nobody reads holds at most one window of bytes, and holds no other stream back. A
connection that has been quiet is pinged, which keeps a balancer from cutting it, and it is dropped
if nothing comes back.
"""

import asyncio
import contextlib
import enum
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes

from controllerkit.client.http import sockets
from controllerkit.client.http.dial import Link
from controllerkit.client.http.incoming import Incoming
from controllerkit.client.http.messages import decode_headers
from controllerkit.client.http.reading import Reader
from controllerkit.client.http.sockets import CUT

Fields = list[tuple[bytes, bytes]]

IDLE_SECONDS = 15
STREAM_WINDOW = 2**20
# h2 remembers about 100 bytes of every stream that a connection has had.
STREAMS_IN_A_LIFETIME = 1000
_MOST_STREAMS = 250
_CONNECTION_WINDOW = 2**30

# At DEBUG, which it would inherit from the root logger, hpack logs every header, tokens included.
logging.getLogger("hpack").setLevel(logging.INFO)


class Pings(NamedTuple):
    """Ping `after` so many quiet seconds, and wait `timeout` seconds for a sign of life."""

    after: float
    timeout: float


class Unprocessed(OSError):
    """The server says that it did not act on the request, which may therefore be sent again."""


class GoawayDisguise:
    """Gives each GOAWAY frame a type that h2 does not know, so that it only reports the frame.

    h2 would refuse every frame after a GOAWAY, but a server that is shutting down or shedding load
    still completes the streams that it has accepted.
    """

    TYPE = 0xF7
    _GOAWAY = 0x07

    def __init__(self) -> None:
        self._next_frame, self._held = 0, b""

    def feed(self, data: bytes) -> bytes:
        if self._held:
            data, self._held = self._held + data, b""
        at, size = self._next_frame, len(data)
        # A frame starts with nine bytes: three of length, one of type, and five more.
        while at + 4 <= size:
            if data[at + 3] == self._GOAWAY:
                data = b"%b%c%b" % (data[: at + 3], self.TYPE, data[at + 4 :])
            at += 9 + int.from_bytes(data[at : at + 3])
        if at < size:
            data, self._held = data[:at], data[at:]
        self._next_frame = at - len(data)
        return data


class _State(enum.Enum):
    OPENING = enum.auto()  # Waits for the server's settings.
    READY = enum.auto()
    SUSPECT = enum.auto()  # Takes no new stream until the server is heard from.
    DRAINING = enum.auto()  # Takes no new stream, and closes after its last.
    CLOSED = enum.auto()


class Http2Stream(Incoming):
    """One request and its response."""

    def __init__(self, connection: "Http2Connection", number: int, streamed: bool) -> None:
        super().__init__(connection.loop, streamed)
        self._connection, self._number = connection, number
        self.consumed = 0

    def gather(self) -> None:
        self._connection.gather(self._number)

    def close(self) -> None:
        self._chunks.clear()
        self._connection.cancel(self._number)

    def on_fields(self, fields: Fields) -> None:
        headers = decode_headers(fields)
        status = headers.pop(":status", "")
        if not (status.isascii() and status.isdigit() and len(status) == 3 and status >= "200"):
            raise ProtocolError("a response has no status")
        self.on_head(int(status), headers)

    def _on_read(self, size: int) -> None:
        self.consumed += size
        if self.consumed >= STREAM_WINDOW // 4:
            self._connection.widen(self._number, self.consumed)
            self.consumed = 0


class Http2Connection(Reader):
    """Calls `on_change` whenever its `room` may have changed."""

    _transport: asyncio.Transport | None = None

    def __init__(
        self, pings: Pings, on_change: Callable[["Http2Connection"], None], batch_floods: bool
    ) -> None:
        self._pings, self._on_change = pings, on_change
        self._floods = sockets.FloodBatcher() if batch_floods else None
        self.loop = asyncio.get_running_loop()
        self._state = _State.OPENING
        self._opened = asyncio.Event()
        self._lost: BaseException | None = None
        self._streams: dict[int, Http2Stream] = {}
        self._uploads: dict[int, memoryview] = {}
        self._most_streams = self._unacknowledged = 0
        self._disguise = GoawayDisguise()
        self._heard_at = self._idle_since = self.loop.time()
        self._waits_for_life: list[float] | None = None
        self._timer: asyncio.TimerHandle | None = None
        # Our headers are checked above this layer. h2's normalising would also keep the token out
        # of the compression table, and encoding it for each request would double the cost.
        self._h2 = H2Connection(
            H2Configuration(
                validate_outbound_headers=False,
                normalize_outbound_headers=False,
                validate_inbound_headers=False,
                normalize_inbound_headers=False,
            )
        )
        self._h2.initiate_connection()
        self._h2.update_settings(
            {
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.INITIAL_WINDOW_SIZE: STREAM_WINDOW,
                SettingCodes.MAX_HEADER_LIST_SIZE: 2**20,
            }
        )
        self._h2.increment_flow_control_window(_CONNECTION_WINDOW)

    async def start(self, link: Link) -> None:
        """Greet the server, and wait until it has said how many streams it allows."""
        self._transport, self._tcp = link.transport, link.tcp
        self.flush()
        await self._opened.wait()
        if not self.room:
            raise self._lost or OSError("the server takes no request on a new connection")
        self._check()

    @property
    def closed(self) -> bool:
        return self._state is _State.CLOSED

    @property
    def silent(self) -> bool:
        """Whether nothing has arrived since a ping."""
        return self._waits_for_life is not None

    @property
    def room(self) -> int:
        """How many more streams it takes now."""
        return max(0, self._most_streams - len(self._streams)) if self._state is _State.READY else 0

    def start_stream(self, fields: Fields, body: bytes | None, streamed: bool) -> Http2Stream:
        """Frame a request, or as much of its body as the server's window allows, for `flush`."""
        number = self._h2.get_next_available_stream_id()
        self._h2.send_headers(number, fields, end_stream=not body)
        stream = self._streams[number] = Http2Stream(self, number, streamed)
        if body:
            self._uploads[number] = memoryview(body)
            self._upload(number)
        if number >= 2 * STREAMS_IN_A_LIFETIME:
            self.drain()
        return stream

    def widen(self, number: int, size: int) -> None:
        """Let the server send that many more bytes of a stream."""
        if number in self._streams:
            self._h2.increment_flow_control_window(size, number)
            self.flush()

    def gather(self, number: int) -> None:
        """Batch the socket's reads, unless that would delay another stream."""
        if len(self._streams) == 1 and number in self._streams:
            sockets.gather(self._tcp)

    def cancel(self, number: int) -> None:
        if number in self._streams:
            self._reset(number)
            self._end(number, OSError(CUT))
            self._settle()

    def suspect(self, seconds: float) -> None:
        """Take no new stream until the server shows life, and close if it does not in time."""
        if self._state is _State.READY:
            self._state = _State.SUSPECT
            self._ping(min(seconds, self._pings.timeout))
        elif self._state is _State.DRAINING:
            self.ping(seconds)

    def ping(self, seconds: float = math.inf) -> None:
        """Ask for a sign of life within `seconds` or the usual time, unless one is awaited."""
        if not self.silent:
            self._ping(min(seconds, self._pings.timeout))

    def drain(self) -> None:
        """Take no new stream, and close when the open ones have ended."""
        if self._state not in (_State.DRAINING, _State.CLOSED):
            self._state = _State.DRAINING
            self._settle()

    def abort(self, cause: str = CUT) -> None:
        if self._state is not _State.CLOSED:
            self._state = _State.CLOSED
            for number in list(self._streams):
                self._end(number, OSError(cause))
            if self._timer is not None:
                self._timer.cancel()
            if self._transport is not None:
                self._tcp.abort()
            self._lost = self._lost or OSError(cause)
            self._opened.set()
            self._on_change(self)

    def eof_received(self) -> None:
        self.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = self._lost or exc
        self.abort(sockets.explain(exc, self.loop.time() - self._heard_at) if exc else CUT)

    def data_received(self, data: bytes) -> None:
        if self._state is _State.CLOSED:
            return
        self._heard_at, self._waits_for_life = self.loop.time(), None
        if self._state is _State.SUSPECT:
            self._state = _State.READY
        if self._floods is not None and self._streams:
            self._floods.on_read(self._tcp, len(data), self._heard_at)
        try:
            for event in self._h2.receive_data(self._disguise.feed(data)):
                self._handle(event)
            for number in list(self._uploads):
                self._upload(number)
        except ProtocolError:
            self.abort("its reply is not valid HTTP/2")
        else:
            self._settle()

    def _handle(self, event: Any) -> None:
        kind = type(event)
        if kind is events.DataReceived:
            size = event.flow_controlled_length
            if stream := self._streams.get(event.stream_id):
                stream.consumed += size - len(event.data)  # Padding counts against the window.
                stream.on_data(event.data)
            # Only streams are held to a window. The connection's is given back on arrival.
            self._unacknowledged += size
            if self._unacknowledged >= _CONNECTION_WINDOW // 4:
                self._h2.increment_flow_control_window(self._unacknowledged)
                self._unacknowledged = 0
        elif kind is events.ResponseReceived:
            if stream := self._streams.get(event.stream_id):
                stream.on_fields(event.headers)
        elif kind is events.StreamEnded:
            if event.stream_id in self._uploads:  # The server answered without the whole body.
                self._reset(event.stream_id)
            self._end(event.stream_id, None)
        elif kind is events.StreamReset:
            refused = event.error_code == ErrorCodes.REFUSED_STREAM
            self._end(event.stream_id, _unprocessed() if refused else OSError(CUT))
        elif kind is events.RemoteSettingsChanged:
            allowed = self._h2.remote_settings.max_concurrent_streams
            self._most_streams = min(allowed, _MOST_STREAMS)
            if self._state is _State.OPENING:
                self._state = _State.READY
                self._opened.set()
        elif kind is events.UnknownFrameReceived and event.frame.type == GoawayDisguise.TYPE:
            self._state = _State.DRAINING
            last_accepted = int.from_bytes(event.frame.body[:4]) & 0x7FFFFFFF
            for number in [number for number in self._streams if number > last_accepted]:
                self._end(number, _unprocessed())

    def _upload(self, number: int) -> None:
        rest, h2 = self._uploads[number], self._h2
        while (size := min(h2.local_flow_control_window(number), h2.max_outbound_frame_size)) > 0:
            h2.send_data(number, rest[:size], end_stream=size >= len(rest))
            if not (rest := rest[size:]):
                del self._uploads[number]
                return
        self._uploads[number] = rest

    def _reset(self, number: int) -> None:
        with contextlib.suppress(ProtocolError):  # The server has just reset it too.
            self._h2.reset_stream(number, ErrorCodes.CANCEL)

    def _end(self, number: int, failure: OSError | None) -> None:
        if stream := self._streams.pop(number, None):
            self._uploads.pop(number, None)
            self._idle_since = self.loop.time()
            stream.on_end(failure)

    def _settle(self) -> None:
        if self._state is _State.DRAINING and not self._streams:
            self._h2.close_connection()
            self.flush()
            self.abort()
        else:
            self.flush()
            self._on_change(self)

    def flush(self) -> None:
        if self._transport is not None and not self.closed and (data := self._h2.data_to_send()):
            self._transport.write(data)

    def _ping(self, timeout: float) -> None:
        self._h2.ping(bytes(8))
        self.flush()
        # Two waits in a row: if the loop is blocked during the first, the answer is still read.
        self._waits_for_life = [timeout / 2, timeout / 2]
        self._check()

    def _check(self) -> None:
        """Do what is due of closing, pinging and giving up, and set the one timer."""
        if self._timer is not None:
            self._timer.cancel()
        now = self.loop.time()
        until_ping = self._heard_at + self._pings.after - now
        until_idle = IDLE_SECONDS if self._streams else self._idle_since + IDLE_SECONDS - now
        if self._waits_for_life:
            self._timer = self.loop.call_later(self._waits_for_life.pop(), self._check)
        elif self._waits_for_life is not None:
            self.abort(f"timed out after {now - self._heard_at:.1f} s, and a ping got no answer")
        elif until_idle <= 0:
            self.drain()
        elif until_ping <= 0:
            self._ping(self._pings.timeout)
        else:
            self._timer = self.loop.call_later(min(until_ping, until_idle), self._check)


def _unprocessed() -> Unprocessed:
    return Unprocessed("the server turned the request away")
