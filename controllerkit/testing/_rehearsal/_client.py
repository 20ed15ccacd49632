"""A client that has no server. The real one's code runs down to the request, which a store answers.

What takes a server is refused. The refusal is kept, so code that catches it cannot hide it.
"""

import asyncio
import secrets
from collections.abc import Iterable
from typing import Any, NoReturn, Self

import msgspec

from controllerkit.client import ApiResource, Client, RawClient
from controllerkit.client.config import Config, Credentials
from controllerkit.client.transport import Reply, Request, Stream
from controllerkit.errors import ApiError, Unreachable
from controllerkit.objects import GVK, Key, Kind, ListOptions
from controllerkit.testing import _requests
from controllerkit.testing._http import Head
from controllerkit.testing._rehearsal._kinds import Kinds
from controllerkit.testing._rehearsal._merge import Json, needs_schema
from controllerkit.testing._rehearsal._store import Change, Store

# Their objects are questions to the server, and are never stored.
_REVIEW_GROUPS = ("authentication.k8s.io", "authorization.k8s.io")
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
        if request.group in _REVIEW_GROUPS:
            if resource is None:
                raise Unreachable("no server")  # The manager then skips its check of permissions.
            self.refuse(f"a {resource.gvk.kind}")
        if resource is None or request.subresource not in ("", "status"):
            self.refuse(f"{request.method} {request.path}")
        store, key = self.store, Key(request.namespace, request.name)
        dry_run, content_type = "dryRun" in request.query, request.headers.get("content-type", "")
        if request.verb == "list":
            found = store.select(resource, key.namespace, ListOptions.from_query(request.query))
            items = [self._in_version(request, obj) for obj in found]
            if "PartialObjectMetadata" in request.headers["accept"]:
                items = [{"metadata": obj["metadata"]} for obj in items]
            return {"metadata": {"resourceVersion": store.version}, "items": items}
        if request.verb == "get":
            return self._in_version(request, store.get(resource, key))
        if request.verb == "delete":
            return store.delete(resource, key, request.body or {}, dry_run)
        if "strategic" in content_type and needs_schema(request.body):
            self.refuse("a strategic merge patch of a list, which takes the kind's schema")
        how, manager = _HOW.get(content_type, request.verb), request.query["fieldManager"]
        change = Change(how, request.body, manager, bool(request.subresource), dry_run)
        return self._in_version(request, store.write(resource, key, change))

    def _in_version(self, request: _requests.Request, obj: Json) -> Json:
        if f"/{obj['apiVersion']}/" not in request.path:
            self.refuse(f"converting a {obj['kind']} from {obj['apiVersion']} for {request.path}")
        return obj


class RehearsalClient(Client):
    raw: "_Raw"

    def __init__(self, backend: Backend, namespace: str) -> None:
        super().__init__()
        # Clients of one server share what they know of its versions, so each gets its own name.
        config = Config(f"http://{secrets.token_hex(8)}.invalid", Credentials(), namespace)
        self.raw.link.redirect(lambda: config)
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
        super().__init__(like.link, like.field_manager, like.hooks, like.priority)
        self.backend = backend

    async def send(self, request: Request) -> Reply:
        if request.before is not None:
            request.before()
        head = Head(f"{request.method} {request.target} HTTP/1.1", list(request.headers))
        asked = _requests.read_request(head, request.body or b"", 0)
        if asked.verb == "watch":
            return Reply(200, {}, b"", Stream(_Body(None)))
        try:
            status, answer = 200, self.backend.answer(asked)
        except ApiError as error:
            status, answer = error.status, {"kind": "Status", "code": error.status}
            answer |= {"reason": error.reason, "message": str(error), "details": error.details}
        body = msgspec.json.encode(answer)
        return Reply(status, {}, body, Stream(_Body(body)))


class _Body:
    """A response. A watch's never comes: caches learn of the run's writes from their replies."""

    status = 200
    native = None

    def __init__(self, data: bytes | None) -> None:
        self.headers: dict[str, str] = {}
        self._data = data

    async def read(self) -> bytes:
        while self._data is None:
            await asyncio.Event().wait()
        data, self._data = self._data, b""
        return data

    def gather(self) -> None:
        pass

    def close(self) -> None:
        pass
