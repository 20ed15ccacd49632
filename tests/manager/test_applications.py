"""A manager inside somebody else's program, and a client in one that has no event loop."""

import asyncio
import math
import os
import subprocess
import sys
import threading

import httpx
import pytest
from fastapi import FastAPI

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap
from tests.replicas.support import STEADY, Operator, config_map, put
from tests.support import eventually


@pytest.fixture
def kubeconfig(control_plane, kube_namespace):
    return control_plane.kubeconfig_for(namespace=kube_namespace)


def our_threads():
    return {each for each in threading.enumerate() if each.name.startswith("controllerkit")}


def http_to(manager, peer="127.0.0.1"):
    app = FastAPI()
    app.mount("/operator", manager.asgi())
    transport = httpx.ASGITransport(app, client=(peer, 1))
    return httpx.AsyncClient(transport=transport, base_url="http://localhost/operator")


async def test_a_standby_writes_unfenced_and_reads_that_at_once(kube_client, proxy):
    lease = ck.Lease("op", **STEADY)
    async with Operator(kube_client, lease=lease) as leader:
        await eventually(lambda: leader.manager.is_leader)
        async with Operator(proxy.client(), lease=lease) as standby:
            client = standby.manager.client
            with pytest.raises(ck.LeadershipLost, match=r"use manager\.client\.unfenced\(\)"):
                await client.create(config_map("a"))
            assert await standby.manager.get(ConfigMap, "a") is None
            with proxy.delay_events(math.inf, resource="configmaps"):
                await client.unfenced().create(config_map("a"))
                assert await standby.manager.get(ConfigMap, "a")
            assert client.unfenced().raw.session is client.raw.session
    assert await kube_client.unfenced().get(ConfigMap, "a")


async def test_the_mounted_probes_tell_only_localhost_why(kube_client, proxy):
    operator = Operator(proxy.client())
    async with http_to(operator.manager) as local, http_to(operator.manager, "10.0.0.7") as remote:
        assert (await local.get("/readyz")).status_code == 503
        async with operator:
            assert (await remote.get("/healthz")).text == "ok\n"
            assert (await remote.get("/readyz")).text == "ok\n"
            assert "# TYPE" in (await remote.get("/metrics")).text
            assert (await remote.get("/other")).status_code == 404
            assert (await remote.post("/healthz")).status_code == 405
            explain = f"/explain?controller={operator.controller.name}"
            assert (await local.get(explain)).status_code == 200
            assert (await remote.get(explain)).status_code == 403
            forwarded = await local.get(explain, headers={"X-Forwarded-For": "10.0.0.7"})
            assert forwarded.status_code == 403

            async def broken(manager):
                raise ValueError("a private cause")

            await operator.manager.start(broken)
            with pytest.raises(ValueError, match="private"):
                await operator.manager.wait()
            assert "a private cause" in (await local.get("/healthz")).text
            assert "only localhost is told why" in (await remote.get("/healthz")).text


async def test_protected_metrics_are_not_mounted(kube_client):
    manager = ck.Manager(client=kube_client, metrics="127.0.0.1:0")
    async with manager, http_to(manager) as http:
        assert (await http.get("/metrics")).status_code == 404


async def test_a_second_event_loop_reads_or_is_told_why_not(kube_client):
    await put(kube_client, "a")
    scope, errors = [kube_client.namespace], []

    def read_from_a_blocked_loop():
        try:
            asyncio.run(manager.list(ConfigMap))
        except RuntimeError as error:
            errors.append(str(error))

    async with ck.Manager(client=kube_client, namespaces=scope) as manager:
        assert await asyncio.to_thread(asyncio.run, manager.get(ConfigMap, "a"))
        assert await asyncio.to_thread(asyncio.run, manager.list(ConfigMap))
        manager.sync_timeout = 0.1
        (thread := threading.Thread(target=read_from_a_blocked_loop)).start()
        thread.join(30)
    assert "blocked or stopped" in errors[0]


def test_a_manager_in_a_thread_serves_plain_code_and_leaves_no_thread(kubeconfig, kube_namespace):
    seen, before = threading.Event(), our_threads()

    async def reconcile(key):
        seen.set()

    controller = ck.Controller(ConfigMap, reconcile, options=ck.ListOptions(labels="test"))
    manager = ck.Manager(controller, client=ck.Client(kubeconfig), namespaces=[kube_namespace])
    with manager.in_thread() as running:
        running.client.unfenced().create(config_map("a"))
        assert running.get(ConfigMap, "a").data == {"value": "1"}
        assert seen.wait(30) and running.is_leader and running.health().ready
    assert our_threads() <= before
    with pytest.raises(RuntimeError, match="the manager is closed"):
        running.list(ConfigMap)


def test_a_manager_in_a_thread_raises_its_failures_in_the_caller(kubeconfig):
    manager = ck.Manager(client=ck.Client(kubeconfig), lease=ck.Lease("op", "no-such-place"))
    with pytest.raises(ck.NotFound, match="no-such-place"), manager.in_thread():
        pytest.fail("it started")

    async def broken(manager):
        raise ValueError("broken")

    manager = ck.Manager(client=ck.Client(kubeconfig))
    with pytest.raises(ValueError, match="broken"), manager.in_thread() as running:
        running.start(broken)


def test_a_sync_client_stands_alone(kubeconfig):
    before = our_threads()
    with ck.SyncClient(kubeconfig) as client:
        client.create(config_map("a"))
        with client.view(field_manager="other") as view:
            assert view.get(ConfigMap, "a").data == {"value": "1"}
        events = client.watch(ConfigMap, ck.ListOptions(client.namespace, labels="test"))
        assert next(events).object.metadata.name == "a"
        with pytest.raises(ck.AlreadyExists):
            client.create(config_map("a"))
    assert our_threads() <= before
    with pytest.raises(RuntimeError, match="the client is closed"):
        client.get(ConfigMap, "a")
    with pytest.raises(ck.ConfigError, match="no-such-file"), ck.SyncClient("no-such-file"):
        pytest.fail("it opened")


def test_a_script_needs_no_block_and_releases_its_lease_at_exit(kubeconfig):
    script = """
import atexit, contextlib, time
import controllerkit as ck

stack = contextlib.ExitStack()
atexit.register(stack.close)
running = stack.enter_context(ck.Manager(lease=ck.Lease("op")).in_thread())
while not running.is_leader:
    time.sleep(0.01)
assert ck.SyncClient().get("leases", "op")["spec"]["holderIdentity"]
"""
    env = os.environ | {"KUBECONFIG": str(kubeconfig)}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
    with ck.SyncClient(kubeconfig) as client:
        assert client.get("leases", "op")["spec"]["holderIdentity"] == ""
