"""Timeouts that share one timer, since nearly every request ends long before its own is due."""

import asyncio


class Timeouts:
    """The shared timer is set for the first deadline, so every scope expires on time."""

    def __init__(self) -> None:
        self._open: dict[asyncio.Timeout, float] = {}
        self._handed_out: set[asyncio.Timeout] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._first = float("inf")

    def start(self, scope: asyncio.Timeout, seconds: float) -> None:
        """Make an entered scope expire in `seconds`. Call `stop` as it is left."""
        loop = asyncio.get_running_loop()
        when = self._open[scope] = loop.time() + seconds
        if when < self._first:
            self._cancel_timer()
            self._timer, self._first = loop.call_at(when, self._hand_out), when

    def stop(self, scope: asyncio.Timeout) -> None:
        self._open.pop(scope, None)
        self._handed_out.discard(scope)

    def expire_all(self) -> None:
        self._hand_out()
        for scope in self._handed_out:
            if not scope.expired():
                scope.reschedule(0)

    def _hand_out(self) -> None:
        """Give each open scope a timer of its own, and end the shared one."""
        self._cancel_timer()
        while self._open:
            scope, when = self._open.popitem()
            scope.reschedule(when)
            self._handed_out.add(scope)

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._first = None, float("inf")
