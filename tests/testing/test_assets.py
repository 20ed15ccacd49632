"""Installing, with a stand-in for py-rattler that waits for a signal instead of a download."""

import asyncio
import os
import sys
import time

import psutil
import pytest

from controllerkit.errors import ConfigError
from controllerkit.testing import ControlPlane
from controllerkit.testing._assets import find_assets
from tests.support import eventually

RATTLER = """
import asyncio, os, pathlib, types

here = pathlib.Path(__file__).parent
Gateway = dict
VirtualPackage = types.SimpleNamespace(detect=list)

async def solve(channels, specs, **options):
    if "kubernetes-server 1.99.*" in specs:
        raise RuntimeError("No candidates were found")
    return [channels, specs]

async def install(records, prefix, **options):
    (prefix / "bin").mkdir(parents=True)
    for name in ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "kubelet"):
        (prefix / "bin" / name).write_text(repr(records))
    (here / f"download-{os.getpid()}").touch()
    while not (here / "finish").exists():
        await asyncio.sleep(0.02)
"""

FIND = """
import time
from controllerkit.testing._assets import find_assets
print(find_assets("1.33", True, lambda: time.sleep(0.02)))
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    (tmp_path / "rattler.py").write_text(RATTLER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("KUBEBUILDER_ASSETS", raising=False)
    return tmp_path / "cache" / "controllerkit"


def folders(cache):
    return sorted(path.name for path in cache.iterdir() if path.is_dir())


def downloads(tmp_path):
    return [int(path.name.partition("-")[2]) for path in tmp_path.glob("download-*")]


async def start_finding():
    pipe = asyncio.subprocess.PIPE
    return await asyncio.create_subprocess_exec(
        sys.executable, "-c", FIND, stdout=pipe, stderr=pipe
    )


async def test_two_processes_at_once_download_once(cache, tmp_path):
    first = await start_finding()
    await eventually(lambda: downloads(tmp_path), timeout=90)
    second = await start_finding()
    assert b"Waiting for another installation" in await second.stderr.readline()
    (tmp_path / "finish").touch()

    programs = cache / "kubernetes-1.33" / "bin"
    for process in (first, second):
        assert (await process.communicate())[0].decode().strip() == str(programs)
    assert len(downloads(tmp_path)) == 1
    assert folders(cache) == ["kubernetes-1.33"]
    assert "[['conda-forge'], ['kubernetes-server 1.33.*'" in (programs / "etcd").read_text()
    assert not (programs / "kubelet").exists()


async def test_killed_installation_leaves_nothing_and_the_next_succeeds(cache, tmp_path):
    killed = await start_finding()
    [pid] = await eventually(lambda: downloads(tmp_path), timeout=90)
    download = psutil.Process(pid)
    killed.kill()
    await killed.communicate()
    await eventually(lambda: not folders(cache))
    await eventually(lambda: not download.is_running() or download.status() == "zombie")

    (tmp_path / "finish").touch()
    assert (find_assets("1.33", True, lambda: time.sleep(0.02)) / "kubectl").exists()


def test_damaged_installation_is_replaced(cache, tmp_path):
    (tmp_path / "finish").touch()
    (cache / "kubernetes-1.33" / "bin").mkdir(parents=True)
    assert (find_assets("1.33", True, lambda: time.sleep(0.02)) / "etcd").exists()


def test_version_that_cannot_be_installed_is_named(cache, monkeypatch):
    monkeypatch.setenv("CONTROLLERKIT_KUBERNETES_VERSION", "v1.99")
    with pytest.raises(ConfigError, match=r"Kubernetes 1\.99 from conda-forge: No candidates"):
        ControlPlane().__enter__()
    assert folders(cache) == []


def test_cache_that_cannot_be_written_is_named(cache):
    cache.parent.write_text("a file")
    with pytest.raises(ConfigError, match=r"cannot install Kubernetes .* in .*Not a directory"):
        ControlPlane().__enter__()


@pytest.mark.parametrize("module", ["rattler", "filelock", "cryptography"])
def test_missing_extra_is_named(cache, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=f"needs {module}; .*`testing` extra"):
        ControlPlane().__enter__()


def test_kubebuilder_assets_are_used_as_they_are_and_never_added_to(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(tmp_path))
    with pytest.raises(ConfigError, match=r"KUBEBUILDER_ASSETS is .* no etcd"):
        ControlPlane().__enter__()
    (tmp_path / "etcd").touch()
    (tmp_path / "kube-apiserver").touch()
    with pytest.raises(ConfigError, match=r"no kube-controller-manager; .* without controllers"):
        ControlPlane(controllers=True).__enter__()
    with pytest.raises(ConfigError, match=f"cannot run {tmp_path}/etcd: Permission denied"):
        ControlPlane().__enter__()
    assert not cache.exists()
