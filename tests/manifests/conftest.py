"""The programs that users point at the generated files. Each is installed at its first use."""

import asyncio
import subprocess
import time

import pytest

from controllerkit.testing._assets import Software, installed

HELM = Software("Helm 4", ["kubernetes-helm 4.*"], ["helm"])
PROMETHEUS = Software("Prometheus 2", ["prometheus 2.*"], ["prometheus", "promtool"])


def pause():
    time.sleep(0.05)


@pytest.fixture(scope="session")
def prometheus_programs():
    return installed(PROMETHEUS, pause)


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
