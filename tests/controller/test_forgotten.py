"""A call that was never awaited fails its run, before anything relies on it."""

import asyncio
import functools
import gc
import inspect
import sys
import weakref
from contextlib import suppress
from unittest import mock

import pytest

import controllerkit as ck
from controllerkit.controller import contain_exits
from controllerkit.testing import rehearse, settle
from tests.support import eventually
from tests.support.operators import Gadget, Runs, config_map, gadget

MAP = "v1/ConfigMap"
OURS = "example.com/ours"


def controller_of(body, **options):
    async def reconcile(key, ctx):
        return await body(await ctx.get(Gadget, key), ctx)

    return ck.Controller(Gadget, reconcile, owns=[MAP], **options)


async def with_a_child(body, **keywords):
    """Rehearse `body` on an object that has the child "kept"."""
    first = controller_of(lambda obj, ctx: applies(obj, ctx))
    before = await rehearse(first, gadget("a"))
    return await rehearse(controller_of(body), gadget("a"), given=before.objects, **keywords)


async def applies(obj, ctx):
    await ctx.apply(config_map("kept"), obj)


def names(objects):
    return [ck.Key.of(each).name for each in objects]


FORGOTTEN = {
    "ctx.apply": lambda obj, ctx: ctx.apply(config_map("kept"), obj),
    "ctx.get": lambda obj, ctx: ctx.hub.get(MAP, "kept"),
    "ctx.status": lambda obj, ctx: ctx.status(obj),
    "client.delete": lambda obj, ctx: ctx.client.view().delete(MAP, "other"),
    "manager.set_namespaces": lambda obj, ctx: ctx.manager.set_namespaces(["a"]),
    "until_deleted": lambda obj, ctx: ck.until_deleted(ctx.client, obj),
}


@pytest.mark.parametrize("name", FORGOTTEN)
async def test_it_fails_the_run_before_a_prune_and_a_status_write(name):
    async def body(obj, ctx):
        async with ctx.status(obj, condition="Ready") as status:
            held = FORGOTTEN[name](obj, ctx)
            await ctx.prune(obj)
            status.note = f"done {bool(held)}"

    run = await with_a_child(body, raises=ck.Error)
    line = FORGOTTEN[name].__code__.co_firstlineno
    assert f"{name}(...) at test_forgotten.py:{line} was never" in str(run.error)
    assert (run.deleted, run.status.note) == ([], None)
    assert [(c.type, c.status, c.reason) for c in run.status.conditions] == [
        ("Ready", "False", "NeverAwaited")
    ]
    assert [(event.type, event.reason) for event in run.events] == [("Warning", "NeverAwaited")]


async def test_the_users_own_helper_is_noticed_too_at_each_attempt():
    async def body(obj, ctx):
        applies(obj, ctx)
        await ctx.prune(obj)

    for _ in range(2):
        run = await with_a_child(body, raises=ck.Error)
        line = body.__code__.co_firstlineno + 1
        assert f"applies(...) at test_forgotten.py:{line} was never awaited" in str(run.error)
        assert run.deleted == []
    with pytest.warns(RuntimeWarning, match="never awaited"):
        assert (await with_a_child(calls_a_careless_library)).error is None


async def calls_a_careless_library(obj, ctx):
    def close():
        asyncio.sleep(0)

    close()


async def test_it_does_not_pass_for_a_wait_and_is_noted_on_another_error():
    async def body(obj, ctx):
        ctx.apply(config_map("new"), obj)
        raise error

    error = ck.NotReady("ForTheChild")
    run = await with_a_child(body, raises=ck.Error)
    assert run.waiting is None and "never awaited" in str(run.error)
    error = KeyError("x")
    run = await with_a_child(body, raises=KeyError)
    assert "never awaited" in run.error.__notes__[0]


async def slowly(call):
    await asyncio.sleep(0.02)
    return await call


async def gathers(call, prune):
    await asyncio.gather(prune(), call())


async def has_a_group(call, prune):
    async with asyncio.TaskGroup() as group:
        group.create_task(slowly(call()))
        await prune()


async def holds(call, prune):
    held = call()
    await prune()
    await held


async def leaves_a_task(call, prune):
    task = asyncio.create_task(asyncio.wait_for(call(), 10))
    await prune()
    return task


async def cancels_another(call, prune):
    asyncio.create_task(call()).cancel()
    await call()
    await prune()


@pytest.mark.parametrize("style", [gathers, has_a_group, holds, leaves_a_task, cancels_another])
async def test_a_call_that_is_awaited_later_counts_for_the_prune(style):
    async def first(obj, ctx):
        for name in ("kept", "old"):
            await ctx.apply(config_map(name), obj)

    async def body(obj, ctx):
        async with ctx.status(obj, condition="Ready"):
            await style(lambda: ctx.apply(config_map("kept"), obj), lambda: ctx.prune(obj))

    before = await rehearse(controller_of(first), gadget("a"))
    run = await rehearse(controller_of(body), gadget("a"), given=before.objects)
    assert (names(run.applied), names(run.deleted)) == ([], ["old"])
    assert run.status.conditions[0].status == "True"


async def helper(call):
    await call()


async def fails_by_itself(call):
    with suppress(ck.NotFound):
        await call()
    raise ck.NotFound("its own", 404, "NotFound")


LEFT_ALONE = {
    "task": lambda call, held: held.append(asyncio.create_task(call())),
    "helper": lambda call, held: held.append(asyncio.create_task(helper(call))),
    "own error": lambda call, held: held.append(asyncio.create_task(fails_by_itself(call))),
    "dropped task": lambda call, held: asyncio.create_task(asyncio.wait_for(call(), 10)),
    "gather": lambda call, held: asyncio.gather(call(), helper(call)),
}


async def until_alone_again(before):
    await eventually(lambda: asyncio.all_tasks() <= before)
    await asyncio.sleep(0)


@pytest.mark.parametrize("start", LEFT_ALONE.values(), ids=LEFT_ALONE)
async def test_a_task_that_failed_and_is_never_awaited_fails_the_run(start):
    held = []

    async def body(obj, ctx):
        async with ctx.status(obj, condition="Ready"):
            before = asyncio.all_tasks()
            start(lambda: ctx.client.patch(MAP, "absent", {}), held)
            await until_alone_again(before)
            await ctx.prune(obj)

    run = await with_a_child(body, raises=ck.NotFound)
    assert (run.deleted, run.status.conditions[0].status) == ([], "False")


@pytest.mark.parametrize("start", LEFT_ALONE.values(), ids=LEFT_ALONE)
async def test_a_task_that_failed_does_not_pass_for_a_wait(start):
    held = []

    async def body(obj, ctx):
        before = asyncio.all_tasks()
        start(lambda: ctx.client.patch(MAP, "absent", {}), held)
        await until_alone_again(before)
        raise ck.NotReady("ForThePatch")

    assert (await with_a_child(body, raises=ck.NotFound)).waiting is None


async def test_a_second_task_that_waits_too_is_no_failure():
    async def body(obj, ctx):
        tasks = [asyncio.create_task(ctx.require(MAP, name)) for name in "ab"]
        await asyncio.wait(tasks)
        await tasks[0]

    assert (await with_a_child(body)).waiting.reason == "ConfigMapMissing"


@pytest.mark.parametrize("where", ["daemon", "after the run"])
async def test_work_that_never_ends_logs_its_failed_tasks_and_keeps_none(
    kube_client, caplog, where
):
    tasks, background, go, finished = [], [], asyncio.Event(), asyncio.Event()

    async def work(_=None):
        await go.wait()
        for _ in range(3):
            tasks.append(weakref.ref(asyncio.create_task(kube_client.patch(MAP, "absent", {}))))
        finished.set()
        await asyncio.Future()

    async def reconcile(key, ctx):
        if where == "daemon":
            ctx.ensure_task("work", work)
        else:
            background.append(asyncio.create_task(work()))

    def reported():
        gc.collect()
        return sum("never retrieved" in each.getMessage() for each in caplog.records)

    jobs = ck.Reconciler("jobs", reconcile)
    jobs.enqueue("a")
    async with ck.Manager(jobs) as manager:
        await settle(manager)
        go.set()
        await finished.wait()
        await eventually(lambda: reported() == 3)
        assert [each() for each in tasks] == [None] * 3
        for each in background:
            each.cancel()


@pytest.mark.parametrize("how", ["await", "gather"])
async def test_a_tasks_error_that_the_code_has_seen_fails_nothing(how):
    async def body(obj, ctx):
        async with ctx.status(obj, condition="Ready"):
            before = asyncio.all_tasks()
            task = asyncio.create_task(ctx.client.patch(MAP, "absent", {}))
            await until_alone_again(before)
            await ctx.prune(obj)
        with suppress(ck.NotFound):
            await (task if how == "await" else asyncio.gather(task, return_exceptions=True))

    run = await with_a_child(body)
    assert (names(run.deleted), run.status.conditions[0].status) == (["kept"], "True")


async def test_blocks_that_wait_for_a_held_call_are_written_in_order():
    async def body(obj, ctx):
        held = ctx.get(MAP, "kept")
        async with ctx.status(obj) as status:
            status.note, status.count = "first", 1
        await held
        async with ctx.status(obj) as status:
            status.count += 1

    run = await with_a_child(body)
    assert (run.status.note, run.status.count) == ("first", 2)


async def test_it_fails_the_run_before_a_set_is_pruned():
    def applying(*kept, forget=False):
        async def body(obj, ctx):
            found = ctx.get(MAP, "source")
            await ctx.apply_set("all", map(config_map, kept), orphan=True)
            if not forget:
                await found

        return controller_of(body)

    before = await rehearse(applying("x", "y"), gadget("a"))
    assert names(before.applied) == ["x", "y"]
    run = await rehearse(
        applying("x", forget=True), gadget("a"), given=before.objects, raises=ck.Error
    )
    assert run.deleted == [] and "ctx.get(...)" in str(run.error)


async def test_a_thread_that_never_enters_its_status_block_fails():
    def reconcile(key, ctx):
        ctx.status(ctx.get(Gadget, key), condition="Ready")

    with pytest.raises(ck.Error, match=r"ctx.status\(...\) at test_forgotten.py:\d+ was never ent"):
        await rehearse(ck.Controller(Gadget, reconcile), gadget("a"))


@pytest.mark.usefixtures("gadgets")
@pytest.mark.parametrize("in_a_task", [False, True])
async def test_a_cleanup_keeps_its_finalizer_until_its_calls_have_worked(
    kube_client, running, in_a_task
):
    tasks = []

    async def cleanup(obj, ctx):
        call = ctx.client.patch(MAP, "absent", {})
        if in_a_task:
            tasks.append(asyncio.create_task(call))

    controller = ck.Controller(Gadget, Runs(), finalizer=ck.Finalizer(OURS, cleanup))
    await kube_client.create(gadget("a", finalizers=[OURS]))
    await kube_client.delete(Gadget, "a")
    async with running(controller) as manager:
        key = f"{kube_client.namespace}/a"
        error = await eventually(lambda: manager.explain(controller, key).last_error)
    assert ("NotFound" if in_a_task else "client.patch(...)") in error
    assert (await kube_client.get(Gadget, "a")).metadata.finalizers == [OURS]


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("times", [1, 1000])
async def test_a_task_that_forgets_an_await_fails_even_if_it_never_returns(times):
    seen = []

    async def work(task_ctx):
        for _ in range(times):
            task_ctx.client.delete(MAP, "x")
        if times > 1:
            await asyncio.Future()

    async def reconcile(key, ctx):
        seen.append(ctx.ensure_task("work", work))

    jobs = ck.Reconciler("jobs", reconcile)
    jobs.enqueue("a")
    async with ck.Manager(jobs):
        error = await eventually(lambda: seen and seen[-1].error)
    assert "client.delete(...)" in str(error) and not seen[-1].done


async def is_async(key, ctx, seen):
    seen.append(type(ctx))


def is_plain(key, ctx, seen):
    seen.append(type(ctx))


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **keywords):
        return function(*args, **keywords)

    return wrapper


class DecoratedObject:
    @decorated
    async def __call__(self, key, ctx, seen):
        seen.append(type(ctx))


class PlainObject:
    def __call__(self, key, ctx, seen):
        seen.append(type(ctx))


@pytest.mark.parametrize(
    ("callback", "context"),
    [
        (decorated(is_async), ck.Context),
        (decorated(is_plain), ck.SyncContext),
        (DecoratedObject(), ck.Context),
        (PlainObject(), ck.SyncContext),
        (lambda key, ctx, seen: is_async(key, ctx, seen), ck.Context),
    ],
)
async def test_each_style_of_callback_gets_the_context_that_it_can_use(callback, context):
    seen = []
    await rehearse(ck.Reconciler("jobs", functools.partial(callback, seen=seen)), "a")
    assert seen == [context]


async def test_a_lambda_that_returns_no_awaitable_fails():
    def plain(key, ctx):
        ctx.apply(config_map("x"))

    with pytest.raises(ck.PermanentError, match=r"nothing to await.*functools\.partial"):
        await rehearse(ck.Reconciler("jobs", lambda key, ctx: plain(key, ctx)), "a")


async def exits_async(key):
    sys.exit(0)


async def exits_with_a_context(key, ctx):
    sys.exit(0)


def exits_in_a_thread(key, ctx):
    sys.exit(0)


@pytest.mark.parametrize(
    "reconcile", [exits_async, exits_with_a_context, exits_in_a_thread, lambda key: sys.exit(0)]
)
async def test_sys_exit_fails_only_its_key(reconcile):
    jobs = ck.Reconciler("jobs", reconcile, max_retries=1, on_give_up=lambda *_: sys.exit(1))
    jobs.enqueue("a")
    async with ck.Manager(jobs) as manager:
        with pytest.raises(RuntimeError, match=r"called sys.exit\(0\)"):
            await settle(manager)


@pytest.mark.parametrize("in_a_group", [False, True])
def test_sys_exit_in_an_asyncio_task_of_a_run_fails_only_its_key(in_a_group):
    async def reconcile(key):
        if not in_a_group:
            await asyncio.gather(exits_async(key))
        async with asyncio.TaskGroup() as group:
            group.create_task(exits_async(key))

    async def main():
        contain_exits(asyncio.get_running_loop())
        return await rehearse(ck.Reconciler("jobs", reconcile), "a", raises=Exception)

    assert "called sys.exit(0)" in repr(asyncio.run(main()).error)


def test_a_mock_of_a_context_has_async_methods():
    assert inspect.iscoroutinefunction(ck.Context.get)
    assert isinstance(mock.Mock(spec=ck.Context).apply, mock.AsyncMock)
