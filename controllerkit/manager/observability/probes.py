"""The manager's HTTP servers: probes, metrics, and explanations for callers on the same host.

They are up before the caches sync and until the drain has ended, so neither fails a liveness probe.
They have a thread of their own, so a reconcile that blocks does not either.
"""

import asyncio
import concurrent.futures
import gzip
import json
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import asdict
from datetime import datetime
from http import HTTPStatus
from ssl import SSLContext
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

from controllerkit._log import log
from controllerkit._measurements import Histogram
from controllerkit._tasks import Supervisor, deadline, finish
from controllerkit._text import describe, printable
from controllerkit.client import Client
from controllerkit.manager.loop_thread import LoopThread
from controllerkit.manager.observability.address import parse_address
from controllerkit.manager.observability.authorization import Access
from controllerkit.manager.observability.explain import BadKey, explain, explain_busy
from controllerkit.manager.observability.explanation import Explanation
from controllerkit.manager.observability.probe_server import Handler, Request, Response, Server
from controllerkit.manager.observability.self_signed import self_signed_context
from controllerkit.manager.observability.snapshot import Snapshot
from controllerkit.manager.watchdog import Watchdog

if TYPE_CHECKING:
    from controllerkit.manager.observability.metrics import Exposition

T = TypeVar("T")

WEDGED_SECONDS = 60.0
# How long a request waits for the manager's event loop. The kubelet gives a probe one second.
_LIVENESS_TIMEOUT, _TIMEOUT = 0.5, 8.0
_LAG_SECONDS = 0.25
_KEYS_SHOWN = 100
# Not the whole loopback range: a service mesh's sidecar passes remote calls on from 127.0.0.6.
_LOCAL_PEERS = ("127.0.0.1", "::1", "::ffff:127.0.0.1")
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-proto")
_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_REFUSALS = {
    each.status: each
    for each in (
        Response("send a token of this cluster\n", 401, headers=(("WWW-Authenticate", "Bearer"),)),
        Response("this needs `get` on the nonResourceURL /metrics\n", 403),
        Response("too many new tokens\n", 429, headers=(("Retry-After", "1"),)),
        Response("the cluster did not say who may read the metrics\n", 503),
    )
}


@asynccontextmanager
async def serving(
    snapshot: Callable[[], Snapshot],
    watchdog: Watchdog,
    client: Client,
    http: str | None,
    metrics: str | None,
) -> AsyncIterator[tuple[str | None, str | None]]:
    """Serve inside the block, and yield both addresses with the ports chosen for port 0."""
    handlers = Handlers(snapshot, watchdog, access := Access(client), asyncio.get_running_loop())
    tasks: Supervisor[str] = Supervisor()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(access.close)
        thread = await stack.enter_async_context(LoopThread("probes"))

        async def serve(
            address: str, routes: Mapping[str, Handler], what: str, tls: SSLContext | None = None
        ) -> str:
            wanted, server = parse_address(address), Server(routes, what, tls)
            stack.push_async_callback(lambda: finish(thread.run(server.close())))
            address = str(wanted._replace(port=await thread.run(server.open(*wanted))))
            if not wanted.port:
                log.info(f"serving {what}", address=address)
            return address

        routes = handlers.routes(with_metrics=metrics is None)
        if metrics is not None:
            protected = {"/metrics": _route(handlers.protected_metrics)}
            metrics = await serve(metrics, protected, "metrics", self_signed_context())
        if http is not None:
            http = await serve(http, routes, "probes" if metrics else "probes and metrics")
        stack.push_async_callback(tasks.close)
        tasks.spawn("event loop lag", measure_lag(handlers.lag))
        yield http, metrics


async def measure_lag(lag: Histogram) -> None:
    now = asyncio.get_running_loop().time
    while True:
        due = now() + _LAG_SECONDS
        await asyncio.sleep(_LAG_SECONDS)
        lag.observe(max(0.0, now() - due))


class _Blocked(Exception):
    """The manager's event loop did not answer in time."""


def _route(handler: Handler) -> Handler:
    """Answers 503 if the loop is blocked. The reasons for a 503 may name objects and source files,
    so only localhost is told them."""

    async def answer(request: Request) -> Response:
        try:
            response = await handler(request)
        except _Blocked as error:
            response = _verdict([str(error)])
        if response.status == 503 and not _is_local(request):
            return _verdict(["failing; only localhost is told why, so use kubectl port-forward"])
        return response

    return answer


class Handlers:
    """The handlers run in the server's thread, and read the manager only through `_ask`."""

    def __init__(
        self,
        snapshot: Callable[[], Snapshot],
        watchdog: Watchdog,
        access: Access,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self.lag = Histogram()
        self._access = access
        self._snapshot = snapshot
        self._watchdog = watchdog
        self._manager_loop = loop
        self._exposition: Exposition | None = None
        self._problems: list[str] = []

    def routes(self, *, with_metrics: bool) -> dict[str, Handler]:
        """What is served without a token."""
        plain = [self.healthz, self.readyz, self.explain, *([self.metrics] if with_metrics else [])]
        return {f"/{handler.__name__}": _route(handler) for handler in plain}

    async def healthz(self, request: Request) -> Response:
        """While the loop is blocked, repeat the last answer, until the loop counts as stuck."""
        if self._watchdog.stuck:
            return _verdict([self._watchdog.describe()])
        with suppress(_Blocked):
            await self._ask(self._examine, _LIVENESS_TIMEOUT - self._watchdog.blocked_for)
        return _verdict(self._problems)

    def _examine(self, snapshot: Snapshot) -> None:
        """Find the problems that a restart would cure. An outage or a refusal is not one."""
        problems = []
        if snapshot.error is not None:
            problems.append(f"manager: failed: {describe(snapshot.error)}")
        for runner, _, runs in snapshot.controllers:
            if (timeout := runner.reconciler.timeout) is not None:
                before = monotonic() - timeout - WEDGED_SECONDS
                if sum(run.started < before for run in runs) >= runner.reconciler.workers:
                    problems.append(f"controller {runner.name}: every worker ignores its timeout")
        self._problems = problems

    async def readyz(self, request: Request) -> Response:
        return _verdict((await self._ask(Snapshot.health)).problems)

    async def metrics(self, request: Request) -> Response:
        if self._exposition is None:
            from controllerkit.manager.observability.metrics import Exposition

            self._exposition = Exposition(self.lag)
        samples = await self._ask(self._exposition.collect)
        # The text for hundreds of controllers takes a while, and a user's collector may block.
        body = await asyncio.to_thread(samples.render)
        if "gzip" not in request.headers.get("accept-encoding", ""):
            return Response(body, content_type=_TEXT_FORMAT)
        body = await asyncio.to_thread(gzip.compress, body, 6)
        return Response(body, content_type=_TEXT_FORMAT, headers=(("Content-Encoding", "gzip"),))

    async def protected_metrics(self, request: Request) -> Response:
        header = request.headers.get("authorization", "")
        check = self._access.check(header, request.peer)
        async with deadline(_TIMEOUT, self._overdue):
            future = asyncio.run_coroutine_threadsafe(check, self._manager_loop)
            status = await asyncio.wrap_future(future)
        if status is HTTPStatus.OK:
            return await self.metrics(request)
        return _REFUSALS[status]

    async def explain(self, request: Request) -> Response:
        if not _is_local(request):
            text = "/explain answers only localhost; use kubectl port-forward or kubectl exec\n"
            return Response(text, 403)
        query = request.query

        def look(snapshot: Snapshot) -> list[Explanation]:
            if "key" in query:
                return [explain(snapshot, query["controller"], query["key"], query.get("cluster"))]
            return explain_busy(snapshot, query["controller"], query.get("cluster"), _KEYS_SHOWN)

        try:
            if "controller" not in query:
                raise ValueError("ask for /explain?controller=NAME&key=NAMESPACE/NAME")
            # If the loop has long been blocked, that is the explanation.
            found = await self._ask(look, max(_TIMEOUT / 4, _TIMEOUT - self._watchdog.blocked_for))
        except ValueError as error:
            status = 422 if isinstance(error, BadKey) else 400
            return Response(f"{printable(str(error))}\n", status)
        if "application/json" in request.headers.get("accept", ""):
            text = json.dumps([asdict(each) for each in found], default=datetime.isoformat)
            return Response(text, content_type="application/json; charset=utf-8")
        text = "\n\n".join(map(str, found)) or "no key is running, failing or waiting"
        return Response(f"{text}\n")

    async def _ask(self, question: Callable[[Snapshot], T], timeout: float = _TIMEOUT) -> T:
        """Have the manager's event loop answer. Raises `_Blocked` if it does not in time."""
        answer: concurrent.futures.Future[T] = concurrent.futures.Future()

        def give_answer() -> None:
            if answer.set_running_or_notify_cancel():
                try:
                    answer.set_result(question(self._snapshot()))
                except Exception as error:
                    answer.set_exception(error)

        self._manager_loop.call_soon_threadsafe(give_answer)
        async with deadline(timeout, self._overdue):
            return await asyncio.wrap_future(answer)

    def _overdue(self) -> Exception:
        return _Blocked(self._watchdog.describe())


def _verdict(problems: Sequence[str]) -> Response:
    text = "".join(f"{printable(problem)}\n" for problem in problems)
    return Response(text or "ok\n", 503 if problems else 200)


def _is_local(request: Request) -> bool:
    """The `Host` counts too, or a web page could point a name of its own at this address."""
    if request.peer not in _LOCAL_PEERS or any(h in request.headers for h in _PROXY_HEADERS):
        return False
    host = request.headers.get("host", "localhost")
    try:
        has_port = host.rpartition(":")[2].isdigit()
        return parse_address(host if has_port else f"{host}:80").is_loopback
    except ValueError:
        return False
