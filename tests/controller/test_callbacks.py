import asyncio
import functools

import pytest

import controllerkit as ck
from tests.support import eventually, virtual_time
from tests.support.operators import Gadget, Runs, gadget, quiet


async def test_only_a_required_second_parameter_gets_the_context():
    seen = {}

    async def optional(key, extra="default"):
        seen[key] = extra

    async def required(prefix, key, ctx):
        seen[key] = type(ctx)

    first = ck.Reconciler("optional", optional)
    second = ck.Reconciler("required", functools.partial(required, "bound"))
    first.enqueue(("any", "hashable"))
    second.enqueue(None)
    async with ck.Manager(first, second):
        await eventually(lambda: len(seen) == 2)
    assert seen == {("any", "hashable"): "default", None: ck.Context}


@virtual_time
async def test_error_is_retried_for_ever_by_default():
    failures = 0

    async def reconcile(key):
        nonlocal failures
        if failures < 300:
            failures += 1
            raise ck.Conflict("not yet")
        done.set()

    done = asyncio.Event()
    reconciler = ck.Reconciler("test", reconcile)
    reconciler.enqueue("a")
    async with ck.Manager(reconciler):
        await asyncio.wait_for(done.wait(), 300 * 300)
    assert failures == 300


@pytest.mark.parametrize("kind", [Gadget, "a.example.com/v1/Gadget", ck.GVK("", "v1", "Gadget")])
def test_controller_is_named_after_its_kind(kind):
    assert ck.Controller(kind, Runs()).name == "gadget"


@pytest.mark.usefixtures("gadgets")
async def test_when_sees_a_new_uid_under_an_old_name_as_an_add(kube_client, running, proxy):
    asked, runs = [], Runs()

    def when(old, new):
        asked.append((old, new.metadata.uid))
        return False

    first = await kube_client.create(gadget("a"))
    async with running(ck.Controller(Gadget, runs, when=when)) as manager:
        with proxy.drop_events() as dropped:
            await kube_client.delete(Gadget, "a")
            second = await kube_client.create(gadget("a"))
            await eventually(lambda: dropped.hits >= 2)
        await quiet(manager)
    assert asked == [(None, first.metadata.uid), (None, second.metadata.uid)]
    assert runs == {"a": 1}  # For the delete, which `when` cannot refuse.
