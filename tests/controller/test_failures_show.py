"""A timeout, a failing cleanup and a wait show on the object, and lose nothing."""

import asyncio
import contextlib
import functools
import sys
import threading

import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import Secret
from controllerkit.testing import install, rehearse, settle
from tests.support import eventually, virtual_time
from tests.support.operators import Gadget, gadget, quiet

OURS = "example.com/ours"


async def events(client):
    found = await client.list("events.k8s.io/v1/Event", ck.ListOptions(client.namespace))
    return sorted((e["type"], e["reason"], e.get("series", {}).get("count", 1)) for e in found)


async def until_ready_is(client, status, reason):
    def has_it(obj):
        conditions = obj.status.conditions if obj.status else ()
        return ("Ready", status, reason) in [(c.type, c.status, c.reason) for c in conditions]

    return await ck.until(client, Gadget, "a", has_it, timeout=30)


async def is_ready(key, ctx):
    if (obj := await ctx.get(Gadget, key)) is not None:
        async with ctx.status(obj, condition="Ready"):
            pass


@pytest.mark.parametrize("style", ["async", "thread", "late thread", "own timeout"])
async def test_a_block_that_times_out_keeps_what_it_recorded(gadgets, kube_client, running, style):
    made, go = [], threading.Event()

    def record(status):
        if status.note is None:
            made.append(f"id-{len(made)}")
            status.note = made[-1]

    async def hangs(key, ctx):
        async with (
            asyncio.timeout(0.1 if style == "own timeout" else None),
            ctx.status(await ctx.get(Gadget, key), condition="Ready") as status,
        ):
            record(status)
            await asyncio.Future()

    def blocks(key, ctx):
        with ctx.status(ctx.get(Gadget, key), condition="Ready") as status:
            if style == "thread":
                record(status)
            go.wait(60)
            record(status)

    await kube_client.create(gadget("a"))
    reconcile = blocks if "thread" in style else hangs
    async with running(ck.Controller(Gadget, reconcile, timeout=0.5), drain_timeout=0):
        try:
            reason = "Cancelled" if style == "own timeout" else "TimedOut"
            obj = await until_ready_is(kube_client, "False", reason)
            assert obj.status.note == (None if style == "late thread" else "id-0")
            assert obj.status.observed_generation is None
        finally:
            go.set()
        await ck.until(kube_client, Gadget, "a", lambda obj: obj.status.note, timeout=30)
    assert made == ["id-0"]
    assert {each[:2] for each in await events(kube_client)} == {("Warning", reason)}


async def test_a_timeout_outside_a_block_shows_too(gadgets, kube_client, running):
    async def reconcile(key, ctx):
        if (await ctx.get(Gadget, key)).spec.size:
            await asyncio.Future()
        await is_ready(key, ctx)

    await kube_client.create(gadget("a"))
    async with running(ck.Controller(Gadget, reconcile, timeout=0.5), drain_timeout=0):
        await until_ready_is(kube_client, "True", "Reconciled")
        await kube_client.patch(Gadget, "a", {"spec": {"size": 1}})
        obj = await until_ready_is(kube_client, "False", "TimedOut")
        assert (obj.status.observed_generation, obj.status.conditions[0].observed_generation) == (
            1,
            2,
        )
        await kube_client.patch(Gadget, "a", {"spec": {"size": 0}})
        await until_ready_is(kube_client, "True", "Reconciled")
    assert {each[:2] for each in await events(kube_client)} == {("Warning", "TimedOut")}


@virtual_time
async def test_runs_that_never_return_time_out_after_ten_minutes():
    now, ended = asyncio.get_running_loop().time, {}

    async def reconcile(key):
        try:
            await asyncio.sleep(0 if key == "other" else 10_000)
        finally:
            ended[key] = now()

    jobs = ck.Reconciler("jobs", reconcile, max_retries=0)
    for key in (*range(4), "other"):
        jobs.enqueue(key)
    async with ck.Manager(jobs):
        await asyncio.sleep(700)
    assert len(ended) == 5 and all(moment == pytest.approx(600) for moment in ended.values())


async def test_threads_that_never_return_do_not_hold_up_other_keys(timings):
    timings(cancel_grace=0.05)
    go, ran = threading.Event(), []

    def reconcile(key):
        ran.append(key)
        if key != "other":
            go.wait(60)

    jobs = ck.Reconciler("jobs", reconcile, workers=2, timeout=0.2, max_retries=0)
    for key in ("a", "b", "other"):
        jobs.enqueue(key)
    async with ck.Manager(jobs):
        try:
            await eventually(lambda: "other" in ran)
        finally:
            go.set()
        workers = lambda: [t for t in asyncio.all_tasks() if "jobs worker" in t.get_name()]  # noqa: E731
        await eventually(lambda: len(workers()) == 2)
    assert sorted(ran) == ["a", "b", "other"]


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_failing_cleanup_shows_on_the_object(gadgets, kube_client, running, restarts):
    async def cleanup(obj, ctx):
        raise ck.Error("the bucket is not empty")

    controller = ck.Controller(Gadget, is_ready, finalizer=ck.Finalizer(OURS, cleanup))
    await kube_client.create(gadget("a"))
    async with running(controller):
        await until_ready_is(kube_client, "True", "Reconciled")
        if not restarts:
            await kube_client.delete(Gadget, "a")
            await until_ready_is(kube_client, "False", "CleanupFailed")
    await kube_client.delete(Gadget, "a")
    async with running(controller):
        obj = await until_ready_is(kube_client, "False", "CleanupFailed")
    assert obj.status.conditions[0].message == "the cleanup failed: the bucket is not empty"
    assert {each[:2] for each in await events(kube_client)} == {("Warning", "CleanupFailed")}


async def test_a_failing_cleanup_leaves_another_writers_condition(gadgets, kube_client, running):
    async def cleanup(obj, ctx):
        sys.exit(3)

    await kube_client.create(gadget("a", finalizers=[OURS]))
    async with running(ck.Controller(Gadget, is_ready, name="other")):
        await until_ready_is(kube_client, "True", "Reconciled")
    await kube_client.delete(Gadget, "a")
    ours = ck.Controller(Gadget, is_ready, finalizer=ck.Finalizer(OURS, cleanup), max_retries=0)
    async with running(ours) as manager:
        with pytest.raises(RuntimeError, match="exit"):
            await settle(manager)
    assert (await kube_client.get(Gadget, "a")).status.conditions[0].status == "True"
    assert await events(kube_client) == [("Warning", "CleanupFailed", 1)]


@pytest.mark.parametrize("condition", [None, "Ready"])
async def test_only_a_new_reason_for_waiting_is_an_event(
    gadgets, kube_client, running, proxy, condition
):
    async def reconcile(key, ctx):
        obj = await ctx.get(Gadget, key)
        async with ctx.status(obj, condition=condition):
            raise ck.NotReady(f"Size{obj.spec.size}")

    controller = ck.Controller(Gadget, reconcile)
    await kube_client.create(gadget("a"))
    async with running(controller) as manager:
        for change in ({"metadata": {"labels": {"a": "b"}}}, {"spec": {"size": 1}}):
            await quiet(manager)
            await kube_client.patch(Gadget, "a", change)
        await quiet(manager)
    if condition:
        with proxy.no_writes():
            async with running(controller) as manager:
                await quiet(manager)
    assert await events(kube_client) == [("Normal", "Size0", 1), ("Normal", "Size1", 1)]


class Progress(ck.Struct):
    step: str = "first"
    tries: int = 0


class TicketStatus(ck.Struct):
    phase: str = "Queued"
    lane: str = "slow"
    note: str | None = None
    holders: list[str] = []
    progress: Progress = ck.field(default_factory=Progress)


class Ticket(ck.Resource, api_version="shown.tests.example.com/v1"):
    status: TicketStatus | None = None


async def test_a_class_default_replaces_nobodys_value(kube_client, running):
    theirs = {"phase": "Running", "holders": ["them"], "progress": {"step": "second"}}

    async def reconcile(key, ctx):
        async with ctx.status(await ctx.get(Ticket, key)) as status:
            await kube_client.patch(Ticket, "a", {"status": theirs}, subresource="status")
            status.note, status.progress.tries = "ours", 1

    await install(kube_client, Ticket)
    await kube_client.create(Ticket(metadata=ck.ObjectMeta(name="a")))
    async with running(ck.Controller(Ticket, reconcile, when=lambda old, new: not old)) as manager:
        await settle(manager)
    assert (await kube_client.get(Ticket, "a")).status == TicketStatus(
        phase="Running", note="ours", holders=["them"], progress=Progress(step="second", tries=1)
    )


async def backup(task_ctx):
    return "backup"


async def restore(task_ctx):
    return "restore"


async def job(task_ctx, what, token):
    return what


def logged(function):
    async def wrapper(task_ctx):
        return await function(task_ctx)

    return wrapper


def closure(what):
    token = object()

    async def first(task_ctx):
        return token and "backup"

    return first if what == "backup" else lambda task_ctx: token and "restore"


@pytest.mark.parametrize(
    "make",
    [
        lambda what: globals()[what],
        lambda what: logged(globals()[what]),
        lambda what: functools.partial(job, what=what, token=object()),
        closure,
    ],
)
async def test_a_task_is_named_by_its_function_too(make):
    tasks, wanted = [], "backup"

    async def reconcile(key, ctx):
        tasks.append(ctx.ensure_task("job", make(wanted)))

    jobs = ck.Reconciler("jobs", reconcile)
    async with ck.Manager(jobs):
        for wanted in ("backup", "restore"):
            jobs.enqueue("a")
            await eventually(lambda wanted=wanted: tasks and tasks[-1].result == wanted)
    assert len(set(tasks)) == 2


@pytest.mark.parametrize("in_a_thread", [False, True])
async def test_sys_exit_fails_a_task(in_a_thread):
    async def exits(task_ctx):
        sys.exit(0)

    async def reconcile(key, ctx):
        tasks.append(ctx.ensure_task("job", (lambda _: sys.exit(0)) if in_a_thread else exits))

    jobs, tasks = ck.Reconciler("jobs", reconcile), []
    jobs.enqueue("a")
    async with ck.Manager(jobs):
        assert "sys.exit(0)" in str(await eventually(lambda: tasks and tasks[-1].error))


async def test_a_name_is_measured_in_bytes():
    run = await rehearse(ck.Controller(Gadget, is_ready, name="ü" * 70), gadget("a"))
    assert run.status.conditions[0].status == "True"
    with pytest.raises(ValueError, match="253 bytes"):
        ck.Controller(Gadget, is_ready, name="ü" * 127)


async def test_a_run_that_swallows_its_timeout_has_still_failed(gadgets, kube_client, running):
    async def reconcile(key, ctx):
        async with ctx.status(await ctx.get(Gadget, key), condition="Ready") as status:
            status.note = "kept"
            with contextlib.suppress(BaseException):
                await asyncio.Future()

    await kube_client.create(gadget("a"))
    async with running(ck.Controller(Gadget, reconcile, timeout=0.3, max_retries=0)) as manager:
        assert (await until_ready_is(kube_client, "False", "TimedOut")).status.note == "kept"
        with pytest.raises(TimeoutError, match="ran longer"):
            await settle(manager)


async def test_an_error_that_the_code_copies_into_its_status_is_masked():
    async def reconcile(key, ctx):
        password = (await ctx.require(Secret, "db")).data["password"].decode()
        async with ctx.status(await ctx.get(Gadget, key)) as status:
            status.note = f"cannot log in with {password}"

    secret = Secret(metadata=ck.ObjectMeta(name="db"), data={"password": b"correct-horse"})
    run = await rehearse(ck.Controller(Gadget, reconcile), gadget("a"), given=[secret])
    assert run.status.note == "cannot log in with (hidden)"


async def test_an_initial_sync_that_forgets_an_await_fails_the_start(kube_client):
    async def forgets(manager):
        manager.client.create(Secret(metadata=ck.ObjectMeta(name="a")))

    with pytest.raises(ck.Error, match=r"client.create.* was never awaited"):
        async with ck.Manager(client=kube_client, initial_sync=forgets):
            pass


async def test_a_reconcile_without_a_context_writes_nothing_when_it_waits():
    async def reconcile(key):
        raise ck.NotReady("Busy", after=5)

    run = await rehearse(ck.Controller(Gadget, reconcile), gadget("a"))
    assert (run.waiting.reason, run.events) == ("Busy", [])


@pytest.mark.parametrize(
    ("reason", "condition", "recorded"),
    [
        ("RollingOut", "Ready", []),
        ("RollingOut", None, ["RollingOut"]),
        ("Busy", "Ready", ["Busy"]),
    ],
)
async def test_mere_progress_is_no_event_if_a_kept_condition_tells_of_it(
    reason, condition, recorded
):
    async def reconcile(key, ctx):
        async with ctx.status(await ctx.get(Gadget, key), condition=condition) as status:
            status.note = "begun"
            raise ck.NotReady(reason)

    run = await rehearse(ck.Controller(Gadget, reconcile), gadget("a"))
    assert [each.reason for each in run.events] == recorded
