"""A replica that loses its Lease, or its membership among the shards, competes again."""

import asyncio
import gc
import math
import signal
import sys
import threading
import time
from contextlib import asynccontextmanager

import psutil
import pytest

import controllerkit as ck
from controllerkit.controller import Runner
from controllerkit.kinds.coordination.v1 import Lease
from controllerkit.kinds.core.v1 import ConfigMap
from controllerkit.testing import settle
from tests.replicas.support import (
    BRIEF,
    STEADY,
    Gate,
    Operator,
    config_map,
    holder,
    leases,
    put,
    renewals,
)
from tests.support import eventually

LEASE = ck.Lease("op", **STEADY)
MODES = {"lease": {"lease": LEASE}, "shards": {"shards": ck.Shards("op", 2, **STEADY)}}
either_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


async def renewed(client):
    """The leader's Lease, or those of the members."""
    return [each for each in await leases(client) if "-shard-" not in each.metadata.name]


async def lose(client):
    for lease in await eventually(lambda: renewed(client)):
        await client.delete(Lease, lease.metadata.name)


async def give_to(client, identity):
    await client.patch(Lease, "op", {"spec": {"holderIdentity": identity}})


def test_on_loss_is_checked():
    with pytest.raises(ValueError, match='on_loss must be "standby" or "stop", got \'exit\''):
        ck.Shards("op", on_loss="exit")


async def test_services_and_initial_sync_run_anew_at_each_win(kube_client):
    events = []

    @asynccontextmanager
    async def pool():
        events.append("open")
        yield
        events.append("close")

    async def service(manager):
        events.append("serve")
        try:
            await asyncio.Future()
        finally:
            await manager.client.create(config_map("refused"))

    async def started(manager):
        events.append("started")

    async def initial_sync(manager):
        events.append("sync")
        await manager.start(started)

    async with Operator(kube_client, pool(), service, lease=LEASE, initial_sync=initial_sync):
        await eventually(lambda: len(events) == 4)
        await lose(kube_client)
        await eventually(lambda: len(events) == 9)
        term = ["open", "sync", "started", "serve"]
        assert events == [*term, "close", *term]
        assert await kube_client.get(ConfigMap, "refused") is None
        events.clear()
        await give_to(kube_client, "other")
        await eventually(lambda: events == ["close"])


async def test_a_former_leader_is_a_ready_standby_and_sees_its_successors_writes(
    kube_client, proxy
):
    await put(kube_client, "a")
    async with Operator(proxy.client(), lease=LEASE) as replica:
        await eventually(lambda: replica.seen)
        await give_to(kube_client, "other")
        await eventually(lambda: not replica.manager.is_leader and replica.manager.health().ready)
        await settle(replica.manager)
        with proxy.delay_events(math.inf, resource="configmaps"):
            await put(kube_client, "a", "2")
            await give_to(kube_client, "")
            await eventually(lambda: len(replica.seen) > 1)
        assert replica.seen[:2] == [("a", "1"), ("a", "2")]
    assert await holder(kube_client, "op") == ""


@pytest.mark.parametrize("mode", ["lease", "shards"])
async def test_a_server_that_is_away_past_the_deadline_ends_no_manager(kube_client, proxy, mode):
    settings = {"lease": ck.Lease("op", **BRIEF), "shards": ck.Shards("op", 2, **BRIEF)}
    await put(kube_client, "a")
    by_name = ck.Controller("secrets", lambda key: None)
    async with Operator(proxy.client(), by_name, **{mode: settings[mode]}) as only:
        await eventually(lambda: only.seen)
        with proxy.refuse_connections():
            await eventually(
                lambda: not (only.held if mode == "shards" else only.manager.is_leader)
            )
            await put(kube_client, "a", "2")
        await eventually(lambda: ("a", "2") in only.seen)
        await eventually(lambda: only.manager.health().ready)


async def test_a_lease_that_went_while_a_leader_was_cut_off_is_waited_out(kube_client, proxy):
    async with Operator(proxy.client(), lease=ck.Lease("op", **BRIEF)) as only:
        await renewals(kube_client, "op", 2)
        with proxy.refuse_connections():
            await eventually(lambda: not only.manager.is_leader)
            await kube_client.delete(Lease, "op")
            deleted = time.monotonic()
        await eventually(lambda: only.manager.is_leader)
        assert time.monotonic() - deleted >= BRIEF["duration"]


@either_mode
async def test_it_competes_only_once_a_cancelled_thread_has_ended(kube_client, mode):
    runs, release = [], threading.Event()

    def reconcile(key, ctx):
        runs.append("start")
        release.wait(60)
        runs.append("end")

    await put(kube_client, "a")
    controller = ck.Controller(ConfigMap, reconcile, options=ck.ListOptions(labels="test"))
    scope = [kube_client.namespace]
    async with ck.Manager(controller, client=kube_client, namespaces=scope, **mode):
        await eventually(lambda: runs)
        await lose(kube_client)
        with pytest.raises(ck.WaitTimeout):
            await ck.until(kube_client, Lease, "op", bool, timeout=1)
        assert not await renewed(kube_client)
        release.set()
        await eventually(lambda: len(runs) >= 4)
    assert runs[:4] == ["start", "end"] * 2


@either_mode
async def test_work_that_will_not_stop_ends_the_manager(kube_client, mode):
    gate = Gate(stubborn=True)
    await put(kube_client, "a")
    async with Operator(kube_client, then=gate, drain_timeout=0, **mode) as only:
        await eventually(lambda: gate.waiting)
        await lose(kube_client)
        with pytest.raises(
            ck.LeadershipLost, match="deleted, and some of its work has not stopped"
        ):
            raise await only.failure()
        gate.open.set()
    assert not await renewed(kube_client)


@either_mode
async def test_what_a_run_left_behind_is_fenced_for_good(kube_client, mode):
    left, go = [], asyncio.Event()

    async def write(client):
        await go.wait()
        await client.create(config_map("late"))

    async def then(key, ctx):
        if not left:
            left.append(asyncio.create_task(write(ctx.client)))

    await put(kube_client, "a")
    async with Operator(kube_client, then=then, **mode) as only:
        await eventually(lambda: left)
        await lose(kube_client)
        await eventually(lambda: len(only.seen) > 1)
        go.set()
        with pytest.raises(ck.LeadershipLost, match="since this work began"):
            await left[0]


async def test_a_loss_ends_an_initial_sync_and_a_start_that_are_under_way(kube_client):
    calls = []

    async def hang_once(manager):
        calls.append("first")
        if len(calls) == 1:
            await asyncio.Future()

    async def hang(manager):
        calls.append("later")
        await asyncio.Future()

    await put(kube_client, "a")
    async with Operator(kube_client, lease=LEASE, initial_sync=hang_once) as only:
        await eventually(lambda: calls)
        await lose(kube_client)
        await eventually(lambda: only.seen)
        starting = asyncio.create_task(only.manager.start(initial_sync=hang))
        await eventually(lambda: "later" in calls)
        await lose(kube_client)
        with pytest.raises(ck.LeadershipLost, match="during this start"):
            await starting
        await eventually(lambda: len(only.seen) == 2)
    assert calls == ["first", "first", "later", "first"]


@either_mode
async def test_through_many_losses_no_key_runs_twice_and_levels_hold(kube_client, mode):
    running, overlaps = set(), []

    async def hold(name):
        if name in running:
            overlaps.append(name)
        running.add(name)
        try:
            await asyncio.Future()
        finally:
            try:
                await asyncio.sleep(0.01)
            finally:  # With no time to drain, a task is cancelled a second time.
                running.discard(name)

    async def task(task_ctx):
        await hold("task")

    async def then(key, ctx):
        ctx.ensure_task("task", task)
        await hold("run")

    async def levels_after(losses):
        for _ in range(losses):
            before = len(only.seen)
            await lose(kube_client)
            await eventually(lambda n=before: len(only.seen) > n and len(running) == 2)
        gc.collect()
        runners = sum(isinstance(each, Runner) for each in gc.get_objects())
        counts = len(asyncio.all_tasks()), psutil.Process().num_fds(), threading.active_count()
        return *counts, runners, sys.getallocatedblocks()

    await put(kube_client, "a")
    async with Operator(kube_client, then=then, drain_timeout=0, **mode) as only:
        await eventually(lambda: len(running) == 2)
        first, last = await levels_after(3), await levels_after(20)
    assert not overlaps
    growth = [after - before for before, after in zip(first, last, strict=True)]
    assert max(growth[:4]) <= 3 and growth[4] < 5000, growth


async def test_frozen_replicas_start_no_write_and_work_again_later(
    kube_client, proxy, kubeconfig, processes
):
    await put(kube_client, "a")
    brief = BRIEF | {"on_loss": "standby"}
    frozen = [await processes.replica(proxy.kubeconfig, freeze=True, **{m: brief}) for m in MODES]
    await eventually(lambda: all(processes.log(each, "start") for each in frozen))
    heirs = [await processes.replica(kubeconfig, **{mode: STEADY}) for mode in MODES]
    await eventually(lambda: all(processes.log(heir, "end") for heir in heirs))
    with proxy.no_writes(resource="configmaps"):
        for process in frozen:
            process.send_signal(signal.SIGCONT)
        await eventually(lambda: all(processes.log(each, "refused") for each in frozen))
        for heir in heirs:
            heir.terminate()
        await eventually(lambda: all(len(processes.log(each, "end")) > 1 for each in frozen))
