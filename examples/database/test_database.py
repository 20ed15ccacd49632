import hashlib
import math
import sqlite3
from contextlib import closing

import pytest

import controllerkit as ck
from controllerkit.kinds.apps.v1 import StatefulSet
from controllerkit.kinds.core.v1 import Pod, Secret
from controllerkit.testing import FaultProxy, Kubelet, eventually, install, settle, skip_ahead
from examples.database.main import POLL_SECONDS, Database, DatabaseSpec, manager


@pytest.fixture
def folder(tmp_path, monkeypatch):
    path = tmp_path / "databases"
    path.mkdir()
    monkeypatch.setenv("DATABASE_DIR", str(path))
    return path


@pytest.fixture
async def orders(kube_client):
    await install(kube_client, Database)
    spec = DatabaseSpec(user="o'brien", quota_bytes=50_000)
    return await kube_client.create(Database(metadata=ck.ObjectMeta(name="orders"), spec=spec))


async def conditions(client):
    database = await client.get(Database, "orders")
    return {each.type: each.status for each in database.status.conditions}


async def working_password(client, folder):
    """The Secret's password, after checking that the one database in `folder` has it."""
    password = (await client.get(Secret, "orders-password")).data["password"]
    [path] = folder.iterdir()
    digest = hashlib.scrypt(password, salt=path.stem.encode(), n=2**14, r=8, p=1)
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("SELECT * FROM account").fetchall() == [("o'brien", digest)]
    return password


@pytest.fixture
async def kubelet(kube_client, kube_namespace):
    async with Kubelet(kube_client, kube_namespace):
        yield


async def ready(client):
    return await ck.until(client, Database, "orders", ck.readiness, timeout=60)


async def test_a_new_cache_size_replaces_the_stateful_set_and_no_pod(
    running, folder, orders, kube_client, kubelet
):
    async def pods():
        listed = await kube_client.list(Pod, ck.ListOptions(namespace=kube_client.namespace))
        return {pod.metadata.uid: pod.metadata.owner_references[0].uid for pod in listed}

    async with running(manager, lease=None):
        await ready(kube_client)
        scale = {"spec": {"replicas": 2}}
        old = await kube_client.patch(StatefulSet, "orders", scale, subresource="scale")
        await ck.until(kube_client, StatefulSet, "orders", ck.readiness, timeout=60)
        before = await pods()
        await kube_client.patch(Database, "orders", {"spec": {"cacheSize": "2Gi"}})
        await ready(kube_client)
    new = await kube_client.get(StatefulSet, "orders")
    assert new.metadata.uid != old.metadata.uid
    assert new.spec.volume_claim_templates[0].spec.resources.requests == {
        "storage": ck.Quantity("2Gi")
    }
    assert (new.spec.replicas, len(before)) == (2, 2)
    assert await pods() == dict.fromkeys(before, new.metadata.uid)


async def test_a_database_comes_and_goes_with_its_object(
    running, folder, orders, kube_client, kubelet
):
    async with running(manager):
        await ready(kube_client)
        assert await conditions(kube_client) == {"Ready": "True", "WithinQuota": "True"}
        assert len(await working_password(kube_client, folder)) > 40
        await kube_client.delete(Database, "orders")
        await ck.until_deleted(kube_client, orders, timeout=30)
    assert list(folder.iterdir()) == []


async def test_the_password_changes_only_when_its_secret_is_deleted(
    running, folder, orders, kube_client
):
    async with running(manager, lease=None) as operator:
        await settle(operator)
    first = await working_password(kube_client, folder)
    async with running(manager, lease=None) as operator:
        await settle(operator)
        assert await working_password(kube_client, folder) == first
        await kube_client.delete(Secret, "orders-password")
        await settle(operator)
        assert await working_password(kube_client, folder) != first


async def test_polling_notices_growth(running, folder, orders, kube_client, kubelet):
    async with running(manager, lease=None) as operator:
        await ready(kube_client)
        await settle(operator)
        with closing(sqlite3.connect(next(folder.iterdir()))) as connection:
            connection.execute("CREATE TABLE orders AS SELECT zeroblob(100000)")
        await skip_ahead(operator, POLL_SECONDS)
        await settle(operator)
    assert await conditions(kube_client) == {"Ready": "True", "WithinQuota": "False"}


async def test_an_object_is_held_while_its_folder_is_away(running, folder, orders, kube_client):
    async with running(manager, lease=None) as operator:
        await settle(operator)
        away = folder.rename(folder.with_name("unmounted"))
        await kube_client.delete(Database, "orders")
        with pytest.raises(FileNotFoundError):
            await settle(operator)
        assert await kube_client.get(Database, "orders") is not None
        away.rename(folder)
        await ck.until_deleted(kube_client, orders, timeout=30)
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("then_deleted", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        {"verb": "patch", "resource": "databases", "subresource": ""},
        {"verb": "create", "resource": "secrets"},
        {"verb": "patch", "resource": "databases", "subresource": "status"},
    ],
    ids=["finalizer", "secret", "status"],
)
async def test_a_run_cut_off_at_any_write_rotates_and_leaks_nothing(
    running, folder, orders, control_plane, kube_client, write, then_deleted
):
    async with FaultProxy(control_plane) as proxy:
        proxy.delay_replies(math.inf, **write)
        async with running(manager, proxy, lease=None, drain_timeout=0):
            await eventually(lambda: proxy.sent(**write))
    early = await kube_client.get(Secret, "orders-password")
    if then_deleted:
        await kube_client.delete(Database, "orders")

    async with running(manager, lease=None) as operator:
        await settle(operator)
    if then_deleted:
        assert await kube_client.get(Database, "orders") is None
        assert list(folder.iterdir()) == []
    else:
        password = await working_password(kube_client, folder)
        assert early is None or early.data == {"password": password}
