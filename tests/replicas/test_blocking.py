"""In real processes: blocking does not kill, a stuck leader lets go, and a task runs once."""

import asyncio
import signal
from pathlib import Path

import aiohttp
import pytest

from controllerkit.kinds.coordination.v1 import Lease
from controllerkit.kinds.core.v1 import ConfigMap
from tests.replicas.support import BRIEF, STEADY, holder, leases, put, renewals
from tests.support import eventually

SECRET = {"apiVersion": "v1", "kind": "Secret", "metadata": {"generateName": "probe-"}}
SOURCE = Path(__file__).with_name("blocker.py").read_text().splitlines()
PLACE = next(
    f"blocker.py:{n} in block" for n, text in enumerate(SOURCE, 1) if "that blocks" in text
)


async def start(processes, kubeconfig, **settings):
    process = await processes.replica(kubeconfig, "blocker.py", **settings)
    await eventually(lambda: processes.log(process, "ready"), 60)
    return process


async def healthz(processes, process):
    address = processes.log(process, "ready")[0]["key"]
    async with aiohttp.request("GET", f"http://{address}/healthz") as reply:
        return reply.status, await reply.text()


@pytest.mark.parametrize(("workers", "seconds", "live"), [(4, 0.5, False), (16, 0.2, True)])
async def test_runs_that_block_leave_turns_for_webhooks_and_renewals(
    kube_client, kubeconfig, processes, workers, seconds, live
):
    settings = {"workers": workers, "live": live, "webhook": True, "lease": BRIEF}
    leader = await start(processes, kubeconfig, **settings)
    identity = await eventually(lambda: holder(kube_client, "op"))
    await asyncio.gather(*(put(kube_client, f"m{number}", str(seconds)) for number in range(100)))
    await eventually(lambda: PLACE in processes.output(leader))
    await renewals(kube_client, "op", 3)
    for _ in range(3):
        before = len(processes.log(leader, "start"))
        await kube_client.create(SECRET)
        # Without rests, each of a call's many turns would wait for every worker.
        assert len(processes.log(leader, "start")) - before < 12
        assert await healthz(processes, leader) == (200, "ok\n")
    assert len(processes.log(leader, "admitted")) == 3
    assert len(processes.log(leader, "end")) < 100
    # If all workers begin at once, none ends until each has blocked.
    await eventually(lambda: processes.log(leader, "end"))
    assert await holder(kube_client, "op") == identity
    leader.terminate()
    assert await leader.wait() == 0
    (warning,) = [line for line in processes.output(leader).splitlines() if PLACE in line]
    assert "use a plain `def`" in warning


@pytest.mark.parametrize("mode", ["lease", "shards"])
async def test_one_block_of_twice_the_leases_duration_keeps_it(
    kube_client, kubeconfig, processes, mode
):
    leader = await start(processes, kubeconfig, **{mode: BRIEF})
    await put(kube_client, "a", str(2 * BRIEF["duration"]))
    await eventually(lambda: processes.log(leader, "start"))
    standby = await processes.replica(kubeconfig, "blocker.py", **{mode: STEADY})
    while not processes.log(leader, "end"):
        assert await healthz(processes, leader) == (200, "ok\n")
        await asyncio.sleep(0.2)
    assert (await kube_client.get(ConfigMap, "a")).data["done"] == str(leader.pid)
    assert not processes.log(standby, "start")
    assert leader.returncode is None


async def test_a_leader_that_stays_stuck_fails_healthz_and_is_replaced(
    kube_client, kubeconfig, processes
):
    async def is_unwell():
        status, text = await healthz(processes, leader)
        return status == 503 and text

    leader = await start(processes, kubeconfig, lease=BRIEF, block_timeout=2)
    await put(kube_client, "a", "100000")
    await eventually(lambda: processes.log(leader, "start"))
    await put(kube_client, "a", "0")
    standby = await start(processes, kubeconfig, lease=STEADY)
    assert PLACE in await eventually(is_unwell)
    await eventually(lambda: processes.log(standby, "end"))


async def test_a_block_past_the_limit_closes_the_fence_before_the_lease_runs_out(
    kube_client, kubeconfig, processes
):
    leader = await start(processes, kubeconfig, lease=STEADY, block_timeout=1)
    await put(kube_client, "a", "4")
    assert await leader.wait() == 1
    assert processes.log(leader, "refused")
    assert "longer than block_timeout" in processes.output(leader)
    assert "done" not in (await kube_client.get(ConfigMap, "a")).data


async def test_a_shard_that_is_taken_away_during_a_block_gets_no_write(
    kube_client, kubeconfig, processes
):
    leader = await start(processes, kubeconfig, shards={"count": 1, **BRIEF})
    await put(kube_client, "a", str(2 * BRIEF["duration"]))
    await eventually(lambda: processes.log(leader, "start"))
    await kube_client.delete(Lease, "op-shard-0")
    assert await leader.wait() == 1
    assert processes.log(leader, "refused")
    assert "done" not in (await kube_client.get(ConfigMap, "a")).data


async def test_a_task_never_runs_in_two_places_and_none_outlives_its_manager(
    kube_client, kubeconfig, processes
):
    def running():
        where = {}
        for line in processes.log():
            if line["what"] == "start":
                assert line["key"] not in where, f"{line} while {where[line['key']]} ran it"
                where[line["key"]] = line["pid"]
            elif line["what"] == "end":
                assert where.pop(line["key"]) == line["pid"]
        return where

    async def all_run_in(*replicas):
        pids = {each.pid for each in replicas}
        await eventually(lambda: len(running()) == 24 and set(running().values()) == pids)

    async def join():
        return await start(
            processes,
            kubeconfig,
            tasks=True,
            shards={"count": 4, **STEADY, "duration": 4, "renew_deadline": 3.5},
        )

    await asyncio.gather(*(put(kube_client, f"m{number}") for number in range(12)))
    first = await join()
    await all_run_in(first)
    first.send_signal(signal.SIGUSR1)  # It restarts its kinds.
    await eventually(lambda: len(processes.log(first, "start")) == 48)
    (member,) = await leases(kube_client, "controllerkit.dev/shard-count")
    second = await join()
    await all_run_in(first, second)
    await kube_client.delete(Lease, member.metadata.name)
    assert await first.wait() == 1
    assert first.pid not in running().values()
    await all_run_in(second)
    second.terminate()
    assert await second.wait() == 0
    assert running() == {}
