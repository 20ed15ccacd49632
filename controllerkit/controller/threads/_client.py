"""The client for plain functions: each method calls its namesake in `Client`, and blocks."""

import builtins
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial
from typing import Any, Literal, TypeVar, overload

from controllerkit.client import (
    ApiResource,
    Client,
    ExecResult,
    Metrics,
    Page,
    PatchType,
    WatchEvent,
    WriteHooks,
)
from controllerkit.controller._run import RunScoped
from controllerkit.controller.threads._portal import Portal
from controllerkit.objects import GVK, Key, Kind, ListOptions

T = TypeVar("T")
Json = dict[str, Any]


class SyncClient(RunScoped):
    """`Client` without `await`, as `ctx.client` gives it to a plain function.

    Any thread may use it, until that function returns.
    """

    def __init__(self, client: Client, portal: Portal) -> None:
        self._client = client
        self._portal = portal

    @property
    def namespace(self) -> str:
        return self._client.namespace

    @property
    def server(self) -> str:
        return self._client.server

    @property
    def watch_silence(self) -> float:
        return self._client.watch_silence

    @property
    def metrics(self) -> Metrics:
        return self._client.metrics

    def view(
        self,
        *,
        hooks: WriteHooks | None = None,
        field_manager: str | None = None,
        priority: bool = False,
    ) -> "SyncClient":
        view = self._client.view(hooks=hooks, field_manager=field_manager, priority=priority)
        return SyncClient(view, self._portal)

    def api(self, api_class: Callable[[Any], Any]) -> Any:
        """A generated API of kubernetes_asyncio, whose methods block and return their results."""
        return _BlockingApi(self._portal.call(self._client.api, api_class), self._portal)

    def resolve(self, kind: Kind, *, refresh: bool = False) -> ApiResource:
        return self._portal.wait(self._client.resolve, kind, refresh=refresh)

    def kinds(self, group: str = "*", verbs: Iterable[str] = ()) -> builtins.list[GVK]:
        return self._portal.wait(self._client.kinds, group, verbs)

    @overload
    def get(self, kind: type[T], key: Key | str) -> T | None: ...
    @overload
    def get(self, kind: GVK | str, key: Key | str) -> Json | None: ...
    def get(self, kind: Any, key: Key | str) -> Any:
        return self._portal.wait(self._client.get, kind, key)

    @overload
    def list(self, kind: type[T], options: ListOptions | None = None) -> builtins.list[T]: ...
    @overload
    def list(self, kind: GVK | str, options: ListOptions | None = None) -> builtins.list[Json]: ...
    def list(self, kind: Any, options: ListOptions | None = None) -> builtins.list[Any]:
        return self._portal.wait(self._client.list, kind, options)

    @overload
    def list_page(self, kind: type[T], options: ListOptions | None = None) -> Page[T]: ...
    @overload
    def list_page(self, kind: GVK | str, options: ListOptions | None = None) -> Page[Json]: ...
    def list_page(self, kind: Any, options: ListOptions | None = None) -> Page[Any]:
        return self._portal.wait(self._client.list_page, kind, options)

    @overload
    def watch(
        self, kind: type[T], options: ListOptions | None = None
    ) -> Generator[WatchEvent[T], None, None]: ...
    @overload
    def watch(
        self, kind: GVK | str, options: ListOptions | None = None
    ) -> Generator[WatchEvent[Json], None, None]: ...
    def watch(
        self, kind: Any, options: ListOptions | None = None
    ) -> Generator[WatchEvent[Any], None, None]:
        return self._portal.iterate(lambda: self._client.watch(kind, options))

    def create(self, obj: T, *, dry_run: bool = False, field_manager: str | None = None) -> T:
        create = self._client.create
        return self._portal.wait(lambda: create(obj, dry_run=dry_run, field_manager=field_manager))

    def update(
        self,
        obj: T,
        *,
        subresource: str | None = None,
        dry_run: bool = False,
        field_manager: str | None = None,
    ) -> T:
        return self._portal.wait(
            lambda: self._client.update(
                obj, subresource=subresource, dry_run=dry_run, field_manager=field_manager
            )
        )

    def apply(
        self,
        obj: T,
        force: bool = False,
        *,
        subresource: str | None = None,
        dry_run: bool = False,
        field_manager: str | None = None,
    ) -> T:
        return self._portal.wait(
            lambda: self._client.apply(
                obj, force, subresource=subresource, dry_run=dry_run, field_manager=field_manager
            )
        )

    @overload
    def patch(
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
    def patch(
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
    def patch(
        self,
        kind: Any,
        key: Key | str,
        body: Any,
        type: PatchType = "merge",
        subresource: str | None = None,
        *,
        dry_run: bool = False,
        field_manager: str | None = None,
    ) -> Any:
        return self._portal.wait(
            lambda: self._client.patch(
                kind, key, body, type, subresource, dry_run=dry_run, field_manager=field_manager
            )
        )

    def delete(
        self,
        kind: Kind,
        key: Key | str,
        *,
        uid: str | None = None,
        resource_version: str | None = None,
        propagation: Literal["Foreground", "Background", "Orphan"] | None = None,
        grace_period: int | None = None,
        dry_run: bool = False,
    ) -> bool:
        return self._portal.wait(
            self._client.delete,
            kind,
            key,
            uid=uid,
            resource_version=resource_version,
            propagation=propagation,
            grace_period=grace_period,
            dry_run=dry_run,
        )

    def exec(
        self,
        pod: Any,
        argv: Sequence[str],
        *,
        container: str | None = None,
        stdin: bytes | str | None = None,
        timeout: float | None = 60,
    ) -> ExecResult:
        return self._portal.wait(
            self._client.exec, pod, argv, container=container, stdin=stdin, timeout=timeout
        )

    def logs(
        self,
        pod: Any,
        *,
        container: str | None = None,
        follow: bool = False,
        tail: int | None = None,
    ) -> Generator[str, None, None]:
        return self._portal.iterate(
            lambda: self._client.logs(pod, container=container, follow=follow, tail=tail)
        )


class _BlockingApi:
    def __init__(self, api: object, portal: Portal) -> None:
        self._api = api
        self._portal = portal

    def __getattr__(self, name: str) -> Any:
        return partial(self._portal.wait, getattr(self._api, name))
