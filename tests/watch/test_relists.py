"""A relist makes a cache equal to its server, and an outage is followed by one."""

import asyncio
import time
from collections import Counter
from contextlib import AsyncExitStack

import pytest

import controllerkit as ck
from controllerkit.client import History
from controllerkit.testing import FaultProxy, install
from controllerkit.watch import Cache, reflector, relist, running
from controllerkit.watch.cache.store import Store
from controllerkit.watch.source import CustomSource
from tests.support import eventually, virtual_time
from tests.support.operators import caches_of
from tests.watch.support import (
    MAPS,
    Script,
    Widgets,
    cache_of,
    config_map,
    create_all,
    new_namespace,
    ours,
    set_data,
)


@pytest.fixture
def prompt_rechecks(timings):
    timings(soonest_recheck=0, recheck_spread=0)


@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.usefixtures("prompt_rechecks")
async def test_a_default_that_a_crd_gains_reaches_the_cache(kube_client, busy):
    """The server ends the watch a little later. That of a busy kind can then resume."""
    widgets = Widgets()
    await install(kube_client, crd := widgets.crd())
    await kube_client.create(widgets("a"))
    async with ck.Informer(kube_client, widgets.kind) as informer:
        size = {"size": {"type": "integer", "default": 3}}
        schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        schema["properties"] = {"spec": {"type": "object", "properties": size}}
        await install(kube_client, crd)

        async def has_default():
            if busy:
                await kube_client.apply(widgets("other", at=str(time.monotonic())))
            return informer.get("a")["spec"] == {"size": 3}

        await eventually(has_default)
        assert informer.get("a")["metadata"]["generation"] == 1


async def test_a_relist_tells_nothing_of_what_has_not_changed(kube_client, widgets):
    """The reply to a write orders a custom object's metadata differently from a list of it."""
    caches = [ck.CacheOptions(widgets.kind, metadata_only=True)]
    async with ck.Manager(client=kube_client, caches=caches) as manager:
        await manager.list(widgets.kind)
        await manager.client.create(widgets("a"))
        (cache,) = caches_of(manager)
        heard = []
        cache.subscribe(lambda old, new: heard.append(new))
        await relist(cache)
        assert (len(cache.entries()), heard) == (1, [])


@pytest.mark.usefixtures("prompt_rechecks")
async def test_a_restored_server_that_has_overtaken_the_cache_is_listed_again(
    own_control_plane, monkeypatch
):
    monkeypatch.setitem(reflector._LONGEST_PAUSE, reflector.State.DISCONNECTED, 0.2)
    async with own_control_plane.client() as client:
        namespace = await new_namespace(client)
    async with (
        own_control_plane.client(namespace=namespace) as admin,
        FaultProxy(own_control_plane, namespace=namespace) as proxy,
        proxy.client() as client,
    ):
        await admin.create(config_map("kept", n="old"))
        snapshot = await own_control_plane.snapshot()
        await create_all(admin, [config_map(f"filler-{n}", {}) for n in range(60)])
        await set_data(admin, "kept", n="lost")
        await admin.create(config_map("ghost", n="lost"))
        async with ck.Informer(client, MAPS, ours(client)) as informer:
            with proxy.refuse_connections():
                await own_control_plane.restore(snapshot)
                await create_all(admin, [config_map(f"other-{n}", {}) for n in range(120)])
            truth = await admin.list(MAPS, ours(client))
            assert [each["data"] for each in truth] == [{"n": "old"}]
            await eventually(lambda: [each["data"] for each in informer.list()] == [{"n": "old"}])


@virtual_time
async def test_the_lists_after_an_outage_are_spread_and_come_once():
    script, history = Script(), History()
    script.put("a")
    async with AsyncExitStack() as stack:
        for _ in range(100):
            cache = Cache(script, ck.CacheOptions(MAPS))
            stack.push_async_callback(cache.close)
            cache.start()
            cache.informers[None].source.history = history
        await asyncio.sleep(1)
        script.error = ConnectionRefusedError()
        script.cut()
        await asyncio.sleep(30)
        script.error, script.calls = None, []
        await asyncio.sleep(3600)
        per_second = Counter(map(int, script.times_of("list")))
        assert per_second.total() == 100
        assert max(per_second.values()) <= 15


@virtual_time
@pytest.mark.parametrize(("quiet", "lists"), [(6, 0), (60, 2)], ids=["busy", "silent"])
async def test_connections_that_are_merely_cut_cause_few_lists(quiet, lists):
    script = Script()
    async with cache_of(script):
        script.calls = []
        for _ in range(15):
            await asyncio.sleep(quiet)
            script.cut()
        await asyncio.sleep(60)
        assert len(script.times_of("list")) == lists


@virtual_time
async def test_catching_up_costs_no_more_for_each_of_many_namespaces(monkeypatch):
    looks = Counter()
    keys_in = Store.keys_in

    def counted(store, namespace):
        looks["keys"] += len(found := keys_in(store, namespace))
        return found

    monkeypatch.setattr(Store, "keys_in", counted)
    scripts = {f"n{n}": Script() for n in range(50)}
    for namespace, script in scripts.items():
        script.put("a")["metadata"]["namespace"] = namespace
    cache = Cache(Script(), ck.CacheOptions(MAPS), namespaces=list(scripts))
    monkeypatch.setattr(cache, "_source_for", lambda n: CustomSource(scripts[n], ck.ListOptions()))
    async with running(cache):
        scripts["n7"].objects.clear()
        looks.clear()
        await relist(cache)
        assert (len(cache.entries()), looks["keys"]) == (49, 50)
