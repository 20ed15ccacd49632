"""A manager's reads include its acknowledged writes, however far its watches lag."""

import math
import random
from contextlib import ExitStack

import pytest

import controllerkit as ck
from controllerkit.watch import Cache
from controllerkit.watch import running as running_cache
from controllerkit.watch.cache.write_through import WriteThrough
from tests.support import eventually
from tests.support.operators import caches_of
from tests.watch.support import (
    HOLD,
    MAPS,
    config_map,
    is_full_list,
    listen,
    names,
    ours,
    release,
    set_data,
    versions,
)

CACHES = {
    "whole": {},
    "by label": {"options": ck.ListOptions(labels="ours=yes")},
    "by field": {"options": ck.ListOptions(fields="metadata.name!=d,metadata.namespace!=none")},
    "metadata only": {"options": ck.ListOptions(labels="ours=yes"), "metadata_only": True},
}


def manager_for(client, **cache):
    caches = [ck.CacheOptions(MAPS, **cache)]
    return ck.Manager(client=client, namespaces=[client.namespace], caches=caches)


async def write_at_random(rng, client, name, stored):
    n = str(rng.random())
    if stored is None:
        obj = config_map(name, {"ours": rng.choice(["yes", "no"])}, rng.choice([None, [HOLD]]), n=n)
        await rng.choice([client.create, client.apply])(obj)
        return
    flipped = {"ours": "no" if stored["metadata"]["labels"]["ours"] == "yes" else "yes"}
    await rng.choice(
        [
            lambda: set_data(client, name, n=n),
            lambda: set_data(client, name),
            lambda: client.update({**stored, "data": {"n": n}}),
            lambda: client.patch(MAPS, name, {"metadata": {"labels": flipped}}),
            lambda: client.patch(MAPS, name, {"data": {"n": n}}, dry_run=True),
            lambda: client.delete(MAPS, name),
            lambda: client.delete(MAPS, name),
            lambda: release(client, name),
        ]
    )()


@pytest.mark.parametrize(("seed", "shape"), list(enumerate(CACHES)))
async def test_no_read_is_stale_after_random_writes_with_lag_and_relists(
    client, kube_client, proxy, seed, shape
):
    rng, truth = random.Random(seed), {}
    held = ours(client).merge(CACHES[shape].get("options"))
    async with manager_for(client, **CACHES[shape]) as manager:
        assert await manager.list(MAPS, held) == []
        (cache,) = caches_of(manager)
        with ExitStack() as faults:
            for step in range(120):
                if step % 10 == 0:
                    faults.close()
                    faults.enter_context(proxy.delay_events(rng.choice([0.005, 0.05, math.inf])))
                    faults.enter_context(
                        proxy.delay_replies(rng.choice([0, 0.03, 0.1]), where=is_full_list)
                    )
                    if rng.random() < 0.3:
                        faults.enter_context(proxy.fail_watches(410, times=1))
                elif rng.random() < 0.1:
                    cache.informers[client.namespace].reflector.relist()
                name = rng.choice("abcd")
                await write_at_random(rng, manager.client, name, truth.get(name))
                listed, read = await manager.list(MAPS, held), await manager.get(MAPS, name)
                stored = await kube_client.list(MAPS, ours(client))
                truth = dict(zip(names(stored), stored, strict=True))
                in_scope = await kube_client.list(MAPS, held)
                assert versions(listed) == versions(in_scope), step
                assert versions(filter(None, [read])).get(name) == versions(stored).get(name), step
                assert await manager.list(MAPS, held) == listed, step


async def test_a_write_is_told_to_handlers_once_and_its_echo_not_at_all(client, kube_client, proxy):
    async def reconcile(key):
        pass

    informer = ck.Informer(client, MAPS, ours(client))
    async with informer, ck.Manager(ck.Controller(informer, reconcile), client=client) as manager:
        heard = listen(informer)
        with proxy.delay_events(math.inf):
            await manager.client.create(config_map("a", n="1"))
            await set_data(manager.client, "a", n="2")
            await manager.client.delete(MAPS, "a")
        await kube_client.create(config_map("a", n="3"))
        await eventually(lambda: informer.get("a"))
    assert [(type_, n) for type_, _, n in heard] == [
        ("ADD", "1"),
        ("UPDATE", "2"),
        ("DELETE", "2"),
        ("ADD", "3"),
    ]


async def test_an_object_known_only_from_its_write_is_dropped_by_a_relist(
    client, kube_client, proxy
):
    async with manager_for(client) as manager:
        assert await manager.get(MAPS, "a") is None
        with proxy.drop_events():
            await manager.client.create(config_map("a"))
            await kube_client.delete(MAPS, "a")
            assert await manager.get(MAPS, "a")
            proxy.fail_watches(410, times=1)

            async def is_gone():
                return await manager.get(MAPS, "a") is None

            await eventually(is_gone)


async def test_a_delete_that_could_not_be_confirmed_is_never_read_past(client, proxy):
    async with manager_for(client) as manager:
        await manager.client.create(config_map("a"))
        assert await manager.get(MAPS, "a")
        with proxy.delay_events(math.inf):
            with proxy.answer(500, verb="list"):
                assert await manager.client.delete(MAPS, "a")
                with pytest.raises(ck.ApiError):
                    await manager.get(MAPS, "a")
            assert await manager.get(MAPS, "a") is None


async def test_evictions_and_deleted_collections_of_the_generated_apis_are_read_too(client, proxy):
    from kubernetes_asyncio import client as k8s

    spec = {"containers": [{"name": "web", "image": "web"}]}
    await ck.until(client, "serviceaccounts", "default", bool, timeout=30)
    await client.create(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": spec}
    )
    await client.create(config_map("a"))
    async with manager_for(client) as manager:
        assert await manager.get("pods", "a") and await manager.get(MAPS, "a")
        core, namespace = manager.client.api(k8s.CoreV1Api), client.namespace
        with proxy.delay_events(math.inf):
            eviction = k8s.V1Eviction(metadata=k8s.V1ObjectMeta(name="a"))
            await core.create_namespaced_pod_eviction("a", namespace, eviction)
            assert await manager.get("pods", "a") is None
            for _ in range(2):
                await core.delete_collection_namespaced_config_map(namespace, label_selector="ours")
                assert await manager.get(MAPS, "a") is None


async def test_writes_to_a_cluster_scoped_kind_are_read_too(client, proxy):
    kind, name = "rbac.authorization.k8s.io/v1/ClusterRole", client.namespace
    role = {
        "apiVersion": kind.rpartition("/")[0],
        "kind": "ClusterRole",
        "metadata": {"name": name},
    }
    async with manager_for(client) as manager:
        assert await manager.get(kind, name) is None
        with proxy.delay_events(math.inf):
            await manager.client.create(role)
            assert await manager.get(kind, name)
            await manager.client.delete(kind, name)
            assert await manager.get(kind, name) is None


async def test_a_write_does_not_fail_for_a_cache_that_has_closed_with_its_client(proxy):
    async with proxy.client() as client:
        cache, key = Cache(client, ck.CacheOptions("v1/ConfigMap")), ck.Key(client.namespace, "a")
        async with running_cache(cache):
            writer = WriteThrough(cache)
            writer.unsure[key] = 1
    await writer.try_confirm(key)
    assert key in writer.unsure
