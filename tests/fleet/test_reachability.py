"""The probes of one cluster, against a stand-in that answers or is silent on demand."""

import asyncio

import pytest

import controllerkit as ck
from controllerkit.cluster.reachability import Reachability
from tests.support import eventually


class Server:
    def __init__(self):
        self.pings, self.changes, self.silent = 0, 0, False
        self.reachability = Reachability("east", self.ping, self.changed)

    def changed(self):
        self.changes += 1

    async def ping(self):
        self.pings += 1
        if self.silent:
            await asyncio.Event().wait()


@pytest.fixture
async def server():
    server = Server()
    server.reachability.suspect()
    await eventually(lambda: server.changes)
    yield server
    await server.reachability.close()


async def test_a_call_that_fails_just_as_a_probe_ends_is_still_followed_by_a_change(server):
    async def call():
        await asyncio.sleep(0)
        raise ck.Unreachable("the connection was reset")

    server.reachability.suspect()
    with pytest.raises(ck.Unreachable):
        await server.reachability.guard(call())
    await eventually(lambda: server.changes == 2)


async def test_a_cluster_that_falls_silent_after_a_good_probe_fails_the_slow_call(server, timings):
    timings(cluster_slow=0.01, cluster_silent=0.05)
    call = asyncio.create_task(server.reachability.guard(asyncio.Event().wait()))
    await eventually(lambda: server.pings >= 2)
    server.silent = True
    with pytest.raises(ck.Unreachable, match="went down"):
        await asyncio.wait_for(call, 10)


async def test_a_call_that_wakes_just_as_its_cluster_leaves_raises_unreachable(server):
    woken = asyncio.Event()

    async def wait_for_a_cache():
        await woken.wait()
        raise RuntimeError("the informer has stopped")

    call = asyncio.create_task(server.reachability.guard(wait_for_a_cache()))
    await asyncio.sleep(0)
    woken.set()  # The call now resumes before the cancellation that `close` schedules.
    await server.reachability.close()
    with pytest.raises(ck.Unreachable, match="it has left the fleet"):
        await call


async def test_other_errors_of_a_call_pass_unchanged(server):
    async def call():
        raise RuntimeError("a bug")

    with pytest.raises(RuntimeError, match="a bug"):
        await server.reachability.guard(call())


async def test_a_wait_outlasts_an_outage_of_its_cluster(server, timings):
    timings(cluster_silent=0.05)
    arrived = asyncio.Event()
    wait = asyncio.create_task(server.reachability.unless_closed(arrived.wait()))
    server.silent = True
    server.reachability.suspect()
    await eventually(lambda: server.reachability.state == "disconnected")
    arrived.set()
    assert await wait
