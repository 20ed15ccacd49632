"""What a reader of the file knows of its parity."""

import asyncio
import contextlib
import sqlite3

import pytest

from controllerkit.inventory import Database, InventoryError, PollingCollector
from tests.inventory.support import Manual, sql
from tests.support import eventually


async def test_a_reader_sees_parity_come_and_go(source, path):
    await source.wait_for_parity()
    async with Database(path) as db:

        async def says(reason):
            return (await db.parity()).reason == reason

        assert (first := await db.parity())
        source.set_parity(False, "the link is down")
        assert not await source.db.parity()
        await eventually(lambda: says("the link is down"))
        source.set_parity(True)
        await eventually(lambda: says(""))
        await source.shutdown()
        last = await db.parity()
        assert not last and last.as_of > first.as_of


async def test_the_record_is_renewed_and_runs_out_if_it_is_not(path, timings):
    async with Manual("a", path) as collector, Database(path) as db:
        await collector.wait_for_parity()
        sql(path, "UPDATE meta SET value = value - 20 WHERE name = 'parity at'")
        assert "stopped responding" in (await db.parity()).reason
    timings(parity_renewal=0.01)
    async with Manual("a", path) as collector, Database(path) as db:
        await collector.wait_for_parity()
        sql(path, "UPDATE meta SET value = value - 20 WHERE name = 'parity at'")
        await eventually(db.parity)


async def test_a_writer_that_records_no_parity_is_not_trusted_and_still_excluded(source, path):
    """It takes the lock as release 0.2 does, and leaves the rows of `meta` that it finds."""

    def lock():
        return contextlib.closing(sqlite3.connect(f"{path}-lock", timeout=0, isolation_level=None))

    await source.wait_for_parity()
    with lock() as earlier, pytest.raises(sqlite3.OperationalError, match="locked"):
        earlier.executescript("PRAGMA journal_mode = MEMORY; BEGIN IMMEDIATE")
    await source.shutdown()
    sql(path, "DELETE FROM meta WHERE name = 'parity lost'")
    with lock() as earlier:
        earlier.executescript("PRAGMA journal_mode = MEMORY; BEGIN IMMEDIATE")
        async with Database(path) as db:
            assert not await db.parity()
        with pytest.raises(InventoryError, match="another collector is writing"):
            await source.start()
    assert sql(path, "PRAGMA user_version") == [(1,)]


async def test_a_reader_tells_a_source_that_was_never_read_from_an_empty_one(path):
    answer = asyncio.Event()

    async def fetch():
        await answer.wait()
        return []

    async with PollingCollector("a", fetch, path) as collector, Database(path) as db:
        with pytest.raises(InventoryError, match="has not collected"):
            await db.list("vm")
        answer.set()
        await collector.wait_for_parity(30)
        assert await db.list("vm") == []
