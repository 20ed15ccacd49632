"""A client that has no server. The real one's code runs down to the request, which a store answers.

A call that needs a real server is refused. The refusal is also recorded and raised by `rehearse`,
so a reconcile that catches it cannot hide it.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any, NoReturn, Self

import msgspec

from controllerkit._json import Json
from controllerkit.client import (
    ApiResource,
    Client,
    ListReply,
    RawClient,
    RawPage,
    Write,
    split_members,
)
from controllerkit.client.config import Config, Credentials
from controllerkit.client.http import Reply, Request, Stream
from controllerkit.errors import ApiError
from controllerkit.objects import GVK, Key, Kind, ListOptions
from controllerkit.testing import _requests
from controllerkit.testing._proxy_http1 import Head
from controllerkit.testing._rehearsal.known_kinds import Kinds
from controllerkit.testing._rehearsal.memory_store import Change, Store

_HOW = {
    "application/apply-patch+yaml": "apply",
    "application/merge-patch+json": "merge",
    "application/strategic-merge-patch+json": "merge",
    "application/json-patch+json": "json",
}


class Backend:
    """`refusal` is the first thing that the rehearsal could not stand in for."""

    def __init__(self, kinds: Kinds, store: Store) -> None:
        self.kinds = kinds
        self.store = store
        self.refusal: NotImplementedError | None = None

    def refuse(self, what: str) -> NoReturn:
        error = NotImplementedError(
            f"rehearse cannot stand in for {what}; test this on a control plane"
        )
        self.refusal = self.refusal or error
        raise error

    def answer(self, request: _requests.Request) -> Json:
        resource = self.kinds.at(request.group, request.resource)
        if resource is not None and request.group in _requests.REVIEW_GROUPS:
            self.refuse(f"a {resource.gvk.kind}")
        of_one = request.name or request.verb == "create"
        if resource is None or not of_one or request.subresource not in ("", "status"):
            self.refuse(f"{request.method} {request.path}")
        version = "/".join(request.path.split("/")[2 : 4 if request.group else 3])
        store, key = self.store, Key(request.namespace, request.name)
        dry_run, content_type = "dryRun" in request.query, request.headers.get("content-type", "")
        if request.verb == "get":
            return self._in_version(version, store.get(resource, key))
        if request.verb == "delete":
            return store.delete(resource, key, request.body or {}, dry_run)
        if "strategic" in content_type and _needs_schema(request.body):
            self.refuse("a strategic merge patch of a list, which takes the kind's schema")
        how, manager = _HOW.get(content_type, request.verb), request.query["fieldManager"]
        force = request.query.get("force") == "true"
        change = Change(how, request.body, manager, bool(request.subresource), dry_run, force)
        return self._in_version(version, store.write(resource, key, change))

    def page(self, resource: ApiResource, options: ListOptions, metadata_only: bool) -> Json:
        """All that matches, whatever the limit."""
        found = self.store.select(resource, options)
        items = [self._in_version(resource.gvk.api_version, obj) for obj in found]
        if metadata_only:
            items = [{"metadata": obj["metadata"]} for obj in items]
        return {"metadata": {"resourceVersion": self.store.version}, "items": items}

    def _in_version(self, version: str, obj: Json) -> Json:
        if obj["apiVersion"] != version:
            self.refuse(f"converting a {obj['kind']} from {obj['apiVersion']} to {version}")
        return obj


def _needs_schema(patch: Any) -> bool:
    """Whether a strategic merge patch may differ from a plain one."""
    if isinstance(patch, dict):
        return any(name.startswith("$") or _needs_schema(inner) for name, inner in patch.items())
    return isinstance(patch, list)


class RehearsalClient(Client):
    raw: "_Raw"

    def __init__(self, backend: Backend, namespace: str) -> None:
        super().__init__()
        # Clients of one server share what they know of its versions, so each gets its own name.
        config = Config(f"http://{secrets.token_hex(8)}.invalid", Credentials(), namespace)
        self.raw.session.redirect(lambda: config)
        self.raw = _Raw(self.raw, backend)

    def view(self, **keywords: Any) -> Self:
        view = super().view(**keywords)
        view.raw = _Raw(view.raw, self.raw.backend)
        return view

    async def resolve(self, kind: Kind, *, refresh: bool = False) -> ApiResource:
        return self.raw.backend.kinds.resolve(kind)

    async def kinds(self, group: str = "*", verbs: Iterable[str] = ()) -> list[GVK]:
        self.raw.backend.refuse("client.kinds")

    async def exec(self, *args: Any, **keywords: Any) -> NoReturn:
        self.raw.backend.refuse("client.exec")

    def logs(self, *args: Any, **keywords: Any) -> NoReturn:
        self.raw.backend.refuse("client.logs")

    def watch(self, *args: Any, **keywords: Any) -> NoReturn:
        self.raw.backend.refuse("client.watch")

    def api(self, api_class: Any) -> NoReturn:
        self.raw.backend.refuse("client.api")


class _Raw(RawClient):
    def __init__(self, like: RawClient, backend: Backend) -> None:
        super().__init__(like.session, like.field_manager, like.hooks, like.priority)
        self.backend = backend

    def discover(self, ask: Any) -> NoReturn:
        """No refusal is recorded: only a set's search asks, and then goes by the record alone."""
        raise NotImplementedError("a rehearsal has no discovery")

    @asynccontextmanager
    async def watch(self, *args: Any, **keywords: Any) -> AsyncIterator[Any]:
        """A watch with no events. Caches learn of the run's writes from their replies."""
        yield _Silence()

    async def open_list(
        self, resource: ApiResource, options: ListOptions, *, metadata_only: bool = False
    ) -> ListReply:
        """Every cache starts with a list, so for speed this skips building and parsing a URL."""
        page = self.backend.page(resource, options, metadata_only)
        return ListReply(Stream(_Body(msgspec.json.encode(page))), f"list {resource}")

    async def list(
        self, resource: ApiResource, options: ListOptions, *, metadata_only: bool = False
    ) -> RawPage:
        page = self.backend.page(resource, options, metadata_only)
        items = [split_members(msgspec.json.encode(item)) for item in page["items"]]
        return RawPage(items, page["metadata"]["resourceVersion"], None)

    async def send(self, request: Request, write: Write | None = None) -> Reply:
        if request.before is not None:
            request.before()
        head = Head(f"{request.method} {request.target} HTTP/1.1", list(request.headers))
        asked = _requests.read_request(head, request.body or b"", 0)
        try:
            status, answer = 200, self.backend.answer(asked)
        except ApiError as error:
            status, answer = error.status, {"kind": "Status", "code": error.status}
            answer |= {"reason": error.reason, "message": str(error), "details": error.details}
        body = msgspec.json.encode(answer)
        return Reply(status, {}, body, Stream(_Body(body)))


class _Silence:
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        return await asyncio.get_running_loop().create_future()


class _Body:
    """A response that has arrived whole."""

    status = 200
    native = None

    def __init__(self, data: bytes) -> None:
        self.headers: dict[str, str] = {}
        self._data = data

    async def read(self) -> bytes:
        data, self._data = self._data, b""
        return data

    def gather(self) -> None:
        pass

    def close(self) -> None:
        pass
