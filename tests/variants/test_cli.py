import asyncio
import signal
import sys

import pytest
from click.testing import CliRunner

from controllerkit.cli import main
from tests.variants.support import file, names, service


@pytest.fixture
def path(tmp_path):
    (tmp_path / "v.yaml").write_text(file({"image": "x:2"}, traffic="shared"))
    return tmp_path / "v.yaml"


@pytest.fixture
def arguments(control_plane, kube_namespace, path):
    return [str(path), "--kubeconfig", str(control_plane.kubeconfig_for(namespace=kube_namespace))]


@pytest.fixture
def cli(arguments):
    async def run(*words, code=0, **env):
        def invoke():
            return CliRunner().invoke(
                main, ["variant", *words, *arguments], env=env, catch_exceptions=False
            )

        result = await asyncio.to_thread(invoke)
        assert result.exit_code == code, result.output
        return result.output

    return run


async def test_a_variant_lives_its_whole_life_from_the_command_line(
    source, cli, kubelet, kube_client
):
    await kube_client.create(service("front", app="checkout"))
    plan = await cli("plan")
    assert "\n+        image: x:2\n" in plan
    assert "will be created\ntraffic: shared; selected by Service front\nwarning: Deploy" in plan
    assert "apply it first" in await cli("status", code=1)
    assert (await cli("apply", "--wait", "--timeout", "60")).endswith(": rolled out\n")
    assert " unchanged\n" in await cli("apply")
    assert " ready 1/1: rolled out" in await cli("status")
    assert " stopped" in await cli("stop")
    assert " ready " not in await cli("status", code=1)
    assert " deleted" in await cli("teardown")
    assert await names(kube_client) == ["checkout"]


async def test_a_terminal_gets_colour_and_no_control_characters(source, cli, kubelet):
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": None, "COLUMNS": "400"}
    assert "\x1b[32m+        image: x:2" in await cli("plan", **terminal)
    kubelet.fail(message="[bold]\x1b]0;title\x07")
    for words in (["apply", "--wait"], ["status"]):
        output = await cli(*words, code=1, **terminal)
        assert "[bold]\\x1b]0;title\\x07" in output
        assert "\x07" not in output


async def test_a_plan_can_be_shown_in_ascii(source, arguments):
    text = file({"env": {"CITY": "Zürich"}}).replace('"Z\\xFCrich"', "Zürich").encode()
    words = ["variant", "plan", "-", *arguments[1:]]
    result = await asyncio.to_thread(CliRunner(charset="ascii").invoke, main, words, input=text)
    assert (result.exit_code, "value: Z\\xfcrich" in result.output) == (0, True), result.output


async def test_bad_input_is_one_line_and_changes_nothing(source, cli, path, kube_client):
    refusal = await cli("apply", "--allow", "env,args", code=1)
    assert refusal.startswith(f"Error: {path}:8: changes.containers.web.image: changing image")
    assert 'did you mean "image"' in await cli("apply", "--allow", "imag", code=2)
    assert "--timeout needs --wait" in await cli("apply", "--timeout", "3", code=2)
    assert "must be a positive number" in await cli("teardown", "--timeout", "0", code=2)
    path.unlink()
    assert await cli("apply", code=1) == f"Error: cannot read {path}: No such file or directory\n"
    assert await names(kube_client) == ["checkout"]


async def test_ctrl_c_removes_what_the_run_made(source, arguments, kube_client):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "controllerkit", "variant", "apply", "--wait", *arguments),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        async with asyncio.timeout(90):
            await process.stdout.readuntil(b"replicas are available")
            process.send_signal(signal.SIGINT)
            _, errors = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    assert (process.returncode, errors.split()[1:]) == (130, [b"rolled", b"back"])
    assert await names(kube_client) == ["checkout"]
