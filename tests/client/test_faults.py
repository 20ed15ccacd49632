"""Retries, lost replies, hooks and priority, behind a proxy that breaks things."""

import asyncio
import email.utils
import time

import hpack
import pytest

from controllerkit.client.http.connection import SLOTS
from controllerkit.errors import ApiError, Error, KindNotServed, LeadershipLost, Unreachable
from controllerkit.objects import Key, ListOptions
from tests.client.servers import Hooks, config_map
from tests.support import eventually

pytestmark = pytest.mark.usefixtures("each_protocol")

MAPS = "v1/ConfigMap"
NOW = {"Retry-After": "0"}


async def test_retry_after_is_honoured_in_plain_text(client, proxy):
    with proxy.answer(429, "Too many requests", headers={"Retry-After": "1"}, times=1):
        await client.create(config_map("a"))
    first, second = proxy.requests
    assert second.time - first.time >= 1
    host = proxy.server.removeprefix("https://")
    assert [client.metrics.requests[code, "POST", host] for code in ("429", "201")] == [1, 1]
    assert sum(client.metrics.durations["POST", host].counts) == 2


@pytest.mark.parametrize("as_date", [False, True])
async def test_wait_beyond_the_timeout_is_left_to_the_caller(client, proxy, as_date):
    later = email.utils.formatdate(time.time() + 3600, usegmt=True) if as_date else "3600"
    with (
        proxy.answer(503, "come back\nlater", headers={"Retry-After": later}),
        pytest.raises(ApiError, match="answered 503 come back later") as caught,
    ):
        await client.list(MAPS)
    assert caught.value.retry_after == pytest.approx(3600, abs=120)
    assert len(proxy.requests) == 1


async def test_read_is_retried_after_any_passing_fault(client, proxy):
    await client.create(config_map("a"))
    for fault in (
        lambda: proxy.answer(503, "unavailable", times=1),
        lambda: proxy.answer(502, "<html>Bad Gateway</html>", times=1),
        lambda: proxy.cut_replies(20, times=1),
        lambda: proxy.lose_reply(verb="get", times=1),
    ):
        with fault() as active:
            assert await client.get(MAPS, "a")
        assert active.hits == 1


async def test_retries_end(client, proxy):
    with proxy.answer(503, "unavailable"), pytest.raises(ApiError) as caught:
        await client.list(MAPS)
    assert (caught.value.status, len(proxy.requests)) == (503, 4)


async def test_version_from_the_future_is_reported_at_once(client, proxy):
    status = {"kind": "Status", "message": "Timeout: Too large resource version: 9, current: 1"}
    with proxy.answer(504, status, headers=NOW), pytest.raises(ApiError, match="Too large"):
        await client.list(MAPS)
    assert len(proxy.requests) == 1


async def test_plain_404_is_not_a_missing_object(client, proxy):
    with proxy.answer(404, "404 page not found", resource="configmaps"):
        for call in (client.get(MAPS, "a"), client.delete(MAPS, "a"), client.list(MAPS)):
            with pytest.raises(KindNotServed):
                await call


async def test_write_whose_reply_is_lost_is_not_repeated(client, proxy):
    made = await client.create(config_map("a"))
    guarded = await client.create(config_map("b"))
    for write in (
        client.create(config_map("") | {"metadata": {"generateName": "x-"}}),
        client.update(made | {"data": {"k": "1"}}),
        client.patch(MAPS, "a", {"data": {"k": "2"}}),
        client.apply(guarded | {"data": {"k": "1"}}),
        client.delete(MAPS, "a"),
    ):
        proxy.requests.clear()
        with proxy.lose_reply(), pytest.raises(Unreachable, match="may or may not have happened"):
            await write
        assert len(proxy.requests) == 1


async def test_write_that_is_safe_to_repeat_is_repeated(client, proxy):
    with proxy.lose_reply(times=1):
        applied = await client.apply(config_map("a", k="1"))
    with proxy.lose_reply(times=1):
        await client.delete(MAPS, "a", uid=applied["metadata"]["uid"])
    assert [request.verb for request in proxy.requests] == ["patch"] * 2 + ["delete"] * 2


@pytest.mark.parametrize("status", [500, 502, 503, 504])
async def test_create_is_not_repeated_after_a_status_that_leaves_doubt(client, proxy, status):
    with proxy.answer(status), pytest.raises(ApiError):
        await client.create(config_map("a"))
    assert len(proxy.requests) == 1


async def test_write_that_never_left_is_retried(client, proxy):
    with proxy.refuse_connections():
        await eventually(lambda: not proxy.cut_connections())
        with pytest.raises(Unreachable):
            await client.raw.request("GET", "/version", retry=False)
        client.metrics.requests.clear()
        write = asyncio.create_task(client.create(config_map("a")))
        while not client.metrics.requests:
            await asyncio.sleep(0)
    await write
    assert len(proxy.sent(verb="create")) == 1


async def test_silent_server_times_out(client, proxy):
    with proxy.go_silent(), pytest.raises(Unreachable, match=r"no answer from .* timed out"):
        await client.raw.request("GET", "/version", timeout=0.3)
    assert await client.raw.request("GET", "/version")


# The fast path asks the hooks a second time, before the body.
@pytest.mark.parametrize("each_protocol", ["http2", "http1"], indirect=True)
async def test_hooks_see_each_attempt_and_each_success_of_their_view_only(client, proxy):
    hooks = Hooks()
    view = client.view(hooks=hooks).view(field_manager="mine")
    with proxy.answer(429, headers=NOW, times=1):
        made = await view.create(config_map("a"))
    assert made["metadata"]["name"] == "a"
    assert proxy.requests[-1].query == {"fieldManager": "mine", "fieldValidation": "Strict"}
    await view.patch(MAPS, "a", {}, dry_run=True)
    await client.create(config_map("unseen"))
    with pytest.raises(ApiError):
        await view.create(config_map("a"))
    await view.delete(MAPS, "gone")

    verbs = ["create", "create", "patch", "create", "delete"]
    assert [write.verb for write in hooks.before] == verbs
    assert [(write.key, reply) for write, reply in hooks.after] == [
        (Key(client.namespace, "a"), made),
        (Key(client.namespace, "gone"), None),
    ]


@pytest.mark.parametrize("fence", [LeadershipLost("lost"), TimeoutError("any error at all")])
async def test_fenced_write_sends_nothing(client, proxy, fence):
    hooks = Hooks()
    hooks.fence = fence
    with pytest.raises(type(fence)) as caught:
        await client.view(hooks=hooks).apply(config_map("a"))
    assert caught.value is fence
    assert await client.get(MAPS, "a") is None
    assert len(proxy.requests) == 1


async def test_fence_is_asked_after_the_wait_for_a_slot_which_priority_skips(client, proxy):
    hooks = Hooks()
    with proxy.delay_replies(60, verb="get"):
        flood = asyncio.gather(*(client.get(MAPS, "x") for _ in range(SLOTS + 5)))
        await eventually(lambda: len(proxy.requests) == SLOTS)
        write = asyncio.create_task(client.view(hooks=hooks).create(config_map("late")))
        await client.view(priority=True).create(config_map("lease"))
        assert len(proxy.requests) == SLOTS + 1
        hooks.fence = LeadershipLost("lost")
    await flood
    with pytest.raises(LeadershipLost):
        await write
    assert not proxy.sent(name="late")


async def test_priority_skips_the_rate_limit_and_never_retries(proxy):
    async with proxy.client(rate=0.001) as client:
        await client.get(MAPS, "spends-the-burst")
        held = asyncio.create_task(client.get(MAPS, "held"))
        urgent = client.view(priority=True)
        await urgent.list(MAPS, ListOptions(client.namespace))
        with proxy.answer(429, headers=NOW) as fault, pytest.raises(ApiError):
            await urgent.get(MAPS, "x")
        assert (fault.hits, held.done()) == (1, False)
        held.cancel()
        await asyncio.wait([held])


async def test_very_long_url_avoids_the_header_compression_of_http2(kube_client, monkeypatch):
    """It would block the loop for over a minute, and a name may come from any object's spec."""
    encode = hpack.Encoder.encode

    def encode_if_short(encoder, headers):
        headers = list(headers)
        assert all(len(value) < 20_000 for _, value in headers)
        return encode(encoder, headers)

    monkeypatch.setattr(hpack.Encoder, "encode", encode_if_short)
    many = f"a in ({','.join(f'value-{number}' for number in range(5000))})"
    options = ListOptions(kube_client.namespace, labels=many)
    assert await kube_client.list(MAPS, options) == []
    with pytest.raises(Error):
        await kube_client.get(MAPS, "a" * 1_100_000)
