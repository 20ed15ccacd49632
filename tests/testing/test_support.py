"""The suite's own guards must be able to fail."""

import asyncio
import os
import time
from pathlib import Path

import pytest

from tests.support import eventually, virtual_time

LEAKY = """
import asyncio, socket, subprocess, pytest
from tests.support import leaks, virtual_time

leaks.GRACE_SECONDS = 0.1
kept = []

@pytest.fixture(scope="session")
def shared():
    with socket.socket(), subprocess.Popen(["cat"], stdin=subprocess.PIPE):
        yield
    for thing in kept:
        thing.__exit__(None, None, None)

def test_socket():
    kept.append(socket.socket())

def test_process():
    kept.append(subprocess.Popen(["cat"], stdin=subprocess.PIPE))

async def test_task():
    asyncio.create_task(asyncio.Event().wait(), name="forgotten")

@virtual_time
async def test_virtual_task():
    asyncio.create_task(asyncio.sleep(1), name="virtual")

def test_late_session_fixture(request):
    request.getfixturevalue("shared")

async def test_task_that_is_ending():
    asyncio.create_task(asyncio.Event().wait()).cancel()
"""


def test_each_sort_of_leak_fails_its_own_test_and_no_other(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(LEAKY)
    result = pytester.runpytest_subprocess(
        "-p", "asyncio", "-p", "tests.support.leaks", "--asyncio-mode=auto"
    )
    result.assert_outcomes(passed=5, errors=3, failed=1)
    result.stdout.fnmatch_lines(
        [
            "*teardown of test_socket*",
            "left behind: socket*",
            "*teardown of test_process*",
            "left behind: process * cat",
            "*teardown of test_task *",
            "left behind: task*forgotten*",
            "left behind: task*virtual*",
        ]
    )


def test_no_cluster_of_the_user_is_in_reach():
    assert not {"KUBECONFIG", "KUBERNETES_SERVICE_HOST"} & set(os.environ)
    assert not (Path.home() / ".kube" / "config").exists()


@virtual_time
async def test_virtual_time_jumps_to_the_next_timer():
    await asyncio.sleep(86400 * 365)
    assert asyncio.get_running_loop().time() == pytest.approx(86400 * 365)


@virtual_time
async def test_virtual_time_does_not_run_out_under_a_working_thread():
    async with asyncio.timeout(600):
        assert await asyncio.to_thread(lambda: time.sleep(0.02) or "done") == "done"


@virtual_time
async def test_eventually_returns_the_first_true_value():
    values = iter([None, 0, "there"])

    async def condition():
        value = next(values)
        assert value is not None
        return value

    assert await eventually(condition) == "there"


@virtual_time
async def test_eventually_gives_up_with_the_last_failure():
    def condition():
        raise AssertionError("two pods")

    with pytest.raises(AssertionError, match="after 30 s: two pods"):
        await eventually(condition)
