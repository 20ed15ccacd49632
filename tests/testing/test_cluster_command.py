import asyncio
import contextlib
import signal
import sys
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from controllerkit.cli import main
from tests.support import eventually


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.asynccontextmanager
async def cluster(*arguments):
    """Gives the ready command, its kubeconfig and its programs; none may be left afterwards."""
    pipe = asyncio.subprocess.PIPE
    command = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "controllerkit", "cluster", *arguments, stdout=pipe, stderr=pipe
    )
    try:
        line = await command.stdout.readline()
        assert line, await command.stderr.read()
        kubeconfig = Path(line.decode().strip())
        programs = psutil.Process(command.pid).children()
        yield command, kubeconfig, programs
    finally:
        with contextlib.suppress(ProcessLookupError):
            command.kill()
        await command.communicate()
    await eventually(lambda: not any(map(alive, programs)) and not kubeconfig.parent.exists())


async def test_cluster_serves_and_leaves_nothing_even_when_killed(connect):
    async with cluster() as (command, kubeconfig, programs):
        async with connect(kubeconfig).get("/api/v1/namespaces/default") as response:
            assert response.status == 200
        names = {Path(program.cmdline()[0]).name for program in programs}
        assert names >= {"etcd", "kube-apiserver", "kube-controller-manager"}
        command.kill()


async def test_cluster_ends_in_order_when_asked():
    async with cluster("--no-controllers") as (command, kubeconfig, programs):
        assert b"Starting" in await command.stderr.readline()
        assert b"Ready at https://127.0.0.1:" in await command.stderr.readline()
        command.send_signal(signal.SIGTERM)
        output, hints = await command.communicate()
        assert (command.returncode, output) == (0, b"")
        assert f"export KUBECONFIG={kubeconfig}" in hints.decode()
        assert not any(map(alive, programs))


async def test_cluster_fails_when_a_program_dies():
    async with cluster("--no-controllers") as (command, _, programs):
        next(program for program in programs if program.name() == "etcd").kill()
        _, errors = await command.communicate()
        assert command.returncode == 1
        assert b"Error: etcd exited with code -9" in errors
        assert b"Traceback" not in errors


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [(["--kubernetes", "new"], 2, "Kubernetes version"), ([], 1, "which has no etcd")],
)
def test_bad_input_gives_one_message(arguments, code, words, tmp_path):
    result = CliRunner(env={"KUBEBUILDER_ASSETS": str(tmp_path)}).invoke(
        main, ["cluster", *arguments]
    )
    assert (result.exit_code, result.stdout) == (code, "")
    assert words in result.stderr
