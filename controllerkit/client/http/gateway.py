"""Watches through a gateway that holds back a response's head until its body begins.

nginx does so over HTTP/2 even with `proxy_buffering off`, so a quiet watch never seems to open.
Over HTTP/1.1 it does not. A watch whose head is late therefore asks over HTTP/1.1 too. If only that
is answered, watches use it for a while. A server that is merely slow answers the earlier one first.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

from controllerkit._tasks import Supervisor
from controllerkit.client.http.messages import Attempt, Response

Open = Callable[[], Coroutine[Any, Any, Response]]

BUFFERS = (
    "if other requests work, a gateway in front of the API server may be buffering streams; "
    "for nginx, set proxy_buffering off"
)
LATE_SECONDS = 1.0
_SECONDS_ON_HTTP1 = 600


class Gateway:
    """What is known of the gateway in front of one server, if there is one."""

    def __init__(self) -> None:
        self._holds_heads_until = float("-inf")
        self._trying = False

    async def open(self, over_http2: Open, over_http1: Open, attempt: Attempt) -> Response:
        if self._holds_heads():
            return await over_http1()
        tasks: Supervisor[str] = Supervisor(lambda *_: None)  # The caller gets the failure.
        opened, chosen = [first := tasks.spawn("http2", over_http2())], None
        try:
            while await tasks.wait("http2", timeout=LATE_SECONDS / 2) and not self._holds_heads():
                # A watch that still waits for its connection says nothing about the gateway.
                if not attempt.sent or time.monotonic() - attempt.sent_at < LATE_SECONDS:
                    continue
                # One trial serves all watches, of which a slow server may have a thousand waiting.
                if not self._trying and len(opened) == 1:
                    opened.append(second := tasks.spawn("http1", over_http1()))
                    if await self._is_answered_alone(second, first):
                        self._holds_heads_until = time.monotonic() + _SECONDS_ON_HTTP1
                        return (chosen := second).result()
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
        return await over_http1()

    def _holds_heads(self) -> bool:
        return time.monotonic() < self._holds_heads_until

    async def _is_answered_alone(
        self, second: asyncio.Task[Response], first: asyncio.Task[Response]
    ) -> bool:
        self._trying = True
        try:
            await asyncio.wait([first, second], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([first], timeout=LATE_SECONDS)
        finally:
            self._trying = False
        return not first.done() and _has_response(second) and second.result().status == 200


def _has_response(task: asyncio.Task[Response]) -> bool:
    return task.done() and not task.cancelled() and task.exception() is None
