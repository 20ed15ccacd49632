"""The context of a plain function. Each method calls its namesake in `Context`, and blocks."""

import builtins
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple, cast, overload

from controllerkit._calls import must_enter
from controllerkit._json import Json
from controllerkit.apply import SetResult
from controllerkit.controller.blocking.portal import Portal, blocking
from controllerkit.controller.blocking.sync_client import SyncClient, sync_client
from controllerkit.controller.context.context import Context, HasStatus
from controllerkit.controller.context.status import StatusEdit
from controllerkit.controller.host import Health, ManagerView
from controllerkit.controller.loop.run import RunScoped
from controllerkit.controller.tasks.task import SyncTaskContext, Task, TaskContext
from controllerkit.objects import GVK

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

T = TypeVar("T")
Args = TypeVarTuple("Args")


class SyncManagerView(RunScoped):
    """`ManagerView` without `await`."""

    def __init__(self, manager: ManagerView, portal: Portal) -> None:
        self._async = manager
        self._portal = portal

    @property
    def name(self) -> str:
        return self._async.name

    @property
    def has_name(self) -> bool:
        return self._async.has_name

    @property
    def client(self) -> SyncClient:
        return sync_client(self._async.client, self._portal)

    @property
    def kinds(self) -> frozenset[GVK]:
        return self._async.kinds

    @property
    def started_at(self) -> datetime | None:
        return self._async.started_at

    @property
    def is_leader(self) -> bool:
        return self._async.is_leader

    restart = blocking(ManagerView.restart)
    start = blocking(ManagerView.start)
    stop = blocking(ManagerView.stop)
    set_namespaces = blocking(ManagerView.set_namespaces)

    def request_stop(self) -> None:
        self._portal.call(self._async.request_stop)

    def health(self) -> Health:
        return self._portal.call(self._async.health)


class SyncContext(RunScoped):
    """The second argument of a plain `def reconcile`: all of `Context`, without `await`.

    Any thread may use it, until the function returns. Once the run has timed out or was cancelled,
    its calls raise `Error`.
    """

    def __init__(self, ctx: Context, portal: Portal) -> None:
        self._async = ctx
        self._portal = portal

    @property
    def client(self) -> SyncClient:
        return sync_client(self._async.client, self._portal)

    @property
    def manager(self) -> SyncManagerView:
        return SyncManagerView(self._async.manager, self._portal)

    @property
    def log(self) -> "FilteringBoundLogger":
        return self._async.log

    @property
    def dry_run(self) -> bool:
        return self._async.dry_run

    @property
    def cluster_name(self) -> str | None:
        return self._portal.call(lambda: self._async.cluster_name)

    @property
    def hub(self) -> "SyncContext":
        return SyncContext(self._portal.call(lambda: self._async.hub), self._portal)

    def on(self, name: str) -> "SyncContext":
        return SyncContext(self._portal.call(self._async.on, name), self._portal)

    def clusters(self) -> builtins.list[str]:
        return self._portal.call(self._async.clusters)

    def now(self) -> datetime:
        return self._async.now()

    get = blocking(Context.get)
    list = blocking(Context.list)
    keys = blocking(Context.keys)
    require = blocking(Context.require)

    def require_ready(self, *objects: Any) -> None:
        self._async.require_ready(*objects)

    apply = blocking(Context.apply)
    create_if_missing = blocking(Context.create_if_missing)
    prune = blocking(Context.prune)

    def apply_set(
        self,
        name: str,
        objects: Iterable[Any],
        namespace: str | None = None,
        adopt: bool = False,
        take_over: Sequence[str] = (),
        dry_run: bool = False,
        *,
        record_namespace: str | None = None,
        orphan: bool = False,
    ) -> SetResult:
        # A generator is the user's code and may block, so it is run here and not on the event loop.
        given = builtins.list(objects) if isinstance(objects, Iterator) else objects
        return self._portal.wait(
            lambda: self._async.apply_set(
                name,
                given,
                namespace,
                adopt,
                take_over,
                dry_run,
                record_namespace=record_namespace,
                orphan=orphan,
            )
        )

    delete_set = blocking(Context.delete_set)

    @overload
    def status(
        self, obj: Json, *, condition: str | None = None
    ) -> AbstractContextManager[Json]: ...
    @overload
    def status(
        self, obj: HasStatus[T], *, condition: str | None = None
    ) -> AbstractContextManager[T]: ...
    def status(self, obj: Any, *, condition: str | None = None) -> AbstractContextManager[Any]:
        def make() -> StatusEdit:
            return cast(StatusEdit, self._async.status(obj, condition=condition))

        return self._portal.enter(make, must_enter("Context.status"))

    def event(self, obj: Any, reason: str, message: str, warning: bool = False) -> None:
        self._portal.call(self._async.event, obj, reason, message, warning)

    @overload
    def ensure_task(
        self, name: str, fn: Callable[[TaskContext, *Args], Coroutine[Any, Any, T]], *args: *Args
    ) -> Task[T]: ...
    @overload
    def ensure_task(
        self, name: str, fn: Callable[[SyncTaskContext, *Args], T], *args: *Args
    ) -> Task[T]: ...
    def ensure_task(self, name: str, fn: Any, *args: *Args) -> Task[Any]:
        return self._portal.call(lambda: self._async.ensure_task(name, fn, *args))
