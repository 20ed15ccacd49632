"""A read-only HTTP API for a container. Rows that lack parity are served only on request."""

import asyncio
import hmac
import json
import re
import secrets
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import msgspec
from aiohttp import web

from controllerkit._log import log
from controllerkit._tasks import finish
from controllerkit._web_server import HttpServer
from controllerkit.errors import ConfigError, KindNotServed
from controllerkit.inventory._collector import Collector, identify
from controllerkit.inventory._container import Container
from controllerkit.inventory._feed import send_changes
from controllerkit.inventory._sqlite_file import InventoryError, NotMirrored
from controllerkit.inventory._where import Predicate, from_json
from controllerkit.objects import FieldSelector, Key, ListOptions, Selector

PAGE, LARGEST_PAGE = 500, 5000

_ADDRESS = re.compile(
    r"(?:\[(?P<v6>[0-9a-fA-F:.]+)\]:|(?P<host>[^\s:/\[\]]*):)?(?P<port>[0-9]{1,5})"
)
_FILTERS = ("namespace", "labelSelector", "fieldSelector", "where")


class _Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Server:
    """Serves a container's collectors while it is entered; also a Manager's runnable.

    `address` is `HOST:PORT`, or only a port for loopback. Once entered, `.url` has the port that
    was bound. Clients send `.token` as `Authorization: Bearer ...`. If none is given, the server
    makes one, and keeps it while it serves in `.token_file`, which only this user can read.
    """

    def __init__(
        self,
        container: Container,
        address: str = "127.0.0.1:8080",
        *,
        token: str | None = None,
        name: str = "inventory-api",
    ) -> None:
        if not isinstance(address, str):
            raise TypeError(f'an address is text, such as "8080", not {type(address).__name__}')
        found = _ADDRESS.fullmatch(address)
        if found is None or int(found["port"]) > 65535:
            raise ConfigError(f'cannot serve on "{address}": an address is PORT or HOST:PORT')
        self._host = found["v6"] or found["host"] or "127.0.0.1"
        self._port = int(found["port"])
        if token is not None and not re.fullmatch("[!-~]+", token):
            raise ConfigError("the token must be printable ASCII without spaces, and not empty")
        self.name = name
        self.url = ""
        self.token = token or secrets.token_urlsafe(32)
        self.token_file: Path | None = None
        self._container = container
        self._made_token = token is None
        self._files = ExitStack()
        self._server: HttpServer | None = None
        self._streams: set[asyncio.Task[Any]] = set()

    async def __aenter__(self) -> Self:
        if self._server is not None:
            raise RuntimeError(f"{self.name} is already serving")
        app = web.Application(middlewares=[self._guard])
        one = "/collectors/{collector:[^/]+}"
        for path, handler in {
            "/collectors": self._collectors,
            one: self._collector,
            one + "/parity": self._parity,
            one + "/objects/{kind:[^/]+}": self._list,
            one + "/objects/{kind:[^/]+}/{name:[^/]+}": self._get,
            one + "/count/{kind:[^/]+}": self._count,
            one + "/changes/{kind:[^/]+}": self._changes,
        }.items():
            app.router.add_get(path, handler, allow_head=False)
        server = self._server = HttpServer(
            app, "the inventory", handler_cancellation=True, shutdown_timeout=2
        )
        try:
            host, port = await server.open(self._host, self._port)
        except BaseException:
            self._server = None
            raise
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        if self._made_token:
            self._write_token()
        return self

    def _write_token(self) -> None:
        try:
            folder = self._files.enter_context(
                tempfile.TemporaryDirectory(prefix="controllerkit-", ignore_cleanup_errors=True)
            )
            (file := Path(folder, "token")).touch(0o600)
            file.write_text(self.token)
        except OSError as error:  # As in a Pod with a read-only root. `.token` still works.
            log.error("cannot store the inventory's token; give it one", error=str(error))
        else:
            self.token_file = file
            log.info("serving the inventory", url=self.url, token_file=str(file))

    async def __aexit__(self, *_: object) -> None:
        server, self._server, self.token_file = self._server, None, None
        self._files.close()
        if server is not None:
            await finish(self._close(server))

    async def _close(self, server: HttpServer) -> None:
        streams = list(self._streams)
        for stream in streams:
            stream.cancel()
        await server.close()
        if streams:
            await asyncio.wait(streams)

    @web.middleware
    async def _guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        try:
            self._admit(request)
            return await handler(request)
        except _Refusal as error:
            status, message = error.status, str(error)
        except web.HTTPException as error:
            status, message = error.status, f"{error.reason}; start at GET /collectors"
        except (KindNotServed, NotMirrored) as error:
            status, message = 404, str(error)
        except InventoryError as error:
            status, message = 503, str(error)
        except ValueError as error:
            status, message = 400, str(error)
        headers = {
            401: {"WWW-Authenticate": "Bearer"},
            405: {"Allow": "GET"},
            503: {"Retry-After": "1"},
        }
        return web.json_response({"error": message}, status=status, headers=headers.get(status))

    def _admit(self, request: web.Request) -> None:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not (
            given.isascii() and hmac.compare_digest(given, self.token)
        ):
            where = "; the server named its token_file when it started" if self._made_token else ""
            raise _Refusal(401, f"send the token as Authorization: Bearer ...{where}")

    def _find(self, request: web.Request, *parameters: str, parity: bool = True) -> Collector:
        for given in request.query:
            if given not in parameters:
                takes = ", ".join(parameters) or "none"
                raise ValueError(f'unknown parameter "{given}"; this path takes {takes}')
            if given != "orderBy" and len(request.query.getall(given)) > 1:
                raise ValueError(f'the parameter "{given}" is given twice')
        name = request.match_info["collector"]
        collectors = self._container.list()
        found = [each for each in collectors if each.name == name] or [
            each for each in collectors if identify(each.owner).uid == name
        ]
        if not found:
            raise _Refusal(404, f'there is no collector "{name}"')
        if len(found) > 1:
            raise _Refusal(409, f'several collectors are called "{name}"; use the owner\'s UID')
        if request.query.get("stale", "false") not in ("true", "false"):
            raise ValueError("stale is true or false")
        if parity and not found[0].has_parity and request.query.get("stale") != "true":
            raise _Refusal(503, f"{name} has no parity: {found[0].reason}")
        return found[0]

    async def _collectors(self, request: web.Request) -> web.Response:
        return _reply({"items": [_summary(each) for each in self._container.list()]})

    async def _collector(self, request: web.Request) -> web.Response:
        collector = self._find(request, parity=False)
        kinds = await collector.db.kinds()
        return _reply({**_summary(collector), "kinds": kinds})

    async def _parity(self, request: web.Request) -> web.Response:
        return _reply(_summary(self._find(request)))

    async def _get(self, request: web.Request) -> web.Response:
        collector = self._find(request, "namespace", "stale")
        db, before = collector.db, collector.reason
        kind, name = request.match_info["kind"], request.match_info["name"]
        key = Key(request.query["namespace"], name) if "namespace" in request.query else name
        if (body := await db._get(kind, key, msgspec.Raw)) is None:
            missing = {"error": f"there is no {kind} {key}"}
            return _rows(request, before or collector.reason, missing, status=404)
        return _rows(request, before or collector.reason, body)

    async def _list(self, request: web.Request) -> web.Response:
        collector = self._find(request, *_FILTERS, "orderBy", "limit", "continue", "stale")
        db, before = collector.db, collector.reason
        limit = request.query.get("limit", str(PAGE))
        if not re.fullmatch("[0-9]{1,9}", limit) or not 0 < int(limit) <= LARGEST_PAGE:
            raise ValueError(f"limit is a number from 1 to {LARGEST_PAGE}")
        items, version, token = await db._page(
            request.match_info["kind"],
            _options(request, limit=int(limit), continue_token=request.query.get("continue")),
            _where(request),
            request.query.getall("orderBy", []),
            msgspec.Raw,
        )
        page = {"items": items, "version": version, "continue": token}
        return _rows(request, before or collector.reason, page)

    async def _count(self, request: web.Request) -> web.Response:
        collector = self._find(request, *_FILTERS, "stale")
        db, before = collector.db, collector.reason
        count = await db.count(request.match_info["kind"], _options(request), where=_where(request))
        return _rows(request, before or collector.reason, {"count": count})

    async def _changes(self, request: web.Request) -> web.StreamResponse:
        collector = self._find(request, "stale")
        task = asyncio.current_task()
        assert task is not None
        self._streams.add(task)
        task.add_done_callback(self._streams.discard)
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        async with collector.db._changes(request.match_info["kind"], msgspec.Raw) as stream:
            transport = request.transport
            try:
                await response.prepare(request)
                await send_changes(collector, stream, response)
            except BaseException as error:
                # Closing politely would wait for a client that has stopped reading.
                if transport is not None:
                    transport.abort()
                if not isinstance(error, TimeoutError | ConnectionError):
                    raise
        return response


def _reply(body: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), content_type="application/json")


def _rows(request: web.Request, reason: str, body: object, status: int = 200) -> web.Response:
    """A reply from stored rows. `reason` is why they lack parity, if they do."""
    if request.query.get("stale") == "true" and isinstance(body, dict):
        body = {**body, "parity": not reason, "reason": reason}
    response = _reply(body)
    response.set_status(status)
    response.headers["Inventory-Parity"] = "false" if reason else "true"
    return response


def _summary(collector: Collector) -> dict[str, Any]:
    kind, uid, _ = identify(collector.owner)
    return {
        "name": collector.name,
        "owner": {"kind": kind, "uid": uid},
        "parity": collector.has_parity,
        "reason": collector.reason,
    }


def _options(request: web.Request, **paging: Any) -> ListOptions:
    get = request.query.get
    return ListOptions(
        labels=Selector.parse(get("labelSelector")),
        fields=FieldSelector.parse(get("fieldSelector")),
        **paging,
    ).replace(namespace=get("namespace") or None)


def _where(request: web.Request) -> Predicate | None:
    if "where" not in request.query:
        return None
    try:
        return from_json(json.loads(request.query["where"]))
    except (json.JSONDecodeError, RecursionError, TypeError) as error:
        raise ValueError(f"where is not valid: {error}") from None
