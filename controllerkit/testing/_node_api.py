"""The stand-in kubelet's own API, to which the API server passes `exec` and requests for logs.

It listens on loopback and answers from a test's handlers. It never runs a command.
"""

import asyncio
import json
import tempfile
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

from aiohttp import web

from controllerkit._tasks import Supervisor, call
from controllerkit._text import describe
from controllerkit._web_server import HttpServer
from controllerkit.client import Client, ExecResult
from controllerkit.errors import Error
from controllerkit.objects import Key
from controllerkit.testing import _spdy

T = TypeVar("T")
_Line = tuple[datetime, str]
_Stamped = Iterable[_Line] | AsyncIterable[_Line]
Lines = Iterable[str] | AsyncIterable[str]
ExecHandler = Callable[[Key, str, list[str], bytes], ExecResult | Awaitable[ExecResult]]
LogHandler = Callable[[Key, str, bool], Lines | Awaitable[Lines]]

# In the order in which the API server opens them, with the parameter that asks for each.
_STREAMS = {"stdin": "input", "stdout": "output", "stderr": "error"}
_CHANNELS = {"stdout": b"\1", "stderr": b"\2", "status": b"\3"}
_MESSAGE_BYTES = 2**15


@asynccontextmanager
async def serving(
    client: Client, node: str, on_exec: ExecHandler | None, on_logs: LogHandler | None
) -> AsyncIterator[None]:
    """Serve as `node` inside the block. Leaving raises the first exception of a handler."""
    # Importing the test kit must work without its extra, which brings cryptography.
    from controllerkit.testing._users import Credentials

    handlers, app = _Handlers(client, on_exec, on_logs), web.Application()
    app.router.add_route("*", "/exec/{namespace}/{pod}/{container}", handlers.exec)
    app.router.add_get("/containerLogs/{namespace}/{pod}/{container}", handlers.logs)
    # The API server checks a kubelet's certificate only if it was given an authority for them.
    with tempfile.TemporaryDirectory() as folder:
        tls = Credentials(Path(folder)).server_tls()
    server = HttpServer(
        app, "exec and logs", handler_cancellation=True, shutdown_timeout=0.1, max_line_size=2**20
    )
    host, port = await server.open("127.0.0.1", 0, tls)

    async def publish(addresses: list[dict[str, str]]) -> None:
        status = {"addresses": addresses, "daemonEndpoints": {"kubeletEndpoint": {"Port": port}}}
        await client.patch("v1/Node", node, {"status": status}, subresource="status")

    try:
        await publish([{"type": "InternalIP", "address": host}])
        yield
    finally:
        await server.close()
        # The Node stays, and must not lead to whichever program gets the port next.
        with suppress(Error):
            await publish([])
    if handlers.error is not None:
        raise handlers.error


class _Handlers:
    def __init__(
        self, client: Client, on_exec: ExecHandler | None, on_logs: LogHandler | None
    ) -> None:
        self.error: Exception | None = None
        self._on_exec = on_exec
        self._on_logs = on_logs
        self._client = client
        self._seen: dict[tuple[Key, str], list[_Line]] = {}
        self._previous: dict[tuple[Key, str], list[_Line]] = {}

    async def exec(self, request: web.Request) -> web.StreamResponse:
        asked = [name for name, flag in _STREAMS.items() if request.query.get(flag) == "1"]
        over_spdy = request.headers.get("Upgrade", "").startswith("SPDY")
        if request.query.get("tty") == "1" or ("stdin" in asked and not over_spdy):
            text = "the stand-in kubelet has no terminal, and takes input only from `client.exec`"
            return web.Response(status=400, text=text)
        if not over_spdy:
            return await self._exec_over_websocket(request, asked)
        assert request.transport is not None
        tasks: Supervisor[str] = Supervisor()
        with suppress(asyncio.IncompleteReadError):
            async with _spdy.upgraded(request.transport) as session:
                stdin = await session.accept(["status", *asked])
                closed = tasks.spawn("pings", session.wait_closed())
                try:
                    for name, data in (await self._run(request, stdin)).items():
                        session.finish(name, data)
                    await asyncio.wait([closed])
                finally:
                    await tasks.close()
        return web.Response()

    async def _exec_over_websocket(
        self, request: web.Request, asked: list[str]
    ) -> web.WebSocketResponse:
        """The API server passes version 4 on as it is. kubernetes_asyncio speaks that one."""
        socket = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
        await socket.prepare(request)
        with suppress(ConnectionError):
            for name, data in (await self._run(request, b"")).items():
                for at in range(0, len(data) if name in (*asked, "status") else 0, _MESSAGE_BYTES):
                    await socket.send_bytes(_CHANNELS[name] + data[at : at + _MESSAGE_BYTES])
        return socket

    async def _run(self, request: web.Request, stdin: bytes) -> dict[str, bytes]:
        """What each stream carries."""
        status: dict[str, Any] = {"status": "Success"}
        result = ExecResult()
        try:
            if self._on_exec is None:
                raise RuntimeError("this Kubelet was given no on_exec handler")
            argv = request.query.getall("command", [])
            result = _checked(await call(self._on_exec, *_container(request), argv, stdin))
        except Exception as error:
            status = {"status": "Failure", "message": self._failed(error)}
        if result.exit_code:
            causes = [{"reason": "ExitCode", "message": str(result.exit_code)}]
            status = {
                "status": "Failure",
                "reason": "NonZeroExitCode",
                "details": {"causes": causes},
            }
        return {
            "stdout": result.stdout,
            "stderr": result.stderr,
            "status": json.dumps(status).encode(),
        }

    async def logs(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/plain"})
        query, container = request.query, _container(request)
        follow = query.get("follow") == "true"
        try:
            if query.get("previous") == "true" and container in self._previous:
                lines: _Stamped = self._previous[container]
            else:
                lines = await self._lines(container, follow)
            if "tailLines" in query and not isinstance(lines, AsyncIterable):
                lines = deque(lines, int(query["tailLines"]))
            await response.prepare(request)
            since = _since(query)
            async for when, line in _each(lines):
                if when >= since:
                    stamp = f"{when:%Y-%m-%dT%H:%M:%S.%f}000Z " * (
                        query.get("timestamps") == "true"
                    )
                    await response.write(f"{stamp}{line}\n".encode())
            if follow and query.get("previous") != "true":
                self._previous[container] = self._seen.pop(container, [])
                await self._restart(*container)
        except Exception as error:
            if request.transport is None or request.transport.is_closing():
                return response  # The reader has left.
            text = self._failed(error)
            if not response.prepared:
                return web.Response(status=500, text=text)
            await self._restart(*container)
        return response

    async def _lines(self, container: tuple[Key, str], follow: bool) -> _Stamped:
        if self._on_logs is None:
            raise RuntimeError("this Kubelet was given no on_logs handler")
        lines: Lines = await call(self._on_logs, *container, follow)
        if isinstance(lines, str | bytes):
            raise TypeError("on_logs must return lines, not one text; try .splitlines()")
        stamped = _stamped(lines, self._seen.setdefault(container, []))
        is_live = follow and isinstance(lines, AsyncIterable)
        return stamped if is_live else [each async for each in stamped]

    async def _restart(self, pod: Key, name: str) -> None:
        """A followed log ends only with its container, so a reader must see that one has ended."""
        with suppress(Error):
            status = (await self._client.get("v1/Pod", pod) or {}).get("status", {})
            for field in ("containerStatuses", "initContainerStatuses"):
                for at, each in enumerate(status.get(field, ())):
                    if each["name"] == name:
                        path, count = f"/status/{field}/{at}/restartCount", each["restartCount"] + 1
                        step = {"op": "add", "path": path, "value": count}
                        await self._client.patch("v1/Pod", pod, [step], "json", "status")

    def _failed(self, error: Exception) -> str:
        self.error = self.error or error
        return describe(error)


def _container(request: web.Request) -> tuple[Key, str]:
    names = request.match_info
    return Key(names["namespace"], names["pod"]), names["container"]


def _checked(result: object) -> ExecResult:
    match result:
        case ExecResult(exit_code=int(code), stdout=bytes(), stderr=bytes()) if 0 <= code < 256:
            return result
    raise TypeError("on_exec must return a ck.ExecResult with a code from 0 to 255, and bytes")


async def _each(items: Iterable[T] | AsyncIterable[T]) -> AsyncIterator[T]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item


async def _stamped(lines: Lines, seen: list[_Line]) -> AsyncIterator[_Line]:
    """A line that a handler gives again, at the same place, keeps its first time."""
    at = 0
    async for text in _each(lines):
        for line in text.removesuffix("\n").split("\n"):
            if at >= len(seen) or seen[at][1] != line:
                seen[at:] = [(datetime.now(UTC), line)]
            yield seen[min(at, len(seen) - 1)]
            at += 1


def _since(query: Mapping[str, str]) -> datetime:
    if "sinceSeconds" in query:
        return datetime.now(UTC) - timedelta(seconds=int(query["sinceSeconds"]))
    return datetime.fromisoformat(query.get("sinceTime", "0001-01-01T00:00:00Z"))
