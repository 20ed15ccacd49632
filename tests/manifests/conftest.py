"""The programs that users point at the generated files. Each is installed at its first use."""

import asyncio
import shutil
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest

from controllerkit.testing._assets import Software, installed

HELM = Software("Helm 4", ["kubernetes-helm 4.*"], ["helm"])
PROMETHEUS = Software("Prometheus 2", ["prometheus 2.*"], ["prometheus"])


def pause():
    time.sleep(0.05)


@pytest.fixture(scope="session")
def prometheus():
    return installed(PROMETHEUS, pause) / "prometheus"


@pytest.fixture(scope="session")
def promtool():
    return find_promtool()


def find_promtool():
    """conda-forge's Prometheus lacks it, so it is unpacked from Debian's. That needs no root."""
    program = installed(PROMETHEUS, pause) / "promtool"
    if found := shutil.which("promtool") or shutil.which(program):
        return found
    assert shutil.which("apt-get"), "put promtool, which comes with Prometheus, on the PATH"
    with tempfile.TemporaryDirectory(dir=program.parent) as folder:
        run = partial(subprocess.run, cwd=folder, check=True)
        Path(folder, "lists", "partial").mkdir(parents=True)
        apt = ["apt-get", "-qq", f"-oDir::State::Lists={folder}/lists", f"-oDir::Cache={folder}"]
        run([*apt, "update"])
        # Later releases of Debian and Ubuntu give it a package of its own.
        if run([*apt, "download", "promtool"], check=False, capture_output=True).returncode:
            run([*apt, "download", "prometheus"])
        run(["dpkg-deb", "--extract", *Path(folder).glob("*.deb"), "files"])
        Path(folder, "files/usr/bin/promtool").rename(program)
    return program


@pytest.fixture
def helm(control_plane):
    """`await helm(*arguments)` returns the output. With `fails`, it returns the error."""
    program = [installed(HELM, pause) / "helm", "--kubeconfig", control_plane.kubeconfig]

    async def run(*arguments, fails=False):
        done = await asyncio.to_thread(
            subprocess.run, [*program, *arguments], capture_output=True, text=True, timeout=120
        )
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done.stderr if fails else done.stdout

    return run
