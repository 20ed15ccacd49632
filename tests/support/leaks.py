"""A pytest plugin that fails a test which leaves a task, a socket or a child process behind.

What a fixture of a wider scope opens is its own, and so is a program that later joins one of its
process groups, such as a restarted API server.
"""

import asyncio
import contextlib
import inspect
import os
import socket
import stat
import time

import psutil
import pytest
import pytest_asyncio

GRACE_SECONDS = 5
_SHARED = pytest.StashKey[set]()


def _sockets():
    found = set()
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            status = os.fstat(int(name))
            if stat.S_ISSOCK(status.st_mode):
                found.add((int(name), status.st_ino))
    return found


def _children():
    return {child.pid for child in psutil.Process().children()}


def _describe_socket(descriptor):
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as copy:
        with contextlib.suppress(OSError):
            return f"socket {copy.getsockname()!r} to {copy.getpeername()!r}"
        return f"socket {copy.getsockname()!r}"
    return f"socket {descriptor}"


def _new_processes(known):
    found = []
    for pid in _children() - known:
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            process, group = psutil.Process(pid), os.getpgid(pid)
            if group not in known and process.status() != psutil.STATUS_ZOMBIE:
                found.append(f"process {pid} {' '.join(process.cmdline())[:200]}")
    return found


async def fail_on_leaked_tasks():
    """Fail if another task is left once those that are ending have had their last turns."""
    for _ in range(100):
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        if not tasks:
            return
        await asyncio.sleep(0)
    pytest.fail("left behind: " + "; ".join(f"task {task!r}" for task in tasks), pytrace=False)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    if fixturedef.scope == "function":
        return (yield)
    before = _sockets() | _children()
    try:
        return (yield)
    finally:
        request.config.stash.setdefault(_SHARED, set()).update((_sockets() | _children()) - before)


@pytest.fixture(autouse=True)
def _check_sockets_and_processes(request):
    shared = request.config.stash.setdefault(_SHARED, set())
    before = _sockets() | _children()
    yield
    deadline = time.monotonic() + GRACE_SECONDS
    while True:
        known = before | shared
        left = [_describe_socket(fd) for fd, _ in _sockets() - known] + _new_processes(known)
        if not left:
            return
        if time.monotonic() > deadline:
            pytest.fail("left behind: " + "; ".join(left), pytrace=False)
        time.sleep(0.02)


@pytest.fixture(autouse=True)
def _check_tasks(request, _check_sockets_and_processes):
    if inspect.iscoroutinefunction(getattr(request.node, "obj", None)):
        request.getfixturevalue("_check_loop")


@pytest_asyncio.fixture(loop_scope="function")
async def _check_loop(request):
    before = _sockets()
    yield
    # A closed TLS connection keeps its socket until the peer answers, which takes a running loop.
    deadline = time.monotonic() + GRACE_SECONDS
    while _sockets() - before - request.config.stash[_SHARED] and time.monotonic() < deadline:
        await asyncio.sleep(0.005)
    await fail_on_leaked_tasks()
