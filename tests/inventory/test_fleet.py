import asyncio
import contextlib
import sqlite3

import pytest

from controllerkit.errors import DecodeError, KindNotServed
from controllerkit.inventory import (
    Container,
    Database,
    Field,
    InventoryError,
    KubernetesCollector,
    PollingCollector,
)
from controllerkit.kinds.core.v1 import ConfigMap, Pod
from controllerkit.objects import ListOptions
from tests.inventory.support import Manual, config_map, ours, sql, vm
from tests.support import eventually


@pytest.fixture
async def container():
    async with Container() as entered:
        yield entered


def pod(name, *images):
    spec = {"containers": [{"name": f"c{n}", "image": each} for n, each in enumerate(images)]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


async def unreachable():
    raise OSError("no route")


async def test_query_says_who_runs_an_image_and_which_rows_are_current(container, tmp_path):
    held = {"us": [pod("c", "web:1")], "eu": [pod("a", "db", "web:1"), pod("b", "web:2")]}
    for name, pods in held.items():
        await container.add(collector := Manual(name, tmp_path / name))
        await collector.writer.replace(pods)
    await container.add(PollingCollector("asia", unreachable, tmp_path / "asia"))
    container.get("us").set_parity(False, "the link is down")

    where = Field("spec.containers[*].image") == "web:1"
    with pytest.raises(InventoryError, match=r'"v1/Pod" from asia \(.*pass partial=True'):
        await container.query(Pod, where=where)
    rows = await container.query(Pod, where=where, partial=True)
    await container.delete("asia")
    found = [(row.owner, row.object.metadata.name, row.has_parity) for row in rows]
    assert found == [("eu", "a", True), ("us", "c", False)]
    assert [row.object for row in await container.query("v1/Pod", ListOptions(limit=2))] == held[
        "eu"
    ]


async def test_query_hides_no_mistake(container, tmp_path):
    assert await container.query(Pod) == []
    await container.add(PollingCollector("asia", unreachable, tmp_path / "asia"))
    with pytest.raises(InventoryError, match="has not collected"):
        await container.query(Pod)
    assert await container.query(Pod, partial=True) == []
    await container.add(collector := Manual("eu", tmp_path / "eu"))
    await collector.writer.replace([{**pod("a"), "spec": 1}])
    with pytest.raises(DecodeError, match=r'^eu: v1/Pod "a"'):
        await container.query(Pod)
    with pytest.raises(ValueError, match="no pages"):
        await container.query(Pod, ListOptions(continue_token="a"))


async def test_query_misses_no_collector_that_is_being_replaced_or_was_shut_down(container, path):
    await container.add(collector := Manual("eu", path))
    await collector.writer.replace([vm("a")])
    for _ in range(5):
        replacing = asyncio.create_task(container.replace(Manual("eu", path)))
        while not replacing.done():
            assert len(await container.query("vm")) == 1
    await container.get("eu").shutdown()
    with pytest.raises(InventoryError, match="shut down"):
        await container.query("vm")


async def test_query_passes_over_clusters_that_do_not_hold_the_kind(
    container, kube_client, tmp_path
):
    await kube_client.create(config_map("a"))
    for kind in ("configmaps", "services"):
        collector = KubernetesCollector(
            kind, kube_client, [kind], tmp_path / kind, ours(kube_client)
        )
        await container.add(collector)
        await collector.wait_for_parity(30)
    assert [row.owner for row in await container.query(ConfigMap)] == ["configmaps"]
    with pytest.raises(KindNotServed, match='did you mean "configmaps"'):
        await container.query("confgmaps")


async def test_kind_that_was_never_listed_is_an_error_and_an_empty_one_is_not(
    kube_client, proxy, path
):
    def collector():
        return KubernetesCollector("a", proxy.client(), ["cm", "services"], path, ours(kube_client))

    async def refuses(db, kind):
        for query in (db.count(kind), db.list(kind), db.get(kind, "a")):
            with pytest.raises(InventoryError, match="has not collected"):
                await query

    with proxy.answer(503):
        async with collector() as first:
            await eventually(lambda: first.error)
            for kind in ("cm", "nonsense"):
                await refuses(first.db, kind)
    with proxy.answer(403, resource="services"):
        async with collector() as second:
            await eventually(lambda: second.progress.get("cm") == (0, True) and second.error)
            await eventually(lambda: len(sql(path, "SELECT kind FROM kinds")) == 2)
            await refuses(second.db, "services")
    async with Database(path) as db:
        await refuses(db, "services")
    with proxy.answer(503):
        async with collector() as third:
            await third.reset()
            await eventually(lambda: third.error)
            assert await third.db.count("cm") == 0


async def test_delete_can_remove_a_collectors_files_and_no_others(container, tmp_path):
    await container.add(collector := Manual("eu", tmp_path / "eu.db"))
    await collector.writer.replace([vm("a")])
    (tmp_path / "eu.db.backup").write_text("mine")
    with contextlib.closing(sqlite3.connect(tmp_path / "eu.db")) as reader:
        reader.execute("SELECT * FROM objects").fetchall()  # This keeps the log from being folded.
        assert await container.delete("eu", remove_files=True) is collector
        assert [each.name for each in tmp_path.iterdir()] == ["eu.db.backup"]
    await container.add(collector)
    assert await collector.db.count("vm") == 0


async def test_another_clusters_file_is_not_removed(container, kube_client, path):
    async with KubernetesCollector("a", kube_client, ["cm"], path, ours(kube_client)) as collector:
        await collector.wait_for_parity(30)
    sql(path, "UPDATE meta SET value = 'other' WHERE name = 'cluster'")
    await container.add(collector)
    await eventually(lambda: "another source" in collector.reason)
    with pytest.raises(InventoryError, match="was not removed"):
        await container.delete("a", remove_files=True)
    assert path.exists()


async def test_files_of_a_cluster_that_never_answered_can_be_removed(container, proxy, path):
    with proxy.answer(503):
        await container.add(KubernetesCollector("a", proxy.client(), ["cm"], path))
        await container.delete("a", remove_files=True)
    assert not list(path.parent.glob(f"{path.name}*"))


async def test_remove_spares_a_file_that_is_in_use_or_no_inventory(source, path, tmp_path):
    for db, cause in ((source.db, "it is open"), (Database(path), "another collector is writing")):
        with pytest.raises(InventoryError, match=cause):
            await db.remove()
    await source.writer.replace([vm("a")])
    (tmp_path / "notes").write_text("no database")
    with pytest.raises(InventoryError, match="not a database"):
        await Database(tmp_path / "notes").remove()

    await source.shutdown()
    for gone in (path, path, tmp_path / "never" / "made.db"):
        await Database(gone).remove()
    assert [each.name for each in tmp_path.iterdir()] == ["notes"]
