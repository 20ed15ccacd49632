"""Keeps every test, examples included, away from other clusters, and checks it for leaks."""

import os
import tempfile
from pathlib import Path

import pytest

pytest_plugins = ["pytester", "tests.support.leaks", "tests.support.timings"]


def pytest_configure(config):
    home = tempfile.TemporaryDirectory(prefix="controllerkit-home-")
    patch = pytest.MonkeyPatch()
    config.add_cleanup(home.cleanup)
    config.add_cleanup(patch.undo)

    # The installed control plane and pip's settings stay where they are.
    for name, folder in (("XDG_CACHE_HOME", ".cache"), ("XDG_CONFIG_HOME", ".config")):
        patch.setenv(name, os.environ.get(name) or str(Path.home() / folder))
    patch.setenv("HOME", home.name)
    for name in list(os.environ):
        if name in ("KUBECONFIG", "KUBECACHEDIR") or name.startswith("KUBERNETES_"):
            patch.delenv(name)
    # A download may need the user's proxy, but loopback must never go through it.
    if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in os.environ):
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        for name in ("no_proxy", "NO_PROXY"):
            patch.setenv(name, ",".join(filter(None, [direct, "127.0.0.1", "localhost"])))


@pytest.fixture(scope="session")
def own_control_plane():
    """A second control plane, without controllers, for tests that restart, compact or restore."""
    from controllerkit.testing import ControlPlane

    with ControlPlane() as plane:
        yield plane


@pytest.fixture(params=[True, False], ids=["http2", "http1"])
def each_protocol(request):
    """Runs a test twice: its `proxy` offers HTTP/2, and then only HTTP/1.1. True for the first."""
    return request.param


@pytest.fixture
async def proxy(control_plane, kube_namespace, request):
    """An entered FaultProxy whose clients default to `kube_namespace`."""
    from controllerkit.testing import FaultProxy

    http2 = "each_protocol" not in request.fixturenames or request.getfixturevalue("each_protocol")
    async with FaultProxy(control_plane, namespace=kube_namespace, http2=http2) as entered:
        yield entered
