"""The work queue.

- A key waits at most once, and is never held by two workers.
- A key added while it is held runs once more afterwards. No add is lost.
- Of several delays for one key the earliest wins, and an `add` overtakes any delay or backoff.
- Low priority yields to fresh changes, and still gets one turn in eight.

The core is synchronous: a future is touched only when a worker has nothing to do.
"""

import asyncio
import math
from collections import deque
from collections.abc import Hashable
from time import monotonic
from typing import Generic, NamedTuple, TypeVar

from controllerkit._metrics import Histogram
from controllerkit.errors import Error
from controllerkit.queue._delays import Delays
from controllerkit.queue._limiters import ExponentialBackoff, RateLimiter

K = TypeVar("K", bound=Hashable)

_LOW_PRIORITY_TURN = 8


class QueueShutDown(Error):
    """The queue was shut down, and hands out no more keys."""


class Pending(NamedTuple, Generic[K]):
    """A key that has yet to run: in `delay` seconds, after `retries` failures."""

    key: K
    delay: float
    retries: int
    low_priority: bool


class WorkQueue(Generic[K]):
    """A queue of hashable keys for the workers of one event loop.

    `adds` and `requeues` count the keys that were queued and retried.
    """

    def __init__(self, rate_limiter: RateLimiter | None = None) -> None:
        self.adds = 0
        self.requeues = 0
        self._limiter = rate_limiter or ExponentialBackoff()
        self._fresh: deque[K] = deque()
        self._low: deque[K] = deque()  # May hold keys that have since moved to `_fresh`.
        self._waiting: dict[K, bool] = {}  # To low priority or not; held keys are in no deque.
        self._held: set[K] = set()
        self._delays: Delays[K] = Delays(self.add)
        self._due = self._delays.due
        self._retries: dict[K, int] = {}
        self._getters: deque[asyncio.Future[None]] = deque()
        self._drainers: list[asyncio.Future[None]] = []
        self._turn = 0
        self._closed = False
        self._waits: Histogram | None = None
        self._timed: dict[K, tuple[float, int]] = {}
        self._adds_timed = 0

    def __len__(self) -> int:
        """The number of keys that a worker could get now."""
        return len(self._waiting) - sum(key in self._waiting for key in self._held)

    def add(self, key: K, low_priority: bool = False) -> None:
        """Queue `key`, unless it already waits. After `shutdown` this does nothing."""
        waiting = self._waiting
        if key in waiting:
            if low_priority or not waiting[key]:
                return
        elif self._closed:
            return
        else:
            self.adds += 1
            if self._due:
                self._due.pop(key, None)
            if self._waits is not None and (not self.adds & 63 or not waiting):
                self._timed[key] = (monotonic(), self.adds - self._adds_timed)
                self._adds_timed = self.adds
        waiting[key] = low_priority
        if key not in self._held:
            (self._low if low_priority else self._fresh).append(key)
            if self._getters:
                self._wake()

    def add_after(self, key: K, seconds: float) -> None:
        """Queue `key` in `seconds`, unless it is queued before then."""
        if not math.isfinite(seconds):
            raise ValueError(f"a delay must be a finite number of seconds, got {seconds}")
        if seconds <= 0:
            self.add(key)
        elif not self._closed and key not in self._waiting:
            self._delays.add(key, seconds)

    def add_rate_limited(self, key: K) -> None:
        """Count a retry of `key`, and queue it when the limiter allows."""
        retries = self._retries.get(key, 0)
        self._retries[key] = retries + 1
        self.requeues += 1
        self.add_after(key, self._limiter.delay(key, retries))

    def forget(self, key: K) -> None:
        """Reset the backoff of `key`. It stays queued if it is."""
        if self._retries:
            self._retries.pop(key, None)

    def retries(self, key: K) -> int:
        """How often `key` was retried since it was last forgotten."""
        return self._retries.get(key, 0)

    async def get(self) -> K:
        """Wait for a key and hold it until `done`. Cancelling this loses no key."""
        while True:
            if self._closed:
                raise QueueShutDown("the queue is shut down")
            if self._low and self._is_turn_of_low():
                key = self._low.popleft()
                if not self._waiting.get(key) or key in self._held:
                    continue
                self._turn = 0
            elif self._fresh:
                key = self._fresh.popleft()
            else:
                await self._wait()
                continue
            del self._waiting[key]
            self._held.add(key)
            if key in self._timed:
                self._record_wait(key)
            return key

    def done(self, key: K) -> None:
        """Release a key that `get` returned."""
        try:
            self._held.remove(key)
        except KeyError:
            raise ValueError(f"done({key!r}) was called for a key that is not held") from None
        if key in self._waiting:
            (self._low if self._waiting[key] else self._fresh).append(key)
            if self._getters:
                self._wake()
        if self._drainers:
            self._check_drained()

    def shutdown(self) -> None:
        """Hand out no more keys: every `get`, waiting or later, raises `QueueShutDown`."""
        self._closed = True
        self._delays.clear()
        while self._getters:
            self._wake()
        self._check_drained()

    async def drain(self) -> None:
        """Wait until no key is held, and none waits that a worker can still get."""
        future = asyncio.get_running_loop().create_future()
        self._drainers.append(future)
        self._check_drained()
        await future

    def pending(self, key: K) -> Pending[K] | None:
        """Say when `key` runs next, or `None` if it is neither queued nor delayed."""
        if key in self._waiting:
            return Pending(key, 0, self.retries(key), self._waiting[key])
        if key in self._due:
            delay = max(0.0, self._due[key] - asyncio.get_running_loop().time())
            return Pending(key, delay, self.retries(key), False)
        return None

    def all_pending(self) -> list[Pending[K]]:
        """Every key that is queued or delayed."""
        return [found for key in (*self._waiting, *self._due) if (found := self.pending(key))]

    def take_pending(self) -> list[Pending[K]]:
        """Remove every key that is queued or delayed, for `restore` on this queue or another."""
        taken = self.all_pending()
        for emptied in (self._waiting, self._fresh, self._low, self._delays, self._timed):
            emptied.clear()
        self._retries = {key: self._retries[key] for key in self._held if key in self._retries}
        self._check_drained()
        return taken

    def restore(self, pending: Pending[K]) -> None:
        """Queue a key with the delay, backoff and priority that it had."""
        if pending.retries > self.retries(pending.key):
            self._retries[pending.key] = pending.retries
        if pending.delay > 0:
            self.add_after(pending.key, pending.delay)
        else:
            self.add(pending.key, pending.low_priority)

    def _time_waits(self) -> Histogram:
        """From now on, record how long keys wait.

        While there is a backlog, one key in 64 is timed and stands for the others, which keeps the
        clock off the path of a busy queue.
        """
        self._waits = Histogram()
        return self._waits

    def _is_turn_of_low(self) -> bool:
        if not self._fresh:
            return True
        self._turn += 1
        return self._turn >= _LOW_PRIORITY_TURN

    def _record_wait(self, key: K) -> None:
        assert self._waits is not None
        since, count = self._timed.pop(key)
        self._waits.observe(monotonic() - since, count)

    async def _wait(self) -> None:
        future = asyncio.get_running_loop().create_future()
        self._getters.append(future)
        try:
            await future
        except asyncio.CancelledError:
            if not future.cancelled():
                self._wake()  # This worker was woken for a key, so another must take its place.
            elif future in self._getters:
                self._getters.remove(future)
            raise

    def _wake(self) -> None:
        while self._getters:
            future = self._getters.popleft()
            if not future.done():
                future.set_result(None)
                return

    def _check_drained(self) -> None:
        if not self._held and (self._closed or not self._waiting):
            for future in self._drainers:
                if not future.done():
                    future.set_result(None)
            self._drainers.clear()
