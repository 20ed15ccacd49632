"""A plain `def` gets all of `Context` without `await`, with the same guarantees."""

import asyncio
import inspect
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from kubernetes_asyncio.client import CoreV1Api

import controllerkit as ck
from controllerkit.testing import settle
from tests.support import eventually
from tests.support.operators import Gadget, config_map, gadget, runner_of

MAP = "v1/ConfigMap"
# A reconcile neither makes nor closes its client.
NOT_MIRRORED = {"close", "from_api_client", "from_kubeconfig"}


def members(cls):
    def shape(member):
        if isinstance(member, property):
            return "property"
        parameters = inspect.signature(member).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters]

    public = (name for name in dir(cls) if not name.startswith("_") and name not in NOT_MIRRORED)
    return {name: shape(getattr(cls, name)) for name in public}


@pytest.mark.parametrize(
    ("original", "mirror"),
    [
        (ck.Context, ck.SyncContext),
        (ck.Client, ck.SyncClient),
        (ck.ManagerView, ck.SyncManagerView),
        (ck.TaskContext, ck.SyncTaskContext),
    ],
)
def test_each_public_member_is_mirrored_with_the_same_parameters(original, mirror):
    assert members(mirror) == members(original)
    assert not any(inspect.iscoroutinefunction(getattr(mirror, name)) for name in members(mirror))


async def test_it_takes_an_object_through_its_life(gadgets, kube_client, running):
    threads = set()

    def reconcile(key, ctx):
        threads.add(threading.current_thread())
        if (obj := ctx.get(Gadget, key)) is None:
            return
        with ctx.status(obj) as status:
            source = ctx.get(MAP, "source")
            status.note = "applied" if source else "waiting"
            if source is None:
                raise ck.NotReady("NoSource")
            ctx.apply(config_map(f"copy-{obj.spec.size}", source["data"]), owner=obj)
            ctx.prune(obj)

    def cleanup(obj, ctx):
        threads.add(threading.current_thread())
        ctx.client.delete(MAP, "source")

    async def stored():
        await settle(manager)
        maps = await kube_client.list(MAP, ck.ListOptions(obj.metadata.namespace))
        copies = {m["metadata"]["name"]: m["data"] for m in maps if "copy" in m["metadata"]["name"]}
        return (await kube_client.get(Gadget, "a")).status.note, copies

    finalizer = ck.Finalizer("example.com/source", cleanup)
    controller = ck.Controller(Gadget, reconcile, name="copier", owns=[MAP], finalizer=finalizer)
    obj = await kube_client.create(gadget("a"))
    async with running(controller) as manager:
        assert await stored() == ("waiting", {})
        await kube_client.create(config_map("source", {"k": "v"}))
        assert await stored() == ("applied", {"copy-0": {"k": "v"}})
        await kube_client.patch(Gadget, "a", {"spec": {"size": 1}})
        assert await stored() == ("applied", {"copy-1": {"k": "v"}})
        await kube_client.delete(Gadget, "a")
        await ck.until_deleted(kube_client, obj)
    assert await kube_client.get(MAP, "source") is None
    assert threading.current_thread() not in threads


async def test_the_client_works_from_any_thread_until_the_run_ends(
    kube_client, kube_namespace, running
):
    seen, kept = [], []

    def reconcile(key, ctx):
        client, mine = ctx.client, ck.ListOptions(kube_namespace, labels="mine")
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(client.create, (config_map(n, labels={"mine": ""}) for n in "abc")))
        with pytest.raises(ck.AlreadyExists):
            client.create(config_map("a"))
        events = client.watch(MAP, mine)
        seen.extend(next(events).object["metadata"]["name"] for _ in range(3))
        client.delete(MAP, "b")
        seen.append(next(events).type)
        seen.append(client.api(CoreV1Api).read_namespaced_config_map("c", kube_namespace).kind)
        seen.append(ctx.manager.health().ready)
        kept.extend([ctx, events])  # The watch is left open.

    jobs = ck.Reconciler("jobs", reconcile)
    async with running(jobs) as manager:
        jobs.enqueue("a")
        await settle(manager)
        with pytest.raises(RuntimeError, match="run has ended"):
            await asyncio.to_thread(kept[0].ensure_task, "late", print)
    assert seen == ["a", "b", "c", "DELETED", "ConfigMap", True]


async def test_a_thread_past_its_timeout_holds_its_key_and_writes_nothing(kube_client, running):
    loop, errors, go = asyncio.get_running_loop(), [], threading.Event()

    def reconcile(key, ctx):
        go.wait(30)

        def by_another_way():
            write = manager.client.create(config_map("late"))
            asyncio.run_coroutine_threadsafe(write, loop).result()

        for write in (by_another_way, lambda: ctx.client.create(config_map("late"))):
            with pytest.raises(ck.Error, match="timed out") as caught:
                write()
            errors.append(caught.value)
        raise errors[-1]

    jobs = ck.Reconciler("jobs", reconcile, timeout=0.05, max_retries=0)
    async with running(jobs) as manager:
        jobs.enqueue("a")
        await eventually(lambda: any(run.revoked for run in runner_of(manager).runs()))
        await eventually(lambda: __file__ in manager.explain(jobs, "a").waits_at[0])
        go.set()
        with pytest.raises(TimeoutError, match="ran longer than"):
            await settle(manager)
    assert len(errors) == 2
    assert await kube_client.get(MAP, "late") is None


async def test_no_controller_waits_for_the_threads_of_another():
    together = threading.Barrier(2 * 45, timeout=30)

    def reconcile(key, ctx):
        together.wait()

    both = [ck.Reconciler(name, reconcile, workers=45, max_retries=0) for name in "ab"]
    async with ck.Manager(*both) as manager:
        for jobs in both:
            for key in range(45):
                jobs.enqueue(key)
        await settle(manager, 40)
    await eventually(lambda: not any("controllerkit" in t.name for t in threading.enumerate()))


def test_a_thread_that_hangs_does_not_keep_the_process_from_ending():
    script = """
import asyncio, threading, controllerkit as ck
begun = threading.Event()
def hang(key):
    begun.set()
    threading.Event().wait()
async def main():
    jobs = ck.Reconciler("jobs", hang)
    jobs.enqueue("a")
    async with ck.Manager(jobs, drain_timeout=0):
        await asyncio.to_thread(begun.wait)
asyncio.new_event_loop().run_until_complete(main())
"""
    subprocess.run([sys.executable, "-c", script], timeout=30, check=True, capture_output=True)


async def test_a_plain_function_that_returns_a_coroutine_is_told_what_is_wrong():
    async def inner(key, ctx):
        await ctx.get(MAP, "a")

    def outer(key, ctx):
        return inner(key, ctx)

    jobs = ck.Reconciler("jobs", outer)
    async with ck.Manager(jobs) as manager:
        jobs.enqueue("a")
        with pytest.raises(ck.PermanentError, match="returned a coroutine; make it `async def`"):
            await settle(manager)
