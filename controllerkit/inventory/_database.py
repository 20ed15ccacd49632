"""Queries. Each sees one committed state, and neither waits for a write nor delays one."""

import asyncio
import builtins
import os
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, Self, TypeVar, overload

from controllerkit._tasks import finish
from controllerkit.client import Page
from controllerkit.errors import DecodeError
from controllerkit.inventory._catalog import Stored, decoder_for, find, unreadable
from controllerkit.inventory._changes import Changes
from controllerkit.inventory._parity import Parity, ParityRecord, parity_in
from controllerkit.inventory._query import Query
from controllerkit.inventory._sqlite_file import (
    Connection,
    NotCollected,
    has_writer,
    holds_inventory,
    open_reader,
    open_writer,
    remove_files,
    unusable,
)
from controllerkit.inventory._where import Predicate
from controllerkit.inventory._writer import BATCH, Store, as_json
from controllerkit.objects import GVK, Key, Kind, ListOptions, refuse_blank_namespace
from controllerkit.watch import check_field_selector, shapes_at

T = TypeVar("T")
_READERS = 4
_NOT_OPEN = "it is not open; start its collector, or use `async with Database(path)`"


class Database:
    """An inventory's file. A collector's `db` is open while the collector runs.

    `async with Database(path) as db` opens a file by itself, for queries only, whether or not
    some process is writing to it. A class as the kind gives instances; anything else gives dicts.

    A kind that a cluster's file does not hold raises `KindNotServed`. One that has never been
    listed raises `InventoryError`, as does a kind of another source that has given no record and
    has not yet had parity, and a query for what the collector's `options` leave out. An object that
    does not fit its class raises `DecodeError` with its key.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError("an inventory needs the path of a file")
        self.path = Path(os.path.realpath(path))
        self._open = False
        self._store: Store | None = None
        self._expected: Collection[str] = ()
        self._record: ParityRecord | None = None  # That of the collector that runs.
        self._never_had_parity: bool | None = None  # Only a collector knows more than the file.
        self._idle: builtins.list[Connection] = []
        self._permits = asyncio.Semaphore(_READERS)

    async def __aenter__(self) -> Self:
        if self._open:
            raise RuntimeError(f"{self.path} is already open")
        if not await holds_inventory(self.path):
            raise unusable(self.path, "it does not exist, or is empty")
        self._open = True
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open = False
        await finish(self._close_readers())

    async def kinds(self) -> builtins.list[str]:
        """The kinds that the file holds."""
        async with self._reading() as db:
            return [kind for (kind,) in await db.run("SELECT kind FROM kinds ORDER BY kind")]

    async def parity(self) -> Parity:
        """Whether the file is equal to its source now, also if another process writes it.

        That a collector is frozen, or can no longer write, shows within 15 seconds.
        """
        if self._record is not None:
            await self._record.flush()
        async with self._reading() as db:
            meta = dict(await db.run("SELECT name, value FROM meta"))
        return parity_in(meta, has_writer=has_writer(self.path))

    @overload
    async def get(self, kind: type[T], key: Key | str) -> T | None: ...
    @overload
    async def get(self, kind: GVK | str, key: Key | str) -> dict[str, Any] | None: ...
    async def get(self, kind: Kind, key: Key | str) -> Any:
        """The object, or `None`. A `str` is only a name, in the collector's default namespace."""
        return await self._get(kind, key, decoder_for(kind))

    @overload
    async def list(
        self,
        kind: type[T],
        options: ListOptions | None = None,
        *,
        where: Predicate | None = None,
        order_by: str | Sequence[str] = (),
    ) -> builtins.list[T]: ...
    @overload
    async def list(
        self,
        kind: GVK | str,
        options: ListOptions | None = None,
        *,
        where: Predicate | None = None,
        order_by: str | Sequence[str] = (),
    ) -> builtins.list[dict[str, Any]]: ...
    async def list(
        self,
        kind: Kind,
        options: ListOptions | None = None,
        *,
        where: Predicate | None = None,
        order_by: str | Sequence[str] = (),
    ) -> builtins.list[Any]:
        """The matching objects, at most `options.limit` of them.

        They come in the order of the `order_by` fields (`-` in front reverses one), then by key.
        Missing fields sort first. There may be up to 8 fields, and none may have `[*]`.
        """
        return (await self._page(kind, options, where, order_by, decoder_for(kind))).items

    @overload
    async def list_page(
        self,
        kind: type[T],
        options: ListOptions | None = None,
        *,
        where: Predicate | None = None,
        order_by: str | Sequence[str] = (),
    ) -> Page[T]: ...
    @overload
    async def list_page(
        self,
        kind: GVK | str,
        options: ListOptions | None = None,
        *,
        where: Predicate | None = None,
        order_by: str | Sequence[str] = (),
    ) -> Page[dict[str, Any]]: ...
    async def list_page(
        self,
        kind: Kind,
        options: ListOptions | None = None,
        *,
        where: Predicate | None = None,
        order_by: str | Sequence[str] = (),
    ) -> Page[Any]:
        """Like `list`, with the source's version and a continue token, which never expires.

        An object that keeps its place in the order is on exactly one page, whatever else changes.
        """
        return await self._page(kind, options, where, order_by, decoder_for(kind))

    async def count(
        self, kind: Kind, options: ListOptions | None = None, *, where: Predicate | None = None
    ) -> int:
        """How many objects match, on all pages."""
        async with self._reading() as db:
            return await (await self._query(db, kind, options, where, ())).count(db)

    def changes(self, kind: Kind) -> Changes:
        """`async with db.changes(kind) as stream`: what is stored, then each change that commits.

        Iterating raises `InventoryError` once the collector has been shut down.
        """
        return self._changes(kind, decoder_for(kind))

    async def remove(self) -> None:
        """Delete the file and those beside it. It must be closed; a missing one is no error.

        Raises `InventoryError`, and deletes nothing, if it is no inventory or is being written.
        """
        await self._remove(lambda _: None)

    async def _remove(self, check: Callable[[dict[str, str]], None]) -> None:
        if self._open:
            raise unusable(self.path, "it is open; close it, or shut its collector down, first")
        await finish(remove_files(self.path, check))

    async def _open_for_writing(self, stack: AsyncExitStack) -> Store:
        if self._open:
            raise RuntimeError(f"{self.path} is already open")
        store = Store(await open_writer(self.path, stack))
        await store.open()
        self._store, self._open = store, True
        stack.push_async_callback(lambda: finish(self._close_writer(store)))
        return store

    async def _close_writer(self, store: Store) -> None:
        self._store = self._record = None
        await store.close()
        await self.__aexit__()

    async def _close_readers(self) -> None:
        for _ in range(_READERS):
            await self._permits.acquire()
        try:
            while self._idle:
                await self._idle.pop().close()
        finally:
            for _ in range(_READERS):
                self._permits.release()

    @asynccontextmanager
    async def _reading(self) -> AsyncIterator[Connection]:
        async with self._permits:
            if not self._open:
                raise unusable(self.path, _NOT_OPEN)
            db = self._idle.pop() if self._idle else await open_reader(self.path)
            try:
                await db.run("BEGIN")
                yield db
                await db.run("COMMIT")
            except BaseException:
                # A cancelled query is still running in its thread.
                await db.interrupt()
                await db.close()
                raise
            self._idle.append(db)

    def _changes(self, kind: Kind, decode: Callable[[bytes], Any]) -> Changes:
        if self._store is None:
            raise unusable(self.path, "only the db of a running collector has changes")
        return Changes(self._store, kind, self._expected, decode)

    async def _find(self, db: Connection, kind: Kind) -> Stored:
        stored = await find(db, kind, self._expected)
        known = self._never_had_parity
        never_had_parity = stored.never_had_parity if known is None else known
        if stored.unlisted or (stored.no_records and never_had_parity):
            raise NotCollected(f'the inventory {self.path} has not collected "{stored.kind}" yet')
        return stored

    async def _get(self, kind: Kind, key: Key | str, decode: Callable[[bytes], T]) -> T | None:
        if not isinstance(key, Key | str):
            raise TypeError(f"a key is a Key or a name, not {type(key).__name__}")
        async with self._reading() as db:
            stored = await self._find(db, kind)
            namespace, name = (stored.namespace, key) if isinstance(key, str) else key
            key = Key(namespace if stored.namespaced else "", name)
            if key.namespace and stored.selection is not None:
                stored.check_covers(ListOptions(key.namespace))
            body: bytes | None = await db.value(
                "SELECT CAST(body AS BLOB) FROM objects"
                " WHERE kind = :kind AND namespace = :namespace AND name = :name",
                kind=stored.kind,
                **key._asdict(),
            )
        try:
            return None if body is None else decode(body)
        except DecodeError as error:
            raise unreadable(stored.kind, key, error) from None

    async def _query(
        self,
        db: Connection,
        kind: Kind,
        options: ListOptions | None,
        where: Predicate | None,
        order_by: str | Sequence[str],
    ) -> Query:
        if not isinstance(options, ListOptions | None):
            raise TypeError(f"options is a ListOptions, not {type(options).__name__}")
        stored = await self._find(db, kind)
        options = options or ListOptions()
        if not stored.namespaced:
            options = options.replace(namespace=None)
        elif stored.selection is not None:  # Another source's records may have no namespace.
            refuse_blank_namespace(options, f'a query of "{stored.kind}"')
        stored.check_covers(options)
        query = Query(stored.kind, options, where, order_by)
        if isinstance(kind, type):  # Text reads the objects whole, so it takes any path.
            check_field_selector(kind, options)
            for steps in query.paths:
                shapes_at(kind, steps)
        return query

    async def _page(
        self,
        kind: Kind,
        options: ListOptions | None,
        where: Predicate | None,
        order_by: str | Sequence[str],
        decode: Callable[[bytes], T],
    ) -> Page[T]:
        items: builtins.list[T] = []
        async with self._reading() as db:
            query = await self._query(db, kind, options, where, order_by)
            ids, token = await query.page(db)
            for start in range(0, len(ids), BATCH):
                # JSON holds no raw control character but white space, so this one can separate.
                bodies = await db.value(
                    "SELECT CAST(group_concat(body, char(30)) AS BLOB) FROM json_each(:ids) AS each"
                    " CROSS JOIN objects ON objects.id = each.value",
                    ids=as_json(ids[start : start + BATCH]),
                )
                try:
                    for body in bodies.split(b"\x1e"):
                        items.append(decode(body))
                except DecodeError as error:
                    [key] = await db.run(
                        "SELECT namespace, name FROM objects WHERE id = :id", id=ids[len(items)]
                    )
                    raise unreadable(query.kind, Key(*key), error) from None
            version = await db.value(
                "SELECT coalesce((SELECT version FROM kinds WHERE kind = :kind),"
                " (SELECT value FROM meta WHERE name = 'version'), '')",
                kind=query.kind,
            )
        return Page(items, version, token)
