"""Nothing that happens to one kind or one runnable keeps a replica from starting its work."""

import asyncio

import pytest

import controllerkit as ck
from tests.replicas.support import STEADY, Operator, put
from tests.replicas.test_election import LEASE, foreign, give_to
from tests.support import eventually
from tests.support.operators import Runs, thing

SECRET = ck.GVK.parse("v1/Secret")


@pytest.mark.parametrize("was_synced", [False, True])
async def test_failing_kind_holds_back_only_its_own_controller(kube_client, proxy, was_synced):
    await kube_client.create(foreign())
    await put(kube_client, "a")
    await kube_client.create(thing(SECRET, "s"))
    runs = Runs()
    builder = ck.per_kind(lambda gvk: ck.Controller(gvk, runs))
    async with Operator(proxy.client(), lease=LEASE, sync_timeout=3, builder=builder) as operator:
        if was_synced:
            await operator.manager.restart([SECRET])
        with proxy.answer(500, resource="secrets"):
            await operator.manager.restart([SECRET])
            await give_to(kube_client, "")
            await eventually(lambda: operator.seen)
            assert not runs
            if was_synced:
                with pytest.raises(ck.Unreachable, match="yet to be listed again"):
                    await operator.manager.get(SECRET, "s")
        await eventually(lambda: runs["s"])


async def test_initial_sync_runs_although_its_controller_was_stopped_on_standby(kube_client):
    await kube_client.create(foreign())
    await put(kube_client, "a")
    ran = []
    async with Operator(kube_client, lease=LEASE, initial_sync=ran.append) as operator:
        await operator.manager.stop(operator.controller)
        await operator.manager.start(operator.controller)
        await give_to(kube_client, "")
        await eventually(lambda: operator.seen)
        assert ran == [operator.manager]


async def test_takeover_goes_on_when_a_service_is_stopped_while_it_opens(kube_client):
    await put(kube_client, "a")
    began = asyncio.Event()

    class Slow:
        async def __aenter__(self):
            began.set()
            await asyncio.Future()

        async def __aexit__(self, *_):
            pass

    async with Operator(kube_client, slow := Slow(), lease=LEASE) as operator:
        await began.wait()
        await operator.manager.stop(slow)
        await eventually(lambda: operator.seen)


async def test_key_fed_by_hand_before_its_shard_is_held_runs(kube_client):
    operator = Operator(kube_client, shards=ck.Shards("op", 2, **STEADY))
    operator.controller.enqueue(ck.Key(kube_client.namespace, "absent"))
    async with operator:
        await eventually(lambda: operator.seen)
