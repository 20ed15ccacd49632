"""A second event loop in a thread, for probes and renewals while user code blocks the first."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Coroutine
from typing import Any, Self, TypeVar

from controllerkit._tasks import finish

T = TypeVar("T")


async def run_on(
    loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T], patience: float
) -> T:
    """Await `work` on the manager's loop from another. Raises if that loop does not turn."""
    turned: concurrent.futures.Future[None] = concurrent.futures.Future()
    turned.set_running_or_notify_cancel()
    try:
        if loop.is_running():
            loop.call_soon_threadsafe(turned.set_result, None)
            await asyncio.wait([asyncio.wrap_future(turned)], timeout=patience)
        if not turned.done():
            raise RuntimeError(
                "this call must run on the manager's event loop, which is blocked or stopped; "
                "`with manager.in_thread():` gives it a loop of its own"
            )
    except BaseException:
        work.close()
        raise
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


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
