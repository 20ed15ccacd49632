"""Change streams.

Changes to one object that the consumers have not taken yet are merged, so memory is bounded by
the number of objects, and the consumers still end at the true state.
"""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, Generic, Self, TypeVar, overload

from controllerkit._checks import check_positive
from controllerkit.client import Client
from controllerkit.objects import GVK, Key, Kind, ListOptions
from controllerkit.watch._cache import Cache
from controllerkit.watch._change import Change
from controllerkit.watch._entry import Entry
from controllerkit.watch._options import CacheOptions

T = TypeVar("T")

# The state that consumers know, the last state, whether the object still exists, and `initial`.
_Waiting = tuple[Entry | None, Entry, bool, bool]


class ChangeStream(Generic[T]):
    """An async iterator of `Change`s. Several tasks may read it; each change goes to one of them.

    `len(stream)` changes are waiting, of which `initial_left` belong to the first list.
    """

    def __init__(self, cache: Cache, kind: Kind, rate: float | None) -> None:
        # `cache` and `close` are for `controllerkit watch`, and are not public.
        self.cache = cache
        self._kind = kind
        self._interval = 1 / rate if rate else 0.0
        self._next_at = 0.0
        self._waiting: OrderedDict[tuple[Key, str], _Waiting] = OrderedDict(
            ((e.key, e.uid), (None, e, True, True)) for e in cache.entries()
        )
        self.initial_left = len(self._waiting)
        self._arrived = asyncio.Event()
        self._initial_done = asyncio.Event()
        self._closed = asyncio.Event()
        self._count_initial(0)
        cache.subscribe(self._merge)

    def __len__(self) -> int:
        return len(self._waiting)

    def __bool__(self) -> bool:
        return True

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Change[T]:
        now = asyncio.get_running_loop().time
        await asyncio.sleep(0)  # A consumer with a backlog must not starve the watch.
        while not self._closed.is_set():
            if not self._waiting:
                self._arrived.clear()
                await self.cache.unless_removed(self._arrived.wait())
            elif now() < self._next_at:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(self._next_at):
                        await self._closed.wait()
            else:
                if self._interval:
                    self._next_at = max(self._next_at, now() - self._interval / 2) + self._interval
                known, last, exists, initial = self._waiting.popitem(last=False)[1]
                self._count_initial(initial)
                old, new = (known, last) if exists else (last, None)
                return Change(self.cache, self._kind, old, new, initial)
        raise StopAsyncIteration

    async def initial_done(self) -> None:
        """Wait until consumers have taken all of the first list, or the stream has ended.

        Await this beside a consumer, not before one, or it waits for ever.
        """
        await self._initial_done.wait()

    def _merge(self, old: Entry | None, new: Entry | None) -> None:
        entry = new or old
        assert entry is not None
        identity = (entry.key, entry.uid)
        known, _, _, initial = self._waiting.get(identity, (old, entry, True, False))
        if new is not None or known is not None:
            self._waiting[identity] = (known, entry, new is not None, initial)
        else:
            del self._waiting[identity]
            self._count_initial(initial)
        self._arrived.set()

    def _count_initial(self, taken: int) -> None:
        self.initial_left -= taken
        if not self.initial_left:
            self._initial_done.set()

    def close(self) -> None:
        self._waiting.clear()
        for event in (self._closed, self._arrived, self._initial_done):
            event.set()


@overload
def changes(
    client: Client, kind: type[T], options: ListOptions | None = None, rate: float | None = None
) -> AbstractAsyncContextManager[ChangeStream[T]]: ...


@overload
def changes(
    client: Client, kind: GVK | str, options: ListOptions | None = None, rate: float | None = None
) -> AbstractAsyncContextManager[ChangeStream[dict[str, Any]]]: ...


def changes(
    client: Client, kind: Kind, options: ListOptions | None = None, rate: float | None = None
) -> AbstractAsyncContextManager[ChangeStream[Any]]:
    """Stream an add for each existing object, then every change, at most `rate` a second.

    Entering returns once the watch is open, and raises if the kind cannot be read. After that
    the stream outlasts any fault. Leaving the block ends it for all consumers.
    """
    check_positive("rate", rate, optional=True)
    return _stream(client, CacheOptions(kind, options=options), rate)


@asynccontextmanager
async def _stream(
    client: Client, spec: CacheOptions, rate: float | None
) -> AsyncIterator[ChangeStream[Any]]:
    async with running(Cache(client, spec)) as cache:
        stream: ChangeStream[Any] = ChangeStream(cache, spec.kind, rate)
        try:
            yield stream
        finally:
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
