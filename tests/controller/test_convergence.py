"""What a context adds to an apply: reports, memory between runs, and Events."""

import asyncio

import pytest
from kubernetes_asyncio.client import V1ObjectMeta, V1PodTemplateSpec
from structlog.testing import capture_logs

import controllerkit as ck
from controllerkit.testing import settle
from tests.apply.support import edit, service, stored
from tests.support import eventually
from tests.support.operators import Gadget, config_map, gadget

MAP = "v1/ConfigMap"


@pytest.fixture(autouse=True)
async def owner(kube_client, gadgets):
    return await kube_client.create(gadget("a"))


def each_run(body, **options):
    async def reconcile(key, ctx):
        if obj := await ctx.get(Gadget, key):
            await body(obj, ctx)

    return ck.Controller(Gadget, reconcile, **options)


async def events(client):
    """Without those that the API server at times records about a new Service's address."""
    options = ck.ListOptions(
        client.namespace, fields="reportingController!=ipallocator-repair-controller"
    )
    return await client.list("events.k8s.io/v1/Event", options)


def warnings(logs):
    return [line for line in logs if line["log_level"] in ("warning", "error")]


async def test_a_repair_needs_only_generated_rights_and_says_what_it_removed(
    kube_client, kube_namespace, control_plane
):
    controller = each_run(lambda obj, ctx: ctx.apply(service(), obj), owns=["v1/Service"])
    manager = ck.Manager(controller, namespaces=[kube_namespace])
    with capture_logs() as logs:
        async with control_plane.client_for(manager), manager:
            await settle(manager)
            await edit(
                kube_client, service(), [{"op": "add", "path": "/spec/ports/0/port", "value": 81}]
            )
            await settle(manager)
    assert [p["port"] for p in (await stored(kube_client, service()))["spec"]["ports"]] == [80]
    assert [line["removed"] for line in warnings(logs)] == [["spec.ports[port=81,protocol=TCP]"]]
    [event] = await events(kube_client)
    assert (event["reason"], event["regarding"]["name"]) == ("Repaired", "a")
    assert "spec.ports[port=81,protocol=TCP]" in event["note"]


async def test_a_fight_with_the_role_aggregator_is_slowed_and_named(
    kube_client, kube_namespace, running, proxy
):
    head = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole"}
    labels = {"aggregate-to": kube_namespace}
    rule = {"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}
    part = {"metadata": {"name": f"{kube_namespace}-part", "labels": labels}, "rules": [rule]}
    await kube_client.create(head | part)
    role = head | {"metadata": {"name": kube_namespace}, "rules": []}
    role["aggregationRule"] = {"clusterRoleSelectors": [{"matchLabels": labels}]}
    controller = each_run(lambda obj, ctx: ctx.apply(role), reads=["clusterroles"])

    def writes():
        return len(proxy.sent(verb="patch", resource="clusterroles"))

    with capture_logs() as logs:
        async with running(controller):
            await eventually(lambda: warnings(logs))
            slowed_at, started = writes(), asyncio.get_running_loop().time()
            await eventually(lambda: writes() >= slowed_at + 2)
            assert asyncio.get_running_loop().time() - started > 2
    assert slowed_at < 30
    [line] = warnings(logs)
    assert '"clusterrole-aggregation-controller" keeps changing rules' in line["cause"]


@pytest.mark.parametrize("rival", ["another key", "a deleter"])
async def test_other_fights_are_slowed_too(kube_client, running, proxy, rival):
    async def body(obj, ctx):
        await ctx.apply(config_map("x", {"by": obj.metadata.name}))

    async def delete(key, ctx):
        await kube_client.delete(MAP, key)

    controllers = [each_run(body, reads=[MAP])]
    if rival == "another key":
        await kube_client.create(gadget("b"))
    else:
        controllers.append(ck.Controller(MAP, delete))
    with capture_logs() as logs:
        async with running(*controllers):
            [line] = await eventually(lambda: warnings(logs))
            assert len(proxy.sent(verb="patch", resource="configmaps")) < 30
    assert ("data.by" if rival == "another key" else "deleted again") in line["cause"]


async def test_many_edits_of_a_spec_are_no_fight(kube_client, running):
    async def body(obj, ctx):
        await ctx.apply(config_map("x", {"size": str(obj.spec.size)}), obj)

    with capture_logs() as logs:
        async with running(each_run(body, owns=[MAP])):
            for size in [1, 2] * 15:
                await kube_client.patch(Gadget, "a", {"spec": {"size": size}})

                async def applied(size=size):
                    found = await kube_client.get(MAP, "x")
                    return found and found["data"] == {"size": str(size)}

                await eventually(applied)
    assert warnings(logs) == []


async def test_a_slow_recreation_waits_and_keeps_the_initial_values(kube_client, running):
    async def reconcile(key, ctx):
        obj = await ctx.get(Gadget, key)
        frozen = config_map("x", {"size": str(obj.spec.size)}, labels={"tier": "first"})
        async with ctx.status(obj, condition="Ready"):
            terms = {"recreate": "Background", "initial": ["metadata.labels.tier"]}
            await ctx.apply(frozen | {"immutable": True}, obj, **terms)

    async with running(ck.Controller(Gadget, reconcile, owns=[MAP])) as manager:
        await settle(manager)
        theirs = {"finalizers": ["example.com/slow"], "labels": {"tier": "theirs"}}
        await kube_client.patch(MAP, "x", {"metadata": theirs})
        await kube_client.patch(Gadget, "a", {"spec": {"size": 1}})
        await settle(manager, timeout=30)
        waiting = ck.readiness(await kube_client.get(Gadget, "a"))
        await kube_client.patch(MAP, "x", {"metadata": {"finalizers": None}})
        await settle(manager)
    assert (waiting.reason, "example.com/slow" in waiting.message) == ("Recreating", True)
    new = await kube_client.get(MAP, "x")
    assert (new["data"], new["metadata"]["labels"]) == ({"size": "1"}, {"tier": "theirs"})
    assert sorted(e["reason"] for e in await events(kube_client)) == ["Recreated", "Recreating"]


async def test_take_over_is_done_when_it_is_first_asked_for_and_then_costs_nothing(
    kube_client, running, proxy
):
    await kube_client.create(config_map("x", {"a": "1", "old": "1"}), field_manager="old")

    def controller(**terms):
        return each_run(
            lambda obj, ctx: ctx.apply(config_map("x", {"a": "1"}), obj, adopt=True, **terms),
            owns=[MAP],
        )

    for terms, keys in [({}, {"a", "old"}), ({"take_over": ["old"]}, {"a"})]:
        async with running(controller(**terms)) as manager:
            await settle(manager)
        assert (await kube_client.get(MAP, "x"))["data"].keys() == keys
    proxy.requests.clear()
    with proxy.no_writes():
        async with running(controller(take_over=["old"])) as manager:
            await settle(manager)
    assert not proxy.sent(verb="get", resource="configmaps")


async def test_an_event_on_what_is_no_object_fails_that_call_alone(kube_client, running):
    async def body(obj, ctx):
        with pytest.raises(TypeError, match="V1PodTemplateSpec"):
            ctx.event(V1PodTemplateSpec(metadata=V1ObjectMeta(name="x")), "Lost", "")
        ctx.event(obj, "Arrives", "")

    async with running(each_run(body)) as manager:
        await settle(manager)
    assert [event["reason"] for event in await events(kube_client)] == ["Arrives"]


@pytest.mark.parametrize("same_reason", [True, False])
async def test_a_flood_of_events_is_folded_and_limited(kube_client, running, same_reason):
    async def body(obj, ctx):
        for number in range(100):
            ctx.event(obj, "Step" if same_reason else f"Step{number}", f"step {number}")
        ctx.event(obj, "Broken", "a warning still gets through", warning=True)

    async with running(each_run(body)) as manager:
        await settle(manager)
    found = await events(kube_client)
    normal = [event for event in found if event["type"] == "Normal"]
    assert (len(normal), len(found) - len(normal)) == (10 if same_reason else 25, 1)
    if same_reason:
        [folded] = [event for event in normal if "series" in event]
        assert folded["note"] == "(combined from similar events): step 99"
        assert folded["series"]["count"] == 91
