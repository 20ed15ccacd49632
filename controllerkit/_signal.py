"""Waiting for a condition without polling."""

import asyncio
from collections.abc import Callable
from contextlib import suppress


class Signal:
    """Whoever changes some state calls `notify`, and others wait `until` it suits them.

    It does the work of `asyncio.Condition` without the lock, so that plain callbacks can notify.
    It belongs to no loop, and any number of tasks may wait.
    """

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] = []

    def notify(self, *_: object) -> None:
        """Have each waiter test its condition again. Any observer's arguments are accepted."""
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait until `condition()` is true, or for `timeout` seconds, and return whether it is.

        It does not yield if the condition holds already. What the condition raises ends the wait.
        """
        now = asyncio.get_running_loop().time
        end = None if timeout is None else now() + timeout
        expired = False
        while not condition():
            if expired:
                return False
            expired = not await self.next(None if end is None else end - now())
        return True

    async def next(self, timeout: float | None = None) -> bool:
        """Wait for the next `notify`, and return whether it came within `timeout` seconds."""
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await waiter
                    return True
            return False
        finally:
            self._waiters.remove(waiter)
