"""A snapshot of one kind, and then every change that commits, in order.

The snapshot is taken in the transaction that subscribes, so nothing falls between the two. What
a reader has yet to take waits on disk: it is not lost, fills no memory and holds up no writer.
"""

import asyncio
import json
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple, Self

from controllerkit._tasks import finish
from controllerkit.errors import DecodeError
from controllerkit.inventory._catalog import as_gvk, find, unreadable
from controllerkit.inventory._sqlite_file import InventoryError
from controllerkit.inventory._writer import SNAPSHOT, Store, begin_stream
from controllerkit.objects import Key, Kind
from controllerkit.watch import Change, ChangeType

TAKE = 200


class _State(NamedTuple):
    key: Key
    body: bytes


class _Origin:
    """Makes the `Change` objects of one stored kind, and decodes their objects."""

    resource = None

    def __init__(self, name: str, decode: Callable[[bytes], Any]) -> None:
        self.name = name
        self._gvk = as_gvk(name)
        self._decode = decode

    def change(self, head: list[str], body: bytes, previous: bytes) -> Change[Any]:
        type_, namespace, name = head
        key = Key(namespace, name)
        if type_ == ChangeType.DELETE:
            return Change(self, self._gvk, _State(key, body), None, initial=False)
        old = _State(key, previous) if previous else None
        return Change(self, self._gvk, old, _State(key, body), initial=type_ == SNAPSHOT)

    def decode(self, kind: Kind, state: _State) -> Any:
        try:
            return self._decode(state.body)
        except DecodeError as error:
            raise unreadable(self.name, state.key, error) from None


class Changes:
    """What `Database.changes` returns. Enter it, then iterate; several tasks may share it."""

    def __init__(
        self, store: Store, kind: Kind, expected: Collection[str], decode: Callable[[bytes], Any]
    ) -> None:
        self._store = store
        self._kind = kind
        self._expected = expected
        self._decode = decode
        self._id = 0
        self._snapshot_size = 0
        self._taken: deque[Change[Any]] = deque()
        self._changed = asyncio.Event()
        self._open = False

    async def __aenter__(self) -> Self:
        if self._id:
            raise RuntimeError("a stream is entered only once; call changes() again")
        self._id = next(self._store.ids)
        try:
            async with self._store.scratch() as db:
                kind = (await find(db, self._kind, self._expected)).kind
                self._snapshot_size = await begin_stream(db, self._id, kind)
        except BaseException:
            await self.__aexit__()
            raise
        self._open = True
        self._store.listeners.add(self._changed.set)
        self._changed.set()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open = False
        self._taken.clear()
        self._store.listeners.discard(self._changed.set)
        self._changed.set()
        await finish(self._unsubscribe())

    def __aiter__(self) -> Self:
        if not self._id:
            raise RuntimeError("enter the stream first: async with db.changes(kind) as stream")
        return self

    async def __anext__(self) -> Change[Any]:
        while self._open and not self._taken:
            await self._changed.wait()
            # Taking removes rows from the backlog, so it must not be interrupted halfway.
            await finish(self._take())
        if not self._open:
            raise StopAsyncIteration
        return self._taken.popleft()

    async def _take(self) -> None:
        if not self._open:
            return
        async with self._store.scratch() as db:
            if self._taken:  # Another consumer was faster.
                return
            [(kind, last, heads, bodies)] = await db.run(
                f"""
                SELECT (SELECT kind FROM streams WHERE id = :id), max(id),
                    json_group_array(json_array(type, namespace, name)),
                    CAST(group_concat(body || char(30) || coalesce(previous, ''), char(30)) AS BLOB)
                FROM (SELECT * FROM backlog WHERE stream = :id ORDER BY id LIMIT {TAKE})
                """,
                id=self._id,
            )
            if last is None:
                # No write can commit while we hold the store's lock, so no change is missed.
                if self._open and not self._store.closed:
                    self._changed.clear()
                return
            await db.run(
                "DELETE FROM backlog WHERE stream = :id AND id <= :last", id=self._id, last=last
            )
        origin, states = _Origin(kind, self._decode), iter(bodies.split(b"\x1e"))
        self._taken.extend(
            origin.change(head, next(states), next(states)) for head in json.loads(heads)
        )

    async def _unsubscribe(self) -> None:
        with suppress(InventoryError):  # Closing the writer has removed both tables.
            async with self._store.scratch() as db:
                await db.run("DELETE FROM streams WHERE id = :id", id=self._id)
                await db.run("DELETE FROM backlog WHERE stream = :id", id=self._id)
