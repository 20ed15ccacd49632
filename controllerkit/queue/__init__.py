"""A work queue with delays, priority and rate limits. It knows nothing of Kubernetes."""

from controllerkit.queue._limiters import ExponentialBackoff, MaxOf, RateLimiter, TokenBucket
from controllerkit.queue._queue import Pending, QueueShutDown, WorkQueue

__all__ = [
    "ExponentialBackoff",
    "MaxOf",
    "Pending",
    "QueueShutDown",
    "RateLimiter",
    "TokenBucket",
    "WorkQueue",
]
