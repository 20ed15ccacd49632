"""Measurements as plain numbers on the object that makes them.

Nothing is registered anywhere: a scrape reads them from whatever runs at that moment, so a
stopped controller leaves no series behind and recording takes no lock.
"""

from bisect import bisect_left

SECONDS = (1e-5, 1e-4, 0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_SHORTEST = SECONDS[0]


class Histogram:
    """Counts of durations: `counts[i]` lie in `(SECONDS[i - 1], SECONDS[i]]`, the last above."""

    __slots__ = ("counts", "total")

    def __init__(self) -> None:
        self.counts = [0] * (len(SECONDS) + 1)
        self.total = 0.0

    def observe(self, seconds: float, count: int = 1) -> None:
        self.counts[bisect_left(SECONDS, seconds) if seconds > _SHORTEST else 0] += count
        self.total += seconds * count
