"""A set deletes and overwrites only what is its own, and forgets nothing that may still exist."""

import asyncio
import copy

import pytest

import controllerkit as ck
from controllerkit.testing import install, settle
from tests.sets.support import (
    HOLD,
    MARK,
    PRUNE,
    Engine,
    edit,
    manifest,
    names,
    new_kind,
    recorded,
    settings,
    stored,
)
from tests.support import eventually
from tests.support.operators import Gadget, gadget, quiet

pytestmark = pytest.mark.usefixtures("gadgets")


@pytest.mark.parametrize("spelt_out", [False, True], ids=["default", "rendered into each object"])
async def test_a_set_refuses_another_namespace_until_it_is_deleted(
    client, proxy, staging, spelt_out
):
    prod = client.namespace

    def objects(namespace):
        return [settings("a", **{"namespace": namespace} if spelt_out else {})]

    await ck.apply_set(client, "shop", objects(prod), prod)
    for dry_run in (False, True):
        with proxy.no_writes(), pytest.raises(ck.PermanentError, match=f'"{prod}".*delete_set'):
            await ck.apply_set(client, "shop", objects(staging), staging, dry_run=dry_run)
    await ck.delete_set(client, "shop")
    assert (await ck.apply_set(client, "shop", objects(staging), staging)).created
    with proxy.no_writes(), pytest.raises(ck.PermanentError, match=f'in the namespace "{staging}"'):
        await ck.apply_set(client, "shop", [settings("b")])


async def test_a_namespace_that_refused_everything_can_be_corrected(client, staging):
    for _ in range(2):
        with pytest.raises(ck.NotFound):
            await ck.apply_set(client, "shop", [settings("a")], f"{staging}-misspelt")
    assert (await ck.apply_set(client, "shop", [settings("a")], staging)).created
    with pytest.raises(ck.Invalid):
        await ck.apply_set(client, "shop", [settings("Not_A_Name")], staging)
    with pytest.raises(ck.PermanentError, match="would delete its objects"):
        await ck.apply_set(client, "shop", [settings("a")])


async def test_of_two_first_applies_to_different_namespaces_one_is_refused(client, staging):
    applies = (ck.apply_set(client, "a", [settings("a")], n) for n in (client.namespace, staging))
    outcomes = await asyncio.gather(*applies, return_exceptions=True)
    assert sorted(isinstance(each, ck.PermanentError) for each in outcomes) == [False, True]
    assert await recorded(client) == ["a"]


async def test_a_default_namespace_that_no_object_takes_may_change(client, control_plane, staging):
    objects = [settings("a", namespace=client.namespace)]
    await ck.apply_set(client, "app", objects)
    async with control_plane.client(namespace=staging) as other:
        result = await ck.apply_set(other, "app", objects, record_namespace=client.namespace)
    assert result.unchanged


async def test_adopt_takes_no_controllers_child(client):
    parent = await client.create(gadget("parent"))
    owner = {"apiVersion": Gadget.api_version, "kind": "Gadget", "name": "parent"}
    owner |= {"uid": parent.metadata.uid, "controller": True}
    child = await client.apply(settings("child", "theirs", ownerReferences=[owner]))
    with pytest.raises(ck.AlreadyExists, match='belongs to Gadget "parent"'):
        await ck.apply_set(client, "app", [settings("child"), settings("later")], adopt=True)
    await edit(client, settings("later"), metadata={"ownerReferences": [owner]})
    assert names((await ck.delete_set(client, "app")).released) == ["later"]
    assert await stored(client, child) == child
    assert await stored(client, settings("later"))


async def test_a_child_of_the_reconciled_object_may_move_into_its_set(running, kube_client):
    owner, results = await kube_client.create(gadget("a")), []

    async def as_child(key, ctx):
        await ctx.apply(settings("moves"), owner)

    async def as_member(key, ctx):
        results.append(await ctx.apply_set("app", [settings("moves")], adopt=True, orphan=True))

    for reconcile in (as_child, as_member):
        async with running(ck.Controller(Gadget, reconcile, name="shop")) as manager:
            await settle(manager)
    assert names(results[0].changed) == ["moves"]


async def test_a_member_that_is_being_deleted_is_made_again_or_is_an_error(client, timings):
    held = settings("held", finalizers=[HOLD])
    old, _ = (await ck.apply_set(client, "app", [held, settings("a")])).objects
    await ck.apply_set(client, "app", [settings("a")])
    timings(set_patience=0.1)
    with pytest.raises(ck.WaitTimeout, match=f"held.* is being deleted .finalizers: {HOLD}"):
        await ck.apply_set(client, "app", [held])
    assert await recorded(client) == ["a", "held"]

    timings(set_patience=60)
    again = asyncio.create_task(ck.apply_set(client, "app", [held]))
    await edit(client, held, metadata={"finalizers": None})
    [new] = (await again).objects
    assert new["metadata"]["uid"] != old["metadata"]["uid"]
    await edit(client, held, metadata={"finalizers": None})


async def test_a_controller_waits_for_a_member_that_is_being_deleted(running, kube_client):
    engine = Engine(a=[settings("held")])
    await kube_client.create(gadget("a"))
    async with running(engine.controller()) as manager:
        await settle(manager)
        await edit(kube_client, settings("held"), metadata={"finalizers": [HOLD]})
        await kube_client.delete("v1/ConfigMap", "held")
        await quiet(manager)
        assert engine.outcomes["a"].reason == "Terminating"
        await edit(kube_client, settings("held"), metadata={"finalizers": None})
        await settle(manager)
    assert "deletionTimestamp" not in (await stored(kube_client, settings("held")))["metadata"]


def shared_object(kind, name):
    obj = manifest("Namespace", f"{name}-shared") if kind == "Namespace" else new_kind()[1]
    obj["metadata"] |= {"annotations": {PRUNE: "enabled"}, "labels": {"team": "a"}}
    return obj


@pytest.mark.parametrize("kind", ["Namespace", "CRD"])
@pytest.mark.parametrize("first_to_go", ["one", "two"])
async def test_two_sets_share_a_namespace_or_a_crd_and_neither_deletes_it(
    client, proxy, kind, first_to_go
):
    shared = shared_object(kind, client.namespace)
    await asyncio.gather(*(ck.apply_set(client, n, [shared, settings(n)]) for n in ("one", "two")))
    with proxy.no_writes():
        for name in ("one", "two"):
            assert len((await ck.apply_set(client, name, [shared, settings(name)])).unchanged) == 2
    uid = (await stored(client, shared))["metadata"]["uid"]
    owner = (await stored(client, shared))["metadata"]["labels"][MARK].partition("-")[0]

    last = "two" if first_to_go == "one" else "one"
    assert names((await ck.delete_set(client, first_to_go)).pruned) == [first_to_go]
    [kept, _] = (await ck.apply_set(client, last, [shared, settings(last)])).objects
    assert (kept["metadata"]["uid"], kept["metadata"].get("deletionTimestamp")) == (uid, None)
    # Only the set that made it may delete it, once no other lists it.
    result = await ck.apply_set(client, last, [settings(last)])
    assert (len(result.pruned), len(result.released)) == ((1, 0) if last == owner else (0, 1))
    if last != owner:
        labels = (await stored(client, shared))["metadata"]["labels"]
        assert not [label for label in labels if "controllerkit" in label]


@pytest.mark.parametrize("kind", ["Namespace", "CRD"])
async def test_a_borrower_changes_nothing(client, kind):
    shared = shared_object(kind, client.namespace)
    await ck.apply_set(client, "one", [shared])
    changed = copy.deepcopy(shared)
    changed["metadata"]["labels"]["team"] = "b"
    with pytest.raises(ck.AlreadyExists, match=r"another set \(one-.*change metadata.labels.team"):
        await ck.apply_set(client, "two", [changed], adopt=True)
    del changed["metadata"]["labels"]
    [borrowed] = (await ck.apply_set(client, "two", [changed])).objects
    assert borrowed["metadata"]["labels"]["team"] == "a"


async def test_an_idle_borrower_sends_no_request_also_once_the_owner_has_gone(
    running, proxy, kube_client
):
    shared = shared_object("Namespace", kube_client.namespace)
    engine = Engine(a=[shared], b=[shared])
    first = await kube_client.create(gadget("a"))

    async def assert_idle(manager):
        await settle(manager)
        engine.outcomes.clear()
        proxy.requests.clear()
        engine.made.enqueue(ck.Key(kube_client.namespace, "b"))
        await eventually(lambda: engine.outcomes)
        assert engine.outcomes["b"].unchanged
        assert [each for each in proxy.requests if each.verb != "watch"] == []

    async with running(engine.controller()) as manager:
        await settle(manager)
        await kube_client.create(gadget("b"))
        await assert_idle(manager)
        await ck.delete_and_wait(kube_client, first, timeout=60)
        await assert_idle(manager)
    assert "deletionTimestamp" not in (await stored(kube_client, shared))["metadata"]


async def test_the_members_of_a_kind_that_is_not_served_stay_recorded(client, kube_client, proxy):
    gvk, definition = new_kind()
    await install(kube_client, definition)
    await ck.apply_set(client, "app", [manifest(gvk, "thing"), settings("a")])

    async def serve(served):
        change = [{"op": "replace", "path": "/spec/versions/0/served", "value": served}]
        await kube_client.patch(
            "customresourcedefinitions", definition["metadata"]["name"], change, type="json"
        )

        async def has_changed():
            return bool(await kube_client.kinds(gvk.group)) == served

        await eventually(has_changed)

    await serve(False)
    with pytest.raises(ck.KindNotServed, match="its CRD still holds its objects"):
        await ck.apply_set(client, "app", [settings("a")])
    denied = proxy.answer(403, resource="customresourcedefinitions")
    with denied, pytest.raises(ck.KindNotServed, match="grant get and list"):
        await ck.delete_set(client, "app")
    assert await recorded(client) == ["a", "thing"]
    await serve(True)
    with proxy.answer(403, resource="thing0s"), pytest.raises(ck.Forbidden):
        await ck.delete_set(client, "app")
    assert names((await ck.delete_set(client, "app")).pruned) == ["a", "thing"]


@pytest.mark.parametrize("annotations", [{"controllerkit.dev/prun": "disabled"}, {PRUNE: False}])
async def test_an_unknown_annotation_or_value_is_refused(client, proxy, annotations):
    with proxy.no_writes(), pytest.raises(ck.DecodeError, match=f"object 2: .*{PRUNE}"):
        await ck.apply_set(client, "app", [settings("a"), settings("b", annotations=annotations)])


async def test_a_set_needs_a_finalizer_or_orphan(running, proxy, kube_client):
    await kube_client.create(gadget("a"))

    async def reconcile(key, ctx):
        with proxy.no_writes(), pytest.raises(ck.PermanentError, match=r"finalizer.*orphan=True"):
            await ctx.apply_set("app", [settings("a")])
        await ctx.apply_set("app", [settings("a")], orphan=True)

    async with running(ck.Controller(Gadget, reconcile)) as manager:
        await settle(manager)
    assert await stored(kube_client, settings("a"))


async def test_one_name_twice_in_a_run_is_refused(running, kube_client):
    await kube_client.create(gadget("a"))
    finished = []

    async def reconcile(key, ctx):
        if not finished:
            await ctx.apply_set("app", [settings("a")], orphan=True, dry_run=True)
            await ctx.apply_set("app", [settings("a")], orphan=True)
            with pytest.raises(ck.PermanentError, match="already applied in this run"):
                await ctx.hub.apply_set("app", [settings("b")], orphan=True)
            assert await recorded(kube_client) == ["a"]
            await ctx.delete_set("app")
            finished.append(await ctx.apply_set("app", [settings("c")], orphan=True))

    async with running(ck.Controller(Gadget, reconcile)) as manager:
        await settle(manager)
    assert await recorded(kube_client) == ["c"]


async def test_two_members_of_a_fleet_that_lead_to_one_cluster_have_a_set_each(
    running, proxy, kube_client, staging
):
    fleet, places = ck.Fleet(), [kube_client.namespace, staging]
    for name in places:
        await fleet.put(name, proxy.client())
    await kube_client.create(gadget("a"))

    async def reconcile(key, ctx):
        for name in ctx.clusters():
            await ctx.on(name).apply_set("app", [settings("a")], namespace=name, orphan=True)

    async with running(ck.Controller(Gadget, reconcile), fleet=fleet) as manager:
        await settle(manager)
    assert await recorded(kube_client) == ["a", "a"]
    assert all([await stored(kube_client, settings("a", namespace=each)) for each in places])
    assert not proxy.sent(verb="delete")
