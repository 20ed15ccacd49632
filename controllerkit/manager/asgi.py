"""The probes, the metrics and `/explain` as an ASGI application, by the rules of `http=`."""

from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl

from controllerkit.manager.inside import snapshot_of
from controllerkit.manager.observability.authorization import Access
from controllerkit.manager.observability.probe_server import Handler, Request, Response, dispatch
from controllerkit.manager.observability.probes import Handlers, measure_lag
from controllerkit.manager.observability.snapshot import ManagerPhase, Snapshot

if TYPE_CHECKING:
    from controllerkit.manager.manager import Manager

Message = MutableMapping[str, Any]
_LAG = "event loop lag"


class ProbesApp:
    """It may be made before the manager starts, and may run on another event loop."""

    def __init__(self, manager: "Manager") -> None:
        self._manager = manager
        self._handlers: Handlers | None = None

    async def __call__(
        self,
        scope: Message,
        receive: Callable[[], Awaitable[Message]],
        send: Callable[[Message], Awaitable[None]],
    ) -> None:
        if scope["type"] == "lifespan":
            for stage in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{stage}.complete"})
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            body, status, content_type, others = await self._answer(scope)
            data = body.encode(errors="replace") if isinstance(body, str) else body
            named = [("content-type", content_type), ("content-length", str(len(data))), *others]
            headers = [(name.lower().encode(), value.encode()) for name, value in named]
            await send({"type": "http.response.start", "status": status, "headers": headers})
            data = b"" if scope["method"] == "HEAD" else data
            await send({"type": "http.response.body", "body": data})

    async def _answer(self, scope: Message) -> Response:
        if (routes := self._routes()) is None:
            return Response("the manager is not running\n", 503)
        request = Request(
            dict(parse_qsl(scope["query_string"].decode("latin-1"), keep_blank_values=True)),
            {k.decode("latin-1").lower(): v.decode("latin-1") for k, v in scope["headers"]},
            (scope.get("client") or ("",))[0],
        )
        # Some routers take the mount's prefix off the path, and others leave it on.
        path = scope["path"]
        path = path if path in routes else path.removeprefix(scope.get("root_path", ""))
        return await dispatch(routes, scope["method"], path, request)

    def _routes(self) -> Mapping[str, Handler] | None:
        manager = self._manager
        if manager._loop is None or manager._phase is ManagerPhase.STOPPED:
            return None
        if self._handlers is None:
            access = Access(manager.client)
            self._handlers = Handlers(self._snapshot, manager._watchdog, access, manager._loop)
        # Metrics that `metrics=` protects are served only there.
        return self._handlers.routes(with_metrics=manager.metrics is None)

    def _snapshot(self) -> Snapshot:
        """This runs on the manager's loop, whose lag is measured from the first request on."""
        manager = self._manager
        if (
            self._handlers
            and manager._phase is ManagerPhase.RUNNING
            and _LAG not in manager._background
        ):
            manager._background.spawn(_LAG, measure_lag(self._handlers.lag))
        return snapshot_of(manager)
