"""A second event loop in a thread, for probes and renewals while user code blocks the first."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Coroutine
from typing import Any, Self, TypeVar

from controllerkit._tasks import finish

T = TypeVar("T")


class LoopThread:
    """Leaving its block cancels what still runs there, and waits for the thread's end."""

    def __init__(self, name: str) -> None:
        self._thread = threading.Thread(
            target=self._main, name=f"controllerkit {name}", daemon=True
        )
        self._closing = asyncio.Event()
        self._ended: concurrent.futures.Future[None] = concurrent.futures.Future()

    async def __aenter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        await finish(self._join())

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def _join(self) -> None:
        await asyncio.wrap_future(self._ended)
        self._thread.join()

    def _main(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._closing.wait())
        finally:
            self._ended.set_result(None)
