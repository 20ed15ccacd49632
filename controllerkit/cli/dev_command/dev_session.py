"""The process that the user started: the control plane, the kubelet, and the restarts."""

import asyncio
import json
import os
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import structlog

from controllerkit._json import Json
from controllerkit._tasks import finish
from controllerkit._text import abridged, printable
from controllerkit.cli.common import console, say, until_signalled
from controllerkit.cli.dev_command.operator import ACCOUNT, HOME
from controllerkit.cli.dev_command.source_files import Sources
from controllerkit.cli.trace import say_with_time
from controllerkit.client import Client, ExecResult
from controllerkit.errors import Error
from controllerkit.testing import ControlPlane, Kubelet, install

# An operator that takes longer to drain is killed, since the new code is waiting.
_DRAIN_SECONDS = 3
# Without an answer from the stand-in kubelet, `exec` and `logs` would fail with a bare 500.
_NO_CONTAINER = "no container runs under `controllerkit dev`"
_CANNOT_EXECUTE = ExecResult(exit_code=126, stderr=f"{_NO_CONTAINER}\n".encode())


def develop(plane: ControlPlane, target: str, objects: list[Json], kinds: Sequence[str]) -> None:
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())  # The kubelet's log.
    out = console()
    say(out, ("Starting a real API server on loopback. Your own cluster is not used.", "dim"))
    with until_signalled(), plane:
        say(out, "In another terminal:")
        say(out, (f"  export KUBECONFIG={shlex.quote(str(plane.kubeconfig))}", "bold"))
        if plane.kubectl.exists():
            alias = shlex.quote(shlex.quote(str(plane.kubectl)))
            say(out, f"  alias kubectl={alias}", ("  # If you have none.", "dim"))
        say(out, ("Each → is a reconcile: its key, what woke it, and what it wrote.", "dim"))
        asyncio.run(_Session(plane, target, objects, kinds).run())


class _Session:
    def __init__(
        self, plane: ControlPlane, target: str, objects: list[Json], kinds: Sequence[str]
    ) -> None:
        self._plane = plane
        self._out = console()
        self._sources = Sources()
        self._definitions = [o for o in objects if o["kind"] == "CustomResourceDefinition"]
        # Namespaces go first. The others wait for the operator, which may serve their webhooks.
        self._unapplied = sorted(
            (obj for obj in objects if obj not in self._definitions),
            key=lambda obj: obj["kind"] != "Namespace",
        )
        self._arguments = [str(plane.kubeconfig), target, *kinds]
        own = plane.kubeconfig_for(f"system:serviceaccount:{HOME}:{ACCOUNT}", namespace=HOME)
        self._environment = {
            name: value for name, value in os.environ.items() if not name.startswith("KUBERNETES_")
        } | {"KUBECONFIG": str(own)}

    async def run(self) -> None:
        admin = self._plane.client()
        kubelet = Kubelet(
            admin,
            node="dev",
            on_exec=lambda *_: _CANNOT_EXECUTE,
            on_logs=lambda *_: [_NO_CONTAINER],
        )
        async with admin, kubelet:
            await install(admin, *self._definitions)
            while True:
                files = await self._run_until_saved(admin)
                names = ", ".join(abridged([os.path.relpath(file) for file in files], 3))
                self._tell(f"{names} changed; restarting", "bold")

    async def _run_until_saved(self, admin: Client) -> list[str]:
        ours, theirs = socket.socketpair()
        began = time.time_ns()
        with theirs:
            # With -P, a file called operator.py does not take the standard library's place.
            program = [sys.executable, "-P", "-m", "controllerkit.cli.dev_command.operator"]
            process = subprocess.Popen(
                [*program, str(theirs.fileno()), *self._arguments],
                pass_fds=[theirs.fileno()],
                env=self._environment,
            )
        reader, writer = await asyncio.open_connection(sock=ours, limit=2**24)
        saved = asyncio.create_task(self._sources.changed())
        others = [
            asyncio.create_task(self._listen(reader, began, admin)),
            asyncio.create_task(self._watch_programs(process)),
        ]
        try:
            waiting: set[asyncio.Task[Any]] = {saved, *others}
            while not saved.done():
                done, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
            return saved.result()
        finally:
            for task in (saved, *others):
                task.cancel()
            await finish(_stop(process))
            await asyncio.gather(saved, *others, return_exceptions=True)
            writer.close()

    async def _listen(self, reader: asyncio.StreamReader, began: int, admin: Client) -> None:
        async for line in reader:
            message = json.loads(line)
            self._sources.add(message["folders"], began)
            if message["started"]:
                await self._apply_files(admin)

    async def _apply_files(self, admin: Client) -> None:
        """Apply the `-f` objects. A refused one is retried after the next save."""
        for obj in list(self._unapplied):
            try:
                await admin.apply(obj, force=True)
            except (Error, ValueError) as error:
                self._tell(str(error), "red")
            else:
                self._unapplied.remove(obj)

    async def _watch_programs(self, process: subprocess.Popen[bytes]) -> None:
        told = False
        while True:
            await asyncio.sleep(0.2)
            self._plane.check_alive()
            if not told and process.poll() is not None:
                told = True
                self._tell("the operator has stopped; save a file to start it again", "bold")

    def _tell(self, text: str, style: str) -> None:
        say_with_time(self._out, (printable(text), style))


async def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                while process.poll() is None:
                    await asyncio.sleep(0.005)
    finally:
        process.kill()
        process.wait()
