"""HTTP/1.1 on the wire, against a server that offers nothing else."""

import asyncio
import contextlib
import itertools
import socket

import pytest

from controllerkit.client import Write
from controllerkit.client.http import http1_pool
from controllerkit.client.http.messages import Request
from controllerkit.errors import ConfigError, Unreachable
from controllerkit.objects import Key, ListOptions
from tests.client.servers import CONFIG_MAPS, TOKEN, b64, tcp_server
from tests.support import eventually

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"


class Script:
    """Answers each request with the next reply, and hangs up after one that ends in `None`."""

    def __init__(self, *replies):
        self.replies, self.requests, self.connections = list(replies), [], 0

    async def __call__(self, reader, writer):
        for count in itertools.count():
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            self.connections += count == 0  # The one that only asked for HTTP/2 does not count.
            size = dict(line.split(": ", 1) for line in lines).get("Content-Length", 0)
            self.requests.append((first, sorted(lines), await reader.readexactly(int(size))))
            for part in self.replies.pop(0):
                if part is None:
                    writer.close()
                    await writer.wait_closed()
                    return
                writer.write(part)
                await asyncio.sleep(0)


@pytest.fixture
def scripted(server, authority):
    @contextlib.asynccontextmanager
    async def run(script, user=None, prefix=""):
        async with tcp_server(script, authority.server_context()) as port:
            script.host = f"127.0.0.1:{port}"
            async with server.client(user, {"server": f"https://{script.host}{prefix}"}) as client:
                yield client.raw

    return run


async def test_request_is_sent_with_exactly_these_headers(scripted):
    script = Script([OK], [OK], [OK])
    user = {"token": TOKEN, "as": "zoë", "as-groups": ["a", "b"]}
    async with scripted(script, user, "/k8s/clusters/c%201") as raw:
        await raw.get(CONFIG_MAPS, Key("shop", "a b?"))
        await raw.write(Write("patch", CONFIG_MAPS, Key("shop", "a"), {"é": 1}))
        await raw.write(Write("delete", CONFIG_MAPS, Key("shop", "a")))
    always = [
        f"Host: {script.host}",
        f"Authorization: Bearer {TOKEN}",
        "User-Agent: controllerkit",
        "Accept: application/json",
        "Accept-Encoding: gzip",
        "Impersonate-User: zoë",
        "Impersonate-Group: a",
        "Impersonate-Group: b",
    ]
    path = "/k8s/clusters/c%201/api/v1/namespaces/shop/configmaps"
    assert script.requests == [
        (f"GET {path}/a%20b%3F HTTP/1.1", sorted(always), b""),
        (
            f"PATCH {path}/a?fieldManager=controllerkit HTTP/1.1",
            sorted([*always, "Content-Type: application/merge-patch+json", "Content-Length: 8"]),
            '{"é":1}'.encode(),
        ),
        (
            f"DELETE {path}/a HTTP/1.1",
            sorted([*always, "Content-Type: application/json", "Content-Length: 0"]),
            b"",
        ),
    ]
    assert script.connections == 1


CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize(
    ("reply", "connections"),
    [
        ([bytes([byte]) for byte in OK], 1),
        ([b"HTTP/1.1 103 Early Hints\r\n\r\n", OK], 1),
        ([CHUNKED, b"1\r\n{\r\n", b"1\r\n}\r\n", b"0\r\n\r\n"], 1),
        ([OK.replace(b"OK", b"OK\r\nConnection: close")], 2),
        ([b"HTTP/1.1 200 OK\r\n\r\n{", b"}", None], 2),
        ([OK + OK.replace(b"{}", b"[]")], 2),
    ],
    ids=["bytewise", "interim", "chunked", "closing", "unsized", "two-replies"],
)
async def test_connection_is_reused_only_after_one_whole_reply(scripted, reply, connections):
    script = Script(reply, [OK.replace(b"{}", b"42")])
    async with scripted(script) as raw:
        assert await raw.request("GET", "/", retry=False) == b"{}"
        assert await raw.request("GET", "/", retry=False) == b"42"
    assert script.connections == connections


@pytest.mark.parametrize("sent", [b"", OK[:20], OK[:-1], CHUNKED + b"1\r\n{\r\n", b"SSH\r\n\r\n"])
async def test_cut_reply_is_a_write_of_unknown_outcome(scripted, sent):
    script = Script([OK], [sent, None], [OK])
    async with scripted(script) as raw:
        await raw.request("GET", "/")
        with pytest.raises(Unreachable, match="may or may not have happened"):
            await raw.request("PUT", "/", body={})
        assert len(script.requests) == 2
        assert await raw.request("GET", "/", retry=False) == b"{}"


@pytest.mark.parametrize("sent", [b"", OK[:-1]])
async def test_late_reply_to_a_cancelled_request_reaches_no_other(scripted, sent):
    script = Script([sent], [OK.replace(b"{}", b"42")])
    async with scripted(script) as raw:
        first = asyncio.create_task(raw.request("GET", "/"))
        await eventually(lambda: script.requests)
        first.cancel()
        await asyncio.wait([first])
        assert await raw.request("GET", "/", retry=False) == b"42"
    assert script.connections == 2


@pytest.mark.parametrize(
    "request_",
    [
        Request("GET", "/ HTTP/1.1\r\nA: b"),
        Request("GET / HTTP/1.1\r\nA:", "/"),
        Request("GET", "/", (("A", "b\r\nC: d"),)),
        Request("GET", "/", (("A", "b\r\n"),)),
        Request("GET", "/", (("\r\nA", "b"),)),
    ],
    ids=["target", "method", "header", "last", "first"],
)
async def test_line_break_never_reaches_the_wire(scripted, request_):
    script = Script([OK])
    async with scripted(script) as raw:
        with pytest.raises((ValueError, ConfigError), match=r"encoded path|method|line break"):
            await raw.send(request_)
    assert not script.requests


@pytest.mark.parametrize("size", [2, 2**22])
async def test_unsized_reply_ends_at_a_hang_up_without_tls_farewell(server, monkeypatch, size):
    def answer():
        with server.tls.wrap_socket(listener.accept()[0], server_side=True) as accepted:
            accepted.recv(2**14)
            accepted.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + bytes(size))

    monkeypatch.setenv("DISABLE_HTTP2", "1")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        cluster = {"server": f"https://127.0.0.1:{listener.getsockname()[1]}"}
        async with server.client(cluster=cluster) as client:
            reading = client.raw.request("GET", "/", retry=False)
            body, _ = await asyncio.gather(reading, asyncio.to_thread(answer))
    assert len(body) == size


@pytest.mark.parametrize("sized", [False, True])
async def test_slow_reader_gets_all_that_came_before_a_hang_up(scripted, sized):
    for size in range(2**19, 2**20 + 2**19, 2**16 - 5000):
        head = b"HTTP/1.1 200 OK\r\n%b\r\n" % (b"Content-Length: %d\r\n" % size if sized else b"")
        async with scripted(Script([head + bytes(size), None])) as raw:
            reply = await raw.send(Request("GET", "/", stream=True, retry=False))
            for _ in range(200):  # Turns of the loop, in which the buffers fill.
                await asyncio.sleep(0)
            assert len(await reply.stream.read_all(size)) == size
            reply.close()


async def test_plain_http_goes_through_a_proxy_with_its_whole_url(server):
    script = Script([OK])
    async with tcp_server(script) as port:
        cluster = {
            "server": "http://cluster.test:8001/k8s",
            "proxy-url": f"http://me:pw@127.0.0.1:{port}",
        }
        async with server.client(cluster=cluster) as client:
            assert await client.raw.request("GET", "/version") == b"{}"
    [(first, lines, _)] = script.requests
    assert first == "GET http://cluster.test:8001/k8s/version HTTP/1.1"
    assert {"Host: cluster.test:8001", f"Proxy-Authorization: Basic {b64(b'me:pw')}"} < set(lines)


async def test_write_avoids_a_connection_that_has_only_just_failed(scripted):
    script = Script([OK], [OK])
    async with scripted(script) as raw:
        await raw.request("GET", "/")
        [connection] = raw.session.connection._http1._pools[False].connections
        connection._link.tcp.abort()  # As the loop does on a reset. It tells the protocol later.
        assert await raw.request("POST", "/", retry=False) == b"{}"


async def test_idle_connection_closes(scripted, monkeypatch):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(OK)
        rest.append(await reader.read())

    rest = []
    monkeypatch.setattr(http1_pool, "IDLE_SECONDS", 0.05)
    async with scripted(answer) as raw:
        await raw.request("GET", "/")
        await eventually(lambda: rest == [b""])


async def test_reply_to_a_head_has_no_body(scripted):
    script = Script([OK[:-2]], [OK])
    async with scripted(script) as raw:
        assert await raw.request("HEAD", "/", retry=False) == b""
        assert await raw.request("GET", "/", retry=False) == b"{}"


async def test_silence_limit_of_a_watch_does_not_pass_to_the_next_request(server):
    async def slow(request):
        await asyncio.sleep(0.4)  # The delay is the fault under test.
        return await server.accept(request)

    server.stream(lambda: [b"\n"])
    async with server.client(watch_silence=0.2) as client:
        async with client.raw.watch(CONFIG_MAPS, ListOptions(), timeout_seconds=1) as batches:
            assert not [batch async for batch in batches]
        server.handler = slow
        assert b"ConfigMap" in await client.raw.request("POST", "/")
