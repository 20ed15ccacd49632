import asyncio
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from controllerkit.inventory import Database, Field, InventoryError, PollingCollector
from controllerkit.objects import ListOptions
from tests.inventory.support import Manual, assert_sound, ids, sql, vm
from tests.support import eventually

SAVED = Path(__file__).parent / "data" / "format-1.sqlite"

START = """
import asyncio, os, sys, tempfile
from controllerkit.inventory import InventoryError, PollingCollector

async def main():
    if os.getuid() == 0:
        # The other user may not be able to read the environment, so load everything first.
        with tempfile.TemporaryDirectory() as folder:
            async with PollingCollector("first", asyncio.Event().wait, f"{folder}/first.db"):
                pass
        os.setuid(65534)  # Nothing is read-only for root.
    try:
        async with PollingCollector("cloud", asyncio.Event().wait, sys.argv[1]):
            print("started")
    except InventoryError as error:
        print(error)

asyncio.run(main())
"""


def start_elsewhere(path, script=START):
    command = [sys.executable, "-c", script, path]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


async def test_a_saved_file_of_version_1_opens(path):
    shutil.copy(SAVED, path)
    async with Database(path) as db:
        assert await db.kinds() == ["apps/v1/Deployment", "v1/Namespace"]
        assert (await db.get("deploy", "web"))["spec"] == {"replicas": 3}
        assert (await db.get("namespaces", "shop"))["kind"] == "Namespace"
        page = await db.list_page("deployments", ListOptions(labels="tier=back"))
        assert [item["metadata"]["name"] for item in page.items] == ["cart"]
        assert page.resource_version == "42"
        assert await db.count("apps/v1/Deployment", where=Field("spec.replicas") > 1) == 1
    async with Manual("cloud", path, adopt=True) as source:
        await source.writer.update([vm("a", "", {"b": "c"})])
        assert await source.db.kinds() == ["vm"]
    assert_sound(path)


async def test_a_new_file_has_the_format_of_the_saved_one(source, tmp_path):
    saved = shutil.copy(SAVED, tmp_path)
    for question in (
        "SELECT type, name, sql FROM sqlite_master ORDER BY name",
        "PRAGMA application_id",
        "PRAGMA user_version",
        "PRAGMA journal_mode",
    ):
        assert sql(source.db.path, question) == sql(saved, question)
    assert sql(saved, "PRAGMA user_version") + sql(saved, "PRAGMA journal_mode") == [(1,), ("wal",)]


async def test_the_file_is_plain_sqlite_that_only_its_owner_reads(tmp_path):
    path = tmp_path / "new folder" / "what? 100% #1.db"
    for _ in range(2):
        async with Manual("cloud", path) as source:
            await source.writer.replace([vm("a", size=3)])
            assert sql(path, "SELECT name, json_extract(body, '$.size') FROM objects") == [("a", 3)]
            modes = [stat.S_IMODE(each.stat().st_mode) for each in path.parent.iterdir()]
            assert modes == [0o600] * 4
        path.chmod(0o644)


def another_database(path):
    sql(path, "CREATE TABLE photos (name)")


def newer_format(path):
    shutil.copy(SAVED, path)
    sql(path, "PRAGMA user_version = 2")


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (lambda path: path.write_text("a diary\n" * 100), "it is not a database"),
        (lambda path: path.write_text("x"), "it is not a database"),
        (lambda path: path.write_bytes(SAVED.read_bytes()[:20_000]), "it is damaged"),
        (another_database, "another program's database"),
        (newer_format, "format version 2, and this release reads up to version 1"),
    ],
)
async def test_a_file_that_cannot_be_used_is_named_and_left_alone(path, prepare, cause):
    prepare(path)
    before = path.read_bytes(), path.stat().st_mode
    for opener in (Manual("cloud", path, adopt=True), Database(path)):
        with pytest.raises(InventoryError, match=f"{path}: .*{cause}"):
            await opener.__aenter__()
    assert (path.read_bytes(), path.stat().st_mode) == before
    assert list(path.parent.iterdir()) == [path]


async def test_a_path_that_cannot_be_a_file_is_named(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file" / "below.db", tmp_path / ("x" * 300)):
        with pytest.raises(InventoryError, match="cannot use the inventory"):
            await Manual("cloud", path).start()
    with pytest.raises(InventoryError, match="does not exist"):
        await Database(tmp_path / "missing.db").__aenter__()
    assert [each.name for each in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("existing", [False, True])
def test_a_read_only_folder_is_named(existing):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "inventory.db")
        if existing:
            shutil.copy(SAVED, path)
        os.chmod(folder, 0o555)
        assert "folder is read-only" in start_elsewhere(path)
        assert [each.read_bytes() for each in Path(folder).iterdir()] == [
            SAVED.read_bytes()
        ] * existing


async def test_a_second_writer_is_refused_and_the_first_goes_on(source, path):
    await source.writer.replace([vm("a")])
    link = path.with_name("link.db")
    link.symlink_to(path)
    for spelling in (path, link):
        with pytest.raises(InventoryError, match="another collector is writing"):
            await Manual("cloud", spelling).start()
    # The refusals within this process must not have dropped its lock.
    elsewhere = START.replace("os.getuid() == 0", "False")
    assert "another collector is writing" in start_elsewhere(path, elsewhere)
    await source.writer.update([vm("b")])
    assert await ids(source.db) == ["a", "b"]


async def test_another_sources_file_is_refused_until_it_is_adopted(path):
    async with Manual("cloud", path) as source:
        await source.writer.replace([vm("a")], version="1")
    other = Manual("cloud", path, source="https://elsewhere.example.com")
    with pytest.raises(InventoryError, match=r"another source \(records from cloud, not"):
        await other.start()
    assert sql(path, "SELECT name FROM objects") == [("a",)]
    await other.reset()
    async with other:
        assert (await ids(other.db), await other.writer.version()) == ([], None)


@pytest.mark.parametrize("database", ["main", "temp"])
async def test_a_full_disk_costs_parity_and_no_rows(path, database):
    records = [vm("kept")]

    async def fetch():
        return records

    async def allow(pages):
        async with collector.db._store.scratch() as db:
            await db.run(f"PRAGMA {database}.max_page_count = {pages}")

    async with PollingCollector("cloud", fetch, path, interval=0.01) as collector:
        await collector.wait_for_parity(30)
        await allow(20)
        records = [vm(f"n{n}", padding="x" * 10_000) for n in range(100)]
        await eventually(lambda: not collector.has_parity)
        with pytest.raises(InventoryError, match="the disk is full"):
            await collector.wait_for_parity(30)
        assert await ids(collector.db) == ["kept"]
        await allow(1_000_000)
        await eventually(lambda: collector.has_parity)
        assert await collector.db.count("vm") == 100
    assert_sound(path)


async def test_a_shutdown_waits_for_queries_and_leaves_one_whole_file(source, path):
    await source.writer.replace(vm(f"n{n}") for n in range(2000))
    queries = [asyncio.create_task(source.db.list("vm")) for _ in range(8)]
    await asyncio.sleep(0)
    await source.shutdown()
    for result in await asyncio.gather(*queries, return_exceptions=True):
        assert isinstance(result, InventoryError) or len(result) == 2000
    assert sorted(each.name for each in path.parent.iterdir()) == [path.name, f"{path.name}-lock"]
