import asyncio
import itertools
from collections import Counter
from contextlib import AsyncExitStack, suppress
from types import SimpleNamespace
from uuid import uuid4

import pytest
from structlog.testing import capture_logs

import controllerkit as ck
from controllerkit.controller.loop import governor
from controllerkit.queue import ExponentialBackoff
from tests.support import eventually
from tests.support.clock import virtual_time
from tests.support.operators import Gadget, config_map, gadget, quiet, runner_of

MAP = "v1/ConfigMap"


def slowed(logs):
    return [(line["controller"], line["key"]) for line in logs if "slowing it" in line["event"]]


def is_slowed(manager, controller, key="a"):
    return "governor" in manager.explain(controller, key).held_back_by


@pytest.fixture
async def created(kube_client, gadgets):
    await kube_client.create(gadget("a"))


@pytest.mark.parametrize("how", ["requeue", "soon", "wait", "fail", "enqueue"])
@virtual_time
async def test_a_key_that_always_runs_again_at_once_is_slowed_and_named(how):
    runs = []

    async def reconcile(key):
        runs.append(key)
        if how == "wait":
            raise ck.NotReady("Busy", after=0)
        if how == "fail":
            raise ck.Conflict("busy", 409, "Conflict")
        if how == "enqueue":
            return reconciler.enqueue(key)
        return ck.Requeue(0.001 if how == "soon" else 0)

    reconciler = ck.Reconciler("r", reconcile, rate_limiter=ExponentialBackoff(0.001, 0.001))
    with capture_logs() as logs:
        async with ck.Manager(reconciler) as manager:
            reconciler.enqueue("a")
            await asyncio.sleep(200)
            assert len(runs) == 40 + 6 + 2  # The pauses double from 1 s, and stay at 60 s.
            assert is_slowed(manager, reconciler)
            assert slowed(logs) == [("r", "a")]
            reconciler.enqueue("a")
            await asyncio.sleep(0.5)
            assert len(runs) == 48 + 40


@virtual_time
async def test_short_bursts_between_real_waits_are_never_slowed():
    runs = []

    async def reconcile(key):
        runs.append(key)
        return ck.Requeue(0 if len(runs) % 10 else 1)

    reconciler = ck.Reconciler("r", reconcile)
    async with ck.Manager(reconciler):
        reconciler.enqueue("a")
        await asyncio.sleep(49.5)
    assert len(runs) == 500


@pytest.mark.parametrize("how", ["fail", "wait", "requeue"])
async def test_two_controllers_that_report_request_ids_keep_their_waits(
    kube_client, created, running, how
):
    calls = Counter()

    def make(name):
        async def reconcile(key, ctx):
            calls[name] += 1
            with suppress(*[ck.Error] * (how == "requeue")):
                async with ctx.status(await ctx.get(Gadget, key), condition=name):
                    if how == "wait":
                        raise ck.NotReady("Throttled", f"request {uuid4()}", after=30)
                    raise ck.Error(f"request {uuid4()}")
            return ck.Requeue(after=30)

        return ck.Controller(Gadget, reconcile, name=name, rate_limiter=ExponentialBackoff(30))

    async with running(make("One"), make("Two")) as manager:
        await quiet(manager)
        await kube_client.patch(Gadget, "a", {"status": {"count": 1}}, subresource="status")
        await quiet(manager)
        assert calls == {"One": 1, "Two": 1}
        await kube_client.patch(Gadget, "a", {"metadata": {"labels": {"fixed": "yes"}}})
        await quiet(manager)
        assert calls == {"One": 2, "Two": 2}


@pytest.mark.parametrize("kind", [Gadget, MAP])
async def test_an_edit_that_the_cache_leaves_out_ends_a_wait(kube_client, created, running, kind):
    runs = []

    async def reconcile(key):
        runs.append(key.name)
        raise ck.NotReady("Invalid", after=3600)

    await kube_client.create(config_map("a"))
    caches = [ck.CacheOptions(kind, metadata_only=True)]
    async with running(ck.Controller(kind, reconcile), caches=caches) as manager:
        await quiet(manager)
        if kind is Gadget:
            await kube_client.patch(Gadget, "a", {"status": {"count": 1}}, subresource="status")
            await quiet(manager)
        edit = {"spec": {"size": 1}} if kind is Gadget else {"data": {"size": "1"}}
        await kube_client.patch(kind, "a", edit)
        await quiet(manager)
        assert runs.count("a") == 2


@pytest.mark.parametrize("ending", [ck.Requeue(after=30), ck.NotReady("Starting")])
async def test_the_status_still_ends_a_poll_and_a_wait_without_a_time(
    kube_client, created, running, ending
):
    counts = []

    async def reconcile(key, ctx):
        obj = await ctx.get(Gadget, key)
        counts.append(obj.status and obj.status.count)
        if isinstance(ending, Exception):
            raise ending
        return ending

    async with running(ck.Controller(Gadget, reconcile)):
        await eventually(lambda: counts)
        await kube_client.patch(Gadget, "a", {"status": {"count": 7}}, subresource="status")
        await eventually(lambda: 7 in counts)


@pytest.mark.parametrize(("after", "expected"), [(30, 2), (3600, 3)])
async def test_after_a_failure_a_short_requeue_holds_and_a_long_poll_does_not(
    kube_client, created, running, after, expected
):
    runs = []

    async def reconcile(key):
        runs.append(key)
        if len(runs) == 1:
            raise ck.Error("the service is down")
        return ck.Requeue(after=after)

    async with running(ck.Controller(Gadget, reconcile)) as manager:
        await eventually(lambda: len(runs) == 2)
        await kube_client.patch(Gadget, "a", {"status": {"count": 7}}, subresource="status")
        await quiet(manager)
        assert len(runs) == expected


@pytest.mark.parametrize("managers", [1, 2])
@pytest.mark.parametrize("over", ["status", "label", "stamps"])
async def test_two_controllers_that_answer_each_other_are_slowed(
    kube_client, created, running, over, managers
):
    sizes = set()

    def make(name):
        async def reconcile(key, ctx):
            obj = await ctx.get(Gadget, key)
            sizes.add(obj.spec.size)
            if over == "status":
                async with ctx.status(obj) as status:
                    status.note = name
            elif over == "stamps":
                await ctx.client.patch(Gadget, key, {"metadata": {"labels": {name: uuid4().hex}}})
            elif (obj.metadata.labels or {}).get("by") != name:
                await ctx.client.patch(Gadget, key, {"metadata": {"labels": {"by": name}}})

        return ck.Controller(Gadget, reconcile, name=name)

    both = [make("one"), make("two")]
    async with AsyncExitStack() as stack:
        shares = [both] if managers == 1 else [both[:1], both[1:]]
        hosts = [await stack.enter_async_context(running(*share)) for share in shares]
        pairs = [(hosts[0], both[0]), (hosts[-1], both[1])]
        await eventually(lambda: any(is_slowed(*pair) for pair in pairs), timeout=20)
        await kube_client.patch(Gadget, "a", {"spec": {"size": 1}})
        await eventually(lambda: 1 in sizes)


@pytest.fixture
def long_pauses(monkeypatch):
    """After the shortest pause, the next outlasts a test."""
    pauses = SimpleNamespace(delay=lambda count: 3600 if count else 0.05)
    monkeypatch.setattr(governor, "_PAUSES", pauses)


def has_long_pause(manager):
    keys = runner_of(manager).keys
    return any((each := keys.queue.pending(key)) and each.delay > 60 for key, _ in keys.states())


@pytest.mark.parametrize("metadata_only", [False, True])
async def test_a_key_that_loops_alone_sees_the_change_of_another_at_once(
    kube_client, created, running, long_pauses, metadata_only
):
    runs = []

    async def reconcile(key, ctx):
        runs.append(key)
        await ctx.client.patch(Gadget, key, {"status": {"note": uuid4().hex}}, subresource="status")

    caches = [ck.CacheOptions(Gadget, metadata_only=metadata_only)]
    async with running(ck.Controller(Gadget, reconcile), caches=caches) as manager:
        for edit, subresource in [
            ({"status": {"count": 1}}, "status"),
            ({"spec": {"size": 1}}, None),
        ]:
            await eventually(lambda: has_long_pause(manager))
            runs.clear()
            await kube_client.patch(Gadget, "a", edit, subresource=subresource)
            await eventually(lambda: runs)


async def test_a_busy_status_is_not_left_waiting_for_a_long_pause(
    kube_client, created, running, long_pauses
):
    seen, counts = set(), itertools.count(1)

    async def reconcile(key, ctx):
        obj = await ctx.get(Gadget, key)
        count = obj.status.count if obj.status else 0
        note = {"status": {"note": str(count)}}
        await ctx.client.patch(Gadget, key, note, subresource="status")
        seen.add(count)

    async def report():
        count = next(counts)
        await kube_client.patch(Gadget, "a", {"status": {"count": count}}, subresource="status")
        return count

    async with running(ck.Controller(Gadget, reconcile)) as manager:
        while not has_long_pause(manager):
            count = await report()
            assert count < 500
            await eventually(lambda count=count: count in seen or has_long_pause(manager))
        for _ in range(4):
            await report()
        await eventually(lambda: max(seen) > count)


@pytest.mark.parametrize("workers", [1, 4])
async def test_a_loop_through_two_objects_is_slowed(kube_client, running, workers):
    async def reconcile(key, ctx):
        count = int((await ctx.get(MAP, key))["data"]["n"])
        other = "b" if key.name == "a" else "a"
        await ctx.client.patch(MAP, other, {"data": {"n": str(count + 1)}})

    for name in "ab":
        await kube_client.create(config_map(name, {"n": "0"}, labels={"loop": "yes"}))
    controller = ck.Controller(
        MAP, reconcile, options=ck.ListOptions(labels="loop"), workers=workers
    )
    async with running(controller) as manager:
        await eventually(lambda: any(is_slowed(manager, controller, k) for k in "ab"), timeout=20)


async def test_edits_of_an_object_that_is_written_back_unchanged_are_no_echo(
    kube_client, created, running
):
    seen = set()

    async def reconcile(key, ctx):
        seen.add((await ctx.client.update(await ctx.get(Gadget, key))).spec.size)

    with capture_logs() as logs:
        async with running(ck.Controller(Gadget, reconcile)):
            for size in range(1, 45):
                await kube_client.patch(Gadget, "a", {"spec": {"size": size}})
                await eventually(lambda size=size: size in seen)
    assert not slowed(logs)


async def test_a_stream_of_edits_slows_neither_a_controller_nor_the_one_that_it_feeds(
    kube_client, created, running
):
    seen = set()

    async def parent(key, ctx):
        obj = await ctx.get(Gadget, key)
        async with ctx.status(obj) as status:
            status.count = obj.spec.size
            child = config_map("child", {"size": str(obj.spec.size)}, labels={"child": "yes"})
            await ctx.apply(child, owner=obj)

    async def child(key, ctx):
        size = (await ctx.get(MAP, key))["data"]["size"]
        await ctx.client.patch(MAP, key, {"data": {"copy": size}})
        seen.add(int(size))

    controllers = (
        ck.Controller(Gadget, parent, owns=[MAP]),
        ck.Controller(MAP, child, options=ck.ListOptions(labels="child")),
    )
    with capture_logs() as logs:
        async with running(*controllers):
            for size in range(1, 60):
                await kube_client.patch(Gadget, "a", {"spec": {"size": size}})
                await eventually(lambda size=size: size in seen)
    assert not slowed(logs)
