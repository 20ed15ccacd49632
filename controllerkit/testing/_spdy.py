"""Just enough of a SPDY/3 server to take a command from the API server, as a kubelet does.

Header blocks are never read, which would need the protocol's compression dictionary. The API
server opens a command's streams one by one and in a fixed order, and that tells them apart.
"""

import asyncio
import struct
import zlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

_CONTROL = 0x80030000
_SYN_STREAM, _SYN_REPLY, _PING = 1, 2, 6
_FIN = 1
_FRAME_BYTES = 2**15
_SWITCH = (
    b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n"
    b"X-Stream-Protocol-Version: v4.channel.k8s.io\r\n\r\n"
)


class Session:
    """The streams of one command, by name."""

    def __init__(self, reader: asyncio.StreamReader, transport: asyncio.Transport) -> None:
        self._reader = reader
        self._transport = transport
        self._streams: dict[str, int] = {}
        self._headers = zlib.compressobj()

    async def accept(self, names: Sequence[str]) -> bytes:
        """Accept these streams in order, and return all that comes on `stdin` if that is one."""
        stdin, reading = bytearray(), "stdin" in names
        while reading or len(self._streams) < len(names):
            head, flags, body = await self._read()
            if head == _CONTROL | _SYN_STREAM:
                self._streams[names[len(self._streams)]] = int.from_bytes(body[:4])
                empty = self._headers.compress(bytes(4)) + self._headers.flush(zlib.Z_SYNC_FLUSH)
                self._write(_CONTROL | _SYN_REPLY, 0, body[:4] + empty)
            elif head == self._streams.get("stdin"):
                stdin += body
                reading = not flags & _FIN
        return bytes(stdin)

    def finish(self, name: str, data: bytes) -> None:
        """Send all of a stream, if the API server has opened it."""
        if (stream := self._streams.get(name)) is not None:
            for start in range(0, len(data), _FRAME_BYTES):
                self._write(stream, 0, data[start : start + _FRAME_BYTES])
            self._write(stream, _FIN, b"")

    async def wait_closed(self) -> None:
        """Answer pings until the API server hangs up."""
        try:
            while True:
                await self._read()
        except (asyncio.IncompleteReadError, OSError):
            return

    async def _read(self) -> tuple[int, int, bytes]:
        head, tail = struct.unpack(">II", await self._reader.readexactly(8))
        body = await self._reader.readexactly(tail & 0xFFFFFF)
        if head == _CONTROL | _PING:
            self._write(head, 0, body)
        return head, tail >> 24, body

    def _write(self, head: int, flags: int, body: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(struct.pack(">II", head, flags << 24 | len(body)) + body)


@asynccontextmanager
async def upgraded(transport: asyncio.Transport) -> AsyncIterator[Session]:
    """Take a connection over from its HTTP server, and end it after the block."""
    http, reader = transport.get_protocol(), asyncio.StreamReader()

    class Receiver(asyncio.Protocol):
        def data_received(self, data: bytes) -> None:
            reader.feed_data(data)

        def connection_lost(self, exc: Exception | None) -> None:
            reader.feed_eof()
            http.connection_lost(exc)

    transport.set_protocol(Receiver())
    transport.write(_SWITCH)
    try:
        yield Session(reader, transport)
    finally:
        transport.abort()
