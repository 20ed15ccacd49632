import asyncio
import json
import os
import stat
import subprocess
import tempfile

import aiohttp
import psutil
import pytest

from controllerkit.errors import ConfigError, Unreachable
from controllerkit.testing import ControlPlane, FaultProxy
from tests.support import eventually

CONFIG_MAPS = "/api/v1/namespaces/default/configmaps"


async def call(session, method, path, body=None):
    async with session.request(method, path, json=body) as response:
        return response.status, await response.json()


def kubectl(plane, *arguments, kubeconfig=None):
    argv = [plane.kubectl, "--kubeconfig", kubeconfig or plane.kubeconfig, *arguments]
    return subprocess.run(argv, capture_output=True, text=True)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The folder in which control planes keep their files."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def hanging_etcd(tmp_path, monkeypatch):
    """Programs that never get ready. The returned file appears when etcd has started."""
    started = tmp_path / "started"
    for name in ("etcd", "kube-apiserver"):
        script = f"#!/bin/sh\necho still thinking\ntouch '{started}'\nexec sleep 600\n"
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(tmp_path))
    return started


def test_user_has_no_rights_until_rbac_grants_them(control_plane, kube_namespace):
    user = f"system:serviceaccount:{kube_namespace}:a-name-longer-than-x509-allows"
    theirs = control_plane.kubeconfig_for(user, groups=["readers"], namespace=kube_namespace)
    refused = kubectl(control_plane, "get", "pods", kubeconfig=theirs).stderr
    assert f'User "{user}" cannot list' in refused
    assert f'in the namespace "{kube_namespace}"' in refused

    grant = ["create", "rolebinding", "r", "--clusterrole=view", "--group=readers"]
    assert kubectl(control_plane, "-n", kube_namespace, *grant).returncode == 0
    asyncio.run(
        eventually(lambda: not kubectl(control_plane, "get", "pods", kubeconfig=theirs).returncode)
    )


async def test_controllers_make_and_collect_pods(control_plane, connect, kube_namespace):
    admin = connect(control_plane.kubeconfig)
    deployments = f"/apis/apps/v1/namespaces/{kube_namespace}/deployments"
    labels = {"app": "web"}
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "c", "image": "i"}]}}
    spec = {"replicas": 2, "selector": {"matchLabels": labels}, "template": pod}

    async def pods_are(count):
        _, pods = await call(admin, "GET", f"/api/v1/namespaces/{kube_namespace}/pods")
        return len(pods["items"]) == count

    await call(admin, "POST", deployments, {"metadata": {"name": "web"}, "spec": spec})
    await eventually(lambda: pods_are(2))
    await call(admin, "DELETE", f"{deployments}/web")
    await eventually(lambda: pods_are(0), timeout=90)


def test_programs_listen_on_loopback_only_and_keep_their_files_private(control_plane):
    folder = control_plane.kubeconfig.parent
    programs = [p for p in psutil.Process().children() if str(folder) in " ".join(p.cmdline())]
    listening = [c for p in programs for c in p.net_connections() if c.status == "LISTEN"]
    assert [connection.laddr.ip for connection in listening] == ["127.0.0.1"] * 3
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert stat.S_IMODE(control_plane.kubeconfig.stat().st_mode) == 0o600


async def test_restart_keeps_address_and_data(own_control_plane, connect):
    plane = own_control_plane
    async with FaultProxy(plane) as proxy:
        direct, through = connect(plane.kubeconfig), connect(proxy.kubeconfig)
        _, made = await call(through, "POST", CONFIG_MAPS, {"metadata": {"generateName": "a-"}})
        watch = await through.get(f"{CONFIG_MAPS}?watch=1&resourceVersion=0")
        await plane.stop_api_server()
        try:
            with pytest.raises(aiohttp.ClientPayloadError):
                await watch.read()
            with pytest.raises(aiohttp.ClientConnectorError):
                await direct.get("/version")
        finally:
            await asyncio.gather(plane.start_api_server(), plane.start_api_server())
        for session in (direct, through):
            path = f"{CONFIG_MAPS}/{made['metadata']['name']}"
            assert await call(session, "GET", path) == (200, made)


async def test_restore_takes_objects_and_versions_back(own_control_plane, connect):
    plane = own_control_plane
    admin = connect(plane.kubeconfig)
    _, kept = await call(admin, "POST", CONFIG_MAPS, {"metadata": {"generateName": "kept-"}})
    snapshot = await plane.snapshot()
    for _ in range(50):
        _, lost = await call(admin, "POST", CONFIG_MAPS, {"metadata": {"generateName": "lost-"}})

    await plane.restore(snapshot)

    _, now = await call(admin, "GET", CONFIG_MAPS)
    found = [item["metadata"] for item in now["items"]]
    assert kept["metadata"] in found
    assert not [meta for meta in found if meta["name"].startswith("lost-")]
    assert int(now["metadata"]["resourceVersion"]) < int(lost["metadata"]["resourceVersion"])


async def test_restoring_what_is_no_snapshot_loses_nothing(own_control_plane, connect, tmp_path):
    folder = own_control_plane.kubeconfig.parent
    for wrong in (tmp_path, folder / "etcd", None):
        with pytest.raises(ValueError, match="not a snapshot"):
            await own_control_plane.restore(wrong)
    assert (await call(connect(own_control_plane.kubeconfig), "GET", CONFIG_MAPS))[0] == 200


async def test_compaction_expires_versions_and_leaving_removes_all(control_plane, connect, scratch):
    async with ControlPlane(api_server_flags=["--watch-cache=false"]) as plane:
        admin = connect(plane.kubeconfig)
        _, page = await call(admin, "GET", "/api/v1/namespaces?limit=1")
        await plane.compact()

        token, version = page["metadata"]["continue"], page["metadata"]["resourceVersion"]
        assert (await call(admin, "GET", f"/api/v1/namespaces?limit=1&continue={token}"))[0] == 410
        async with admin.get(f"/api/v1/namespaces?watch=1&resourceVersion={version}") as watch:
            assert json.loads(await watch.content.readline())["object"]["code"] == 410
        with pytest.raises(RuntimeError, match="already running"):
            await plane.__aenter__()
    assert list(scratch.iterdir()) == []
    with pytest.raises(RuntimeError, match="not running"):
        plane.client()


def test_bad_flag_is_named_and_nothing_is_left(control_plane, scratch, monkeypatch):
    monkeypatch.setenv("KUBEBUILDER_ASSETS", os.path.relpath(control_plane.assets))
    monkeypatch.setenv("ETCD_NAME", "would-clash-with-a-flag")
    with pytest.raises(ConfigError, match=r"(?s)kube-apiserver exited.*unknown flag: --no-such"):
        ControlPlane(api_server_flags=["--no-such"]).__enter__()
    assert list(scratch.iterdir()) == []


def test_program_that_never_gets_ready_is_reported_with_its_log(hanging_etcd, scratch):
    with pytest.raises(Unreachable, match="etcd was not ready after 2 s:\nstill thinking"):
        ControlPlane(timeout=2).__enter__()
    assert list(scratch.iterdir()) == []


async def test_cancelled_start_leaves_nothing(hanging_etcd, scratch):
    start = asyncio.create_task(ControlPlane().__aenter__())
    await eventually(hanging_etcd.exists)
    start.cancel()
    with pytest.raises(asyncio.CancelledError):
        await start
    assert list(scratch.iterdir()) == []


def test_wrong_arguments_are_refused_before_anything_starts(monkeypatch):
    with pytest.raises(ValueError, match="Kubernetes version"):
        ControlPlane(version="../1.34")
    with pytest.raises(TypeError, match="must be text"):
        ControlPlane(version=1.30)
    with pytest.raises(TypeError, match="must be a list"):
        ControlPlane(api_server_flags="--v=2")
    monkeypatch.setenv("CONTROLLERKIT_KUBERNETES_VERSION", "newest")
    with pytest.raises(ConfigError, match="CONTROLLERKIT_KUBERNETES_VERSION"):
        ControlPlane()
