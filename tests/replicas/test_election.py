import asyncio
import math
import threading
import time
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import pytest

import controllerkit as ck
from controllerkit.kinds.coordination.v1 import Lease, LeaseSpec
from controllerkit.kinds.core.v1 import ConfigMap
from controllerkit.manager import snapshot_of
from controllerkit.testing import Kubelet
from tests.replicas.support import BRIEF, STEADY, Gate, Operator, config_map, holder, put, renewals
from tests.support import eventually

LEASE = ck.Lease("op", **STEADY)


def foreign(year=2000, seconds=3600):
    spec = LeaseSpec(
        holder_identity="other",
        lease_duration_seconds=seconds,
        renew_time=datetime(year, 1, 1, tzinfo=UTC),
    )
    return Lease(metadata=ck.ObjectMeta(name="op", annotations={"note": "kept"}), spec=spec)


async def give_to(client, identity):
    await client.patch(Lease, "op", {"spec": {"holderIdentity": identity}})


async def test_a_standby_is_ready_and_warm_and_does_only_what_needs_no_lease(kube_client, proxy):
    await kube_client.create(foreign())
    await put(kube_client, "a")

    async def everywhere(key):
        await standby.manager.client.create(config_map(key))

    helper = ck.Reconciler("helper", everywhere, needs_lease=False)
    helper.enqueue("b")
    async with Operator(proxy.client(), helper, lease=LEASE) as standby:
        health = standby.manager.health()
        assert health.ready
        assert health.controllers["configmap"].state == "standby"
        assert not standby.manager.is_leader
        assert not snapshot_of(standby.manager).in_transition
        await eventually(lambda: kube_client.get(ConfigMap, "b"))
        with pytest.raises(ck.LeadershipLost, match=r'does not hold the Lease ".*/op"'):
            await standby.manager.client.create(config_map("c"))
        assert proxy.open_watches(resource="configmaps")
    assert standby.seen == []
    assert {request.verb for request in proxy.sent(resource="leases")} == {"list", "watch"}


async def test_the_winner_catches_up_then_runs_initial_sync_then_workers(kube_client, proxy):
    await kube_client.create(foreign())
    await put(kube_client, "a", "old")

    async def initial_sync(manager):
        standby.seen.append(("initial_sync", manager.is_leader))

    async with Operator(proxy.client(), lease=LEASE, initial_sync=initial_sync) as standby:
        proxy.delay_events(math.inf, resource="configmaps")
        await put(kube_client, "a", "new")
        await give_to(kube_client, "")
        await eventually(lambda: "a" in standby.names)
        assert standby.seen[:2] == [("initial_sync", True), ("a", "new")]


@pytest.mark.parametrize("year", [2000, 2200])
async def test_a_lease_runs_out_by_our_own_clock_whatever_its_times_say(kube_client, year):
    await kube_client.create(foreign(year, seconds=1))
    began = time.monotonic()
    async with Operator(kube_client, lease=LEASE) as standby:
        await eventually(lambda: standby.manager.is_leader)
        assert time.monotonic() - began >= 1
        lease = await kube_client.get(Lease, "op")
        assert (lease.spec.lease_transitions, lease.spec.lease_duration_seconds) == (1, 60)
        assert lease.metadata.annotations == {"note": "kept"}


async def test_a_standby_with_a_dead_watch_takes_no_live_lease_and_recovers(kube_client, proxy):
    await kube_client.create(foreign(seconds=1))
    with proxy.delay_requests(math.inf, verb="update", resource="leases") as slow:
        async with Operator(proxy.client(), lease=LEASE) as standby:
            proxy.go_silent(verb="watch", resource="leases", times=1)
            await kube_client.patch(Lease, "op", {"spec": {"leaseDurationSeconds": 3600}})
            slow.clear()
            await eventually(lambda: len(proxy.sent(verb="watch", resource="leases")) > 1)
            assert await holder(kube_client, "op") == "other"
            await give_to(kube_client, "")
            await eventually(lambda: standby.manager.is_leader)


async def test_the_lease_is_renewed_through_the_drain_and_released_after_it(kube_client):
    await put(kube_client, "a")
    gate = Gate()

    async def then(key, ctx):
        await gate(key, ctx)
        await ctx.client.apply(config_map("a", "last word"), force=True)

    async with Operator(kube_client, then=then, lease=LEASE) as first:
        await eventually(lambda: gate.waiting)
        async with Operator(kube_client, lease=LEASE) as second:
            stopping = asyncio.create_task(first.stop())
            await renewals(kube_client, "op", 2)
            assert first.manager.is_leader
            assert not second.manager.is_leader
            gate.open.set()
            await stopping
            await eventually(lambda: second.seen)
            assert second.seen[0] == ("a", "last word")
    assert not await holder(kube_client, "op")


async def test_a_thread_that_outlasts_the_drain_keeps_the_lease(kube_client):
    began, may_end = threading.Event(), threading.Event()
    slow = ck.Reconciler("slow", lambda key: began.set() or (may_end.wait(60) and None))
    slow.enqueue("a")
    before = asyncio.all_tasks()
    try:
        async with ck.Manager(slow, client=kube_client, lease=LEASE, drain_timeout=0):
            await eventually(began.is_set)
        assert await holder(kube_client, "op")
    finally:
        may_end.set()
        await eventually(lambda: asyncio.all_tasks() <= before)


async def test_a_service_that_will_not_stop_keeps_the_lease(kube_client):
    gate = Gate(stubborn=True)

    async def service(manager):
        await gate(ck.Key("", "service"), None)

    async with ck.Manager(service, client=kube_client, lease=LEASE, drain_timeout=0):
        await eventually(lambda: gate.waiting)
    gate.open.set()
    assert await holder(kube_client, "op")


async def test_a_hanging_renewal_is_abandoned_and_retried_in_time(kube_client, proxy):
    async with Operator(proxy.client(), lease=ck.Lease("op", **BRIEF)) as leader:
        await eventually(lambda: leader.manager.is_leader)
        hang = proxy.go_silent(verb="update", resource="leases", times=1)
        await eventually(lambda: hang.hits)
        await renewals(kube_client, "op", 2)
        assert leader.manager.is_leader


async def test_two_renewals_that_hang_in_a_row_do_not_cost_the_lease(kube_client, proxy):
    lease = ck.Lease("op", duration=7, renew_deadline=6.25, retry_period=0.25)
    async with Operator(proxy.client(), lease=lease) as leader:
        await eventually(lambda: leader.manager.is_leader)
        hang = proxy.go_silent(verb="update", resource="leases", times=2)
        await eventually(lambda: hang.hits == 2)
        await renewals(kube_client, "op", 3)
        assert leader.manager.is_leader


async def test_lost_replies_errors_and_new_labels_do_not_cost_the_lease(kube_client, proxy):
    proxy.lose_reply(resource="leases", where=lambda r: "dryRun" not in r.query, times=3)
    async with Operator(proxy.client(), lease=LEASE) as leader:
        await eventually(lambda: leader.manager.is_leader)
        proxy.answer(503, "busy", verb="update", resource="leases", times=2)
        await kube_client.patch(Lease, "op", {"metadata": {"labels": {"team": "shop"}}})
        await renewals(kube_client, "op", 3)
        assert leader.manager.is_leader
    lease = await kube_client.get(Lease, "op")
    assert (lease.metadata.labels, lease.spec.lease_transitions) == ({"team": "shop"}, 0)


async def test_renewals_pass_a_flooded_client(kube_client, proxy):
    async with Operator(proxy.client(rate=100), lease=LEASE) as leader:
        await eventually(lambda: leader.manager.is_leader)
        proxy.go_silent(verb="get", resource="configmaps")
        client = leader.manager.client
        flood = [asyncio.create_task(client.get(ConfigMap, "a")) for _ in range(3000)]
        try:
            await eventually(lambda: len(proxy.sent(verb="get", resource="configmaps")) >= 64)
            await renewals(kube_client, "op", 2)
            assert not any(request.done() for request in flood)
        finally:
            for request in flood:
                request.cancel()
            await asyncio.gather(*flood, return_exceptions=True)


@pytest.mark.parametrize(
    ("cause", "words"),
    [
        ("taken", "is now held by 'thief'"),
        ("deleted", "was deleted"),
        ("unreachable", "was not renewed for 2.75 s: .*cannot connect"),
    ],
)
async def test_losing_the_lease_cancels_runs_and_ends_the_manager(kube_client, proxy, cause, words):
    await put(kube_client, "a")
    gate, refusals = Gate(), []

    async def then(key, ctx):
        try:
            await gate(key, ctx)
        finally:
            refusals.extend(
                await asyncio.gather(ctx.client.delete(ConfigMap, "a"), return_exceptions=True)
            )

    lease = ck.Lease("op", **BRIEF if cause == "unreachable" else STEADY, on_loss="stop")
    async with Operator(proxy.client(), then=then, lease=lease, drain_timeout=3600) as leader:
        await eventually(lambda: gate.waiting)
        if cause == "taken":
            await give_to(kube_client, "thief")
        elif cause == "deleted":
            await kube_client.delete(Lease, "op")
        else:
            proxy.refuse_connections()
        with pytest.raises(ck.LeadershipLost, match=words):
            raise await leader.failure()
        assert not leader.manager.is_leader
    assert gate.cancelled == {"a"}
    assert await kube_client.get(ConfigMap, "a")
    if cause != "unreachable":
        assert [type(refusal) for refusal in refusals] == [ck.LeadershipLost]
        assert await holder(kube_client, "op") == ("thief" if cause == "taken" else None)


async def test_a_lease_that_is_deleted_while_held_is_not_free_at_once(kube_client):
    await kube_client.create(foreign())
    async with Operator(kube_client, lease=LEASE) as standby:
        began = time.monotonic()
        await kube_client.patch(Lease, "op", {"spec": {"leaseDurationSeconds": 1}})
        await kube_client.delete(Lease, "op")
        await eventually(lambda: standby.manager.is_leader)
        assert time.monotonic() - began >= 1


async def test_a_failing_initial_sync_ends_the_manager_and_frees_the_lease(kube_client):
    def initial_sync(manager):
        raise ck.ConfigError("no licence")

    async with Operator(kube_client, lease=LEASE, initial_sync=initial_sync) as leader:
        assert str(await leader.failure()) == "no licence"
    assert await holder(kube_client, "op") == ""


async def test_stopping_while_taking_over_starts_nothing_and_frees_the_lease(kube_client, proxy):
    await kube_client.create(foreign())
    opened = []

    @asynccontextmanager
    async def service():
        yield opened.append(True)

    async with Operator(proxy.client(), service(), lease=LEASE):
        proxy.delay_replies(math.inf, verb="update", resource="leases", times=1)
        await give_to(kube_client, "")
        await eventually(lambda: holder(kube_client, "op"))
    assert (opened, await holder(kube_client, "op")) == ([], "")


async def test_a_missing_namespace_is_an_error_at_the_start(kube_client):
    with pytest.raises(ck.NotFound, match="no-such-place"):
        async with ck.Manager(client=kube_client, lease=ck.Lease("op", "no-such-place")):
            pytest.fail("it started")


async def test_a_run_whose_lease_was_taken_starts_no_command(kube_client, kube_namespace):
    commands, refusals, gate = [], [], Gate(stubborn=True)

    def on_exec(pod, container, argv, stdin):
        commands.append(argv)
        return ck.ExecResult()

    async def work(key, ctx):
        await ctx.client.exec("db", ["before"])
        await gate(key, ctx)
        try:
            await ctx.client.exec("db", ["after"])
        except ck.LeadershipLost as error:
            refusals.append(error)

    spec = {"containers": [{"name": "main", "image": "db"}]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "db"}, "spec": spec}
    await kube_client.create(pod)
    await put(kube_client, "a")
    try:
        async with Kubelet(kube_client, kube_namespace, node=kube_namespace, on_exec=on_exec):
            await ck.until(kube_client, "v1/Pod", "db", ck.readiness, timeout=60)
            lease = ck.Lease("op", **STEADY, on_loss="stop")
            async with Operator(kube_client, then=work, lease=lease) as only:
                await eventually(lambda: gate.waiting)
                await kube_client.patch(Lease, "op", {"spec": {"holderIdentity": "another"}})
                assert isinstance(await only.failure(), ck.LeadershipLost)
                gate.open.set()
                await eventually(lambda: refusals)
    finally:
        await kube_client.delete("v1/Pod", "db", grace_period=0)
        await kube_client.delete("v1/Node", kube_namespace)
    assert commands == [["before"]]
