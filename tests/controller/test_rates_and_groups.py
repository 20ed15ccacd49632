import asyncio
import math
import random
import threading
from collections import Counter

import pytest

import controllerkit as ck
from controllerkit.queue import NO_KEY, GroupedQueue
from tests.support import eventually
from tests.support.clock import virtual_time
from tests.support.operators import Gadget, gadget, quiet


def now():
    return asyncio.get_running_loop().time()


def team(obj):
    return obj.metadata.labels["team"]


def member(name, of):
    return gadget(name, labels={"team": of})


@pytest.mark.parametrize("bad", [(0,), (-1,), (math.nan,), (math.inf,), (1, 0), (1, 1.5)])
def test_a_rate_that_is_not_positive_is_refused(bad):
    with pytest.raises(ValueError, match="must be a"):
        ck.Rate(*bad)


def test_a_bare_number_and_an_async_group_by_are_refused():
    async def reconcile(key): ...

    with pytest.raises(TypeError, match=r"ck\.Rate\(20"):
        ck.Controller(Gadget, reconcile, rate=20)
    with pytest.raises(TypeError, match="group_by"):
        ck.Controller(Gadget, reconcile, group_by=reconcile)


@pytest.mark.parametrize("group_by", [None, lambda key: key % 7])
@virtual_time
async def test_a_rate_bounds_new_keys_and_retries_alike(group_by):
    starts = []

    async def reconcile(key):
        starts.append(now())
        raise ck.Conflict("busy", 409, "Conflict")

    reconciler = ck.Reconciler("r", reconcile, rate=ck.Rate(10, burst=5), group_by=group_by)
    async with ck.Manager(reconciler) as manager:
        await asyncio.sleep(100)
        for key in range(20):
            reconciler.enqueue(key)
        await asyncio.sleep(0.05)
        assert manager.explain(reconciler, 19).held_back_by == "the rate of 10 a second"
        await asyncio.sleep(3)
    expected = [0] * 5 + [n / 10 for n in range(1, 31)]
    assert [at - starts[0] for at in starts] == pytest.approx(expected, abs=1e-3)


@virtual_time
async def test_a_restart_brings_no_new_burst():
    starts = []

    async def reconcile(key):
        starts.append(key)

    reconciler = ck.Reconciler("r", reconcile, rate=ck.Rate(1, burst=3))
    async with ck.Manager(reconciler) as manager:
        for key in range(6):
            reconciler.enqueue(key)
        await asyncio.sleep(0.1)
        await manager.stop(reconciler)
        await manager.start(reconciler)
        await asyncio.sleep(0.1)
        assert starts == [0, 1, 2]
        await asyncio.sleep(3)
        assert starts == list(range(6))


@pytest.mark.parametrize("workers", [1, 4])
@virtual_time
async def test_groups_take_turns_and_run_one_key_at_a_time(workers):
    starts = {}

    async def reconcile(key):
        starts[key] = now()
        await asyncio.sleep(1)

    reconciler = ck.Reconciler("r", reconcile, workers=workers, group_by=lambda key: key[0])
    async with ck.Manager(reconciler) as manager:
        for key in [*(f"a{n}" for n in range(300)), "b"]:
            reconciler.enqueue(key)
        await asyncio.sleep(0.5)
        assert "the group 'a', in which a0 runs" in str(manager.explain(reconciler, "a7"))
        await asyncio.sleep(302)
    assert starts.pop("b") - starts["a0"] == pytest.approx(1 if workers == 1 else 0, abs=0.01)
    assert all(starts[f"a{n + 1}"] - starts[f"a{n}"] > 0.99 for n in range(299))


@pytest.mark.parametrize("seed", range(20))
def test_two_queues_never_hold_one_group_and_lose_no_key(seed):
    chance, groups, busy = random.Random(seed), dict.fromkeys(range(24), 0), {}
    queues = [GroupedQueue(groups.get, busy) for _ in range(2)]
    owed, held = set(), {}

    def take(queue):
        if (key := queue.take()) is not NO_KEY:
            assert not any(groups[key] in each for each in held.values())
            held[key] = {groups[key]}
            owed.discard(key)

    for _ in range(1000):
        key, step = chance.randrange(24), chance.randrange(40)
        queue = queues[key % 2]
        if step < 10:
            queue.add(key, chance.random() < 0.5)
            owed.add(key)
        elif step < 20:
            take(queue)
        elif step < 25:
            groups[key] = chance.randrange(5)
            queue.regroup(key)
            held.get(key, set()).add(groups[key])
        elif step == 25:
            for pending in queue.take_pending():
                queue.restore(pending)
        elif held.pop(key, None):
            queue.done(key)
    for _ in range(100):
        while held:
            key, _ = held.popitem()
            queues[key % 2].done(key)
        for queue in queues:
            take(queue)
    assert not (owed or busy or any(map(len, queues)))


async def test_a_thread_past_its_timeout_holds_its_group_against_a_successor():
    release, ran = threading.Event(), []

    def reconcile(key):
        ran.append(key)
        if key == "a1":
            release.wait(30)

    def make():
        return ck.Reconciler("r", reconcile, timeout=0.2, group_by=lambda key: key[0])

    first, second = make(), make()
    async with ck.Manager(first, drain_timeout=0) as manager:
        try:
            first.enqueue("a1")
            await eventually(lambda: ran)
            await manager.stop(first)
            await manager.start(second)
            second.enqueue("a2")
            second.enqueue("b1")
            await eventually(lambda: "b1" in ran)
            assert "in which a1 runs" in manager.explain(second, "a2").held_back_by
        finally:
            release.set()
        await eventually(lambda: "a2" in ran)


async def test_a_busy_object_leaves_half_of_the_rate_to_the_first_list(
    kube_client, gadgets, running
):
    order = []

    async def reconcile(key):
        order.append((key.name, now()))
        return ck.Requeue() if key.name == order[0][0] else None

    for n in range(8):
        await kube_client.create(gadget(f"g{n}"))
    async with running(ck.Controller(Gadget, reconcile, rate=ck.Rate(40))):
        await eventually(lambda: len(order) >= 16)
    assert len({name for name, _ in order[:16]}) == 8
    assert order[15][1] - order[0][1] > 14 / 40


async def test_moved_terminating_and_deleted_objects_wait_for_their_group(
    kube_client, gadgets, running
):
    release, calls = asyncio.Event(), Counter()

    async def reconcile(key, ctx):
        obj = await ctx.get(Gadget, key)
        calls[key.name if obj else f"{key.name} gone"] += 1
        if key.name == "slow":
            await release.wait()

    async def cleanup(obj, ctx):
        calls["cleanup"] += 1

    def waits(name):
        return "slow runs" in manager.explain(controller, name).held_back_by

    finalizer = ck.Finalizer("example.com/test", cleanup)
    controller = ck.Controller(Gadget, reconcile, group_by=team, finalizer=finalizer)
    async with running(controller, drain_timeout=0) as manager:
        await kube_client.create(member("old", "a"))
        await quiet(manager)
        await kube_client.create(member("slow", "a"))
        await eventually(lambda: calls["slow"])
        await kube_client.delete(Gadget, "old")
        for name in ("brief", "mover"):
            await kube_client.create(member(name, "a"))
        await kube_client.delete(Gadget, "brief")
        await kube_client.patch(Gadget, "slow", {"metadata": {"labels": {"team": "b"}}})
        await kube_client.create(member("other", "b"))
        await kube_client.patch(Gadget, "mover", {"metadata": {"labels": {"team": "c"}}})
        await eventually(lambda: calls["mover"])
        assert all(map(waits, ("old", f"{kube_client.namespace}/brief", "other")))
        release.set()
        await eventually(lambda: calls["cleanup"] and calls["brief gone"] and calls["other"])


async def test_a_group_by_that_raises_fails_only_its_key(kube_client, gadgets, running):
    ran = set()

    async def reconcile(key):
        ran.add(key.name)

    await kube_client.create(gadget("bad", labels={"no": "team"}))
    await kube_client.create(member("good", "a"))
    controller = ck.Controller(Gadget, reconcile, group_by=team)
    async with running(controller) as manager:
        await eventually(lambda: ran and manager.explain(controller, "bad").retries > 1)
        assert ran == {"good"}
        assert "KeyError" in manager.explain(controller, "bad").last_error
        await kube_client.patch(Gadget, "bad", {"metadata": {"labels": {"team": "a"}}})
        await eventually(lambda: "bad" in ran)
