import hashlib

import pytest

import controllerkit as ck
from controllerkit.testing import install, settle
from tests.sets.support import (
    HOLD,
    MARK,
    Engine,
    delete_record,
    deployment,
    edit,
    manifest,
    new_kind,
    recorded,
    records,
    service,
    settings,
    stored,
)
from tests.support import eventually
from tests.support.operators import Gadget, gadget, quiet

pytestmark = pytest.mark.usefixtures("gadgets")


def watched(proxy):
    return sorted(w.resource for w in proxy.open_watches() if w.query.get("labelSelector") == MARK)


async def test_drift_is_reverted_and_an_idle_run_or_a_restart_changes_nothing(
    running, proxy, kube_client
):
    web = deployment("web")
    # The server stores this atomic field with a default added, so it never looks applied.
    field = {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    web["spec"]["template"]["spec"]["containers"][0]["env"] = [field]
    engine = Engine(a=[web, service("web"), settings("a")])
    await kube_client.create(gadget("a"))
    async with running(engine.controller()) as manager:
        await settle(manager)
        await edit(kube_client, settings("a"), data={"value": "edited"})
        await kube_client.delete("v1/Service", "web")
        await kube_client.delete("v1/ConfigMap", ck.Key.of((await records(kube_client))[0]))
        await settle(manager)
        assert (await stored(kube_client, settings("a")))["data"] == {"value": "1"}
        assert await stored(kube_client, service("web"))
        assert await recorded(kube_client) == ["a", "web", "web"]

        await edit(kube_client, settings("a"), metadata={"labels": None})
        await ck.until(kube_client, "deployments", "web", ck.readiness, timeout=60)
        await settle(manager)
        assert MARK in (await stored(kube_client, settings("a")))["metadata"]["labels"]

        await eventually(lambda: len(proxy.open_watches()) == 6)  # `settle` has ended them.
        engine.outcomes.clear()
        proxy.requests.clear()
        engine.made.enqueue_all()
        await eventually(lambda: engine.outcomes)
        assert (len(engine.outcomes["a"].unchanged), proxy.requests) == (3, [])

    before = [await stored(kube_client, obj) for obj in engine.wanted["a"]]
    before += await records(kube_client)
    async with running(engine.controller()) as manager:
        await settle(manager)
    assert [await stored(kube_client, obj) for obj in before] == before


@pytest.mark.parametrize("waits", [False, True], ids=["succeeds", "waits"])
async def test_a_kind_is_watched_while_some_set_holds_it(running, proxy, kube_client, waits):
    engine = Engine(a=[service("a"), settings("a")], b=[service("b")])
    engine.wait = waits
    owners = [await kube_client.create(gadget(name)) for name in "ab"]
    async with running(engine.controller()) as manager:
        await settle(manager)
        await eventually(lambda: watched(proxy) == ["configmaps", "services"])
        await engine.change(manager, a=[manifest("Secret", "a")])
        await eventually(lambda: watched(proxy) == ["secrets", "services"])
        await kube_client.delete(Gadget, ck.Key.of(owners[1]))
        await ck.until_deleted(kube_client, owners[1], timeout=60)
        await eventually(lambda: watched(proxy) == ["secrets"])
        await kube_client.delete(Gadget, ck.Key.of(owners[0]))
        await ck.until_deleted(kube_client, owners[0], timeout=60)
        await eventually(lambda: {w.resource for w in proxy.open_watches()} == {"gadgets"})
    assert await records(kube_client) == []


async def test_an_object_moves_to_another_owners_set_once_the_first_has_pruned_it(
    running, kube_client
):
    engine = Engine(a=[settings("shared", "a"), settings("a")], b=[settings("shared", "b")])
    await kube_client.create(gadget("a"))
    async with running(engine.controller(max_retries=0)) as manager:
        await settle(manager)
        await kube_client.create(gadget("b"))
        assert "belongs to another set" in str(await eventually(lambda: engine.outcomes.get("b")))
        await quiet(manager)
        engine.wanted["a"].pop(0)
        engine.made.enqueue(ck.Key(kube_client.namespace, "a"))
        await settle(manager)
    assert (await stored(kube_client, settings("shared")))["data"] == {"value": "b"}


async def test_a_new_process_prunes_a_kind_that_it_never_watches(running, proxy, kube_client):
    await kube_client.create(gadget("a"))
    for objects in ([service("a")], [settings("a")]):
        proxy.requests.clear()
        async with running(Engine(a=objects).controller()) as manager:
            await settle(manager)
    assert await stored(kube_client, service("a")) is None
    assert not proxy.sent(verb=["list", "watch"], resource="services")


async def test_deletion_waits_for_each_phase_without_failing(running, proxy, kube_client):
    held = deployment("held", finalizers=[HOLD])
    engine = Engine(a=[held, settings("a")])
    await kube_client.create(gadget("a"))
    async with running(engine.controller()) as manager:
        await settle(manager)
        await kube_client.delete(Gadget, "a")
        await settle(manager)
        assert (await stored(kube_client, held))["metadata"]["deletionTimestamp"]
        assert await stored(kube_client, settings("a"))
        assert len(proxy.sent(verb="delete")) == 1
        owner = await kube_client.get(Gadget, "a")
        await edit(kube_client, held, metadata={"finalizers": None})
        await ck.until_deleted(kube_client, owner, timeout=60)
    assert await kube_client.list("v1/ConfigMap", ck.ListOptions(kube_client.namespace)) == []


@pytest.mark.parametrize("writable", [True, False], ids=["rewritten", "namespace is going"])
async def test_a_set_whose_record_is_deleted_is_still_deleted_in_order(
    running, proxy, kube_client, writable
):
    held = deployment("held", finalizers=[HOLD])
    copy = settings("copy")
    await kube_client.create(gadget("a"))
    async with running(Engine(a=[held, manifest("Secret", "a"), settings("a")]).controller()) as m:
        await settle(m)
        copy["metadata"]["labels"] = (await stored(kube_client, held))["metadata"]["labels"]
        await kube_client.create(copy)
        await kube_client.delete(Gadget, "a")
        await settle(m)
        if not writable:
            refused = proxy.answer(403, verb="patch", resource="configmaps")
        await delete_record(kube_client)
        await settle(m)
        assert await recorded(kube_client) == (["a", "a", "held"] if writable else [])
        assert writable or refused.hits
        assert await stored(kube_client, settings("a"))
        owner = await kube_client.get(Gadget, "a")
        await edit(kube_client, held, metadata={"finalizers": None})
        await ck.until_deleted(kube_client, owner, timeout=60)
    assert await stored(kube_client, manifest("Secret", "a")) is None
    left = await kube_client.list("v1/ConfigMap", ck.ListOptions(kube_client.namespace))
    assert [ck.Key.of(each).name for each in left] == ["copy"]


async def test_an_object_that_leaves_as_the_record_is_deleted_is_pruned(running, kube_client):
    engine = Engine(a=[service("old"), settings("a")])
    await kube_client.create(gadget("a"))
    async with running(engine.controller()) as manager:
        await quiet(manager)
        engine.wanted["a"].pop(0)
        await delete_record(kube_client)
        await settle(manager)
        assert await stored(kube_client, service("old")) is None
        assert await recorded(kube_client) == ["a"]


async def test_a_set_with_the_same_id_and_another_record_is_left_alone(running, kube_client):
    """As that of a second installation, whose objects have the very same marks."""
    other = f"{kube_client.namespace}-other"
    await kube_client.create(manifest("Namespace", other))

    async def reconcile(key, ctx):
        await ctx.apply_set("app", [service("theirs")], record_namespace=other, orphan=True)

    await kube_client.create(gadget("a"))
    async with running(ck.Controller(Gadget, reconcile, name="shop")) as manager:
        await quiet(manager)
    before = await stored(kube_client, service("theirs"))
    engine = Engine(a=[service("old"), service("ours")])
    async with running(engine.controller(name="shop")) as manager:
        await quiet(manager)
        ours = await stored(kube_client, service("ours"))
        assert ours["metadata"]["labels"][MARK] == before["metadata"]["labels"][MARK]
        await engine.change(manager)
        engine.wanted["a"].pop(0)
        await delete_record(kube_client)
        await settle(manager)
        assert await recorded(kube_client) == ["ours"]
        owner = await kube_client.get(Gadget, "a")
        await kube_client.delete(Gadget, "a")
        await ck.until_deleted(kube_client, owner, timeout=60)
    left = await kube_client.list("v1/Service", ck.ListOptions(kube_client.namespace))
    assert [each["metadata"]["uid"] for each in left] == [before["metadata"]["uid"]]


async def test_a_crd_that_somebody_deletes_comes_back_with_its_objects(running, kube_client):
    gvk, definition = new_kind()
    engine = Engine(a=[manifest(gvk, "thing"), definition])
    await kube_client.create(gadget("a"))
    async with running(engine.controller()) as manager:
        await settle(manager)
        old = engine.outcomes["a"].objects[0]["metadata"]["uid"]
        await ck.delete_and_wait(kube_client, definition, timeout=60)

        def is_back():
            outcome = engine.outcomes["a"]
            return (
                isinstance(outcome, ck.SetResult) and outcome.objects[0]["metadata"]["uid"] != old
            )

        await eventually(is_back, timeout=60)
        await eventually(lambda: manager.health().ready)


async def test_a_kind_that_goes_or_is_forbidden_fails_only_its_key(running, proxy, kube_client):
    gvk, definition = new_kind()
    await install(kube_client, definition)
    engine = Engine(a=[manifest(gvk, "thing"), settings("a")])
    await kube_client.create(gadget("a"))
    async with running(engine.controller(max_retries=0)) as manager:
        await settle(manager)
        await ck.delete_and_wait(kube_client, definition, timeout=60)
        await eventually(lambda: isinstance(engine.outcomes["a"], ck.KindNotServed))
        await eventually(lambda: manager.health().ready and watched(proxy) == ["configmaps"])

        denied = proxy.answer(403, verb="list", resource="secrets")
        await engine.change(manager, a=[settings("b"), *(manifest("Secret", n) for n in "xyz")])
        assert isinstance(engine.outcomes["a"], ck.Forbidden)
        assert "3 objects failed" in str(engine.outcomes["a"])
        assert denied.hits
        assert await stored(kube_client, settings("b"))
        assert manager.health().ready


@pytest.mark.parametrize("limited", [True, False])
async def test_a_set_reaches_past_the_managers_scope_and_cache_options(
    running, kube_client, limited
):
    here, there = kube_client.namespace, f"{kube_client.namespace}-far"
    far = settings("far", namespace=there)
    engine = Engine(a=[manifest("Namespace", there), far])
    await kube_client.create(gadget("a"))
    narrow = ck.CacheOptions("v1/ConfigMap", options=ck.ListOptions(labels="a"), metadata_only=True)
    controller = engine.controller(options=ck.ListOptions(here))
    async with running(controller, namespaces=[here] * limited or None, caches=[narrow]) as manager:
        await settle(manager)
        await kube_client.patch("v1/ConfigMap", ck.Key.of(far), {"data": {"value": "edited"}})
        await settle(manager)
    assert (await stored(kube_client, far))["data"] == {"value": "1"}


async def test_nothing_is_pruned_while_an_object_waits_to_be_recreated(running, kube_client):
    terms = {"annotations": {"controllerkit.dev/recreate": "Background"}}
    engine = Engine(a=[deployment("web", **terms), settings("old")])
    await kube_client.create(gadget("a"))
    async with running(engine.controller()) as manager:
        await settle(manager)
        await edit(kube_client, deployment("web"), metadata={"finalizers": [HOLD]})
        await engine.change(manager, a=[deployment("web", label="new", **terms)])
        assert engine.outcomes["a"].reason == "Recreating"
        assert await stored(kube_client, settings("old"))
        await edit(kube_client, deployment("web"), metadata={"finalizers": None})
        await settle(manager)
    assert await recorded(kube_client) == ["web"]


async def test_the_id_of_a_controllers_set_never_changes(running, kube_client):
    await kube_client.create(gadget("a"))
    async with running(Engine(a=[settings("a")]).controller(name="sets"), name="op") as manager:
        await settle(manager)
    digest = hashlib.sha256(f"op/sets\0ctx:{kube_client.namespace}/a\0app".encode()).hexdigest()
    labels = (await stored(kube_client, settings("a")))["metadata"]["labels"]
    assert labels == {MARK: f"app-{digest[:24]}"}
