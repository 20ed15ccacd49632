import asyncio
import contextlib
import os
import pty
import resource
import signal
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest
import structlog
from click.testing import CliRunner

from controllerkit.cli import main
from controllerkit.inventory import Database
from tests.inventory.support import assert_sound, config_map, sql
from tests.support import eventually


@pytest.fixture
def command(control_plane, kube_namespace, path):
    kubeconfig = control_plane.kubeconfig_for(namespace=kube_namespace)
    arguments = ["mirror", "--kubeconfig", str(kubeconfig), "--db", str(path), "-l", "mirrored"]
    return [sys.executable, "-m", "controllerkit", *arguments]


async def test_once_shows_progress_on_a_terminal_and_ends_at_parity(command, kube_client, path):
    await kube_client.create(config_map("a"))
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [*command, "cm,secrets", "--once"],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env={**os.environ, "TERM": "xterm"},
        text=True,
    )
    os.close(terminal)
    shown = b""
    with process, open(screen, "rb", buffering=0) as output:
        with contextlib.suppress(OSError):
            while data := output.read(4096):
                shown += data
        assert process.stdout.read() == f"{path} has parity: 1 v1/ConfigMap, 0 v1/Secret\n"
    assert process.returncode == 0
    assert b"1 objects" in shown
    assert sql(path, "SELECT namespace, name FROM objects") == [(kube_client.namespace, "a")]


async def test_serve_follows_the_cluster_until_it_is_terminated(command, kube_client, tmp_path):
    token = tmp_path / "token"
    token.write_text("s3cret\r\n", "utf-16")
    process = await asyncio.create_subprocess_exec(
        *(*command, "cm", "--serve", "0", "--token-file", token),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    try:
        url = (await process.stderr.readline()).decode().split()[1]
        assert b"has parity" in await process.stdout.readline()
        await kube_client.create(config_map("later"))
        async with aiohttp.ClientSession(headers={"Authorization": "Bearer s3cret"}) as http:

            async def served():
                async with http.get(f"{url}/objects/configmaps/later") as reply:
                    return reply.status == 200

            await eventually(served)
    finally:
        process.send_signal(signal.SIGTERM)
        assert await process.communicate() == (b"", b"")
    assert process.returncode == 0


async def test_serve_says_where_its_own_token_is_and_a_kill_ends_the_files_parity(command, path):
    process = await asyncio.create_subprocess_exec(
        *(*command, "cm", "--serve", "0"),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(path.parent)},
    )
    try:
        url, file = [(await process.stderr.readline()).decode().split()[-1] for _ in range(2)]
        assert b"has parity" in await process.stdout.readline()
        header = {"Authorization": f"Bearer {Path(file).read_text()}"}
        async with aiohttp.ClientSession() as http, Database(path) as db:
            async with http.get(url) as refused, http.get(url, headers=header) as served:
                assert (refused.status, served.status) == (401, 200)
            assert await db.parity()
    finally:
        process.kill()
        await process.communicate()
    async with Database(path) as db:
        assert "no collector" in (await db.parity()).reason


async def test_a_write_that_the_system_refuses_ends_it_and_loses_nothing(
    command, kube_client, path
):
    def little_space():
        resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))

    await kube_client.create(config_map("small"))
    subprocess.run([*command, "cm", "--once"], check=True, capture_output=True)
    await kube_client.create(config_map("large", padding="x" * 900_000))
    result = subprocess.run(
        [*command, "cm", "--once"], capture_output=True, text=True, preexec_fn=little_space
    )
    assert result.returncode == 1
    [message] = result.stderr.splitlines()
    assert message.startswith(f"Error: cannot use the inventory {path}: the disk")
    assert sql(path, "SELECT name FROM objects") == [("small",)]
    assert_sound(path)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["configmapz", "--once"], 1, 'did you mean "configmap'),
        (["cm,", "--once"], 2, "kind"),
        (["cm", "--serve", "0", "--once"], 2, "use one of them"),
        (["cm", "-l", "a in"], 2, "selector"),
        (["cm", "-n", "a", "-A"], 2, "not both"),
        (["cm", "--db", ""], 2, "path of a file"),
        (["cm", "--context", "nowhere"], 1, "nowhere"),
        (["cm", "--once", "--timeout", "nan"], 2, "must be a positive number"),
        (["cm", "--timeout", "0.0001"], 1, "no parity after 0.0001 s"),
    ],
)
def test_a_mistake_is_one_message_and_makes_no_file(command, path, arguments, code, message):
    try:
        result = CliRunner().invoke(main, [*command[3:], *arguments], catch_exceptions=False)
    finally:
        structlog.reset_defaults()
    assert result.exit_code == code
    assert message in result.stderr
    assert not path.exists()
