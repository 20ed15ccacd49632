"""Change streams: the changes of a cache, for consumers that take them at their own pace.

Changes to one object are merged, so memory is bounded by the number of objects, and the consumers
still end at the true state.
"""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, Generic, NamedTuple, Self, TypeVar

from controllerkit._calls import must_await
from controllerkit._log import log
from controllerkit._masking import masking_objects
from controllerkit._signal import Signal
from controllerkit._tasks import call, together
from controllerkit.errors import PermanentError
from controllerkit.objects import Key, Kind
from controllerkit.queue import ExponentialBackoff, QueueShutDown, WorkQueue
from controllerkit.watch.cache.cache import Cache
from controllerkit.watch.cache.entry import Entry
from controllerkit.watch.cache.store import Query
from controllerkit.watch.change import Change


class Waiting(NamedTuple):
    """A change from the state that consumers know to the last one."""

    known: Entry | None
    last: Entry
    exists: bool = True
    initial: bool = False
    tried: bool = False  # A handler has failed on it, and may have done a part of its work.

    def then(self, later: "Waiting") -> list["Waiting"]:
        """What waits if `later`, a change under the same name, follows this one."""
        if later.last.uid != self.last.uid or (self.tried and not self.exists):
            return [self, later]
        if self.known is None and not (later.exists or self.tried):
            return []  # It came and went unseen.
        return [self._replace(last=later.last, exists=later.exists)]


class Backlog:
    """Iterating gives the keys that have changes, the oldest first."""

    def __init__(self, initial: Iterable[Entry]) -> None:
        self._changes = OrderedDict(
            (entry.key, [Waiting(None, entry, initial=True)]) for entry in initial
        )
        self._count = self.initial_left = len(self._changes)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Key]:
        return iter(self._changes)

    def __contains__(self, key: Key) -> bool:
        return key in self._changes

    def add(self, change: Waiting) -> None:
        key = change.last.key
        before = self._changes.get(key)
        self._replace(key, before[:-1] + before[-1].then(change) if before else [change])

    def take(self, key: Key) -> Waiting:
        first, *rest = self._changes[key]
        self._replace(key, rest)
        return first

    def put_back(self, failed: Waiting) -> None:
        """Make it the next change of its object. It takes in a newer state, which may cure it."""
        key, failed = failed.last.key, failed._replace(tried=True)
        later = self._changes.get(key)
        self._replace(key, failed.then(later[0]) + later[1:] if later else [failed])

    def clear(self) -> None:
        self._changes.clear()
        self._count = self.initial_left = 0

    def _replace(self, key: Key, changes: list[Waiting]) -> None:
        before = self._changes.get(key, [])
        self._count += len(changes) - len(before)
        if self.initial_left:
            self.initial_left += _count_initial(changes) - _count_initial(before)
        if changes:
            self._changes[key] = changes
        else:
            del self._changes[key]


def _count_initial(changes: list[Waiting]) -> int:
    return sum(each.initial and not each.tried for each in changes)


T = TypeVar("T")


class ChangeStream(Generic[T]):
    """An async iterator of `Change`s. Several tasks may read it; each change goes to one of them.

    `len(stream)` changes are waiting, of which `initial_left` belong to the first list.
    """

    def __init__(self, cache: Cache, kind: Kind, query: Query | None, rate: float | None) -> None:
        # `cache` and `close` are for `controllerkit watch`, and are not public.
        self.cache = cache
        self._kind = kind
        self._query = query
        self._interval = 1 / rate if rate else 0.0
        self._next_at = 0.0
        self._backlog = Backlog(cache.entries() if query is None else cache.select(query))
        self._queue: WorkQueue[Key] | None = None  # Of the workers of `run`.
        self._closed = False
        self._arrived = Signal()
        self._progressed = Signal()  # The first list was taken, or the stream has ended.

    def __len__(self) -> int:
        return len(self._backlog)

    def __bool__(self) -> bool:
        return True

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Change[T]:
        await asyncio.sleep(0)  # A consumer with a backlog must not starve the watch.
        while not self._closed:
            if not self._backlog:
                arrival = self._arrived.until(lambda: self._backlog or self._closed)
                await self.cache.unless_removed(arrival)
            elif (seconds := self._seconds_to_wait()) > 0:
                await self._progressed.next(seconds)
            else:
                return self._as_change(self._take(next(iter(self._backlog))))
        raise StopAsyncIteration

    @property
    def initial_left(self) -> int:
        """How many changes of the first list have yet to be taken."""
        return self._backlog.initial_left

    async def initial_done(self) -> None:
        """Wait until consumers have taken all of the first list, or the stream has ended.

        Await this beside a consumer, not before one, or it waits for ever.
        """
        await self._progressed.until(lambda: not self.initial_left)

    @must_await
    async def run(self, handler: Callable[[Change[T]], object], workers: int = 4) -> None:
        """Await `handler(change)` for each change, `workers` at a time, until the stream ends.

        The changes of one object come one at a time and in order. If the handler raises, that is
        logged and the change is retried with backoff, together with what has changed since. After a
        `PermanentError` it is dropped instead. A plain function must not block.
        """
        if not callable(handler):
            raise TypeError(f"the handler must be a function, got {type(handler).__name__}")
        if type(workers) is not int or workers < 1:
            raise ValueError(f"workers must be a whole number, 1 or more, got {workers!r}")
        if self._queue is not None:
            raise RuntimeError("this stream is already being run; give that call more workers")
        if self._closed:
            return
        self._queue = queue = WorkQueue[Key](ExponentialBackoff(0.05))
        for key in self._backlog:
            queue.add(key)
        try:
            await self.cache.unless_removed(
                together(self._work(queue, handler) for _ in range(workers))
            )
        finally:
            self._queue = None
            queue.shutdown()

    def close(self) -> None:
        self._closed = True
        self._backlog.clear()
        self._arrived.notify()
        self._progressed.notify()
        if self._queue is not None:
            self._queue.shutdown()

    async def _work(self, queue: WorkQueue[Key], handler: Callable[[Change[T]], object]) -> None:
        with suppress(QueueShutDown):
            while True:
                key = await queue.get()
                await asyncio.sleep(0)
                while key in self._backlog and (seconds := self._seconds_to_wait()) > 0:
                    await self._progressed.next(seconds)
                if key in self._backlog and not await self._handle(self._take(key), handler):
                    queue.add_rate_limited(key)
                else:
                    queue.forget(key)
                    if key in self._backlog:
                        queue.add(key)
                queue.done(key)

    async def _handle(self, waiting: Waiting, handler: Callable[[Change[T]], object]) -> bool:
        """Return whether the change is dealt with. Otherwise it waits again."""
        task, is_done = asyncio.current_task(), False
        assert task is not None
        with masking_objects(waiting.known.data if waiting.known else None, waiting.last.data):
            try:
                await call(handler, self._as_change(waiting))
                is_done = True
            except (Exception, asyncio.CancelledError) as error:
                if task.cancelling():
                    raise
                is_done = isinstance(error, PermanentError)
                event = f"change handler failed; {'giving up' if is_done else 'retrying'}"
                log.failure(event, error, kind=self.cache.name, key=str(waiting.last.key))
            finally:
                if not (is_done or self._closed):
                    self._backlog.put_back(waiting)
                    self._arrived.notify()
        if task.cancelling():  # The handler has swallowed it, and the worker would never end.
            raise asyncio.CancelledError
        return is_done

    def _seconds_to_wait(self) -> float:
        """Until the rate allows another change. A timer may fire a hair early, which counts."""
        seconds = self._next_at - asyncio.get_running_loop().time()
        return seconds if seconds > 1e-6 else 0.0

    def _take(self, key: Key) -> Waiting:
        if self._interval:
            now = asyncio.get_running_loop().time()
            self._next_at = max(self._next_at, now - self._interval / 2) + self._interval
        waiting = self._backlog.take(key)
        self._note_progress()
        return waiting

    def _as_change(self, waiting: Waiting) -> Change[T]:
        old, new = (waiting.known, waiting.last) if waiting.exists else (waiting.last, None)
        return Change(self.cache, self._kind, old, new, waiting.initial)

    def _note_progress(self) -> None:
        if not self._backlog.initial_left:
            self._progressed.notify()

    def _on_change(self, old: Entry | None, new: Entry | None) -> None:
        if (query := self._query) is not None:
            matches = self.cache.store.matches
            old, new = (each if each and matches(query, each) else None for each in (old, new))
        if (entry := new or old) is not None and not self._closed:
            self._backlog.add(Waiting(old, entry, exists=new is not None))
            self._note_progress()
            self._arrived.notify()
            if self._queue is not None:
                self._queue.add(entry.key)


@contextmanager
def streaming(
    cache: Cache, kind: Kind, query: Query | None, rate: float | None
) -> Iterator[ChangeStream[Any]]:
    """A stream of what `query` selects in a synced cache. It ends with the block or the cache."""
    stream: ChangeStream[Any] = ChangeStream(cache, kind, query, rate)
    unsubscribe = cache.subscribe(stream._on_change)
    stop_observing = cache.observe(lambda: stream.close() if cache.closed else None)
    try:
        yield stream
    finally:
        unsubscribe()
        stop_observing()
        stream.close()


@asynccontextmanager
async def running(cache: Cache) -> AsyncIterator[Cache]:
    """Run `cache` for the length of a block that begins once it is synced."""
    cache.start()
    try:
        await cache.unless_removed(cache.wait_synced())
        yield cache
    finally:
        await cache.close()
