"""Under each fault parity is lost, and it returns only when the file has caught up."""

import asyncio
import contextlib
import math
import random
import subprocess
import sys
import uuid

import pytest

from controllerkit.inventory import Database, InventoryError, KubernetesCollector
from controllerkit.kinds.core.v1 import ConfigMap
from controllerkit.objects import Resource
from controllerkit.testing import install
from tests.inventory.support import (
    assert_sound,
    config_map,
    converges,
    count_row_writes,
    live,
    ours,
    sql,
)
from tests.support import eventually

NAMES = "SELECT name FROM objects ORDER BY name"
VERSION = "SELECT version FROM kinds"


def names_at_parity(collector):
    """What the file holds at each very moment that parity is announced."""
    seen = []

    def look(_):
        if collector.has_parity:
            seen.append([name for (name,) in sql(collector.db.path, NAMES)])

    collector.subscribe(look)
    return seen


@pytest.mark.parametrize("fault", ["410", "429", "503", "cut", "silent", "down"])
@pytest.mark.usefixtures("each_protocol")
async def test_what_changes_during_a_fault_is_stored_before_parity(kube_client, proxy, path, fault):
    for name in ("doomed", "reborn", "same"):
        await kube_client.create(config_map(name))
    client = proxy.client(watch_silence=1.5 if fault == "silent" else 90)
    async with KubernetesCollector("test", client, ["cm"], path, ours(kube_client)) as collector:
        await collector.wait_for_parity(30)
        writes, seen = count_row_writes(path), names_at_parity(collector)
        with contextlib.ExitStack() as faults:
            if fault == "410":
                faults.enter_context(proxy.fail_watches(410))
            elif fault == "silent":
                faults.enter_context(proxy.go_silent(verb="watch"))
            elif fault == "down":
                faults.enter_context(proxy.refuse_connections())
            elif fault == "cut":
                faults.enter_context(proxy.cut_replies(resource="configmaps"))
                proxy.cut_connections()
            else:
                faults.enter_context(proxy.answer(int(fault), "try later", verb="watch"))
                proxy.cut_connections()
            await eventually(lambda: not collector.has_parity)
            assert collector.error is not None
            await kube_client.delete(ConfigMap, "doomed")
            await kube_client.delete(ConfigMap, "reborn")
            await kube_client.create(config_map("reborn"))
            await kube_client.create(config_map("new"))
            seen.clear()
        await collector.wait_for_parity(60)
        assert seen[0] == ["new", "reborn", "same"]
        assert sorted(writes()) == ["doomed", "new", "reborn", "reborn"]
        await converges(collector, kube_client)


@pytest.mark.usefixtures("each_protocol")
async def test_an_open_watch_is_not_parity_until_it_has_caught_up(kube_client, proxy, path):
    collector = KubernetesCollector("test", proxy.client(), ["cm"], path, ours(kube_client))
    async with collector:
        await collector.wait_for_parity(30)
    await kube_client.create(config_map("meanwhile"))
    seen = names_at_parity(collector)
    await eventually(lambda: not proxy.open_watches())
    held = proxy.delay_events(math.inf)
    async with collector:
        with held:
            await eventually(proxy.open_watches)
            assert not collector.has_parity
        await collector.wait_for_parity(30)
    assert seen == [["meanwhile"]]


@pytest.mark.usefixtures("each_protocol")
async def test_a_listing_that_breaks_off_changes_nothing(kube_client, proxy, path, timings):
    timings(page_size=2)
    for name in "bcd":
        await kube_client.create(config_map(name))
    collector = KubernetesCollector("test", proxy.client(), ["cm"], path, ours(kube_client))
    async with collector:
        await collector.wait_for_parity(30)
    await kube_client.create(config_map("a"))
    await collector.reset()
    expired = proxy.answer(410, where=lambda request: "continue" in request.query)
    async with collector:
        with expired:
            await eventually(lambda: collector.error)
            assert sql(path, NAMES) == [("b",), ("c",), ("d",)]
        await converges(collector, kube_client)


async def test_a_crd_that_comes_and_goes_holds_back_no_other_kind(kube_client, path):
    group = f"g{uuid.uuid4().hex[:8]}.example.com"

    class Widget(Resource, api_version=f"{group}/v1"):
        size: int

    widget = {**config_map("w"), "apiVersion": f"{group}/v1", "kind": "Widget", "size": 1}
    del widget["data"]
    kinds = [f"widgets.{group}", ConfigMap]
    async with KubernetesCollector(
        "test", kube_client, kinds, path, ours(kube_client)
    ) as collector:
        db = collector.db
        await install(kube_client, Widget)
        await collector.wait_for_parity(30)
        await kube_client.create(widget)
        await converges(collector, kube_client, kinds[0])
        writes = count_row_writes(path)
        await collector.reset()
        await collector.wait_for_parity(30)
        assert writes() == []

        await kube_client.delete("crd", f"widgets.{group}")
        await eventually(lambda: "not serve" in collector.reason)
        await kube_client.create(config_map("a"))
        await eventually(lambda: db.count(ConfigMap))
        assert await db.count(Widget) == 0

        await install(kube_client, Widget)
        await kube_client.create({**widget, "size": 2})
        await converges(collector, kube_client, kinds[0])


async def test_a_restored_etcd_is_followed_back_in_time(own_control_plane, tmp_path):
    async with own_control_plane.client() as client:
        running, stopped = (
            KubernetesCollector("test", client, [ConfigMap], tmp_path / name, ours(client))
            for name in ("running.db", "stopped.db")
        )
        await client.create(config_map("restored"))
        snapshot = await own_control_plane.snapshot()
        await client.delete(ConfigMap, "restored")
        for n in range(150):
            await client.apply(config_map("undone", n=str(n)))
        async with stopped:
            await converges(stopped, client)
        async with running:
            await converges(running, client)
            seen = names_at_parity(running)
            await own_control_plane.restore(snapshot)
            async with stopped:
                await stopped.wait_for_parity(60)
                assert sql(stopped.db.path, NAMES) == [("restored",)]
            await running.wait_for_parity(60)
            assert seen[0] == ["restored"]
        await client.delete(ConfigMap, "restored")


# Forking spares each victim its imports, so that a kill meets it at work.
VICTIMS = """
import asyncio, os, signal, sys
from controllerkit.client import Client
from controllerkit.inventory import KubernetesCollector
from controllerkit.objects import ListOptions
from controllerkit.watch import listing

async def mirror(relist):
    listing.PAGE_SIZE = 10
    options = ListOptions(sys.argv[3], labels="mirrored")
    client = Client(sys.argv[1])
    collector = KubernetesCollector("test", client, ["v1/ConfigMap"], sys.argv[2], options)
    if relist:
        await collector.reset()
    async with collector:
        await asyncio.sleep(30)

while relist := sys.stdin.readline().strip():
    if not (victim := os.fork()):
        asyncio.run(mirror(relist == "True"))
        os._exit(0)
    sys.stdin.readline()
    os.kill(victim, signal.SIGKILL)
    print(os.waitpid(victim, 0)[1], flush=True)
"""


async def test_killed_at_random_moments_the_file_opens_and_converges(
    control_plane, kube_client, path
):
    chance = random.Random()
    quiet = asyncio.Lock()

    async def change():
        name = f"n{chance.randrange(40)}"
        if chance.random() < 0.3:
            await kube_client.delete(ConfigMap, name)
        else:
            turn = str(chance.randrange(1000))
            await kube_client.apply(config_map(name, {"turn": turn}, padding=turn * 3000))

    async def churn():
        while True:
            async with quiet:
                await change()

    arguments = [control_plane.kubeconfig, path, kube_client.namespace]
    killer = await asyncio.create_subprocess_exec(
        sys.executable, "-c", VICTIMS, *arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    churning = asyncio.create_task(churn())
    collector = KubernetesCollector("test", kube_client, [ConfigMap], path, ours(kube_client))
    try:
        for kill in range(1, 21):
            before = kill > 5 and sql(path, VERSION)
            killer.stdin.write(f"{chance.random() < 0.4}\n".encode())
            if before and kill % 3:  # These are sure to be writing, however busy the machine is.
                await eventually(lambda before=before: sql(path, VERSION) != before)
            await asyncio.sleep(chance.uniform(0, 0.15))
            killer.stdin.write(b"kill\n")
            assert await killer.stdout.readline() == b"9\n"
            if path.exists() and sql(path, "SELECT 1 FROM sqlite_master"):
                assert_sound(path)
                async with Database(path) as db:
                    for kind in await db.kinds():
                        try:
                            items, version, _ = await db.list_page(kind)
                        except InventoryError as error:
                            assert "has not collected" in str(error)
                            continue  # It was killed before its first list.
                        stored = [int(item["metadata"]["resourceVersion"]) for item in items]
                        assert not version or max(stored, default=0) <= int(version)
            if kill % 5 == 0:
                async with quiet:
                    for gone in (await live(kube_client))[:2]:
                        await kube_client.delete(ConfigMap, gone["metadata"]["name"])
                    async with collector:
                        await collector.wait_for_parity(60)
                        assert await collector.db.list("configmaps") == await live(kube_client)
    finally:
        churning.cancel()
        killer.stdin.close()
        await killer.wait()
        with contextlib.suppress(asyncio.CancelledError):
            await churning
