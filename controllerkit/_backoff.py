"""Pauses that double up to a limit."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

_MOST_DOUBLINGS = 200  # Enough to reach any limit, and too few to overflow a float.


@dataclass(frozen=True, slots=True)
class Backoff:
    """Starts at `first` seconds and doubles up to `longest`. Iterating gives each pause in turn.

    Each pause is shortened at random by up to the share `jitter`, so that those who failed
    together do not return together.
    """

    first: float
    longest: float
    jitter: float = 0.0

    def delay(self, retries: int) -> float:
        """The pause after so many earlier ones."""
        full = min(self.first * 2.0 ** min(retries, _MOST_DOUBLINGS), self.longest)
        return full * (1 - self.jitter * random.random()) if self.jitter else full

    def __iter__(self) -> Iterator[float]:
        return map(self.delay, itertools.count())
