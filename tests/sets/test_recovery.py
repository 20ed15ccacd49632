"""Records that are lost, that are elsewhere, or that an earlier release wrote."""

import contextlib
import hashlib
import json

import pytest

import controllerkit as ck
from controllerkit.testing import settle
from tests.sets.support import (
    MARK,
    Engine,
    delete_record,
    manifest,
    names,
    recorded,
    records,
    service,
    settings,
    stored,
)
from tests.support import eventually
from tests.support.operators import Gadget, gadget, quiet

pytestmark = pytest.mark.usefixtures("gadgets")

RBAC = "rbac.authorization.k8s.io/v1"
VERBS = ["get", "list", "watch", "create", "update", "patch", "delete"]


def secret(name, **metadata):
    return manifest("Secret", name, metadata)


async def as_released(client, manager, owner, *objects):
    """Store the set "app" as the first releases did, by the manual's description of the format."""
    set_id = "app-" + hashlib.sha256(f"{manager}\0{owner}\0app".encode()).hexdigest()[:24]
    made, rows = [], []
    for obj in objects:
        marked = obj | {"metadata": obj["metadata"] | {"labels": {MARK: set_id}}}
        made.append(live := await client.apply(marked, field_manager=manager))
        rows.append([f"v1/{obj['kind']}", *ck.Key.of(live), live["metadata"]["uid"]])
    data = {"format": "1", "objects": json.dumps(rows), "continued": "false"}
    data |= {"set": "app", "owner": owner, "fieldManager": manager}
    labels = {"labels": {f"{MARK}-record": set_id}}
    record = manifest("ConfigMap", f"controllerkit-set-{set_id}", labels, data=data)
    await client.apply(record, field_manager=manager)
    return made


async def survivors(client, objects):
    """The names of those that are still the very same objects."""
    now = [(obj["metadata"], await stored(client, obj)) for obj in objects]
    return [old["name"] for old, live in now if live and live["metadata"]["uid"] == old["uid"]]


@pytest.fixture
async def narrow(kube_client, control_plane):
    """Makes clients that may use only Gadgets, ConfigMaps and Secrets, in the given namespaces."""

    async def make(home, *others):
        user = f"operator-in-{home}"
        resources = ["configmaps", "secrets", "gadgets"]
        rules = [
            {
                "apiGroups": ["", Gadget.api_version.partition("/")[0]],
                "resources": resources,
                "verbs": VERBS,
            }
        ]
        for namespace in (home, *others):
            place = {"namespace": namespace}
            await kube_client.apply(manifest(f"{RBAC}/Role", user, place, rules=rules))
            terms = {"roleRef": {"kind": "Role", "name": user}}
            terms["subjects"] = [{"kind": "User", "name": user}]
            await kube_client.apply(manifest(f"{RBAC}/RoleBinding", user, place, **terms))

        async def is_granted():
            async with control_plane.client(user=user, namespace=home) as client:
                with contextlib.suppress(ck.Forbidden):
                    return await client.list(Gadget, ck.ListOptions(namespace)) is not None

        await eventually(is_granted)
        return control_plane.client(user=user, namespace=home)

    return make


async def test_a_script_deletes_a_set_whose_record_is_lost(client, staging):
    role = manifest(f"{RBAC}/ClusterRole", client.namespace)
    objects = [service("web"), secret("far", namespace=staging), role]
    made = (await ck.apply_set(client, "app", objects)).objects
    copied = await client.create(settings("copy", labels=made[0]["metadata"]["labels"]))
    await delete_record(client)
    assert len((await ck.delete_set(client, "app")).pruned) == 3
    assert await survivors(client, [*made, copied]) == ["copy"]
    assert await records(client) == []


@pytest.mark.parametrize("may_list", [True, False])
async def test_an_apply_that_meets_an_unrecorded_member_rebuilds_the_record(
    client, proxy, may_list
):
    await ck.apply_set(client, "app", [secret("left"), settings("a")])
    await delete_record(client)
    with (
        contextlib.nullcontext()
        if may_list
        else proxy.answer(403, verb="list", resource="configmaps")
    ):
        assert names((await ck.apply_set(client, "app", [settings("a")])).pruned) == ["left"]
    assert await recorded(client) == ["a"]


async def test_a_lost_record_does_not_lose_the_namespace(client, proxy, staging):
    await ck.apply_set(client, "app", [settings("a")])
    await delete_record(client)
    with proxy.no_writes(), pytest.raises(ck.PermanentError, match="would delete its objects"):
        await ck.apply_set(client, "app", [settings("a")], staging)


async def test_what_an_apply_did_not_meet_goes_with_the_set(client):
    await ck.apply_set(client, "app", [secret("old")])
    await delete_record(client)
    await ck.apply_set(client, "app", [settings("new")])
    assert names((await ck.delete_set(client, "app")).pruned) == ["new", "old"]


@pytest.mark.parametrize("status", [403, 500])
@pytest.mark.parametrize("applied_again", [False, True])
async def test_a_kind_that_cannot_be_listed_is_not_taken_for_empty(
    client, proxy, status, applied_again
):
    await ck.apply_set(client, "app", [secret("hidden"), settings("a")])
    await delete_record(client)
    with proxy.answer(status, verb="list", resource="secrets"):
        if applied_again:
            await ck.apply_set(client, "app", [settings("a")])
        for _ in range(2):
            with pytest.raises(ck.ApiError, match=r"search failed.*secrets"):
                await ck.delete_set(client, "app")
    assert names((await ck.delete_set(client, "app")).pruned) == ["hidden"]


async def test_a_whole_record_needs_no_list(client, proxy):
    with proxy.answer(403, verb="list"):
        await ck.apply_set(client, "app", [settings("a")])
        assert names((await ck.delete_set(client, "app")).pruned) == ["a"]


async def test_after_a_restart_narrow_roles_are_enough_to_find_the_members(
    running, kube_client, narrow
):
    engine = Engine(a=[secret("a"), settings("a")], b=[secret("left"), settings("b")])
    owner, _ = [await kube_client.create(gadget(name)) for name in "ab"]
    async with running(engine.controller(), client=await narrow(kube_client.namespace)) as manager:
        await settle(manager)
    made = [*engine.outcomes["a"].objects, *engine.outcomes["b"].objects]
    for record in await records(kube_client):
        await kube_client.delete("v1/ConfigMap", ck.Key.of(record))
    await kube_client.delete(Gadget, "a")
    del engine.wanted["b"][0]
    async with running(engine.controller(), client=await narrow(kube_client.namespace)) as manager:
        await ck.until_deleted(kube_client, owner, timeout=60)
        await settle(manager)
    assert await survivors(kube_client, made) == await recorded(kube_client) == ["b"]


async def test_deleting_a_set_that_does_not_exist_is_idle_from_the_second_time(
    running, proxy, kube_client
):
    runs = []

    async def reconcile(key, ctx):
        runs.append(await ctx.delete_set("app"))

    for name in "abc":
        await kube_client.create(gadget(name))
    async with running(controller := ck.Controller(Gadget, reconcile)):
        await eventually(lambda: len(runs) == 3)
        assert len(proxy.sent(verb="list", resource="secrets")) == 1
        proxy.requests.clear()
        controller.enqueue_all()
        await eventually(lambda: len(runs) == 6)
        assert [each for each in proxy.requests if each.verb != "watch"] == []


@pytest.mark.parametrize("released", [False, True], ids=["annotated", "of an earlier release"])
@pytest.mark.parametrize("sees_other_records", [False, True])
async def test_a_search_spares_a_second_installations_objects(
    running, kube_client, control_plane, staging, narrow, released, sees_other_records
):
    here, outcomes = kube_client.namespace, []
    await kube_client.create(gadget("a"))

    async def apply(key, ctx):
        outcomes.extend((await ctx.apply_set("app", [secret("theirs")], orphan=True)).objects)

    async def delete(key, ctx):
        try:
            outcomes.append(await ctx.delete_set("app"))
        except ck.Forbidden as error:
            outcomes.append(error)

    if released:
        outcomes += await as_released(kube_client, "op/shop", f"ctx:{here}/a", secret("theirs"))
    else:
        async with running(ck.Controller(Gadget, apply, name="shop"), name="op") as manager:
            await settle(manager)
    client = (
        control_plane.client(namespace=staging)
        if sees_other_records
        else await narrow(staging, here)
    )
    async with running(ck.Controller(Gadget, delete, name="shop"), name="op", client=client) as m:
        await settle(m)
    assert await survivors(kube_client, outcomes[:1]) == ["theirs"]
    assert ("another installation's" in str(outcomes[-1])) == (released and not sees_other_records)


@pytest.mark.parametrize("released", [False, True], ids=["annotated", "of an earlier release"])
async def test_an_operator_in_a_new_namespace_is_told_where_its_record_is(
    running, kube_client, control_plane, staging, released
):
    here, engine = kube_client.namespace, Engine(a=[settings("a"), secret("b")])
    await kube_client.create(gadget("a"))
    if released:
        await as_released(kube_client, "op/shop", f"ctx:{here}/a", *engine.wanted["a"])
    else:
        async with running(engine.controller(name="shop"), name="op") as manager:
            await settle(manager)
    moved = control_plane.client(namespace=staging)
    async with running(engine.controller(name="shop", max_retries=0), name="op", client=moved) as m:
        await quiet(m)
    assert f'pass record_namespace="{here}"' in str(engine.outcomes["a"])
    assert (
        await kube_client.list("v1/ConfigMap", ck.ListOptions(staging, labels=f"{MARK}-record"))
        == []
    )


class Placer(Engine):
    """Keeps its sets in the member "east"."""

    async def reconcile(self, key, ctx):
        if await ctx.get(Gadget, key) is not None:
            self.outcomes[key.name] = await ctx.on("east").apply_set("app", self.wanted[key.name])

    async def cleanup(self, obj, ctx):
        await ctx.on("east").delete_set("app")


async def fleet_of(client):
    fleet = ck.Fleet()
    await fleet.put("east", client)
    return fleet


@pytest.mark.parametrize("applies", [True, False], ids=["applied", "deleted"])
async def test_a_record_stays_where_it_is_when_a_kubeconfig_names_another_namespace(
    running, kube_client, control_plane, staging, applies
):
    engine = Placer(a=[settings("a"), secret("left")])
    owner = await kube_client.create(gadget("a"))
    fleet = await fleet_of(control_plane.client(namespace=kube_client.namespace))
    async with running(engine.controller(), fleet=fleet) as manager:
        await settle(manager)
    made, engine.wanted["a"] = engine.outcomes["a"].objects, [settings("a")]
    if not applies:
        await kube_client.delete(Gadget, "a")
    fleet = await fleet_of(control_plane.client(namespace=staging))
    async with running(engine.controller(), fleet=fleet) as manager:
        if applies:
            await settle(manager)
            assert await survivors(kube_client, made) == await recorded(kube_client) == ["a"]
        await ck.delete_and_wait(kube_client, owner, timeout=60)
    assert await survivors(kube_client, made) == await records(kube_client) == []


async def test_a_scripts_set_of_an_earlier_release_is_understood(client, proxy, staging):
    made = await as_released(client, "controllerkit", client.namespace, settings("a"), secret("b"))
    for objects in ([settings("a")], [settings("renamed")]):
        with proxy.no_writes(), pytest.raises(ck.PermanentError, match="would delete its objects"):
            await ck.apply_set(client, "app", objects, staging)
    result = await ck.apply_set(client, "app", [settings("a")])
    assert (await stored(client, made[0]), names(result.pruned)) == (made[0], ["b"])


@pytest.mark.parametrize("in_fleet", [False, True], ids=["hub", "fleet"])
@pytest.mark.parametrize("manager_was", ["op", "controllerkit"], ids=["named", "first name"])
@pytest.mark.parametrize("story", ["applied", "record lost", "deleted", "deleted, record lost"])
async def test_an_upgrade_orphans_no_member_and_remakes_none(
    running, proxy, kube_client, in_fleet, manager_was, story
):
    owner = await kube_client.create(gadget("a", finalizers=["tests.example.com/set"]))
    old = manifest("ConfigMap", "stays", data={"value": "1", "dropped": "x"})
    key = f"ctx:{kube_client.namespace}/a"
    made = await as_released(
        kube_client, f"{manager_was}/shop", key, old, secret("same"), service("left")
    )
    if "record lost" in story:
        await delete_record(kube_client)
    if "deleted" in story:
        await kube_client.delete(Gadget, "a")
    engine = (Placer if in_fleet else Engine)(a=[settings("stays"), secret("same")])
    fleet = await fleet_of(proxy.client()) if in_fleet else None
    async with running(engine.controller(name="shop"), name="op", fleet=fleet) as manager:
        if "deleted" not in story:
            await settle(manager)
            assert await survivors(kube_client, made) == ["stays", "same"]
            assert await recorded(kube_client) == ["same", "stays"]
            assert (await stored(kube_client, old))["data"] == {"value": "1"}
            if manager_was == "op" and not in_fleet:
                assert await stored(kube_client, made[1]) == made[1]
        await ck.delete_and_wait(kube_client, owner, timeout=60)
    assert await survivors(kube_client, made) == await records(kube_client) == []


async def test_two_operators_without_a_name_do_not_prune_each_other(running, kube_client):
    def operator(name, **terms):
        engine = Engine(a=[settings(name)])
        finalizer = ck.Finalizer(f"tests.example.com/{name}", engine.cleanup, **terms)
        return running(ck.Controller(Gadget, engine.reconcile, finalizer=finalizer), name=None)

    await kube_client.create(gadget("a"))
    async with operator("first") as manager:
        await settle(manager)
    async with operator("second") as manager:
        with pytest.raises(ck.PermanentError, match=r"example.com/first.*give the Manager name="):
            await settle(manager)
    assert await recorded(kube_client) == ["first"]
    async with operator("renamed", replaces="tests.example.com/first") as manager:
        await settle(manager)
    assert await recorded(kube_client) == ["renamed"]


async def test_with_neither_a_name_nor_a_finalizer_a_set_deletes_nothing(operator, kube_client):
    async with operator(name=None) as in_run:
        await in_run(lambda ctx: ctx.apply_set("app", [settings("first")], orphan=True))
        for call in (
            lambda ctx: ctx.apply_set("app", [settings("second")], orphan=True),
            lambda ctx: ctx.delete_set("app"),
        ):
            with pytest.raises(ck.PermanentError, match="needs a name"):
                await in_run(call)
    assert await recorded(kube_client) == ["first"]


async def test_a_named_manager_leaves_an_unnamed_neighbours_set_alone(running, kube_client):
    await kube_client.create(gadget("a"))
    key = f"ctx:{kube_client.namespace}/a"
    theirs = await as_released(kube_client, "controllerkit/shop", key, settings("theirs"))
    async with running(Engine(a=[settings("ours")]).controller(name="shop"), name="op") as manager:
        await settle(manager)
    assert await survivors(kube_client, theirs) == ["theirs"]
    assert await recorded(kube_client) == ["ours", "theirs"]


@pytest.mark.parametrize("released", [False, True], ids=["new", "of an earlier release"])
async def test_a_member_that_is_the_hubs_cluster_leaves_the_hubs_set_alone(
    running, proxy, kube_client, released
):
    await kube_client.create(gadget("a"))
    if released:
        await as_released(kube_client, "op/shop", f"ctx:{kube_client.namespace}/a", settings("hub"))
    wanted = [settings("east")]

    async def reconcile(key, ctx):
        await ctx.apply_set("app", [settings("hub")], orphan=True)
        east = ctx.on("east")
        await (east.apply_set("app", wanted, orphan=True) if wanted else east.delete_set("app"))

    controller = ck.Controller(Gadget, reconcile, name="shop")
    async with running(controller, name="op", fleet=await fleet_of(proxy.client())) as manager:
        await settle(manager)
        assert await recorded(kube_client) == ["east", "hub"]
        wanted.clear()
        controller.enqueue_all()
        await settle(manager)
    assert await recorded(kube_client) == ["hub"]
    assert not proxy.sent(verb="delete", name="hub")


async def test_an_operator_whose_old_namespace_is_gone_finds_its_set(
    running, kube_client, control_plane, staging
):
    engine = Engine(a=[settings("a"), secret("left")])
    owner = await kube_client.create(gadget("a"))
    async with running(engine.controller()) as manager:
        await settle(manager)
    made, engine.wanted["a"] = engine.outcomes["a"].objects, [settings("a", "2")]
    await delete_record(kube_client)
    moved = control_plane.client(namespace=staging)
    async with running(engine.controller(), client=moved) as manager:
        await settle(manager)
        assert await survivors(kube_client, made) == ["a"]
        await ck.delete_and_wait(kube_client, owner, timeout=60)
    assert await survivors(kube_client, made) == []


async def test_narrow_roles_keep_the_listed_members_of_an_earlier_releases_lost_record(
    running, kube_client, narrow
):
    here, engine = kube_client.namespace, Engine(a=[settings("a", "2")])
    await kube_client.create(gadget("a"))
    made = await as_released(kube_client, "op/shop", f"ctx:{here}/a", settings("a"), secret("b"))
    await delete_record(kube_client)
    async with running(engine.controller(name="shop"), name="op", client=await narrow(here)) as m:
        await settle(m)
    assert await survivors(kube_client, made) == ["a", "b"]
    [record] = await records(kube_client)
    assert (await recorded(kube_client), record["data"]["partial"]) == (["a"], "true")


@pytest.mark.parametrize("record_is_lost", [False, True])
async def test_two_installations_share_a_namespace_and_nothing_else(
    running, kube_client, control_plane, staging, record_is_lost
):
    shared = manifest("Namespace", f"{staging}-shared")
    first, second = (Engine(a=[shared, secret(name)]) for name in ("first", "second"))
    owner = await kube_client.create(gadget("a"))
    async with running(first.controller()) as manager:
        await settle(manager)
    if record_is_lost:
        await delete_record(kube_client)
    other = ck.Controller(
        Gadget, second.reconcile, finalizer=ck.Finalizer("tests.example.com/second", second.cleanup)
    )
    async with running(other, client=control_plane.client(namespace=staging)) as manager:
        await settle(manager)
        assert await stored(kube_client, secret("second"))
        await kube_client.delete(Gadget, ck.Key.of(owner))
        await settle(manager)
    assert await stored(kube_client, secret("second")) is None
    labels = (await stored(kube_client, shared))["metadata"]["labels"]
    assert [label for label in labels if "controllerkit" in label] == [MARK]
    assert await survivors(kube_client, first.outcomes["a"].objects[1:]) == ["first"]
