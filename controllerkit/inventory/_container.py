"""One collector for each owner. Calls for one owner take turns; different owners never wait."""

import asyncio
import builtins
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self, TypeVar, overload
from weakref import WeakValueDictionary

from controllerkit._log import log
from controllerkit._tasks import Supervisor, finish
from controllerkit._text import abridged
from controllerkit.inventory._catalog import spelling
from controllerkit.inventory._collector import Collector, OwnerId, identify, key_of
from controllerkit.inventory._fan_out import Found, query_all
from controllerkit.inventory._sqlite_file import InventoryError
from controllerkit.inventory._where import Predicate
from controllerkit.objects import GVK, Key, Kind, ListOptions

T = TypeVar("T")

_ARRIVAL_SECONDS = 5.0  # How long a query waits for a collector that is being started.
_UNREAD_SHOWN = 10


class Container:
    """Holds collectors while it is entered, and shuts them all down when it is left.

    An owner is its kind and UID or, with no UID, its kind, namespace and name. As a Manager's
    runnable, it is open on the leader for as long as the controllers run. Calls for one owner
    run in order, and never wait for another owner.
    """

    def __init__(self, name: str = "inventory") -> None:
        self.name = name
        self._open = False
        self._collectors: dict[OwnerId, Collector] = {}
        self._arriving: dict[asyncio.Future[None], Collector] = {}
        self._holders: Supervisor[tuple[OwnerId, int]] = Supervisor()
        self._locks: WeakValueDictionary[OwnerId, asyncio.Lock] = WeakValueDictionary()

    async def __aenter__(self) -> Self:
        if self._open:
            raise RuntimeError(f"{self.name} is already open")
        self._open = True
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open = False
        self._collectors.clear()
        await finish(self._holders.close())

    def get(self, owner: Any) -> Collector | None:
        """The owner's collector, if one has started. A `Key` stands for the owner that has it."""
        return self._collectors.get(self._identify(owner))

    def list(self) -> builtins.list[Collector]:
        """Every collector that has started, by name."""
        return sorted(self._collectors.values(), key=lambda collector: collector.name)

    async def add(self, collector: Collector) -> None:
        """Start `collector`. `ValueError` if its owner has one. A failed start adds nothing."""
        async with self._arrival(collector) as owner:
            if owner in self._collectors:
                raise ValueError(f"{collector.name} already has a collector; use replace")
            await self._start(owner, collector)

    async def replace(self, collector: Collector) -> Collector | None:
        """Start `collector`, and shut down and return the one that its owner had.

        If it cannot start, the error is raised and the old one goes on. Two collectors cannot share
        a file, so in that case the old one is shut down first, and then started again.
        """
        async with self._arrival(collector) as owner:
            if (previous := self._collectors.get(owner)) is None:
                await self._start(owner, collector)
                return None
            previous._refuse_from_collect()
            if previous.db.path != collector.db.path:
                await self._start(owner, collector)
                await self._holders.stop((owner, id(previous)))
                return previous
            try:
                await self._stop(owner)
                await self._start(owner, collector)
            except BaseException:
                await finish(self._restore(owner, previous))
                raise
            return previous

    async def delete(self, owner: Any, *, remove_files: bool = False) -> Collector | None:
        """Shut the owner's collector down and return it. Its file stays, unless `remove_files`.

        A `Key` stands for the owner that has it. A file that holds another source's rows is not
        removed: that raises `InventoryError`.
        """
        identity = self._identify(owner)
        async with self._lock_of(identity):
            previous = await self._stop(identity)
            if previous is not None and remove_files:
                await previous._remove_files()
            return previous

    @overload
    async def query(
        self,
        kind: type[T],
        options: ListOptions | None = None,
        *,
        where: Predicate | None = None,
        partial: bool = False,
    ) -> builtins.list[Found[T]]: ...
    @overload
    async def query(
        self,
        kind: GVK | str,
        options: ListOptions | None = None,
        *,
        where: Predicate | None = None,
        partial: bool = False,
    ) -> builtins.list[Found[dict[str, Any]]]: ...
    async def query(
        self,
        kind: Kind,
        options: ListOptions | None = None,
        *,
        where: Predicate | None = None,
        partial: bool = False,
    ) -> builtins.list[Found[Any]]:
        """The matching objects of every collector, as rows with `owner`, `object` and `has_parity`.

        Rows are ordered by collector and key, and `options.limit` counts all of them. If a
        collector has yet to read this kind, or its options leave out what is asked for, this raises
        `InventoryError`, unless `partial` allows leaving it out. One that mirrors only other kinds
        adds no rows.
        """
        self._check_open()
        patience = asyncio.get_running_loop().time() + _ARRIVAL_SECONDS
        while True:
            asked = self.list()
            rows, unread = await query_all(asked, kind, options, where)
            # Between the two halves of a `replace`, an owner has no collector.
            absent = {
                arrived: collector
                for arrived, collector in self._arriving.items()
                if identify(collector.owner) not in self._collectors
            }
            newer = [each for each in self.list() if each not in asked]
            if partial or not (unread or absent or newer):
                return rows
            left = patience - asyncio.get_running_loop().time()
            if left <= 0 or (not absent and asked == self.list()):
                raise _incomplete(kind, [*unread, *absent.values(), *newer])
            if absent:
                await asyncio.wait(absent, timeout=left)

    def _identify(self, owner: Any) -> OwnerId:
        if not isinstance(owner, Key):
            return identify(owner)
        known = (*self._collectors.values(), *self._arriving.values())
        found = {identify(each.owner) for each in known if key_of(each.owner) == owner}
        if len(found) > 1:
            which = ", ".join(sorted(map(str, found)))
            raise ValueError(f'several owners have the key "{owner}" ({which}); give the object')
        return found.pop() if found else OwnerId("", "", owner)

    def _lock_of(self, owner: OwnerId) -> asyncio.Lock:
        """The lock lives only as long as some call holds it or waits for it."""
        return self._locks.setdefault(owner, asyncio.Lock())

    @asynccontextmanager
    async def _arrival(self, collector: Collector) -> AsyncIterator[OwnerId]:
        if not isinstance(collector, Collector):
            raise TypeError(f"a Container takes a Collector, not {type(collector).__name__}")
        owner, arrived = identify(collector.owner), asyncio.get_running_loop().create_future()
        self._arriving[arrived] = collector
        try:
            async with self._lock_of(owner):
                yield owner
        finally:
            del self._arriving[arrived]
            arrived.set_result(None)

    def _check_open(self) -> None:
        if not self._open:
            raise RuntimeError(f"{self.name} is not open; enter it, or give it to a Manager")

    async def _start(self, owner: OwnerId, collector: Collector) -> None:
        self._check_open()
        started: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        key = owner, id(collector)
        holder: asyncio.Future[Any] = self._holders.spawn(key, self._hold(collector, started))
        try:
            await asyncio.wait([started, holder], return_when=asyncio.FIRST_COMPLETED)
            if started.done() and (error := started.result()):
                raise error
            if holder.done() or not self._open:
                raise RuntimeError(f"{collector.name} was stopped while it was starting")
        except BaseException:
            started.cancel()
            await self._holders.stop(key)
            raise
        self._collectors[owner] = collector

    async def _restore(self, owner: OwnerId, previous: Collector) -> None:
        try:
            if self._open:
                await self._start(owner, previous)
        except Exception as error:  # The caller gets the error of the new one.
            log.failure("cannot start the previous collector again", error, collector=previous.name)

    async def _stop(self, owner: OwnerId) -> Collector | None:
        if (previous := self._collectors.get(owner)) is not None:
            previous._refuse_from_collect()
            del self._collectors[owner]
            await self._holders.stop((owner, id(previous)))
        return previous

    async def _hold(self, collector: Collector, started: asyncio.Future[Exception | None]) -> None:
        """A collector's whole life, in one task. The supervisor logs a shutdown that fails."""
        was_running = collector._running is not None
        try:
            await collector.start()
        except Exception as error:
            if collector._running is not None and not was_running:
                await collector.shutdown()  # A subclass failed after it had taken the file.
            if started.cancelled():
                raise
            started.set_result(error)
            return
        try:
            # A start may have swallowed the cancellation that was meant to end this task.
            if self._open and not started.cancelled():
                started.set_result(None)
                await asyncio.Event().wait()
        finally:
            await collector.shutdown()


def _incomplete(kind: Kind, unread: Sequence[Collector]) -> InventoryError:
    names = abridged(
        [f"{each.name} ({each.reason or 'starting'})" for each in unread], _UNREAD_SHOWN
    )
    return InventoryError(
        f'the inventory has not collected "{spelling(kind)}" from {", ".join(names)};'
        " pass partial=True to leave out what has never been read"
    )
