"""The ways in which a large kind is listed, and that none of them gives an old or partial state."""

import asyncio
import gc
import math
import os
import tracemalloc

import pytest

import controllerkit as ck
from controllerkit.inventory import KubernetesCollector
from controllerkit.testing import ControlPlane, FaultProxy
from controllerkit.watch import _listing, relist
from tests.support import eventually
from tests.watch.support import (
    MAPS,
    cache_of,
    config_map,
    create_all,
    new_namespace,
    ours,
    set_data,
    versions,
)


def is_peek(request):
    return request.query.get("resourceVersion") == "0" and "fieldSelector" in request.query


def is_from_cache(request):
    return request.query.get("resourceVersion") == "0" and not is_peek(request)


def is_later_page(request):
    return "continue" in request.query


def is_streaming(request):
    return "sendInitialEvents" in request.query


def empty_list(version, **first):
    return {**first, "kind": "ConfigMapList", "metadata": {"resourceVersion": version}, "items": []}


@pytest.fixture(autouse=True)
def twenty_is_large(timings):
    timings(page_size=3, largest_page=3, piece_bytes=500)


async def twenty(client):
    return await create_all(client, [config_map(f"o{n:02}", n="1") for n in range(20)])


async def listed(client, **options):
    """What an informer holds when it has been entered."""
    async with ck.Informer(client, MAPS, ours(client), **options) as informer:
        return versions(informer.list())


@pytest.fixture
def no_streaming(proxy):
    """As a server answers whose feature gate is off."""
    return proxy.answer(422, where=is_streaming)


async def test_a_kind_that_fits_one_page_costs_one_list_and_one_watch(client, kube_client, proxy):
    made = await create_all(kube_client, [config_map(name) for name in "ab"])
    assert await listed(client) == versions(made)
    assert [request.verb for request in proxy.sent(resource="configmaps")] == ["list", "watch"]


async def test_a_watch_cache_that_has_reached_the_first_page_gives_the_rest_in_one_reply(
    client, kube_client, proxy, no_streaming
):
    await twenty(kube_client)
    async with ck.Informer(kube_client, MAPS, ours(client)) as witness:
        with proxy.delay_requests(math.inf, where=is_peek) as peek:
            listing = asyncio.create_task(listed(client))
            await eventually(lambda: peek.hits)
            await kube_client.delete(MAPS, "o00")  # The first page has shown it.
            await eventually(lambda: witness.get("o00") is None)
        assert await listing == versions(witness.list())
    assert (len(proxy.sent(where=is_from_cache)), proxy.sent(where=is_later_page)) == (1, [])


async def test_a_watch_cache_that_may_lag_is_not_read(client, kube_client, proxy, no_streaming):
    made = await twenty(kube_client)
    behind = proxy.answer(200, empty_list("1"), where=is_peek)
    assert await listed(client) == versions(made)
    assert behind.hits and not proxy.sent(where=is_from_cache)
    assert (no_streaming.hits, len(proxy.sent(where=is_later_page))) == (1, 6)


BAD_REPLIES = {
    "from a server that lags": lambda proxy, **match: proxy.answer(200, empty_list("1"), **match),
    "dated after its items": lambda proxy, **match: proxy.answer(
        200, empty_list("1", items=[]) | {"items": [config_map("gone")] * 50}, **match
    ),
    "cut": lambda proxy, **match: proxy.cut_replies(3000, **match),
    "refused": lambda proxy, **match: proxy.answer(500, **match),
}


@pytest.mark.parametrize("reply", BAD_REPLIES)
async def test_a_bad_reply_from_the_watch_cache_gives_way_to_pages(
    client, kube_client, proxy, no_streaming, reply
):
    made = await twenty(kube_client)
    proxy.answer(200, empty_list(str(10**12)), where=is_peek)
    fault = BAD_REPLIES[reply](proxy, where=is_from_cache)
    assert await listed(client) == versions(made)
    assert fault.hits == 1


@pytest.mark.parametrize("page", [0, 1, 5])
async def test_a_page_that_is_cut_is_read_again_and_no_item_comes_twice(
    client, kube_client, proxy, small_pages, tmp_path, page
):
    """The inventory refuses a listing that holds an object twice."""
    made = await create_all(kube_client, [config_map(f"o{n}", n="x" * 999) for n in range(20)])

    def is_that_page(request):
        return request.verb == "list" and proxy.sent(verb="list").index(request) == page

    cut = proxy.cut_replies(3500, where=is_that_page, times=1)
    async with KubernetesCollector("t", client, [MAPS], tmp_path / "db", ours(client)) as mirror:
        await mirror.wait_for_parity(30)
        assert versions(await mirror.db.list(MAPS)) == versions(made)
    assert cut.hits == 1
    assert len([r for r in proxy.sent(verb="list") if not is_later_page(r)]) == 1 + (page == 0)


@pytest.fixture(scope="module")
def streaming_plane():
    """With a watch cache, the server streams lists only if etcd is 3.4.31, 3.5.13 or later."""
    flags = ["--watch-cache=false", "--feature-gates=WatchList=true"]
    with ControlPlane(api_server_flags=flags) as plane:
        yield plane


@pytest.fixture
async def streaming(streaming_plane):
    """A proxy in front of a server that streams lists, and a client that goes around it."""
    async with streaming_plane.client() as client:
        namespace = await new_namespace(client)
    async with (
        FaultProxy(streaming_plane, namespace=namespace) as proxy,
        streaming_plane.client(namespace=namespace) as admin,
    ):
        yield proxy, admin


@pytest.mark.parametrize("metadata_only", [False, True])
async def test_a_kind_without_a_watch_cache_comes_as_a_streaming_list(streaming, metadata_only):
    proxy, admin = streaming
    made = await twenty(admin)
    async with (
        proxy.client() as client,
        ck.Informer(client, MAPS, ours(client), metadata_only=metadata_only) as informer,
    ):
        assert versions(informer.list()) == versions(made)
        assert ("data" in informer.get("o19")) != metadata_only
        await admin.delete(MAPS, "o00")
        await eventually(lambda: len(informer.list()) == 19)
    assert (proxy.sent(where=is_later_page), len(proxy.sent(where=is_streaming))) == ([], 1)


@pytest.mark.parametrize("fault", ["cut", "ended", "never marked as ended", "an event too large"])
async def test_a_streaming_list_that_fails_gives_way_to_pages(
    streaming, monkeypatch, timings, fault
):
    proxy, admin = streaming
    made = await twenty(admin)
    if fault == "cut":
        proxy.cut_replies(3000, where=is_streaming)
    elif fault == "ended":
        proxy.end_watches(where=is_streaming)
    elif fault == "an event too large":
        made[10] = await set_data(admin, "o10", bulk="x" * 20_000)
        timings(max_event_bytes=10_000)
    else:
        # An aggregated API may ignore the parameter, and answer as to any other watch.
        monkeypatch.setitem(_listing._STREAMING, "sendInitialEvents", "false")
        timings(stream_silence=0.3)
    async with proxy.client() as client:
        assert await listed(client) == versions(made)
    assert len(proxy.sent(verb="watch")) == 2
    assert len(proxy.sent(where=is_later_page)) == 6


async def test_a_list_of_large_objects_is_never_held_whole(kube_client, tmp_path, monkeypatch):
    """The objects are 12 MB and fit one page. A relist peaks a few pieces above the steady size."""
    monkeypatch.undo()
    data = os.urandom(500).hex() * 150
    await create_all(kube_client, [config_map(f"o{n}", n=data) for n in range(80)])

    def without_data(obj):
        return {"metadata": obj["metadata"]}

    def above_steady():
        gc.collect()
        now, peak = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        return peak - now

    options, peaks = ours(kube_client), []
    tracemalloc.start()
    try:
        for transform in (None, without_data):
            async with cache_of(kube_client, options=options, transform=transform) as cache:
                peaks.append(above_steady())
                await relist(cache)
                peaks.append(above_steady())
                assert len(cache.entries()) == 80
        above_steady()
        async with KubernetesCollector(
            "t", kube_client, [MAPS], tmp_path / "db", options
        ) as mirror:
            await mirror.wait_for_parity(60)
            peaks.append(above_steady())
    finally:
        tracemalloc.stop()
    assert max(peaks[1], *peaks[3:]) < 5e6, peaks


def page_sizes(proxy):
    return [int(request.query["limit"]) for request in proxy.sent(verb="list")]


@pytest.mark.parametrize(
    ("labels", "limits", "sizes"),
    [
        (ck.LabelSelector(), {"_PAGES_WANTED": 4}, [3, 5, 5, 5, 5]),
        (ck.LabelSelector(), {"_PAGES_WANTED": 1, "_LARGEST_PAGE": 9}, [3, 9, 9]),
        (ck.LabelSelector(), {"_PAGES_WANTED": 1, "_LARGEST_PAGE_BYTES": 100}, [3] * 7),
        ("ours", {}, [3, 3, 3, 6, 9]),
    ],
    ids=["counted", "at most so many", "large objects", "with a selector"],
)
async def test_a_long_list_comes_in_larger_pages(
    client, kube_client, proxy, small_pages, monkeypatch, labels, limits, sizes
):
    made = await twenty(kube_client)
    for name, value in ({"_LARGEST_PAGE": 100} | limits).items():
        monkeypatch.setattr(_listing, name, value)
    async with ck.Informer(client, MAPS, ours(client).replace(labels=labels)) as informer:
        assert versions(informer.list(ours(client))) == versions(made)
    assert page_sizes(proxy) == sizes


async def test_a_page_that_is_cut_is_asked_for_again_at_the_same_size(
    client, kube_client, proxy, small_pages, timings
):
    """It was asked for before the page in front of it had changed the size."""
    timings(largest_page=100)
    made = await create_all(kube_client, [config_map(f"o{n}", n="x" * 999) for n in range(20)])

    def is_fourth_page(request):
        return request.verb == "list" and proxy.sent(verb="list").index(request) == 3

    cut = proxy.cut_replies(3500, where=is_fourth_page, times=1)
    async with ck.Informer(client, MAPS, ours(client)) as informer:
        assert versions(informer.list()) == versions(made)
    queries = [request.query for request in proxy.sent(verb="list")]
    assert (cut.hits, queries.count(queries[3])) == (1, 2)
