"""The manager's HTTP server: probes, metrics, and explanations for callers on the same host.

It is up before the caches sync and until the drain has ended, so neither fails a liveness probe.
"""

import asyncio
import json
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict
from datetime import datetime
from time import monotonic
from typing import TYPE_CHECKING

from aiohttp import web

from controllerkit._log import log
from controllerkit._metrics import Histogram
from controllerkit._tasks import Supervisor
from controllerkit._text import describe, printable
from controllerkit.errors import ConfigError
from controllerkit.manager._address import Address, parse_address
from controllerkit.manager._explain import BadKey, explain, explain_busy

if TYPE_CHECKING:
    from controllerkit.manager._exposition import Exposition
    from controllerkit.manager._manager import Manager

WEDGED_SECONDS = 60.0
_LAG_SECONDS = 0.25
_KEYS_SHOWN = 100
# Not the whole loopback range: a service mesh's sidecar passes remote calls on from 127.0.0.6.
_LOCAL_PEERS = ("127.0.0.1", "::1", "::ffff:127.0.0.1")
_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Forwarded-Proto")
_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


@asynccontextmanager
async def serving(manager: "Manager", address: str) -> AsyncIterator[None]:
    """Serve inside the block. `manager.http` gets the port that the system chose for port 0."""
    wanted, handlers = parse_address(address), _Handlers(manager)
    app = web.Application()
    for handler in (handlers.healthz, handlers.readyz, handlers.metrics, handlers.explain):
        app.router.add_get(f"/{handler.__name__}", handler)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    tasks: Supervisor[str] = Supervisor()
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(await _listen(wanted))
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener).start()
        stack.push_async_callback(tasks.close)
        tasks.spawn("event loop lag", _measure_lag(handlers.lag))
        manager.http = str(wanted._replace(port=listener.getsockname()[1]))
        if not wanted.port:
            log.info("serving probes and metrics", address=manager.http)
        yield


async def _listen(address: Address) -> socket.socket:
    """One socket, so that port 0 gives IPv4 and IPv6 the same port."""
    try:
        if not address.host and socket.has_dualstack_ipv6():
            return socket.create_server(address, family=socket.AF_INET6, dualstack_ipv6=True)
        if not address.host:
            return socket.create_server(address)
        found = await asyncio.get_running_loop().getaddrinfo(*address, type=socket.SOCK_STREAM)
        family, *_, where = min(found, key=lambda each: each[0] != socket.AF_INET)
        return socket.create_server(where, family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise ConfigError(f"cannot serve probes and metrics on {address}: {cause}") from None


async def _measure_lag(lag: Histogram) -> None:
    now = asyncio.get_running_loop().time
    while True:
        due = now() + _LAG_SECONDS
        await asyncio.sleep(_LAG_SECONDS)
        lag.observe(max(0.0, now() - due))


class _Handlers:
    def __init__(self, manager: "Manager") -> None:
        self.lag = Histogram()
        self._manager = manager
        self._exposition: Exposition | None = None

    async def healthz(self, request: web.Request) -> web.Response:
        """A restart cures neither a server that is down nor a missing kind or permission."""
        manager, problems = self._manager, []
        if manager._error is not None:
            problems.append(f"manager: failed: {describe(manager._error)}")
        for runner in manager._crew.runners():
            if (timeout := runner.reconciler.timeout) is not None:
                before = monotonic() - timeout - WEDGED_SECONDS
                if sum(run.started < before for run in runner.runs()) >= runner.reconciler.workers:
                    problems.append(f"controller {runner.name}: every worker ignores its timeout")
        return _verdict(problems)

    async def readyz(self, request: web.Request) -> web.Response:
        return _verdict(self._manager.health().problems)

    async def metrics(self, request: web.Request) -> web.Response:
        if self._exposition is None:
            from controllerkit.manager._exposition import Exposition

            self._exposition = Exposition(self._manager, self.lag)
        body = await self._exposition.render()
        response = web.Response(body=body, headers={"Content-Type": _TEXT_FORMAT})
        if "gzip" in request.headers.get("Accept-Encoding", ""):
            response.enable_compression(web.ContentCoding.gzip)
        return response

    async def explain(self, request: web.Request) -> web.Response:
        if not _is_local(request):
            text = "/explain answers only localhost; use kubectl port-forward or kubectl exec\n"
            return web.Response(status=403, text=text)
        crew, query = self._manager._crew, request.query
        try:
            if "controller" not in query:
                raise ValueError("ask for /explain?controller=NAME&key=NAMESPACE/NAME")
            if "key" in query:
                found = [explain(crew, query["controller"], query["key"])]
            else:
                found = explain_busy(crew, query["controller"], _KEYS_SHOWN)
        except ValueError as error:
            status = 422 if isinstance(error, BadKey) else 400
            return web.Response(status=status, text=f"{printable(str(error))}\n")
        if "application/json" in request.headers.get("Accept", ""):
            text = json.dumps([asdict(each) for each in found], default=datetime.isoformat)
            return web.json_response(text=text)
        text = "\n\n".join(map(str, found)) or "no key is running, failing or waiting"
        return web.Response(text=f"{text}\n")


def _verdict(problems: Sequence[str]) -> web.Response:
    text = "".join(f"{printable(problem)}\n" for problem in problems)
    return web.Response(status=503 if problems else 200, text=text or "ok\n")


def _is_local(request: web.Request) -> bool:
    """The `Host` counts too, or a web page could point a name of its own at this address."""
    if request.remote not in _LOCAL_PEERS or any(h in request.headers for h in _PROXY_HEADERS):
        return False
    host = request.headers.get("Host", "localhost")
    try:
        has_port = host.rpartition(":")[2].isdigit()
        return parse_address(host if has_port else f"{host}:80").is_loopback
    except ValueError:
        return False
