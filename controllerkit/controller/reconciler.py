"""A reconciler: a queue of keys and the workers that drain it into a callback."""

import copy
from collections.abc import Awaitable, Callable, Hashable
from threading import get_ident
from typing import Any, Generic, TypeAlias, TypeVar

from controllerkit._checks import check_positive
from controllerkit.controller.argument_checks import (
    check_arguments,
    check_filter,
    check_printable_name,
    takes_context,
)
from controllerkit.controller.blocking.sync_context import SyncContext
from controllerkit.controller.context.context import Context
from controllerkit.controller.loop.inbox import Inbox
from controllerkit.controller.loop.run import Requeue
from controllerkit.controller.rate import Rate
from controllerkit.queue import Pending, RateLimiter

K = TypeVar("K", bound=Hashable)

Reconcile: TypeAlias = (
    Callable[[K], Awaitable[Requeue | None] | Requeue | None]
    | Callable[[K, Context], Awaitable[Requeue | None]]
    | Callable[[K, SyncContext], Requeue | None]
)


class Reconciler(Generic[K]):
    """Calls `reconcile(key)` for the keys that it is fed, on `workers` keys at a time.

    The callback returns `None` or `Requeue`. An exception is retried as `rate_limiter` says, for
    ever unless `max_retries` is set; then, or on a `PermanentError`, `on_give_up(key, error)` is
    called. A run that lasts `timeout` seconds is cancelled and retried; `None` sets no limit. A
    plain function runs in a thread, and its `ctx` is a `SyncContext`. With `needs_lease=False` it
    runs on every replica.

    `rate` bounds the starts of all runs. `group_by(key)` puts keys into groups, which take turns
    and have one run under way at a time.

    A run holds its group until it has really ended, also past a timeout. A key whose object was
    deleted stays in its last group, and those whose object was never seen share one. If `group_by`
    raises, that key fails and is retried, but its cleanup still runs.

    `side_effects=False` lets `controllerkit plan` run it. It promises that the code changes nothing
    outside Kubernetes, or tests `ctx.dry_run` first.
    """

    def __init__(
        self,
        name: str,
        reconcile: Reconcile[K],
        *,
        workers: int = 4,
        rate: Rate | None = None,
        group_by: Callable[[K], Hashable] | None = None,
        rate_limiter: RateLimiter | None = None,
        timeout: float | None = 600,
        max_retries: int | None = None,
        on_give_up: Callable[[K, BaseException], object] | None = None,
        needs_lease: bool = True,
        side_effects: bool = True,
    ) -> None:
        check_printable_name("a name", name)
        if not isinstance(workers, int) or workers < 1:
            raise ValueError(f"workers must be at least 1, got {workers!r}")
        if max_retries is not None and max_retries < 0:
            raise ValueError(f"max_retries must be 0 or more, got {max_retries}")
        if rate_limiter is not None and not callable(getattr(rate_limiter, "delay", None)):
            raise TypeError("a rate_limiter needs a method delay(key, retries)")
        if not isinstance(rate, Rate | None):
            raise TypeError(f"rate is like ck.Rate(20, burst=50), got {rate!r}")
        if group_by is not None:
            check_filter(group_by, "group_by", "obj")
        if not isinstance(side_effects, bool):
            raise TypeError(f"side_effects is True or False, got {side_effects!r}")
        check_positive("timeout", timeout, optional=True)
        if on_give_up is not None:
            check_arguments(on_give_up, "on_give_up", "key", "error")
        self._takes_context = takes_context(reconcile)
        self.name = name
        self.reconcile: Callable[..., Any] = reconcile
        self.workers = workers
        self.rate = rate
        self.group_by: Callable[[Any], Hashable] | None = group_by
        self.rate_limiter = rate_limiter
        self.timeout = timeout
        self.max_retries = max_retries
        self.on_give_up = on_give_up
        self.needs_lease = needs_lease
        self.side_effects = side_effects
        self._inbox = Inbox()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def enqueue(self, key: K) -> None:
        """Queue `key`. Safe from any thread, and before the start or after a stop."""
        receiver = self._inbox.receiver
        if receiver is not None and receiver.thread == get_ident():
            receiver.enqueue(key)
        else:
            self._inbox.put(Pending(key, 0, 0, False))

    def enqueue_after(self, key: K, seconds: float) -> None:
        """Queue `key` in `seconds`, counted from the start if it is not running yet."""
        self._inbox.put(Pending(key, Requeue(max(seconds, 0)).after, 0, False))

    def _inbox_for(self, cluster: str | None) -> Inbox:
        return self._inbox


def idle_copy(reconciler: Reconciler[K]) -> Reconciler[K]:
    """A copy with the same settings, which is not running and has no keys waiting."""
    twin = copy.copy(reconciler)
    twin._inbox = Inbox()
    return twin
