"""The inbox, which takes a reconciler's keys from any thread, whether the reconciler runs or not.

No key is lost. While nothing runs, keys wait here; what a stopped runner leaves in its queue comes
back here, or goes on to the successor's inbox.
"""

import asyncio
from collections.abc import Callable, Iterable
from threading import Lock, get_ident
from typing import Any, NamedTuple

from controllerkit.queue import Pending


class Receiver(NamedTuple):
    """A running reconciler. Its functions may be called only in `thread`, which runs `loop`."""

    thread: int
    loop: asyncio.AbstractEventLoop
    enqueue: Callable[[Any], None]
    restore: Callable[[Pending[Any]], None]
    enqueue_all: Callable[[], None]


class Inbox:
    def __init__(self) -> None:
        self.receiver: Receiver | None = None
        self.successor: Inbox | None = None
        self.wants_all = False  # `enqueue_all` was called before there was a cache to go through.
        self._is_reserved = False
        self._lock = Lock()
        self._backlog: dict[Any, Pending[Any]] = {}

    def reserve(self, name: str) -> None:
        """Mark the reconciler as running, until `release`. It can run only once at a time."""
        with self._lock:
            if self._is_reserved:
                raise ValueError(f'"{name}" is already running; stop it before starting it again')
            self._is_reserved = True

    def release(self) -> None:
        self._is_reserved = False

    def attach(self, receiver: Receiver, name: str) -> None:
        self.reserve(name)
        with self._lock:
            self.receiver, self.successor = receiver, None
            backlog, self._backlog = self._backlog, {}
        for pending in backlog.values():
            receiver.restore(pending)

    def detach(self, receiver: Receiver, left: Iterable[Pending[Any]]) -> None:
        with self._lock:
            if self.receiver is receiver:
                self.receiver, self._is_reserved = None, False
        for pending in left:
            self.put(pending)

    def put(self, pending: Pending[Any]) -> None:
        hash(pending.key)  # An unhashable key fails here, in the caller's thread.
        with self._lock:
            receiver, successor = self.receiver, self.successor
            if receiver is None and successor is None:
                known = self._backlog.get(pending.key)
                if known is None or pending.delay <= known.delay:
                    self._backlog[pending.key] = pending
                return
        if receiver is None:
            assert successor is not None
            successor.put(pending)
        elif receiver.thread == get_ident():
            receiver.restore(pending)
        else:
            receiver.loop.call_soon_threadsafe(self.put, pending)

    def take_over(self, other: "Inbox") -> None:
        """Take the keys that wait in an inbox which nobody feeds any more."""
        for pending in other._backlog.values():
            self.put(pending)

    def put_all(self) -> None:
        with self._lock:
            receiver = self.receiver
            self.wants_all = receiver is None
        if receiver is not None and receiver.thread == get_ident():
            receiver.enqueue_all()
        elif receiver is not None:
            receiver.loop.call_soon_threadsafe(receiver.enqueue_all)
