"""An event loop in a thread of its own, for programs that have none: scripts, Django, Flask."""

import asyncio
import concurrent.futures
import os
import threading
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

from controllerkit.controller.blocking.portal import Portal


class HostThread:
    """Keeps `guest` entered, from the first use of `portal` until `close`. `what` names it."""

    def __init__(self, guest: AbstractAsyncContextManager[Any], what: str) -> None:
        self._guest = guest
        self._what = what
        self._ended_text = f"the {what} is closed; use it inside its `with` block"
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._pid = 0
        self._closed = False
        self._task: concurrent.futures.Future[asyncio.Task[Any]] = concurrent.futures.Future()
        self._portal: concurrent.futures.Future[Portal] = concurrent.futures.Future()
        self._error_at_exit: BaseException | None = None

    def portal(self) -> Portal:
        """Start if need be, and raise what entering the guest raised."""
        with self._lock:
            if self._closed:
                raise RuntimeError(self._ended_text)
            if self._thread is None:
                self._pid, name = os.getpid(), f"controllerkit {self._what}"
                self._thread = threading.Thread(target=self._main, name=name, daemon=True)
                self._thread.start()
        if os.getpid() != self._pid:
            raise RuntimeError(
                f"the {self._what} was started before this process forked, and its thread stayed "
                "behind; start one in each worker"
            )
        return self._portal.result()

    def open(self) -> None:
        """As `portal`, but an error or Ctrl-C leaves no thread behind."""
        try:
            self.portal()
        except BaseException:
            self.close(quietly=True)
            raise

    def close(self, *, quietly: bool = False) -> None:
        """Leave the guest and wait for the thread. Unless `quietly`, raise what leaving raised."""
        with self._lock:
            was_closed, self._closed = self._closed, True
        if was_closed or self._thread is None or os.getpid() != self._pid:
            return
        task = self._task.result()
        with suppress(RuntimeError):  # The loop has ended already if the start failed.
            task.get_loop().call_soon_threadsafe(task.cancel)
        self._thread.join()
        if self._error_at_exit is not None and not quietly:
            raise self._error_at_exit

    def _main(self) -> None:
        # At the interpreter's exit, asyncio cannot start the thread that ends its executor.
        with suppress(RuntimeError):
            asyncio.run(self._host())

    async def _host(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task.set_result(task)
        try:
            async with self._guest:
                self._portal.set_result(portal := Portal(None, self._ended_text))
                with suppress(asyncio.CancelledError):
                    await asyncio.Future()
                task.uncancel()
                await portal.close()
        except BaseException as error:
            if self._portal.done():
                self._error_at_exit = error
            elif isinstance(error, asyncio.CancelledError):
                self._portal.set_exception(RuntimeError(self._ended_text))
            else:
                self._portal.set_exception(error)
