"""The file: its format, its connections, its one writer, and what can go wrong with it.

A file is judged before anything is written to it or beside it, so one that is refused stays as
it was. Only SQLite opens a file that exists: closing any other descriptor of it would drop the
POSIX locks of every connection in this process.
"""

import os
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import aiosqlite

from controllerkit._tasks import finish
from controllerkit.errors import Error

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"ckiv")
KUBERNETES = "kubernetes"  # The `source` of a cluster's mirror.
# `meta` has a row named `unlisted <kind>` until that kind's first listing commits.
UNLISTED = "unlisted "
# Rows of `meta`: the Unix time of the last parity, and why there is none now.
PARITY_AT, PARITY_LOST = "parity at", "parity lost"
_READER_SECONDS = 0.2  # How long a writer waits for `has_writer` to let go of the lock.

# Released files must open for ever. docs/compatibility.md says what may change within a version.
# `body` comes last, so that reading the other columns never follows a large object's pages.
_SCHEMA = f"""
PRAGMA page_size = 16384;
BEGIN IMMEDIATE;
CREATE TABLE meta (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
) WITHOUT ROWID;
CREATE TABLE kinds (
    kind TEXT PRIMARY KEY,
    names TEXT NOT NULL DEFAULT '[]',
    namespaced INTEGER NOT NULL DEFAULT 1,
    selection TEXT,
    version TEXT
) WITHOUT ROWID;
CREATE TABLE objects (
    id INTEGER PRIMARY KEY,
    kind TEXT NOT NULL,
    namespace TEXT NOT NULL,
    name TEXT NOT NULL,
    uid TEXT NOT NULL,
    labels TEXT NOT NULL,
    body TEXT NOT NULL
);
CREATE UNIQUE INDEX objects_by_key ON objects (kind, namespace, name);
CREATE TABLE labels (
    kind TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    object INTEGER NOT NULL,
    PRIMARY KEY (kind, key, value, object)
) WITHOUT ROWID;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""

_CAUSES = {
    sqlite3.SQLITE_FULL: "the disk is full; free some space there or in the temporary folder",
    sqlite3.SQLITE_IOERR: "the disk failed, or is full or past a quota",
    sqlite3.SQLITE_NOTADB: "it is not a database; choose another file",
    sqlite3.SQLITE_CORRUPT: "it is damaged; move it away to collect afresh",
    sqlite3.SQLITE_READONLY: "the file or its folder is read-only",
    sqlite3.SQLITE_CANTOPEN: "the file, its folder or the temporary folder is not writable",
    sqlite3.SQLITE_BUSY: "another program holds a lock on it",
}


class InventoryError(Error):
    """An inventory's file cannot be used. What it held is as it was."""


class NotCollected(InventoryError):
    """The source has never been listed, so an empty result would be misleading."""


class NotMirrored(NotCollected):
    """The query asks for objects that the collector's options leave out."""


def unusable(path: Path, cause: str) -> InventoryError:
    return InventoryError(f"cannot use the inventory {path}: {cause}")


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn what SQLite and the system report into an error that names the file and the cause."""
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        raise unusable(path, _CAUSES.get(code, str(error))) from None
    except OSError as error:
        raise unusable(path, error.strerror or str(error)) from None


class Connection:
    """One connection. Each call is one trip to its thread, and gives only a few rows.

    SQLite gives up the GIL for each row, and a busy event loop takes 5 ms to hand it back. So
    many rows always travel as one JSON value or blob.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._db = aiosqlite.connect(f"{path.as_uri()}?mode=rw", uri=True, isolation_level=None)

    async def open(self, script: str) -> None:
        """Connect and run `script`. If this fails or is cancelled, nothing stays open."""
        try:
            with explained(self.path):
                await finish(self._connect())
            await self.script(script)
        except BaseException:
            await self.close()
            raise

    async def _connect(self) -> None:
        await self._db

    async def close(self) -> None:
        await finish(self._db.close())

    async def interrupt(self) -> None:
        await self._db.interrupt()

    async def script(self, sql: str) -> None:
        with explained(self.path):
            await self._db.executescript(sql)

    async def run(self, sql: str, values: Mapping[str, Any] | None = None, /, **named: Any) -> Any:
        """Run one statement, and return its rows."""
        with explained(self.path):
            return await self._db.execute_fetchall(sql, values or named)

    async def value(
        self, sql: str, values: Mapping[str, Any] | None = None, /, **named: Any
    ) -> Any:
        """The first column of the first row, or `None`."""
        rows = await self.run(sql, values, **named)
        return rows[0][0] if rows else None

    @asynccontextmanager
    async def transaction(self, mode: str = "DEFERRED") -> AsyncIterator[None]:
        """All or nothing. A cancellation that comes during the commit leaves it done."""
        try:
            await self.run(f"BEGIN {mode}")
            yield
            await self.run("COMMIT")
        except BaseException:
            # The first error is the one that names the cause.
            with suppress(sqlite3.Error):
                await finish(self._db.rollback())
            raise


async def open_reader(path: Path) -> Connection:
    reader = Connection(path)
    await reader.open("PRAGMA query_only = ON")
    return reader


async def holds_inventory(path: Path) -> bool:
    """True for an inventory that this release understands, false for nothing yet, else an error."""
    with explained(path):
        if not path.exists():
            return False
        if not path.is_file():
            raise unusable(path, "it is not a file")
        if path.stat().st_size == 1:  # SQLite would take it for empty, and overwrite it.
            raise unusable(path, _CAUSES[sqlite3.SQLITE_NOTADB])
    reader = await open_reader(path)
    try:
        [(application, version, tables)] = await reader.run(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        )
    finally:
        await reader.close()
    if not (application or version or tables):
        return False
    if application != APPLICATION_ID or version < 1:
        raise unusable(path, "it is another program's database; choose another file")
    if version > FORMAT:
        raise unusable(
            path,
            f"it has format version {version}, and this release reads up to version {FORMAT};"
            " upgrade controllerkit or choose another file",
        )
    return True


async def open_writer(path: Path, stack: AsyncExitStack) -> Connection:
    """Become the file's one writer until `stack` closes, and create the file if it is new."""
    await holds_inventory(path)
    await _lock(path, stack)
    exists = await holds_inventory(path)
    with explained(path):
        _create(path)
        for each in (path, Path(f"{path}-wal"), Path(f"{path}-shm")):
            with suppress(FileNotFoundError):
                if each.stat().st_mode & 0o077:
                    each.chmod(each.stat().st_mode & 0o700)
    writer = Connection(path)
    await writer.open(
        f"""
        {"" if exists else _SCHEMA}
        PRAGMA synchronous = NORMAL;
        PRAGMA journal_size_limit = 16777216;
        PRAGMA temp_store = FILE;
        PRAGMA temp.page_size = 16384;
        PRAGMA temp.auto_vacuum = FULL;
        PRAGMA main.secure_delete = ON;
        PRAGMA temp.secure_delete = OFF;
        """
    )
    stack.push_async_callback(writer.close)
    if await writer.value("PRAGMA main.journal_mode = WAL") != "wal":
        raise unusable(path, "its file system does not support SQLite's write-ahead log")
    return writer


async def remove_files(path: Path, check: Callable[[dict[str, str]], None]) -> None:
    """Delete an inventory that no one writes to. `check` is given its `meta`, and may refuse."""
    lock = Path(f"{path}-lock")
    if not await holds_inventory(path) and not (path.exists() or lock.exists()):
        return
    async with AsyncExitStack() as stack:
        await _lock(path, stack)
        if await holds_inventory(path):
            reader = await open_reader(path)
            try:
                check(dict(await reader.run("SELECT name, value FROM meta")))
            finally:
                await reader.close()
        # The database goes after its WAL files, because only it proves that they are ours.
        with explained(path):
            for each in (Path(f"{path}-wal"), Path(f"{path}-shm"), path, lock):
                each.unlink(missing_ok=True)


def has_writer(path: Path) -> bool:
    """Whether a writer that records parity holds the lock. Earlier ones let others read it."""
    try:
        name = f"{Path(f'{path}-lock').as_uri()}?mode=ro"
        with closing(sqlite3.connect(name, timeout=0, uri=True)) as lock:
            lock.execute("SELECT 1 FROM sqlite_master")
    except sqlite3.Error as error:
        return error.sqlite_errorcode == sqlite3.SQLITE_BUSY
    return False


def _create(path: Path) -> None:
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


async def _lock(path: Path, stack: AsyncExitStack) -> None:
    """Take the writer's lock: an open transaction on an empty SQLite file.

    The lock ends with the process, and also excludes other writers in this process. Only its holder
    may remove the lock file, and whoever locks it checks that it is still there. Otherwise two
    writers could lock two different files.
    """
    name = Path(f"{path}-lock")
    with explained(path):
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            _create(name)
        except PermissionError:
            raise unusable(path, "its folder is read-only") from None
        before = name.stat()
        lock = sqlite3.connect(
            name, timeout=_READER_SECONDS, isolation_level=None, check_same_thread=False
        )
        stack.callback(lock.close)
        try:
            lock.executescript("PRAGMA journal_mode = MEMORY; BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise unusable(path, "another collector is writing to it") from None
            raise
        if not os.path.samestat(before, name.stat()):
            raise unusable(path, "it was removed while it was being opened")
