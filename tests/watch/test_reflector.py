"""The loop's timing, and its races with relists and writes, on virtual time."""

import asyncio
import itertools
import random
from contextlib import AsyncExitStack

import pytest

import controllerkit as ck
from controllerkit.client import ApiResource, History, split_members
from controllerkit.objects import encode
from controllerkit.watch import Cache, State, relist
from tests.support import eventually, virtual_time
from tests.watch.support import MAPS, Script, cache_of, listen, names


def now():
    return asyncio.get_running_loop().time()


def held(cache):
    return {key.name: entry.version for key, entry in cache.store.entries.items()}


def truth(script):
    return {name: obj["metadata"]["resourceVersion"] for name, obj in script.objects.items()}


def acknowledge(cache, name, version, obj):
    """Store a write's reply, as a manager does."""
    feed, key = cache.informers[None], ck.Key("ns", name)
    if feed.gets_ahead(key, version):
        feed.put(key, obj and cache.maker.make(split_members(encode(obj))))


@virtual_time
async def test_an_hour_of_outage_costs_few_requests_and_few_log_lines(logs):
    script = Script()
    async with cache_of(script) as cache:
        script.error = OSError("down")
        script.cut()
        await asyncio.sleep(3600)
        assert cache.state is State.DISCONNECTED
        assert "down" in str(cache.error)
        pauses = [b - a for a, b in itertools.pairwise(script.times_of("probe"))][10:]
        assert 4 <= min(pauses) < 5 < 7 < max(pauses) <= 8.001
        assert 0 < len(logs) < 10
        script.error = None
        await eventually(lambda: cache.state is State.RUNNING, timeout=9)


@virtual_time
async def test_relist_cuts_a_backoff_pause_short():
    script = Script()
    async with cache_of(script) as cache:
        script.error = OSError("down")
        script.cut()
        await eventually(lambda: len(script.times_of("probe")) == 10, timeout=100)
        script.error, started = None, now()
        script.put("a")
        await relist(cache)
        assert now() - started < 0.01
        assert held(cache) == truth(script)


@virtual_time
async def test_relist_does_not_cut_retry_after_short():
    script = Script()
    async with cache_of(script) as cache:
        script.error = ck.ApiError("busy", 429, retry_after=20)
        script.cut()
        (refused,) = await eventually(lambda: script.times_of("probe"))
        script.error = None
        await relist(cache)
        assert 20 <= script.times_of("list")[-1] - refused < 21


@pytest.mark.parametrize("silent", ["list", "probe"])
@virtual_time
async def test_relist_cuts_a_silent_request_short(silent):
    script = Script()
    async with cache_of(script) as cache:
        script.calls.clear()
        script.list_seconds = 3600
        cache.informers[None].reflector.relist() if silent == "list" else script.cut()
        await eventually(lambda: script.times_of(silent))
        script.list_seconds, started = 0, now()
        script.put("a")
        await relist(cache)
        assert now() - started < 0.01
        assert held(cache) == truth(script)


@virtual_time
async def test_relists_that_come_faster_than_a_list_takes_still_return():
    script = Script()
    async with cache_of(script) as cache, asyncio.TaskGroup() as tasks:
        script.list_seconds = 5
        first = tasks.create_task(relist(cache))
        while not first.done():
            assert now() < 30
            tasks.create_task(relist(cache))
            await asyncio.sleep(0.5)


@virtual_time
async def test_relist_is_not_answered_by_a_list_that_began_before_it():
    script = Script()
    async with cache_of(script) as cache, asyncio.TaskGroup() as tasks:
        script.list_seconds, script.lagging = 0.5, True
        for n in range(4):
            tasks.create_task(relist(cache))
            await asyncio.sleep(0.1)
            script.put("a", n=str(n))
        await relist(cache)
        assert held(cache) == truth(script)


@virtual_time
async def test_relist_from_a_handler_loses_no_notification():
    script = Script()
    async with cache_of(script) as cache:
        heard = []

        def handler(old, new):
            heard.append(new.key.name)
            cache.informers[None].reflector.relist()

        cache.subscribe(handler)
        for n in range(300):
            script.put(f"o{n}")
        await eventually(lambda: len(heard) >= 300 and len(script.times_of("list")) > 2)
        assert sorted(heard) == sorted(script.objects)


@virtual_time
async def test_closing_a_cache_releases_those_who_wait_for_a_relist():
    script = Script()
    async with cache_of(script) as cache:
        script.list_seconds = 3600
        waiting = asyncio.create_task(relist(cache))
        await eventually(lambda: len(script.times_of("list")) == 2)
    await asyncio.wait_for(waiting, 1)


@pytest.mark.parametrize("turns", range(8))
@virtual_time
async def test_a_relist_never_swallows_the_cancellation_that_closes_the_cache(turns):
    async with asyncio.timeout(5), cache_of(Script()) as cache:
        cache.informers[None].reflector.relist()
        for _ in range(turns):
            await asyncio.sleep(0)
    assert (len(cache._tasks), now()) == (0, 0)


@pytest.mark.parametrize("then", ["reconnect", "relist"])
@virtual_time
async def test_a_write_that_a_restore_undid_does_not_stay_in_the_cache(then):
    """The server is back at the very version of the watch, so only the write can tell."""
    script = Script()
    script.put("kept")
    async with cache_of(script) as cache:
        script.lagging = True
        undone = script.put("undone")
        acknowledge(cache, "undone", script.version, undone)
        del script.objects["undone"], script.log[-1]
        script.version -= 1
        await relist(cache) if then == "relist" else script.cut()
        await eventually(lambda: held(cache) == truth(script))


@pytest.mark.parametrize("seed", range(20))
@virtual_time
async def test_relists_between_writes_and_late_events_never_take_a_key_back_in_time(seed):
    rng, script = random.Random(seed), Script()
    history = {name: [(0, None)] for name in "abcd"}
    floor = dict.fromkeys(history, 0)  # The cache must be at least this new.
    async with cache_of(script) as cache, asyncio.TaskGroup() as tasks:
        told = {}

        def handler(old, new):
            name = (new or old).key.name
            assert told.get(name) == (old and old.version)
            told[name] = new and new.version

        def check():
            for name, states in history.items():
                shown = held(cache).get(name)
                fits = [at for at, state in states if state == shown and at >= floor[name]]
                assert fits, f"{name} went back to {shown}"
                floor[name] = fits[0]

        async def reply(name, version, obj):
            await asyncio.sleep(rng.choice([0, 0, 0.1, 1]))
            acknowledge(cache, name, version, obj)
            floor[name] = max(floor[name], version)

        cache.subscribe(handler)
        for _ in range(200):
            name, roll = rng.choice("abcd"), rng.random()
            if roll < 0.6:
                gone = name in script.objects and roll < 0.2
                obj = script.delete(name) if gone else script.put(name)
                history[name].append((script.version, truth(script).get(name)))
                if rng.random() < 0.6:
                    tasks.create_task(reply(name, script.version, obj))
            elif roll < 0.75:
                script.list_seconds = rng.choice([0, 0.2, 2])
                tasks.create_task(relist(cache))
            elif roll < 0.8:
                script.cut()
            elif roll < 0.93:
                script.lagging = True
            else:
                script.catch_up()
            await asyncio.sleep(rng.choice([0, 0.01, 0.3]))
            check()
        script.catch_up()
        await asyncio.sleep(60)
        assert held(cache) == truth(script) == {name: v for name, v in told.items() if v}
        assert not cache.informers[None]._ahead


@virtual_time
async def test_a_fault_inside_the_loop_shows_and_is_followed_by_a_list(logs, monkeypatch):
    script = Script()
    async with cache_of(script) as cache:
        with monkeypatch.context() as patch:
            patch.setattr(cache.maker, "make", lambda *_: 1 / 0)
            script.put("a")
            await eventually(lambda: "ZeroDivisionError" in str(cache.error))
        await eventually(lambda: held(cache) == truth(script) and cache.state is State.RUNNING)
    assert logs[0]["event"] == "watch failed; listing again"


@virtual_time
async def test_any_object_with_list_and_watch_feeds_an_informer():
    script = Script()
    script.put("a", n="1")
    async with ck.Informer(script, MAPS, ck.ListOptions(limit=7)) as informer:
        heard = listen(informer)
        script.put("b", n="1")
        await eventually(lambda: heard)
        script.cut()
        script.delete("a")
        await eventually(lambda: len(heard) == 2)
        assert heard == [("ADD", "b", "1"), ("DELETE", "a", "1")]
        assert names(informer.list()) == ["b"]
        assert len(script.times_of("list")) == 1


@virtual_time
async def test_a_source_that_fails_at_the_start_is_named():
    script = Script()
    script.error = KeyError("region")
    with pytest.raises(ck.Unreachable, match="source failed: KeyError: 'region'"):
        async with ck.Informer(script, MAPS):
            pass


@virtual_time
async def test_cancelling_an_informer_while_it_syncs_leaves_nothing_behind():
    script = Script()
    script.list_seconds = 3600
    informer = ck.Informer(script, MAPS, resync=1)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(5), informer:
            pass
    script.list_seconds = 0
    async with informer:
        assert informer.list() == []


@virtual_time
async def test_resync_repeats_every_object_without_a_request():
    script = Script()
    script.put("a", n="1")
    async with ck.Informer(script, MAPS, resync=10) as informer:
        heard = listen(informer)
        await asyncio.sleep(35)
    assert heard == [("UPDATE", "a", "1")] * 3
    assert [verb for _, verb in script.calls] == ["list", "watch"]


@pytest.mark.parametrize("version", ["", "0"])
@pytest.mark.parametrize("gap", ["cut", "normal end"])
@virtual_time
async def test_a_source_whose_lists_have_no_version_is_listed_after_each_gap(version, gap):
    class Unversioned(Script):
        async def list(self, options):
            return (await super().list(options))._replace(resource_version=version)

        async def watch(self, options):
            assert options.resource_version is None
            for obj in list(self.objects.values()):
                yield "ADDED", obj
            await asyncio.sleep(30)
            if gap == "cut":
                raise ConnectionResetError

    script = Unversioned()
    script.put("kept", n="1")
    script.put("gone", n="1")
    async with ck.Informer(script, MAPS) as informer:
        heard = listen(informer)
        acknowledge(informer._cache, "ours", 9, script.put("ours", n="1"))
        await asyncio.sleep(1)
        del script.objects["gone"], script.objects["ours"]
        await asyncio.sleep(35)
        assert heard == [("ADD", "ours", "1"), ("DELETE", "gone", "1"), ("DELETE", "ours", "1")]
        assert len(script.times_of("list")) == 2


@virtual_time
async def test_quiet_watches_of_one_server_share_one_probe_and_all_learn_of_a_restore():
    class Quiet(Script):
        async def watch(self, options):
            self._called("watch")
            await asyncio.sleep(72)
            for event in ():
                yield event

    script, history = Quiet(), History()
    script.put("undone")
    script.list_seconds = 0.1
    async with AsyncExitStack() as stack:
        caches = [Cache(script, ck.CacheOptions(MAPS)) for _ in range(30)]
        for cache in caches:
            stack.push_async_callback(cache.close)
            cache.start()
            source = cache.informers[None].source
            source.history, source.watch_seconds = history, 72
        await asyncio.sleep(10 * 72 + 5)
        counts = [len(script.times_of(verb)) for verb in ("list", "watch")]
        assert counts == [30, 30 * 11]
        assert 5 <= len(script.times_of("probe")) <= 20
        script.objects, script.version = {}, 1
        await asyncio.sleep(2 * 72)
        assert not any(held(cache) for cache in caches)


@virtual_time
async def test_a_resource_whose_versions_keep_falling_stops_alarming_the_others():
    history, heard = History(), []
    odd, sound = (ApiResource(ck.GVK("g", "v1", name), name, True) for name in ("Odd", "Sound"))
    history.listen(odd, lambda: heard.append("odd"))
    history.listen(sound, lambda: heard.append("sound"))
    for _ in range(10):
        history.went_back(odd)
    assert (heard.count("odd"), heard.count("sound")) == (10, 3)
    await asyncio.sleep(601)
    history.went_back(odd)
    assert heard.count("sound") == 4


@virtual_time
async def test_objects_that_come_and_go_leave_no_shared_values_behind():
    script = Script()
    async with cache_of(script) as cache:
        for n in range(500):
            script.put("a", labels={"round": str(n)})
        await eventually(lambda: held(cache) == truth(script))
        assert len(cache.maker._shared) < 50
