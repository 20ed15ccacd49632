import json
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import pytest

from tests.client.servers import kubeconfig, save
from tests.support.operators import config_map

PREAMBLE = "import asyncio, sys, structlog\nimport controllerkit as ck\n"


@contextmanager
def operator(folder, source, *arguments, target="operator.py"):
    (folder / "operator.py").write_text(PREAMBLE + textwrap.dedent(source))
    command = [sys.executable, "-P", "-m", "controllerkit", "run", target, *map(str, arguments)]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, event):
    for text in process.stderr:
        if (line := json.loads(text))["event"] == event:
            return line
    pytest.fail(f"the process ended without logging {event!r}")


async def test_runs_a_controller_logs_json_and_drains_on_sigterm(
    tmp_path, control_plane, kube_client, kube_namespace
):
    await kube_client.create(config_map("a"))
    source = f"""
        async def reconcile(key, ctx):
            structlog.get_logger().info("working")
            await ctx.manager.wait()
            await asyncio.sleep(0.1)
            ctx.log.info("finished")

        options = ck.ListOptions(namespace="{kube_namespace}")
        controller = ck.Controller("configmaps", reconcile, options=options)
    """
    with operator(tmp_path, source, "--kubeconfig", control_plane.kubeconfig) as process:
        line = read_until(process, "working")
        assert (line["controller"], line["key"]) == ("configmaps", f"{kube_namespace}/a")
        process.terminate()
        read_until(process, "finished")
        assert process.wait(30) == 0


@pytest.mark.parametrize("given", ["", "client=ck.Client(timeout=5)"])
def test_every_client_of_the_process_follows_the_flags(tmp_path, control_plane, given):
    config = json.loads(control_plane.kubeconfig.read_text())
    chosen = config["contexts"][0]["context"] | {"namespace": "chosen"}
    config["contexts"].append({"name": "other", "context": chosen})
    (tmp_path / "config").write_text(json.dumps(config))
    source = f"""
        import shutil

        async def report(manager):
            shutil.copy("config", "another")
            clients = [manager.client, ck.Client(), ck.Client("config"), ck.Client("another")]
            clients.append(ck.Client(context="{config["current-context"]}"))
            structlog.get_logger().info("seen", namespaces=[early, *(c.namespace for c in clients)])

        early = ck.Client().namespace
        manager = ck.Manager(report, {given})
    """
    flags = ["--kubeconfig", "config", "--context", "other"]
    with operator(tmp_path, source, *flags) as process:
        assert read_until(process, "seen")["namespaces"] == ["chosen"] * 4 + ["default"] * 2


def test_flags_are_refused_if_the_manager_names_another_cluster(tmp_path):
    for name, port in (("ours", 1), ("theirs", 2)):
        save(tmp_path / name, kubeconfig({"server": f"https://127.0.0.1:{port}"}))
    source = "manager = ck.Manager(client=ck.Client('theirs'))"
    with operator(tmp_path, source, "--kubeconfig", "ours", "--context", "one") as process:
        assert "chooses another cluster" in process.stderr.read()
        assert process.wait(30) == 1


STUBBORN = """
    import time

    async def in_a_task(key):
        structlog.get_logger().info("working")
        while True:
            try:
                await asyncio.Future()
            except asyncio.CancelledError:
                pass

    def in_a_thread(key):
        structlog.get_logger().info("working")
        time.sleep(1000)

    def manager():
        reconciler = ck.Reconciler("stubborn", {callback})
        reconciler.enqueue("held")
        return ck.Manager(reconciler, drain_timeout={drain})
"""


@pytest.mark.parametrize("callback", ["in_a_task", "in_a_thread"])
def test_process_ends_and_names_the_key_when_a_callback_ignores_cancellation(tmp_path, callback):
    with operator(tmp_path, STUBBORN.format(callback=callback, drain=0)) as process:
        read_until(process, "working")
        process.terminate()
        assert read_until(process, "reconcile ignores cancellation")["key"] == "held"
        assert process.wait(30) == 1


def test_second_signal_ends_the_process_at_once(tmp_path):
    with operator(tmp_path, STUBBORN.format(callback="in_a_task", drain=1000)) as process:
        read_until(process, "working")
        process.send_signal(signal.SIGINT)
        read_until(process, "stopping")
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130


GOOD = "async def reconcile(key): ...\n"
PODS = GOOD + "c = ck.Controller('pods', reconcile)"


@pytest.mark.parametrize(
    ("source", "target", "arguments", "message"),
    [
        ("", "missing.py", [], "missing.py does not exist"),
        ("", "./", [], "./ is not a Python file"),
        ("", ".", [], "neither a Python file nor the name of a module"),
        ("class Spec(ck.Struct): ...", "operator.py:Spec", [], "gives a class;"),
        (GOOD, "operator.py:reconcile", [], "gives an async function;"),
        ("def manager(): ck.Manager()", "operator.py", [], "gives None;"),
        ("lock = asyncio.Semaphore()", "operator.py:lock", [], "operator.py:lock gives None;"),
        ("", "missing.module", [], "No module named 'missing'"),
        ("", "operator.py", [], "has no Manager or Controller"),
        ("manager = ck.Manager()", "operator.py:manger", [], 'did you mean "manager"'),
        ("a, b = ck.Manager(), ck.Manager()", "operator.py", [], "several managers"),
        (GOOD + "ck.Reconciler('a', reconcile, workers=0)", "operator.py", [], "operator.py:4: "),
        (PODS, "operator.py", ["--kubeconfig", "nowhere"], "nowhere"),
        (PODS, "operator.py", ["--kubeconfig", os.devnull, "--context", "prod"], "prod"),
    ],
)
def test_bad_input_gives_its_cause_and_no_traceback(tmp_path, source, target, arguments, message):
    with operator(tmp_path, source, *arguments, target=target) as process:
        output = process.stderr.read()
        assert process.wait(30) == 1
    assert message in output
    assert "Traceback" not in output
