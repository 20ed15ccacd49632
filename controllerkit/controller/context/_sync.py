"""The context of a plain function. Each method calls its namesake in `Context`, and blocks."""

import builtins
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple, cast, overload

from controllerkit._calls import must_enter
from controllerkit.apply import Recreate, SetResult
from controllerkit.controller._host import Health, ManagerView
from controllerkit.controller._run import RunScoped
from controllerkit.controller.context._context import Context, HasStatus
from controllerkit.controller.context._status import StatusEdit
from controllerkit.controller.tasks._task import SyncTaskContext, Task, TaskContext
from controllerkit.controller.threads._client import SyncClient
from controllerkit.controller.threads._portal import Portal
from controllerkit.objects import GVK, Key, Kind, ListOptions
from controllerkit.watch import IndexValue

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

T = TypeVar("T")
Args = TypeVarTuple("Args")
Json = dict[str, Any]


class SyncManagerView(RunScoped):
    """`ManagerView` without `await`."""

    def __init__(self, manager: ManagerView, portal: Portal) -> None:
        self._manager = manager
        self._portal = portal

    @property
    def name(self) -> str:
        return self._manager.name

    @property
    def has_name(self) -> bool:
        return self._manager.has_name

    @property
    def client(self) -> SyncClient:
        return SyncClient(self._manager.client, self._portal)

    @property
    def kinds(self) -> frozenset[GVK]:
        return self._manager.kinds

    @property
    def started_at(self) -> datetime | None:
        return self._manager.started_at

    @property
    def is_leader(self) -> bool:
        return self._manager.is_leader

    def restart(self, kinds: Iterable[Kind], force: bool = False) -> bool:
        return self._portal.wait(self._manager.restart, kinds, force)

    def start(self, *runnables: Any, initial_sync: Any = None) -> None:
        self._portal.wait(self._manager.start, *runnables, initial_sync=initial_sync)

    def stop(self, *runnables: Any) -> None:
        self._portal.wait(self._manager.stop, *runnables)

    def set_namespaces(self, names: Iterable[str] | None) -> bool:
        return self._portal.wait(self._manager.set_namespaces, names)

    def request_stop(self) -> None:
        self._portal.call(self._manager.request_stop)

    def health(self) -> Health:
        return self._portal.call(self._manager.health)


class SyncContext(RunScoped):
    """The second argument of a plain `def reconcile`: all of `Context`, without `await`.

    Any thread may use it, until the function returns. Once the run has timed out or was cancelled,
    its calls raise `Error`.
    """

    def __init__(self, ctx: Context, portal: Portal) -> None:
        self._ctx = ctx
        self._portal = portal

    @property
    def client(self) -> SyncClient:
        return SyncClient(self._ctx.client, self._portal)

    @property
    def manager(self) -> SyncManagerView:
        return SyncManagerView(self._ctx.manager, self._portal)

    @property
    def log(self) -> "FilteringBoundLogger":
        return self._ctx.log

    @property
    def cluster_name(self) -> str | None:
        return self._portal.call(lambda: self._ctx.cluster_name)

    @property
    def hub(self) -> "SyncContext":
        return SyncContext(self._portal.call(lambda: self._ctx.hub), self._portal)

    def on(self, name: str) -> "SyncContext":
        return SyncContext(self._portal.call(self._ctx.on, name), self._portal)

    def clusters(self) -> builtins.list[str]:
        return self._portal.call(self._ctx.clusters)

    def now(self) -> datetime:
        return self._ctx.now()

    @overload
    def get(self, kind: type[T], key: Key | str, *, live: bool = False) -> T | None: ...
    @overload
    def get(self, kind: GVK | str, key: Key | str, *, live: bool = False) -> Json | None: ...
    def get(self, kind: Any, key: Key | str, *, live: bool = False) -> Any:
        return self._portal.wait(self._ctx.get, kind, key, live=live)

    @overload
    def list(
        self,
        kind: type[T],
        options: ListOptions | None = None,
        index: IndexValue | None = None,
        *,
        live: bool = False,
    ) -> builtins.list[T]: ...
    @overload
    def list(
        self,
        kind: GVK | str,
        options: ListOptions | None = None,
        index: IndexValue | None = None,
        *,
        live: bool = False,
    ) -> builtins.list[Json]: ...
    def list(
        self,
        kind: Any,
        options: ListOptions | None = None,
        index: IndexValue | None = None,
        *,
        live: bool = False,
    ) -> builtins.list[Any]:
        return self._portal.wait(self._ctx.list, kind, options, index, live=live)

    def keys(
        self, kind: Kind, options: ListOptions | None = None, index: IndexValue | None = None
    ) -> builtins.list[Key]:
        return self._portal.wait(self._ctx.keys, kind, options, index)

    @overload
    def require(self, kind: type[T], key: Key | str) -> T: ...
    @overload
    def require(self, kind: GVK | str, key: Key | str) -> Json: ...
    def require(self, kind: Any, key: Key | str) -> Any:
        return self._portal.wait(self._ctx.require, kind, key)

    def require_ready(self, *objects: Any) -> None:
        self._ctx.require_ready(*objects)

    def apply(
        self,
        obj: T,
        owner: Any = None,
        adopt: bool = False,
        *,
        initial: Sequence[str] = (),
        recreate: Recreate | None = None,
        take_over: Sequence[str] = (),
    ) -> T:
        return self._portal.wait(
            lambda: self._ctx.apply(
                obj, owner, adopt, initial=initial, recreate=recreate, take_over=take_over
            )
        )

    def create_if_missing(self, obj: T, owner: Any = None) -> T:
        return self._portal.wait(lambda: self._ctx.create_if_missing(obj, owner))

    def prune(self, owner: Any) -> None:
        self._portal.wait(self._ctx.prune, owner)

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
            lambda: self._ctx.apply_set(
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

    def delete_set(self, name: str, *, record_namespace: str | None = None) -> SetResult:
        return self._portal.wait(
            lambda: self._ctx.delete_set(name, record_namespace=record_namespace)
        )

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
            return cast(StatusEdit, self._ctx.status(obj, condition=condition))

        return self._portal.enter(make, must_enter("Context.status"))

    def event(self, obj: Any, reason: str, message: str, warning: bool = False) -> None:
        self._portal.call(self._ctx.event, obj, reason, message, warning)

    @overload
    def ensure_task(
        self, name: str, fn: Callable[[TaskContext, *Args], Coroutine[Any, Any, T]], *args: *Args
    ) -> Task[T]: ...
    @overload
    def ensure_task(
        self, name: str, fn: Callable[[SyncTaskContext, *Args], T], *args: *Args
    ) -> Task[T]: ...
    def ensure_task(self, name: str, fn: Any, *args: *Args) -> Task[Any]:
        return self._portal.call(lambda: self._ctx.ensure_task(name, fn, *args))
