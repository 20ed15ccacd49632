"""What goes wrong around a replica for a moment must neither end it nor leave it stuck."""

import asyncio

import pytest

import controllerkit as ck
from tests.replicas.support import STEADY, Gate, Operator, holder
from tests.support import eventually

LEASE = ck.Lease("op", **STEADY)
TWO = ck.Shards("op", 2, **STEADY)


@pytest.mark.parametrize("status", [429, 503])
async def test_a_busy_server_does_not_fail_the_start(proxy, status):
    proxy.answer(status, verb="create", resource="leases", times=1)
    async with Operator(proxy.client(), lease=LEASE) as only:
        await eventually(lambda: only.manager.is_leader)


async def test_credentials_that_fail_once_only_delay_taking_a_shard(proxy, monkeypatch):
    async def renew(refused):
        raise ck.ConfigError("the credential plugin failed")

    proxy.answer(401, verb="create", name="op-shard-0", times=1)
    async with proxy.client() as client:
        monkeypatch.setattr(client.raw.session.config.credentials, "renew", renew)
        async with Operator(client, shards=TWO) as only:
            await eventually(lambda: only.held == {0, 1} or not only.manager.health().ready)
            assert only.held == {0, 1}
    assert proxy.sent(name="op-shard-0")[0].status == 401


async def test_a_lone_replica_with_a_dead_watch_still_hears_of_a_newcomer(kube_client, proxy):
    shards = ck.Shards("op", 2, duration=4, renew_deadline=3.75, retry_period=0.25)
    async with Operator(proxy.client(), shards=shards) as first:
        await eventually(lambda: first.held == {0, 1})
        proxy.go_silent(verb="watch", resource="leases", times=1)
        async with Operator(kube_client, shards=shards) as second:
            await eventually(lambda: (first.held, second.held) == ({0}, {1}), timeout=15)


async def test_an_initial_sync_that_will_not_end_keeps_the_lease_but_not_the_manager(kube_client):
    gate = Gate(stubborn=True)

    async def initial_sync(manager):
        await gate(ck.Key("", "sync"), None)

    before = asyncio.all_tasks()
    last_resort = asyncio.get_running_loop().call_later(10, gate.open.set)
    try:
        async with Operator(kube_client, lease=LEASE, initial_sync=initial_sync):
            await eventually(lambda: gate.waiting)
        assert gate.waiting
        assert await holder(kube_client, "op")
    finally:
        last_resort.cancel()
        gate.open.set()
        await eventually(lambda: asyncio.all_tasks() <= before)
