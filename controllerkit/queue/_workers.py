"""What the library's own workers need of a queue, beyond what users are promised."""

import asyncio
from collections.abc import Mapping
from typing import Generic, NamedTuple

from controllerkit._metrics import Histogram
from controllerkit.queue._limiters import RateLimiter
from controllerkit.queue._queue import _HELD, _HELD_LOW, _LOW, K, WorkQueue


class Pending(NamedTuple, Generic[K]):
    """A key that has yet to run: in `delay` seconds, after `retries` failures."""

    key: K
    delay: float
    retries: int
    low_priority: bool


class WorkersQueue(WorkQueue[K]):
    """A queue that can be read without awaiting, looked into, and handed over to another."""

    take = WorkQueue._take

    def __init__(self, rate_limiter: RateLimiter | None = None) -> None:
        super().__init__(rate_limiter)
        self.retried: Mapping[K, int] = self._retries

    def pending(self, key: K) -> Pending[K] | None:
        """Say when `key` runs next, or `None` if it is neither queued nor delayed."""
        if (state := self._states.get(key, _HELD)) != _HELD:
            return Pending(key, 0, self.retries(key), state in (_LOW, _HELD_LOW))
        if key in self._due:
            delay = max(0.0, self._due[key] - asyncio.get_running_loop().time())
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

    def time_waits(self) -> Histogram:
        """From now on, record how long keys wait. A long backlog is only sampled."""
        self._waits = Histogram()
        return self._waits
