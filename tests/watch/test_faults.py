"""What a cache and a controller do when the way to the server breaks."""

import asyncio
import itertools
import math
import os
import time
import tracemalloc
from collections import Counter
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

import controllerkit as ck
from controllerkit.watch import State, relist
from controllerkit.watch import reflector as reflector_module
from tests.support import eventually
from tests.watch.support import (
    MAPS,
    cache_of,
    config_map,
    create_all,
    full_lists,
    is_full_list,
    listen,
    names,
    ours,
    set_data,
    versions,
)

pytestmark = pytest.mark.usefixtures("each_protocol")


@asynccontextmanager
async def watched(client, kube_client):
    """An informer that feeds a controller, once it has reconciled the objects a, b and c."""
    await create_all(kube_client, [config_map(name, n="1") for name in "abc"])
    informer, runs = ck.Informer(client, MAPS, ours(client)), Counter()

    async def reconcile(key):
        runs[key.name] += 1

    async with informer, ck.Manager(ck.Controller(informer, reconcile), client=client) as manager:
        await eventually(lambda: len(runs) == 3)
        runs.clear()

        async def works():
            """Wait until a new change has come all the way, and so has all before it."""
            await kube_client.create(config_map("marker"))
            await eventually(lambda: "marker" in runs and manager.health().ready)
            del runs["marker"]
            heard.remove(("ADD", "marker", None))
            truth = await kube_client.list(MAPS, ours(client))
            assert versions(informer.list()) == versions(truth)

        heard = listen(informer)
        yield SimpleNamespace(
            informer=informer, heard=heard, runs=runs, health=manager.health, works=works
        )


async def test_a_silent_connection_is_noticed_and_no_change_is_missed(kube_client, proxy):
    async with proxy.client(watch_silence=1.5) as client, watched(client, kube_client) as seen:
        silence = proxy.go_silent(verb="watch", times=1)
        await eventually(lambda: silence.hits)
        await set_data(kube_client, "a", n="2")
        await seen.works()
    assert (seen.heard, seen.runs) == ([("UPDATE", "a", "2")], {"a": 1})
    assert len(full_lists(proxy)) == 1


@pytest.mark.parametrize("status", [500, 504])
async def test_a_watch_that_fails_for_good_shows_in_health_and_is_tried_again(
    client, kube_client, proxy, status
):
    def says_why():
        health = seen.health()
        assert not health.ready
        for shown in (health.kinds[MAPS], health.controllers["configmap"]):
            assert (shown.state, "etcd is ill" in shown.reason) == ("disconnected", True)
        return MAPS in health.problems[0]

    async with watched(client, kube_client) as seen:
        with proxy.fail_watches(status, "etcd is ill") as fault:
            await eventually(lambda: fault.hits >= 3 and says_why())
            assert names(seen.informer.list()) == ["a", "b", "c"]
        await seen.works()
    assert (seen.heard, len(full_lists(proxy))) == ([], 1)


@pytest.mark.parametrize(("verb", "status"), [("list", 429), ("watch", 503)])
async def test_a_busy_server_is_left_alone_for_as_long_as_it_asks(client, proxy, verb, status):
    proxy.answer(status, "Too busy.", headers={"Retry-After": "1"}, verb=verb, times=1)
    async with ck.Informer(client, MAPS, ours(client)):
        refused = proxy.sent(verb=verb)[0]
        assert proxy.requests[proxy.requests.index(refused) + 1].time - refused.time >= 1


@pytest.mark.parametrize(("verb", "status"), [("list", 503), ("watch", 429)])
async def test_plain_text_refusals_are_backed_off_from(client, proxy, verb, status):
    fault = proxy.answer(status, "Too busy.", verb=verb, times=4 if verb == "list" else 3)
    async with ck.Informer(client, MAPS, ours(client)):
        refused = [request for request in proxy.requests if request.status == status]
        assert len(refused) == fault.hits >= 3
        assert refused[2].time - refused[1].time >= 0.1


async def test_an_expired_version_costs_one_relist_and_reconciles_only_what_changed(
    client, kube_client, proxy
):
    async with watched(client, kube_client) as seen:
        with proxy.delay_events(math.inf):
            await set_data(kube_client, "a", n="2")
            proxy.fail_watches(410, times=1)
            await eventually(lambda: seen.heard)
        await seen.works()
    assert (seen.heard, seen.runs) == ([("UPDATE", "a", "2")], {"a": 1})
    assert len(proxy.sent(verb="list")) == len(proxy.sent(verb="watch")) == 2


async def test_a_watch_that_ends_normally_resumes_with_no_relist_and_no_replay(
    client, kube_client, proxy
):
    async with watched(client, kube_client) as seen:
        changed = await set_data(kube_client, "a", n="2")
        await eventually(lambda: seen.heard)
        proxy.end_watches(times=1)
        await eventually(lambda: not seen.health().ready or len(proxy.sent(verb="watch")) == 2)
        assert seen.health().ready
        await seen.works()
    resumed = proxy.sent(verb="watch")[1].query["resourceVersion"]
    assert int(resumed) >= int(changed["metadata"]["resourceVersion"])
    assert (seen.heard, len(proxy.sent(verb="list"))) == ([("UPDATE", "a", "2")], 1)


async def test_a_quiet_watch_resumes_from_its_bookmark(kube_client, proxy):
    """The server sends one two seconds before the end, if its one-second timer has had a turn."""

    def resumed_from():
        return int(proxy.sent(verb="watch")[-1].query["resourceVersion"])

    async with proxy.client(watch_silence=5.1) as client, watched(client, kube_client) as seen:
        unseen = await kube_client.create(config_map("unseen", {}))
        await eventually(lambda: resumed_from() >= int(unseen["metadata"]["resourceVersion"]))
        assert (seen.heard, seen.runs, len(full_lists(proxy))) == ([], {}, 1)


async def test_a_lagging_server_never_takes_the_cache_back_in_time(client, kube_client, proxy):
    """Only a list that names a version allows a server to answer from a stale cache."""
    stale = {"kind": "ConfigMapList", "metadata": {"resourceVersion": "1"}, "items": []}
    lagging = proxy.answer(200, stale, verb="list", where=lambda r: "resourceVersion" in r.query)
    async with watched(client, kube_client) as seen:
        proxy.cut_connections()
        await eventually(lambda: len(proxy.sent(verb="watch")) >= 2)
        proxy.fail_watches(410, times=1)
        await eventually(lambda: len(full_lists(proxy)) == 2)
        await seen.works()
    assert (lagging.hits, seen.heard) == (0, [])
    assert all(int(watch.query["resourceVersion"]) > 1 for watch in proxy.sent(verb="watch"))


@pytest.mark.parametrize("expired", [False, True])
async def test_deletes_while_disconnected_are_delivered_with_the_last_known_object(
    client, kube_client, proxy, expired
):
    async with watched(client, kube_client) as seen:
        with proxy.refuse_connections():
            if expired:
                proxy.fail_watches(410, times=1)
            await kube_client.delete(MAPS, "a")
            await kube_client.delete(MAPS, "b")
            await kube_client.create(config_map("b", n="2"))
        await seen.works()
    assert seen.heard == [("DELETE", "a", "1"), ("DELETE", "b", "1"), ("ADD", "b", "2")]
    assert set(seen.runs) == {"a", "b"}
    assert len(full_lists(proxy)) == 1 + expired


async def test_a_server_that_closes_each_watch_at_once_is_asked_ever_more_slowly(
    client, kube_client, proxy, logs, monkeypatch
):
    monkeypatch.setitem(reflector_module._LONGEST_PAUSE, State.DISCONNECTED, 0.8)
    async with watched(client, kube_client) as seen:
        with proxy.end_watches() as fault:
            await eventually(lambda: fault.hits >= 5)
            cache, states = seen.informer._cache, set()
            await eventually(lambda: cache.state is State.DISCONNECTED)
            cache.observe(lambda: states.add(cache.state))
            assert await eventually(lambda: states) == {State.DISCONNECTED}
        await seen.works()
    times = [watch.time for watch in proxy.sent(verb="watch")[1:5]]
    pauses = [b - a for a, b in itertools.pairwise(times)]
    assert all(pause >= least for pause, least in zip(pauses, (0.1, 0.2, 0.4), strict=True))
    assert len(full_lists(proxy)) == 1
    assert len([line for line in logs if line["log_level"] == "warning"]) == 1


async def test_a_server_that_is_down_costs_next_to_no_cpu(client, kube_client, proxy):
    async with watched(client, kube_client) as seen:
        reflector = seen.informer._cache.informers[client.namespace].reflector
        with proxy.refuse_connections():
            await eventually(lambda: "connect" in str(reflector.error) and reflector._failures > 1)
            cpu, clock, failures = time.thread_time(), time.monotonic(), reflector._failures
            await eventually(lambda: reflector._failures > failures)
            assert time.thread_time() - cpu < (time.monotonic() - clock) / 4
            assert seen.health().kinds[MAPS].state == "disconnected"
        await seen.works()


@pytest.mark.parametrize("after_bytes", [0, 40, 700])
async def test_a_watch_that_is_cut_in_mid_event_loses_and_repeats_nothing(
    client, kube_client, proxy, after_bytes
):
    async with watched(client, kube_client) as seen:
        proxy.cut_replies(after_bytes, verb="watch", times=1)
        for n in "234":
            await set_data(kube_client, "a", n=n)
        await seen.works()
    assert seen.heard == [("UPDATE", "a", n) for n in "234"]


async def test_an_event_past_the_size_limit_is_stepped_over_by_a_list(
    client, kube_client, proxy, timings
):
    timings(max_event_bytes=10_000)
    async with watched(client, kube_client) as seen:
        await set_data(kube_client, "a", n="2", bulk="x" * 20_000)
        await seen.works()
    assert (seen.heard, len(full_lists(proxy))) == ([("UPDATE", "a", "2")], 2)


BROKEN_PAGES = {
    "expired token": lambda proxy, **match: proxy.answer(410, **match),
    "cut": lambda proxy, **match: proxy.cut_replies(100, **match),
    "silent": lambda proxy, **match: proxy.go_silent(**match),
    "not a list": lambda proxy, **match: proxy.answer(200, {}, **match),
}


@pytest.mark.parametrize("fault", BROKEN_PAGES)
async def test_a_relist_that_breaks_off_shows_nothing_and_starts_again(
    client, kube_client, proxy, small_pages, fault
):
    async with watched(client, kube_client) as seen:
        if fault == "silent":
            client.raw.session.connection.timeout = 0.5
        later_pages = BROKEN_PAGES[fault](proxy, where=lambda request: "continue" in request.query)
        with proxy.drop_events(), later_pages:
            await set_data(kube_client, "a", n="2")
            await create_all(kube_client, [config_map(name, n="1") for name in "de"])
            await kube_client.delete(MAPS, "b")
            proxy.fail_watches(410, times=1)
            await eventually(lambda: len(full_lists(proxy)) >= 3)
            assert (seen.heard, names(seen.informer.list())) == ([], ["a", "b", "c"])
            client.raw.session.connection.timeout = 30
        await seen.works()
    assert sorted(seen.heard) == [
        ("ADD", "d", "1"),
        ("ADD", "e", "1"),
        ("DELETE", "b", "1"),
        ("UPDATE", "a", "2"),
    ]


async def test_a_first_list_whose_token_expires_starts_again(
    client, kube_client, proxy, small_pages
):
    await create_all(kube_client, [config_map(name) for name in "abcd"])
    expired = proxy.answer(410, times=1, where=lambda request: "continue" in request.query)
    async with ck.Informer(client, MAPS, ours(client)) as informer:
        assert (names(informer.list()), expired.hits) == (list("abcd"), 1)


async def test_readers_see_a_relist_whole_or_not_at_all(client, kube_client, proxy, small_pages):
    await create_all(kube_client, [config_map(f"old-{n}") for n in range(10)])
    async with ck.Informer(client, MAPS, ours(client)) as informer:
        before, views = tuple(names(informer.list())), set()
        informer.subscribe(lambda _: views.add(tuple(names(informer.list()))))
        with proxy.delay_events(math.inf):
            await asyncio.gather(*(kube_client.delete(MAPS, name) for name in before))
            made = await create_all(kube_client, [config_map(f"new-{n}") for n in range(10)])
            proxy.fail_watches(410, times=1)
            async with asyncio.timeout(30):
                while len(proxy.sent(verb="watch")) < 2:
                    views.add(tuple(names(informer.list())))
                    await asyncio.sleep(0)
    assert views == {before, tuple(names(made))}


async def test_a_relist_peaks_below_one_and_a_half_times_the_steady_memory(kube_client, timings):
    timings(page_size=4)
    objects = [config_map(f"o{n}", n=os.urandom(25_000).hex()) for n in range(120)]
    await create_all(kube_client, objects)
    tracemalloc.start()
    try:
        async with cache_of(kube_client, options=ours(kube_client)) as cache:
            steady = tracemalloc.get_traced_memory()[0]
            tracemalloc.reset_peak()
            await relist(cache)
            peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 120 * 50_000 < steady < peak < 1.5 * steady


async def test_a_relist_does_not_wait_for_a_silent_list(client, kube_client, proxy):
    async with cache_of(client, options=ours(client)) as cache:
        silence = proxy.go_silent(where=is_full_list, times=1)
        proxy.fail_watches(410, times=1)
        await eventually(lambda: silence.hits)
        await kube_client.create(config_map("a"))
        await asyncio.wait_for(relist(cache), 15)
        assert list(cache.store.entries) == [(client.namespace, "a")]


async def test_a_reconnected_cache_is_not_running_until_it_has_caught_up(
    client, kube_client, proxy
):
    async with cache_of(client, options=ours(client)) as cache:
        sizes = []
        cache.observe(
            lambda: cache.state is State.RUNNING and sizes.append(len(cache.store.entries))
        )
        with proxy.delay_events(0.2):
            with proxy.refuse_connections():
                await create_all(kube_client, [config_map(name) for name in "abc"])
            await eventually(lambda: sizes)
        assert sizes[0] == 3
