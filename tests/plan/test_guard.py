"""The guard of outside calls, against servers that these tests start on loopback."""

import asyncio
import http.client
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import closing, suppress
from pathlib import Path

import aiohttp
import pytest

from controllerkit._guard import Guard, Stopped, count_as_the_users, is_the_users


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


def was_reached(listener):
    with suppress(BlockingIOError):
        listener.accept()[0].close()
        return True
    return False


async def by_urllib(port):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}")


async def by_asyncio(port):
    await asyncio.open_connection("127.0.0.1", port)


async def by_aiohttp(port):
    async with aiohttp.ClientSession() as session:
        await session.get(f"http://127.0.0.1:{port}")


@pytest.mark.parametrize("call", [by_urllib, by_asyncio, by_aiohttp])
async def test_a_connection_is_stopped_and_recorded_with_the_users_line(listener, call):
    port = listener.getsockname()[1]
    with Guard() as guard, pytest.raises(OSError, match="stopped a call"):
        await call(port)
    [(what, place)] = guard.calls
    assert what == f"connects to 127.0.0.1:{port}"
    assert place.startswith("tests/plan/test_guard.py:")
    assert not was_reached(listener)


def test_an_installed_operator_is_no_library(monkeypatch):
    monkeypatch.setattr("controllerkit._guard._installed", [])
    assert not is_the_users(aiohttp.__file__)
    count_as_the_users("aiohttp.web")
    assert (is_the_users(aiohttp.__file__), is_the_users(pytest.__file__)) == (True, False)


def test_a_pooled_connection_sends_nothing(listener):
    with closing(http.client.HTTPConnection(*listener.getsockname())) as pooled:
        pooled.connect()
        with Guard(), pytest.raises(Stopped):
            pooled.request("POST", "/charge")


def test_files_and_programs_are_stopped_and_reading_is_not(tmp_path):
    kept = tmp_path / "kept"
    kept.write_text("old")
    with Guard() as guard:
        for call in (
            lambda: kept.write_text("new"),
            kept.unlink,
            lambda: kept.rename(tmp_path / "other"),
            (tmp_path / "folder").mkdir,
            lambda: sqlite3.connect(tmp_path / "db"),
            lambda: subprocess.run([sys.executable, "-c", ""], check=False),
        ):
            with pytest.raises(Stopped):
                call()
        assert kept.read_text() == "old"
        tmp_path.mkdir(exist_ok=True)
    assert len(guard.calls) == 6
    assert os.listdir(tmp_path) == ["kept"]
    kept.unlink()


def test_the_codes_own_temporary_files_pass_and_cannot_replace_others(tmp_path):
    with Guard() as guard:
        with tempfile.NamedTemporaryFile() as file, tempfile.TemporaryDirectory() as folder:
            Path(file.name).write_text("mine")
            Path(folder, "inner").mkdir()
            Path(folder, "inner", "values").write_text("mine")
            assert guard.calls == []
            with pytest.raises(Stopped):
                os.replace(file.name, tmp_path / "theirs")
        with pytest.raises(Stopped):
            shutil.rmtree(tmp_path)
    assert len(guard.calls) == 2
    assert not os.path.exists(folder)


@pytest.mark.parametrize("settings", [{"local": True}, {"allow": ["localhost"]}])
def test_what_is_allowed_passes(listener, settings):
    with Guard(**settings) as guard:
        socket.create_connection(listener.getsockname()).close()
    assert was_reached(listener)
    assert guard.calls == []


def test_an_allowed_port_opens_no_other(listener):
    host, port = listener.getsockname()
    with Guard(allow=[f"{host}:{port + 1}"]), pytest.raises(Stopped):
        socket.create_connection((host, port))


def test_a_local_guard_stops_other_hosts_and_leaves_files_alone(tmp_path):
    with Guard(local=True) as guard:
        (tmp_path / "file").write_text("mine")
        with pytest.raises(Stopped):
            sys.audit("socket.getaddrinfo", "db.invalid", 5432, 0, 0, 0)  # The event, and no call.
    assert [call.what for call in guard.calls] == ["connects to db.invalid:5432"]


async def test_our_client_passes(kube_client):
    with Guard() as guard:
        assert await kube_client.get("v1/Namespace", "default")
    assert guard.calls == []
