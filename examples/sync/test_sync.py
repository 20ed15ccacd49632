import json

import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap, Secret
from controllerkit.testing import install, settle
from examples.sync.main import Sync, SyncSpec, manager


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Returns what has been written, as `{"Kind/name": object}`."""
    monkeypatch.setenv("SYNC_DIR", str(tmp_path))
    return lambda: {
        f"{obj['kind']}/{path.stem}": obj
        for path in tmp_path.rglob("*.json")
        if (obj := json.loads(path.read_text()))
    }


@pytest.fixture
async def want(kube_client):
    """`await want(name, *kinds)` applies a Sync. They are cluster-scoped, so they go afterwards."""
    await install(kube_client, Sync)
    await kube_client.create(ConfigMap(metadata=ck.ObjectMeta(name="settings"), data={"a": "1"}))
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}}
    await kube_client.create(service | {"spec": {"clusterIP": "None"}})
    yield lambda name, *kinds: kube_client.apply(
        Sync(metadata=ck.ObjectMeta(name=name), spec=SyncSpec(kinds=list(kinds)))
    )
    for sync in await kube_client.list(Sync):
        await kube_client.delete(Sync, sync.metadata.name)


async def test_kinds_come_and_go_while_it_runs(running, want, files, tmp_path, kube_client):
    async with running(manager, lease=None) as operator:
        await want("first", "v1/ConfigMap")
        await settle(operator)
        assert set(files()) == {"ConfigMap/settings"}
        [path] = tmp_path.rglob("settings.json")
        written = path.stat().st_mtime_ns

        await want("second", "v1/ConfigMap", "v1/Service")
        await settle(operator)
        assert set(files()) == {"ConfigMap/settings", "Service/web"}
        assert path.stat().st_mtime_ns == written

        await kube_client.patch(ConfigMap, "settings", {"data": {"a": "2"}})
        await kube_client.delete(Sync, "second")
        await settle(operator)
        assert set(files()) == {"ConfigMap/settings"}
        assert operator.kinds == {ck.GVK.parse("v1/ConfigMap")}
        assert files()["ConfigMap/settings"]["data"] == {"a": "2"}


async def test_a_kind_that_cannot_be_read_holds_no_other_back(running, want, files, kube_client):
    await kube_client.create(Secret(metadata=ck.ObjectMeta(name="keys")))
    await want("all", "v1/ConfigMap", "v1/Secret", "later.example.com/v1/Widget")
    async with running(manager) as operator:
        sync = await ck.until(kube_client, Sync, "all", lambda sync: sync.status, timeout=30)
        await settle(operator)
    assert sync.status.kinds == {
        "v1/ConfigMap": "running",
        "v1/Secret": "forbidden",
        "later.example.com/v1/Widget": "waiting-for-kind",
    }
    assert set(files()) == {"ConfigMap/settings"}


@pytest.mark.parametrize(("kind", "name"), [(ConfigMap, "settings"), (Sync, "first")])
async def test_files_go_for_what_was_deleted_while_nothing_ran(
    running, want, files, kube_client, kind, name
):
    await want("first", "v1/ConfigMap")
    async with running(manager, lease=None) as operator:
        await settle(operator)
    assert set(files()) == {"ConfigMap/settings"}
    await kube_client.delete(kind, name)
    async with running(manager, lease=None) as operator:
        await settle(operator)
    assert files() == {}


async def test_the_server_refuses_text_that_is_no_kind(want):
    with pytest.raises(ck.Invalid, match=r"spec\.kinds\[0\]"):
        await want("bad", "../v1/ConfigMap")
