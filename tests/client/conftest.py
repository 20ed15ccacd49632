import asyncio
import os
import subprocess

import pytest

from controllerkit.client import Client
from controllerkit.client.config import loader
from controllerkit.client.http import fast_path
from tests.client.servers import Authority, Recorder
from tests.support import eventually


@pytest.fixture(scope="session")
def authority():
    return Authority()


@pytest.fixture
async def server(authority, tmp_path, monkeypatch):
    """A recording HTTPS server, in an environment without proxies or a service account."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(loader, "SERVICE_ACCOUNT", str(tmp_path / "serviceaccount"))
    async with Recorder(authority, tmp_path) as recorder:
        yield recorder


@pytest.fixture
def busy(monkeypatch):
    """Every client counts as busy and near, so it dials for the fast path at its first request."""
    monkeypatch.setattr(fast_path, "BUSY_REQUESTS", 1)
    monkeypatch.setattr(fast_path, "NEAR_SECONDS", 3600)


@pytest.fixture(params=["http2", "both", "http1"])
def each_protocol(request):
    """As the suite's, and once more with the fast path beside HTTP/2."""
    if request.param == "both":
        request.getfixturevalue("busy")
    return request.param != "http1"


@pytest.fixture
def kubectl(control_plane, server):
    """Runs the real kubectl, and returns its exit status and its output."""

    async def run(*arguments):
        process = await asyncio.create_subprocess_exec(
            control_plane.kubectl,
            *arguments,
            # Where kubectl goes when it finds no cluster.
            env=os.environ | {"KUBERNETES_MASTER": server.url},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        output, _ = await process.communicate()
        return process.returncode, output.decode()

    return run


@pytest.fixture
def like_kubectl(kubectl, server, monkeypatch):
    """Checks that kubectl and a client send the same, given the same files, and returns that."""

    async def compare(*paths, context=None, to=server):
        monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, paths)))
        flags = [f"--context={context}"] if context else []
        status, output = await kubectl("create", "configmap", "x", "--validate=false", *flags)
        assert status == 0, output
        theirs = to.seen.pop()
        async with Client(context=context) as client:
            await client.raw.request("POST", f"/api/v1/namespaces/{client.namespace}/configmaps")
        assert to.seen.pop() == theirs
        return theirs

    return compare


@pytest.fixture
async def client(proxy):
    """An entered client behind the fault proxy, which already knows ConfigMaps."""
    async with proxy.client() as entered:
        await entered.resolve("v1/ConfigMap")
        if fast_path.BUSY_REQUESTS == 1:
            await eventually(lambda: entered.raw.session.connection._fast._pool.connections)
        proxy.requests.clear()
        yield entered
