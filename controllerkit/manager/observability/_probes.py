"""The manager's HTTP server: probes, metrics, and explanations for callers on the same host.

It is up before the caches sync and until the drain has ended, so neither fails a liveness probe.
It has a thread of its own, so a reconcile that blocks does not either.
"""

import asyncio
import concurrent.futures
import json
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import asdict
from datetime import datetime
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

from aiohttp import web

from controllerkit._http import HttpServer
from controllerkit._log import log
from controllerkit._metrics import Histogram
from controllerkit._tasks import Supervisor, deadline, finish
from controllerkit._text import describe, printable
from controllerkit.manager._loop_thread import LoopThread
from controllerkit.manager._watchdog import Watchdog
from controllerkit.manager.observability._address import parse_address
from controllerkit.manager.observability._explain import BadKey, explain, explain_busy
from controllerkit.manager.observability._explanation import Explanation
from controllerkit.manager.observability._snapshot import Snapshot

if TYPE_CHECKING:
    from controllerkit.manager.observability._metrics import Exposition

T = TypeVar("T")

WEDGED_SECONDS = 60.0
# How long a request waits for the manager's event loop. The kubelet gives a probe one second.
_LIVENESS_PATIENCE, _PATIENCE = 0.5, 8.0
_LAG_SECONDS = 0.25
_KEYS_SHOWN = 100
# Not the whole loopback range: a service mesh's sidecar passes remote calls on from 127.0.0.6.
_LOCAL_PEERS = ("127.0.0.1", "::1", "::ffff:127.0.0.1")
_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Forwarded-Proto")
_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


@asynccontextmanager
async def serving(
    snapshot: Callable[[], Snapshot], watchdog: Watchdog, address: str
) -> AsyncIterator[str]:
    """Serve inside the block, and yield the address with the port that was chosen for port 0."""
    wanted, handlers = parse_address(address), _Handlers(snapshot, watchdog)
    app = web.Application()
    for handler in (handlers.healthz, handlers.readyz, handlers.metrics, handlers.explain):
        app.router.add_get(f"/{handler.__name__}", handler)
    server = HttpServer(app, "probes and metrics", shutdown_timeout=1)
    tasks: Supervisor[str] = Supervisor()
    async with AsyncExitStack() as stack:
        thread = await stack.enter_async_context(LoopThread("probes"))
        stack.push_async_callback(lambda: finish(thread.run(server.close())))
        _, port = await finish(thread.run(server.open(*wanted)))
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
    """They run in the server's thread, and read the manager only through `_ask`."""

    def __init__(self, snapshot: Callable[[], Snapshot], watchdog: Watchdog) -> None:
        self.lag = Histogram()
        self._snapshot = snapshot
        self._watchdog = watchdog
        self._manager_loop = asyncio.get_running_loop()
        self._exposition: Exposition | None = None
        self._ailments: list[str] = []

    async def healthz(self, request: web.Request) -> web.Response:
        """While the loop is blocked, the last answer stands, until it counts as stuck."""
        if self._watchdog.stuck:
            return _verdict([self._watchdog.describe()])
        with suppress(web.HTTPServiceUnavailable):
            await self._ask(self._examine, _LIVENESS_PATIENCE - self._watchdog.blocked_for)
        return _verdict(self._ailments)

    def _examine(self, snapshot: Snapshot) -> None:
        """A restart cures neither a server that is down nor a missing kind or permission."""
        problems = []
        if snapshot.error is not None:
            problems.append(f"manager: failed: {describe(snapshot.error)}")
        for runner, _, runs in snapshot.controllers:
            if (timeout := runner.reconciler.timeout) is not None:
                before = monotonic() - timeout - WEDGED_SECONDS
                if sum(run.started < before for run in runs) >= runner.reconciler.workers:
                    problems.append(f"controller {runner.name}: every worker ignores its timeout")
        self._ailments = problems

    async def readyz(self, request: web.Request) -> web.Response:
        return _verdict((await self._ask(Snapshot.health)).problems)

    async def metrics(self, request: web.Request) -> web.Response:
        if self._exposition is None:
            from controllerkit.manager.observability._metrics import Exposition

            self._exposition = Exposition(self.lag)
        samples = await self._ask(self._exposition.collect)
        # The text for hundreds of controllers takes a while, and a user's collector may block.
        body = await asyncio.to_thread(samples.render)
        response = web.Response(body=body, headers={"Content-Type": _TEXT_FORMAT})
        if "gzip" in request.headers.get("Accept-Encoding", ""):
            response.enable_compression(web.ContentCoding.gzip)
        return response

    async def explain(self, request: web.Request) -> web.Response:
        if not _is_local(request):
            text = "/explain answers only localhost; use kubectl port-forward or kubectl exec\n"
            return web.Response(status=403, text=text)
        query = request.query

        def look(snapshot: Snapshot) -> list[Explanation]:
            if "key" in query:
                return [explain(snapshot, query["controller"], query["key"], query.get("cluster"))]
            return explain_busy(snapshot, query["controller"], query.get("cluster"), _KEYS_SHOWN)

        try:
            if "controller" not in query:
                raise ValueError("ask for /explain?controller=NAME&key=NAMESPACE/NAME")
            found = await self._ask(look)
        except ValueError as error:
            status = 422 if isinstance(error, BadKey) else 400
            return web.Response(status=status, text=f"{printable(str(error))}\n")
        if "application/json" in request.headers.get("Accept", ""):
            text = json.dumps([asdict(each) for each in found], default=datetime.isoformat)
            return web.json_response(text=text)
        text = "\n\n".join(map(str, found)) or "no key is running, failing or waiting"
        return web.Response(text=f"{text}\n")

    async def _ask(self, question: Callable[[Snapshot], T], patience: float = _PATIENCE) -> T:
        """Have the manager's event loop answer. If it does not in time, the reply is a 503."""
        answer: concurrent.futures.Future[T] = concurrent.futures.Future()

        def give_answer() -> None:
            if answer.set_running_or_notify_cancel():
                try:
                    answer.set_result(question(self._snapshot()))
                except Exception as error:
                    answer.set_exception(error)

        def overdue() -> Exception:
            return web.HTTPServiceUnavailable(text=f"{printable(self._watchdog.describe())}\n")

        self._manager_loop.call_soon_threadsafe(give_answer)
        async with deadline(patience, overdue):
            return await asyncio.wrap_future(answer)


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
