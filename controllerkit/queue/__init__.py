"""A work queue with delays, priority and rate limits. It knows nothing of Kubernetes."""

# What `__all__` leaves out is for the layers above, and not public.
from controllerkit.queue._grouped_queue import BusyGroup as BusyGroup
from controllerkit.queue._grouped_queue import GroupedQueue as GroupedQueue
from controllerkit.queue._limiters import ExponentialBackoff, MaxOf, RateLimiter, TokenBucket
from controllerkit.queue._work_queue import NO_KEY as NO_KEY
from controllerkit.queue._work_queue import Pending as Pending
from controllerkit.queue._work_queue import QueueShutDown, WorkQueue
from controllerkit.queue._work_queue import WorkersQueue as WorkersQueue

__all__ = [
    "ExponentialBackoff",
    "MaxOf",
    "QueueShutDown",
    "RateLimiter",
    "TokenBucket",
    "WorkQueue",
]
