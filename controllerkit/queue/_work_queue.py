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
from collections.abc import Hashable, Mapping
from time import monotonic
from typing import Any, Generic, NamedTuple, TypeVar

from controllerkit._measurements import Histogram
from controllerkit.errors import Error
from controllerkit.queue._delays import Delays
from controllerkit.queue._limiters import ExponentialBackoff, RateLimiter

K = TypeVar("K", bound=Hashable)

NO_KEY: Any = object()

_LOW_PRIORITY_TURN = 8
# Past a backlog of so many keys, only one add in so many is timed, and it stands for the others.
_LONG_BACKLOG, _TIMED_IN_A_BACKLOG = 256, 32
# The states of a key. The last two are those of a held key that was added again.
_FRESH, _LOW, _HELD, _HELD_FRESH, _HELD_LOW = range(5)


def _finite(seconds: float) -> float:
    if not math.isfinite(seconds):
        raise ValueError(f"a delay must be a finite number of seconds, got {seconds}")
    return seconds


class QueueShutDown(Error):
    """The queue was shut down, and hands out no more keys."""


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
        self._low_count = 0
        self._states: dict[K, int] = {}
        self._delays: Delays[K] = Delays(self.add)
        self._due = self._delays.due
        self._retries: dict[K, int] = {}
        self._getters: deque[asyncio.Future[None]] = deque()
        self._drainers: list[asyncio.Future[None]] = []
        self._turn = 0
        self._low_priority_turn = _LOW_PRIORITY_TURN
        self._closed = False
        self._waits: Histogram | None = None
        self._timed: dict[K, tuple[float, int]] = {}  # When each was added, and its weight.

    def __len__(self) -> int:
        """The number of keys that a worker could get now."""
        return len(self._fresh) + self._low_count

    def add(self, key: K, low_priority: bool = False) -> None:
        """Queue `key`, unless it already waits. After `shutdown` this does nothing."""
        states = self._states
        if key in states or self._closed:
            self._add_again(key, low_priority)
            return
        self.adds += 1
        if self._due:
            self._due.pop(key, None)
        if self._waits is not None:
            # This is `_time_wait`, without the cost of the call.
            if len(self._fresh) + self._low_count < _LONG_BACKLOG:
                self._timed[key] = (monotonic(), 1)
            elif not self.adds % _TIMED_IN_A_BACKLOG:
                self._timed[key] = (monotonic(), _TIMED_IN_A_BACKLOG)
        if low_priority or self._getters:
            self._line_up(key, low_priority)
        else:
            states[key] = _FRESH
            self._fresh.append(key)

    def add_after(self, key: K, seconds: float) -> None:
        """Queue `key` in `seconds`, unless it is queued before then."""
        if _finite(seconds) <= 0:
            self.add(key)
        elif not self._closed and self._states.get(key, _HELD) == _HELD:
            self._delays.add(key, seconds)

    def add_rate_limited(self, key: K) -> None:
        """Count a retry of `key`, and queue it when the limiter allows."""
        self.add_after(key, self._count_retry(key))

    def _count_retry(self, key: K) -> float:
        """Count a retry, and return the seconds that the limiter has it wait."""
        retries = self._retries.get(key, 0)
        self._retries[key] = retries + 1
        self.requeues += 1
        return max(0, _finite(self._limiter.delay(key, retries)))

    def forget(self, key: K) -> None:
        """Reset the backoff of `key`. It stays queued if it is."""
        if self._retries:
            self._retries.pop(key, None)

    def retries(self, key: K) -> int:
        """How often `key` was retried since it was last forgotten."""
        return self._retries.get(key, 0)

    async def get(self) -> K:
        """Wait for a key and hold it until `done`. Cancelling this loses no key."""
        if self._fresh and not (self._low or self._closed or self._timed):
            # The usual case of `_take`, without the cost of the call.
            key = self._fresh.popleft()
            self._states[key] = _HELD
            return key
        while (key := self._take()) is NO_KEY:
            await self._wait()
        return key

    def done(self, key: K) -> None:
        """Release a key that `get` returned."""
        state = self._states.pop(key, None)
        if state != _HELD:
            if state not in (_HELD_FRESH, _HELD_LOW):
                if state is not None:
                    self._states[key] = state
                raise ValueError(f"done({key!r}) was called for a key that is not held")
            self._line_up(key, state == _HELD_LOW)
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

    def _add_again(self, key: K, low_priority: bool) -> None:
        state = self._states.get(key)
        if state == _HELD and not self._closed:
            self.adds += 1
            self._due.pop(key, None)
            if self._waits is not None:
                self._timed[key] = (monotonic(), 1)
            self._states[key] = _HELD_LOW if low_priority else _HELD_FRESH
        elif state == _HELD_LOW and not low_priority:
            self._states[key] = _HELD_FRESH
        elif state == _LOW and not low_priority:
            self._low_count -= 1
            self._line_up(key, False)

    def _time_wait(self, key: K, backlog: int) -> None:
        if backlog < _LONG_BACKLOG:
            self._timed[key] = (monotonic(), 1)
        elif not self.adds % _TIMED_IN_A_BACKLOG:
            self._timed[key] = (monotonic(), _TIMED_IN_A_BACKLOG)

    def _line_up(self, key: K, low_priority: bool) -> None:
        if low_priority:
            self._states[key] = _LOW
            self._low.append(key)
            self._low_count += 1
        else:
            self._states[key] = _FRESH
            self._fresh.append(key)
        if self._getters:
            self._wake()

    def _take(self) -> K:
        """Hold the next key, or return `NO_KEY`."""
        if self._low or self._closed:
            key = self._choose()
            if key is NO_KEY:
                return key
        elif self._fresh:
            key = self._fresh.popleft()
        else:
            return NO_KEY  # type: ignore[no-any-return]
        self._states[key] = _HELD
        if key in self._timed and self._waits is not None:
            since, weight = self._timed.pop(key)
            self._waits.observe(monotonic() - since, weight)
        return key

    def _choose(self) -> K:
        if self._closed:
            raise QueueShutDown("the queue is shut down")
        self._turn += 1
        while self._low and (not self._fresh or self._turn >= self._low_priority_turn):
            key = self._low.popleft()
            if self._states.get(key) == _LOW:
                self._turn = 0
                self._low_count -= 1
                return key
        return self._fresh.popleft() if self._fresh else NO_KEY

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
        if not self._states or (self._closed and max(self._states.values()) < _HELD):
            for future in self._drainers:
                if not future.done():
                    future.set_result(None)
            self._drainers.clear()


class Pending(NamedTuple, Generic[K]):
    """A key that has yet to run: in `delay` seconds, after `retries` failures."""

    key: K
    delay: float
    retries: int
    low_priority: bool


class WorkersQueue(WorkQueue[K]):
    """A queue that can be read without awaiting, looked into, and handed over to another."""

    take = WorkQueue._take
    wait = WorkQueue._wait
    count_retry = WorkQueue._count_retry

    def __init__(self, rate_limiter: RateLimiter | None = None) -> None:
        super().__init__(rate_limiter)
        self.retried: Mapping[K, int] = self._retries

    def has_ready(self) -> bool:
        """Whether `take` may find a key. If not, `wait` returns once it may."""
        return bool(self._fresh or self._low_count)

    def share_evenly(self) -> None:
        """Give low priority every other turn, so that one busy key gets at most half of them."""
        self._low_priority_turn = 2

    def pending(self, key: K) -> Pending[K] | None:
        """Say when `key` runs next, or `None` if it is neither queued nor delayed."""
        if (state := self._states.get(key, _HELD)) != _HELD:
            return Pending(key, 0, self.retries(key), state in (_LOW, _HELD_LOW))
        if key in self._due:
            delay = max(0.0, self._due[key] - self._delays.now())
            return Pending(key, delay, self.retries(key), False)
        return None

    def all_pending(self) -> list[Pending[K]]:
        """Every key that is queued or delayed."""
        return [found for key in {**self._states, **self._due} if (found := self.pending(key))]

    def take_pending(self) -> list[Pending[K]]:
        """Remove every key that is queued or delayed, for `restore` on this queue or another."""
        taken = self.all_pending()
        self._states = {key: _HELD for key, state in self._states.items() if state >= _HELD}
        for key in self._retries.keys() - self._states.keys():
            del self._retries[key]
        self._low_count = 0
        for emptied in (self._fresh, self._low, self._delays, self._timed):
            emptied.clear()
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

    def hold_delays(self) -> None:
        """From now on no delay runs out by itself, so that a test decides when each one ends."""
        self._delays.hold()

    def time_waits(self) -> Histogram:
        """From now on, record how long keys wait. A long backlog is only sampled."""
        self._waits = Histogram()
        return self._waits
