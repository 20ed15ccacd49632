"""HTTP/1.1 beside HTTP/2: what takes it, and that no write fails or is sent twice for it."""

import asyncio
import contextlib
import contextvars
from dataclasses import dataclass

import pytest

from controllerkit._backoff import Backoff
from controllerkit.client import Write
from controllerkit.client.http import fast_path
from controllerkit.errors import ApiError, Forbidden, Invalid, LeadershipLost, Unreachable
from controllerkit.objects import Key
from tests.client.http2_server import Http2Server
from tests.client.servers import CONFIG_MAPS, TOKEN, Hooks, tcp_server, with_locals
from tests.support import eventually

PATH = "/api/v1/namespaces/shop/configmaps/a"
CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
PATCH = Write("patch", CONFIG_MAPS, Key("shop", "a"), {"n": 1})
BODY = b'{"n":1}'


def reply(status=200, body=b"1"):
    return b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)


@dataclass(repr=False)
class Head:
    """A request over HTTP/1.1, of which only the head has been read."""

    text: str
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    done: asyncio.Event

    async def body(self):
        self.writer.write(CONTINUE)
        return await self.reader.readexactly(len(BODY))

    def answer(self, status=200):
        self.writer.write(reply(status))
        self.done.set()

    async def rest(self):
        """All that the client sends until it hangs up."""
        with contextlib.suppress(ConnectionError):
            return await self.reader.read()
        return b""


class Both:
    """Answers "2" over HTTP/2 at once, and queues the heads that come over HTTP/1.1."""

    def __init__(self):
        self.http2, self.heads = Http2Server(), asyncio.Queue()
        self.bodies, self.writers, self.status = [], set(), "200"
        self.http2.requests.put_nowait = self._answer

    def _answer(self, exchange):
        self.bodies.append(bytes(exchange.body))
        exchange.answer(b"2", self.status)

    async def __call__(self, reader, writer):
        if writer.get_extra_info("ssl_object").selected_alpn_protocol() == "h2":
            return await self.http2._serve(reader, writer)
        self.writers.add(writer)
        try:
            while True:
                text, done = (await reader.readuntil(b"\r\n\r\n")).decode(), asyncio.Event()
                if text.startswith("GET /warm"):
                    writer.write(reply())
                else:
                    self.heads.put_nowait(Head(text, reader, writer, done))
                    await done.wait()
        finally:
            self.writers.discard(writer)

    async def warm(self, client):
        async def is_fast():
            return await client.raw.request("GET", "/warm") == b"1"

        await eventually(is_fast)
        self.bodies.clear()

    async def start(self, call):
        task = asyncio.ensure_future(call)
        return task, await asyncio.wait_for(self.heads.get(), 30)


@pytest.fixture
async def both(server):
    made, tls = Both(), server.authority.server_context()
    tls.set_alpn_protocols(["h2", "http/1.1"])
    async with tcp_server(made, tls) as port:
        made.cluster = {"server": f"https://127.0.0.1:{port}"}
        yield made


@pytest.fixture
async def client(both, server, busy):
    async with server.client(cluster=both.cluster) as entered:
        await both.warm(entered)
        yield entered


async def test_only_a_busy_client_dials_and_it_hangs_up_when_idle(both, server, monkeypatch):
    monkeypatch.setattr(fast_path, "IDLE_SECONDS", 0.5)
    async with server.client(cluster=both.cluster) as client:
        for _ in range(fast_path.BUSY_REQUESTS - 1):
            assert await client.raw.request("GET", "/warm") == b"2"
        assert not both.writers
        while await client.raw.request("GET", "/warm") != b"1":
            pass
        await eventually(lambda: not both.writers)


async def test_later_pages_of_a_list_are_reason_enough_to_dial(both, server):
    async with server.client(cluster=both.cluster) as client:
        assert await client.raw.request("GET", "/warm?limit=500&continue=a") == b"2"
        await eventually(lambda: both.writers)


async def test_clients_of_a_process_share_one_limit_on_connections(both, server, busy, monkeypatch):
    monkeypatch.setattr(fast_path, "MOST_CONNECTIONS", 3)
    async with contextlib.AsyncExitStack() as stack:
        clients = [server.client(cluster=both.cluster) for _ in range(5)]
        for client in clients:
            await stack.enter_async_context(client)
        for _ in range(30):
            await asyncio.gather(*(each.raw.request("GET", "/warm") for each in clients * 4))
        assert len(both.writers) == 3


async def test_body_of_a_write_waits_until_the_server_asks_for_it(client, both):
    sending, head = await both.start(client.raw.write(PATCH))
    assert "\r\nExpect: 100-continue\r\n" in head.text
    assert await head.body() == BODY
    head.answer()
    assert (await sending, both.bodies) == (b"1", [])


@pytest.mark.parametrize("how", ["close", "abort", "408", "garbage"])
async def test_write_that_crosses_the_close_of_an_idle_connection_moves(client, both, how):
    sending, head = await both.start(client.raw.request("PATCH", PATH, body=BODY, retry=False))
    if how in ("close", "abort"):
        getattr(head.writer.transport, how)()
    else:
        head.writer.write(reply(408) if how == "408" else b"SSH\r\n\r\n")
    assert (await sending, both.bodies, await head.rest()) == (b"2", [BODY], b"")
    assert all(code == "200" for code, *_ in client.metrics.requests)


@pytest.mark.parametrize("sent", [b"", reply()[:20], reply()[:-1], b"SSH\r\n\r\n"])
@pytest.mark.parametrize("how", ["close", "abort"])
async def test_write_whose_body_has_left_is_never_sent_again(client, both, how, sent):
    sending, head = await both.start(client.raw.write(PATCH))
    await head.body()
    head.writer.write(sent)
    getattr(head.writer.transport, how)()
    with pytest.raises(Unreachable, match="may or may not have happened") as caught:
        await sending
    assert TOKEN not in with_locals(caught.value)
    assert (both.bodies, both.heads.qsize()) == ([], 0)


@pytest.mark.parametrize("sent", [b"", reply(408), reply(505)])
async def test_read_that_crosses_a_close_moves_even_without_retries(client, both, sent):
    reading, head = await both.start(client.raw.request("GET", PATH, retry=False))
    head.writer.write(sent)
    head.writer.close()
    assert await reading == b"2"


async def test_fence_is_checked_before_the_head_and_in_the_writers_context_before_the_body(
    client, both
):
    class Fence(Hooks):
        def before_write(self, write):
            writers.append(writer.get(None))
            super().before_write(write)

    writer, writers, hooks = contextvars.ContextVar("writer"), [], Fence()
    writer.set("me")
    raw, hooks.fence = client.view(hooks=hooks).raw, LeadershipLost("lost")
    with pytest.raises(LeadershipLost):
        await raw.write(PATCH)
    assert both.heads.empty()
    hooks.fence = None
    sending, head = await both.start(raw.write(PATCH))
    hooks.fence = LeadershipLost("lost")
    head.writer.write(CONTINUE)
    with pytest.raises(LeadershipLost):
        await sending
    assert (await head.rest(), both.bodies, writers) == (b"", [], ["me"] * 3)


async def test_cancelled_write_keeps_its_body(client, both):
    sending, head = await both.start(client.raw.write(PATCH))
    [connection] = [c for c in client.raw.session.connection._fast._pool.connections if c.response]
    sending.cancel()
    connection.data_received(CONTINUE)  # Before the task has had a turn to notice.
    await asyncio.wait([sending])
    assert (await head.rest(), both.bodies) == (b"", [])


@pytest.mark.parametrize("status", [None, 400, 403, 417, 502])
async def test_writes_avoid_a_gateway_that_ignores_or_refuses_expect(
    both, server, busy, monkeypatch, status
):
    monkeypatch.setattr(fast_path, "CONTINUE_SECONDS", 30 if status else 0.05)
    monkeypatch.setattr(fast_path, "_WRITES_REST", Backoff(60, 60))
    async with server.client(cluster=both.cluster) as client:
        await both.warm(client)
        sending, head = await both.start(client.raw.write(PATCH))
        if status:
            head.writer.write(reply(status))
        assert (await sending, both.bodies, await head.rest()) == (b"2", [BODY], b"")
        await both.warm(client)
        assert await client.raw.write(PATCH) == b"2"


async def test_refusal_of_the_write_itself_is_reported(client, both):
    sending, head = await both.start(client.raw.write(PATCH))
    both.status = "403"
    head.writer.write(reply(403))
    with pytest.raises(Forbidden):
        await sending


async def test_too_many_requests_is_not_answered_with_one_more(client, both):
    sending, head = await both.start(client.raw.request("PATCH", PATH, body=BODY, retry=False))
    head.writer.write(reply(429))
    with pytest.raises(ApiError, match="429"):
        await sending
    assert (await head.rest(), both.bodies) == (b"", [])


@pytest.mark.parametrize(
    ("method", "path", "options"),
    [
        ("DELETE", PATH, {"body": BODY}),
        ("POST", PATH, {}),
        ("POST", "/api/v1/namespaces/shop/pods/a/proxy/restart", {"body": BODY}),
        ("POST", "/api/v1/nodes/a/proxy", {"body": BODY}),
        ("PUT", "/apis/vms.test/v1/namespaces/shop/machines/a/restart", {"body": BODY}),
        ("GET", PATH, {"timeout": 600}),
    ],
)
async def test_what_needs_goaway_or_pings_stays_on_http2(client, method, path, options):
    assert await asyncio.wait_for(client.raw.request(method, path, **options), 30) == b"2"


async def test_body_that_the_server_may_refuse_half_read_stays_on_http2(client, both):
    both.status = "413"
    both.heads.put_nowait = lambda head: (head.writer.write(CONTINUE), head.writer.close())
    with pytest.raises(Invalid):
        await asyncio.wait_for(client.raw.request("PATCH", PATH, body=b" " * 2**22), 30)


async def test_lease_renewals_stay_on_http2(client):
    assert await client.view(priority=True).raw.write(PATCH) == b"2"


async def test_write_to_a_far_server_takes_no_second_round_trip(client, monkeypatch):
    monkeypatch.setattr(fast_path, "NEAR_SECONDS", 0)
    assert await client.raw.write(PATCH) == b"2"


async def test_unanswered_request_moves_the_reads_that_wait_beside_it(client, both, monkeypatch):
    monkeypatch.setattr(fast_path, "SUSPECT_SECONDS", 0.05)
    waiting, _ = await both.start(client.raw.request("GET", PATH, retry=False))
    await both.warm(client)
    with pytest.raises(Unreachable, match="timed out"):
        await client.raw.request("GET", PATH, timeout=0.3)
    assert await asyncio.wait_for(waiting, 20) == b"2"


async def test_rotated_certificate_retires_the_connections(both, server, busy, tmp_path):
    def become(name):
        (tmp_path / "me").write_bytes(b"".join(server.authority.user(name)))

    become("old")
    user = {"client-certificate": "me", "client-key": "me"}
    async with server.client(user, both.cluster) as client:
        await both.warm(client)
        old = set(both.writers)
        become("renewed")
        await both.warm(client)
        await eventually(lambda: not old & both.writers)
        assert all("renewed" in str(each.get_extra_info("peercert")) for each in both.writers)


async def test_closing_ends_a_request_at_once(client, both):
    sending, _ = await both.start(client.raw.write(PATCH))
    await client.close()
    with pytest.raises(Unreachable, match="the client was closed"):
        await sending
    assert not both.bodies
