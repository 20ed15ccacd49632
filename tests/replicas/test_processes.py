"""Real processes, signals and kube-controller-manager."""

import asyncio
import os
import random
import signal
import time
from collections import Counter

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap
from tests.replicas.support import BRIEF, STEADY, holder, leases, put, renewals
from tests.support import eventually


async def leader_and_standby(processes, kubeconfig, **leaders):
    leader = await processes.replica(kubeconfig, **leaders)
    await eventually(lambda: processes.log(leader, "start"))
    standby = await processes.replica(kubeconfig, lease=STEADY)
    await eventually(lambda: processes.log(standby, "ready"))
    return leader, standby


async def test_after_sigterm_the_standby_works_within_a_second_of_the_drains_end(
    kube_client, kubeconfig, processes
):
    await put(kube_client, "a")
    leader, standby = await leader_and_standby(processes, kubeconfig, lease=STEADY, seconds=1)
    await put(kube_client, "b")
    await eventually(lambda: "b" in {line["key"] for line in processes.log(leader, "start")})
    leader.terminate()
    assert await leader.wait() == 0
    first, *_ = await eventually(lambda: processes.log(standby, "start"))
    assert 0 < first["time"] - processes.log(leader, "end")[-1]["time"] < 1
    assert not processes.log(what="refused")


async def test_after_sigkill_the_standby_works_within_the_duration_and_a_second(
    kube_client, kubeconfig, processes
):
    await put(kube_client, "a")
    leader, standby = await leader_and_standby(processes, kubeconfig, lease=BRIEF)
    await renewals(kube_client, "op", 1)
    assert not processes.log(standby, "start")
    killed = time.monotonic()
    await processes.kill(leader)
    first, *_ = await eventually(lambda: processes.log(standby, "start"))
    assert first["time"] - killed < BRIEF["duration"] + 1


async def test_replicas_frozen_past_their_leases_start_no_write(
    kube_client, proxy, kubeconfig, processes
):
    await put(kube_client, "a")
    modes = ("lease", "shards")
    # Each stops itself in mid-reconcile, on the line before its write.
    frozen = [await processes.replica(proxy.kubeconfig, freeze=True, **{m: BRIEF}) for m in modes]
    await eventually(lambda: all(processes.log(each, "start") for each in frozen))
    heirs = [await processes.replica(kubeconfig, **{mode: STEADY}) for mode in modes]
    await eventually(lambda: all(processes.log(heir, "end") for heir in heirs))
    with proxy.no_writes(resource="configmaps"):
        for process in frozen:
            process.send_signal(signal.SIGCONT)
        for process in frozen:
            assert await process.wait() == 1
            assert processes.log(process, "refused")
            assert "was not renewed for 2.75 s" in processes.output(process)
    assert [heir.returncode for heir in heirs] == [None, None]


async def test_under_churn_no_key_is_held_twice_and_every_key_converges(
    kube_client, kubeconfig, processes
):
    names, values = [f"key-{number}" for number in range(40)], {}
    finished = asyncio.Event()

    async def change(name):
        values[name] = values.get(name, 0) + 1
        await put(kube_client, name, str(values[name]))

    async def churn():
        while not finished.is_set():
            await change(random.choice(names))
            await asyncio.sleep(0.02)

    async def join(timings=STEADY):
        return await processes.replica(kubeconfig, shards={"count": 12, **timings}, seconds=1)

    async def at_work(*replicas):
        await eventually(lambda: all(processes.log(each, "start") for each in replicas))

    def keys_held_by(replica):
        lines = [line for line in processes.log(replica) if line["what"] in ("start", "end")]
        last = {line["key"]: line["what"] for line in lines}
        return {key for key, what in last.items() if what == "start"}

    async def kill_in_mid_run(replica):
        """It is stopped first, so that it cannot finish its runs between the look and the kill."""

        def is_stopped_in_a_run():
            replica.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, replica.pid, os.WSTOPPED | os.WNOWAIT)
            if not (keys := keys_held_by(replica)):
                replica.send_signal(signal.SIGCONT)
            return keys

        await eventually(is_stopped_in_a_run)
        await processes.kill(replica)

    async def is_even():
        found = await leases(kube_client, "controllerkit.dev/shard")
        holders = [lease.spec.holder_identity for lease in found]
        members = await leases(kube_client, "controllerkit.dev/shard-count")
        return [holders.count(member.spec.holder_identity) for member in members] == [4, 4, 4]

    async def has_converged():
        found = [await kube_client.get(ConfigMap, name) for name in names]
        assert {x.metadata.name: int(x.data.get("done", 0)) for x in found} == values
        return True

    for name in names:
        await change(name)
    churning = asyncio.create_task(churn())
    try:
        first, second, third = await join(BRIEF), await join(), await join()
        await at_work(first, second, third)
        await kill_in_mid_run(first)
        fourth = await join(BRIEF)
        await at_work(fourth)
        await eventually(lambda: keys_held_by(second))
        second.terminate()
        fifth = await join()
        await at_work(fifth)
        await eventually(is_even)
        await kill_in_mid_run(fourth)
        sixth = await join()
        await at_work(sixth)
    finally:
        # The last changes fall into the time when the shards of the fourth have no live holder.
        finished.set()
        await churning
    await eventually(has_converged)
    await eventually(is_even)
    codes = [each.returncode for each in (first, second, third, fourth, fifth, sixth)]
    assert codes == [-signal.SIGKILL, 0, None, -signal.SIGKILL, None, None]
    assert not keys_held_by(second)

    held, last, handovers, interrupted = {}, {}, Counter(), {}
    for line in processes.log():
        if line["what"] == "start":
            assert line["key"] not in held, f"{line} while {held[line['key']]} held it"
            if (before := last.get(line["key"], line["pid"])) != line["pid"]:
                handovers[before] += 1
            held[line["key"]] = last[line["key"]] = line["pid"]
        elif line["what"] == "end":
            assert held.pop(line["key"]) == line["pid"]
        elif line["what"] == "killed":
            interrupted[line["pid"]] = {key for key, pid in held.items() if pid == line["pid"]}
            held = {key: pid for key, pid in held.items() if pid != line["pid"]}
    # Each fault fired: both kills broke off runs, and all three replicas' keys went to others.
    assert interrupted[first.pid] and interrupted[fourth.pid]
    assert all(handovers[each.pid] for each in (first, second, fourth))
    assert not {first.pid, second.pid, fourth.pid} & set(last.values())
    assert handovers.total() >= 10


async def test_it_takes_turns_with_kube_controller_manager_on_its_lease(
    control_plane, kube_client, kube_namespace, processes
):
    name = "kube-controller-manager"

    def manager():
        return ck.Manager(client=kube_client, lease=ck.Lease(name, **BRIEF))

    async def outlast_the_lease(identity):
        until = time.monotonic() + BRIEF["duration"] + 0.5
        while time.monotonic() < until:
            await renewals(kube_client, name, 1)
            assert await holder(kube_client, name) == identity

    async with manager() as ours:
        await eventually(lambda: ours.is_leader)
        theirs = await processes.start(
            control_plane.assets / name,
            f"--kubeconfig={control_plane.kubeconfig}",
            "--controllers=ttl",
            "--secure-port=0",
            f"--leader-elect-resource-namespace={kube_namespace}",
            "--leader-elect-lease-duration=3s",
            "--leader-elect-renew-deadline=2750ms",
            "--leader-elect-retry-period=250ms",
            env={"HOME": str(processes.folder)},
        )
        await eventually(lambda: "attempting to acquire" in processes.output(theirs).lower())
        await outlast_the_lease(await holder(kube_client, name))
    identity = await eventually(lambda: holder(kube_client, name))
    await eventually(lambda: "successfully acquired" in processes.output(theirs).lower())
    async with manager() as ours:
        await outlast_the_lease(identity)
        assert not ours.is_leader
        await processes.kill(theirs)
        await eventually(lambda: ours.is_leader)
