"""A warm cache proves that it has caught up, as before a takeover, without fetching everything."""

import asyncio
import math

import pytest

import controllerkit as ck
from tests.support import eventually
from tests.watch.support import MAPS, cache_of, config_map, create_all, ours, set_data, versions


def held(cache):
    return {entry.key.name: entry.version for entry in cache.entries()}


def fetched(proxy):
    """What was asked for with its content: the selector of one object, or "all"."""
    lists = proxy.sent(verb="list") + proxy.sent(where=lambda r: "sendInitialEvents" in r.query)
    whole = [r for r in lists if "PartialObjectMetadata" not in r.headers["accept"]]
    return sorted(request.query.get("fieldSelector", "all") for request in whole)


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


@pytest.mark.parametrize("page_size", [500, 3])
async def test_only_what_the_watch_has_not_brought_is_fetched(
    cache, kube_client, proxy, timings, page_size
):
    timings(page_size=page_size)
    heard = []
    cache.subscribe(lambda old, new: heard.append(((new or old).key.name, bool(old), bool(new))))
    with proxy.delay_events(math.inf, where=lambda r: "sendInitialEvents" not in r.query):
        await set_data(kube_client, "o1", n="2")
        await kube_client.patch(MAPS, "o2", {"metadata": {"labels": None}})
        for name in ("o3", "o4"):
            await kube_client.delete(MAPS, name)
        await create_all(kube_client, [config_map(name, n="2") for name in ("o4", "new", "brief")])
        await kube_client.delete(MAPS, "brief")
        await cache.catch_up()
        assert held(cache) == versions(await kube_client.list(MAPS, ours(kube_client)))
    assert fetched(proxy) == [f"metadata.name={name}" for name in ("new", "o1", "o4")]
    assert b'"n":"2"' in cache.get(ck.Key(kube_client.namespace, "o1")).data

    # The events that were held back are older than the cache now, and must never arrive.
    await kube_client.create(config_map("marker"))
    await eventually(lambda: "marker" in held(cache))
    assert sorted(name for name, *_ in heard) == ["marker", "new", "o1", "o2", "o3", "o4", "o4"]


async def test_an_object_that_changes_after_the_list_is_fetched_as_it_was_then(
    cache, kube_client, proxy
):
    seen = []
    cache.subscribe(lambda old, new: seen.append(new and new.version))
    with proxy.delay_events(math.inf):
        second = await set_data(kube_client, "o1", n="2")
        with proxy.delay_requests(math.inf, where=lambda r: "fieldSelector" in r.query) as fetch:
            catching_up = asyncio.create_task(cache.catch_up())
            await eventually(lambda: fetch.hits)
            later = [await set_data(kube_client, "o1", n=n) for n in "34"]
        await catching_up
    await eventually(lambda: len(seen) >= 3)
    assert seen == [obj["metadata"]["resourceVersion"] for obj in (second, *later)]


@pytest.mark.parametrize("why", ["much has changed", "the version has expired"])
async def test_a_full_list_follows_where_single_objects_do_not_serve(
    cache, kube_client, proxy, why
):
    with proxy.delay_events(math.inf):
        for n in range(20 if why == "much has changed" else 1):
            await set_data(kube_client, f"o{n}", n="2")
        expired = proxy.answer(410, where=lambda r: "fieldSelector" in r.query)
        await cache.catch_up()
        assert held(cache) == versions(await kube_client.list(MAPS, ours(kube_client)))
    assert (fetched(proxy).count("all"), expired.hits) == (1, why != "much has changed")


async def test_a_busy_kind_is_proved_by_its_watch_with_no_list(cache, kube_client, proxy, timings):
    seem_busy(cache, timings, 30)
    with proxy.delay_events(math.inf):
        await kube_client.delete(MAPS, "o1")
        catching_up = asyncio.create_task(cache.catch_up())
        await eventually(lambda: [probe for probe in proxy.sent(verb="list") if probe.status])
        await kube_client.delete(MAPS, "o2")
        assert not catching_up.done()
    await catching_up
    assert "o1" not in held(cache)
    assert [(r.verb, r.query["limit"]) for r in proxy.requests] == [("list", "1")]


async def test_a_busy_kind_whose_watch_lags_is_compared(cache, kube_client, proxy, timings):
    seem_busy(cache, timings, 0.1)
    with proxy.delay_events(math.inf):
        await kube_client.delete(MAPS, "o1")
        await cache.catch_up()
        assert "o1" not in held(cache)
    assert fetched(proxy) == []
    assert [request.query["limit"] for request in proxy.sent(verb="list")] == ["1", "500"]
