"""An owner that is going. It is a Secret, as the garbage collector is slow to learn new kinds."""

import math

import pytest
from structlog.testing import capture_logs

import controllerkit as ck
from controllerkit.testing import install, settle
from tests.support import eventually
from tests.support.operators import (
    Gadget,
    collector_has_seen,
    config_map,
    gadget,
    new_kinds,
    runner_of,
    thing,
)

SECRET, MAP = "v1/Secret", "v1/ConfigMap"
NAMES = {f"child-{number}" for number in range(5)}


def secret(**metadata):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "owner", **metadata}}


def parent(runs=None, verb="apply", **options):
    async def reconcile(key, ctx):
        try:
            if (owner := await ctx.get(SECRET, key)) is None:
                return
            for name in sorted(NAMES):
                if verb == "apply":
                    await ctx.apply(config_map(name, owner.get("data")), owner, adopt=True)
                else:
                    await ctx.create_if_missing(config_map(name), owner)
            await ctx.prune(owner)
        finally:
            if runs is not None:
                runs.append(key)

    return ck.Controller(SECRET, reconcile, owns=[MAP], **options)


async def children(client):
    listed = await client.list(MAP, ck.ListOptions(namespace=client.namespace))
    return {obj["metadata"]["name"]: obj["metadata"] for obj in listed}


def complaints(logs):
    return [line for line in logs if line["log_level"] in ("warning", "error")]


@pytest.mark.parametrize("late", [None, "secrets", "configmaps"])
@pytest.mark.parametrize("policy", ["Orphan", "Foreground", "Background"])
@pytest.mark.parametrize("verb", ["apply", "create"])
async def test_no_child_is_adopted_or_made_again_for_an_owner_that_is_going(
    kube_client, running, proxy, verb, policy, late
):
    owner = await kube_client.create(secret())
    controller = parent(runs := [], verb)
    with capture_logs() as logs:
        async with running(controller) as manager:
            await settle(manager)
            before = await children(kube_client)
            lag = late and proxy.delay_events(math.inf, resource=late)
            with proxy.no_writes():
                await collector_has_seen(kube_client, config_map(None))
                await kube_client.delete(SECRET, "owner", propagation=policy)
                await ck.until_deleted(kube_client, owner, timeout=30)

                async def collected():
                    return policy == "Orphan" or not await children(kube_client)

                await eventually(collected)
                runs.clear()
                controller.enqueue("owner")
                await eventually(lambda: runs)
                if lag:
                    lag.clear()
                await settle(manager)
    after = await children(kube_client)
    assert before.keys() == NAMES
    assert {name: (each["uid"], each.get("ownerReferences")) for name, each in after.items()} == {
        name: (each["uid"], None) for name, each in before.items() if policy == "Orphan"
    }
    assert not complaints(logs)


async def test_an_edit_from_a_stale_cache_does_not_give_an_orphan_its_owner_back(
    kube_client, running, proxy
):
    owner = await kube_client.create(secret())
    stale = []

    async def reconcile(key, ctx):
        await ctx.apply(config_map("x", {"run": str(len(stale))}), owner, adopt=True)

    controller = ck.Controller(SECRET, reconcile, owns=[MAP])
    async with running(controller) as manager:
        await settle(manager)
        stale.append(lag := proxy.delay_events(math.inf))
        await collector_has_seen(kube_client, config_map(None))
        await kube_client.delete(SECRET, "owner", propagation="Orphan")
        await ck.until_deleted(kube_client, owner, timeout=30)
        controller.enqueue("owner")
        await eventually(lambda: proxy.sent(verb="get", resource="secrets")[1:])
        lag.clear()
        await settle(manager)
    assert "ownerReferences" not in (await children(kube_client))["x"]


async def test_the_owner_is_read_once_in_a_run_that_creates_and_never_otherwise(
    kube_client, running, proxy
):
    await kube_client.create(secret())
    controller = parent(runs := [])
    async with running(controller) as manager:
        await settle(manager)
        await kube_client.patch(SECRET, "owner", {"data": {"a": "YQ=="}})
        await settle(manager)
        assert len(proxy.sent(verb="get", resource="secrets")) == 1
        assert not proxy.sent(verb="get", resource="configmaps")
        assert len(proxy.sent(verb="patch")) == 2 * len(NAMES)
        runs.clear()
        proxy.requests.clear()
        controller.enqueue("owner")
        await eventually(lambda: runs)
        assert proxy.requests == []


async def test_an_owner_that_someone_elses_finalizer_holds_gets_no_child_back(kube_client, running):
    await kube_client.create(secret(finalizers=["example.com/other"]))
    async with running(parent()) as manager:
        await settle(manager)
        await collector_has_seen(kube_client, config_map(None))
        await kube_client.delete(SECRET, "owner", propagation="Foreground")
        await ck.until(
            kube_client, SECRET, "owner", lambda x: len(x["metadata"]["finalizers"]) == 1, 30
        )
        await settle(manager)
        assert await children(kube_client) == {}


@pytest.mark.parametrize("policy", ["Orphan", "Foreground", "Background"])
@pytest.mark.parametrize("by_hand", [False, True])
async def test_a_cleanup_creates_its_child_once(kube_client, running, policy, by_hand):
    made = set()

    async def cleanup(owner, ctx):
        await ctx.apply(config_map("backup"), owner)
        made.add((await ctx.get(MAP, "backup"))["metadata"]["uid"])
        if policy == "Orphan":
            await ctx.apply(config_map("data", {"frozen": "yes"}), owner)
        if "done" not in owner["metadata"].get("labels", {}):
            raise ck.NotReady("BackingUp")

    async def reconcile(key, ctx):
        if (owner := await ctx.get(SECRET, key)) is None:
            return
        if "deletionTimestamp" in owner["metadata"]:
            await cleanup(owner, ctx)
            await ctx.client.patch(SECRET, key, {"metadata": {"finalizers": None}})
            return
        if by_hand:
            await ctx.client.patch(SECRET, key, {"metadata": {"finalizers": ["example.com/x"]}})
        await ctx.apply(config_map("data"), owner)

    finalizer = None if by_hand else ck.Finalizer("example.com/x", cleanup)
    owner = await kube_client.create(secret())
    async with running(
        ck.Controller(SECRET, reconcile, owns=[MAP], finalizer=finalizer)
    ) as manager:
        await settle(manager)
        await collector_has_seen(kube_client, config_map(None))
        await kube_client.delete(SECRET, "owner", propagation=policy)
        await eventually(lambda: made)
        await kube_client.patch(SECRET, "owner", {"metadata": {"labels": {"done": "yes"}}})
        await ck.until_deleted(kube_client, owner, timeout=30)

    async def left():
        return (await children(kube_client)).keys() == ({"data"} if policy == "Orphan" else set())

    await eventually(left)
    assert len(made) == 1


async def test_a_namespace_that_is_going_ends_a_run_quietly(kube_client, kube_namespace, running):
    await kube_client.create(secret(finalizers=["example.com/other"]))
    await kube_client.delete("v1/Namespace", kube_namespace)
    attempts = []

    async def reconcile(key, ctx):
        attempts.append(key)
        ctx.event(await ctx.get(SECRET, key), "Tried", "in vain")
        await ctx.apply(config_map("x"))

    with capture_logs() as logs:
        async with running(ck.Controller(SECRET, reconcile, reads=[MAP])) as manager:
            await settle(manager)
    assert attempts
    assert not complaints(logs)


async def test_without_the_right_to_get_the_owner_no_child_is_made_and_the_rule_is_named(
    kube_client, running, proxy
):
    await kube_client.create(secret())
    proxy.answer(403, verb="get", resource="secrets")
    async with running(parent()) as manager:
        with pytest.raises(ck.Forbidden, match=r'"resources": \["secrets"\], "verbs": \["get"\]'):
            await settle(manager)
    assert not await children(kube_client)


async def test_a_kind_that_is_going_ends_a_run_quietly(kube_client, running):
    [(kind, crd)] = new_kinds(1).items()
    await install(kube_client, crd)
    held = thing(kind, "held")
    held["metadata"]["finalizers"] = ["example.com/other"]
    await kube_client.create(held)
    await kube_client.create(secret())
    await kube_client.delete("crd", crd["metadata"]["name"])

    async def refused():
        try:
            await kube_client.create(thing(kind, "x"), dry_run=True)
        except ck.ApiError:
            return True

    async def reconcile(key, ctx):
        await ctx.apply(thing(kind, "x"), await ctx.get(SECRET, key))
        # Kubernetes 1.30 lets an apply create the object, and refuses only a create.
        await ctx.create_if_missing(thing(kind, "y"), await ctx.get(SECRET, key))

    await eventually(refused)
    with capture_logs() as logs:
        async with running(ck.Controller(SECRET, reconcile, owns=[kind])) as manager:
            await settle(manager)
    await kube_client.patch(kind, "held", {"metadata": {"finalizers": None}})
    assert not complaints(logs)
    assert any("definition is terminating" in line.get("reason", "") for line in logs)


async def test_a_new_owner_of_an_old_name_waits_quietly_for_the_old_children(kube_client, running):
    await kube_client.create(secret())
    with capture_logs() as logs:
        async with running(parent()) as manager:
            await settle(manager)
            await kube_client.patch(MAP, "child-0", {"metadata": {"finalizers": ["example.com/x"]}})
            await kube_client.delete(SECRET, "owner")
            new = await kube_client.create(secret())
            await settle(manager)
            keys = runner_of(manager).keys
            [wait] = [keys.peek(key).wait for key in keys.waiting]
            assert "belongs to Secret" in wait.message
            await kube_client.patch(MAP, "child-0", {"metadata": {"finalizers": None}})

            async def replaced():
                found = (await children(kube_client)).values()
                uids = [each["ownerReferences"][0]["uid"] for each in found]
                return uids == [new["metadata"]["uid"]] * len(NAMES)

            await eventually(replaced)
    assert not complaints(logs)


@pytest.mark.usefixtures("gadgets")
@pytest.mark.parametrize("call", ["apply", "create_if_missing"])
async def test_another_namespace_that_is_stuck_holds_up_neither_the_rest_nor_the_prune(
    kube_client, running, call
):
    stuck, wanted = f"{kube_client.namespace}-stuck", ["old"]
    await kube_client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": stuck}})
    await kube_client.create(config_map("held", namespace=stuck, finalizers=["example.com/held"]))
    await kube_client.delete("v1/Namespace", stuck)

    async def reconcile(key, ctx):
        obj = await ctx.get(Gadget, key)
        async with ctx.status(obj, condition="Ready"):
            if wanted == ["new"]:
                await getattr(ctx, call)(config_map("copy", namespace=stuck))
            await ctx.apply(config_map(*wanted), obj)
            await ctx.prune(obj)

    async def is_waiting():
        return (await kube_client.get(Gadget, "a")).status.conditions[0].reason == "Terminating"

    controller = ck.Controller(Gadget, reconcile, owns=["v1/ConfigMap"])
    await kube_client.create(gadget("a"))
    async with running(controller, namespaces=[kube_client.namespace, stuck]) as manager:
        await settle(manager)
        wanted[:] = ["new"]
        controller.enqueue_all()
        await eventually(is_waiting)
    assert await kube_client.get("v1/ConfigMap", "new") is not None
    assert await kube_client.get("v1/ConfigMap", "old") is None
    await kube_client.patch(
        "v1/ConfigMap", ck.Key(stuck, "held"), {"metadata": {"finalizers": None}}
    )
