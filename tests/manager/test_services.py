"""Which runnable is which, what is refused, and what becomes of errors on the way out."""

import asyncio
import importlib.util
import subprocess
import sys

import pytest
from structlog.testing import capture_logs

import controllerkit as ck
from tests.support import virtual_time


class Block(list):
    """An empty, and so false, context manager that takes `seconds` to leave."""

    def __init__(self, seconds=0, error=None):
        self.seconds, self.error = seconds, error
        self.leaving = asyncio.Event()

    async def __aenter__(self):
        pass

    async def __aexit__(self, *_):
        self.leaving.set()
        await asyncio.sleep(self.seconds)
        if self.error is not None:
            raise self.error

    async def serve(self, manager):
        await asyncio.Future()


def broken(manager):
    raise OSError("the cause")


@virtual_time
async def test_a_method_can_be_stopped_although_each_mention_of_it_is_a_new_object():
    first, second = Block(), Block()
    async with ck.Manager(first.serve, second.serve) as manager:
        with pytest.raises(ValueError, match='"serve" is already running'):
            await manager.start(first.serve)
        await manager.stop(first.serve)
        assert list(manager.health().controllers) == ["serve-2"]


@virtual_time
async def test_one_service_never_runs_twice():
    block = Block()
    with pytest.raises(ValueError, match='"block" is given twice'):
        ck.Manager(block, block)
    async with ck.Manager(block) as manager:
        with pytest.raises(ValueError, match='"block" is already running'):
            await manager.start(block)


@virtual_time
async def test_shutdown_while_a_failed_start_is_undone_leaves_nobody_waiting():
    block = Block(seconds=10)
    with capture_logs() as logs:
        async with ck.Manager() as manager:
            start = asyncio.create_task(manager.start(block, initial_sync=broken))
            await block.leaving.wait()
        await asyncio.wait([start], timeout=100)
    assert start.done()
    assert str(start.exception()) == "the cause"
    assert not logs


@virtual_time
async def test_failed_start_names_its_cause_although_a_service_fails_to_close():
    manager = ck.Manager(Block(error=KeyError("later")), initial_sync=broken)
    with pytest.raises(OSError, match="the cause"):
        await manager.__aenter__()


@virtual_time
async def test_errors_after_the_first_are_logged():
    with capture_logs() as logs, pytest.raises(OSError, match="the cause"):
        async with ck.Manager(Block(error=KeyError("later")), broken) as manager:
            await manager.wait()
    assert any("KeyError: 'later'" in line.get("exception", "") for line in logs)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"sync_timeout": None}, "sync_timeout must be a positive number"),
        ({"drain_timeout": None}, "drain_timeout must be 0 or more"),
        ({"name": ""}, "a manager's name is"),
        ({"client": "~/.kube/config"}, "client takes controllerkit.Client, not str"),
        ({"caches": ["pods"]}, "caches takes controllerkit.CacheOptions, not str"),
        ({"caches": ck.CacheOptions("pods")}, r"write caches=\[\.\.\.\]"),
    ],
)
def test_wrong_settings_are_named_at_once(wrong, words):
    with pytest.raises((TypeError, ValueError), match=words):
        ck.Manager(**wrong)


@virtual_time
async def test_start_and_stop_refuse_what_they_cannot_use():
    block = Block()
    async with ck.Manager(block) as manager:
        for wrong in ("block", [block]):
            with pytest.raises(TypeError, match="a runnable is"):
                await manager.stop(wrong)
        with pytest.raises(TypeError, match=r"initial_sync\(manager\)"):
            await manager.start(initial_sync=lambda: None)


def test_a_plain_manager_loads_nothing_for_replicas_http_or_manifests():
    script = (
        "import asyncio, sys, controllerkit as ck\n"
        "async def main():\n"
        "    async with ck.Manager(ck.Reconciler('r', lambda key: None)):\n"
        "        print(*sys.modules)\n"
        "asyncio.run(main())"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    unused = {
        f"controllerkit.manager.{name}"
        for name in (
            "replicas.coordination",
            "replicas.election",
            "replicas.leases",
            "replicas.sharding",
            "observability.address",
            "fleet.fleet_members",
            "observability.explain",
            "observability.logging",
            "observability.probes",
            "rbac.roles",
        )
    }
    assert all(map(importlib.util.find_spec, unused))
    assert not unused & set(loaded)
