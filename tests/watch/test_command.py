"""`controllerkit watch`, as a real process."""

import asyncio
import base64
import fcntl
import json
import os
import re
import signal
import struct
import sys
import termios
from contextlib import asynccontextmanager

import pytest
from click.testing import CliRunner

from controllerkit.cli import main
from tests.support import eventually
from tests.watch.support import MAPS, config_map, create_all, new_namespace, set_data

NASTY = "\x1b]0;x\x07\x9b2J\u202e\r\n"
STEERING = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


class Watching:
    """The process, and what it has written to a pipe or a terminal."""

    def __init__(self, process, output):
        self.process, self.output, self._read = process, output, b""

    async def line(self):
        def read():
            try:
                self._read += os.read(self.output.fileno(), 65536)
            except BlockingIOError:
                assert self.process.returncode is None
            return b"\n" in self._read

        await eventually(lambda: b"\n" in self._read or read())
        line, _, self._read = self._read.partition(b"\n")
        return line.decode().removesuffix("\r")

    async def said(self):
        return (await asyncio.wait_for(self.process.stderr.readline(), 30)).decode()

    async def ending(self):
        errors = await asyncio.wait_for(self.process.stderr.read(), 30)
        return await self.process.wait(), errors.decode()


@pytest.fixture
def watch(proxy):
    @asynccontextmanager
    async def run(*arguments, terminal=False, **environment):
        ours, theirs = os.openpty() if terminal else os.pipe()
        os.set_blocking(ours, False)
        inherited = {
            k: v for k, v in os.environ.items() if not k.endswith(("_COLOR", "_COMPATIBLE"))
        }
        with open(ours, "rb", buffering=0) as output:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "controllerkit", "watch", *arguments),
                *("--kubeconfig", proxy.kubeconfig),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=theirs,
                stderr=asyncio.subprocess.PIPE,
                env={**inherited, "TERM": "xterm", "PYTHONUTF8": "1", **environment},
                # A shell starts a background job with Ctrl-C ignored, and children inherit that.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
            os.close(theirs)
            try:
                yield Watching(process, output)
            finally:
                if process.returncode is None:
                    process.kill()
                await process.communicate()

    return run


async def test_lines_name_the_changed_fields_and_trouble_goes_to_standard_error(
    watch, kube_client, proxy
):
    key = f"{kube_client.namespace}/a"
    await kube_client.create(config_map("a", n="1", long="x"))
    await kube_client.create(config_map("a", namespace=await new_namespace(kube_client)))
    async with watch("cm", "-l", "ours") as running:
        assert re.fullmatch(rf"\d\d:\d\d:\d\d  ADD     {key}", await running.line())
        await set_data(kube_client, "a", n="2", long="x" * 100, new=NASTY)
        line = await running.line()
        assert f'UPDATE  {key}  data.long, data.n: "1" -> "2", data.new: (none) -> "' in line
        assert not STEERING.search(line)
        proxy.fail_watches(410, "it is\x1b[2J too old", times=1)
        assert re.fullmatch(r"Still trying: .*it is\\x1b\[2J too old\n", await running.said())
        assert await running.said() == "Watching again\n"
        await kube_client.delete(MAPS, "a")
        assert (await running.line()).endswith(f"DELETE  {key}")
        running.process.send_signal(signal.SIGINT)
        assert await running.ending() == (130, "")


async def test_a_terminal_gets_colour_and_never_the_values_of_a_secret(watch, kube_client):
    def secret(value):
        metadata = {"name": "a", "annotations": {"copy": value}}
        data = {"password": base64.b64encode(value.encode()).decode()}
        return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}

    async with watch("secrets", terminal=True) as running:
        assert await running.said() == "No secrets yet; watching\n"
        await kube_client.apply(secret("hunter2"))
        assert "\x1b[32mADD" in await running.line()
        await kube_client.apply(secret("hunter3"))
        line = await running.line()
    assert "\x1b[33mUPDATE" in line
    assert line.endswith("/a\x1b[0m  metadata.annotations.copy, data.password")


async def test_no_color_is_plain_and_names_and_keys_cannot_steer_the_terminal(watch, kube_client):
    name = f"a{NASTY}"
    rules = [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}]
    role = {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "Role",
        "metadata": {"name": name},
    }
    await kube_client.create(role)
    async with watch("roles", terminal=True, NO_COLOR="1", PYTHONIOENCODING="ascii") as running:
        lines = [await running.line()]
        await kube_client.patch(
            "roles", name, {"rules": rules, "metadata": {"annotations": {"a": "é"}}}
        )
        lines.append(await running.line())
    assert "/a\\x1b]0;x\\x07\\x9b2J\\u202e\\r\\n" in lines[0]
    assert lines[1].endswith('metadata.annotations.a: (none) -> "\\xe9", rules')
    assert not STEERING.search("".join(lines))


async def test_json_lines_hold_whole_objects_and_one_too_deep_stops_nothing(
    watch, kube_client, widgets
):
    await widgets.create_nested(kube_client, "deep", 1200)
    await kube_client.create(widgets("plain", **{NASTY: "1"}))
    async with watch(f"widgets.{widgets.group}", "-A", "-o", "json") as running:
        lines = [await running.line(), await running.line()]
        changed = await kube_client.patch(widgets.kind, "plain", {"spec": {NASTY: f"\x7f{NASTY}"}})
        lines.append(await running.line())
    assert not STEERING.search("".join(lines))
    assert '"name": "deep", "initial": true' in lines[0]
    del changed["metadata"]["managedFields"]
    assert json.loads(lines[2]) == {
        "type": "UPDATE",
        "kind": widgets.kind,
        "namespace": kube_client.namespace,
        "name": "plain",
        "initial": False,
        "changed": [["spec", NASTY]],
        "object": changed,
    }


async def test_a_closed_pipe_ends_it_quietly_even_if_nothing_changes(watch, kube_client):
    await kube_client.create(config_map("a"))
    async with watch("configmaps", "--field-selector", "metadata.name=a") as running:
        await running.line()
        running.output.close()
        if sys.platform != "linux":
            await set_data(kube_client, "a", n="2")
        assert await running.ending() == (0, "")


@pytest.mark.parametrize(("end", "code"), [("close", 0), ("interrupt", 130)])
async def test_it_ends_quietly_while_a_full_pipe_holds_it(watch, kube_client, end, code):
    def unread():
        return struct.unpack("i", fcntl.ioctl(running.output, termios.FIONREAD, b"0000"))[0]

    await create_all(kube_client, [config_map(name, n="x" * 500_000) for name in "ab"])
    async with watch("configmaps", "-o", "json") as running:
        await eventually(unread)
        running.output.close() if end == "close" else running.process.send_signal(signal.SIGINT)
        assert await running.ending() == (code, "")


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["deploymnts"], 1, 'did you mean "deployments"'),
        (["tokenreviews"], 1, "cannot list and watch tokenreviews"),
        (["pods", "--field-selector", "spec.size=1"], 1, "spec.size"),
        (["pods", "--context", "other"], 1, '"other"'),
        (["pods", "-l", "app in ("], 2, "selector"),
        (["pods", "-n", "a", "-A"], 2, "not both"),
        (["pods", "-n", "A/b"], 2, "not a namespace"),
        (["a/b/c/d"], 2, "not a kind"),
        ([""], 2, "kind"),
    ],
)
def test_bad_input_is_one_clear_error(control_plane, monkeypatch, arguments, code, message):
    monkeypatch.setattr("structlog.configure", lambda **settings: None)
    result = CliRunner().invoke(
        main, ["watch", "--kubeconfig", control_plane.kubeconfig, *arguments]
    )
    assert (result.exit_code, type(result.exception)) == (code, SystemExit)
    assert message in result.stderr
