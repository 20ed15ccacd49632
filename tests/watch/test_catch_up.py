"""A warm cache proves that it has caught up, as before a takeover, or lists again."""

import asyncio
import math

import pytest

import controllerkit as ck
from controllerkit.watch import catch_up
from tests.support import eventually
from tests.watch.support import MAPS, cache_of, config_map, create_all, ours, set_data, versions


def held(cache):
    return {entry.key.name: entry.version for entry in cache.entries()}


def seem_busy(cache, timings, seconds):
    """As a large cache whose last changes came within `seconds`."""
    timings(worth_a_probe=10, busy_kind=60)
    (informer,) = cache.informers.values()
    informer._changed_at = (asyncio.get_running_loop().time() - seconds,) * 3


@pytest.fixture
async def cache(client, kube_client, proxy):
    await create_all(kube_client, [config_map(f"o{n}", n="1") for n in range(20)])
    async with cache_of(client, options=ours(client)) as entered:
        proxy.requests.clear()
        yield entered


async def test_what_the_watch_has_not_brought_is_listed(cache, kube_client, proxy):
    heard = []
    cache.subscribe(lambda old, new: heard.append(((new or old).key.name, bool(old), bool(new))))
    with proxy.delay_events(math.inf):
        await set_data(kube_client, "o1", n="2")
        await kube_client.patch(MAPS, "o2", {"metadata": {"labels": None}})
        for name in ("o3", "o4"):
            await kube_client.delete(MAPS, name)
        await create_all(kube_client, [config_map(name, n="2") for name in ("o4", "new", "brief")])
        await kube_client.delete(MAPS, "brief")
        await catch_up(cache)
        assert held(cache) == versions(await kube_client.list(MAPS, ours(kube_client)))
    assert b'"n":"2"' in cache.get(ck.Key(kube_client.namespace, "o1")).data

    # The events that were held back are older than the cache now, and must never arrive.
    await kube_client.create(config_map("marker"))
    await eventually(lambda: "marker" in held(cache))
    assert sorted(name for name, *_ in heard) == ["marker", "new", "o1", "o2", "o3", "o4", "o4"]


async def test_a_busy_kind_is_proved_by_its_watch_with_no_list(cache, kube_client, proxy, timings):
    seem_busy(cache, timings, 30)
    with proxy.delay_events(math.inf):
        await kube_client.delete(MAPS, "o1")
        catching_up = asyncio.create_task(catch_up(cache))
        await eventually(lambda: [probe for probe in proxy.sent(verb="list") if probe.status])
        await kube_client.delete(MAPS, "o2")
        assert not catching_up.done()
    await catching_up
    assert "o1" not in held(cache)
    assert [(r.verb, r.query["limit"]) for r in proxy.requests] == [("list", "1")]


async def test_a_busy_kind_whose_watch_lags_is_listed(cache, kube_client, proxy, timings):
    seem_busy(cache, timings, 0.1)
    with proxy.delay_events(math.inf):
        await kube_client.delete(MAPS, "o1")
        await catch_up(cache)
        assert "o1" not in held(cache)
    assert [request.query["limit"] for request in proxy.sent(verb="list")] == ["1", "500"]
