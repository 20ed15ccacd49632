"""Under `ck.run`, a reconcile that holds the event loop fails alone."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
from click.testing import CliRunner

from controllerkit.cli import main
from controllerkit.testing import eventually
from tests.support.operators import config_map

OPERATOR = """
import asyncio, os, re, signal, sys, time
import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap

async def spin(*_):
    while True:
        try:
            sum(range(100))
        except Exception:
            pass

async def reconcile(key, ctx):
    if (obj := await ctx.get(ConfigMap, key)) is None:
        return
    match obj.data["does"]:
        case "spin":
            await spin()
        case "sleep":
            time.sleep(1000)
        case "read":
            while True:
                await ctx.get(ConfigMap, key)
        case "match":
            re.match("(a+)+$", "a" * 64 + "b")
        case "child":
            async with asyncio.TaskGroup() as group:
                group.create_task(spin())
        case "task":
            ctx.ensure_task("spin", spin)
        case "swallow":
            while True:
                try:
                    time.sleep(1000)
                except BaseException:
                    pass
    await ctx.client.patch(ConfigMap, key, {"data": {"done": "yes"}})

if os.environ["ALARM"]:
    signal.signal(signal.SIGALRM, lambda *_: os._exit(9))
controller = ck.Controller(ConfigMap, reconcile, name="c", options=ck.ListOptions(labels="test"))
ck.run(ck.Manager(
    controller, namespaces=[sys.argv[1]],
    lease=ck.Lease("op", namespace=sys.argv[1]),
    http="127.0.0.1:0", block_timeout=float(sys.argv[2]),
))
"""


@pytest.fixture
def operator(control_plane, kube_namespace, tmp_path):
    @contextmanager
    def start(block_timeout, alarm=""):
        def logged(event):
            lines = (tmp_path / "log").read_text().split("\n")[:-1]
            return [each for each in map(json.loads, lines) if event in each["event"]]

        command = [sys.executable, "-c", OPERATOR, kube_namespace, str(block_timeout)]
        env = os.environ | {"KUBECONFIG": str(control_plane.kubeconfig), "ALARM": alarm}
        with (
            (tmp_path / "log").open("w") as log,
            subprocess.Popen(command, env=env, stderr=log) as p,
        ):
            try:
                yield p, logged
            finally:
                p.kill()

    return start


async def put(client, name, does):
    await client.apply(config_map(name, {"does": does}, labels={"test": ""}))


async def explain(logged, *key):
    address = logged("serving")[0]["address"]
    arguments = ["explain", "c", *key, "--address", address]
    return (await asyncio.to_thread(CliRunner().invoke, main, arguments)).output


async def test_only_the_key_that_holds_the_loop_fails(operator, kube_client):
    async def is_done(name):
        return "done" in (await kube_client.get("cm", name))["data"]

    ways = ("spin", "sleep", "read", "match", "child")
    with operator(block_timeout=1) as (process, logged):
        await eventually(lambda: logged("started"), timeout=60)
        for way in ways:
            await put(kube_client, way, way)
        keys = {f"{kube_client.namespace}/{way}" for way in ways}
        await eventually(lambda: {x["key"] for x in logged("reconcile failed")} == keys, timeout=30)
        assert all("held the event loop for 1 s" in str(x) for x in logged("reconcile failed"))
        await put(kube_client, "fine", "nothing")
        await put(kube_client, "spin", "nothing")
        await eventually(lambda: is_done("fine"))
        await eventually(lambda: is_done("spin"))
        await put(kube_client, "task", "task")
        await eventually(lambda: logged("task failed"))
        await put(kube_client, "last", "nothing")
        await eventually(lambda: is_done("last"))
        assert len(logged("task failed")) == 1
        assert "held the event loop" in await explain(logged, "sleep")
        assert process.poll() is None and not logged("longer than block_timeout")


@pytest.mark.parametrize(("does", "alarm"), [("swallow", ""), ("sleep", "taken")])
async def test_a_run_that_cannot_be_interrupted_is_named(operator, kube_client, does, alarm):
    await put(kube_client, "a", does)
    with operator(block_timeout=0.5, alarm=alarm) as (process, logged):
        [line] = await eventually(lambda: logged("longer than block_timeout"), timeout=60)
        assert f"by c {kube_client.namespace}/a, at <string>:" in line["error"]
        assert f"by c {kube_client.namespace}/a" in await explain(logged)
        assert process.poll() is None
