"""Keys that wait for a time: one heap and one timer, however many keys."""

import asyncio
import contextvars
import heapq
import itertools
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class Delays(Generic[K]):
    """Calls `ready(key)` at the time in `due[key]`. Deleting a key from `due` cancels that."""

    def __init__(self, ready: Callable[[K], None]) -> None:
        self.due: dict[K, float] = {}
        self._ready = ready
        self._heap: list[tuple[float, int, K]] = []
        self._order = itertools.count()
        self._timer: asyncio.Handle | None = None
        self._timer_at = 0.0  # uvloop's handles do not all have `when()`.
        self._held_at: int | None = None

    def now(self) -> float:
        return asyncio.get_running_loop().time() if self._held_at is None else self._held_at

    def hold(self) -> None:
        """Stop the time, at a whole second so that a delay reads back as it was given."""
        self._held_at = int(self.now())
        self._set_timer()

    def add(self, key: K, seconds: float) -> None:
        """Of two delays for one key, the earlier wins."""
        when = self.now() + seconds
        if when >= self.due.get(key, float("inf")):
            return
        self.due[key] = when
        heapq.heappush(self._heap, (when, next(self._order), key))
        # Cancelled delays stay in the heap. Rebuild it, so that a busy key cannot pile them up.
        if len(self._heap) > 2 * len(self.due) + 64:
            self._heap = [(due, next(self._order), key) for key, due in self.due.items()]
            heapq.heapify(self._heap)
        if self._timer is None or when < self._timer_at:
            self._set_timer()

    def clear(self) -> None:
        self.due.clear()
        self._heap.clear()
        self._set_timer()

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._heap and self._held_at is None:
            when = self._timer_at = self._heap[0][0]
            self._timer = asyncio.get_running_loop().call_at(
                when, self._fire, when, context=contextvars.Context()
            )

    def _fire(self, planned: float) -> None:
        # A loop may fire a little early, by the resolution of its clock.
        now = max(planned, asyncio.get_running_loop().time())
        while self._heap and self._heap[0][0] <= now:
            when, _, key = heapq.heappop(self._heap)
            if self.due.get(key) == when:
                del self.due[key]
                self._ready(key)
        self._set_timer()
