"""HTTP/2 on the wire: stream limits, GOAWAY, flow control and the limits on size."""

import asyncio
import contextlib
import gzip
import logging
import subprocess
import sys
import tracemalloc

import pytest
from h2.errors import ErrorCodes
from hypothesis import given
from hypothesis import strategies as st

from controllerkit.client import MAX_EVENT_BYTES, Write
from controllerkit.client.http import http2
from controllerkit.errors import ApiError, DecodeError, LeadershipLost, Unreachable
from controllerkit.objects import Key, ListOptions
from tests.client.http2_server import Http2Server
from tests.client.servers import CONFIG_MAPS, TOKEN, Hooks, with_locals
from tests.support import eventually

EVENT = b'{"type":"ADDED","object":{}}\n'


def call(client, method="GET", **options):
    return asyncio.create_task(client.raw.request(method, "/", retry=False, **options))


async def open_watch(stack, client, mock):
    watch = client.raw.watch(CONFIG_MAPS, ListOptions(), timeout_seconds=60)
    opening = asyncio.create_task(stack.enter_async_context(watch))
    exchange = await mock.next()
    exchange.head()
    return await opening, exchange


@pytest.fixture
def mock():
    return Http2Server()


@pytest.fixture
async def client(mock, server):
    async with mock.client(server) as entered:
        yield entered


@pytest.fixture
async def stack(client):
    async with contextlib.AsyncExitStack() as entered:
        yield entered


async def test_request_is_sent_with_exactly_these_headers(mock, server):
    user = {"token": TOKEN, "as": "zoë", "as-groups": ["a", "b"]}
    async with mock.client(server, user, "/k8s/c%201") as client:
        write = Write("patch", CONFIG_MAPS, Key("shop", "a b"), {"é": 1})
        sending = asyncio.create_task(client.raw.write(write))
        exchange = await mock.next()
        exchange.answer(b"42")
        assert await sending == b"42"
    assert exchange.body == '{"é":1}'.encode()
    assert exchange.headers == [
        (":method", "PATCH"),
        (":scheme", "https"),
        (":authority", mock.host),
        (":path", "/k8s/c%201/api/v1/namespaces/shop/configmaps/a%20b?fieldManager=controllerkit"),
        ("user-agent", "controllerkit"),
        ("impersonate-user", "zoë"),
        ("impersonate-group", "a"),
        ("impersonate-group", "b"),
        ("accept", "application/json"),
        ("content-type", "application/merge-patch+json"),
        ("accept-encoding", "gzip"),
        ("authorization", f"Bearer {TOKEN}"),
        ("content-length", "8"),
    ]


async def test_debug_logging_shows_no_header(client, mock, caplog):
    with caplog.at_level(logging.DEBUG):
        sending = call(client)
        (await mock.next()).answer()
        await sending
    assert TOKEN not in caplog.text
    assert not [record for record in caplog.records if record.name.startswith(("hpack", "h2"))]


async def test_requests_past_the_stream_limit_get_further_connections(server):
    mock = Http2Server(streams=3)
    async with mock.client(server) as client:
        calls = [call(client) for _ in range(10)]
        exchanges = [await mock.next() for _ in calls]
        for exchange in exchanges:
            exchange.answer()
        assert await asyncio.gather(*calls) == [b"{}"] * 10
    assert mock.connections == 4


async def test_server_that_allows_no_stream_is_not_dialled_for_ever(server):
    mock = Http2Server(streams=0)
    async with mock.client(server) as client:
        with pytest.raises(Unreachable, match=r"cannot connect .* takes no request"):
            await call(client)
    assert mock.connections == 1


async def test_goaway_lets_accepted_streams_finish_and_moves_the_others(client, mock, stack):
    batches, watch = await open_watch(stack, client, mock)
    watch.go_away(watch.number)
    watch.send(EVENT)
    assert len(await anext(batches)) == 1

    calls = [call(client, "POST", body={"n": n}) for n in range(2)]
    accepted, dropped = await mock.next(), await mock.next()
    accepted.go_away(accepted.number)
    again = await mock.next()
    assert (again.body, again.h2 is dropped.h2) == (dropped.body, False)
    again.answer(b"2")
    accepted.answer(b"1")
    assert await asyncio.gather(*calls) == [b"1", b"2"]
    watch.end()
    assert [batch async for batch in batches] == []
    await eventually(lambda: mock.open == 1)


@given(st.lists(st.tuples(st.sampled_from([0, 7]), st.binary(max_size=20))), st.data())
def test_goaway_is_found_wherever_the_reads_are_cut(frames, data):
    def wire(goaway):
        heads = (len(body).to_bytes(3) + bytes([goaway if kind else 0]) for kind, body in frames)
        return b"".join(h + bytes(5) + body for h, (_, body) in zip(heads, frames, strict=True))

    whole, disguise = wire(7), http2.GoawayDisguise()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)))))
    reads = [whole[start:end] for start, end in zip([0, *cuts], [*cuts, len(whole)], strict=True)]
    assert b"".join(map(disguise.feed, reads)) == wire(disguise.TYPE)


async def test_refused_write_is_fenced_again_before_it_is_sent_again(client, mock):
    hooks = Hooks()
    write = Write("create", CONFIG_MAPS, Key("shop", "a"), {})
    sending = asyncio.create_task(client.view(hooks=hooks, priority=True).raw.write(write))
    (await mock.next()).refuse(ErrorCodes.REFUSED_STREAM)
    second = await mock.next()
    hooks.fence = LeadershipLost("lost")
    second.refuse(ErrorCodes.REFUSED_STREAM)
    with pytest.raises(LeadershipLost):
        await sending
    assert (len(hooks.before), mock.requests.qsize()) == (2, 0)


async def test_write_that_is_always_refused_is_known_not_to_have_happened(client, mock):
    sending = call(client, "POST")
    for _ in range(4):
        (await mock.next()).refuse(ErrorCodes.REFUSED_STREAM)
    with pytest.raises(Unreachable, match=r"turned the request away$"):
        await sending


BREAKS = {
    "reset": lambda exchange: exchange.refuse(ErrorCodes.INTERNAL_ERROR),
    "reset without an error": lambda exchange: exchange.refuse(ErrorCodes.NO_ERROR),
    "hang-up": lambda exchange: exchange.writer.transport.abort(),
    "goaway and hang-up": lambda e: (e.go_away(e.number), e.writer.close()),
    "garbage": lambda exchange: exchange.writer.write(bytes(18)),
    "oversized frame": lambda exchange: exchange.writer.write(b"\x01" + bytes(2**16 + 8)),
    "short body": lambda exchange: (exchange.head(content_length="9"), exchange.end(b"{}")),
    "no status": lambda exchange: exchange.head("abc"),
}


@pytest.mark.parametrize("fault", BREAKS)
async def test_broken_reply_is_a_write_of_unknown_outcome(client, mock, fault):
    sending = asyncio.create_task(client.raw.request("POST", "/"))
    BREAKS[fault](await mock.next())
    with pytest.raises(Unreachable, match="may or may not have happened") as caught:
        await sending
    assert TOKEN not in with_locals(caught.value)
    sending = call(client)
    (await mock.next()).answer()
    assert await sending == b"{}"


async def test_stalled_watch_holds_one_window_and_no_other_back(client, mock, stack):
    stalled, first = await open_watch(stack, client, mock)
    lively, second = await open_watch(stack, client, mock)
    assert first.h2 is second.h2
    backlog = EVENT * 200_000
    sent = first.send(backlog)
    for _ in range(3):
        assert second.send(EVENT * 20_000) == len(EVENT) * 20_000
        events = 0
        while events < 20_000:
            events += len(await anext(lively))
        await eventually(lambda: second.h2.local_flow_control_window(second.number) > 2**19 + 2**16)
    assert sent + first.send(backlog[sent:]) == http2.STREAM_WINDOW

    async def count():
        return sum([len(batch) async for batch in stalled])

    counting = asyncio.create_task(count())
    while sent < len(backlog):
        sent += first.send(backlog[sent : sent + 2**20])
        await asyncio.sleep(0)
    first.end()
    assert await counting == 200_000


async def test_connection_window_is_given_back(mock, server, timings):
    timings(connection_window=2**16)
    async with mock.client(server) as client:
        for _ in range(30):
            sending = call(client)
            (await mock.next()).answer(bytes(2**14))
            assert len(await sending) == 2**14
    assert mock.connections == 1


async def test_body_larger_than_the_servers_window_arrives_whole(client, mock):
    body = bytes(range(256)) * 12_000
    sending = call(client, "POST", body=body)
    exchange = await mock.next()
    exchange.answer()
    await sending
    assert exchange.body == body


async def test_refusal_before_the_end_of_the_body_ends_the_upload(server):
    mock = Http2Server(early=True)
    async with mock.client(server) as client:
        sending = call(client, "POST", body=bytes(2**22))
        exchange = await mock.next()
        exchange.answer(b"too long", "413")
        with pytest.raises(ApiError, match="413 too long"):
            await sending
        await eventually(lambda: exchange.reset)


async def test_cancelled_requests_free_their_streams_and_their_places_in_line(server):
    mock = Http2Server(streams=1)
    async with mock.client(server) as client:
        calls = [call(client) for _ in range(20)]
        first = await mock.next()
        for each in calls[:-1]:
            each.cancel()
        await asyncio.wait(calls[:-1])
        await eventually(lambda: first.reset)

        def answered():
            while not mock.requests.empty():
                with contextlib.suppress(Exception):  # It was reset meanwhile.
                    mock.requests.get_nowait().answer()
            return calls[-1].done()

        await eventually(answered)
        assert calls[-1].result() == b"{}"


async def test_connection_is_replaced_before_its_history_grows_long(client, mock, timings):
    timings(streams_in_a_lifetime=4)
    for _ in range(12):
        sending = call(client)
        (await mock.next()).answer()
        await sending
    assert mock.connections == 3
    await eventually(lambda: mock.open == 1)


async def pour(exchange, piece, until):
    while not (until.done() or exchange.reset):
        exchange.send(piece)
        await asyncio.sleep(0)


async def test_endless_event_stops_at_the_limit(client, mock, stack):
    batches, exchange = await open_watch(stack, client, mock)
    exchange.send(b'{"type":"ADDED","object":{"a":"')
    reading = asyncio.ensure_future(anext(batches))
    await pour(exchange, b"x" * 2**18, reading)
    with pytest.raises(DecodeError, match=f"limit of {MAX_EVENT_BYTES:,} bytes"):
        await reading


@pytest.mark.parametrize("compressed", [False, True])
async def test_endless_reply_fails_in_bounded_memory(client, mock, timings, compressed):
    timings(max_page_bytes=2**21)
    piece = gzip.compress(bytes(2**25), 1) if compressed else bytes(2**16)
    sending = call(client)
    exchange = await mock.next()
    exchange.head(content_encoding="gzip" if compressed else "identity")
    tracemalloc.start()
    try:
        await pour(exchange, piece, sending)
        with pytest.raises(DecodeError, match="limit of 2,097,152"):
            await sending
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
    await eventually(lambda: exchange.reset)


async def test_rotated_certificate_gets_a_new_connection_and_the_old_watch_goes_on(
    mock, server, tmp_path
):
    def become(name):
        (tmp_path / "me").write_bytes(b"".join(server.authority.user(name)))

    def who(exchange):
        subject = exchange.writer.get_extra_info("peercert")["subject"]
        return dict(part[0] for part in subject)["commonName"]

    become("old")
    user = {"client-certificate": "me", "client-key": "me"}
    async with mock.client(server, user) as client, contextlib.AsyncExitStack() as stack:
        batches, old = await open_watch(stack, client, mock)
        become("renewed")
        _, new = await open_watch(stack, client, mock)
        assert (who(old), who(new)) == ("old", "renewed")
        old.send(EVENT)
        assert await anext(batches)


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_real_server_needs_no_aiohttp_on_either_loop(control_plane, loop):
    program = f"""
import asyncio, sys, {loop}, controllerkit as ck
async def main():
    async with ck.Client({str(control_plane.kubeconfig)!r}) as client, ck.Informer(client, "ns"):
        for _ in range(3):
            await asyncio.gather(*(client.list("ns") for _ in range(20)))
            await client.patch("ns", "default", {{}})
            await client.raw.request("GET", "/openapi/v2")
{loop}.run(main())
print("aiohttp" in sys.modules)
"""
    argv = [sys.executable, "-W", "error", "-c", program]
    assert subprocess.check_output(argv, text=True, stderr=subprocess.STDOUT) == "False\n"
