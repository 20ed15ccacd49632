"""What a reconcile can do: tracked reads, children, status and Events."""

import builtins
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, TypeVarTuple, overload

from controllerkit._calls import NeverAwaited, current_calls, must_await_methods, must_enter
from controllerkit._log import Logger
from controllerkit.apply import Recreate, SetResult
from controllerkit.client import Client
from controllerkit.client.http import is_dry_run
from controllerkit.cluster import decode_all, scoped_key
from controllerkit.controller.context.children import Children
from controllerkit.controller.context.not_ready import missing, require_ready
from controllerkit.controller.context.run_view import RunView, in_another_cluster
from controllerkit.controller.context.status import StatusEdit
from controllerkit.controller.context.tracked_sets import TrackedSet
from controllerkit.controller.host import ManagerView
from controllerkit.controller.loop.run import RunScoped
from controllerkit.controller.tasks.task import SyncTaskContext, Task, TaskContext
from controllerkit.objects import GVK, Key, Kind, ListOptions, gvk_of, metadata_of
from controllerkit.watch import IndexValue

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

T = TypeVar("T")
Args = TypeVarTuple("Args")
S_co = TypeVar("S_co", covariant=True)


class HasStatus(Protocol[S_co]):
    @property
    def status(self) -> S_co | None: ...


@must_await_methods
class Context(RunScoped):
    """The second argument of a reconcile, good for that one run.

    Reads come from the cache, include this manager's earlier writes, and wake the key when what
    was read changes. A call that is never awaited fails the run.

    A successful run replaces what the key is subscribed to, and one that fails or waits adds to it.
    Of the keys whose object is gone, at least the latest 1,000 keep their subscriptions.
    """

    _made: Children | None = None
    # The contexts of this run by cluster, once it has several. The first is its own cluster's.
    _contexts: "dict[str | None, Context] | None" = None

    def __init__(self, view: RunView) -> None:
        self._view = view

    @property
    def client(self) -> Client:
        """The manager's client, writing under this controller's field manager."""
        return self._view.shared.client

    @property
    def manager(self) -> ManagerView:
        """The manager that runs this controller."""
        return self._home._view.shared.manager

    @property
    def dry_run(self) -> bool:
        """True under `controllerkit plan`, where nothing outside Kubernetes may be changed."""
        return is_dry_run()

    @property
    def cluster_name(self) -> str | None:
        """The name of this context's cluster in the fleet, or `None` for the hub."""
        if self._contexts is None:
            return self._view.run.keys.cluster
        return next(name for name, context in self._contexts.items() if context is self)

    @property
    def hub(self) -> "Context":
        """The context of this run for the manager's own cluster."""
        return self._context_for(None)

    def on(self, name: str) -> "Context":
        """The context of this run for a cluster of the fleet.

        Its calls raise `Unreachable` at once while the cluster is down, or not in the fleet. The
        key is woken when that changes.
        """
        if not isinstance(name, str):
            raise TypeError(f"expected the name of a cluster, got {name!r}; the hub is `ctx.hub`")
        return self._context_for(name)

    def clusters(self) -> builtins.list[str]:
        """The sorted names of all clusters of the fleet, up or down. Any change wakes the key."""
        return self._home._view.shared.controller.names(self._view.run)

    @property
    def log(self) -> "FilteringBoundLogger":
        """A structlog logger that adds the controller, the key, the attempt and what woke it."""
        logger: FilteringBoundLogger = Logger(**self._view.run.log_fields()).bind()
        return logger

    def now(self) -> datetime:
        """The time in UTC. Unlike `datetime.now`, tests can move it."""
        return self._view.run.now()

    @overload
    async def get(self, kind: type[T], key: Key | str, *, live: bool = False) -> T | None: ...

    @overload
    async def get(
        self, kind: GVK | str, key: Key | str, *, live: bool = False
    ) -> dict[str, Any] | None: ...

    async def get(self, kind: Kind, key: Key | str, *, live: bool = False) -> Any:
        """A copy of the object, or `None`. A string is a name in the reconciled key's namespace.

        `live=True` asks the server, needs no informer, and subscribes to nothing.
        """
        if live:
            return await self._view.get_live(kind, key)
        cache, entry = await self._view.get(kind, key)
        return entry and cache.decode(kind, entry)

    @overload
    async def list(
        self,
        kind: type[T],
        options: ListOptions | None = None,
        index: IndexValue | None = None,
        *,
        live: bool = False,
    ) -> builtins.list[T]: ...

    @overload
    async def list(
        self,
        kind: GVK | str,
        options: ListOptions | None = None,
        index: IndexValue | None = None,
        *,
        live: bool = False,
    ) -> builtins.list[dict[str, Any]]: ...

    async def list(
        self,
        kind: Kind,
        options: ListOptions | None = None,
        index: IndexValue | None = None,
        *,
        live: bool = False,
    ) -> builtins.list[Any]:
        """The matching objects, sorted by key.

        In the reconcile of a namespaced object, `options` name a namespace or `ALL_NAMESPACES`.
        It raises `PermanentError` if a narrowed cache or the manager's `namespaces` cannot give
        the whole answer.

        `index` is a `(name, value)` pair, for an index declared in the manager's `caches`.
        """
        if live:
            return await self._view.list_live(kind, options, index)
        cache, entries = await self._view.list(kind, options, index)
        return await decode_all(cache, kind, entries, self._view.shared.controller.long_lists)

    async def keys(
        self, kind: Kind, options: ListOptions | None = None, index: IndexValue | None = None
    ) -> builtins.list[Key]:
        """The keys of what `list` would return, tracked in the same way, and nothing decoded."""
        _, entries = await self._view.list(kind, options, index)
        return [entry.key for entry in entries]

    @overload
    async def require(self, kind: type[T], key: Key | str) -> T: ...

    @overload
    async def require(self, kind: GVK | str, key: Key | str) -> dict[str, Any]: ...

    async def require(self, kind: Kind, key: Key | str) -> Any:
        """Like `get`, but a missing object raises `NotReady`. Its arrival wakes the key."""
        view = self._view
        cache, entry = await view.get(kind, key)
        if entry is None:
            gvk = cache.resource.gvk if cache.resource else gvk_of(kind)
            raise missing(gvk, scoped_key(cache, key, view.namespace))
        return cache.decode(kind, entry)

    def require_ready(self, *objects: Any) -> None:
        """Raise `NotReady` for the first object that is not ready, as `readiness` judges.

        If one has failed, this raises `PermanentError`. A change to an object that came from this
        context wakes the key.
        """
        require_ready(objects)

    async def apply(
        self,
        obj: T,
        owner: Any = None,
        adopt: bool = False,
        *,
        initial: Sequence[str] = (),
        recreate: Recreate | None = None,
        take_over: Sequence[str] = (),
    ) -> T:
        """Make the fields of `obj` true by a forced server-side apply; return the stored object.

        Nothing is sent if they already are. With `owner`, the object becomes its child, in its
        namespace unless it names one. An existing object of another owner is refused, and one
        with no owner needs `adopt`. If the owner is being deleted, no child is made or adopted,
        and the run ends as with `NotReady`. The child of a deleted owner of the same name is
        replaced after 10 s, if `prune` could have deleted it.

        Without `owner`, the first apply to an existing object replaces another writer's value only
        with `adopt` or `take_over`. No apply creates the reconciled object.

        Of an object that was read, only the edits are sent. As in any apply, a field that you
        remove stays if another writer owns it. If this run read it under another name or in
        another cluster, it is a copy and is applied whole; for other copies, clear `metadata.uid`.

        The paths in `initial` are set at creation and then left to others. With `recreate`, an
        object that refuses the change is deleted in that way and created again. The fields of the
        managers in `take_over` become ours, so those that `obj` lacks go.

        If the server normalizes one of the values, one apply is sent after each restart or outside
        change, because only the server can tell that nothing differs.

        A path that you have been setting keeps its live value once it is in `initial`. It stays
        listed under your field manager until someone changes it, so their server-side apply needs
        `force` once. A path that is in neither the object nor its class raises `PermanentError`.

        `take_over` never removes finalizers, owner references or `initial` paths. For a child that
        `ctx.client.create` made, name this controller's own field manager.

        `recreate` keeps the live values of `initial`, unless the operator restarts between the
        delete and the create. If the old object takes over 2 s to go, the run ends as with
        `NotReady`. The Event is `Recreated`. It raises `PermanentError`, and deletes nothing, for:

        - a Namespace, CRD, claim or volume, and a StatefulSet whose claims would go with it;
        - a Secret with an `initial` value, unless it has `controllerkit.dev/prune: enabled`;
        - `"Orphan"`, if the new selector would not adopt the Pods;
        - an object that someone else annotated with `controllerkit.dev/prune: disabled`;
        - an object without `owner` that this controller did not make, unless it has `adopt`, or
          `take_over` names one of its managers;
        - a Service whose new `clusterIP` is taken. That check needs `get` on `ipaddresses`.

        Under a quota that is exactly full, `recreate` needs `list` on `resourcequotas`.

        Fields that others left are removed if they make the apply invalid. That cannot repair a
        sidecar that mounts a volume which you dropped, an edited port with an explicit `nodePort`,
        or an object that others have filled to the size limit. Those raise `Invalid`.
        """
        stored: T = await self._children.apply_if_changed(
            obj, owner, adopt, initial=initial, recreate=recreate, take_over=take_over
        )
        return stored

    async def create_if_missing(self, obj: T, owner: Any = None) -> T:
        """Create `obj` unless it exists, and return the stored object. It updates no field.

        So one that exists without an owner is returned as it is. One of another owner is refused.
        """
        stored: T = await self._children.create_if_missing(obj, owner)
        return stored

    async def prune(self, owner: Any) -> None:
        """Delete the children of `owner` that this controller applied and this run has not named.

        It looks among the `owns` kinds, so call it after the last `apply`. If another call of
        the run has not ended yet, the prune is done once the run has returned.

        What was created once or holds data stays, unless it is annotated with
        `controllerkit.dev/prune: enabled`. An object of a set is left for that set to prune.
        """
        if not await self._children.may_prune(owner):
            return
        if (calls := current_calls.get()) is None or not await calls.must_postpone():
            await self._children.prune(owner)
            return

        async def unless_failed(error: BaseException | None) -> None:
            if error is None:
                await self._children.prune(owner)

        calls.postponed.append(unless_failed)

    async def apply_set(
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
        """Make this key's named set equal to `objects`, as `controllerkit.apply_set` does.

        `namespace` defaults to the key's. The objects count as read, so drift wakes the key, and
        nothing is sent if there is nothing to do. It raises unless the controller has a finalizer
        or `orphan` is true, and if the run has applied this name before.

        The set's kinds are watched for as long as a set holds them, and only objects with a set's
        label are cached. The manager's `caches` do not apply to them. If it has `namespaces`, each
        namespace that a set uses is watched by itself, also one outside that scope.
        """

        def apply(*, dry_run: bool) -> Coroutine[Any, Any, SetResult]:
            tracked = TrackedSet(self._view, self._children, name, record_namespace)
            return tracked.apply_set(
                objects, namespace, adopt=adopt, take_over=take_over, dry_run=dry_run, orphan=orphan
            )

        if not dry_run and (forgotten := await _unstarted_beside_sets()):
            objects = builtins.list(objects) if isinstance(objects, Iterator) else objects
            if (planned := await apply(dry_run=True)).pruned or planned.released:
                raise NeverAwaited(forgotten)
        return await apply(dry_run=dry_run)

    async def delete_set(self, name: str, *, record_namespace: str | None = None) -> SetResult:
        """Delete this key's named set, phase by phase. Until all is gone it raises `NotReady`."""
        if forgotten := await _unstarted_beside_sets():
            raise NeverAwaited(forgotten)
        return await TrackedSet(self._view, self._children, name, record_namespace).delete_set()

    @overload
    def status(
        self, obj: dict[str, Any], *, condition: str | None = None
    ) -> AbstractAsyncContextManager[dict[str, Any]]: ...

    @overload
    def status(
        self, obj: HasStatus[T], *, condition: str | None = None
    ) -> AbstractAsyncContextManager[T]: ...

    def status(self, obj: Any, *, condition: str | None = None) -> AbstractAsyncContextManager[Any]:
        """Edit the object's status in a block. It is written at the end, if it changed.

        That includes a block that raises or times out, but not one that a shutdown cancels.
        `condition` names a condition to keep: true if the block ends normally, and otherwise false
        with the reason. If a call of the run has yet to be awaited, the write waits for the run's
        end, and is dropped if the call never is.

        An object without a status starts from its class's defaults, with required fields empty.
        These never replace a stored value.
        Nothing is written if the object was replaced by one with another UID. If the block changes
        a list other than `conditions` that someone else has changed meanwhile, it raises
        `Conflict`.

        A block that raises leaves `observed_generation` alone if it changed nothing, or if that
        would make an old true condition look current. In a CRD without the status subresource, each
        write is a new generation, so conditions get none and `observed_generation` gets the one
        that the write makes.
        """
        return StatusEdit(self._view, obj, condition, must_enter("Context.status"))

    def event(self, obj: Any, reason: str, message: str, warning: bool = False) -> None:
        """Record a Kubernetes Event on `obj` in the background. Floods are folded and limited.

        Repeats raise the count of one Event, and so do the tenth and later messages with one reason
        within ten minutes. An object gets a burst of 25 new Events of each type, and then one every
        five minutes. Others are dropped.
        """
        view = self._view
        if (uid := metadata_of(obj).uid) and view.is_foreign(Key.of(obj), uid):
            raise in_another_cluster(Key.of(obj), "record an Event on")
        view.shared.event(obj, reason, message, warning)

    @overload
    def ensure_task(
        self, name: str, fn: Callable[[TaskContext, *Args], Coroutine[Any, Any, T]], *args: *Args
    ) -> Task[T]: ...

    @overload
    def ensure_task(
        self, name: str, fn: Callable[[SyncTaskContext, *Args], T], *args: *Args
    ) -> Task[T]: ...

    def ensure_task(self, name: str, fn: Any, *args: *Args) -> Task[Any]:
        """Say that `fn(task_ctx, *args)` should be running, or have run, for this key.

        It holds no worker, and its end wakes the key. The same function with equal arguments is
        the same task, and another replaces it. One that raises is started again with backoff. It is
        stopped when a successful run does not name it, when the object goes, and when the key
        leaves this replica.
        """
        view = self._view
        if self._home is not self and isinstance(name, str):
            name = f"{name} in {self.cluster_name or 'the hub'}"  # Each cluster has its own.
        return view.shared.tasks.ensure(view.run, view.shared, name, fn, args)

    @property
    def _home(self) -> "Context":
        return self if self._contexts is None else next(iter(self._contexts.values()))

    def _context_for(self, name: str | None) -> "Context":
        contexts = self._contexts = self._contexts or {self.cluster_name: self}
        if name not in contexts:
            run = self._view.run
            cluster = self._home._view.shared.controller.view(run, name)
            contexts[name] = Context(self._view.on(cluster))
            contexts[name]._contexts = contexts
        return contexts[name]

    @property
    def _children(self) -> Children:
        if self._made is None:
            self._made = Children(self._view)
        return self._made


async def _unstarted_beside_sets() -> str | None:
    """A set's call returns what it deleted, so unlike `prune` it cannot wait for the run's end."""
    calls = current_calls.get()
    return None if calls is None else await calls.unstarted(but=("apply_set", "delete_set"))
