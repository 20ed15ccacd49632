"""Watches through a gateway that holds back a response's head until its body begins.

nginx may do so over HTTP/2 even with `proxy_buffering off`, so a quiet watch never seems to open.
Over HTTP/1.1 it does not. A watch whose head is late therefore asks over HTTP/1.1 too. A server
that is merely slow answers the earlier one first, and a gateway that buffers answers neither.

If only HTTP/1.1 is answered, a ping follows, which makes nginx send what it holds and finds a dead
connection, and a second request over HTTP/2, since the first may have stalled. If neither helps,
watches use HTTP/1.1 for a while, at the cost of a connection each.
"""

import asyncio
import time
from collections.abc import Callable

from controllerkit._tasks import Supervisor
from controllerkit.client.config import Headers, Identity
from controllerkit.client.http.http1_pool import Http1
from controllerkit.client.http.http2_pool import Http2
from controllerkit.client.http.messages import Attempt, Request, Response

Opening = asyncio.Task[Response]

BUFFERS = (
    "if other requests work, a gateway in front of the API server may be buffering streams; "
    "for nginx, set proxy_buffering off"
)
LATE_SECONDS = 1.0
_SECONDS_ON_HTTP1 = 600


class Gateway:
    """What is known of the gateway in front of one server, if there is one."""

    def __init__(self, http2: Http2, http1: Http1) -> None:
        self._http2, self._http1 = http2, http1
        self._holds_heads_until = float("-inf")
        self._trying = False

    async def open(
        self, request: Request, headers: Headers, identity: Identity, attempt: Attempt
    ) -> Response:
        arguments = (request, headers, identity, attempt)
        if self._holds_heads():
            return await self._http1.open(*arguments)
        tasks: Supervisor[int] = Supervisor(lambda *_: None)  # The caller gets the failure.
        opened: list[Opening] = []

        def spawn(over: Http1 | Http2) -> Opening:
            opened.append(tasks.spawn(len(opened), over.open(*arguments)))
            return opened[-1]

        first, chosen = spawn(self._http2), None
        try:
            while await tasks.wait(0, timeout=LATE_SECONDS / 2) and not self._holds_heads():
                # A watch that still waits for its connection says nothing about the gateway.
                if not attempt.sent or time.monotonic() - attempt.sent_at < LATE_SECONDS:
                    continue
                # One trial serves all watches, of which a slow server may have a thousand waiting.
                if not self._trying and len(opened) == 1:
                    chosen = await self._try(first, spawn)
                    if chosen is not None:
                        return chosen.result()
            if first.done():
                return (chosen := first).result()
        finally:
            try:
                await tasks.close()
            except BaseException:
                chosen = None
                raise
            finally:
                for task in opened:
                    if task is not chosen and _has_response(task):
                        task.result().close()
        return await self._http1.open(*arguments)

    def _holds_heads(self) -> bool:
        return time.monotonic() < self._holds_heads_until

    async def _try(
        self, first: Opening, spawn: Callable[[Http1 | Http2], Opening]
    ) -> Opening | None:
        """Find out why `first` is late. Return the watch that takes its place, if one does."""
        self._trying = True
        try:
            other = spawn(self._http1)
            await asyncio.wait([first, other], return_when=asyncio.FIRST_COMPLETED)
            if first.done() or not _is_open(other):
                return None
            both = [first, again := spawn(self._http2)]
            # An earlier ping would also open the watches of a gateway that then holds back events.
            self._http2.ping_watches()
            while self._http2.watches_are_silent and not (first.done() or again.done()):
                await asyncio.sleep(LATE_SECONDS / 10)
            await asyncio.wait(both, timeout=LATE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._trying = False
        if first.done() or again.done():
            return again if _is_open(again) else None
        self._holds_heads_until = time.monotonic() + _SECONDS_ON_HTTP1
        return other


def _has_response(task: Opening) -> bool:
    return task.done() and not task.cancelled() and task.exception() is None


def _is_open(task: Opening) -> bool:
    return _has_response(task) and task.result().status == 200
