"""Every write to the file. A version commits with its rows, and an equal row is not rewritten.

What only a running writer needs (unfinished listings, what streams have yet to read, and the
triggers that do the bookkeeping) lives in SQLite's temporary database. That is on disk, commits
and rolls back with the file, and is no part of the file's format.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

import msgspec

from controllerkit.errors import DecodeError
from controllerkit.inventory._sqlite_file import UNLISTED, Connection, InventoryError, unusable
from controllerkit.objects import Key

BATCH = 500
SNAPSHOT = "SNAPSHOT"  # The backlog type of rows that were stored before the stream began.

_INDEX = "INSERT INTO labels SELECT new.kind, key, value, new.id FROM json_each(new.labels);"
_UNINDEX = """
    DELETE FROM labels WHERE kind = old.kind AND object = old.id
        AND (key, value) IN (SELECT key, value FROM json_each(old.labels));"""
_NOTIFY = """
    INSERT INTO backlog (stream, type, namespace, name, body, previous)
        SELECT id, '{0}', {1}.namespace, {1}.name, {1}.body, {2}
        FROM streams WHERE kind = {1}.kind;"""

_SESSION = f"""
CREATE TEMP TABLE streams (id INTEGER PRIMARY KEY, kind TEXT);
CREATE TEMP TABLE backlog (
    id INTEGER PRIMARY KEY, stream INTEGER, type, namespace, name, body, previous
);
CREATE INDEX temp.backlog_by_stream ON backlog (stream);

CREATE TEMP TRIGGER added AFTER INSERT ON main.objects
    BEGIN {_INDEX} {_NOTIFY.format("ADD", "new", "NULL")} END;
CREATE TEMP TRIGGER updated AFTER UPDATE ON main.objects
    BEGIN {_NOTIFY.format("UPDATE", "new", "old.body")} END;
CREATE TEMP TRIGGER relabelled AFTER UPDATE ON main.objects WHEN old.labels != new.labels
    BEGIN {_UNINDEX} {_INDEX} END;
CREATE TEMP TRIGGER deleted AFTER DELETE ON main.objects
    BEGIN {_UNINDEX} {_NOTIFY.format("DELETE", "old", "NULL")} END;

-- Inserting here applies puts and deletes (no body) in their order, in one statement.
CREATE TEMP VIEW incoming AS SELECT kind, namespace, name, uid, labels, body FROM main.objects;
CREATE TEMP TRIGGER applied INSTEAD OF INSERT ON incoming BEGIN
    DELETE FROM objects WHERE (kind, namespace, name) = (new.kind, new.namespace, new.name)
        AND (new.body IS NULL OR uid != new.uid);
    SELECT RAISE(IGNORE) WHERE new.body IS NULL;
    INSERT INTO objects (kind, namespace, name, uid, labels, body)
        VALUES (new.kind, new.namespace, new.name, new.uid, new.labels, new.body)
        ON CONFLICT (kind, namespace, name) DO UPDATE
        SET labels = excluded.labels, body = excluded.body
        WHERE labels != excluded.labels OR body != excluded.body;
END;
"""

# Bodies travel as one blob that SQLite only slices, so it parses and re-encodes none of them.
_ROWS = """
    SELECT json_extract(value, '$[0]') AS kind, json_extract(value, '$[1]') AS namespace,
        json_extract(value, '$[2]') AS name, json_extract(value, '$[3]') AS uid,
        json_extract(value, '$[4]') AS labels,
        CAST(substr(:bodies, json_extract(value, '$[5]'), json_extract(value, '$[6]')) AS TEXT)
            AS body
    FROM json_each(:heads)"""


class Row(NamedTuple):
    """An object to store or, without a body, to delete."""

    kind: str
    namespace: str
    name: str
    uid: str = ""
    labels: Mapping[str, str] = {}
    body: bytes | None = None


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _packed(rows: Sequence[Row]) -> dict[str, object]:
    heads, bodies, offset = [], [], 1
    for kind, namespace, name, uid, labels, body in rows:
        heads.append((kind, namespace, name, uid, labels, offset, body and len(body)))
        if body:
            bodies.append(body)
            offset += len(body)
    return {"heads": as_json(heads), "bodies": b"".join(bodies)}


class Store:
    """The writer's connection, used by one transaction at a time.

    In each method `kind=None` stands for the whole file, whose version is kept in `meta`.
    """

    def __init__(self, connection: Connection) -> None:
        self.path = connection.path
        self.ids = itertools.count(1)
        self.listeners: set[Callable[[], None]] = set()
        self.closed = False
        self._db = connection
        self._lock = asyncio.Lock()

    async def open(self) -> None:
        await self._db.script(_SESSION)

    async def close(self) -> None:
        """Refuse new transactions, and wait for the running one."""
        self.closed = True
        self._wake()
        async with self._lock:
            pass

    @asynccontextmanager
    async def scratch(self, mode: str = "DEFERRED") -> AsyncIterator[Connection]:
        """A transaction that changes only the temporary database."""
        async with self._lock:
            if self.closed:
                raise unusable(self.path, "its collector has been shut down")
            async with self._db.transaction(mode):
                yield self._db

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[Connection]:
        try:
            async with self.scratch("IMMEDIATE") as db:
                yield db
        finally:
            self._wake()  # Also after a cancellation, which may have come too late to undo it.

    def _wake(self) -> None:
        for listener in self.listeners:
            listener()

    async def meta(self) -> dict[str, str]:
        async with self.scratch() as db:
            return dict(await db.run("SELECT name, value FROM meta"))

    async def claim(self, meta: Mapping[str, str | None], *, clear: bool) -> None:
        """Record whose file this is. `clear` first removes all that another source left."""
        async with self.writing() as db:
            if clear:
                for table in ("objects", "kinds", "meta"):
                    await db.run(f"DELETE FROM {table}")
            for name, value in meta.items():
                await _set_meta(db, name, value)

    async def declare(
        self, kind: str, names: Iterable[str], namespaced: bool, selection: str
    ) -> str | None:
        """Record a kind, and return the version to resume from if its selection is unchanged."""
        known = as_json(sorted(set(names)))
        async with self.writing() as db:
            if not await db.value("SELECT 1 FROM kinds WHERE kind = :kind", kind=kind):
                await _set_meta(db, UNLISTED + kind, "")
            await db.run(
                """
                INSERT INTO kinds (kind, names, namespaced, selection)
                VALUES (:kind, :names, :namespaced, :selection)
                ON CONFLICT (kind) DO UPDATE
                SET names = :names, namespaced = :namespaced, selection = :selection,
                    version = CASE WHEN selection IS :selection THEN version END
                """,
                kind=kind,
                names=known,
                namespaced=namespaced,
                selection=selection,
            )
            # A stream may have been opened on "pods" before discovery said what that means.
            for (stream,) in await db.run(
                "SELECT id FROM streams"
                " WHERE lower(kind) IN (SELECT lower(value) FROM json_each(:names))"
                " AND kind NOT IN (SELECT kind FROM kinds)",
                names=known,
            ):
                await begin_stream(db, stream, kind)
            version: str | None = await db.value(
                "SELECT version FROM kinds WHERE kind = :kind", kind=kind
            )
        return version

    async def retain(self, kinds: Sequence[str]) -> None:
        """Remove every other kind."""
        others = "SELECT kind FROM kinds EXCEPT SELECT value FROM json_each(:kinds)"
        async with self.writing() as db:
            for (kind,) in await db.run(others, kinds=as_json(kinds)):
                await _set_meta(db, UNLISTED + kind, None)
            for table in ("objects", "kinds"):
                await db.run(f"DELETE FROM {table} WHERE kind IN ({others})", kinds=as_json(kinds))

    async def forget_versions(self) -> None:
        async with self.writing() as db:
            await db.run("UPDATE kinds SET version = NULL")
            await _set_meta(db, "version", None)

    async def apply(self, kind: str | None, rows: Sequence[Row], version: str | None) -> None:
        """Store and delete these rows, in order, and move the version: all or nothing."""
        async with self.writing() as db:
            for start in range(0, len(rows), BATCH):
                await db.run(f"INSERT INTO incoming {_ROWS}", _packed(rows[start : start + BATCH]))
            if kind is None:
                await db.run(
                    "INSERT OR IGNORE INTO kinds (kind) SELECT value FROM json_each(:kinds)",
                    kinds=as_json({row.kind for row in rows if row.body}),
                )
            await _set_version(db, kind, version)


class Listing:
    """All that a source holds of one kind, or of every kind. Nobody sees it before `commit`.

    It is gathered beside the file, so a slow listing holds no lock and delays no other kind.
    Of a row that the file already has, the body is not kept, unless another write changes that
    row meanwhile. Only a listing of every kind can meet such a write.
    """

    def __init__(self, store: Store, kind: str | None) -> None:
        self.count = 0
        self._store = store
        self._kind = kind
        self._name = f"listing_{next(store.ids)}"
        self._guarded = ("UPDATE", "DELETE") if kind is None else ()

    async def begin(self) -> None:
        """Start, or start again."""
        self.count = 0
        async with self._store.scratch() as db:
            await self._drop(db)
            await db.run(
                f"CREATE TEMP TABLE {self._name}"
                " (kind TEXT, namespace TEXT, name TEXT, uid TEXT, labels TEXT, body TEXT)"
            )
            await db.run(
                f"CREATE INDEX temp.{self._name}_by_key ON {self._name} (kind, namespace, name)"
            )
            for verb in self._guarded:
                await db.run(
                    f"""
                    CREATE TEMP TRIGGER {self._name}_{verb} AFTER {verb} ON main.objects BEGIN
                        UPDATE {self._name} SET body = old.body WHERE body IS NULL
                            AND (kind, namespace, name) = (old.kind, old.namespace, old.name);
                    END
                    """
                )

    async def add(self, rows: Sequence[Row]) -> None:
        async with self._store.scratch() as db:
            await db.run(
                f"""
                INSERT INTO {self._name}
                SELECT kind, namespace, name, uid, labels, CASE WHEN NOT EXISTS (
                    SELECT 1 FROM objects AS old
                    WHERE (old.kind, old.namespace, old.name) = (new.kind, new.namespace, new.name)
                        AND (old.uid, old.labels, old.body) = (new.uid, new.labels, new.body)
                ) THEN body END FROM ({_ROWS}) AS new
                """,
                _packed(rows),
            )
        self.count += len(rows)

    async def commit(self, version: str | None) -> None:
        """Make the file equal to the listing, in one transaction."""
        name, kind = self._name, self._kind
        async with self._store.writing() as db:
            await self._unguard(db)
            for twice, *key in await db.run(
                f"SELECT kind, namespace, name FROM {name}"
                " GROUP BY kind, namespace, name HAVING count(*) > 1 LIMIT 1"
            ):
                raise DecodeError(f"the source gave {twice} {Key(*key)} twice; nothing was changed")
            await db.run(
                f"""
                DELETE FROM objects WHERE {"" if kind is None else "kind = :kind AND"} NOT EXISTS (
                    SELECT 1 FROM {name} AS new WHERE (new.kind, new.namespace, new.name)
                        = (objects.kind, objects.namespace, objects.name))
                """,
                kind=kind,
            )
            # SQLite copies a statement's rows before it fires triggers. This many stay in memory.
            for start in range(0, self.count, BATCH):
                await db.run(
                    f"INSERT INTO incoming SELECT * FROM {name}"
                    f" WHERE rowid > :start AND rowid <= :start + {BATCH} AND body IS NOT NULL",
                    start=start,
                )
            if kind is None:
                await db.run(f"INSERT OR IGNORE INTO kinds (kind) SELECT DISTINCT kind FROM {name}")
            else:
                await _set_meta(db, UNLISTED + kind, None)
            await _set_version(db, kind, version)

    async def discard(self) -> None:
        """Drop the listing's temporary table."""
        try:
            async with self._store.scratch() as db:
                await self._drop(db)
        except InventoryError:
            return  # The table goes with the connection, and the first error says more.

    async def _drop(self, db: Connection) -> None:
        await self._unguard(db)
        await db.run(f"DROP TABLE IF EXISTS temp.{self._name}")

    async def _unguard(self, db: Connection) -> None:
        for verb in self._guarded:
            await db.run(f"DROP TRIGGER IF EXISTS temp.{self._name}_{verb}")


async def begin_stream(db: Connection, stream: int, kind: str) -> int:
    """Subscribe a stream to a kind, and put what is stored in its backlog. Return how much."""
    await db.run("INSERT OR REPLACE INTO streams VALUES (:id, :kind)", id=stream, kind=kind)
    await db.run(
        "INSERT INTO backlog (stream, type, namespace, name, body)"
        f" SELECT :id, '{SNAPSHOT}', namespace, name, body FROM objects"
        " WHERE kind = :kind ORDER BY namespace, name",
        id=stream,
        kind=kind,
    )
    size: int = await db.value("SELECT changes()")
    return size


async def _set_version(db: Connection, kind: str | None, version: str | None) -> None:
    if kind is None:
        await _set_meta(db, "version", version)
    else:
        await db.run(
            "UPDATE kinds SET version = :version WHERE kind = :kind", kind=kind, version=version
        )


async def _set_meta(db: Connection, name: str, value: str | None) -> None:
    if value is None:
        await db.run("DELETE FROM meta WHERE name = :name", name=name)
    else:
        await db.run(
            "INSERT INTO meta VALUES (:name, :value)"
            " ON CONFLICT (name) DO UPDATE SET value = :value",
            name=name,
            value=value,
        )
