"""Kinds that are forbidden, that come and go, or whose objects cannot be read."""

import asyncio

import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap
from controllerkit.testing import install
from controllerkit.watch import Cache, CacheOptions, Reflector, State
from controllerkit.watch.cache.namespace_informer import NamespaceInformer
from tests.support import eventually
from tests.watch.support import (
    MAPS,
    Widgets,
    allow,
    cache_of,
    config_map,
    full_lists,
    names,
    new_namespace,
    ours,
)


async def enter(context):
    async with context:
        pass


async def idle(key):
    pass


READERS = {
    "informer": lambda client: enter(ck.Informer(client, MAPS, ours(client))),
    "stream": lambda client: enter(ck.changes(client, MAPS, ours(client))),
    "wait": lambda client: ck.until(client, MAPS, "a", bool),
    "controller": lambda client: enter(
        ck.Manager(ck.Controller(MAPS, idle), client=client, namespaces=[client.namespace])
    ),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(("allowed", "verb"), [("watch", "list"), ("list", "watch")])
async def test_a_forbidden_kind_is_an_error_that_names_verb_resource_and_namespace(
    kube_client, proxy, reader, allowed, verb
):
    await allow(kube_client, "reader", allowed)
    message = f'{verb}.* configmaps in namespace "{kube_client.namespace}"'
    async with proxy.client(user="reader") as client:
        with pytest.raises(ck.Forbidden, match=message):
            await asyncio.wait_for(READERS[reader](client), 20)


async def test_reads_raise_while_permission_is_withdrawn_and_resume_when_it_is_back(
    kube_client, proxy
):
    await allow(kube_client, "reader", "list", "watch")
    async with (
        proxy.client(user="reader") as client,
        ck.Informer(client, MAPS, ours(client)) as inf,
    ):
        await allow(kube_client, "reader")
        proxy.cut_connections()
        await eventually(lambda: inf._cache.state is State.FORBIDDEN)
        with pytest.raises(ck.Forbidden):
            inf.get("a")
        await kube_client.create(config_map("a"))
        await allow(kube_client, "reader", "list", "watch")
        await eventually(lambda: inf._cache.state is State.RUNNING)
        await eventually(lambda: inf.get("a"))


async def test_a_deleted_crd_stops_only_its_controller_which_resumes_by_itself(
    client, kube_client, proxy, widgets
):
    runs = []

    async def reconcile(key):
        runs.append(key.name)

    await kube_client.create(widgets("first"))
    await kube_client.create(config_map("map"))
    controllers = (
        ck.Controller(widgets.kind, reconcile),
        ck.Controller(MAPS, reconcile, options=ours(client)),
    )
    async with (
        ck.Manager(*controllers, client=client, namespaces=[client.namespace]) as manager,
        ck.changes(kube_client, widgets.kind) as stream,
    ):
        assert (await anext(stream)).type == "ADD"
        await widgets.uninstall(kube_client)
        assert (await anext(stream)).type == "DELETE"
        await eventually(lambda: manager.health().controllers["widget"].state == "waiting-for-kind")
        health = manager.health()
        assert not health.ready
        assert widgets.kind in health.kinds[widgets.kind].reason
        assert health.controllers["configmap"].state == "running"
        with pytest.raises(ck.KindNotServed):
            await manager.get(widgets.kind, "first")
        await install(kube_client, widgets.crd())
        await kube_client.create(widgets("second"))
        await eventually(lambda: "second" in runs and manager.health().ready)
        assert (await anext(stream)).key.name == "second"
    assert runs.count("map") == len(proxy.sent(verb="watch", resource="configmaps")) == 1


async def test_a_crd_that_comes_back_with_another_scope_is_followed(client, kube_client, proxy):
    widgets = Widgets()
    inside = [kube_client.namespace, await new_namespace(kube_client)]
    await install(kube_client, widgets.crd("Cluster"))
    await kube_client.create(widgets("global"))
    async with cache_of(client, widgets.kind, inside) as cache:
        with proxy.drop_events():
            await widgets.uninstall(kube_client)
            await eventually(lambda: cache.state is State.WAITING_FOR_KIND)
        await install(kube_client, widgets.crd())
        await kube_client.resolve(widgets.kind, refresh=True)
        for namespace in ("default", *inside):
            await kube_client.create(
                {**widgets(""), "metadata": {"namespace": namespace, "name": "local"}}
            )
        await eventually(lambda: set(cache.store.entries) == {(n, "local") for n in inside})


async def test_editing_a_crd_loses_no_change_and_repeats_none(kube_client, widgets):
    await kube_client.create(widgets("before"))
    async with ck.changes(kube_client, widgets.kind) as stream:
        await anext(stream)
        crd = widgets.crd()
        crd["spec"]["names"]["shortNames"] = ["wd"]
        crd["spec"]["versions"][0]["subresources"] = {"status": {}}
        await install(kube_client, crd)
        await kube_client.create(widgets("after"))
        assert (await asyncio.wait_for(anext(stream), 30)).key.name == "after"
        assert len(stream) == 0


async def test_an_object_that_does_not_fit_its_class_fails_alone(kube_client, widgets):
    class Spec(ck.Struct):
        size: int

    class Widget(ck.Resource, api_version=widgets.api_version):
        spec: Spec

    outcomes = {}

    async def reconcile(key, ctx):
        try:
            outcomes[key.name] = (await ctx.get(Widget, key)).spec.size
        except ck.DecodeError as error:
            outcomes[key.name] = str(error)

    await kube_client.create(widgets("listed", size="large"))
    informer = ck.Informer(kube_client, Widget)
    async with informer, ck.Manager(ck.Controller(informer, reconcile), client=kube_client):
        await kube_client.create(widgets("watched", size=[]))
        await kube_client.create(widgets("good", size=3))
        await eventually(lambda: len(outcomes) == 3)
        assert (
            informer.get(ck.Key(kube_client.namespace, "good")).spec.size == outcomes["good"] == 3
        )
        for name in ("listed", "watched"):
            assert f'/{name}"' in outcomes[name]
            assert "spec.size" in outcomes[name]
        await kube_client.patch(Widget, "listed", {"spec": {"size": 4}})
        await eventually(lambda: outcomes["listed"] == 4)


@pytest.mark.parametrize("metadata_only", [False, True])
async def test_an_object_nested_too_deeply_holds_back_no_other(
    client, kube_client, proxy, widgets, metadata_only
):
    await widgets.create_nested(kube_client, "deep-listed", 1200)
    await kube_client.create(widgets("listed"))
    options = ck.ListOptions(client.namespace)
    async with ck.Informer(client, widgets.kind, options, metadata_only=metadata_only) as informer:
        heard = []
        informer.subscribe(lambda change: heard.append(change.key.name))
        await widgets.create_nested(kube_client, "deep-watched", 1200)
        await eventually(lambda: "deep-watched" in heard)
        await kube_client.create(widgets("watched"))
        await eventually(lambda: informer.get("watched"))
        assert heard == ["deep-listed", "listed", "deep-watched", "watched"]
        by_name = ck.ListOptions(fields="metadata.name=listed")
        assert names(informer.list(by_name)) == ["listed"]
    assert len(full_lists(proxy, "widgets")) == len(proxy.sent(verb="watch")) == 1


async def test_versions_that_are_not_numbers_are_kept_as_text(client, proxy):
    item = {"metadata": {"name": "a", "namespace": "ns", "resourceVersion": "x-1"}}
    page = {"metadata": {"resourceVersion": "x-2"}, "items": [item]}
    proxy.answer(200, page, verb="list")
    proxy.answer(200, b"", verb="watch")
    async with ck.Informer(client, ConfigMap) as informer:
        await eventually(lambda: len(proxy.sent(verb="watch")) >= 3)
        assert informer.get(ck.Key("ns", "a")).metadata.resource_version == "x-1"
    assert {watch.query["resourceVersion"] for watch in proxy.sent(verb="watch")} == {"x-2"}
    assert len(full_lists(proxy)) == 1


async def test_a_change_of_one_namespaces_state_looks_at_no_other(kube_client, monkeypatch):
    """Otherwise a start with n namespaces would take n * n steps."""
    cache = Cache(kube_client, CacheOptions(MAPS), namespaces=[f"n{n}" for n in range(300)])
    stop = cache.observe(lambda: (cache.paused, cache.settled, cache.stale, cache.check()))
    monkeypatch.setattr(Reflector, "run", lambda _: asyncio.Event().wait())
    looks = []

    def look(informer, name):
        looks.append(name)
        return object.__getattribute__(informer, name)

    cache.retain("test")
    try:
        with monkeypatch.context() as counting:
            counting.setattr(NamespaceInformer, "__getattribute__", look)
            for informer in cache.informers.values():
                assert (cache.state, cache.synced) == (State.STARTING, False)
                informer.reflector.state = State.RUNNING
                informer.state_changed(State.RUNNING, None)
        assert (cache.state, cache.synced) == (State.RUNNING, True)
        assert 300 < len(looks) < 300 * 20
    finally:
        stop()
        await cache.release("test")
