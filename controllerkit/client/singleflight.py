"""Runs work once for all callers that need it at the same time, like Go's `singleflight`.

The work goes on if a caller is cancelled.
"""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any

from controllerkit._tasks import Supervisor
from controllerkit.errors import Unreachable


class SingleFlight:
    """At most one run for each key. All who wait for a run share its failure."""

    def __init__(self) -> None:
        self._supervisor: Supervisor[Hashable] = Supervisor(self._ignore)
        self._latest: dict[Hashable, asyncio.Task[None]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._supervisor

    async def join(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Wait for the run under way, or for a new one."""
        if key not in self._supervisor:
            self._latest[key] = self._supervisor.spawn(key, work())
            self._latest[key].add_done_callback(lambda task: self._forget(key, task))
        task = self._latest[key]
        await asyncio.wait([task])
        if task.cancelled():
            raise Unreachable("the client was closed")
        task.result()

    async def close(self) -> None:
        await self._supervisor.close()

    def _forget(self, key: Hashable, task: asyncio.Task[None]) -> None:
        if self._latest.get(key) is task:
            del self._latest[key]

    @staticmethod
    def _ignore(key: Hashable, error: BaseException) -> None:
        """A failure is not logged here, because each caller of `join` raises it."""
