import asyncio
import base64
import contextlib
import json

import pytest

from controllerkit.client import Client
from controllerkit.errors import ConfigError, Forbidden, KindNotServed, Unreachable
from controllerkit.inventory import Container, InventoryError, KubernetesCollector
from controllerkit.kinds.core.v1 import ConfigMap, Secret
from controllerkit.manager import Manager
from controllerkit.objects import ListOptions
from tests.inventory.support import (
    Manual,
    config_map,
    converges,
    count_row_writes,
    ours,
    sql,
    take,
    told,
    vm,
)
from tests.support import eventually


async def test_any_kinds_are_mirrored_and_followed(kube_client, path, timings):
    timings(page_size=2)
    client = kube_client
    for name in "abc":
        await client.create(config_map(name, text="<é🙂>"))
    await client.patch("ns", client.namespace, {"metadata": {"labels": {"mirrored": "yes"}}})
    kinds = ["cm", "configmaps", "v1/Namespace"]
    collector = KubernetesCollector("test", client, kinds, path, ours(client))
    async with collector, collector.db.changes("ConfigMap") as stream:
        await collector.wait_for_parity(30)
        db = collector.db
        assert await db.kinds() == ["v1/ConfigMap", "v1/Namespace"]
        assert (await db.get(ConfigMap, "a")).data == {"text": "<é🙂>"}
        assert await db.count("cm") == await db.count("ConfigMaps", ours(client)) == 3
        assert await db.get("namespaces", client.namespace)
        with pytest.raises(KindNotServed, match='did you mean "configmap'):
            await db.list("configmapz")

        await client.apply(config_map("a", text="new"), force=True)
        await client.delete(ConfigMap, "b")
        await client.patch(ConfigMap, "c", {"metadata": {"labels": {"mirrored": None}}})
        assert told(await take(stream, 6))[3:] == [
            ("UPDATE", "a"),
            ("DELETE", "b"),
            ("DELETE", "c"),
        ]
        await converges(collector, client)


async def test_a_restart_resumes_and_writes_only_what_changed(kube_client, proxy, path):
    def full_lists():
        lists = proxy.sent(verb="list", resource="configmaps")
        return [request for request in lists if request.query["limit"] != "1"]

    def collector():
        return KubernetesCollector("test", proxy.client(), [ConfigMap], path, ours(kube_client))

    await kube_client.create(config_map("listed"))
    async with collector() as first:
        await first.wait_for_parity(30)
        await kube_client.create(config_map("watched"))
        await kube_client.create(config_map("doomed"))
        await converges(first, kube_client)
    writes = count_row_writes(path)
    async with collector() as unchanged:
        await unchanged.wait_for_parity(30)
        assert (writes(), len(full_lists())) == ([], 1)
        await unchanged.reset()
        assert not unchanged.has_parity
        await unchanged.wait_for_parity(30)
        assert (writes(), len(full_lists())) == ([], 2)
    await kube_client.delete(ConfigMap, "doomed")
    async with collector() as resumed:
        await resumed.wait_for_parity(30)
        assert (writes(), len(full_lists())) == (["doomed"], 2)


async def test_other_kinds_or_options_are_collected_afresh(kube_client, path):
    await kube_client.create(config_map("a", {"n": "1"}))
    await kube_client.create(config_map("b", {"n": "2"}))
    for kinds, labels, name in (([ConfigMap, Secret], "n=1", "a"), ([ConfigMap], "n=2", "b")):
        options = ListOptions(kube_client.namespace, labels=labels)
        async with KubernetesCollector("test", kube_client, kinds, path, options) as collector:
            await collector.wait_for_parity(30)
            assert sql(path, "SELECT name FROM objects") == [(name,)]
            assert len(await collector.db.kinds()) == len(kinds)


async def test_secret_values_are_left_out_unless_asked_for(kube_client, path):
    value = base64.b64encode(b"hunter2-hunter2").decode()
    secret = {**config_map("login", password=value), "kind": "Secret"}
    secret["metadata"]["annotations"] = {
        "kubectl.kubernetes.io/last-applied-configuration": json.dumps(secret),
        "note": "kept",
    }
    await kube_client.create(secret)
    for asked in (False, True, False):
        async with KubernetesCollector(
            "test", kube_client, ["secrets"], path, ours(kube_client), secret_values=asked
        ) as collector:
            await collector.wait_for_parity(30)
            stored = await collector.db.get(Secret, "login")
        assert stored.data == ({"password": b"hunter2-hunter2"} if asked else None)
        assert stored.metadata.annotations["note"] == "kept"
        assert (value.encode() in path.read_bytes()) == asked


async def test_parity_needs_every_kind_stored_and_watched(kube_client, proxy, path):
    await kube_client.create(config_map("a"))
    kinds = [ConfigMap, Secret]
    collector = KubernetesCollector("test", proxy.client(), kinds, path, ours(kube_client))
    with proxy.answer(403, verb="watch", resource="secrets"):
        await collector.start()
        await eventually(lambda: isinstance(collector.error, Forbidden))
        await eventually(lambda: collector.progress["v1/ConfigMap"] == (1, True))
        assert not collector.has_parity
        assert "cannot watch secrets" in collector.reason
    try:
        await collector.wait_for_parity(30)
    finally:
        await collector.shutdown()


async def test_test_names_what_is_wrong_and_changes_nothing(proxy, path):
    async def check(kind, **who):
        client = proxy.client(timeout=1, **who)
        await KubernetesCollector("test", client, [ConfigMap, kind], path).test()

    with proxy.no_writes():
        await check("deployments")
        with pytest.raises(KindNotServed):
            await check("nothings")
        with pytest.raises(Forbidden, match="list configmaps"):
            await check(Secret, user="nobody")
        with proxy.answer(403, verb="watch"), pytest.raises(Forbidden, match="watch configmaps"):
            await check(Secret)
        with proxy.refuse_connections(), pytest.raises(Unreachable):
            await check(Secret)
    assert list(path.parent.iterdir()) == []


async def test_start_and_shutdown_do_not_wait_for_a_silent_cluster(proxy, path):
    with proxy.go_silent():
        async with (
            asyncio.timeout(20),
            KubernetesCollector("test", proxy.client(timeout=600), ["pods"], path) as collector,
        ):
            await eventually(lambda: proxy.requests)
            assert not collector.has_parity
            with pytest.raises(InventoryError, match="has not collected"):
                await collector.db.list("pods")


async def test_another_clusters_file_is_refused_until_it_is_adopted(
    kube_client, own_control_plane, path
):
    await kube_client.create(config_map("a"))
    options = ours(kube_client)
    async with KubernetesCollector("test", kube_client, [ConfigMap], path, options) as collector:
        await collector.wait_for_parity(30)
    other = own_control_plane.client()
    async with KubernetesCollector("test", other, [ConfigMap], path, options) as collector:
        with pytest.raises(
            InventoryError, match=f"another source .cluster .* {kube_client.server}"
        ):
            await collector.wait_for_parity(30)
        assert await collector.db.count(ConfigMap) == 1
        await collector.reset()
        await collector.wait_for_parity(30)
        assert await collector.db.count(ConfigMap) == 0
    async with KubernetesCollector(
        "test", kube_client, [ConfigMap], path, options, adopt=True
    ) as collector:
        await converges(collector, kube_client)


async def test_a_cluster_that_is_replaced_while_it_is_followed_is_noticed(kube_client, proxy, path):
    await kube_client.create(config_map("a"))
    collector = KubernetesCollector("test", proxy.client(), [ConfigMap], path, ours(kube_client))
    async with collector:
        await collector.wait_for_parity(30)
        with proxy.answer(
            200, {"metadata": {"name": "kube-system", "uid": "x"}}, name="kube-system"
        ):
            proxy.cut_connections()
            await eventually(lambda: "belongs to another source" in collector.reason)
            assert await collector.db.count(ConfigMap) == 1


async def test_without_the_clusters_id_a_restart_lists_again(kube_client, proxy, path):
    collector = KubernetesCollector("test", proxy.client(), [ConfigMap], path, ours(kube_client))
    with proxy.answer(403, name="kube-system"):
        for _ in range(2):
            async with collector:
                await collector.wait_for_parity(30)
    assert [request.query["limit"] for request in proxy.sent(verb="list")] == ["500", "500"]


async def test_a_manager_runs_a_container_and_keeps_its_own_client(proxy, path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(proxy.kubeconfig))
    container = Container()
    async with Manager(container) as manager:
        for _ in range(2):
            client = manager.client
            collector = KubernetesCollector("test", client, [ConfigMap], path, ours(client))
            await container.replace(collector)
            await collector.wait_for_parity(30)
        await container.delete("test")
        await manager.client.create(config_map("a"))
        await container.add(collector)
    assert (container.list(), collector.has_parity) == ([], False)


def test_arguments_that_cannot_work_are_refused(control_plane, path):
    for kinds, error in (("pods", TypeError), ([], ValueError), ([42], TypeError)):
        with pytest.raises(error):
            KubernetesCollector("test", control_plane.client(), kinds, path)


async def test_a_stream_opened_before_discovery_gets_what_is_stored(kube_client, proxy, path):
    def collector(kind):
        return KubernetesCollector("test", proxy.client(), [kind], path, ours(kube_client))

    await kube_client.create(config_map("stored"))
    async with collector("configmaps") as first:
        await first.wait_for_parity(30)
    async with contextlib.AsyncExitStack() as stack:
        with proxy.delay_requests(float("inf")):
            second = await stack.enter_async_context(collector("cm"))
            stream = await stack.enter_async_context(second.db.changes("cm"))
        await second.wait_for_parity(30)
        await kube_client.create(config_map("new"))
        [change] = await take(stream, 1)
        assert (change.key.name, change.initial) == ("stored", True)
        assert told(await take(stream, 1)) == [("ADD", "new")]


async def test_progress_claims_no_parity_for_a_kind_that_is_not_followed(kube_client, path):
    async with KubernetesCollector("test", kube_client, ["cm"], path, ours(kube_client)) as mirror:
        await mirror.wait_for_parity(30)
        assert mirror.progress == {"cm": (0, True)}
    assert mirror.progress == {"cm": (0, False)}


async def test_versions_from_an_unidentified_cluster_are_never_resumed(kube_client, proxy, path):
    async def mirror():
        options = ours(kube_client)
        async with KubernetesCollector("test", proxy.client(), ["cm"], path, options) as collector:
            await collector.wait_for_parity(30)

    await mirror()
    # Whatever answers at this address now may be another cluster.
    with proxy.answer(403, resource="namespaces"):
        await mirror()
    proxy.requests.clear()
    await mirror()
    assert any(each.query["limit"] != "1" for each in proxy.sent(verb="list"))


async def test_a_start_that_fails_on_its_kubeconfig_empties_no_file(path, tmp_path):
    async with Manual("cloud", path) as source:
        await source.writer.replace([vm("kept")])
    client = Client(tmp_path / "no-such-kubeconfig")
    with pytest.raises(ConfigError, match="no-such-kubeconfig"):
        async with KubernetesCollector("test", client, [ConfigMap], path, adopt=True):
            pass
    assert sql(path, "SELECT name FROM objects") == [("kept",)]
