"""The process in which an operator that is given by name is checked.

It has a fixed hash seed, imports the user's modules afresh for each start, and can be killed. It
talks to its parent in lines of JSON, since the operator's own output may be anything.
"""

import asyncio
import inspect
import math
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import msgspec
from prometheus_client import REGISTRY

from controllerkit._guard import is_the_users, users_place
from controllerkit._loading import load_manager
from controllerkit._masking import mask, masking
from controllerkit._tasks import finish
from controllerkit.controller import Interrupted, current_run
from controllerkit.errors import ConfigError, Error
from controllerkit.manager import Manager
from controllerkit.testing._check.checker import Settings, run_check, staged
from controllerkit.testing._check.stage import Unsettled, look_outside

_LONGEST_LINE = 2**26
_LONGEST_BLOCK, _LONGEST_IMPORT = 20, 300
# Beyond the check's own timeout, for the last trial to be cleared away.
_GRACE_SECONDS = 30


class Order(msgspec.Struct, kw_only=True):
    """With `only_start`, the process runs the operator on what is there, and tells its failures."""

    target: str
    path: list[str]
    settings: Settings
    has_probe: bool = False
    only_start: bool = False
    endless_tasks: list[str] = []


async def in_new_process(
    order: Order, hash_seed: int, probe: Callable[[], Any] | None, show: Callable[[str], None]
) -> Any:
    """Return the process's result, or raise its error. Nothing that it started outlives this."""
    ours, theirs = socket.socketpair()
    with ours, theirs, tempfile.TemporaryFile() as output:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", f"from {__name__} import main; main({theirs.fileno()})"),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=output,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONHASHSEED": str(hash_seed % 2**32)},
            start_new_session=True,
        )
        theirs.close()
        try:
            async with asyncio.timeout(order.settings.options.timeout + _GRACE_SECONDS):
                if (ending := await _attend(ours, order, probe, show)) is not None:
                    if "error" in ending:
                        raise ConfigError(ending["error"])
                    return ending["result"]
                code = await process.wait()
        except TimeoutError:
            raise ConfigError("cannot check the operator: its process hangs") from None
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            await finish(process.wait())
        output.seek(max(0, output.seek(0, os.SEEK_END) - 2000))
        said = output.read().decode(errors="replace").rstrip()
        raise ConfigError(
            f"cannot check the operator: its process ended with code {code}\n{said}".strip()
        )


async def _attend(
    connection: socket.socket,
    order: Order,
    probe: Callable[[], Any] | None,
    show: Callable[[str], None],
) -> dict[str, Any] | None:
    reader, writer = await asyncio.open_connection(sock=connection, limit=_LONGEST_LINE)
    try:
        _send(writer, order)
        with suppress(ConnectionError):
            while line := await reader.readline():
                message: dict[str, Any] = msgspec.json.decode(line)
                if "progress" in message:
                    show(message["progress"])
                elif "probe" in message and probe is not None:
                    _send(writer, await look_outside(probe))
                else:
                    return message
        return None
    finally:
        writer.transport.abort()
        await asyncio.sleep(0)


def _send(writer: asyncio.StreamWriter, message: object) -> None:
    writer.write(msgspec.json.encode(message) + b"\n")


class _Loader:
    """Loads the operator as a new process would, but imports no installed library a second time."""

    def __init__(self, target: str) -> None:
        self._target, self._path, self._ours = target, list(sys.path), set(sys.modules)
        where = target.partition(":")[0]
        self._package = "" if where.endswith(".py") else where.partition(".")[0]

    def __call__(self) -> Manager:
        for name in [name for name in sys.modules.keys() - self._ours if self._is_own(name)]:
            _drop_metrics(vars(sys.modules.pop(name)))
        sys.path[:] = self._path
        return load_manager(self._target)

    def _is_own(self, name: str) -> bool:
        """Whether the module is the user's. One that is compiled cannot be imported twice."""
        if (spec := getattr(sys.modules[name], "__spec__", None)) is None:
            return False
        if spec.origin is not None and not spec.origin.endswith(".py"):
            return False
        places = [spec.origin] if spec.origin else spec.submodule_search_locations or ()
        return name.partition(".")[0] == self._package or any(map(is_the_users, places))


def _drop_metrics(names: dict[str, Any]) -> None:
    """Prometheus refuses a second metric of one name."""
    for value in names.values():
        if not inspect.isclass(value) and hasattr(type(value), "collect"):
            with suppress(KeyError, TypeError):
                REGISTRY.unregister(value)


def _interrupt_blocking_code(timeout: float) -> None:
    """Fail a run that holds the event loop. Other code, such as an import, has longer."""
    seconds, end = math.ceil(min(_LONGEST_BLOCK, timeout)), time.monotonic() + timeout
    give_up_at = end

    def interrupt(number: int, frame: FrameType | None) -> None:
        signal.alarm(seconds)
        problem = f"the code holds the event loop for over {seconds} s"
        if current_run.get() is not None:
            raise Interrupted(problem, 3600)
        if time.monotonic() >= give_up_at and (place := users_place(traceback.walk_stack(frame))):
            raise ConfigError(f"cannot check the operator: {problem} ({place})")

    def beat() -> None:
        nonlocal give_up_at
        give_up_at = min(end, time.monotonic() + _LONGEST_IMPORT)
        signal.alarm(seconds)
        asyncio.get_running_loop().call_later(0.25, beat)

    signal.signal(signal.SIGALRM, interrupt)
    beat()


async def _serve(connection: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=connection, limit=_LONGEST_LINE)
    order = msgspec.json.decode(await reader.readline(), type=Order)
    sys.path += [each for each in order.path if each not in sys.path]
    load, answers = _Loader(order.target), asyncio.Queue[bytes]()

    async def listen() -> None:
        with suppress(ConnectionError):
            while line := await reader.readline():
                answers.put_nowait(line)
        os.killpg(0, signal.SIGKILL)  # The parent has gone.

    async def probe() -> Any:
        _send(writer, {"probe": True})
        return msgspec.json.decode(await answers.get())

    async def elsewhere(number: int, endless_tasks: list[str]) -> list[str]:
        again = msgspec.structs.replace(order, only_start=True, endless_tasks=endless_tasks)
        failures: list[str] = await in_new_process(
            again, order.settings.options.seed + number, None, show
        )
        return failures

    def show(text: str) -> None:
        _send(writer, {"progress": text})

    listening = asyncio.create_task(listen())
    try:
        _interrupt_blocking_code(order.settings.options.timeout)
        result: object
        if order.only_start:
            result = await _start_once(order, load)
        else:
            result = await run_check(
                order.settings, load, probe if order.has_probe else None, elsewhere, show
            )
        _send(writer, {"result": result})
    except Error as error:
        _send(writer, {"error": str(error)})
    await listening


async def _start_once(order: Order, load: Callable[[], Manager]) -> list[str]:
    async with staged(order.settings, load, None) as (stage, _):
        stage.endless_tasks |= set(order.endless_tasks)
        with masking():
            try:
                await stage.start()
                await stage.rest()
                return list(map(mask, stage.life.failures()))
            except Unsettled as error:
                return [mask(str(error))]
            finally:
                await stage.stop()


def main(descriptor: int) -> None:
    asyncio.run(_serve(socket.socket(fileno=descriptor)))
