"""Reads a response's body in bounded memory, without holding the event loop for long."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

from controllerkit._opaque import Opaque
from controllerkit.client.http.messages import Response, WebSocket
from controllerkit.client.http.sockets import CUT, explain
from controllerkit.errors import DecodeError, Unreachable

# At most about a millisecond of decompression.
_STEP = 2**19
_BYTES_BETWEEN_TURNS = 2**16
_GZIP = 31


class TooLarge(DecodeError):
    """A reply is past its limit."""


class Stream:
    """The decompressed body of a response, piece by piece. Its reader must `close` it.

    With `silence`, a body counts as cut if `read` waits that many seconds for a byte, and
    `on_silence` is called.
    """

    def __init__(
        self,
        response: Response,
        silence: float | None = None,
        on_silence: Callable[[], None] = lambda: None,
    ) -> None:
        self.on_close: Callable[[], None] | None = None
        self.received = 0
        self._response = response
        self._gzip = response.headers.get("content-encoding") == "gzip"
        self._inflater: Any = None
        self._compressed = b""
        self._trickling = False
        self._since_turn = 0
        self._loop = asyncio.get_running_loop()
        self._silence = silence or 0
        self._on_silence = on_silence
        self._timed_out = False
        self._waiting_since: float | None = None
        self._timer = self._loop.call_later(silence, self._check_silence) if silence else None

    async def read(self) -> bytes:
        """Return the next piece, of at most about 512 KiB, and `b""` at the end.

        A cut or a timeout raises `Unreachable`, whose text is only the cause.
        """
        if self._since_turn >= _BYTES_BETWEEN_TURNS:
            # Reading what is already buffered would not let other tasks run.
            self._since_turn = 0
            await asyncio.sleep(0)
        piece = await (self._inflate() if self._gzip else self._receive())
        self._since_turn += len(piece)
        return piece

    async def read_all(self, limit: int, *, cut: bool = False) -> bytes:
        """Return the rest. Past `limit` bytes, raise, or with `cut` return the start."""
        parts: list[bytes] = []
        size = 0
        while part := await self.read():
            parts.append(part)
            size += len(part)
            if size > limit or self.received > limit:
                if cut:
                    return b"".join(parts)[:limit]
                parts.clear()
                raise TooLarge(f"the server's reply is larger than the limit of {limit:,} bytes")
        return b"".join(parts)

    def close(self) -> None:
        """Give up the rest of the body."""
        self._response.close()
        if self._timer is not None:
            self._timer.cancel()
        if (on_close := self.on_close) is not None:
            self.on_close = None
            on_close()

    async def _receive(self) -> bytes:
        self._waiting_since = self._loop.time()
        try:
            chunk = await self._response.read()
        except OSError as error:
            cause = explain(TimeoutError() if self._timed_out else error, self._silence)
        else:
            self.received += len(chunk)
            return chunk
        finally:
            self._waiting_since = None
        raise Unreachable(cause)

    async def _inflate(self) -> bytes:
        # It inflates a page of Pods several times as fast as the standard zlib.
        from zlib_ng import zlib_ng as zlib

        while True:
            if not self._compressed:
                if self._trickling:
                    self._response.gather()
                self._compressed = await self._receive()
                if not self._compressed:
                    if self._inflater is not None and not self._inflater.eof:
                        raise Unreachable(CUT)
                    return b""
                # The server compresses only long replies, and sends those a few kB at a time.
                self._trickling = len(self._compressed) < _STEP // 8
            if self._inflater is None or self._inflater.eof:
                self._inflater = zlib.decompressobj(_GZIP)
            inflater = self._inflater
            try:
                piece: bytes = inflater.decompress(self._compressed, _STEP)
            except zlib.error:  # type: ignore[misc]  # Its stub declares an instance.
                raise DecodeError("the server's reply is not valid gzip") from None
            self._compressed = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if piece:
                return piece

    def _check_silence(self) -> None:
        """One timer that moves on when it is due costs less than a new one for each read."""
        left = self._silence
        if self._waiting_since is not None:
            left -= self._loop.time() - self._waiting_since
        if left > 0:
            self._timer = self._loop.call_later(max(left, 0.001), self._check_silence)
        else:
            # After the loop was blocked, bytes may be waiting that no task has seen yet.
            self._timer = self._loop.call_later(0.001, self._expire, self.received)

    def _expire(self, received: int) -> None:
        if self._waiting_since is None or self.received != received:
            self._check_silence()
        else:
            self._timed_out = True
            self._response.close()
            self._on_silence()


class Reply(Opaque):
    """An answer of any status. Header names are in lower case.

    A successful streamed request has a `stream` in place of its `body`, and needs `close`. `native`
    is the library's own response, for the generated APIs.
    """

    status: int
    headers: dict[str, str]
    body: bytes
    stream: Stream
    native: object = None

    def close(self) -> None:
        self.stream.close()

    @property
    def socket(self) -> WebSocket | None:
        """The open WebSocket, if the server agreed to an upgrade."""
        return cast(WebSocket | None, self.native) if self.status == 101 else None

    @property
    def retry_after(self) -> float | None:
        """The seconds that the `Retry-After` header asks for, as a number or as a date."""
        text = self.headers.get("retry-after", "").strip()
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
