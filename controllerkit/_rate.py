"""The token bucket behind a client's request rate and a queue's retry rate."""

import asyncio


class RateLimit:
    """Holds up to `burst` tokens, and gains `rate` a second."""

    def __init__(self, rate: float, burst: float) -> None:
        self._interval = 1 / rate
        self._burst = burst
        self._full_at = float("-inf")
        self._turn = asyncio.Lock()

    def reserve(self) -> float:
        """Take a token, and return the seconds until it is due."""
        now = asyncio.get_running_loop().time()
        self._full_at = max(self._full_at, now) + self._interval
        return max(0.0, self._full_at - self._burst * self._interval - now)

    def take(self) -> bool:
        """Take a token if there is one now."""
        if self.reserve() > 1e-6:
            self.give_back()
            return False
        return True

    def give_back(self) -> None:
        """Return a token that was not used."""
        self._full_at -= self._interval

    def is_spent(self) -> bool:
        """Whether a caller would have to wait for a token."""
        now = asyncio.get_running_loop().time()
        return self._turn.locked() or self._full_at - (self._burst - 1) * self._interval > now

    async def wait(self) -> None:
        """Wait for a token, first come first served. A cancelled caller uses none."""
        async with self._turn:
            if (delay := self.reserve()) > 1e-9:
                try:
                    await asyncio.sleep(delay)
                except asyncio.CancelledError:
                    self.give_back()
                    raise
