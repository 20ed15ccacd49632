"""A response on its way from the socket to the task that waits for it, in either protocol."""

import asyncio
from collections import deque

from controllerkit.client.http.sockets import CUT

_LONGEST_READ = 2**18
_SHORT_BODY = 2**15


class Incoming:
    """What arrived before a failure is still read.

    Unless it is `streamed`, a short body wakes the task only once, when all of it is there.
    """

    native = None

    def __init__(self, loop: asyncio.AbstractEventLoop, streamed: bool) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self.unread = 0
        self._loop = loop
        self._chunks: deque[bytes] = deque()
        self._wakes_at = 0 if streamed else _SHORT_BODY
        self._ended = False
        self._failure: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def wait_for_head(self) -> None:
        while not self.status:
            await self._next_change()

    async def read(self) -> bytes:
        chunks, self._wakes_at = self._chunks, 0
        while not chunks:
            if self._ended:
                return b""
            await self._next_change()
        parts = [chunks.popleft()]
        size = len(parts[0])
        while chunks and size < _LONGEST_READ:
            parts.append(chunks.popleft())
            size += len(parts[-1])
        self.unread -= size
        self._on_read(size)
        return b"".join(parts)

    @property
    def abandoned(self) -> bool:
        """Whether the waiting task was cancelled, which it may not have noticed yet."""
        return self._waiter is not None and self._waiter.cancelled()

    def on_head(self, status: int, headers: dict[str, str]) -> None:
        self.status, self.headers = status, headers
        # The server compresses only long bodies, whose reader batches the socket's reads.
        if not self._wakes_at or "content-encoding" in headers:
            self._wake()

    def on_data(self, data: bytes) -> None:
        if data:
            self._chunks.append(data)
            self.unread += len(data)
            if self.unread >= self._wakes_at:
                self._wake()

    def on_end(self, failure: Exception | None) -> None:
        self._ended, self._failure = failure is None, failure
        self._wake()

    def _on_read(self, size: int) -> None:
        """Let the server send more, now that the reader has taken `size` bytes."""
        raise NotImplementedError

    def _next_change(self) -> asyncio.Future[None]:
        if self._failure is not None or self._ended:
            raise self._failure or OSError(CUT)
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
