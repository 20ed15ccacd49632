"""Whether a cluster of the fleet answers, so that calls to one that does not can fail at once.

An idle cluster is sent nothing. It is probed when it joins, when a watch or a call fails, when a
call is slow, and from then on until it answers.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from controllerkit._backoff import Backoff
from controllerkit._log import log
from controllerkit._tasks import Supervisor, deadline
from controllerkit.errors import Error, Unreachable
from controllerkit.watch import State

T = TypeVar("T")

SLOW_SECONDS = 1.0
SILENT_SECONDS = 3.0
_BETWEEN_PROBES = Backoff(0.25, 8, jitter=0.5)
_AFTER_A_FAILED_CALL = Backoff(0.05, 8)
_CALM_SECONDS = 60.0


class Reachability:
    """Tracks whether one cluster answers.

    `on_change` is called when the cluster goes down, and when failed calls are worth trying again.
    """

    def __init__(
        self, name: str, ping: Callable[[], Awaitable[None]], on_change: Callable[[], None]
    ) -> None:
        self.state = State.STARTING
        self.reason = "it has not answered yet"
        self._name = name
        self._ping = ping
        self._on_change = on_change
        self._calls: set[asyncio.Timeout] = set()
        self._waits: set[asyncio.Timeout] = set()
        self._tasks: Supervisor[object] = Supervisor()
        # `_tasks` cannot tell this: a task stays in it for one turn of the loop after it ends.
        self._probing = False
        self._closed = False
        self._round_trip = 0.0
        self._call_failed = False  # If so, its key runs again only when `on_change` is called.
        self._failed_calls = 0
        self._failed_at = 0.0

    def check(self) -> None:
        if self.state is not State.RUNNING:
            raise self._unreachable()

    def suspect(self) -> None:
        """Start probing the cluster, unless that is under way."""
        if not (self._closed or self._probing):
            self._probing = True
            self._tasks.spawn(object(), self._run_probes())

    async def guard(self, call: Coroutine[Any, Any, T]) -> T:
        """Await `call`, but raise `Unreachable` as soon as the cluster is found to be down."""
        if self.state is not State.RUNNING:
            call.close()
            self.check()
        call_later = asyncio.get_running_loop().call_later
        slow: asyncio.TimerHandle

        def still_waiting() -> None:
            """Keep probing, since the cluster may answer one probe and then fall silent."""
            nonlocal slow
            slow = call_later(SILENT_SECONDS, still_waiting)
            self.suspect()

        slow = call_later(SLOW_SECONDS, still_waiting)
        self._calls.add(scope := asyncio.timeout(None))
        try:
            async with scope:
                return await call
        except TimeoutError:
            if not scope.expired():
                raise
            raise Unreachable(f'the cluster "{self._name}" went down: {self.reason}') from None
        except Unreachable:
            self._call_failed = True
            self.suspect()
            raise
        except RuntimeError:
            # A call that was about to resume when the cluster left does so before it is cancelled,
            # and finds its cache stopped.
            if self._closed:
                self.check()
            raise
        finally:
            self._calls.discard(scope)
            slow.cancel()

    async def unless_closed(self, waiting: Coroutine[Any, Any, T]) -> T:
        """Await `waiting` through any outage, but raise `Unreachable` once the cluster has left."""
        if self._closed:
            waiting.close()
            self.check()
        async with deadline(None, self._unreachable) as scope:
            self._waits.add(scope)
            try:
                return await waiting
            finally:
                self._waits.discard(scope)

    async def close(self) -> None:
        self._closed = True
        self._fail("it has left the fleet")
        while self._waits:
            self._waits.pop().reschedule(0)
        await self._tasks.close()

    def _unreachable(self) -> Unreachable:
        return Unreachable(f'the cluster "{self._name}" cannot be reached: {self.reason}')

    async def _run_probes(self) -> None:
        try:
            await self._probe_until_answered()
        finally:
            self._probing = False

    async def _probe_until_answered(self) -> None:
        for pause in _BETWEEN_PROBES:
            if await self._probe():
                break
            await asyncio.sleep(pause)
        if self.state is State.DISCONNECTED:
            log.info("the cluster answers again")
        elif self._call_failed:
            await asyncio.sleep(self._backoff())
        elif self.state is State.RUNNING:
            return
        self.state, self.reason, self._call_failed = State.RUNNING, "", False
        # Deferred until `_probing` is false, so that a failure in the callback can start a probe.
        asyncio.get_running_loop().call_soon(self._on_change)

    def _backoff(self) -> float:
        """The pause before `on_change`, so that a call that keeps failing does not spin its key."""
        now = asyncio.get_running_loop().time()
        recent = now - self._failed_at < _CALM_SECONDS
        self._failed_calls, self._failed_at = self._failed_calls * recent + 1, now
        return _AFTER_A_FAILED_CALL.delay(self._failed_calls)

    async def _probe(self) -> bool:
        loop = asyncio.get_running_loop()
        # A distant cluster that answered late is given longer the next time.
        sent, limit = loop.time(), max(SILENT_SECONDS, 3 * self._round_trip)
        silent = loop.call_later(limit, self._went_down, f"no answer for {limit:.0f} s")
        try:
            await self._ping()
        except Error as error:
            self._went_down(str(error))
            return False
        finally:
            silent.cancel()
        self._round_trip = loop.time() - sent
        return True

    def _went_down(self, reason: str) -> None:
        was_up = self.state is not State.DISCONNECTED
        self._fail(reason)
        if was_up:
            log.warning("the cluster is down; still trying", reason=reason)
            self._on_change()

    def _fail(self, reason: str) -> None:
        self.state, self.reason = State.DISCONNECTED, reason
        while self._calls:
            self._calls.pop().reschedule(0)
