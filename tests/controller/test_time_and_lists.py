"""`ctx.now`, `Requeue(at=)`, `ctx.keys`, long lists, and keys that one change wakes together."""

import asyncio
import time
from datetime import UTC, datetime, timedelta, timezone

import pytest

import controllerkit as ck
from controllerkit.manager import snapshot_of
from controllerkit.testing import settle
from tests.support import eventually, virtual_time
from tests.support.operators import Gadget, config_map, gadget

MAP = "v1/ConfigMap"
NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


@virtual_time
async def test_a_requeue_at_a_moment_goes_by_the_clock_that_now_reads():
    loop, seen = asyncio.get_running_loop(), []
    one_in_paris = NOON.astimezone(timezone(timedelta(hours=1)))
    moments = [one_in_paris + timedelta(minutes=5), NOON - timedelta(days=1)]

    async def reconcile(key, ctx):
        seen.append((round(loop.time()), ctx.now()))
        clock.advance(60)
        return ck.Requeue(at=moments.pop(0)) if moments else None

    jobs = ck.Reconciler("jobs", reconcile)
    async with ck.Manager(jobs) as manager:
        clock = snapshot_of(manager).clock
        assert abs(clock.now() - datetime.now(UTC)) < timedelta(seconds=5)
        clock.hold_at(one_in_paris)
        jobs.enqueue("a")
        await asyncio.sleep(1000)
    minute = timedelta(minutes=1)
    assert seen == [(0, NOON), (240, NOON + minute), (240, NOON + 2 * minute)]
    assert {moment.tzinfo for _, moment in seen} == {UTC}


def test_a_moment_that_is_naive_or_no_datetime_is_refused():
    with pytest.raises(ValueError, match="at needs a time zone"):
        ck.Requeue(at=datetime(2030, 1, 1))
    with pytest.raises(TypeError, match="at must be a datetime, not str"):
        ck.Requeue(at="2030-01-01T00:00:00Z")
    with pytest.raises(ValueError, match="not both"):
        ck.Requeue(5, at=NOON)


async def test_keys_is_a_tracked_list_that_decodes_nothing(gadgets, kube_client, running):
    class Misfit(ck.Resource, api_version="v1", kind="ConfigMap"):
        data: int

    seen = []

    async def reconcile(key, ctx):
        seen.append([each.name for each in await ctx.keys(Misfit, ck.ListOptions(labels="on"))])

    await kube_client.create(gadget("a"))
    await kube_client.create(config_map("z", {"k": "v"}, labels={"on": ""}))
    async with running(ck.Controller(Gadget, reconcile, reads=[MAP])) as manager:
        await settle(manager)
        await kube_client.create(config_map("other"))
        await kube_client.create(config_map("b", {"k": "v"}, labels={"on": ""}))
        await settle(manager)
    assert seen == [["z"], ["b", "z"]]


async def test_a_long_list_lets_others_run_and_is_one_view(gadgets, kube_client, running):
    decoded, seen, deleted = [], [], False

    class Slow(ck.Resource, api_version="v1", kind="ConfigMap"):
        def __post_init__(self):
            decoded.append(self.metadata.name)
            time.sleep(0 if deleted else 0.1)

    async def reconcile(key, ctx):
        seen.append(
            [obj.metadata.name for obj in await ctx.list(Slow, ck.ListOptions(labels="on"))]
        )

    names = [f"m{n:03}" for n in range(100)]
    await asyncio.gather(
        *(kube_client.create(config_map(name, labels={"on": ""})) for name in names)
    )
    async with running(ck.Controller(Gadget, reconcile, reads=[MAP])) as manager:
        await kube_client.create(gadget("a"))
        await eventually(lambda: decoded)
        await manager.client.delete(MAP, names[-1])
        assert not seen
        deleted = True
        await settle(manager)
    assert seen == [names, names[:-1]]


@pytest.mark.parametrize("how", ["read", "watch"])
async def test_a_new_object_overtakes_the_keys_that_one_change_woke(
    gadgets, kube_client, kube_namespace, running, how
):
    order, go = [], asyncio.Event()
    names = [f"g{n}" for n in range(40)]

    async def reconcile(key, ctx):
        if how == "read":
            await ctx.get(MAP, "shared")
        order.append(key.name)
        await go.wait()

    watches = [ck.Watch(MAP, lambda obj: names)] if how == "watch" else []
    controller = ck.Controller(Gadget, reconcile, reads=[MAP], watches=watches, workers=1)
    await asyncio.gather(*(kube_client.create(gadget(name)) for name in names))
    go.set()
    async with running(controller) as manager:
        await settle(manager)
        go.clear()
        order.clear()
        await manager.client.create(config_map("shared"))
        await eventually(lambda: order)
        await manager.client.create(gadget("new"))
        go.set()
        await settle(manager)
    assert order.index("new") <= 2
    assert sorted(order) == sorted([*names, "new"])
