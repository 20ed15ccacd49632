"""A short chaos run, and proof that a run can fail."""

import asyncio
from dataclasses import replace

import pytest
from click.testing import CliRunner

from controllerkit.controller.loop.runtime import Runtime, UnderWay
from controllerkit.queue import WorkersQueue
from controllerkit.testing import FaultProxy
from controllerkit.watch.cache.store import Store
from tests.chaos.__main__ import main
from tests.chaos.faults import FAULTS
from tests.chaos.gauges import SLACK, Gauges
from tests.chaos.replicas import Ledger
from tests.chaos.run import Plan, run
from tests.chaos.world import Report

SHORT = Plan(
    seed=8,
    rounds=2,
    storm_seconds=3,
    writes_per_second=20,
    fault_pause=0.2,
    upheavals=("reinstall", "restore"),
    api_servers=1,
    mishaps=(),
    fleet=False,
)
# What is broken stays broken, so waiting longer would show nothing more.
DRILLS_ONLY = replace(SHORT, rounds=1, storm_seconds=0, faults=(), upheavals=("none",), patience=1)


def failed_checks(report, name):
    return {finding.check for finding in report.findings if name in finding.subject}


async def test_everything_converges_and_stays_level_through_a_short_run(own_control_plane):
    report = await run(own_control_plane, replace(SHORT, fleet=True))
    assert not report.findings, str(report)
    assert report.upheavals.keys() >= {"reinstall", "restore", "restart of kinds"}
    assert report.faults.keys() == set(FAULTS)
    assert report.writes["create"] and report.reconciles["succeeded"]
    assert report.upheavals["change of clusters"] and report.upheavals["change of namespaces"]
    assert len(report.levels) == 2


async def test_replicas_outlast_a_silent_balancer_and_servers_that_restart(own_control_plane):
    """The rest of this run speaks HTTP/1.1."""
    plan = replace(SHORT, rounds=1, upheavals=("restart",), http2=False, api_servers=2)
    report = await run(own_control_plane, replace(plan, mishaps=("silence", "terminate")))
    assert not report.findings, str(report)
    assert report.upheavals["silent connections"] >= 4
    assert report.upheavals["terminate of a replica"] == 2
    assert report.writes["for replicas"] and report.reconciles["in replicas"]


async def test_replicas_that_lose_their_leases_live_on_and_never_share_a_key(own_control_plane):
    plan = replace(SHORT, rounds=1, upheavals=("none",), faults=(), mishaps=("lose",))
    report = await run(own_control_plane, plan)
    assert not report.findings, str(report)
    assert report.upheavals["lost lease"] >= 2
    assert report.writes["for replicas"] and report.reconciles["in replicas"]


@pytest.mark.parametrize(
    ("lines", "checks"),
    [
        ([(1, "start", 0), (2, "start", 0)], ["held twice"]),
        ([(1, "start", 0), (1, "gone", 0), (2, "start", 0), (2, "end", 0), (1, "start", 0)], []),
        ([(1, "wrote", 7), (2, "read", 7), (2, "read", 6)], ["stale read"]),
        ([(1, "wrote", 7), (0, "restoring", 0), (0, "restored", 0), (2, "read", 6)], []),
    ],
)
def test_replicas_that_overlap_or_read_the_past_are_reported(lines, checks):
    report = Report(0, print)
    ledger = Ledger(report)
    for pid, what, version in lines:
        ledger.take(pid, what, "key", version)
    assert [finding.check for finding in report.findings] == checks


async def test_a_relist_that_keeps_deleted_objects_is_reported(own_control_plane, monkeypatch):
    monkeypatch.setattr(Store, "keys_in", lambda store, namespace: ())
    report = await run(own_control_plane, DRILLS_ONLY)
    assert failed_checks(report, "deleted-in-a-gap") >= {"cache", "stream", "last state"}
    assert str(report).endswith("checks with seed 8")


async def test_a_queue_that_forgets_the_second_run_is_reported(own_control_plane, monkeypatch):
    add = WorkersQueue.add

    def add_unless_held(queue, key, low_priority=False):
        if key not in queue._states or queue.pending(key):
            add(queue, key, low_priority)

    monkeypatch.setattr(WorkersQueue, "add", add_unless_held)
    said = []
    report = await run(own_control_plane, DRILLS_ONLY, said.append)
    assert "last state" in failed_checks(report, "changed-while-held")
    assert any(line.startswith("FAILED in round 1 with seed 8: last state") for line in said)


async def test_a_successor_that_takes_a_held_key_is_reported(own_control_plane, monkeypatch):
    monkeypatch.setattr(Runtime, "under_way", lambda *_: UnderWay())
    report = await run(own_control_plane, replace(DRILLS_ONLY, patience=SHORT.patience))
    assert failed_checks(report, "restarted-while-held") == {"held twice"}


async def test_leaks_are_reported_and_the_record_of_requests_is_none(own_control_plane):
    report = Report(0, print)
    async with FaultProxy(own_control_plane) as proxy, asyncio.TaskGroup() as tasks:
        gauges = Gauges(proxy, report, patience=0)
        await gauges.check()
        proxy.requests += [object() for _ in range(2 * SLACK.blocks)]
        await gauges.check()
        assert not report.findings

        leaked = [object() for _ in range(2 * SLACK.blocks)]
        waiter = tasks.create_task(asyncio.Event().wait())
        port = int(proxy.server.rpartition(":")[2])
        peers = [await asyncio.open_connection("127.0.0.1", port) for _ in range(SLACK.sockets + 1)]
        await gauges.check()
        waiter.cancel()
        leaked.clear()
        for _, writer in peers:
            writer.close()
    assert [finding.subject for finding in report.findings] == ["tasks", "sockets", "blocks"]


@pytest.mark.parametrize("minutes", ["0", "-1", "nan"])
def test_a_run_of_no_length_is_refused(minutes):
    result = CliRunner().invoke(main, ["--minutes", minutes])
    assert result.exit_code == 2
    assert "must be above 0" in result.output
