import asyncio
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from click.testing import CliRunner

import controllerkit as ck
from controllerkit.cli import main
from controllerkit.cli.dev_command.operator import _on_loopback
from controllerkit.cli.dev_command.source_files import Sources
from controllerkit.testing import FaultProxy, eventually

OPERATOR = """
import time
import controllerkit as ck
from controllerkit.admission import Deny, Validator, Webhooks
from parts.text import TEXT

class NoteSpec(ck.Struct):
    text: str

class Note(ck.Resource, api_version="example.com/v1"):
    spec: NoteSpec

async def check(old, new, request):
    if new.spec.text == "bad":
        raise Deny("no bad notes")

async def reconcile(key, ctx):
    note = await ctx.get(Note, key)
    ctx.log.info("own line")
    child = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": key.name}}
    await ctx.apply(child | {"data": {"text": TEXT}}, owner=note)
    if TEXT == "pry":
        await ctx.client.list("v1/Secret")
    if TEXT == "out":
        await ck.Client(USERS_OWN).list("v1/Secret")
    if TEXT == "zzz":
        print("blocking", flush=True)
        time.sleep(600)

manager = ck.Manager(
    ck.Controller(Note, reconcile, owns=["v1/ConfigMap"]),
    Webhooks(Validator(Note, check)),
    client=ck.Client(USERS_OWN),
    lease=ck.Lease("notes", duration=300),
    http=":0",
)
"""


def note(text):
    metadata, spec = {"name": "first"}, {"text": text}
    return {"apiVersion": "example.com/v1", "kind": "Note", "metadata": metadata, "spec": spec}


class Dev:
    def __init__(self, process, log):
        self.process, self._log, self._read = process, log, 0

    async def says(self, pattern):
        def found():
            text = self._log.read_text()
            match = re.compile(pattern).search(text, self._read)
            assert match, text[self._read :]
            return match

        match = await eventually(found, timeout=100)
        self._read = match.end()
        return match


@contextlib.contextmanager
def started(folder, *arguments, **environment):
    # A shell starts background jobs with SIGINT ignored, and children inherit that.
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    script += "from controllerkit.cli import main; main()"
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-c", script, "dev", *arguments],
            cwd=folder,
            env=os.environ | environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield Dev(process, folder / "log")
        finally:
            process.kill()


async def all_gone(programs):
    assert programs
    await eventually(lambda: not any(p.is_running() and p.status() != "zombie" for p in programs))


async def test_a_session_follows_edits_and_never_reaches_the_users_cluster(tmp_path, control_plane):
    (tmp_path / "parts").mkdir()
    save = (tmp_path / "parts" / "text.py").write_text
    save("TEXT = 'one'")
    (tmp_path / "note.yaml").write_text(str(note("fine")))
    async with FaultProxy(control_plane) as users_own:
        own = str(users_own.kubeconfig)
        (tmp_path / "operator.py").write_text(OPERATOR.replace("USERS_OWN", repr(own)))
        with started(tmp_path, "operator.py", "-f", "note.yaml", KUBECONFIG=own) as dev:
            kubeconfig = (await dev.says("export KUBECONFIG=(.*)"))[1]
            await dev.says(r"is running; probes and metrics at http://127\.0\.0\.1:")
            await dev.says(r"own line(?s:.*)→ note/first +add of Note +apply ConfigMap")
            async with ck.Client(kubeconfig) as client:
                uid = (await client.get("cm", "first"))["metadata"]["uid"]
                with pytest.raises(ck.Forbidden, match="no bad notes"):
                    await client.apply(note("bad"), force=True)

                pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "db"}}
                await client.create(pod | {"spec": {"containers": [{"name": "a", "image": "a"}]}})
                await ck.until(client, "v1/Pod", "db", ck.readiness, timeout=60)
                result = await client.exec("db", ["ls"])
                [line] = [each async for each in client.logs("db")]
                assert (result.exit_code, result.stderr.decode().strip()) == (126, line)
                assert "no container runs" in line

                save("TEXT = 'two")
                await dev.says(r"parts/text\.py changed(?s:.*)text\.py:1: SyntaxError")
                await dev.says("save a file to start it again")
                save("TEXT = 'pry'")
                await dev.says("✗ note/first .*apply ConfigMap; cannot list secrets")
                save("TEXT = 'out'")
                await dev.says("✗ note/first .*reaches only its own control plane")
                save("TEXT = 'zzz'")
                await dev.says("blocking")  # It will be killed, with its lease held.
                save("TEXT = 'two'")
                await dev.says("→ note/first +start +apply ConfigMap")
                child = await client.get("cm", "first")
                assert (child["data"], child["metadata"]["uid"]) == ({"text": "two"}, uid)

            programs = psutil.Process(dev.process.pid).children(recursive=True)
            os.killpg(dev.process.pid, signal.SIGINT)  # As a terminal does.
            assert await asyncio.to_thread(dev.process.wait, 60) == 130
        assert users_own.requests == []
    await all_gone(programs)
    assert not os.path.exists(kubeconfig)
    assert '"started"' not in (tmp_path / "log").read_text()
    assert "KeyboardInterrupt" not in (tmp_path / "log").read_text()


async def test_code_that_is_broken_from_the_start_is_waited_out_and_a_kill_leaves_nothing(tmp_path):
    (tmp_path / "main.py").write_text("from later import manager")
    with started(tmp_path, "main") as dev:
        await dev.says(r"main\.py:1: ModuleNotFoundError")
        (tmp_path / "later.py").write_text("import controllerkit as ck\nmanager = ck.Manager()")
        await dev.says("controllerkit is running")
        programs = psutil.Process(dev.process.pid).children(recursive=True)
    await all_gone(programs)


async def test_only_crds_makes_a_session_replace_a_crd_that_it_did_not_install(tmp_path):
    class Theirs(ck.Resource, api_version="example.com/v1", kind="Note"):
        theirs: str = ""

    def save(field, settings=""):
        (tmp_path / "main.py").write_text(
            "import controllerkit as ck\n"
            f"class Note(ck.Resource, api_version='example.com/v1'): {field}: str = ''\n"
            f"class Page(ck.Resource, api_version='example.com/v1'): {field}: str = ''\n"
            f"manager = ck.Manager(ck.Controller(Note, print, reads=[Page]), {settings})"
        )

    async def fields():
        await dev.says("is running")
        async with ck.Client(kubeconfig) as client:
            versions = [each["spec"]["versions"][0] for each in await client.list("crd")]
        found = [each["schema"]["openAPIV3Schema"]["properties"].keys() for each in versions]
        return [name for each in found for name in each - {"apiVersion", "kind", "metadata"}]

    (tmp_path / "theirs.yaml").write_text(json.dumps(ck.crd(Theirs)))
    save("one")
    with started(tmp_path, "main.py", "-f", "theirs.yaml") as dev:
        kubeconfig = (await dev.says("export KUBECONFIG=(.*)"))[1]
        assert await fields() == ["theirs", "one"]
        save("two")
        assert await fields() == ["theirs", "two"]
        save("three", "crds=[Note]")
        assert await fields() == ["three", "two"]
        programs = psutil.Process(dev.process.pid).children(recursive=True)
    await all_gone(programs)


async def test_saves_are_seen_however_they_are_made_and_other_files_are_not(tmp_path):
    file, sources = tmp_path / "main.py", Sources()
    file.write_text("1")
    sources.add([str(tmp_path)], file.stat().st_mtime_ns + 1)
    for name in (".#main.py", "main.py~", "out.json", "draft"):
        (tmp_path / name).write_text("2")
    os.utime(tmp_path / "draft", ns=(0, file.stat().st_mtime_ns))
    (tmp_path / "draft").replace(file)
    assert await sources.changed() == [str(file)]

    late = Sources()  # The file was saved while the operator was being imported.
    late.add([str(tmp_path)], file.stat().st_mtime_ns)
    assert await late.changed() == [str(file)]


async def test_a_saved_template_counts_and_its_backup_does_not(tmp_path):
    folder, sources = tmp_path / "templates" / "web", Sources()
    (folder / "__pycache__").mkdir(parents=True)
    sources.add([str(tmp_path)], 0)
    for name in ("pod.yaml.j2", "pod.yaml.j2~", ".pod.yaml.j2.swp", "__pycache__/a.pyc"):
        (folder / name).write_text("1")
    assert await sources.changed() == [str(folder / "pod.yaml.j2")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "missing.py does not exist"),
        (["main", "-f", "missing.yaml"], "missing.yaml"),
        (["main", "--kubernetes", "new"], "--kubernetes"),
    ],
)
def test_wrong_arguments_are_refused_before_anything_starts(arguments, message):
    result = CliRunner().invoke(main, ["dev", *arguments], catch_exceptions=False)
    assert result.exit_code in (1, 2)
    assert message in result.stderr
    assert result.stdout == ""


BUSY_LOOP = """
import asyncio, signal
from controllerkit.cli.common import until_signalled

async def other_task():
    signal.raise_signal(signal.SIGTERM)

async def session():
    try:
        task = {busy}
        await asyncio.Event().wait()
    finally:
        print("cleaned up")

with until_signalled():
    asyncio.run(session())
print("ended")
"""


@pytest.mark.parametrize(
    "busy",
    [
        "asyncio.create_task(other_task())",
        "asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGTERM)",
    ],
    ids=["task", "callback"],
)
def test_a_signal_ends_a_session_whose_loop_is_busy(busy):
    script = BUSY_LOOP.format(busy=busy)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=30)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"cleaned up\nended\n", b"")


async def test_sessions_that_start_together_do_not_choose_the_same_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for _ in range(2):  # A restarted operator gets its port again.
        async with contextlib.AsyncExitStack() as claims:
            chosen = [_on_loopback(f":{port}", claims) for _ in range(2)]
        assert chosen == [f"127.0.0.1:{port}", "127.0.0.1:0"]
