"""What `check` reports, and what it does with operators and arguments that it cannot use."""

import asyncio
import inspect
import json
import os
import pty
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import pytest
from click.testing import CliRunner

import controllerkit as ck
from controllerkit.cli import check_command, main
from controllerkit.kinds.core.v1 import ConfigMap, Secret
from controllerkit.testing import CheckFailed, CheckReport, check, eventually
from tests.check import bugs
from tests.check.parts import app, config, operator, secret

SOURCE = """\
import os

from prometheus_client import Counter

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap, Secret

RUNS = Counter("runs", "Reconciles")
DONE = set()


async def reconcile(key, ctx):
    RUNS.inc()
    print("the operator's own output")
    if (source := await ctx.get(Secret, key)) is None:
        return
{}

manager = ck.Manager(ck.Controller(Secret, reconcile, owns=[ConfigMap]), name="sample")
"""
TWO_WRITES = """\
if await ctx.get(ConfigMap, key) is None:
    await ctx.apply(ConfigMap(metadata=ck.ObjectMeta(name=key.name)), owner=source)
    await ctx.apply(ConfigMap(metadata=ck.ObjectMeta(name="more")), owner=source)
"""
FOUND = """\
✗ After a crash that follows `apply ConfigMap demo` (main.py:18), in step 1:
      ConfigMap more is missing (main.py:19)
  repeat it with --only crash:1:1
"""


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("step.yaml").write_text(json.dumps(secret("demo", token="not for any report")))


def write(body):
    Path("main.py").write_text(SOURCE.format(textwrap.indent(body, "    ")))


def command(*arguments):
    return [
        sys.executable,
        "-m",
        "controllerkit",
        "check",
        "main.py",
        "-f",
        "step.yaml",
        *arguments,
    ]


def is_running(pid):
    found = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True)
    return found.stdout.strip()[:1] not in ("", "Z")


def test_a_finding_names_the_line_and_its_trial_repeats_it_as_data():
    write(TWO_WRITES)
    terminal, its_end = pty.openpty()
    with open(terminal, "rb", buffering=0) as screen:
        arguments = command("--only", "crash", "--only", "restart")
        options = {"stdout": subprocess.PIPE, "env": os.environ | {"TERM": "xterm"}}
        with subprocess.Popen(arguments, stderr=its_end, text=True, **options) as process:
            os.close(its_end)
            shown = b""
            with pytest.raises((OSError, EOFError)):
                while chunk := screen.read(4096):
                    shown += chunk
                raise EOFError
            printed = process.stdout.read()
    assert (process.returncode, printed) == (1, f"{FOUND}\n1 finding in 3 trials.\n")
    assert b"of 3" in shown

    again = subprocess.run(command("--only", "crash:1:1", "--json"), capture_output=True, text=True)
    report = json.loads(again.stdout)
    assert (again.returncode, again.stderr, report["trials"]) == (1, "", ["crash:1:1"])
    [finding] = report["findings"]
    assert (finding["place"], finding["differences"][0]["object"]) == (
        "main.py:18",
        "ConfigMap more",
    )


def test_an_operator_that_fails_undisturbed_gives_exit_code_2_and_the_reason():
    write('source.data["password"]\n')
    result = subprocess.run(command(), capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert "in step 1, secret default/demo keeps failing: KeyError" in result.stderr
    assert "(main.py:17)" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["none.py", "-f", "step.yaml"], "none.py does not exist"),
        (["main.py"], "Missing option '-f'"),
        (["main.py", "-f", "none.yaml"], "cannot read none.yaml"),
        (["main.py", "-f", "main.py"], "main.py"),
        (["main.py", "-f", "step.yaml", "--only", "crush"], 'did you mean "crash"'),
        (["main.py", "-f", "step.yaml", "--allow", "https://x/"], "HOST or HOST:PORT"),
        (["main.py", "-f", "step.yaml", "--ignore", ":spec"], "KIND[/NAME][:FIELD]"),
        (["main.py", "-f", "step.yaml", "--timeout", "0"], "--timeout"),
        (["main.py", "-f", "step.yaml", "--kubernetes", "new"], "new"),
    ],
)
def test_a_wrong_argument_is_named_before_anything_starts(arguments, message):
    write(TWO_WRITES)
    result = CliRunner().invoke(main, ["check", *arguments], catch_exceptions=False)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return )\n", "main.py:17: SyntaxError"),
        ("os._exit(3)\n", "its process ended with code 3"),
        ('await ctx.require(ConfigMap, "x")\n', "makes nothing, and .* still waits.*ConfigMap"),
        ("return ck.Requeue()\n", "secret default/demo never settles"),
        ("await __import__('asyncio').Future()\n", r"more than 6 s.* does not end \(main.py:17\)"),
    ],
)
async def test_an_operator_that_cannot_be_checked_raises_the_reason(plane, body, message):
    write(body)
    limit = {"timeout": 6} if "Future" in body else {}
    try:
        with pytest.raises(ck.ConfigError, match=message):
            await check("main.py", "step.yaml", control_plane=plane, **limit)
    finally:
        async with plane.client() as client:
            await client.delete(Secret, "demo")  # A process that dies cannot remove it.


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (config("unrelated"), "it reconciles no object of the steps"),
        (app(replicas=-1), "the server refuses step 1: .*replicas"),
        (config("x") | {"apiVersion": "other.example.com/v1"}, "add its CRD to a step"),
    ],
)
async def test_steps_that_show_nothing_are_refused(plane, step, message):
    with pytest.raises(ck.ConfigError, match=message):
        await check(partial(bugs.child_without_an_owner, False), step, control_plane=plane)


async def test_an_object_that_only_one_undisturbed_run_has_is_not_masked(plane):
    done = set()

    async def act(app, ctx):
        if app.metadata.name not in done:
            await ctx.apply(config(app.metadata.name), owner=app)
            done.add(app.metadata.name)

    with pytest.raises(ck.ConfigError, match="undisturbed runs differ in ConfigMap demo"):
        await check(partial(operator, act), app(), control_plane=plane)


async def test_an_import_that_hangs_is_named(plane):
    Path("main.py").write_text("import time\ntime.sleep(600)\n")
    with pytest.raises(ck.ConfigError, match=r"holds the event loop .*\(main.py:2\)"):
        await check("main.py", "step.yaml", control_plane=plane, timeout=2)


class Grant(ck.Resource, api_version="check.example.com/v1"):
    accounts: list[str]


async def test_a_kind_without_a_spec_is_varied_and_may_name_its_children(plane):
    async def reconcile(key, ctx):
        if grant := await ctx.get(Grant, key):
            await ctx.apply(config(grant.accounts[0]), owner=grant)
            await ctx.prune(grant)

    controller = ck.Controller(Grant, reconcile, owns=[ConfigMap])

    def make():
        return ck.Manager(controller, name="sample", crds=[Grant])

    grant = Grant(metadata=ck.ObjectMeta(name="demo"), accounts=["reader"])
    with pytest.raises(CheckFailed) as raised:
        await check(make, grant, only=["name", "vary"], control_plane=plane)
    [finding] = raised.value.report.findings
    assert finding.disturbance.startswith("With accounts of Grant demo set to []")
    assert 'name was not tried: the spec chooses the name "reader"' in str(raised.value)


async def test_a_restart_loses_the_variables_of_the_module(plane):
    write(
        "if source.metadata.uid not in DONE:\n"
        "    DONE.add(source.metadata.uid)\n"
        '    data = {"n": os.urandom(8).hex()}\n'
        "    child = ConfigMap(metadata=ck.ObjectMeta(name=key.name), data=data)\n"
        "    await ctx.apply(child, owner=source)\n"
    )
    with pytest.raises(CheckFailed, match=r"ConfigMap demo: data.n is") as raised:
        await check("main.py", "step.yaml", only="restart", control_plane=plane)
    assert raised.value.report.not_compared == ["ConfigMap demo: data.n"]


async def test_no_process_outlives_a_check_that_is_cancelled(plane):
    write(
        "child = __import__('subprocess').Popen(['sleep', '600'])\n"
        "print(os.getpid(), child.pid, file=open('pids.part', 'w'), flush=True)\n"
        "os.rename('pids.part', 'pids')\n"
        "await __import__('asyncio').Future()\n"
    )
    checking = asyncio.create_task(check("main.py", "step.yaml", control_plane=plane))
    await eventually(Path("pids").exists, timeout=60)
    checking.cancel()
    await asyncio.wait([checking])
    await eventually(lambda: not any(map(is_running, Path("pids").read_text().split())))
    async with plane.client() as client:
        await client.delete(Secret, "demo")


async def test_the_same_seed_gives_the_same_report_with_one_finding_for_a_symptom(plane):
    async def report():
        with pytest.raises(CheckFailed) as raised:
            make = partial(bugs.generated_name_created_again, True)
            await check(make, app(), seed=7, control_plane=plane)
        return raised.value.report

    first = await report()
    assert first == await report()
    [finding] = first.findings
    assert (finding.repeat, finding.also) == ('only="crash:1:1", seed=7', ["lost:1:1"])


async def test_it_fails_and_says_what_it_skips_when_the_time_runs_out(plane):
    slow = asyncio.Event()

    async def act(app, ctx):
        await ctx.apply(config(app.metadata.name), owner=app)
        if app.metadata.namespace != "default":
            slow.set()
            await asyncio.Future()

    only = ["restart", "namespace", "crash"]
    with pytest.raises(CheckFailed) as raised:
        await check(partial(operator, act), app(), only=only, timeout=8, control_plane=plane)
    report = raised.value.report
    assert slow.is_set()
    assert (report.trials, report.skipped) == (["restart:1"], ["namespace:1", "crash:1:1"])
    assert "skipped: 1 of namespace, 1 of crash" in str(report)
    assert str(report).endswith("\nNothing found in 1 of 3 trials.")


def test_a_check_that_is_incomplete_does_not_exit_with_0(monkeypatch):
    async def out_of_time(*arguments, **options):
        return CheckReport(trials=["restart:1"], skipped=["crash:1:1"])

    monkeypatch.setattr("controllerkit.testing._check.report_on", out_of_time)
    result = CliRunner().invoke(main, ["check", "main.py", "-f", "step.yaml"])
    assert result.exit_code == 2
    assert "Nothing found in 1 of 2 trials." in result.stdout


async def test_the_values_of_secrets_are_hidden_also_where_they_were_copied(plane):
    async def act(app, ctx):
        token = (await ctx.require(Secret, "login")).data["token"].decode()
        await ctx.create_if_missing(secret("copy", token=token, pin=token[:3]), owner=app)
        await ctx.create_if_missing(config("url", url=f"db://{token}@host"), owner=app)

    steps = [secret("login", token="old-password"), app()], secret("login", token="new-password")
    with pytest.raises(CheckFailed) as raised:
        await check(partial(operator, act), *steps, only="direct", control_plane=plane)
    everything = f"{raised.value} {raised.value.report!r}"
    assert "Secret copy: data.pin differs" in everything
    assert "ConfigMap url: data.url differs" in everything
    assert not [word for word in ("password", "'old'", '"old"', "b2xk") if word in everything]


async def test_a_difference_can_be_ignored_and_a_trial_skipped(plane):
    make = partial(bugs.configuration_never_updated, True)
    run = partial(check, make, app(), app(replicas=2), only="direct", control_plane=plane)
    await run(ignore="ConfigMap/de*:data")
    assert (await run(only=["direct", "restart:1"], skip="direct")).trials == ["restart:1"]
    with pytest.raises(CheckFailed):
        await run(ignore=["ConfigMap:data.rep", "ConfigMap/other", "Secret"])


async def test_calls_beyond_loopback_are_stopped_and_reported_unless_allowed(plane):
    async def act(app, ctx):
        sys.audit("socket.connect", None, ("192.0.2.1", 443))  # This opens no socket.
        await ctx.apply(config(app.metadata.name), owner=app)

    run = partial(check, partial(operator, act), app(), only="restart", control_plane=plane)
    with pytest.raises(ck.ConfigError, match=r"Stopped a call that connects to 192.0.2.1:443 \("):
        await run()
    assert (await run(allow="192.0.2.1:443")).stopped == []


async def test_a_client_of_the_operator_reaches_no_other_cluster(plane, own_control_plane):
    async def act(app, ctx):
        async with own_control_plane.client() as other:
            await other.get(ConfigMap, "any")

    with pytest.raises(ck.ConfigError, match="reaches only its own control plane"):
        await check(partial(operator, act), app(), control_plane=plane)
    async with own_control_plane.client() as other:
        assert await other.get(ConfigMap, "any") is None


async def test_a_probe_that_fails_is_named(plane):
    write(TWO_WRITES)
    with pytest.raises(ck.ConfigError, match="the probe failed: ZeroDivisionError"):
        await check("main.py", "step.yaml", probe=lambda: 1 / 0, control_plane=plane)


def test_the_command_and_the_function_have_one_default_timeout():
    """The command spells it out, so that its help need not import the test kit."""
    (option,) = [each for each in check_command.command.params if each.name == "timeout"]
    assert option.default == inspect.signature(check).parameters["timeout"].default
