"""A large kind is listed in pages, which never give an old or partial state."""

import gc
import os
import tracemalloc

import pytest

import controllerkit as ck
from controllerkit.inventory import KubernetesCollector
from controllerkit.watch import listing, relist
from tests.watch.support import (
    MAPS,
    cache_of,
    config_map,
    create_all,
    ours,
    versions,
)


def is_later_page(request):
    return "continue" in request.query


@pytest.fixture(autouse=True)
def twenty_is_large(timings):
    timings(page_size=3, largest_page=3, piece_bytes=500)


async def twenty(client):
    return await create_all(client, [config_map(f"o{n:02}", n="1") for n in range(20)])


async def listed(client, **options):
    """What an informer holds when it has been entered."""
    async with ck.Informer(client, MAPS, ours(client), **options) as informer:
        return versions(informer.list())


async def test_a_kind_that_fits_one_page_costs_one_list_and_one_watch(client, kube_client, proxy):
    made = await create_all(kube_client, [config_map(name) for name in "ab"])
    assert await listed(client) == versions(made)
    assert [request.verb for request in proxy.sent(resource="configmaps")] == ["list", "watch"]


async def test_a_watch_cache_which_may_lag_is_never_read(client, kube_client, proxy):
    made = await twenty(kube_client)
    assert await listed(client) == versions(made)
    assert ["resourceVersion" in each.query for each in proxy.sent(verb="list")] == [False] * 7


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
        monkeypatch.setattr(listing, name, value)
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
