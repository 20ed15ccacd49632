"""Runs the generated APIs of kubernetes_asyncio on our connection, through the write hooks.

They keep their own conventions: a refusal is an `ApiException`, and `_preload_content=False`
returns the open response.
"""

import re
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any, cast
from urllib.parse import unquote, urlencode

import msgspec
from kubernetes_asyncio.client import ApiClient, Configuration
from kubernetes_asyncio.client.exceptions import ApiException
from kubernetes_asyncio.client.rest import RESTResponse
from kubernetes_asyncio.stream.ws_client import (
    ERROR_CHANNEL,
    STDERR_CHANNEL,
    STDOUT_CHANNEL,
    WsResponse,
)

from controllerkit._calls import must_await
from controllerkit.client.api_resource import ApiResource, PatchType, Verb, Write
from controllerkit.client.http import RESOURCE_PATH, Request, WebSocket
from controllerkit.client.partial_objects import take_mark
from controllerkit.client.raw import APPLY_TYPE, PATCH_TYPES, RawClient
from controllerkit.client.raw_json import encode_body, split_members, split_page
from controllerkit.errors import PermanentError, Unreachable
from controllerkit.objects import GVK, Key

_VERBS: dict[str, Verb] = {"POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}
_UPGRADED = ("exec", "attach", "portforward")


class Bridge(ApiClient):
    """An `ApiClient` with no session of its own."""

    call_api = must_await(ApiClient.call_api)  # Each method of a generated API returns this.

    def __init__(self, raw: RawClient) -> None:
        # The base class would open a session, and copy the process-wide default configuration.
        self.configuration = Configuration(host="")
        self.client_side_validation = self.configuration.client_side_validation
        self.default_headers = {}
        self.cookie = ""
        self.pool_threads = 1
        self._raw = raw

    async def close(self) -> None:
        """The connection belongs to the `Client`."""

    async def request(
        self,
        method: str,
        url: str,
        query_params: list[tuple[str, Any]] | None = None,
        headers: dict[str, str] | None = None,
        post_params: Any = None,
        body: Any = None,
        _preload_content: bool = True,
        _request_timeout: Any = None,
    ) -> Any:
        _check_path(method, url)
        query = dict(query_params or ())
        headers = {"Content-Type": "application/json", **(headers or {})}
        content_type = headers["Content-Type"]
        replaces = method == "PUT" or content_type == APPLY_TYPE
        if replaces and isinstance(body, dict) and take_mark(body):
            raise PermanentError(
                "this object comes from a cache that keeps only a part of it, so a generated API "
                "would erase the rest; write it with client.update or client.apply"
            )
        total, connect, read = _timeouts(_request_timeout)
        request = Request(
            method,
            f"{url}?{urlencode(query_params, doseq=True)}" if query_params else url,
            tuple(headers.items()),
            timeout=total or (connect or 0) + (read or 0) or None,
            lifetime=total,
            silence=read,
            repeatable=method == "GET",
            stream=not _preload_content,
            long_running=not _preload_content,
            bridged=True,
        )
        if body is not None:
            as_is = isinstance(body, bytes)
            request.body = body if as_is else encode_body(body, for_yaml=content_type == APPLY_TYPE)

        found = RESOURCE_PATH.fullmatch(url)
        subresource = found["subresource"] if found else None
        upgraded = subresource in _UPGRADED
        # Never retry an eviction: its 429 means that a PodDisruptionBudget forbids it.
        request.retry = subresource not in ("eviction", "proxy")
        hooks, write = self._raw.hooks, None
        if hooks is not None and found and (upgraded or method in _VERBS):
            write = await self._describe(found, method, content_type, query, body)
            request.before = partial(hooks.before_write, write)
        if upgraded:
            if "sec-websocket-protocol" not in map(str.lower, headers):
                request.headers += (("Sec-WebSocket-Protocol", "v4.channel.k8s.io"),)
            if _preload_content:
                return await _output(await self._upgrade(request))
            return self._native_websocket(request)

        sending = self._raw.send(request)
        if subresource == "proxy":
            write = None  # It is fenced, but stores nothing.
        reply = await (sending if write is None else self._raw.outcome(write, request, sending))
        response = cast(Any, reply.native)
        if reply.status >= 300:
            raise ApiException(http_resp=cast(Any, RESTResponse(response, reply.body)))
        if hooks is not None and write is not None and not write.dry_run:
            try:
                data = reply.body if _preload_content else await response.read()
            except BaseException:
                hooks.after_failure(write, True)
                raise
            for each in _one_for_each_object(write, data):
                await hooks.after_write(each, data)
        if _preload_content:
            return RESTResponse(response, reply.body)
        return response

    async def _describe(
        self, path: re.Match[str], method: str, content_type: str, query: dict[str, Any], body: Any
    ) -> Write:
        group, version, plural = path["group"] or "", path["version"], path["plural"]
        resource = await self._raw.discover(lambda known: known.by_plural(group, version, plural))
        fields = body if isinstance(body, dict) else {}
        name = unquote(path["name"] or "") or (fields.get("metadata") or {}).get("name") or ""
        patch_type = next((k for k, v in PATCH_TYPES.items() if v == content_type), None)
        return Write(
            "apply" if content_type == APPLY_TYPE else _VERBS.get(method, "create"),
            resource or ApiResource(GVK(group, version, ""), plural, bool(path["namespace"])),
            Key(unquote(path["namespace"] or ""), name),
            body if isinstance(body, dict | list) else None,
            path["subresource"],
            cast(PatchType | None, patch_type),
            bool(query.get("force")),
            bool(query.get("dryRun") or (method == "DELETE" and fields.get("dryRun"))),
            query.get("fieldManager"),
        )

    async def _upgrade(self, request: Request) -> WebSocket:
        request.upgrade, request.repeatable, request.stream = True, False, False
        reply = await self._raw.send(request)
        if (socket := reply.socket) is None:
            error = ApiException(status=reply.status, reason="the server refused the WebSocket")
            cast(Any, error).body = b""  # The base class decodes it.
            raise error
        return socket

    @asynccontextmanager
    async def _native_websocket(self, request: Request) -> AsyncIterator[object]:
        async with aclosing(await self._upgrade(request)) as socket:
            yield socket.native


def _check_path(method: str, path: str) -> None:
    """Refuse a name that is empty or has a slash, which would address another resource."""
    ours = path.partition("/proxy/")[0] if _is_proxied(path) else path
    if (
        not path.startswith("/")
        or {".", ".."} & set(unquote(path).split("/"))
        or "%2F" in ours
        or "//" in ours
        or (ours.endswith("/") and method != "GET")
    ):
        raise ValueError(f"a name in {path!r} is empty, only dots, or has a slash")


def _is_proxied(path: str) -> bool:
    found = RESOURCE_PATH.fullmatch(path)
    return found is not None and found["subresource"] == "proxy"


def _one_for_each_object(write: Write, reply: bytes) -> list[Write]:
    """Split the delete of a collection into one write for each object, as `after_write` needs."""
    if write.key.name or write.verb == "create":
        return [write]
    items = split_page(reply).items if b'"items"' in reply else []
    found = (split_members(item["metadata"]) for item in items)
    names = ([msgspec.json.decode(each.get(part, b'""')) for part in Key._fields] for each in found)
    return [msgspec.structs.replace(write, key=Key(*name)) for name in names]


def _timeouts(given: Any) -> tuple[float | None, float | None, float | None]:
    """The seconds in all, to connect and between reads, from any form of `_request_timeout`."""
    if isinstance(given, tuple):
        return None, given[0], given[1]
    if hasattr(given, "sock_read"):
        return given.total, given.connect, given.sock_read
    return given or None, None, None


async def _output(socket: WebSocket) -> WsResponse:
    """Collect standard output and error. A frame may end in the middle of a character."""
    output, ended = bytearray(), False
    try:
        while (frame := await socket.receive()) is not None:
            if frame and frame[0] in (STDOUT_CHANNEL, STDERR_CHANNEL):
                output += frame[1:]
            ended = ended or (len(frame) > 1 and frame[0] == ERROR_CHANNEL)
    except Unreachable:
        if not ended:
            raise Unreachable("the connection was cut before the command ended") from None
    finally:
        await socket.aclose()
    return WsResponse(200, output.decode(errors="replace").encode())
