import asyncio
import contextlib
import random

import pytest

from controllerkit.errors import DecodeError
from controllerkit.inventory import Database, Field, InventoryError, Record
from controllerkit.inventory._writer import BATCH
from tests.inventory.support import Manual, assert_sound, count_row_writes, ids, take, told, vm
from tests.support import eventually


async def test_a_listing_writes_only_what_differs(source):
    await source.writer.replace([vm("same", a=1, b=2), vm("edited"), vm("labelled"), vm("gone")])
    writes = count_row_writes(source.db.path)
    same = vm("same", b=2, a=1)
    await source.writer.replace(
        [vm("new"), vm("labelled", "", {"a": "b"}), vm("edited", n=1), same]
    )
    await source.writer.update([same], deleted=[("vm", "never-there")])
    assert sorted(writes()) == ["edited", "gone", "labelled", "new"]
    assert_sound(source.db.path)


async def test_a_change_does_no_more_work_in_a_larger_file(source):
    async def steps(rows):
        await source.writer.replace(
            vm(f"n{n}", "", {"all": "same", "n": str(n)}) for n in range(rows)
        )
        counted = []
        connection = source.db._store._db._db
        await connection.set_progress_handler(lambda: counted.append(1), 1)
        await source.writer.update([vm("n1", "", {"all": "other"})], deleted=[("vm", "n2")])
        await connection.set_progress_handler(None, 1)
        return len(counted)

    small = await steps(100)
    assert 0 < await steps(2000) <= small


async def test_readers_see_the_old_listing_or_the_new(source):
    async def write():
        for turn in range(1, 4):
            await source.writer.replace(vm(f"n{n + turn * 300}", turn=turn) for n in range(1200))

    await source.writer.replace(vm(f"n{n}", turn=0) for n in range(1200))
    writing = asyncio.create_task(write())
    while not writing.done():
        items = await source.db.list("vm")
        assert (len(items), len({item["turn"] for item in items})) == (1200, 1)
    await writing


async def test_a_version_commits_with_its_rows_or_not_at_all(path):
    async with Manual("cloud", path) as source:
        assert await source.writer.version() is None
        await source.writer.update([vm("a")], version="1")
        with pytest.raises(DecodeError):
            await source.writer.replace([vm("b"), vm("b")], version="2")
    async with source:
        assert (await source.writer.version(), await ids(source.db)) == ("1", ["a"])
        source._ready.clear()
        await source.reset()
        await source.wait_for_parity(30)
        assert (await source.writer.version(), await ids(source.db)) == (None, ["a"])


@pytest.mark.parametrize(
    "records",
    [
        None,
        {},
        "",
        [{"id": "no kind"}],
        [42],
        [Record("vm", "", {})],
        [Record("vm", 7, {})],
        [Record("vm", "a\0b", {})],
        [Record("vm", "\ud800", {})],
        [Record("vm", "a", [1])],
        [Record("vm", "a", {"x": object()})],
        [Record("vm", "a", {}, labels={"n": 1})],
    ],
)
async def test_what_is_not_records_changes_nothing(source, records):
    await source.writer.replace([vm("kept")])
    with pytest.raises(DecodeError):
        await source.writer.replace(records)
    assert await ids(source.db) == ["kept"]


async def test_calls_cancelled_at_any_moment_leave_whole_states(source):
    chance = random.Random(2)

    async def cancelled(work):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(chance.random() * 0.01):
                await work

    for turn in range(60):
        await asyncio.gather(
            cancelled(source.writer.replace(vm(f"n{n}", turn=turn) for n in range(50))),
            *(cancelled(source.db.list("vm", where=Field("turn") > 0)) for _ in range(5)),
        )
        items = await source.db.list("vm")
        assert len(items) in (0, 50)
        assert len({item["turn"] for item in items}) <= 1
    await source.writer.replace([vm("last")])
    assert await ids(source.db) == ["last"]


async def test_a_stream_gives_the_snapshot_and_then_each_change(source):
    await source.writer.replace([vm("b"), vm("a", n=1)])
    async with source.db.changes("vm") as stream:
        await source.writer.update([vm("a", n=2), Record("net", "other", {})])
        await source.writer.replace([vm("a", n=2), vm("c")])
        changes = await take(stream, 5)
    assert told(changes) == [
        ("ADD", "a"),
        ("ADD", "b"),
        ("UPDATE", "a"),
        ("DELETE", "b"),
        ("ADD", "c"),
    ]
    assert [change.initial for change in changes] == [True, True, False, False, False]
    assert [changes[0].object["n"], changes[2].old["n"], changes[2].object["n"]] == [1, 1, 2]
    assert (changes[3].object, changes[3].old, changes[3].gvk.kind) == ({"id": "b"}, None, "vm")


async def test_a_new_uid_under_an_old_name_is_a_delete_and_an_add(source):
    def pod(uid):
        return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a", "uid": uid}}

    async with source.db.changes("v1/Pod") as stream:
        await source.writer.replace([pod("1")])
        await source.writer.replace([pod("2")])
        assert told(await take(stream, 3)) == [("ADD", "a"), ("DELETE", "a"), ("ADD", "a")]


async def test_no_change_falls_between_a_snapshot_and_what_follows(source):
    async def follow(after):
        while await source.db.count("vm", where=Field("n") >= after) == 0:
            pass
        async with source.db.changes("vm") as stream:
            seen = []
            async for change in stream:
                seen.append(change.object["n"])
                if seen[-1] == 99:
                    break
        return seen

    async with asyncio.TaskGroup() as tasks:
        readers = [tasks.create_task(follow(after)) for after in (0, 20, 40)]
        for n in range(100):
            await source.writer.update([vm("counter", n=n)])
    for reader in readers:
        assert reader.result() == list(range(reader.result()[0], 100))


async def test_a_slow_and_impatient_reader_loses_nothing(source):
    async with source.db.changes("vm") as stream:
        await source.writer.update(vm("counter", n=n) for n in range(1500))
        seen = []
        while len(seen) < 1500:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0):
                    seen.append((await anext(stream)).object["n"])
    assert seen == list(range(1500))


async def test_tasks_that_share_a_stream_get_each_change_once_and_end_with_it(source):
    seen, everything = [], asyncio.Event()

    async def consume(stream):
        async for change in stream:
            seen.append(change.key.name)
            if len(seen) == 700:
                everything.set()
            await asyncio.sleep(0)

    async with asyncio.TaskGroup() as tasks, source.db.changes("vm") as stream:
        for _ in range(3):
            tasks.create_task(consume(stream))
        await source.writer.replace(vm(f"n{n:03}") for n in range(700))
        await everything.wait()
    assert seen == [f"n{n:03}" for n in range(700)]


async def test_a_failed_write_reaches_no_stream(source):
    async with source.db.changes("vm") as stream:
        with pytest.raises(DecodeError, match="vm a twice"):
            await source.writer.replace([vm("a"), vm("a")])
        await source.writer.update([vm("b")])
        assert told(await take(stream, 1)) == [("ADD", "b")]


async def test_a_stream_says_when_its_collector_has_gone(source):
    async with source.db.changes("vm") as stream:
        waiting = asyncio.ensure_future(anext(stream))
        await source.shutdown()
        with pytest.raises(InventoryError, match="shut down"):
            await waiting
    with pytest.raises(InventoryError, match="not open"):
        await source.db.count("vm")
    async with Database(source.db.path) as db:
        with pytest.raises(InventoryError, match="running collector"):
            db.changes("vm")


@pytest.mark.parametrize("rival", ["update", "replace"])
async def test_a_listing_is_stored_whole_whatever_is_written_while_it_is_gathered(source, rival):
    listed = [vm(f"{number:03}", labels={"by": "listing"}) for number in range(BATCH)]
    await source.writer.replace(listed)
    before = await source.db.list("vm")

    async def slowly():
        for record in listed:
            yield record
        changed = [vm("000", labels={"by": "rival"}, size=2), vm("extra")]
        if rival == "update":
            await source.writer.update(changed, deleted=[("vm", "001")])
        else:
            await source.writer.replace(changed)

    await source.writer.replace(slowly())
    assert await source.db.list("vm") == before
    assert_sound(source.db.path)


async def test_a_collect_that_returns_loses_parity_and_is_called_again(path):
    class Feed(Manual):
        async def collect(self, writer):
            self.set_parity(True)
            self._ready.set()

    collector, reasons = Feed("cloud", path), []
    collector.subscribe(lambda _: reasons.append(collector.reason))
    async with collector:
        await eventually(lambda: reasons.count("") >= 2, timeout=5)
    assert "stopped following" in reasons[reasons.index("") + 1]


async def test_a_version_is_text(source):
    for write in (source.writer.update, source.writer.replace):
        for wrong in (7, {"page": 2}):
            with pytest.raises(TypeError, match="a version is text"):
                await write([vm("a")], version=wrong)
    assert await ids(source.db) == []
