"""Informers against a healthy server."""

import asyncio
import json

import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap, Namespace
from controllerkit.watch import CacheOptions, Pool, State
from tests.support import eventually
from tests.watch.support import (
    MAPS,
    cache_of,
    config_map,
    create_all,
    full_lists,
    listen,
    names,
    new_namespace,
    ours,
    set_data,
    summary,
)


async def test_the_first_list_comes_in_gzipped_pages_and_the_watch_starts_at_its_version(
    client, kube_client, proxy, small_pages
):
    made = await create_all(kube_client, [config_map(f"o{n}", n="<" * 30_000) for n in range(7)])
    async with ck.Informer(client, ConfigMap, ours(client)) as informer:
        assert names(informer.list()) == names(made)
        assert informer.get("o6").data == {"n": "<" * 30_000}
    pages, (watch,) = proxy.sent(verb="list"), proxy.sent(verb="watch")
    assert ["continue" in page.query for page in pages] == [False, True, True]
    assert all("gzip" in page.headers["accept-encoding"] for page in pages)
    assert not any({"resourceVersion", "sendInitialEvents"} & set(page.query) for page in pages)
    newest = max(int(obj["metadata"]["resourceVersion"]) for obj in made)
    assert int(watch.query["resourceVersion"]) >= newest
    assert "sendInitialEvents" not in watch.query


async def test_handlers_hear_of_what_exists_and_then_of_each_change(kube_client):
    await kube_client.create(config_map("a", n="1"))
    async with ck.Informer(kube_client, "configmaps", ours(kube_client)) as informer:
        heard = []
        unsubscribe = informer.subscribe(heard.append)
        await set_data(kube_client, "a", n="2")
        await kube_client.delete(MAPS, "a")
        await eventually(lambda: len(heard) == 3)
        unsubscribe()
        await kube_client.create(config_map("b"))
        await eventually(lambda: informer.get("b"))
    assert [summary(change) for change in heard] == [
        ("ADD", "a", "1"),
        ("UPDATE", "a", "2"),
        ("DELETE", "a", "2"),
    ]
    assert [change.initial for change in heard] == [True, False, False]
    assert [change.old and change.old["data"] for change in heard] == [None, {"n": "1"}, None]
    assert {change.gvk for change in heard} == {ck.GVK("", "v1", "ConfigMap")}


async def test_a_handler_that_raises_disturbs_no_other(kube_client, logs):
    async with ck.Informer(kube_client, MAPS, ours(kube_client)) as informer:
        informer.subscribe(lambda change: 1 / 0)
        heard = listen(informer)
        await create_all(kube_client, [config_map("a"), config_map("b")])
        await eventually(lambda: len(heard) == 2)
    assert [line["event"] for line in logs] == ["change handler failed"] * 2


async def test_listed_and_watched_objects_have_their_kind_and_no_managed_fields(kube_client):
    listed = await kube_client.create(config_map("listed", n="1"))
    async with ck.Informer(kube_client, MAPS, ours(kube_client)) as informer:
        watched = await kube_client.create(config_map("watched", n="1"))
        await eventually(lambda: informer.get("watched"))
        for obj in (listed, watched):
            del obj["metadata"]["managedFields"]
        assert informer.list() == [listed, watched]
        assert informer.get("listed")["kind"] == "ConfigMap"


async def test_a_reader_cannot_corrupt_the_cache(kube_client):
    await kube_client.create(config_map("a", n="1"))
    async with ck.Informer(kube_client, ConfigMap, ours(kube_client)) as informer:
        informer.get("a").data["n"] = "2"
        informer.list()[0].metadata.labels.clear()
        assert informer.list(ck.ListOptions(labels="ours"))[0].data == {"n": "1"}


async def test_an_object_that_leaves_the_selector_is_a_delete_with_its_old_labels(kube_client):
    await kube_client.create(config_map("a"))
    async with ck.changes(kube_client, ConfigMap, ours(kube_client)) as stream:
        await anext(stream)
        await kube_client.patch(MAPS, "a", {"metadata": {"labels": {"ours": None}}})
        change = await anext(stream)
    assert (change.type, change.object.metadata.labels) == ("DELETE", {"ours": "yes"})


async def test_an_event_of_six_megabytes_arrives_without_a_relist(client, kube_client, proxy):
    async with ck.Informer(client, MAPS, ours(client)) as informer:
        await kube_client.create(config_map("big", n="<" * 1_000_000))
        assert len((await eventually(lambda: informer.get("big")))["data"]["n"]) == 1_000_000
    assert len(proxy.sent(verb=["list", "watch"])) == 2


async def test_indexes_follow_changes(kube_client):
    await create_all(
        kube_client,
        [config_map(name, {"ours": "yes", "tier": name}, n="red blue") for name in "ab"],
    )
    indexes = {"colour": lambda obj: obj.data["n"].split()}
    async with ck.Informer(kube_client, ConfigMap, ours(kube_client), indexes=indexes) as informer:
        in_a = ck.ListOptions(kube_client.namespace, labels="tier in (a, c)")
        assert names(informer.list(index=("colour", "red"))) == ["a", "b"]
        assert names(informer.list(in_a, index=("colour", "blue"))) == ["a"]
        change = {"metadata": {"labels": {"tier": "c"}}, "data": {"n": "green"}}
        await kube_client.patch(MAPS, "b", change)
        await kube_client.delete(MAPS, "a")
        await eventually(lambda: not informer.get("a"))
        assert informer.list(index=("colour", "red")) == []
        assert names(informer.list(in_a, index=("colour", "green"))) == ["b"]
        with pytest.raises(ValueError, match='no index "color"; did you mean "colour"'):
            informer.list(index=("color", "red"))
        with pytest.raises(ValueError, match="only namespace, labels and fields"):
            informer.list(ck.ListOptions(limit=1))


async def test_a_metadata_only_cache_never_receives_the_rest(client, kube_client, proxy):
    await kube_client.create(config_map("listed", n="1"))
    async with ck.Informer(client, MAPS, ours(client), metadata_only=True) as informer:
        await kube_client.create(config_map("watched", n="1"))
        await eventually(lambda: informer.get("watched"))
        for obj in informer.list():
            assert set(obj) == {"apiVersion", "kind", "metadata"}
            assert (obj["kind"], obj["metadata"]["labels"]) == ("ConfigMap", {"ours": "yes"})
    assert "as=PartialObjectMetadataList;" in proxy.sent(verb="list")[0].headers["accept"]
    assert "as=PartialObjectMetadata;" in proxy.sent(verb="watch")[0].headers["accept"]


async def test_a_transform_decides_what_is_kept_and_its_failure_loses_nothing(kube_client, logs):
    def without_bulk(obj):
        del obj.data["bulk"]
        return obj

    await kube_client.create(config_map("listed", n="1", bulk="x"))
    async with ck.Informer(
        kube_client, ConfigMap, ours(kube_client), transform=without_bulk
    ) as inf:
        await kube_client.create(config_map("odd", n="2"))
        await kube_client.create(config_map("watched", n="3", bulk="x"))
        await eventually(lambda: inf.get("watched"))
        assert [obj.data for obj in inf.list()] == [{"n": "1"}, {"n": "2"}, {"n": "3"}]
    assert [line["key"] for line in logs] == [f"{kube_client.namespace}/odd"]


async def test_a_large_cache_is_compressed_and_reads_alike_from_any_thread(kube_client):
    text = json.dumps({f"setting-{n}": n * n for n in range(100)})
    await create_all(kube_client, [config_map(f"o{n}", n=f"{n}{text}") for n in range(240)])
    async with (
        ck.Informer(kube_client, MAPS, ours(kube_client)) as informer,
        cache_of(kube_client, options=ours(kube_client), compress=False) as plain,
    ):
        entries = informer._cache.store.entries
        assert {k: e.data for k, e in entries.items()} == {
            k: e.packed for k, e in plain.store.entries.items()
        }
        assert all(len(e.packed) < len(e.data) / 4 for e in list(entries.values())[200:])

        def read():
            return all(
                informer.get(f"o{n}")["data"]["n"] == f"{n}{text}" for n in [*range(70, 100)] * 50
            )

        assert all(await asyncio.gather(*(asyncio.to_thread(read) for _ in range(4))))


async def test_list_watch_merges_its_defaults_into_each_call(kube_client):
    await create_all(kube_client, [config_map(n, {"ours": "yes", "tier": n}) for n in "ab"])
    await kube_client.create(config_map("foreign", {"tier": "a"}))
    source, in_a = ck.ListWatch(kube_client, MAPS, ours(kube_client)), {"tier": "a"}
    page = await source.list(ck.ListOptions(labels=in_a))
    assert names(page.items) == ["a"]
    await kube_client.delete(MAPS, "foreign")
    await kube_client.delete(MAPS, "b")
    events = source.watch(ck.ListOptions(resource_version=page.resource_version))
    event = await anext(events)
    await events.aclose()
    assert (event.type, names([event.object])) == ("DELETED", ["b"])
    async with ck.Informer(source, options=ck.ListOptions(labels=in_a)) as informer:
        assert names(informer.list()) == ["a"]


async def test_a_subclass_of_list_watch_is_asked_and_survives_faults(
    client, kube_client, proxy, small_pages
):
    class Counting(ck.ListWatch):
        pages = 0

        async def list(self, options=None):
            self.pages += 1
            return await super().list(options)

    await create_all(kube_client, [config_map(name) for name in "abcd"])
    source = Counting(client, ConfigMap, ours(client))
    async with ck.Informer(source) as informer:
        assert (names(informer.list()), source.pages) == (list("abcd"), 2)
        with proxy.fail_watches(410):
            await kube_client.delete(MAPS, "a")
            await eventually(lambda: names(informer.list()) == list("bcd"))
        await kube_client.create(config_map("e"))
        assert isinstance(await eventually(lambda: informer.get("e")), ConfigMap)


async def test_each_of_several_namespaces_has_its_own_watch(client, kube_client, proxy):
    first, second, outside = [await new_namespace(kube_client) for _ in range(3)]
    await create_all(kube_client, [config_map("a", namespace=n) for n in (first, second, outside)])
    options = ck.ListOptions(labels="ours")
    async with cache_of(client, namespaces=[first, second], options=options) as cache:
        assert set(cache.store.entries) == {(first, "a"), (second, "a")}
        with proxy.answer(500, namespace=first):
            proxy.fail_watches(410, namespace=first, times=1)
            await kube_client.delete(MAPS, ck.Key(first, "a"))
            await kube_client.create(config_map("b", namespace=second))
            await eventually(lambda: (second, "b") in cache.store.entries)
            await eventually(lambda: cache.state is State.DISCONNECTED)
        await eventually(lambda: cache.state is State.RUNNING)
        assert set(cache.store.entries) == {(second, "a"), (second, "b")}
    assert len(proxy.sent(namespace=second)) == 2


async def test_a_cluster_scoped_kind_is_watched_once_whatever_the_namespaces(client, proxy):
    async with cache_of(client, Namespace, namespaces=["a", "b", "c"]) as cache:
        assert ("", "default") in cache.store.entries
        assert len(proxy.open_watches()) == 1
    async with ck.Informer(client, Namespace, ck.ListOptions("a")) as informer:
        assert informer.get("default").metadata.name == "default"


async def test_the_pool_shares_a_cache_until_its_last_user_leaves(client, proxy):
    pool = Pool(client, [CacheOptions(ConfigMap, options=ours(client))], None, "test")
    shared = await asyncio.gather(*map(pool.acquire, [ConfigMap, "cm", MAPS]))
    narrowed = await pool.acquire(MAPS, ck.ListOptions(labels="tier"))
    assert list(pool) == [*set(shared), narrowed]
    for cache in pool:
        await cache.wait_synced()
    assert len(full_lists(proxy)) == len(proxy.open_watches()) == 2
    for cache in (narrowed, *shared[1:]):
        await pool.release(cache)
    await eventually(lambda: len(proxy.open_watches()) == 1)
    assert await pool.find("configmaps") is shared[0]
    await pool.release(shared[0])
    await eventually(lambda: not proxy.open_watches())
    assert (list(pool), await pool.find(MAPS)) == ([], None)


async def test_an_informer_is_read_only_while_it_runs(kube_client):
    informer = ck.Informer(kube_client, MAPS, ours(kube_client))
    async with informer:
        async with informer:
            pass
        assert informer.get("a") is None
        with pytest.raises(TypeError, match="plain function"):
            informer.subscribe(asyncio.sleep)
    with pytest.raises(RuntimeError, match="not running"):
        informer.get("a")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"kind": None}, TypeError, "needs a kind"),
        ({"client": "pods"}, TypeError, "fed by a Client"),
        ({"resync": 0}, ValueError, "resync must be a positive"),
        ({"options": "app=web"}, TypeError, "options is a ListOptions"),
        ({"indexes": ["node"]}, TypeError, "indexes maps names"),
        ({"transform": "slim"}, TypeError, "transform is a function"),
    ],
)
def test_wrong_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        ck.Informer(**{"client": ck.Client(), "kind": MAPS, **arguments})


@pytest.mark.parametrize(
    ("kind", "fields", "error", "message"),
    [
        ("configmapz", "metadata.name=a", ck.KindNotServed, 'did you mean "configmap'),
        (MAPS, "data.n=1", ck.ApiError, "cannot list configmaps .*data.n"),
        ("tokenreviews", "metadata.name=a", ck.ApiError, "cannot list tokenreviews"),
    ],
)
async def test_what_patience_cannot_cure_is_raised_on_entering(
    kube_client, kind, fields, error, message
):
    with pytest.raises(error, match=message):
        async with (
            asyncio.timeout(20),
            ck.Informer(kube_client, kind, ck.ListOptions(fields=fields)),
        ):
            pass


async def test_a_read_beyond_what_an_informer_follows_raises(kube_client):
    await create_all(kube_client, [config_map(name, {"app": "web", "n": name}) for name in "ab"])
    followed = ck.ListOptions(kube_client.namespace, labels="app=web")
    async with ck.Informer(kube_client, MAPS, followed, metadata_only=True) as informer:
        assert names(informer.list()) == ["a", "b"]
        assert names(informer.list(ck.ListOptions(labels="n=b"))) == ["b"]
        for beyond in (
            ck.ListOptions("elsewhere"),
            ck.ListOptions(ck.ALL_NAMESPACES),
            ck.ListOptions(labels="app in (web,db)"),
            ck.ListOptions(fields="data.n=1"),
        ):
            with pytest.raises(ck.PermanentError, match="cannot list v1/ConfigMap"):
                informer.list(beyond)
        with pytest.raises(ck.PermanentError, match="narrowed to the namespace"):
            informer.get(ck.Key("elsewhere", "a"))
