"""The threads of one manager's plain functions. The pool grows as needed, so no call waits.

These are daemon threads, so a call that hangs does not keep the process from ending. The pools of
anyio and of the standard library are awaited at exit.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

_MOST_IDLE = 64

_Call = tuple[contextvars.Context, Callable[[], None], asyncio.Future[None]]
_Inbox = SimpleQueue[_Call | None]


class ThreadPool:
    """Only the event loop touches the pool itself. Each thread has an inbox."""

    def __init__(self) -> None:
        self._idle: list[_Inbox] = []
        self._closed = False

    def run(self, function: Callable[[], None]) -> asyncio.Future[None]:
        """Call a function that raises nothing. Cancelling the future does not stop it."""
        ended = asyncio.get_running_loop().create_future()
        inbox = self._idle.pop() if self._idle else self._start_thread()
        inbox.put((contextvars.copy_context(), function, ended))
        return ended

    def close(self) -> None:
        """End the idle threads now, and the others when their calls return."""
        self._closed = True
        while self._idle:
            self._idle.pop().put(None)

    def _start_thread(self) -> _Inbox:
        inbox: _Inbox = SimpleQueue()
        name = "controllerkit worker"
        threading.Thread(target=self._serve, args=(inbox,), name=name, daemon=True).start()
        return inbox

    def _serve(self, inbox: _Inbox) -> None:
        with suppress(RuntimeError):  # The event loop has closed under a call that was abandoned.
            while (call := inbox.get()) is not None:
                context, function, ended = call
                context.run(function)
                ended.get_loop().call_soon_threadsafe(self._take_back, inbox, ended)
                del call, context, function, ended  # An idle thread keeps no run alive.

    def _take_back(self, inbox: _Inbox, ended: asyncio.Future[None]) -> None:
        if self._closed or len(self._idle) >= _MOST_IDLE:
            inbox.put(None)
        else:
            self._idle.append(inbox)
        if not ended.cancelled():
            ended.set_result(None)
