import sqlite3
from contextlib import closing

import pytest

import controllerkit as ck
from controllerkit.testing import eventually, install, settle, skip_ahead
from examples.backup.main import Backup, BackupSpec, manager


@pytest.fixture
async def folders(kube_client, kube_namespace, tmp_path, monkeypatch):
    await install(kube_client, Backup)
    databases, copies = tmp_path / "databases" / kube_namespace, tmp_path / "copies"
    databases.mkdir(parents=True)
    copies.mkdir()
    monkeypatch.setenv("DATABASE_DIR", str(databases.parent))
    monkeypatch.setenv("BACKUP_DIR", str(copies))
    return databases / "shop.db", copies


def nightly(database="shop.db"):
    return Backup(metadata=ck.ObjectMeta(name="nightly"), spec=BackupSpec(database=database))


def open_shop(path):
    shop = sqlite3.connect(path, isolation_level=None)
    shop.executescript("CREATE TABLE orders (item); INSERT INTO orders VALUES ('tea')")
    return closing(shop)


async def reaches(client, reason):
    def has_reason(backup):
        return backup.status and backup.status.conditions[0].reason == reason

    return await ck.until(client, Backup, "nightly", has_reason)


async def test_a_backup_is_made_once_even_across_a_restart(folders, kube_client, running):
    source, copies = folders
    await kube_client.create(nightly())
    async with running(manager) as operator:
        await reaches(kube_client, "DatabaseMissing")
        with open_shop(source):
            await skip_ahead(operator, 10)
            backup = await reaches(kube_client, "Reconciled")
    copy = copies / backup.status.file
    with closing(sqlite3.connect(copy)) as restored:
        assert restored.execute("SELECT * FROM orders").fetchall() == [("tea",)]
    made = copy.stat().st_mtime_ns
    async with running(manager) as operator:
        await settle(operator)
        assert operator.explain("backup", "nightly").tasks == ()
        assert (copy.stat().st_mtime_ns, backup.status.tables) == (made, 1)
        await ck.delete_and_wait(kube_client, backup)
    assert list(copies.iterdir()) == []


async def test_deleting_it_stops_a_copy_that_is_under_way(folders, kube_client, running):
    source, copies = folders
    with open_shop(source) as shop:
        shop.execute("BEGIN EXCLUSIVE")  # The copy waits for this for as long as it takes.
        await kube_client.create(nightly())
        async with running(manager):
            backup = await reaches(kube_client, "Copying")
            await eventually(lambda: list(copies.iterdir()))
            await ck.delete_and_wait(kube_client, backup)
            assert list(copies.iterdir()) == []


async def test_a_failing_copy_shows_its_error_and_is_tried_again(folders, kube_client, running):
    source, _ = folders
    source.write_text("This is no database, though it is long enough to have a header. " * 10)
    await kube_client.create(nightly())
    async with running(manager):
        backup = await reaches(kube_client, "Retrying")
        assert "not a database" in backup.status.conditions[0].message
        with open_shop(repaired := source.with_suffix(".new")):
            repaired.replace(source)
        await reaches(kube_client, "Reconciled")


async def test_a_name_cannot_leave_its_namespaces_folder(folders, kube_client):
    with pytest.raises(ck.Invalid):
        await kube_client.create(nightly("../other/shop.db"))
