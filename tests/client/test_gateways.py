"""Watches behind a gateway that holds back heads, or that asks for patience."""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest
from aiohttp import web

import controllerkit as ck
from controllerkit.client.http import dial
from controllerkit.client.http.http2 import Pings
from tests.client.http2_server import Http2Server
from tests.client.servers import CONFIG_MAPS, config_map, tcp_server
from tests.support import eventually

EVENT = json.dumps({"type": "ADDED", "object": config_map("a")}).encode() + b"\n"
FROM_ONE = ck.ListOptions(resource_version="1")


@pytest.fixture
async def gateway(server, timings):
    """It answers over HTTP/2 only when told to, and over HTTP/1.1 at once unless it `buffers`."""
    timings(late_head=0.05)
    http2 = Http2Server()
    http2.buffers, http2.over_http1 = False, []

    async def serve(reader, writer):
        if writer.get_extra_info("ssl_object").selected_alpn_protocol() == "h2":
            await http2._serve(reader, writer)
            return
        await reader.readuntil(b"\r\n\r\n")
        http2.over_http1.append(writer)
        if not http2.buffers:
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await reader.read()

    tls = server.authority.server_context()
    tls.set_alpn_protocols(["h2", "http/1.1"])
    async with tcp_server(serve, tls) as port:
        http2.cluster = {"server": f"https://127.0.0.1:{port}"}
        yield http2


def watch(client):
    return client.raw.watch(CONFIG_MAPS, FROM_ONE, timeout_seconds=60)


async def test_quiet_watch_opens_although_its_head_is_held_over_http2(server, gateway):
    async with server.client(cluster=gateway.cluster) as client:
        for _ in range(2):
            async with watch(client) as batches:
                gateway.over_http1[-1].write(EVENT)
                assert [event.type for event in await anext(batches)] == ["ADDED"]
        held = [await gateway.next() for _ in range(2)]
        await eventually(lambda: all(each.reset for each in held))
    assert gateway.requests.empty()


async def opens_over_http2(client, gateway, stack):
    opening = asyncio.create_task(stack.enter_async_context(watch(client)))
    (exchange := await asyncio.wait_for(gateway.next(), 10)).head()
    await opening
    return exchange


async def test_one_stalled_watch_is_not_taken_for_a_gateway(server, gateway, timings):
    timings(late_head=1)
    async with server.client(cluster=gateway.cluster) as client, AsyncExitStack() as stack:
        opening = asyncio.create_task(stack.enter_async_context(watch(client)))
        stalled = await gateway.next()
        (await asyncio.wait_for(gateway.next(), 10)).answer(EVENT)
        assert [event.type for event in await anext(await opening)] == ["ADDED"]
        await eventually(lambda: stalled.reset)
        await opens_over_http2(client, gateway, stack)
    assert len(gateway.over_http1) == 1


async def test_dead_connection_is_not_taken_for_a_gateway(server, gateway, timings):
    timings(late_head=0.5, pings=Pings(after=30, timeout=2))
    async with server.client(cluster=gateway.cluster) as client, AsyncExitStack() as stack:
        dead = (await opens_over_http2(client, gateway, stack)).writer.transport
        dead.pause_reading()
        stack.callback(dead.abort)
        with pytest.raises(ck.Unreachable, match="a ping got no answer"):
            await stack.enter_async_context(watch(client))
        await opens_over_http2(client, gateway, stack)
    assert len(gateway.over_http1) == 1


async def test_watches_of_a_slow_server_stay_on_http2_after_one_trial(server, gateway):
    gateway.buffers = True

    async def first_event(client):
        async with watch(client) as batches:
            return (await anext(batches))[0].type

    async with server.client(cluster=gateway.cluster) as client:
        events = asyncio.gather(*(first_event(client) for _ in range(5)))
        exchanges = [await gateway.next() for _ in range(5)]
        await eventually(lambda: gateway.over_http1)
        for exchange in exchanges:
            exchange.head()
            exchange.send(EVENT)
        assert (await events, len(gateway.over_http1)) == (["ADDED"] * 5, 1)


async def test_slow_handshake_is_no_reason_for_a_trial(server, gateway, monkeypatch, timings):
    async def slow_connect(url):
        dials.append(url)
        await asyncio.sleep(1.2)  # The delay is the fault under test.
        return await connect(url)

    timings(late_head=1)
    connect, dials = dial._connect, []
    monkeypatch.setattr(dial, "_connect", slow_connect)
    async with server.client(cluster=gateway.cluster) as client, AsyncExitStack() as stack:
        opening = asyncio.create_task(stack.enter_async_context(watch(client)))
        exchange = await gateway.next()
        assert len(dials) == 1
        exchange.head()
        await opening


async def test_gateway_that_buffers_is_named(server, gateway):
    gateway.buffers = True
    async with server.client(cluster=gateway.cluster, timeout=0.5) as client:
        with pytest.raises(ck.Unreachable, match=r"a gateway .* proxy_buffering off"):
            await watch(client).__aenter__()


async def test_watch_that_the_user_opens_obeys_retry_after(server, monkeypatch):
    asked, now = [], asyncio.get_running_loop().time

    async def handle(request):
        asked.append(now())
        if len(asked) == 1:
            return web.Response(status=429, headers={"Retry-After": "1"})
        return web.Response(body=EVENT)

    async def resolve(kind):
        return CONFIG_MAPS

    server.handler = handle
    async with server.client() as client:
        monkeypatch.setattr(client, "resolve", resolve)
        assert [event.type async for event in client.watch("cm", FROM_ONE)] == ["ADDED"]
    assert asked[1] - asked[0] >= 1
