"""Rate limiters, which decide how long a failed key waits."""

from collections.abc import Hashable
from typing import Protocol

from controllerkit._backoff import Backoff
from controllerkit._rate import RateLimit


class RateLimiter(Protocol):
    """Any object with this method can pace a queue's retries."""

    def delay(self, key: Hashable, retries: int) -> float:
        """Return the seconds that `key` waits, given how often it has been retried so far."""


class ExponentialBackoff:
    """Waits `base` seconds, doubling with each retry of the key up to `cap`.

    Each delay is shortened at random by up to the share `jitter`, so that keys which failed
    together do not return together.
    """

    def __init__(self, base: float = 0.005, cap: float = 300, *, jitter: float = 0.2) -> None:
        if not 0 < base <= cap:
            raise ValueError(f"need 0 < base <= cap, got base={base} and cap={cap}")
        if not 0 <= jitter <= 1:
            raise ValueError(f"jitter must be between 0 and 1, got {jitter}")
        self._backoff = Backoff(base, cap, jitter)

    def delay(self, key: Hashable, retries: int) -> float:
        """Return the seconds that `key` waits."""
        return self._backoff.delay(retries)


class TokenBucket:
    """Allows `burst` retries at once and `rate` a second after that, over all keys together."""

    def __init__(self, rate: float, burst: int) -> None:
        if not rate > 0 or burst < 1:
            raise ValueError(f"need rate > 0 and burst >= 1, got rate={rate} and burst={burst}")
        self._limit = RateLimit(rate, burst)

    def delay(self, key: Hashable, retries: int) -> float:
        """Take a token, and return the seconds until it is due."""
        return self._limit.reserve()


class MaxOf:
    """Waits as long as the slowest of `limiters` says."""

    def __init__(self, *limiters: RateLimiter) -> None:
        if not limiters:
            raise ValueError("MaxOf needs at least one limiter")
        self._limiters = limiters

    def delay(self, key: Hashable, retries: int) -> float:
        """Ask every limiter, and return the longest delay."""
        return max(limiter.delay(key, retries) for limiter in self._limiters)
