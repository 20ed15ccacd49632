"""One collector for each owner. Calls for one owner take turns; different owners never wait."""

import asyncio
import builtins
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self, TypeVar, overload
from weakref import WeakValueDictionary

from controllerkit._tasks import Supervisor, finish
from controllerkit.inventory._collector import Collector, OwnerId, identify
from controllerkit.inventory._fleet import Found, query_all
from controllerkit.inventory._where import Predicate
from controllerkit.objects import GVK, Kind, ListOptions

T = TypeVar("T")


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
        self._holders: Supervisor[OwnerId] = Supervisor()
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
        """The owner's collector, if one has started."""
        return self._collectors.get(identify(owner))

    def list(self) -> builtins.list[Collector]:
        """Every collector that has started, by name."""
        return sorted(self._collectors.values(), key=lambda collector: collector.name)

    async def add(self, collector: Collector) -> None:
        """Start `collector`. `ValueError` if its owner has one. A failed start adds nothing."""
        async with self._locked(_owner_of(collector)) as owner:
            if owner in self._collectors:
                raise ValueError(f"{collector.name} already has a collector; use replace")
            await self._start(owner, collector)

    async def replace(self, collector: Collector) -> Collector | None:
        """Shut the owner's collector down and return it, after starting `collector` instead."""
        async with self._locked(_owner_of(collector)) as owner:
            previous = await self._stop(owner)
            await self._start(owner, collector)
            return previous

    async def delete(self, owner: Any, *, remove_files: bool = False) -> Collector | None:
        """Shut the owner's collector down and return it. Its file stays, unless `remove_files`.

        A file that holds another source's rows is not removed: that raises `InventoryError`.
        """
        async with self._locked(owner) as identity:
            previous = await self._stop(identity)
            if previous is not None and remove_files:
                await previous._remove_files()
            return previous

    @overload
    async def query(
        self, kind: type[T], options: ListOptions | None = None, *, where: Predicate | None = None
    ) -> builtins.list[Found[T]]: ...
    @overload
    async def query(
        self, kind: GVK | str, options: ListOptions | None = None, *, where: Predicate | None = None
    ) -> builtins.list[Found[dict[str, Any]]]: ...
    async def query(
        self, kind: Kind, options: ListOptions | None = None, *, where: Predicate | None = None
    ) -> builtins.list[Found[Any]]:
        """The matching objects of every collector, as rows with `owner`, `object` and `has_parity`.

        Rows are ordered by collector and key, and `options.limit` counts all of them. A collector
        that has never stored this kind adds none; if that is true of all, its error is raised.
        """
        if not self._open:
            raise RuntimeError(f"{self.name} is not open; enter it, or give it to a Manager")
        return await query_all(self.list(), kind, options, where)

    @asynccontextmanager
    async def _locked(self, owner: Any) -> AsyncIterator[OwnerId]:
        identity = identify(owner)
        # The lock lives only as long as some call holds it or waits for it.
        lock = self._locks.setdefault(identity, asyncio.Lock())
        async with lock:
            yield identity

    async def _start(self, owner: OwnerId, collector: Collector) -> None:
        if not self._open:
            raise RuntimeError(f"{self.name} is not open; enter it, or give it to a Manager")
        started: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        holder: asyncio.Future[Any] = self._holders.spawn(owner, self._hold(collector, started))
        try:
            await asyncio.wait([started, holder], return_when=asyncio.FIRST_COMPLETED)
            if started.done() and (error := started.result()):
                raise error
            if holder.done() or not self._open:
                raise RuntimeError(f"{collector.name} was stopped while it was starting")
        except BaseException:
            started.cancel()
            await self._holders.stop(owner)
            raise
        self._collectors[owner] = collector

    async def _stop(self, owner: OwnerId) -> Collector | None:
        if (previous := self._collectors.get(owner)) is not None:
            previous._refuse_from_collect()
            del self._collectors[owner]
        await self._holders.stop(owner)
        return previous

    async def _hold(self, collector: Collector, started: asyncio.Future[Exception | None]) -> None:
        """A collector's whole life, in one task. The supervisor logs a shutdown that fails."""
        try:
            await collector.start()
        except Exception as error:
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


def _owner_of(collector: Collector) -> Any:
    if not isinstance(collector, Collector):
        raise TypeError(f"a Container takes a Collector, not {type(collector).__name__}")
    return collector.owner
