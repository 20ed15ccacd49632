"""The client for plain functions: each method calls its namesake in `Client`, and blocks."""

from collections.abc import Callable, Generator
from datetime import datetime, timedelta
from functools import partial
from typing import Any, TypeVar, overload

from controllerkit.client import (
    Client,
    Metrics,
    WatchEvent,
    WriteHooks,
)
from controllerkit.controller.blocking.portal import Portal, blocking
from controllerkit.controller.loop.run import RunScoped
from controllerkit.objects import GVK, ListOptions

T = TypeVar("T")
Json = dict[str, Any]


class SyncClient(RunScoped):
    """`Client` without `await`, as `ctx.client` gives it to a plain function.

    Any thread may use it, until that function returns.
    """

    def __init__(self, client: Client, portal: Portal) -> None:
        self._async = client
        self._portal = portal

    @property
    def namespace(self) -> str:
        return self._async.namespace

    @property
    def server(self) -> str:
        return self._async.server

    @property
    def watch_silence(self) -> float:
        return self._async.watch_silence

    @property
    def metrics(self) -> Metrics:
        return self._async.metrics

    def view(
        self,
        *,
        hooks: WriteHooks | None = None,
        field_manager: str | None = None,
        priority: bool = False,
    ) -> "SyncClient":
        view = self._async.view(hooks=hooks, field_manager=field_manager, priority=priority)
        return SyncClient(view, self._portal)

    def api(self, api_class: Callable[[Any], Any]) -> Any:
        """A generated API of kubernetes_asyncio, whose methods block and return their results."""
        return _BlockingApi(self._portal.call(self._async.api, api_class), self._portal)

    resolve = blocking(Client.resolve)
    kinds = blocking(Client.kinds)
    get = blocking(Client.get)
    list = blocking(Client.list)
    list_page = blocking(Client.list_page)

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
        return self._portal.iterate(lambda: self._async.watch(kind, options))

    create = blocking(Client.create)
    update = blocking(Client.update)
    apply = blocking(Client.apply)
    patch = blocking(Client.patch)
    delete = blocking(Client.delete)
    exec = blocking(Client.exec)

    def logs(
        self,
        pod: Any,
        *,
        container: str | None = None,
        follow: bool = False,
        tail: int | None = None,
        since: datetime | timedelta | float | None = None,
        timestamps: bool = False,
    ) -> Generator[str, None, None]:
        return self._portal.iterate(
            lambda: self._async.logs(
                pod,
                container=container,
                follow=follow,
                tail=tail,
                since=since,
                timestamps=timestamps,
            )
        )


class _BlockingApi:
    def __init__(self, api: object, portal: Portal) -> None:
        self._api = api
        self._portal = portal

    def __getattr__(self, name: str) -> Any:
        return partial(self._portal.wait, getattr(self._api, name))
