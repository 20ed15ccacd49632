import asyncio
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress

import prometheus_client
import psutil
import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap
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


async def test_healthz_fails_once_every_worker_is_past_saving(visitor, timings):
    timings(wedged=0)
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


async def exchange(manager, sent):
    """All that the server says to these bytes, until it closes the connection."""
    reader, writer = await asyncio.open_connection(*manager.http.split(":"))
    try:
        writer.write(sent)
        return await reader.read()
    finally:
        writer.close()


async def test_one_connection_serves_several_requests_of_any_method():
    async with ck.Manager(http=ANY_PORT) as manager:
        said = await exchange(
            manager,
            b"HEAD /healthz HTTP/1.1\r\nHost: a\r\n\r\n"
            b"POST /healthz HTTP/1.1\r\nHost: a\r\nContent-Length: 3\r\n\r\nabc"
            b"GET http://a/readyz?verbose HTTP/1.1\r\nHost: a\r\n\r\n"
            b"GET /health%7A HTTP/1.0\r\n\r\n",
        )
    replies = [(each[:3], each.split(b"\r\n\r\n")[1]) for each in said.split(b"HTTP/1.1 ")[1:]]
    ok = (b"200", b"ok\n")
    assert replies == [(b"200", b""), (b"405", b"405: Method Not Allowed"), ok, ok]
    assert said.count(b"\r\nDate: ") == len(replies)


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"\x16\x03\x01 hello\r\n\r\n", b"400"),
        (b"GET http://[/healthz HTTP/1.0\r\n\r\n", b"400"),
        (b"GET /healthz HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", b"400"),
        (b"GET /healthz HTTP/1.1\r\nLong: ".ljust(2**17 + 1, b"a"), b"431"),
        (b"GET /healthz HTTP/1.0\r\n" + b"Cookie: %b\r\n" % (b"a" * 8000) * 9 + b"\r\n", b"200"),
    ],
    ids=["not HTTP", "target", "body", "endless head", "long head"],
)
async def test_a_malformed_request_is_refused_and_the_next_is_served(visitor, sent, status):
    async with ck.Manager(http=ANY_PORT) as manager:
        assert (await exchange(manager, sent)).split()[1] == status
        assert await visitor.get(manager, "/healthz") == (200, "ok\n")


async def test_a_client_that_never_finishes_its_request_is_dropped(timings):
    timings(idle_probe=0.05)
    async with ck.Manager(http=ANY_PORT) as manager:
        assert await exchange(manager, b"GET /healthz HTTP/1.1\r\n") == b""


async def test_clients_that_hold_connections_keep_no_probe_out_and_take_little_memory():
    script = """
import resource, controllerkit as ck
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
async def announce(manager):
    print(manager.http, flush=True)
ck.run(ck.Manager(announce, http="127.0.0.1:0"))
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", script, **pipes)
    try:
        host, port = (await process.stdout.readline()).decode().split(":")
        operator = psutil.Process(process.pid)
        before = operator.memory_info().rss
        with ExitStack() as held:

            def connect():
                return held.enter_context(socket.create_connection((host, int(port)), 30))

            for _ in range(300):
                connect()
            for size in [2**20 - 100] * 100 + [130_000] * 100:
                with suppress(ConnectionError):
                    connect().sendall(b"GET /healthz HTTP/1.1\r\nCookie: " + b"a" * size)
            (probe := connect()).sendall(b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n")
            assert probe.recv(100).startswith(b"HTTP/1.1 200")
            assert operator.num_fds() < 64
            assert operator.memory_info().rss - before < 24 * 2**20
    finally:
        process.terminate()
        _, log = await process.communicate()
    assert b"open files" not in log


async def test_run_says_what_to_use_in_a_running_loop_or_a_thread():
    with pytest.raises(RuntimeError, match="already running; use `async with manager"):
        ck.run(ck.Manager())
    with pytest.raises(
        RuntimeError, match=r"only the main thread can.*in_thread.*async with manager"
    ):
        await asyncio.to_thread(ck.run, ck.Manager())


async def test_a_handler_that_fails_gives_a_500_without_its_error(visitor):
    broken = prometheus_client.Gauge("broken", "Cannot be read.")
    broken.set_function(lambda: 1 / 0)
    try:
        async with ck.Manager(http=ANY_PORT) as manager:
            assert await visitor.get(manager, "/metrics") == (500, "500: Internal Server Error")
    finally:
        prometheus_client.REGISTRY.unregister(broken)


def test_a_running_manager_with_probes_has_not_imported_what_it_does_not_use():
    script = """
import sys, controllerkit as ck
async def look(manager):
    manager.request_stop()
ck.run(ck.Manager(look, http="127.0.0.1:0"))
print(*sys.modules)
import rich.console
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "h11" in loaded
    assert not loaded & {"aiohttp", "anyio", "prometheus_client", "rich", "tenacity"}
