"""The typed client: a class in gives instances out, and a string or a GVK gives dicts."""

import builtins
import os
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, overload

from controllerkit._calls import must_await_methods
from controllerkit._checks import check_positive
from controllerkit._json import Json
from controllerkit._text import printable
from controllerkit.client.api_resource import (
    ApiResource,
    PatchType,
    Verb,
    Write,
    WriteHooks,
    not_created_by_apply,
)
from controllerkit.client.arguments import check_manager, check_options, is_of_status, patch_body
from controllerkit.client.config import config_from, config_loader, load_config, parse_kubeconfig
from controllerkit.client.http import Metrics
from controllerkit.client.partial_objects import may_be_partial, take_mark, was_read, whole_object
from controllerkit.client.pod_logs import read_log
from controllerkit.client.pods import ExecResult, run_command
from controllerkit.client.raw import RawClient
from controllerkit.client.results import Page, WatchEvent, all_pages, decode_object, item_decoder
from controllerkit.client.session import Session
from controllerkit.errors import KindNotServed, NotFound
from controllerkit.objects import (
    GVK,
    Key,
    Kind,
    ListOptions,
    apply_body,
    as_key,
    gvk_of,
    kind_of,
    refuse_blank_namespace,
    to_dict,
)

if TYPE_CHECKING:
    from kubernetes_asyncio.client import ApiClient

T = TypeVar("T")
Propagation = Literal["Foreground", "Background", "Orphan"]

_WATCH_SECONDS = 1800
# Unless told otherwise, the server leaves the Pods of these behind.
_ORPHANS_BY_DEFAULT = (GVK("batch", "v1", "Job"), GVK("", "v1", "ReplicationController"))


@must_await_methods
class Client:
    """A connection to one cluster, open inside `async with`, or from first use until `close`.

    It finds the cluster as kubectl does, else from the Pod's service account. `timeout` bounds
    each request, `watch_silence` is how long a watch may carry nothing before it counts as cut,
    and `rate` limits requests a second.
    """

    def __init__(
        self,
        kubeconfig: str | os.PathLike[str] | None = None,
        context: str | None = None,
        *,
        field_manager: str = "controllerkit",
        timeout: float = 30,
        watch_silence: float = 90,
        rate: float | None = None,
    ) -> None:
        check_positive("timeout", timeout)
        check_positive("watch_silence", watch_silence)
        check_positive("rate", rate, optional=True)
        if not isinstance(context, str | None):
            raise TypeError(f"context must be a context's name, not {type(context).__name__}")
        path = None if kubeconfig is None else os.path.expanduser(kubeconfig)
        if path and "\n" in path:
            raise ValueError("kubeconfig must be the path of a file, not its content")
        session = Session(
            partial(load_config, path, context, timeout), timeout, watch_silence, rate
        )
        self.raw = RawClient(session, check_manager(field_manager), None, priority=False)

    @classmethod
    def from_api_client(cls, api_client: "ApiClient", **settings: Any) -> Self:
        """Use the server and credentials of a kubernetes_asyncio client, which stays yours.

        `settings` are the keywords of `Client`.
        """
        client = cls(None, None, **settings)
        client.raw.session.redirect(config_loader(api_client))
        return client

    @classmethod
    def from_kubeconfig(
        cls,
        content: str | bytes,
        context: str | None = None,
        trusted: bool = False,
        *,
        allow_proxy: bool = False,
        **settings: Any,
    ) -> Self:
        """Use the content of a kubeconfig, such as a Secret's, or raise `ConfigError` at once.

        Unless `trusted`, one that runs a program, or names a local file or a proxy, is refused, and
        an `oidc` token is not refreshed. `allow_proxy` lifts only the rule on proxies. `settings`
        are the keywords of `Client`.
        """
        try:
            if not isinstance(content, str | bytes):
                raise TypeError(f"content must be text or bytes, not {type(content).__name__}")
            given = parse_kubeconfig(content, trusted, allow_proxy)
        finally:
            del content  # Some log formatters print the locals of a traceback.
        client = cls(None, context, **settings)
        session = client.raw.session
        session.redirect(partial(config_from, given, context, session.timeout), now=True)
        return client

    async def __aenter__(self) -> Self:
        self.raw.session.enter()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.raw.session.leave()

    async def close(self) -> None:
        """End the connection, also for all views. A client that was not entered needs this."""
        await self.raw.session.close()

    @property
    def namespace(self) -> str:
        """The namespace of keys and objects that name none."""
        return self.raw.session.config.namespace

    @property
    def server(self) -> str:
        """The API server's URL."""
        return self.raw.session.config.server

    @property
    def watch_silence(self) -> float:
        """Seconds without a byte after which a watch counts as cut."""
        return self.raw.session.watch_silence

    @property
    def metrics(self) -> Metrics:
        """Counts and durations of the requests of this client and its views."""
        return self.raw.session.metrics

    def view(
        self,
        *,
        hooks: WriteHooks | None = None,
        field_manager: str | None = None,
        priority: bool = False,
    ) -> Self:
        """Return a client on the same connection, which inherits what is not given.

        With `priority` it has connections of its own, skips the rate limit and never retries.
        """
        raw, view = self.raw, object.__new__(type(self))
        view.raw = RawClient(
            raw.session,
            self._manager(field_manager),
            raw.hooks if hooks is None else hooks,
            priority or raw.priority,
        )
        view.raw.guard = raw.guard
        return view

    def unfenced(self) -> Self:
        """Return a view that may write on any replica, such as for a web request's handler.

        It shares the connections, and the manager's cached reads see its writes.
        """
        without_fence = getattr(self.raw.hooks, "unfenced", None)
        return self.view(hooks=without_fence and without_fence())

    def api(self, api_class: Callable[[Any], T]) -> T:
        """Return a generated API of kubernetes_asyncio, such as `CoreV1Api`, on this connection.

        Its WebSockets use the subprotocol `v4.channel.k8s.io`, unless `_headers` names another.
        With `_preload_content=False`, a call returns the open response or a context manager for the
        socket, and `_request_timeout` also bounds reading the response.
        """
        from controllerkit.client.bridge import Bridge

        return api_class(Bridge(self.raw))

    async def resolve(self, kind: Kind, *, refresh: bool = False) -> ApiResource:
        """Say where a kind is served, or raise `KindNotServed`."""
        if (guard := self.raw.guard) is not None:
            guard.check()
        wanted = gvk_of(kind) or str(kind)
        if (found := None if refresh else self.raw.session.discovery.cached(wanted)) is None:
            return await self.raw.discover(lambda discovery: discovery.fetch(wanted))
        return found

    async def kinds(self, group: str = "*", verbs: Iterable[str] = ()) -> builtins.list[GVK]:
        """Ask the server for its kinds, each in its preferred version.

        `group` may hold `*`, and `""` is the core group. A kind must allow all of `verbs`.
        """
        return await self.raw.discover(lambda discovery: discovery.kinds(group, verbs))

    @overload
    async def get(self, kind: type[T], key: Key | str) -> T | None: ...
    @overload
    async def get(self, kind: GVK | str, key: Key | str) -> Json | None: ...
    async def get(self, kind: Kind, key: Key | str) -> Any:
        """Return the object, or `None` if it does not exist."""
        resource, key = await self._locate(kind, key)
        data = await self.raw.get(resource, key)
        return None if data is None else decode_object(kind, resource, data)

    @overload
    async def list(self, kind: type[T], options: ListOptions | None = None) -> builtins.list[T]: ...
    @overload
    async def list(
        self, kind: GVK | str, options: ListOptions | None = None
    ) -> builtins.list[Json]: ...
    async def list(self, kind: Kind, options: ListOptions | None = None) -> builtins.list[Any]:
        """Return all pages of one consistent list. `options.limit` is the size of a page."""
        return (await self._all_pages(kind, check_options(options))).items

    @overload
    async def list_page(self, kind: type[T], options: ListOptions | None = None) -> Page[T]: ...
    @overload
    async def list_page(
        self, kind: GVK | str, options: ListOptions | None = None
    ) -> Page[Json]: ...
    async def list_page(self, kind: Kind, options: ListOptions | None = None) -> Page[Any]:
        """Return one page, with the version to watch from and the token of the next."""
        options = check_options(options)
        resource = await self._resolve_listed(kind, options)
        items, version, token = await self.raw.list(resource, options)
        read = item_decoder(kind, resource)
        return Page([read(item) for item in items], version, token)

    @overload
    def watch(
        self, kind: type[T], options: ListOptions | None = None
    ) -> AsyncGenerator[WatchEvent[T], None]: ...
    @overload
    def watch(
        self, kind: GVK | str, options: ListOptions | None = None
    ) -> AsyncGenerator[WatchEvent[Json], None]: ...
    async def watch(
        self, kind: Kind, options: ListOptions | None = None
    ) -> AsyncGenerator[WatchEvent[Any], None]:
        """Yield the changes of one watch, until the server ends it. It does not reconnect.

        Without a version to start from, what exists comes first, as `ADDED`.
        """
        options = check_options(options)
        if options.resource_version in (None, "0"):
            # The server would make this a streaming list, which fails on an older etcd.
            items, version, _ = await self._all_pages(kind, options)
            for item in items:
                yield WatchEvent("ADDED", item)
            items.clear()
            options = options.replace(resource_version=version)
        resource = await self._resolve_listed(kind, options)
        read = item_decoder(kind, resource)
        # The server promises no bookmarks, and sends none for Events.
        watch = self.raw.watch(
            resource, options, timeout_seconds=_WATCH_SECONDS, may_be_quiet=True, retry=True
        )
        async with watch as batches:
            async for batch in batches:
                for event in batch:
                    if event.type != "BOOKMARK":
                        yield WatchEvent(event.type, read(event.object))

    async def create(self, obj: T, *, dry_run: bool = False, field_manager: str | None = None) -> T:
        """Create the object, and return it as stored."""
        return await self._store("create", obj, None, False, dry_run, field_manager)

    async def update(
        self,
        obj: T,
        *,
        subresource: str | None = None,
        dry_run: bool = False,
        field_manager: str | None = None,
    ) -> T:
        """Replace the object, keeping the stored fields that its class or its cache left out.

        In a list, what you did not see stays with the item of the same `name`, `uid`, `key` or
        condition `type`, or else with the most similar one. A dict that was serialized and parsed
        again is recognized if it is among the last 4,096 that this process made from a class. An
        object from a cache with a `transform` can be written only by the process that read it.
        """
        return await self._store("update", obj, subresource, False, dry_run, field_manager)

    async def apply(
        self,
        obj: T,
        force: bool = False,
        *,
        subresource: str | None = None,
        dry_run: bool = False,
        field_manager: str | None = None,
    ) -> T:
        """Apply the object on the server. `force` takes over fields that others own."""
        return await self._store("apply", obj, subresource, force, dry_run, field_manager)

    @overload
    async def patch(
        self,
        kind: builtins.type[T],
        key: Key | str,
        body: Any,
        type: PatchType = "merge",
        subresource: str | None = None,
        *,
        dry_run: bool = False,
        field_manager: str | None = None,
    ) -> T: ...
    @overload
    async def patch(
        self,
        kind: GVK | str,
        key: Key | str,
        body: Any,
        type: PatchType = "merge",
        subresource: str | None = None,
        *,
        dry_run: bool = False,
        field_manager: str | None = None,
    ) -> Json: ...
    async def patch(
        self,
        kind: Kind,
        key: Key | str,
        body: Any,
        type: PatchType = "merge",
        subresource: str | None = None,
        *,
        dry_run: bool = False,
        field_manager: str | None = None,
    ) -> Any:
        """Patch the object and return it. A JSON patch is a list, and the others are mappings.

        A patch of `"scale"` returns the whole object if the kind is a class, and else the Scale.
        """
        sent, manager = patch_body(body, type), self._manager(field_manager)
        resource, key = await self._locate(kind, key, subresource)
        if subresource is None and "status" in resource.subresources and is_of_status(sent):
            raise ValueError(
                f'the server would ignore this patch of {resource}; pass subresource="status"'
            )
        write = Write(
            "patch", resource, key, sent, subresource, type, False, dry_run, manager, body
        )
        data = await self.raw.write(write)
        if subresource == "scale" and not isinstance(kind, GVK | str):
            # The reply is a Scale, which is not what the caller's class describes.
            data = await self.raw.get(resource, key) or data
        return decode_object(kind, resource, data)

    async def delete(
        self,
        kind: Kind,
        key: Key | str,
        *,
        uid: str | None = None,
        resource_version: str | None = None,
        propagation: Propagation | None = None,
        grace_period: int | None = None,
        dry_run: bool = False,
    ) -> bool:
        """Start the object's deletion, or return `False` if it is already gone.

        If `uid` or `resource_version` is not the object's, this raises `Conflict`. What the object
        owns goes too, unless `propagation` is `"Orphan"`.
        """
        if propagation not in (None, "Foreground", "Background", "Orphan"):
            raise ValueError('propagation must be "Foreground", "Background" or "Orphan"')
        resource, key = await self._locate(kind, key)
        if propagation is None and resource.gvk in _ORPHANS_BY_DEFAULT:
            propagation = "Background"
        body = _given(
            preconditions=_given(uid=uid, resourceVersion=resource_version) or None,
            propagationPolicy=propagation,
            gracePeriodSeconds=grace_period,
            # With a body, the server ignores the options in the query.
            dryRun=["All"] if dry_run else None,
        )
        try:
            await self.raw.write(Write("delete", resource, key, body or None, dry_run=dry_run))
        except NotFound:
            return False
        return True

    async def exec(
        self,
        pod: Any,
        argv: Sequence[str],
        *,
        container: str | None = None,
        stdin: bytes | str | None = None,
        timeout: float | None = 60,
    ) -> ExecResult:
        """Run a program, without a shell, in a Pod given as an object, a `Key` or a name.

        An exit code other than 0 is no error. After `timeout` seconds this raises `WaitTimeout`.
        """
        return await run_command(self.raw, pod, argv, container, stdin, timeout)

    def logs(
        self,
        pod: Any,
        *,
        container: str | None = None,
        follow: bool = False,
        tail: int | None = None,
        since: datetime | timedelta | float | None = None,
        timestamps: bool = False,
    ) -> AsyncGenerator[str, None]:
        """Yield the lines of a container's log, or its last `tail`, without their line ends.

        `since` is a time, or an age such as a number of seconds. `timestamps` starts each line with
        its time. With `follow` it goes on until the container ends, across cut connections.

        It raises if it cannot resume within the client's `timeout`. Without the permission to `get`
        the Pod, a new stream that ends at once and empty counts as the container's end.
        """
        return read_log(self.raw, pod, container, follow, tail, since, timestamps)

    def _manager(self, field_manager: str | None) -> str:
        return self.raw.field_manager if field_manager is None else check_manager(field_manager)

    async def _resolve_listed(self, kind: Kind, options: ListOptions) -> ApiResource:
        if (resource := await self.resolve(kind)).namespaced:
            refuse_blank_namespace(options, f"a list of {resource.gvk}")
        return resource

    async def _all_pages(self, kind: Kind, options: ListOptions) -> Page[Any]:
        return await all_pages(lambda page: self.list_page(kind, page), options)

    async def _locate(
        self, kind: Kind, key: Key | str, subresource: str | None = None
    ) -> tuple[ApiResource, Key]:
        key = as_key(key, self.namespace)
        resource = await self.resolve(kind)
        if subresource and subresource not in resource.subresources:
            # The server would answer that the object does not exist.
            resource = await self.resolve(kind, refresh=True)
            if subresource not in resource.subresources:
                raise KindNotServed(printable(f'{resource} has no subresource "{subresource}"'))
        namespace = (key.namespace or self.namespace) if resource.namespaced else ""
        return resource, key if namespace == key.namespace else Key(namespace, key.name)

    async def _store(
        self,
        verb: Verb,
        obj: T,
        subresource: str | None,
        force: bool,
        dry_run: bool,
        field_manager: str | None,
    ) -> T:
        kind, manager = kind_of(obj), self._manager(field_manager)
        body = to_dict(obj)
        metadata = body.get("metadata") or {}
        if not isinstance(metadata, dict):
            raise TypeError(f"metadata must be a mapping, not {type(metadata).__name__}")
        name = metadata.get("name") or ""
        if not name and verb != "create":
            raise ValueError(f"cannot {verb} a {body.get('kind')} without metadata.name")
        given = Key(metadata.get("namespace") or "", name or "unnamed")
        resource, key = await self._locate(kind, given, subresource)
        if not name:
            key = Key(key.namespace, "")
        is_narrow = verb == "update" and isinstance(kind, type)
        if is_narrow or (verb != "create" and was_read(body) and may_be_partial(body)):
            data = await self.raw.get(resource, key)
            stored = None if data is None else decode_object(resource.gvk, resource, data)
            body = whole_object(stored, obj)
        take_mark(body)
        if verb == "apply":
            body = apply_body(body, gvk_of(kind))
        write = Write(verb, resource, key, body, subresource, None, force, dry_run, manager, obj)
        hooks = self.raw.hooks
        if verb == "apply" and not metadata.get("uid") and hooks and hooks.is_reconciled(write):
            if (data := await self.raw.get(resource, key)) is None:
                raise not_created_by_apply(write)
            # With the UID the server refuses it too, if the object goes meanwhile.
            body["metadata"]["uid"] = decode_object(resource.gvk, resource, data)["metadata"]["uid"]
        written: T = decode_object(kind, resource, await self.raw.write(write))
        return written


def _given(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
