"""The client for plain functions: each method calls its namesake in `Client`, and blocks."""

import os
from collections.abc import Callable, Generator
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Self, TypeVar, overload

from controllerkit._json import Json
from controllerkit.client import (
    Client,
    Metrics,
    WatchEvent,
    WriteHooks,
)
from controllerkit.controller.blocking.host_thread import HostThread
from controllerkit.controller.blocking.portal import Portal, blocking
from controllerkit.controller.loop.run import RunScoped
from controllerkit.objects import GVK, ListOptions

T = TypeVar("T")


class SyncClient:
    """`Client` without `await`, with the same arguments. Any thread may use it.

    It is open inside `with`, or from first use until `close`, and has a thread for that time. The
    one that `ctx.client` gives to a plain function lasts until that function returns.
    """

    _async: Client
    _via: Portal | HostThread
    _owns_thread = False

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
        self._async = Client(
            kubeconfig,
            context,
            field_manager=field_manager,
            timeout=timeout,
            watch_silence=watch_silence,
            rate=rate,
        )
        self._via, self._owns_thread = HostThread(self._async, "client"), True

    def __enter__(self) -> Self:
        if isinstance(self._via, HostThread):
            self._via.open()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """End the connection and the thread. A view, or a manager's client, has none to end."""
        if self._owns_thread and isinstance(self._via, HostThread):
            self._via.close()

    @property
    def _portal(self) -> Portal:
        return self._via if isinstance(self._via, Portal) else self._via.portal()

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
        return sync_client(view, self._via)

    def unfenced(self) -> "SyncClient":
        """Return a view that may write on any replica, such as for a web request's handler."""
        return sync_client(self._async.unfenced(), self._via)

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


class _RunsClient(SyncClient, RunScoped):
    """The client of one run."""


def sync_client(client: Client, via: Portal | HostThread) -> SyncClient:
    """The blocking twin of a client that somebody else opens and closes."""
    twin = object.__new__(_RunsClient if isinstance(via, Portal) else SyncClient)
    twin._async, twin._via = client, via
    return twin


class _BlockingApi:
    def __init__(self, api: object, portal: Portal) -> None:
        self._api = api
        self._portal = portal

    def __getattr__(self, name: str) -> Any:
        return partial(self._portal.wait, getattr(self._api, name))
