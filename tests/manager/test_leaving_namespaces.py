"""What becomes of the work that is under way, or waiting, when a namespace leaves the scope."""

import asyncio

import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap, Secret
from controllerkit.testing import settle
from tests.manager.test_namespaces import OURS, Seen, tenants  # noqa: F401
from tests.support import eventually
from tests.support.operators import caches_of, runner_of

# ruff: noqa: F811


class Never:
    """A backoff that outlasts the test."""

    def delay(self, key, retries):
        return 3600


async def test_a_waiting_key_is_not_taken_for_deleted_when_a_second_namespace_leaves(
    tenants, running
):
    busy, a, b = await tenants.add("busy", "x"), await tenants.add("a"), await tenants.add("b")
    seen, begun, proceed = Seen(), asyncio.Event(), asyncio.Event()

    async def reconcile(key, ctx):
        begun.set()
        await proceed.wait()
        await seen(key, ctx)

    controller = ck.Controller(ConfigMap, reconcile, options=OURS, workers=1)
    async with running(controller, namespaces=[busy, a, b]) as manager:
        await begun.wait()
        await tenants.put(a, "x")
        await eventually(lambda: runner_of(manager, controller).queue.pending(ck.Key(a, "x")))
        await manager.set_namespaces([busy, b])
        await manager.set_namespaces([busy])
        proceed.set()
        await settle(manager)
    assert seen == [((busy, "x"), "")]


async def test_a_key_whose_namespace_was_never_listed_is_not_taken_for_deleted(
    tenants, proxy, running
):
    good, bad, seen = await tenants.add("good"), await tenants.add("bad", "x"), Seen()
    await tenants.client.create(Secret(metadata=ck.ObjectMeta(name="x", namespace=bad)))
    controller = seen.controller(watches=[ck.Watch(Secret, lambda secret: ck.Key.of(secret))])
    with proxy.answer(403, resource="configmaps", namespace=bad):
        async with running(controller, namespaces=[good]) as manager:
            await manager.set_namespaces([good, bad])
            await eventually(
                lambda: runner_of(manager, controller).sources.namespaces.is_parked(
                    ck.Key(bad, "x")
                )
            )
            await manager.set_namespaces([good])
            await settle(manager)
    assert seen == []


@pytest.mark.parametrize("state", ["running", "failing"])
async def test_a_real_deletion_is_still_reconciled_after_its_namespace_left(
    tenants, running, state
):
    home, seen, proceed = await tenants.add("a", "x"), Seen(), asyncio.Event()
    key, done = ck.Key(home, "x"), asyncio.Event()

    async def reconcile(key, ctx):
        await seen(key, ctx)
        if state == "running" and len(seen) == 1:
            await proceed.wait()
        elif seen[-1] == (key, None):
            if not proceed.is_set():
                raise ck.Error("the outside world is down")
            done.set()

    controller = ck.Controller(ConfigMap, reconcile, options=OURS)
    async with running(controller, namespaces=tenants.selector) as manager:
        await eventually(lambda: seen)
        await tenants.client.delete(ConfigMap, key)
        await eventually(lambda: not any(cache.get(key) for cache in caches_of(manager)))
        await eventually(lambda: state == "running" or len(seen) > 2)
        await tenants.relabel(home, None)
        await eventually(lambda: manager.namespaces == ())
        proceed.set()
        await eventually(done.is_set)


async def test_a_list_that_a_forbidden_namespace_failed_runs_again_when_that_leaves(
    tenants, proxy, running
):
    good, bad, lists = await tenants.add("good"), await tenants.add("bad"), []

    async def reconcile(key, ctx):
        lists.append(await ctx.keys(ConfigMap, OURS.replace(namespace=ck.ALL_NAMESPACES)))

    controller = ck.Controller(ConfigMap, reconcile, options=OURS, rate_limiter=Never())
    with proxy.answer(403, resource="configmaps", namespace=bad):
        async with running(controller, namespaces=[good]) as manager:
            await manager.set_namespaces([good, bad])
            await tenants.put(good, "x")
            await eventually(lambda: runner_of(manager, controller).keys.failing)
            await manager.set_namespaces([good])
            await eventually(lambda: lists == [[(good, "x")]])


async def test_a_change_of_scope_does_not_stop_the_clean_up_of_an_object_outside_it(
    tenants, running
):
    a, b = await tenants.add("a", "x"), await tenants.add("b")
    key, begun, proceed = ck.Key(a, "x"), asyncio.Event(), asyncio.Event()

    async def wipe(task_ctx):
        begun.set()
        await proceed.wait()

    async def cleanup(obj, ctx):
        ctx.ensure_task("wipe", wipe)

    async def is_gone():
        return await tenants.client.get(ConfigMap, key) is None

    controller = Seen().controller(finalizer=ck.Finalizer(f"example.com/{a}", cleanup))
    async with running(controller, namespaces=[a]) as manager:
        await settle(manager)
        await manager.set_namespaces([])
        await tenants.client.delete(ConfigMap, key)
        await begun.wait()
        await manager.set_namespaces([b])
        proceed.set()
        await eventually(is_gone)
