"""A write that was stored without its reply arriving, while the watch is behind."""

import asyncio
import math

import pytest
from kubernetes_asyncio import client as k8s

import controllerkit as ck
from controllerkit.controller.context.tracked_sets import TrackedSet
from controllerkit.queue import ExponentialBackoff
from tests.support import eventually
from tests.support.operators import Gadget, config_map, gadget, quiet

pytestmark = pytest.mark.usefixtures("gadgets")

MAP = "v1/ConfigMap"
NEW = {"value": "new"}
WRITES = {
    "create": (lambda ctx: ctx.client.create(config_map("b", NEW)), {"a": None, "b": NEW}),
    "apply": (lambda ctx: ctx.apply(config_map("b", NEW)), {"a": None, "b": NEW}),
    "patch": (lambda ctx: ctx.client.patch(MAP, "a", {"data": NEW}), {"a": NEW}),
    "delete": (lambda ctx: ctx.client.delete(MAP, "a"), {}),
    "generated": (
        lambda ctx: ctx.client.api(k8s.CoreV1Api).delete_namespaced_config_map(
            "a", ctx.client.namespace
        ),
        {},
    ),
}


async def cached(ctx):
    found = await ctx.list(MAP, ck.ListOptions(ctx.client.namespace))
    return {each["metadata"]["name"]: each.get("data") for each in found}


def lists(proxy):
    return len(proxy.sent(verb="list", resource="configmaps"))


@pytest.mark.parametrize("verb", WRITES)
async def test_read_includes_a_write_whose_reply_was_lost(in_run, proxy, verb):
    write, expected = WRITES[verb]
    await in_run(lambda ctx: ctx.client.create(config_map("a")))
    proxy.delay_events(math.inf, resource="configmaps")
    with proxy.lose_reply(resource="configmaps"), pytest.raises(ck.Unreachable):
        await in_run(write)
    assert await in_run(cached) == expected


async def test_read_includes_a_write_that_was_cancelled(in_run, kube_client, proxy):
    async def give_up_on_a_write(ctx):
        async with asyncio.TaskGroup() as tasks:
            writing = tasks.create_task(ctx.client.create(config_map("a", NEW)))
            await eventually(lambda: kube_client.get(MAP, "a"))
            writing.cancel()
        return await cached(ctx)

    proxy.delay_events(math.inf, resource="configmaps")
    proxy.delay_replies(math.inf, verb="create", resource="configmaps")
    assert await in_run(give_up_on_a_write) == {"a": NEW}


async def test_read_includes_a_write_that_a_gateway_gave_up_on(in_run, kube_client, proxy):
    proxy.delay_events(math.inf, resource="configmaps")
    with proxy.answer(504, verb="create"), pytest.raises(ck.ApiError):
        await in_run(lambda ctx: ctx.client.create(config_map("a", NEW)))
    await kube_client.create(config_map("a", NEW))  # The gateway had passed it on.
    assert await in_run(cached) == {"a": NEW}


async def test_read_includes_a_write_whose_repeat_was_refused(in_run, proxy):
    proxy.delay_events(math.inf, resource="configmaps")
    lost = proxy.lose_reply(resource="configmaps", times=1)
    proxy.answer(403, verb="patch", where=lambda _: len(proxy.sent(verb="patch")) > 1)
    with pytest.raises(ck.Forbidden):
        await in_run(lambda ctx: ctx.client.apply(config_map("a", NEW)))
    assert (lost.hits, await in_run(cached)) == (1, {"a": NEW})


async def test_read_includes_an_object_that_stood_in_the_way_of_a_create(
    in_run, kube_client, proxy
):
    """It may be an earlier write of ours, or of the last leader, that landed late."""
    proxy.delay_events(math.inf, resource="configmaps")
    await kube_client.create(config_map("a", NEW))
    await in_run(lambda ctx: ctx.create_if_missing(config_map("a")))
    assert await in_run(cached) == {"a": NEW}


async def test_write_that_surely_changed_nothing_costs_no_read(in_run, proxy):
    async def fail_to_write(ctx):
        with pytest.raises(ck.AlreadyExists):
            await ctx.client.create(config_map("a"))
        with pytest.raises(ck.Invalid):
            await ctx.client.create(config_map("b", {"no key": ""}))
        with proxy.lose_reply(), pytest.raises(ck.Unreachable):
            await ctx.client.create(config_map("c"), dry_run=True)
        return await cached(ctx)

    await in_run(lambda ctx: ctx.client.create(config_map("a")))
    before = lists(proxy)
    assert (await in_run(fail_to_write), lists(proxy)) == ({"a": None}, before)


async def fail_to_create(in_run, proxy, *names):
    async def create(ctx):
        for name in names:
            with pytest.raises(ck.ApiError):
                await ctx.client.create(config_map(name))

    with proxy.answer(500, verb="create"):
        await in_run(create)


async def test_reads_that_a_failed_write_does_not_concern_need_no_server(in_run, proxy):
    await in_run(lambda ctx: ctx.client.create(config_map("settings")))
    await fail_to_create(in_run, proxy, "other")
    manager, here = in_run.manager, ck.ListOptions(in_run.manager.client.namespace)
    with proxy.refuse_connections():
        assert await in_run(lambda ctx: ctx.get(MAP, "settings"))
        assert (await manager.get(MAP, "other"), len(await manager.list(MAP, here))) == (None, 1)
        with pytest.raises(ck.Unreachable):
            await in_run(lambda ctx: ctx.get(MAP, "other"))


async def test_each_failed_write_costs_one_read_however_many_ask(in_run, proxy):
    await fail_to_create(in_run, proxy, *"abcde")
    before = lists(proxy)
    await in_run(lambda ctx: asyncio.gather(*(cached(ctx) for _ in range(10))))
    await in_run(cached)
    assert lists(proxy) == before + 5


async def test_name_that_cannot_be_asked_for_spoils_no_read(in_run, proxy):
    await fail_to_create(in_run, proxy, "a,b", "a=b", "a\\b", "a" * 1_100_000)
    assert await in_run(cached) == {}


@pytest.mark.parametrize("learnt", ["at once", "after the first look"])
async def test_cleanup_deletes_a_member_that_was_made_again_without_a_reply(
    kube_client, running, proxy, monkeypatch, learnt
):
    async def peek_at_the_old_one(tracked, resource, key):
        return next((entry for _, entry in tracked.cached() if entry.key == key), None)

    if learnt != "at once":
        monkeypatch.setattr(TrackedSet, "peek", peek_at_the_old_one)

    async def reconcile(key, ctx):
        if (owner := await ctx.get(Gadget, key)) is not None:
            again = {"controllerkit.dev/recreate": "Foreground"}
            member = config_map("member", {"size": str(owner.spec.size)}, annotations=again)
            await ctx.apply_set("parts", [member | {"immutable": True}])

    async def clean_up(owner, ctx):
        await ctx.delete_set("parts")

    def has_size(size):
        return ck.until(kube_client, MAP, "member", lambda x: x and x["data"] == {"size": size}, 30)

    finalizer = ck.Finalizer("example.com/parts", clean_up)
    slow = ExponentialBackoff(600, 600)  # The cleanup comes before any retry.
    async with running(
        ck.Controller(Gadget, reconcile, finalizer=finalizer, rate_limiter=slow)
    ) as manager:
        owner = await kube_client.create(gadget("owner", 1))
        await has_size("1")
        await quiet(manager)
        proxy.delay_events(math.inf, resource="configmaps")
        lost = proxy.lose_reply(
            verb="patch",
            where=lambda request: request.name == "member" and bool(proxy.sent(verb="delete")),
            times=1,
        )
        await kube_client.patch(Gadget, "owner", {"spec": {"size": 2}})
        await has_size("2")
        await kube_client.delete(Gadget, "owner")
        await ck.until_deleted(kube_client, owner, timeout=30)
    assert (lost.hits, await kube_client.get(MAP, "member")) == (1, None)


async def test_cleanup_prunes_a_child_whose_reply_was_lost(kube_client, running, proxy):
    async def reconcile(key, ctx):
        if (owner := await ctx.get(Gadget, key)) is not None:
            await ctx.apply(config_map("child"), owner=owner)

    async def clean_up(owner, ctx):
        await ctx.prune(owner)

    finalizer = ck.Finalizer("example.com/children", clean_up)
    async with running(
        ck.Controller(Gadget, reconcile, owns=[MAP], finalizer=finalizer)
    ) as manager:
        await quiet(manager)
        proxy.delay_events(math.inf, resource="configmaps")
        proxy.lose_reply(resource="configmaps", times=1)
        owner = await kube_client.create(gadget("owner"))
        await eventually(lambda: kube_client.get(MAP, "child"))
        await kube_client.delete(Gadget, "owner")
        await ck.until_deleted(kube_client, owner, timeout=30)
    # A garbage collector would remove it too, so ask who did.
    assert [each.name for each in proxy.sent(verb="delete", resource="configmaps")] == ["child"]
