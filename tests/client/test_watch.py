import asyncio
import contextlib
import json
from types import SimpleNamespace

import pytest
from aiohttp import web

from controllerkit.client import split_members
from controllerkit.client.http import Stream
from controllerkit.client.watch_reply import Batches
from controllerkit.errors import ApiError, Unreachable
from controllerkit.objects import ListOptions
from tests.client.servers import CONFIG_MAPS, config_map
from tests.support import eventually, virtual_time

MAPS = "v1/ConfigMap"


async def from_now(client):
    options = ListOptions(client.namespace, fields="metadata.name=a")
    return options.replace(resource_version=(await client.list_page(MAPS, options))[1])


def watching(client, options, **settings):
    return client.raw.watch(CONFIG_MAPS, options, **{"timeout_seconds": 60} | settings)


@pytest.mark.usefixtures("each_protocol")
async def test_watch_yields_changes_until_the_server_ends_it(client, proxy):
    events = client.watch(MAPS, (await from_now(client)).replace(limit=1))
    await client.create(config_map("a"))
    await client.patch(MAPS, "a", {"data": {"k": "1"}})
    await client.delete(MAPS, "a")
    seen = [await anext(events) for _ in range(3)]
    assert [event.type for event in seen] == ["ADDED", "MODIFIED", "DELETED"]
    assert (seen[2].object["kind"], seen[2].object["data"]) == ("ConfigMap", {"k": "1"})
    with proxy.end_watches():
        assert [event async for event in events] == []


@pytest.mark.parametrize("version", [None, "0"])
async def test_watch_without_a_version_starts_with_what_exists(kube_client, version):
    await kube_client.create(config_map("a"))
    options = (await from_now(kube_client)).replace(resource_version=version)
    async with contextlib.aclosing(kube_client.watch(MAPS, options)) as events:
        assert (await anext(events)).type == "ADDED"
        await kube_client.delete(MAPS, "a")
        assert (await anext(events)).type == "DELETED"


@pytest.mark.usefixtures("each_protocol")
async def test_leaving_a_watch_closes_it(client, proxy):
    async with watching(client, await from_now(client)):
        [request] = proxy.open_watches()
        assert request.query["allowWatchBookmarks"] == "true"
    await eventually(lambda: not proxy.open_watches())


async def test_event_of_six_megabytes_arrives(kube_client):
    options = await from_now(kube_client)
    await kube_client.create(config_map("a", k="<" * 1_000_000))
    async with watching(kube_client, options) as batches:
        [event] = await anext(batches)
    assert len(event.object["data"]) > 6_000_000
    [item] = await kube_client.list(MAPS, options.replace(resource_version=None))
    assert item["data"] == {"k": "<" * 1_000_000}


async def test_metadata_only_list_and_watch_leave_out_the_rest(kube_client):
    options = await from_now(kube_client)
    await kube_client.create(config_map("a", k="1"))
    now = options.replace(resource_version=None)
    [item] = (await kube_client.raw.list(CONFIG_MAPS, now, metadata_only=True)).items
    async with watching(kube_client, options, metadata_only=True) as batches:
        [event] = await anext(batches)
    for members in (item, event.object):
        assert "data" not in members
        assert bytes(split_members(members["metadata"])["name"]) == b'"a"'


@pytest.mark.parametrize("code", [410, 500, 504])
async def test_error_event_is_raised_after_the_events_before_it(server, code):
    status = {"kind": "Status", "code": code, "reason": "Why", "details": {"retryAfterSeconds": 2}}
    lines = [("ADDED", {}), ("BOOKMARK", {}), ("ERROR", status), ("ADDED", {})]
    data = "".join(json.dumps({"type": type_, "object": obj}) + "\n" for type_, obj in lines)
    server.stream(lambda: [data.encode()])
    async with server.client() as client, watching(client, ListOptions()) as batches:
        assert [event.type for event in await anext(batches)] == ["ADDED", "BOOKMARK"]
        with pytest.raises(ApiError, match="cannot watch configmaps") as caught:
            await anext(batches)
    assert (caught.value.status, caught.value.reason, caught.value.retry_after) == (code, "Why", 2)


async def test_stream_that_ends_in_mid_event_is_not_a_clean_end(server):
    server.stream(lambda: [b'{"type":"ADDED","obj'])
    async with server.client() as client, watching(client, ListOptions()) as batches:
        with pytest.raises(Unreachable, match="mid-event"):
            await anext(batches)


@pytest.mark.parametrize("after_bytes", [0, 50])
@pytest.mark.usefixtures("each_protocol")
async def test_cut_watch_is_unreachable(client, proxy, after_bytes):
    async with watching(client, await from_now(client)) as batches:
        with proxy.cut_replies(after_bytes, verb="watch"):
            await client.create(config_map("a"))
            with pytest.raises(Unreachable, match="cannot watch configmaps"):
                await anext(batches)


@pytest.mark.usefixtures("each_protocol")
async def test_silent_watch_is_noticed(proxy):
    async with (
        proxy.client(watch_silence=1) as client,
        watching(client, await from_now(client)) as batches,
    ):
        with proxy.go_silent(verb="watch"), pytest.raises(Unreachable, match="timed out"):
            await anext(batches)


async def test_watch_outlives_the_request_timeout(server):
    async def late(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await asyncio.sleep(1.1)
        await response.write(b'{"type":"ADDED","object":{}}\n')
        return response

    server.handler = late
    async with server.client(timeout=1) as client, watching(client, ListOptions()) as batches:
        assert [len(batch) async for batch in batches] == [1]


async def test_watch_whose_retry_after_is_past_the_timeout_is_not_retried(client, proxy):
    with (
        proxy.answer(429, "slow down", headers={"Retry-After": "60"}),
        pytest.raises(ApiError) as caught,
    ):
        await anext(client.watch(MAPS, ListOptions(resource_version="1")))
    assert (caught.value.retry_after, len(proxy.requests)) == (60, 1)


async def test_150_watches_starve_no_write(kube_client):
    options = await from_now(kube_client)
    async with contextlib.AsyncExitStack() as stack:
        watches = [
            await stack.enter_async_context(watching(kube_client, options)) for _ in range(150)
        ]
        await kube_client.create(config_map("a"))
        for batches in watches:
            assert await anext(batches)


@virtual_time
async def test_silence_counts_only_while_waiting_and_from_the_last_byte():
    loop = asyncio.get_running_loop()
    content = asyncio.StreamReader()
    response = SimpleNamespace(
        headers={}, read=lambda: content.read(99), close=lambda: content.set_exception(OSError())
    )
    stream = Stream(response, silence=90)
    batches, event = Batches(stream, "watch"), b'{"type":"ADDED","object":{}}\n'
    await asyncio.sleep(1000)  # A slow consumer.
    start = loop.time()
    for seconds, data in ((80, event[:9]), (160, event[9:]), (200, b"\n")):
        loop.call_later(seconds, content.feed_data, data)
    assert len(await anext(batches)) == 1
    with pytest.raises(Unreachable, match="timed out after 90"):
        await anext(batches)
    assert loop.time() - start == pytest.approx(290, abs=0.01)
    stream.close()
