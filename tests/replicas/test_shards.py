import asyncio
import itertools
import math
import re
from contextlib import AsyncExitStack

import pytest

import controllerkit as ck
from controllerkit.kinds.coordination.v1 import Lease, LeaseSpec
from controllerkit.kinds.core.v1 import ConfigMap, Secret
from controllerkit.manager import snapshot_of
from tests.replicas.support import (
    STEADY,
    Gate,
    Operator,
    held_shards,
    holder,
    leases,
    put,
    renewals,
)
from tests.support import eventually
from tests.support.operators import runner_of

TWO = ck.Shards("op", 2, **STEADY)
MEMBERS = "controllerkit.dev/shard-count"


def name_in(shard, client, shards=TWO):
    names = (f"key-{number}" for number in itertools.count())
    return next(n for n in names if shards.shard_of(ck.Key(client.namespace, n)) == shard)


async def shared_out(replicas, *sizes):
    def is_done():
        assert sorted(len(replica.held) for replica in replicas) == list(sizes)
        return [replica.held for replica in replicas]

    held = await eventually(is_done)
    assert sorted(itertools.chain(*held)) == list(range(sum(sizes)))
    return held


async def test_names_and_labels_never_change(kube_client):
    async with Operator(kube_client, shards=TWO) as only:
        await shared_out([only], 2)
        member, *shards = await leases(kube_client)
    assert re.fullmatch("op-member-[0-9a-f]{16}", member.metadata.name)
    assert member.metadata.labels == {"controllerkit.dev/shards": "op", MEMBERS: "2"}
    for number, shard in enumerate(shards):
        assert shard.metadata.name == f"op-shard-{number}"
        assert shard.metadata.labels == {
            "controllerkit.dev/shards": "op",
            "controllerkit.dev/shard": str(number),
        }
        assert shard.spec.holder_identity == member.spec.holder_identity
    assert [lease.spec.holder_identity for lease in await leases(kube_client)] == ["", ""]


async def test_joins_and_leaves_move_only_the_shards_that_must_move(kube_client):
    shards = ck.Shards("op", 8, **STEADY)

    async def moves():
        found = await leases(kube_client, "controllerkit.dev/shard")
        return sum(lease.spec.lease_transitions for lease in found)

    async with AsyncExitStack() as stack:
        replicas = []
        for sizes, moved in [((8,), 0), ((4, 4), 4), ((2, 3, 3), 6)]:
            replicas.append(await stack.enter_async_context(Operator(kube_client, shards=shards)))
            held = await shared_out(replicas, *sizes)
            assert await moves() == moved
        await replicas.pop(0).stop()
        await shared_out(replicas, 4, 4)
        assert await moves() == 6 + len(held[0])
        assert len(await leases(kube_client, MEMBERS)) == 2


async def test_an_idle_replica_renews_one_lease_however_many_shards_it_has(kube_client, proxy):
    async with Operator(proxy.client(), shards=ck.Shards("op", **STEADY)) as only:
        await shared_out([only], 32)
        (member,) = await leases(kube_client, MEMBERS)
        proxy.requests.clear()
        await renewals(kube_client, member.metadata.name, 2)
        assert {request.name for request in proxy.sent(verb="update")} == {member.metadata.name}


async def test_keys_are_filtered_after_watches_have_mapped_them(kube_client):
    names, runs = [name_in(0, kube_client), name_in(1, kube_client)], []

    def replica(number):
        async def reconcile(key):
            runs.append((number, key.name))

        controller = ck.Controller(
            ConfigMap,
            reconcile,
            options=ck.ListOptions(labels="test"),
            watches=[ck.Watch(Secret, lambda secret: names)],
        )
        spaces = [kube_client.namespace]
        return ck.Manager(controller, client=kube_client, namespaces=spaces, shards=TWO)

    async with replica(0) as first:
        await eventually(lambda: held_shards(first) == {0, 1})
        async with replica(1) as second:
            await eventually(lambda: held_shards(second) == {1})
            await kube_client.create(Secret(metadata=ck.ObjectMeta(name="shared")))
            await eventually(lambda: len(set(runs)) >= 2)
            assert set(runs) == {(0, names[0]), (1, names[1])}


async def test_a_shard_drains_before_release_and_its_next_holder_catches_up(kube_client, proxy):
    name, gate = name_in(1, kube_client), Gate()
    await put(kube_client, name)

    async def then(key, ctx):
        await gate(key, ctx)
        await ctx.client.patch(ConfigMap, key, {"data": {"value": "last word"}})

    proxy.delay_events(math.inf, resource="configmaps")
    async with Operator(kube_client, then=then, shards=TWO) as first:
        await eventually(lambda: gate.waiting)
        async with Operator(proxy.client(), shards=TWO) as second:
            await eventually(lambda: len(proxy.sent(verb="update", resource="leases")) >= 2)
            assert (first.held, second.held) == ({0, 1}, set())
            gate.open.set()
            await eventually(lambda: second.seen)
            assert second.seen == [(name, "last word")]
            assert len(first.seen) == 1


async def test_a_run_that_ignores_cancellation_keeps_its_shard_and_no_other(kube_client):
    shards = ck.Shards("op", 4, **STEADY)
    name, gate = name_in(3, kube_client, shards), Gate(stubborn=True)
    await put(kube_client, name)
    async with Operator(kube_client, then=gate, shards=shards, drain_timeout=0) as first:
        try:
            await eventually(lambda: gate.waiting)
            owner = await holder(kube_client, "op-shard-3")
            async with Operator(kube_client, shards=shards) as second:
                await eventually(lambda: gate.cancelled and second.held == {2})
                await first.stop()
                await eventually(lambda: second.held == {0, 1, 2})
                assert await holder(kube_client, "op-shard-3") == owner
                assert await leases(kube_client, "controllerkit.dev/leaving=true")
                assert second.seen == []
        finally:
            gate.open.set()


async def test_a_shard_moves_once_a_stubborn_run_has_ended(kube_client):
    name, gate = name_in(1, kube_client), Gate(stubborn=True)
    await put(kube_client, name)
    async with Operator(kube_client, then=gate, shards=TWO, drain_timeout=0):
        try:
            await eventually(lambda: gate.waiting)
            async with Operator(kube_client, shards=TWO) as second:
                await eventually(lambda: gate.cancelled)
                gate.open.set()
                await eventually(lambda: second.names == {name})
        finally:
            gate.open.set()


async def test_a_task_left_behind_cannot_write_once_its_shard_has_moved(kube_client):
    moved, tasks = asyncio.Event(), {}

    async def late(key, ctx):
        await moved.wait()
        await ctx.client.patch(ConfigMap, key, {"metadata": {"annotations": {"late": "yes"}}})

    async def then(key, ctx):
        if key.name not in tasks:
            tasks[key.name] = asyncio.create_task(late(key, ctx))

    staying, leaving = name_in(0, kube_client), name_in(1, kube_client)
    await put(kube_client, staying)
    await put(kube_client, leaving)
    async with Operator(kube_client, then=then, shards=TWO) as first:
        await eventually(lambda: len(tasks) == 2)
        async with Operator(kube_client, shards=TWO) as second:
            await shared_out([first, second], 1, 1)
            moved.set()
            await tasks[staying]
            with pytest.raises(ck.LeadershipLost, match=f"the shard of .*{leaving}.*op-shard-1"):
                await tasks[leaving]


async def test_lost_replies_and_errors_only_delay_a_rebalance(kube_client, proxy):
    shards = ck.Shards("op", 4, **STEADY)
    names = [f"op-shard-{number}" for number in range(4)]
    proxy.answer(500, name=names, times=3)
    proxy.lose_reply(resource="leases", where=lambda r: "dryRun" not in r.query, times=20)
    async with Operator(proxy.client(), shards=shards) as first:
        await shared_out([first], 4)
        async with Operator(proxy.client(), shards=shards) as second:
            await shared_out([first, second], 2, 2)


async def test_a_deleted_shard_lease_cancels_its_runs_and_is_made_again(kube_client):
    names, gate = [name_in(0, kube_client), name_in(1, kube_client)], Gate()
    for name in names:
        await put(kube_client, name)
    async with Operator(kube_client, then=gate, shards=TWO) as only:
        await eventually(lambda: len(gate.waiting) == 2)
        await kube_client.delete(Lease, "op-shard-1")
        await eventually(lambda: len(only.seen) == 3)
        gate.open.set()
        assert (gate.cancelled, only.seen[-1][0]) == ({names[1]}, names[1])


async def test_losing_the_membership_cancels_runs_and_ends_the_manager(kube_client):
    gate = Gate()
    await put(kube_client, "a")
    shards = ck.Shards("op", 2, **STEADY, on_loss="stop")
    async with Operator(kube_client, then=gate, shards=shards, drain_timeout=3600) as only:
        await eventually(lambda: gate.waiting)
        (member,) = await leases(kube_client, MEMBERS)
        await kube_client.delete(Lease, member.metadata.name)
        assert isinstance(await only.failure(), ck.LeadershipLost)
        assert only.held == set()
    assert gate.cancelled == {"a"}


async def test_a_replica_with_another_count_refuses_until_the_others_have_stopped(kube_client):
    three = ck.Shards("op", 3, **STEADY)
    async with Operator(kube_client, shards=TWO) as first:
        await shared_out([first], 2)
        with pytest.raises(ck.ConfigError, match=r"this one has count=3, and .* has count=2; to"):
            async with Operator(kube_client, shards=three):
                pytest.fail("it started")
        assert first.held == {0, 1}
    async with Operator(kube_client, shards=three) as later:
        await shared_out([later], 3)


async def test_replicas_that_join_at_once_with_different_counts_never_both_work(kube_client, proxy):
    slow = proxy.delay_requests(
        math.inf, verb="create", resource="leases", where=lambda r: "dryRun" not in r.query
    )
    async with (
        Operator(proxy.client(), shards=ck.Shards("op", 3, **STEADY)) as late,
        Operator(kube_client, shards=TWO) as first,
    ):
        await shared_out([first], 2)
        slow.clear()
        assert "disagree" in str(await late.failure())
    assert len(await leases(kube_client)) == 2


async def test_a_dead_replica_with_another_count_is_only_waited_for(kube_client):
    labels = {"controllerkit.dev/shards": "op", MEMBERS: "5"}
    await kube_client.create(
        Lease(
            metadata=ck.ObjectMeta(name="op-member-0", labels=labels),
            spec=LeaseSpec(holder_identity="dead", lease_duration_seconds=1),
        )
    )
    async with Operator(kube_client, shards=TWO) as only:
        await shared_out([only], 2)
        assert await kube_client.get(Lease, "op-member-0") is None


async def test_a_foreign_lease_with_a_shards_name_is_left_alone(kube_client):
    foreign = await kube_client.create(Lease(metadata=ck.ObjectMeta(name="op-shard-1")))
    async with Operator(kube_client, shards=TWO) as only:
        assert 'op-shard-1" exists, and lacks the label' in str(await only.failure())
    assert await kube_client.get(Lease, "op-shard-1") == foreign


async def test_a_transition_ends_when_every_key_is_queued(kube_client):
    await put(kube_client, "a")
    for options in ({"shards": ck.Shards("op", 1, **STEADY)}, {"lease": ck.Lease("op", **STEADY)}):
        async with Operator(kube_client, **options) as only:
            while snapshot_of(only.manager).in_transition:
                await asyncio.sleep(0)
            runner = runner_of(only.manager)
            assert runner.status().state == "running"
            assert only.seen or runner.runs() or len(runner.queue)
            assert len(only.held) == (1 if "shards" in options else 0)


async def test_with_both_controllers_are_sharded_and_the_rest_needs_the_lease(kube_client):
    names, serving = [name_in(0, kube_client), name_in(1, kube_client)], []
    both = {"lease": ck.Lease("op", **STEADY), "shards": TWO}

    async def service(manager):
        serving.append(manager)

    async def then(key, ctx):
        await ctx.client.patch(ConfigMap, key, {"data": {"value": "written"}})

    async with Operator(kube_client, service, **both) as first:
        await eventually(lambda: serving and first.held == {0, 1})
        async with Operator(kube_client, service, then=then, **both) as second:
            await shared_out([first, second], 1, 1)
            await put(kube_client, names[1])
            await eventually(lambda: (names[1], "written") in second.seen)
            assert (serving, first.seen) == ([first.manager], [])
            await first.stop()
            await eventually(lambda: second.manager in serving and second.held == {0, 1})


async def test_the_generated_rbac_is_enough_to_join_and_leave(control_plane, kube_client):
    only = Operator(kube_client, shards=TWO)
    async with control_plane.client_for(only.manager), only:
        await shared_out([only], 2)
    assert [lease.spec.holder_identity for lease in await leases(kube_client)] == ["", ""]
