"""The verbs on undecoded JSON, for the layers above. Every write passes the view's hooks."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, Protocol, TypeVar
from urllib.parse import urlencode

import msgspec

from controllerkit._masking import note_secret
from controllerkit._text import printable
from controllerkit.client.api_resource import (
    ApiResource,
    Write,
    WriteHooks,
    path_of,
    phrase,
)
from controllerkit.client.discovery import Discovery
from controllerkit.client.http import Connection, Reply, Request, TooLarge
from controllerkit.client.list_reply import ListReply
from controllerkit.client.partial_objects import was_read
from controllerkit.client.raw_json import RawPage, encode_body, split_page
from controllerkit.client.refusals import parse_status, refusal
from controllerkit.client.session import Session
from controllerkit.client.strict_fields import is_all_ours, mistaken, unknown_fields, without
from controllerkit.client.watch_reply import Batches
from controllerkit.errors import DecodeError, Error, Forbidden, Invalid, KindNotServed, NotFound
from controllerkit.objects import Key, ListOptions

T = TypeVar("T")

_JSON = "application/json"
_ACCEPT = (("Accept", _JSON),)
_METADATA = f"{_JSON};as=PartialObjectMetadata%s;g=meta.k8s.io;v=v1,{_JSON}"
_SECRETS = re.compile(r"/api/v1/(?:namespaces/[^/]+/)?secrets\b")
_METHODS = {
    "create": "POST",
    "update": "PUT",
    "apply": "PATCH",
    "patch": "PATCH",
    "delete": "DELETE",
}
APPLY_TYPE = "application/apply-patch+yaml"
PATCH_TYPES = {
    "merge": "application/merge-patch+json",
    "json": "application/json-patch+json",
    "strategic": "application/strategic-merge-patch+json",
}


class Guard(Protocol):
    """Fails the requests of a view while its server is known to be down."""

    def check(self) -> None: ...

    def guard(self, call: Coroutine[Any, Any, T]) -> Awaitable[T]: ...

    def unless_closed(self, waiting: Coroutine[Any, Any, T]) -> Awaitable[T]: ...


Interceptor = Callable[["RawClient", Request, Write | None], Awaitable[Reply]]
_interceptor: Interceptor | None = None


@contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    """Hand it every request of this process's clients, to disturb or to `transmit`."""
    global _interceptor
    before, _interceptor = _interceptor, interceptor
    try:
        yield
    finally:
        _interceptor = before


class RawClient:
    """Sends the requests of one `Client` view, under its field manager and through its hooks."""

    def __init__(
        self, session: Session, field_manager: str, hooks: WriteHooks | None, priority: bool
    ) -> None:
        self.session = session
        self.field_manager = field_manager
        self.hooks = hooks
        self.priority = priority
        self.guard: Guard | None = None
        self._manager_query = "?" + urlencode({"fieldManager": field_manager})

    def send(self, request: Request, write: Write | None = None) -> Awaitable[Reply]:
        """Send with this view's priority and guard, and return a reply of any status."""
        if _interceptor is not None:
            return _interceptor(self, request, write)
        return self.transmit(request)

    def transmit(self, request: Request) -> Awaitable[Reply]:
        """The part of `send` that follows any interceptor."""
        self.session.bind()
        if self.priority:
            request.priority, request.queued, request.retry = True, False, False
        sender = _send_secret if _SECRETS.match(request.target) else Connection.send
        if self.guard is None:
            return sender(self.session.connection, request)
        self.guard.check()
        return self.guard.guard(sender(self.session.connection, request))

    def discover(self, ask: Callable[[Discovery], Coroutine[Any, Any, T]]) -> Awaitable[T]:
        """Ask discovery, under this view's guard."""
        self.session.bind()
        if self.guard is None:
            return ask(self.session.discovery)
        self.guard.check()
        return self.guard.guard(ask(self.session.discovery))

    def unless_closed(self, waiting: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Await what outlasts any outage, but raise `Unreachable` if the guard closes for good."""
        return waiting if self.guard is None else self.guard.unless_closed(waiting)

    async def ping(self) -> None:
        """Raise unless the server answers and accepts the credentials. It waits in no queue."""
        reply = await self.send(Request("GET", "/version", _ACCEPT, retry=False, queued=False))
        if reply.status == 401 or reply.status >= 500:
            raise refusal("reach the server", reply)

    async def request(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, str] | None = None,
        body: Any = None,
        timeout: float | None = None,
        retry: bool = True,
    ) -> bytes:
        """Send to an encoded path, without hooks. `body` is JSON-shaped, or its bytes."""
        if not path.startswith("/") or not (path.isascii() and path.isprintable()) or " " in path:
            raise ValueError(f"{path!r} is not an encoded, absolute path")
        method = method.upper()
        request = Request(
            method,
            _target(path, query),
            (("Accept", f"{_JSON}, */*"),),
            timeout=timeout,
            retry=retry,
            repeatable=method == "GET",
        )
        if body is not None:
            request.body = body if isinstance(body, bytes) else encode_body(body)
            content_type = PATCH_TYPES["merge"] if method == "PATCH" else _JSON
            request.headers += (("Content-Type", content_type),)
        reply = await self.send(request)
        if reply.status >= 300:
            raise refusal(f"{method} {path}", reply)
        return reply.body

    async def get(self, resource: ApiResource, key: Key) -> bytes | None:
        """Return the object, or `None` if the server says that it does not exist."""
        path = path_of(resource, key.namespace, key.name)
        reply = await self.send(Request("GET", path, _ACCEPT, repeatable=True))
        if reply.status < 300:
            return reply.body
        error = self._refused(resource, phrase("get", resource, *key), reply)
        if isinstance(error, NotFound):
            return None
        raise error

    async def list(
        self, resource: ApiResource, options: ListOptions, *, metadata_only: bool = False
    ) -> RawPage:
        """Return one page. If it is past the size limit, ask for fewer items."""
        path, query = path_of(resource, options.namespace), options.to_query()
        accept = (("Accept", _METADATA % "List"),) if metadata_only else _ACCEPT
        doing = phrase("list", resource, options.namespace)
        while True:
            try:
                reply = await self.send(
                    Request("GET", _target(path, query), accept, repeatable=True)
                )
            except TooLarge as error:
                limit = int(query.get("limit", 0))
                # From version 0 the server may ignore the limit.
                if limit <= 1 or query.get("resourceVersion") == "0":
                    raise DecodeError(f"cannot {doing}: {error}; list in smaller pages") from None
                query = {**query, "limit": str(max(1, limit // 8))}
                continue
            if reply.status >= 300:
                raise self._refused(resource, doing, reply)
            return split_page(reply.body)

    async def open_list(
        self, resource: ApiResource, options: ListOptions, *, metadata_only: bool = False
    ) -> ListReply:
        """Ask for one page of any size, to be read piece by piece."""
        target = _target(path_of(resource, options.namespace), options.to_query())
        accept = (("Accept", _METADATA % "List"),) if metadata_only else _ACCEPT
        doing = phrase("list", resource, options.namespace)
        reply = await self.send(Request("GET", target, accept, repeatable=True, stream=True))
        if reply.status >= 300:
            raise self._refused(resource, doing, reply)
        return ListReply(reply.stream, doing)

    @asynccontextmanager
    async def watch(
        self,
        resource: ApiResource,
        options: ListOptions,
        *,
        metadata_only: bool = False,
        timeout_seconds: int,
        may_be_quiet: bool = False,
        retry: bool = False,
    ) -> AsyncIterator[Batches]:
        """Open one watch, and give its events as they are read. `retry` is for the opening only.

        It counts as cut after `watch_silence` without a byte. One that `may_be_quiet` does so only
        when its connection is dead, or when the server should long have ended it.
        """
        query = {
            "timeoutSeconds": str(timeout_seconds),
            **options.to_query(),
            "watch": "true",
            "allowWatchBookmarks": "true",
        }
        for paging in ("limit", "continue"):
            query.pop(paging, None)
        doing = phrase("watch", resource, options.namespace)
        reply = await self.send(
            Request(
                "GET",
                _target(path_of(resource, options.namespace), query),
                (("Accept", _METADATA % ""),) if metadata_only else _ACCEPT,
                retry=retry,
                repeatable=True,
                stream=True,
                long_running=True,
                silence=self.session.watch_silence + (timeout_seconds if may_be_quiet else 0),
            )
        )
        if reply.status >= 300:
            raise self._refused(resource, doing, reply)
        try:
            yield Batches(reply.stream, doing)
        finally:
            reply.close()

    async def write(self, write: Write) -> bytes:
        """Send a write and return the reply. A delete that finds nothing raises `NotFound`.

        This is the one seam at which hooks see a write before it leaves, and then its reply.
        """
        verb, resource, hooks = write.verb, write.resource, self.hooks
        request = self._request_for(write)
        if self.guard is not None:
            self.guard.check()
        may_create = verb in ("create", "apply") and not (write.subresource or write.dry_run)
        reached = self.session.history.reached(resource) if may_create else 0
        reply = await self.outcome(write, request, self.send(request, write))
        if reply.status < 300:
            if reached and reply.status == 201:
                self.session.history.check_created(resource, reply.body, reached)
            if hooks is not None and not write.dry_run:
                await hooks.after_write(write, reply.body)
            return reply.body
        if write.source is not None and (again := await self._without_excused(write, reply)):
            return await self.write(again)
        is_secret = resource.plural == "secrets" and not resource.gvk.group
        doing = phrase(verb, resource, *write.key, write.subresource)
        error = self._refused(resource, doing, reply, write.body if is_secret else None)
        found_nothing = verb == "delete" and isinstance(error, NotFound)
        if found_nothing and hooks is not None and not write.dry_run:
            await hooks.after_write(write, None)
        raise error

    async def outcome(self, write: Write, request: Request, sending: Awaitable[Reply]) -> Reply:
        """Await the reply to a write. Tell the hooks of a failure that leaves a cache in doubt."""
        status = None
        try:
            status = (reply := await sending).status
            return reply
        finally:
            if (status is None or status >= 300) and self.hooks is not None and not write.dry_run:
                # A refusal speaks only for the last attempt. A 5xx is none: it may be a timeout.
                refusals = status is not None and status < 500
                if (may_have_landed := request.times_sent > refusals) or status == 409:
                    self.hooks.after_failure(write, may_have_landed)

    def _request_for(self, write: Write) -> Request:
        is_yaml = write.verb == "apply"
        return Request(
            _METHODS[write.verb],
            self._write_target(write),
            (*_ACCEPT, ("Content-Type", _content_type(write))),
            None if write.body is None else encode_body(write.body, for_yaml=is_yaml),
            repeatable=_is_repeatable(write),
            before=partial(self.hooks.before_write, write) if self.hooks is not None else None,
        )

    async def _without_excused(self, write: Write, refused: Reply) -> Write | None:
        """The write to send next, if it was refused only for fields that the code did not write."""
        status = parse_status(refused.body)
        if not (unknown := unknown_fields(status.message)):
            return None
        wrong, read = list(unknown), []
        if isinstance(write.body, dict):
            if write.verb in ("update", "apply") and was_read(write.body):
                with suppress(Forbidden):
                    if data := await self.get(write.resource, write.key):
                        read.append(msgspec.json.decode(data))
            wrong = mistaken(unknown, write.source, write.ours, read)
        if wrong:
            doing = phrase(write.verb, write.resource, *write.key, write.subresource)
            names = ", ".join(f'unknown field "{unknown[path]}"' for path in wrong)
            message = f"cannot {doing}: {names} (not declared in the server's schema)"
            raise Invalid(printable(message), refused.status, status.reason)
        body = without(write.body, unknown)
        return None if body == write.body else msgspec.structs.replace(write, body=body)

    def _write_target(self, write: Write) -> str:
        namespace, name = write.key
        if write.resource.namespaced and not namespace:
            raise ValueError(f"cannot {write.verb} {write.resource} without a namespace")
        whole = write.verb == "create" and not write.subresource
        target = path_of(write.resource, namespace, None if whole else name, write.subresource)
        if write.verb == "delete":
            return f"{target}?dryRun=All" if write.dry_run else target
        if write.field_manager in (None, self.field_manager):
            target += self._manager_query
        else:
            target += "?" + urlencode({"fieldManager": write.field_manager})
        if write.source is not None and not is_all_ours(write.body, write.ours):
            target += "&fieldValidation=Strict"
        if write.force and write.verb == "apply":
            target += "&force=true"
        return f"{target}&dryRun=All" if write.dry_run else target

    def _refused(
        self, resource: ApiResource, doing: str, reply: Reply, secret: Any = None
    ) -> Error:
        error = refusal(doing, reply, secret)
        # A 404 for an object names it, or its namespace. Any other means that the path is unknown.
        if isinstance(error, NotFound) and not (
            error.details.get("name") or error.details.get("kind") or _says_not_found(reply)
        ):
            self.session.discovery.forget(resource)
            return KindNotServed(f'cannot {doing}: the server does not serve "{resource.gvk}"')
        return error


async def _send_secret(connection: Connection, request: Request) -> Reply:
    """Tell the run which values to mask. The generated APIs and raw requests pass here too."""
    note_secret(request.body)
    reply = await connection.send(request)
    note_secret(reply.body)
    return reply


def _says_not_found(reply: Reply) -> bool:
    status = parse_status(reply.body)
    return status.reason == "NotFound" and "find the requested resource" not in status.message


def _target(path: str, query: Mapping[str, str] | None) -> str:
    return f"{path}{'&' if '?' in path else '?'}{urlencode(query)}" if query else path


def _content_type(write: Write) -> str:
    if write.verb == "patch":
        return PATCH_TYPES[write.patch_type or "merge"]
    return APPLY_TYPE if write.verb == "apply" else _JSON


def _is_repeatable(write: Write) -> bool:
    """Whether a write may be sent again when its reply was lost.

    One that is guarded by a version may not: if it succeeded, the repeat would report a conflict.
    """
    if write.dry_run:
        return True
    if write.verb == "apply":
        return not (write.body.get("metadata") or {}).get("resourceVersion")
    if write.verb == "delete" and write.body:
        return list(write.body.get("preconditions") or ()) == ["uid"]
    return False
