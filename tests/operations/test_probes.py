import asyncio
import socket
import threading

import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap
from controllerkit.manager.observability import _probes
from tests.support import eventually

ANY_PORT = "127.0.0.1:0"


async def test_a_manager_is_live_but_not_ready_while_it_starts_and_drains(visitor):
    seen = {}
    holding = asyncio.Event()

    async def look(manager, moment):
        seen[moment] = [await visitor.get(manager, path) for path in ("/healthz", "/readyz")]

    async def reconcile(key):
        holding.set()
        await manager.wait()
        await look(manager, "draining")

    worker = ck.Reconciler("worker", reconcile)
    manager = ck.Manager(worker, http=ANY_PORT, initial_sync=lambda m: look(m, "starting"))
    async with manager:
        await look(manager, "running")
        worker.enqueue("a")
        await holding.wait()
    live = (200, "ok\n")
    assert seen["starting"] == [live, (503, "manager: starting\ncontroller worker: starting\n")]
    assert seen["running"] == [live, live]
    assert seen["draining"][0] == live
    assert seen["draining"][1][0] == 503
    assert "manager: stopping" in seen["draining"][1][1]


async def test_readyz_names_a_kind_that_cannot_be_watched_and_healthz_stays_well(
    proxy, kube_namespace, visitor
):
    maps = ck.Controller(ConfigMap, print)
    manager = ck.Manager(maps, client=proxy.client(), namespaces=[kube_namespace], http=ANY_PORT)
    async with manager:
        with proxy.answer(403, resource="configmaps"):
            proxy.cut_connections()
            await eventually(lambda: manager.health().kinds["v1/ConfigMap"].state == "forbidden")
            status, text = await visitor.get(manager, "/readyz")
            assert status == 503
            assert text.startswith("kind v1/ConfigMap: forbidden (cannot ")
            assert await visitor.get(manager, "/healthz") == (200, "ok\n")
            assert (await visitor.scrape(manager))["controllerkit_watch_up", "v1/ConfigMap"] == 0
        await eventually(lambda: manager.health().ready)
        assert await visitor.get(manager, "/readyz") == (200, "ok\n")


async def test_healthz_fails_once_every_worker_is_past_saving(visitor, monkeypatch):
    monkeypatch.setattr(_probes, "WEDGED_SECONDS", 0)
    release = threading.Event()

    def block(key):
        release.wait()

    async def is_unwell():
        return (await visitor.get(manager, "/healthz")) == (
            503,
            "controller blocked: every worker ignores its timeout\n",
        )

    blocked = ck.Reconciler("blocked", block, workers=2, timeout=0.01)
    async with ck.Manager(blocked, http=ANY_PORT) as manager:
        try:
            blocked.enqueue("a")
            await eventually(lambda: (manager.explain(blocked, "a").running_for or 0) > 0.02)
            assert await visitor.get(manager, "/healthz") == (200, "ok\n")
            blocked.enqueue("b")
            await eventually(is_unwell)
        finally:
            release.set()


async def test_healthz_fails_for_a_manager_that_has_failed(visitor):
    crash = asyncio.Event()

    async def service(manager):
        await crash.wait()
        raise OSError("no disk")

    async with ck.Manager(service, http=ANY_PORT) as manager:
        crash.set()
        with pytest.raises(OSError, match="no disk"):
            await manager.wait()
        assert await visitor.get(manager, "/healthz") == (
            503,
            "manager: failed: OSError: no disk\n",
        )


@pytest.mark.parametrize(
    "address", ["8080", 8080, "", "localhost", ":65536", "http://a:1", "::1:1"]
)
async def test_a_wrong_address_is_refused_with_examples(address):
    with pytest.raises(ValueError, match='an HTTP address is like ":8080"'):
        await ck.Manager(http=address).__aenter__()


async def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(ck.ConfigError, match=f"on {address}: Address already in use$"):
            await ck.Manager(http=address).__aenter__()


async def test_an_idle_or_half_sent_request_does_not_outlive_the_manager(visitor):
    async with ck.Manager(http=ANY_PORT) as manager:
        reader, writer = await asyncio.open_connection(*manager.http.split(":"))
        writer.write(b"GET /healthz HTTP/1.1\r\n")
        assert (await visitor.get(manager, "/nothing"))[0] == 404
    assert await reader.read() == b""
    writer.close()
