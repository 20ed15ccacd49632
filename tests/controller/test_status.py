import asyncio
import math
import time

import pytest
from structlog.testing import capture_logs

import controllerkit as ck
from controllerkit.queue import ExponentialBackoff
from controllerkit.testing import install, settle
from tests.support import eventually
from tests.support.operators import Gadget, gadget, quiet, runner_of

NEVER_SOON = ExponentialBackoff(1000, 1000)


@pytest.fixture(autouse=True)
async def created(kube_client, gadgets):
    return await kube_client.create(gadget("a"))


def editing(edit, runs=None, **options):
    async def reconcile(key, ctx):
        if runs is not None:
            runs.append(key)
        if obj := await ctx.get(Gadget, key):
            async with ctx.status(obj) as status:
                return await edit(status, obj, ctx)
        return None

    return ck.Controller(Gadget, reconcile, **options)


async def stored(client):
    return (await client.get(Gadget, "a")).status


async def test_status_is_written_once_and_only_when_it_changes(kube_client, running, proxy):
    async def edit(status, obj, ctx):
        status.count = obj.spec.size
        status.note = "small" if obj.spec.size < 5 else None
        ck.set_condition(status, "Ready", True, "Fine")

    async with running(editing(edit)) as manager:
        await quiet(manager)
        first = await stored(kube_client)
        await kube_client.patch(Gadget, "a", {"spec": {"size": 5}})
        await quiet(manager)
    second = await stored(kube_client)
    assert (first.count, first.note, first.observed_generation) == (0, "small", 1)
    assert (second.count, second.note, second.observed_generation) == (5, None, 2)
    assert first.conditions[0].observed_generation == 1
    first.conditions[0].observed_generation = 2
    assert second.conditions == first.conditions
    assert [r.subresource for r in proxy.sent(verb="patch")] == ["status", "status"]


async def test_status_works_on_dicts(kube_client, running):
    async def reconcile(key, ctx):
        async with ctx.status(await ctx.get(f"{Gadget.api_version}/Gadget", key)) as status:
            status["note"] = "plain"

    async with running(ck.Controller(Gadget, reconcile)) as manager:
        await quiet(manager)
    assert (await stored(kube_client)).note == "plain"


async def test_cancelled_block_writes_nothing(running, proxy):
    entered = asyncio.Event()

    async def edit(status, obj, ctx):
        status.note = "half done"
        entered.set()
        await asyncio.Future()

    with proxy.no_writes(resource="gadgets"):
        async with running(editing(edit), drain_timeout=0):
            await entered.wait()


async def test_status_never_reaches_a_successor(kube_client, running, proxy):
    async def edit(status, obj, ctx):
        proxy.delay_events(math.inf)
        await kube_client.delete(Gadget, "a")
        await kube_client.create(gadget("a"))
        status.note = "of the first"

    controller = editing(edit)
    async with running(controller) as manager:
        await eventually(lambda: sum(runner_of(manager, controller).workers.durations.counts))
        assert not runner_of(manager, controller).keys.failing
    assert await stored(kube_client) is None


async def test_conditions_of_another_writer_survive(kube_client, running, proxy):
    theirs = {"type": "Theirs", "status": "True", "reason": "Set", "message": ""}
    theirs["lastTransitionTime"] = "2026-01-01T00:00:00Z"

    async def edit(status, obj, ctx):
        if not status.conditions:
            proxy.delay_events(math.inf)
            body = {"status": {"conditions": [theirs], "note": "theirs"}}
            await kube_client.patch(Gadget, "a", body, subresource="status")
        ck.set_condition(status, "Ready", True, "Fine")

    async with running(editing(edit)) as manager:
        await quiet(manager)
    status = await stored(kube_client)
    assert ([c.type for c in status.conditions], status.note) == (["Theirs", "Ready"], "theirs")


@pytest.mark.parametrize("error", [OSError, ck.PermanentError])
@pytest.mark.parametrize("slow", ["delay_events", "delay_replies"])
async def test_failed_run_is_not_woken_by_its_own_write_and_is_by_anothers(
    kube_client, running, proxy, error, slow
):
    runs = []

    async def edit(status, obj, ctx):
        status.note = f"failure {len(runs)}"
        raise error

    getattr(proxy, slow)(0.2, **({"verb": "patch"} if slow == "delay_replies" else {}))
    async with running(editing(edit, runs, rate_limiter=NEVER_SOON)) as manager:
        await quiet(manager)
        assert (len(runs), (await stored(kube_client)).note) == (1, "failure 1")
        await kube_client.patch(Gadget, "a", {"spec": {"size": 1}})
        await quiet(manager)
        assert len(runs) == 2


@pytest.mark.parametrize("patch", [{"spec": {}}, {"metadata": {"labels": {"tried": "yes"}}}])
async def test_users_fix_that_arrives_in_the_reply_to_a_failed_runs_patch_is_not_lost(
    kube_client, running, proxy, patch
):
    sizes = []

    async def reconcile(key, ctx):
        sizes.append((await ctx.get(Gadget, key)).spec.size)
        if not sizes[-1]:
            await kube_client.patch(Gadget, "a", {"spec": {"size": 1}})
            await ctx.client.patch(Gadget, key, patch)
            raise ck.PermanentError("size is 0")

    proxy.delay_events(math.inf)
    async with running(ck.Controller(Gadget, reconcile)):
        await eventually(lambda: sizes == [0, 1])


async def test_reconcile_that_writes_the_time_is_slowed_with_one_warning_naming_the_field(
    kube_client, running
):
    runs = []

    async def edit(status, obj, ctx):
        status.note = str(time.time())

    controller = editing(edit, runs)
    with capture_logs() as logs:
        async with running(controller) as manager:
            await eventually(lambda: len(runs) >= 40)
            await eventually(lambda: "governor" in manager.explain(controller, "a").held_back_by)
            assert runner_of(manager, controller).queue.pending(runs[0]).delay > 0
            assert [line["fields"] for line in logs if "fields" in line] == [["status.note"]]
            await kube_client.patch(Gadget, "a", {"spec": {"size": 1}})
            await eventually(lambda: len(runs) >= 60, timeout=15)


async def test_state_machine_that_asks_to_go_on_is_not_slowed(kube_client, running):
    async def edit(status, obj, ctx):
        status.count = min(status.count + 1, 60)
        return ck.Requeue(after=0) if status.count < 60 else None

    with capture_logs() as logs:
        async with running(editing(edit)) as manager:
            await quiet(manager)
    assert (await stored(kube_client)).count == 60
    assert not logs


async def test_second_status_block_can_restore_the_value_that_was_read(kube_client, running):
    done = []

    async def reconcile(key, ctx):
        obj = await ctx.get(Gadget, key)
        async with ctx.status(obj) as status:
            status.note = "working"
        async with ctx.status(obj) as status:
            status.note = "ready"
        done.append(obj.spec.size)

    async with running(ck.Controller(Gadget, reconcile, when=ck.generation_changed)) as manager:
        await eventually(lambda: done == [0])
        await kube_client.patch(Gadget, "a", {"spec": {"size": 1}})
        await eventually(lambda: done == [0, 1])
        await quiet(manager)
    assert (await kube_client.get(Gadget, "a")).status.note == "ready"


async def test_fix_to_another_item_of_a_list_that_a_failed_run_wrote_is_not_lost(
    kube_client, running, proxy
):
    kind, targets = "v1/Service", []

    def port(number, target):
        return {"spec": {"ports": [{"name": f"p{number}", "port": number, "targetPort": target}]}}

    async def reconcile(key, ctx):
        ports = {p["port"]: p["targetPort"] for p in (await ctx.get(kind, key))["spec"]["ports"]}
        targets.append(ports[80])
        if ports[80] == "bad":
            proxy.delay_events(0.5)
            await kube_client.patch(kind, key, port(80, "good"), type="strategic")
            await ctx.client.patch(kind, key, port(9090, "metrics"), type="strategic")
            raise ck.PermanentError("bad target")

    head = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}}
    await kube_client.create(head | port(80, "bad"))
    async with running(ck.Controller(kind, reconcile)):
        await eventually(lambda: "good" in targets, timeout=3)


class Queued(ck.Struct, tag="queued"):
    position: int


class Served(ck.Struct, tag="served"):
    url: str


class Ticket(ck.Resource, api_version="status.example.com/v1"):
    status: Queued | Served | None = None


async def test_status_that_is_a_union_starts_as_its_first_variant(kube_client, running):
    async def reconcile(key, ctx):
        async with ctx.status(await ctx.require(Ticket, key)) as status:
            status.position = 3

    await install(kube_client, Ticket)
    await kube_client.create(Ticket(metadata=ck.ObjectMeta(name="a")))
    async with running(ck.Controller(Ticket, reconcile)) as manager:
        await settle(manager)
    assert (await kube_client.get(Ticket, "a")).status == Queued(position=3)
