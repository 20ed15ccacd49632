"""A fleet under a lease, and under shards."""

import contextlib
import math

import controllerkit as ck
from controllerkit.kinds.coordination.v1 import Lease
from controllerkit.kinds.core.v1 import ConfigMap
from controllerkit.manager import snapshot_of
from controllerkit.testing import settle
from tests.fleet.support import OURS, Audit, fleet_of, put
from tests.replicas.support import STEADY, held_shards, holder, leases
from tests.support import eventually
from tests.support.operators import config_map


async def test_a_new_leader_sees_what_the_last_one_wrote_in_a_member(running, east):
    lease, first, second = ck.Lease("op", **STEADY), Audit(), Audit()
    await put(east.admin, "a", "old")
    direct = ck.Fleet()
    await direct.put("east", east.plane.client())
    async with contextlib.AsyncExitStack() as stack:
        leader = await stack.enter_async_context(
            running(first.controller(), fleet=direct, lease=lease)
        )
        await eventually(lambda: first)
        async with running(
            second.controller(), fleet=await fleet_of(east=east), lease=lease
        ) as standby:
            await eventually(lambda: east.proxy.open_watches())
            with east.proxy.delay_events(math.inf):
                await put(east.admin, "a", "new")
                assert leader.is_leader and second == []
                await stack.aclose()
                await eventually(lambda: second)
            assert standby.is_leader and second[0] == ("east", "a", "new")
    assert not east.proxy.sent(resource="leases")


async def test_the_hubs_fence_covers_writes_to_members(running, east):
    refused = []

    async def write(manager):
        try:
            await members["ctx"].client.create(config_map("late"))
        except ck.LeadershipLost as error:
            refused.append(error)

    async def keep(key, ctx):
        members["ctx"] = ctx.on("east")

    members, lease = {}, ck.Lease("op", **STEADY)
    keeper = ck.Reconciler("keep", keep, needs_lease=False)
    keeper.enqueue("a")
    async with running(lease=lease) as leader:
        await eventually(lambda: leader.is_leader)
        async with running(keeper, fleet=await fleet_of(east=east), lease=lease) as standby:
            await settle(standby)
            await write(standby)
    assert refused and await east.admin.get(ConfigMap, "late") is None


async def test_with_shards_one_replica_runs_and_caches_each_cluster(running, east, west):
    shards = ck.Shards("op", 2, **STEADY)
    names = {shards.shard_of(ck.Key("", f"c{number}")): f"c{number}" for number in range(20)}
    members = {names[0]: east, names[1]: west}
    seen = [[], []]

    async def replica(number):
        async def audit(key, ctx):
            await ctx.apply(config_map("report", {"v": str(number)}))
            seen[number].append((ctx.cluster_name, ctx.clusters()))

        controller = ck.Controller(ConfigMap, audit, options=OURS, per_cluster=True)
        return running(controller, fleet=await fleet_of(**members), shards=shards)

    def watches():
        return [len(each.proxy.open_watches()) for each in (east, west)]

    for member in (east, west):
        await put(member.admin, "a")
    async with await replica(0) as first:
        await eventually(lambda: len(seen[0]) == 2 and watches() == [1, 1])
        async with await replica(1) as second:
            await eventually(lambda: seen[1])
            await eventually(lambda: watches() == [1, 1])
            (moved,) = held_shards(second)
            assert seen[1] == [(names[moved], sorted(members))]
            assert len(seen[0]) == 2 and held_shards(first) == {1 - moved}
        await eventually(lambda: len(seen[0]) == 3 and watches() == [1, 1])


async def test_a_cluster_whose_shard_lease_is_overwritten_is_no_longer_cached(
    kube_client, running, east
):
    shards, audit = ck.Shards("op", 1, **STEADY), Audit()
    await put(east.admin, "a")
    fleet = await fleet_of(east=east)
    async with running(audit.controller(), fleet=fleet, shards=shards) as first:
        await eventually(lambda: audit and east.proxy.open_watches())
        async with running(shards=shards) as second:
            members = await eventually(lambda: two_members(kube_client))
            (other,) = members - {await holder(kube_client, "op-shard-0")}
            await kube_client.patch(Lease, "op-shard-0", {"spec": {"holderIdentity": other}})
            await eventually(lambda: (held_shards(first), held_shards(second)) == (set(), {0}))
            await eventually(lambda: not east.proxy.open_watches(), 10)
            await eventually(lambda: not snapshot_of(first).controllers)
        await eventually(lambda: len(audit) == 2 and east.proxy.open_watches())


async def two_members(client):
    found = await leases(client, "controllerkit.dev/shard-count")
    return len(found) == 2 and {each.spec.holder_identity for each in found}


async def test_a_leader_that_regains_its_lease_works_in_the_members_again(
    running, east, kube_client
):
    audit, lease = Audit(), ck.Lease("op", kube_client.namespace, **STEADY)
    await put(east.admin, "a", "old")
    async with running(audit.controller(), fleet=await fleet_of(east=east), lease=lease):
        await eventually(lambda: audit)
        await kube_client.delete(Lease, "op")
        await eventually(lambda: len(audit) > 1)
        await put(east.admin, "a", "new")
        await eventually(lambda: ("east", "a", "new") in audit)
