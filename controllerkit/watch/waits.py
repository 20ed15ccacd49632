"""Waiting for one object, by a watch on that object alone. Waits outlast disconnects."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, TypeVar, overload

from controllerkit._calls import must_await
from controllerkit._signal import Signal
from controllerkit._tasks import call, deadline
from controllerkit._text import printable
from controllerkit.client import Client
from controllerkit.errors import Conflict, WaitTimeout
from controllerkit.objects import (
    GVK,
    Key,
    Kind,
    ListOptions,
    Readiness,
    as_key,
    kind_of,
    metadata_of,
    readiness,
    to_dict,
)
from controllerkit.watch.cache.cache import Cache
from controllerkit.watch.cache.cache_options import CacheOptions
from controllerkit.watch.cache.entry import Entry
from controllerkit.watch.stream import running

T = TypeVar("T")

_DELETED = "to be deleted"
_MOST_STATES = 256  # Callbacks that fall further behind skip the oldest states.


class _Following:
    """Each state of one object in turn. `last` is the latest one that existed."""

    def __init__(self, client: Client, kind: Kind, key: Key, goal: str, last: Any = None) -> None:
        options = ListOptions.single(key)
        self.last = last
        self.verdict: object = None  # What the predicate last returned.
        self.uid: str | None = metadata_of(last).uid if last is not None else None
        self._cache = Cache(client, CacheOptions(kind, options=options, compress=False))
        self._kind = kind
        self._key = key
        self._goal = goal
        self._states: deque[Entry | None] = deque(maxlen=_MOST_STATES)
        self._arrived = Signal()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        async with running(self._cache) as cache:
            self._add(None, next(iter(cache.entries()), None))
            cache.subscribe(self._add)
            yield

    def _add(self, old: Entry | None, new: Entry | None) -> None:
        self._states.append(new)
        self._arrived.notify()

    async def next(self) -> Any:
        """The next state, which is `None` if the object is gone or has not the UID followed."""
        if not self._states:
            await self._cache.unless_removed(self._arrived.until(lambda: self._states))
        entry = self._states.popleft()
        if entry is None or (self.uid and entry.uid != self.uid):
            return None
        self.last = self._cache.decode(self._kind, entry)
        return self.last

    async def until_gone(self, on_change: Callable[[Any], object] | None) -> None:
        while (state := await self.next()) is not None:
            if on_change is not None:
                await call(on_change, state)

    def within(self, timeout: float | None) -> AbstractAsyncContextManager[object]:
        def overdue() -> WaitTimeout:
            message = f"timed out after {timeout:g} s waiting for {'; '.join(self._report())}"
            return WaitTimeout(printable(message), self.last)

        return deadline(timeout, overdue)

    def _report(self) -> Iterator[str]:
        cache = self._cache
        cluster_scoped = cache.resource is not None and not cache.resource.namespaced
        yield f'{cache.name} "{self._key.name if cluster_scoped else self._key}" {self._goal}'
        if cache.synced and not cache.entries():
            yield "it does not exist"
        elif self.last is not None:
            yield from self._obstacles()
        if cache.error is not None:
            yield f"it cannot be watched: {cache.error}"
        elif not cache.synced:
            yield "the server has not answered"

    def _obstacles(self) -> Iterator[str]:
        metadata = metadata_of(self.last)
        if self._goal != _DELETED:
            # The predicate may have judged another object, such as one that this one names.
            found = self.verdict if isinstance(self.verdict, Readiness) else readiness(self.last)
            if not found:
                state = "has failed" if found.failed else "is not ready"
                yield f"it {state} ({found.reason}): {found}"
        elif metadata.deletion_timestamp is None:
            yield "it is not being deleted"
        if metadata.finalizers:
            yield f"its finalizers are {', '.join(metadata.finalizers)}"
        if metadata.deletion_timestamp is not None:
            # A Namespace or a CRD says in its conditions what is left in it.
            yield from _remains(to_dict(self.last).get("status"))


def _remains(status: Any) -> Iterator[str]:
    conditions = status.get("conditions") if isinstance(status, dict) else None
    for each in conditions if isinstance(conditions, list) else ():
        holds = isinstance(each, dict) and each.get("status") == "True" and each.get("message")
        if holds and str(each.get("type")).endswith(("Remaining", "Failure", "Terminating")):
            yield str(each["message"])


@overload
async def until(
    client: Client,
    kind: type[T],
    key: Key | str,
    predicate: Callable[[T], object],
    timeout: float | None = None,
) -> T: ...


@overload
async def until(
    client: Client,
    kind: GVK | str,
    key: Key | str,
    predicate: Callable[[dict[str, Any]], object],
    timeout: float | None = None,
) -> dict[str, Any]: ...


@must_await
async def until(
    client: Client,
    kind: Kind,
    key: Key | str,
    predicate: Callable[[Any], object],
    timeout: float | None = None,
) -> Any:
    """Return the object once it exists and `predicate(obj)` is true, or raise `WaitTimeout`.

    The error says why the object is not ready, if it is not.
    """
    following = _Following(client, kind, as_key(key, client.namespace), "to meet the condition")
    async with following.within(timeout), following.open():
        while True:
            if (obj := await following.next()) is not None:
                following.verdict = await call(predicate, obj)
                if following.verdict:
                    return obj


def _following_to_its_end(client: Client, obj: Any) -> tuple[_Following, Key]:
    key = Key.of(obj)
    key = as_key(key if key.namespace else key.name, client.namespace)
    return _Following(client, kind_of(obj), key, _DELETED, obj), key


@must_await
async def until_deleted(
    client: Client,
    obj: T,
    on_sync: Callable[[T | None], object | Awaitable[object]] | None = None,
    on_change: Callable[[T], object | Awaitable[object]] | None = None,
    timeout: float | None = None,
) -> T:
    """Wait until the object with the UID of `obj` is gone, and return its last state seen.

    `on_sync(obj_or_none)` runs once the watch is open, and a true result ends the wait.
    `on_change(obj)` runs for each later state. Both may be async.

    Callbacks see each state in turn, except those that passed during a relist, and the oldest when
    they fall more than 256 behind. The same holds for the predicate of `until`.
    """
    following, _ = _following_to_its_end(client, obj)
    async with following.within(timeout), following.open():
        current = await following.next()
        if not (on_sync is not None and await call(on_sync, current)) and current is not None:
            following.uid = metadata_of(current).uid
            await following.until_gone(on_change)
    last: T = following.last
    return last


@must_await
async def delete_and_wait(
    client: Client,
    obj: T,
    on_change: Callable[[T], object | Awaitable[object]] | None = None,
    timeout: float | None = None,
) -> T:
    """Delete `obj` and its dependents, wait until it is gone, and return its last state seen.

    A successor with the same name is left alone. `timeout` starts after the delete.
    """
    following, key = _following_to_its_end(client, obj)
    async with following.open():
        if (current := await following.next()) is not None:
            following.uid = metadata_of(current).uid
            # A conflict means that the object was replaced, so the watch will show ours deleted.
            with suppress(Conflict):
                await client.delete(kind_of(obj), key, uid=following.uid, propagation="Foreground")
            async with following.within(timeout):
                await following.until_gone(on_change)
    last: T = following.last
    return last
