"""The manager's HTTP server: probes, metrics, and explanations for callers on the same host.

It is up before the caches sync and until the drain has ended, so neither fails a liveness probe.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict
from datetime import datetime
from time import monotonic
from typing import TYPE_CHECKING

from aiohttp import web

from controllerkit._http import HttpServer
from controllerkit._log import log
from controllerkit._metrics import Histogram
from controllerkit._tasks import Supervisor
from controllerkit._text import describe, printable
from controllerkit.manager.observability._address import parse_address
from controllerkit.manager.observability._explain import BadKey, explain, explain_busy
from controllerkit.manager.observability._snapshot import Snapshot

if TYPE_CHECKING:
    from controllerkit.manager.observability._metrics import Exposition

WEDGED_SECONDS = 60.0
_LAG_SECONDS = 0.25
_KEYS_SHOWN = 100
# Not the whole loopback range: a service mesh's sidecar passes remote calls on from 127.0.0.6.
_LOCAL_PEERS = ("127.0.0.1", "::1", "::ffff:127.0.0.1")
_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Forwarded-Proto")
_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


@asynccontextmanager
async def serving(snapshot: Callable[[], Snapshot], address: str) -> AsyncIterator[str]:
    """Serve inside the block, and yield the address with the port that was chosen for port 0."""
    wanted, handlers = parse_address(address), _Handlers(snapshot)
    app = web.Application()
    for handler in (handlers.healthz, handlers.readyz, handlers.metrics, handlers.explain):
        app.router.add_get(f"/{handler.__name__}", handler)
    server = HttpServer(app, "probes and metrics", shutdown_timeout=1)
    tasks: Supervisor[str] = Supervisor()
    async with AsyncExitStack() as stack:
        _, port = await server.open(*wanted)
        stack.push_async_callback(server.close)
        stack.push_async_callback(tasks.close)
        tasks.spawn("event loop lag", _measure_lag(handlers.lag))
        address = str(wanted._replace(port=port))
        if not wanted.port:
            log.info("serving probes and metrics", address=address)
        yield address


async def _measure_lag(lag: Histogram) -> None:
    now = asyncio.get_running_loop().time
    while True:
        due = now() + _LAG_SECONDS
        await asyncio.sleep(_LAG_SECONDS)
        lag.observe(max(0.0, now() - due))


class _Handlers:
    def __init__(self, snapshot: Callable[[], Snapshot]) -> None:
        self.lag = Histogram()
        self._snapshot = snapshot
        self._exposition: Exposition | None = None

    async def healthz(self, request: web.Request) -> web.Response:
        """A restart cures neither a server that is down nor a missing kind or permission."""
        snapshot, problems = self._snapshot(), []
        if snapshot.error is not None:
            problems.append(f"manager: failed: {describe(snapshot.error)}")
        for runner, _, runs in snapshot.controllers:
            if (timeout := runner.reconciler.timeout) is not None:
                before = monotonic() - timeout - WEDGED_SECONDS
                if sum(run.started < before for run in runs) >= runner.reconciler.workers:
                    problems.append(f"controller {runner.name}: every worker ignores its timeout")
        return _verdict(problems)

    async def readyz(self, request: web.Request) -> web.Response:
        return _verdict(self._snapshot().health().problems)

    async def metrics(self, request: web.Request) -> web.Response:
        if self._exposition is None:
            from controllerkit.manager.observability._metrics import Exposition

            self._exposition = Exposition(self.lag)
        body = await self._exposition.render(self._snapshot())
        response = web.Response(body=body, headers={"Content-Type": _TEXT_FORMAT})
        if "gzip" in request.headers.get("Accept-Encoding", ""):
            response.enable_compression(web.ContentCoding.gzip)
        return response

    async def explain(self, request: web.Request) -> web.Response:
        if not _is_local(request):
            text = "/explain answers only localhost; use kubectl port-forward or kubectl exec\n"
            return web.Response(status=403, text=text)
        snapshot, query = self._snapshot(), request.query
        try:
            if "controller" not in query:
                raise ValueError("ask for /explain?controller=NAME&key=NAMESPACE/NAME")
            if "key" in query:
                found = [explain(snapshot, query["controller"], query["key"])]
            else:
                found = explain_busy(snapshot, query["controller"], _KEYS_SHOWN)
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
