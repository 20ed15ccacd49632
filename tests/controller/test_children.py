import math
import random

import pytest

import controllerkit as ck
from tests.support import eventually
from tests.support.operators import Gadget, config_map, gadget, quiet

pytestmark = pytest.mark.usefixtures("gadgets")

MAP, DEPLOYMENT = "v1/ConfigMap", "apps/v1/Deployment"


def deployment(**container):
    labels = {"app": "web"}
    containers = [{"name": "web", "image": "web:1", **container}]
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "web"},
        "spec": {
            "replicas": 0,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": {"containers": containers}},
        },
    }


async def test_apply_sets_owner_namespace_and_field_manager(kube_client, owner, in_run):
    stored = await in_run(lambda ctx: ctx.apply(config_map("x", {"a": "1"}), owner=owner))
    live = (await kube_client.get(MAP, "x"))["metadata"]
    assert stored["metadata"]["uid"] == live["uid"]
    assert [(r["uid"], r["controller"]) for r in live["ownerReferences"]] == [
        (owner.metadata.uid, True)
    ]
    assert [record["manager"] for record in live["managedFields"]] == ["op/gadget"]


async def test_defaulted_and_normalised_fields_cause_no_write_even_in_a_new_process(
    running, proxy, owner
):
    child = deployment(resources={"limits": {"cpu": 0.5}}, ports=[{"containerPort": 80}])

    async def reconcile(key, ctx):
        await ctx.apply(child, owner=owner)

    for _ in range(2):
        async with running(ck.Controller(Gadget, reconcile, owns=[DEPLOYMENT])) as manager:
            await quiet(manager)
    assert len(proxy.sent(verb="patch")) == 1


async def test_value_that_the_server_drops_is_applied_once(in_run, proxy, owner):
    child = deployment(env=[{"name": "EMPTY", "value": ""}], stdin=False)
    child["spec"]["paused"] = True  # Or its controller's annotation would be an outside change.
    for _ in range(4):
        await in_run(lambda ctx: ctx.apply(child, owner=owner))
    assert len(proxy.sent(verb="patch")) == 1


async def test_text_that_only_looks_like_an_equal_quantity_is_written(kube_client, in_run):
    for limit in ("1000", "1k"):
        await in_run(lambda ctx, limit=limit: ctx.apply(config_map("x", {"sizeLimit": limit})))
    assert (await kube_client.get(MAP, "x"))["data"] == {"sizeLimit": "1k"}


@pytest.mark.parametrize("seed", range(2))
async def test_skipped_apply_would_have_changed_nothing(kube_client, in_run, proxy, seed):
    chance = random.Random(seed)
    env = [{"name": name, "value": "1"} for name in "ABC"]
    choices = {
        "env": [env, env[::-1], env[:2]],
        "args": [["a", "b"], ["b", "a"], []],
        "securityContext": [{}, {"runAsUser": 1}],
        "ports": [[{"containerPort": 80}], [{"containerPort": 80, "protocol": "UDP"}]],
        "resources": [{}, {"limits": {"cpu": "0.5"}}, {"limits": {"cpu": "500m", "memory": "1Gi"}}],
    }
    wanted, skipped = {}, 0
    for _ in range(60):
        name = chance.choice(list(choices))
        match chance.choice(["set", "set", "drop", "drift", "same", "same"]):
            case "set":
                wanted[name] = chance.choice(choices[name])
            case "drop":
                wanted.pop(name, None)
            case "drift":
                drifted = deployment(**{name: chance.choice(choices[name])})
                await kube_client.apply(drifted, force=True, field_manager="someone")
                await quiet(in_run.manager)
        before = len(proxy.sent(verb="patch"))
        stored = await in_run(lambda ctx: ctx.apply(deployment(**wanted)))
        skipped += before == len(proxy.sent(verb="patch"))
        truth = await kube_client.apply(
            deployment(**wanted), force=True, field_manager="op/gadget", dry_run=True
        )
        assert stored["spec"] == truth["spec"]
    assert skipped >= 10


async def test_key_dropped_from_string_data_leaves_the_secret(kube_client, in_run):
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "x"}}
    for data in ({"a": "1", "b": "2"}, {"a": "1"}):
        await in_run(lambda ctx, data=data: ctx.apply(secret | {"stringData": data}))
    assert (await kube_client.get("secrets", "x"))["data"] == {"a": "MQ=="}


@pytest.mark.parametrize("cache_is_stale", [False, True])
async def test_object_of_another_owner_or_of_none_is_refused(
    kube_client, owner, in_run, proxy, cache_is_stale
):
    if cache_is_stale:
        proxy.delay_events(math.inf)
    rival = await kube_client.create(gadget("rival"))
    reference = {"apiVersion": Gadget.api_version, "kind": "Gadget", "name": "rival"}
    reference |= {"uid": rival.metadata.uid, "controller": True}
    await kube_client.create(config_map("theirs", {"a": "0"}, ownerReferences=[reference]))
    await kube_client.create(config_map("loose", {"a": "0"}))
    if not cache_is_stale:
        await quiet(in_run.manager)
    with pytest.raises(ck.AlreadyExists, match='belongs to Gadget "rival"'):
        await in_run(lambda ctx: ctx.apply(config_map("theirs", {"a": "1"}), owner, adopt=True))
    with pytest.raises(ck.AlreadyExists, match='belongs to Gadget "rival"'):
        await in_run(lambda ctx: ctx.create_if_missing(config_map("theirs"), owner))
    with pytest.raises(ck.AlreadyExists, match="adopt=True"):
        await in_run(lambda ctx: ctx.apply(config_map("loose", {"a": "1"}), owner))
    assert [(await kube_client.get(MAP, n))["data"]["a"] for n in ("theirs", "loose")] == ["0", "0"]
    adopted = await in_run(lambda ctx: ctx.apply(config_map("loose"), owner, adopt=True))
    assert adopted["metadata"]["ownerReferences"][0]["name"] == "owner"


async def test_child_deleted_behind_a_stale_cache_is_made_again(kube_client, owner, in_run, proxy):
    await in_run(lambda ctx: ctx.apply(config_map("x", {"a": "1"}), owner))
    proxy.delay_events(math.inf)
    await kube_client.delete(MAP, "x")
    await in_run(lambda ctx: ctx.apply(config_map("x", {"a": "2"}), owner))
    assert (await kube_client.get(MAP, "x"))["data"] == {"a": "2"}


@pytest.mark.parametrize(
    ("child", "message"),
    [
        (config_map("x", namespace="default"), "in another namespace"),
        ({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "x"}}, "cluster-scoped"),
    ],
)
async def test_owner_that_kubernetes_would_not_honour_is_refused(
    owner, in_run, proxy, child, message
):
    with proxy.no_writes(), pytest.raises(ck.PermanentError, match=message):
        await in_run(lambda ctx: ctx.apply(child, owner))


async def test_create_if_missing_never_updates(kube_client, owner, in_run, proxy):
    proxy.delay_events(math.inf)
    await kube_client.create(config_map("early", {"password": "theirs"}))
    found = [
        await in_run(lambda ctx, obj=obj: ctx.create_if_missing(obj, owner))
        for name in ("early", "new")
        for obj in (config_map(name, {"password": "first"}), config_map(name, {"password": "2nd"}))
    ]
    assert [obj["data"]["password"] for obj in found] == ["theirs", "theirs", "first", "first"]


async def test_prune_deletes_only_what_this_controller_applied_and_did_not_name(
    kube_client, kube_namespace, owner, in_run
):
    other = await kube_client.create(gadget("other"))

    async def first(ctx):
        kept = await ctx.apply(config_map("kept"), owner)
        await ctx.apply(config_map("dropped"), owner)
        await ctx.apply(config_map("of-other"), other)
        await ctx.create_if_missing(config_map("created-kept"), owner)
        await ctx.create_if_missing(config_map("created-dropped"), owner)
        references = kept["metadata"]["ownerReferences"]
        await kube_client.create(config_map("foreign", ownerReferences=references))
        await ctx.client.patch(MAP, "foreign", {"data": {"touched": "yes"}})

    async def second(ctx):
        await ctx.apply(config_map("kept"), owner)
        await ctx.create_if_missing(config_map("created-kept"), owner)
        await ctx.prune(owner)

    await in_run(first)
    await in_run(second)
    left = await kube_client.list(MAP, ck.ListOptions(namespace=kube_namespace))
    assert {obj["metadata"]["name"] for obj in left} == {
        "kept",
        "created-kept",
        "created-dropped",
        "of-other",
        "foreign",
    }


async def test_prune_spares_a_successor_of_the_same_name(kube_client, owner, in_run, proxy):
    await in_run(lambda ctx: ctx.apply(config_map("x"), owner))
    proxy.delay_events(math.inf)
    await kube_client.delete(MAP, "x")
    await kube_client.create(config_map("x"))
    await in_run(lambda ctx: ctx.prune(owner))
    assert await eventually(lambda: proxy.sent(verb="delete"))
    assert await kube_client.get(MAP, "x")


@pytest.mark.parametrize("orphaned", [True, False])
async def test_prune_behind_a_stale_cache_spares_only_a_child_that_was_orphaned(
    kube_client, owner, in_run, proxy, orphaned
):
    await in_run(lambda ctx: ctx.apply(config_map("x"), owner))
    proxy.delay_events(math.inf)
    change = {"ownerReferences": None} if orphaned else {"labels": {"edited": "yes"}}
    await kube_client.patch(MAP, "x", {"metadata": change})
    await in_run(lambda ctx: ctx.prune(owner))
    assert (await kube_client.get(MAP, "x") is not None) == orphaned


async def test_create_if_missing_moves_the_owner_reference_to_the_owners_version(
    kube_client, owner, in_run
):
    made = await in_run(lambda ctx: ctx.create_if_missing(config_map("x", {"a": "1"}), owner))
    older = Gadget.api_version.replace("/v1", "/v1alpha1")
    change = [{"op": "replace", "path": "/metadata/ownerReferences/0/apiVersion", "value": older}]
    await kube_client.patch(MAP, "x", change, "json")
    await quiet(in_run.manager)
    again = await in_run(lambda ctx: ctx.create_if_missing(config_map("x", {"a": "2"}), owner))
    assert again["metadata"]["ownerReferences"] == made["metadata"]["ownerReferences"]
    assert again["data"] == {"a": "1"}
