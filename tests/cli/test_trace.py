"""The line that `run --trace`, `dev` and the demo print for each reconcile."""

import asyncio
import subprocess
import sys
from datetime import UTC, datetime

import pytest

import controllerkit as ck
from controllerkit.cli.trace import line_of
from controllerkit.controller import reporting, wrapping_runs
from controllerkit.kinds.core.v1 import ConfigMap, Secret
from controllerkit.testing import eventually, settle
from tests.support.operators import config_map


@pytest.fixture
def lines():
    return []


def manager_of(client, reconcile, **keywords):
    options = ck.ListOptions.single(ck.Key(client.namespace, "a"))
    controller = ck.Controller(ConfigMap, reconcile, options=options, **keywords)
    return ck.Manager(controller, client=client, namespaces=[client.namespace])


def noting(lines, client):
    return wrapping_runs(reporting(lambda report: lines.append(line_of(report, client.namespace))))


def secret(name):
    return Secret(metadata=ck.ObjectMeta(name=name))


async def test_a_line_has_the_cause_and_only_that_runs_writes(kube_client, lines):
    async def reconcile(key, ctx):
        if await ctx.get(Secret, "keys") is None:
            raise ck.NotReady("SecretMissing", "keys")
        await ctx.apply(secret("a"))
        for number in range(3):
            await ctx.create_if_missing(secret(f"copy-{number}"))

    await kube_client.create(config_map("a"))
    with noting(lines, kube_client):
        async with manager_of(kube_client, reconcile, reads=[Secret]) as manager:
            await settle(manager)
            await kube_client.create(secret("keys"))
            await settle(manager)
    assert lines[0] == ("configmap/a", "start", "", "waits: SecretMissing: keys", "waiting")
    assert lines[1][1:] == ("add of Secret keys", "apply Secret, create Secret (x3)", "", "done")
    assert all(line.idle for line in lines[2:])


async def test_failures_retries_timeouts_and_requeues_are_told_as_text(kube_client, lines):
    async def reconcile(key, ctx):
        if not lines:
            await ctx.client.create(secret("first"))
            raise ValueError("\x1b[2Jbad\nvalue")
        if len(lines) == 1:
            await asyncio.Event().wait()
        return ck.Requeue(after=90)

    await kube_client.create(config_map("a"))
    with noting(lines, kube_client):
        async with manager_of(kube_client, reconcile, timeout=2):
            await eventually(lambda: len(lines) == 3)
    assert [line[1:] for line in lines] == [
        ("start", "create Secret first", "ValueError: \\x1b[2Jbad\\nvalue", "failed"),
        ("retry, attempt 2", "", "cancelled or timed out", "failed"),
        ("retry, attempt 3", "", "again in 90 s", "done"),
    ]


async def test_a_requeue_at_a_moment_is_told_with_that_moment(kube_client, lines):
    async def reconcile(key, ctx):
        return ck.Requeue(at=datetime(2100, 1, 2, 3, 4, 5, tzinfo=UTC))

    await kube_client.create(config_map("a"))
    with noting(lines, kube_client):
        async with manager_of(kube_client, reconcile):
            await eventually(lambda: lines)
    assert lines[0].ending == "again at 2100-01-02 03:04:05+00:00"


async def test_a_manager_outside_the_block_is_not_reported(kube_client, lines):
    seen = []
    await kube_client.create(config_map("a"))
    with noting(lines, kube_client):
        manager = manager_of(kube_client, seen.append)
    async with manager:
        await settle(manager)
    assert seen
    assert lines == []


async def test_run_prints_the_lines_and_outlives_their_reader(
    tmp_path, control_plane, kube_client, kube_namespace
):
    await kube_client.create(config_map("a"))
    (tmp_path / "main.py").write_text(
        "import controllerkit as ck\n"
        "async def reconcile(key, ctx):\n"
        "    await ctx.client.patch('cm', key, {'data': {'seen': 'yes'}})\n"
        f"options = ck.ListOptions('{kube_namespace}', fields='metadata.name!=kube-root-ca.crt')\n"
        "controller = ck.Controller('v1/ConfigMap', reconcile, options=options)\n"
    )
    command = [sys.executable, "-m", "controllerkit", "run", "main.py", "--trace"]
    command += ["--kubeconfig", control_plane.kubeconfig]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as process:
        try:
            words = process.stdout.readline().split()
            assert words[1:] == [
                "→",
                f"configmap/{kube_namespace}/a",
                "start",
                "patch",
                "ConfigMap",
            ]
            process.stdout.close()
            await kube_client.create(config_map("b"))
            await ck.until(
                kube_client, ConfigMap, "b", lambda b: "seen" in (b.data or {}), timeout=30
            )
            process.stderr.close()
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()
