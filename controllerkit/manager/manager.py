"""The manager, which owns every task and socket of its runnables.

It holds no task group across its block, so it may be entered and left in different tasks, and
the errors of the block's own code pass through it unchanged.
"""

import asyncio
import builtins
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import AbstractContextManager, AsyncExitStack
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from controllerkit._calls import must_await_methods
from controllerkit._log import log, with_origin
from controllerkit._tasks import Supervisor, finish, together
from controllerkit._text import describe
from controllerkit.client import Client
from controllerkit.client.http import is_dry_run
from controllerkit.cluster import Cluster, Clusters
from controllerkit.controller import (
    Clock,
    Health,
    KeyFilter,
    Reconciler,
    Runtime,
    Work,
    current_run,
    current_wrapper,
)
from controllerkit.errors import ConfigError, Error
from controllerkit.manager import arguments
from controllerkit.manager.dynamic_kinds import Built, DynamicKinds, refuse_inside_builder
from controllerkit.manager.fence import Fence
from controllerkit.manager.fleet.fleet import Fleet
from controllerkit.manager.group import GroupMember, InitialSync, RunnableGroup
from controllerkit.manager.inside import snapshot_of
from controllerkit.manager.launching import launch
from controllerkit.manager.loop_thread import run_on
from controllerkit.manager.namespaces import set_namespaces
from controllerkit.manager.observability.explanation import Explanation
from controllerkit.manager.observability.snapshot import ManagerPhase
from controllerkit.manager.operations import Operations
from controllerkit.manager.replicas.lease_settings import Lease, Shards
from controllerkit.manager.runnable import Runnable, check_names, name_of
from controllerkit.manager.runnable_types import AnyRunnable
from controllerkit.manager.service import work_began
from controllerkit.manager.watchdog import Watchdog
from controllerkit.objects import GVK, AllNamespaces, Key, Kind, ListOptions, Resource
from controllerkit.watch import CacheOptions, IndexValue

if TYPE_CHECKING:
    from controllerkit.manager.asgi import ProbesApp
    from controllerkit.manager.fleet.fleet_members import Members
    from controllerkit.manager.in_thread import SyncManager
    from controllerkit.manager.replicas.coordination import Replicas

T = TypeVar("T")
Builder = Callable[["Manager", frozenset[GVK]], Built | Awaitable[Built]]


@must_await_methods
class Manager:
    """Runs controllers and other runnables for the length of an `async with` block.

    `name` prefixes the field managers. `namespaces` narrows every cache to these names, or to the
    Namespaces that a selector matches, and `caches` sets up some kinds' own. `fleet` holds further
    clusters. `builder(manager, gvks)` serves `restart`, and `initial_sync(manager)` runs
    once, between the first sync and the first reconcile. `lease` and `shards` coordinate replicas,
    and `http` is the address of the probes and metrics. `metrics` moves the metrics to an address
    with TLS, for callers that the cluster authorizes. Without `client`, the manager finds its
    cluster when it first needs one. Under `ck.run`, a reconcile that holds the event loop for
    `block_timeout` seconds is interrupted. A loop that stays blocked gives up its Leases and fails
    `/healthz`. The variable `CONTROLLERKIT_NAMESPACES`, if set, replaces `namespaces`.

    `crds` are the classes of the kinds that this operator defines. `controllerkit manifests` prints
    their CRDs, and the manager warns at its start if an installed one would drop their fields.

    A cache has `sync_timeout` seconds to fill at the start, and running reconciles have
    `drain_timeout` to finish at the end. `started_at` is when the manager was entered, in UTC, or
    `None`. A manager runs once, but its controllers can run again in another.
    """

    def __init__(
        self,
        *runnables: AnyRunnable,
        client: Client | None = None,
        name: str | None = None,
        crds: Iterable[type[Resource]] | None = None,
        namespaces: Iterable[str] | ListOptions | AllNamespaces | None = None,
        caches: Iterable[CacheOptions] = (),
        builder: Builder | None = None,
        initial_sync: InitialSync | None = None,
        lease: Lease | None = None,
        shards: Shards | None = None,
        http: str | None = None,
        sync_timeout: float = 60,
        drain_timeout: float = 25,
        block_timeout: float = 70,
        fleet: Fleet | None = None,
        metrics: str | None = None,
    ) -> None:
        arguments.check_name(name)
        check_names(name or "controllerkit", runnables)
        arguments.check_timeouts(sync_timeout, block_timeout, drain_timeout)
        arguments.check_optional("client", client, Client)
        arguments.check_optional("lease", lease, Lease, "(name)")
        arguments.check_optional("shards", shards, Shards, "(name)")
        arguments.check_optional("fleet", fleet, Fleet, "()")
        arguments.check_callbacks(builder, initial_sync)
        arguments.check_addresses(http, metrics)
        self.name = "controllerkit" if name is None else name
        self.has_name = name is not None
        self.crds = arguments.checked_crds(crds)
        self.runnables: tuple[Any, ...] = runnables
        self._scope = arguments.installed_scope(arguments.checked_scope(namespaces))
        self.fleet = fleet
        self.caches = arguments.checked_caches(caches)
        self.builder = builder
        self.lease = lease
        self.shards = shards
        self.http = http
        self.metrics = metrics
        self.started_at: datetime | None = None
        self._initial_sync = initial_sync
        self.sync_timeout = sync_timeout
        self.drain_timeout = drain_timeout
        self._phase = ManagerPhase.NEW
        self._error: BaseException | None = None
        self._error_seen = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._asgi: ProbesApp | None = None
        self._has_server = True
        self._instead_of_task: Callable[[Any, tuple[Any, ...]], None] | None = None
        self._stop_requested = asyncio.Event()
        self._operations = Operations(drain_timeout)
        self._background: Supervisor[str] = Supervisor(lambda _, error: self._fail(error))
        self._clock = Clock()
        self._watchdog = Watchdog(block_timeout)
        self._resources = AsyncExitStack()
        self._connect_with(client)

    def _connect_with(self, client: Client | None) -> None:
        self._owns_client = client is None
        self._base_client = client or Client()
        self._group = RunnableGroup(self, self._launch, self.drain_timeout)
        self._hub = hub = self._make_cluster(self._base_client)
        self._clusters = Clusters(hub)
        self.client = hub.client
        self._members: Members | None = None
        if self.fleet is not None:
            from controllerkit.manager.fleet import fleet_members

            self._members = fleet_members.Members(
                self.fleet, self._clusters, self._group, self._make_cluster, self._operate
            )
        self._kinds = self.builder and DynamicKinds(self.builder, self, hub, self._group)
        self._replicas: Replicas | None = None
        if self.lease is not None or self.shards is not None:
            from controllerkit.manager.replicas import coordination

            self._replicas = coordination.Replicas(
                self._clusters, self._group, self.lease, self.shards, self._fail, self._watchdog
            )

    def _make_runtime(self) -> Runtime:
        return Runtime(self._clock, current_wrapper(), self._instead_of_task)

    def _make_cluster(
        self, client: Client, name: str | None = None, on_change: Callable[[], None] = lambda: None
    ) -> Cluster:
        cluster = Cluster(
            client,
            partial(Fence, self._group),
            manager=self.name,
            caches=self.caches,
            namespaces=self._scope,
            sync_timeout=self.sync_timeout,
            name=name,
            on_change=on_change,
        )
        if name is not None and self._hub.caches.dynamic and self._hub.caches.selector is None:
            cluster.caches.set_namespaces(self.namespaces)
        return cluster

    async def _launch(self, member: GroupMember, accepts: KeyFilter | None) -> Runnable:
        fail = partial(self._service_failed, member.work)
        return await launch(member, accepts, self, self._group, self._clusters, self._runtime, fail)

    def _service_failed(self, work: Work, error: BaseException) -> None:
        election = self._replicas.election if self._replicas else None
        if not (work.needs_lease and election is not None and election.excuses(error)):
            self._fail(error)

    @property
    def kinds(self) -> frozenset[GVK]:
        """The set of the last successful `restart`."""
        return (self._kinds and self._kinds.current) or frozenset()

    @property
    def namespaces(self) -> tuple[str, ...] | None:
        """The namespaces that are in scope now, or `None` for all."""
        return self._hub.caches.namespaces

    @property
    def is_leader(self) -> bool:
        """Whether it runs and holds its lease. Without a lease, whether it runs."""
        alive = self._phase not in (ManagerPhase.NEW, ManagerPhase.STOPPED)
        election = self._replicas.election if self._replicas else None
        return alive and (election is None or election.holder.valid)

    async def __aenter__(self) -> Self:
        if self._phase is not ManagerPhase.NEW:
            raise RuntimeError("a manager runs once; make a new one, with the same controllers")
        if is_dry_run() and self._instead_of_task is None:
            raise ConfigError("under `controllerkit plan`, only the command starts a manager")
        self._phase, self.started_at = ManagerPhase.STARTING, datetime.now(UTC)
        self._runtime, self._loop = self._make_runtime(), asyncio.get_running_loop()
        try:
            await self._operate(self._boot(), cancellable=True)
        except BaseException:
            await self._shut_down()
            raise
        if self._phase is ManagerPhase.STARTING:
            self._phase = ManagerPhase.RUNNING
        return self

    async def __aexit__(self, exc_type: object, *_: object) -> None:
        await self._shut_down()
        if exc_type is None and self._error is not None and not self._error_seen:
            raise self._error

    def in_thread(self) -> AbstractContextManager["SyncManager"]:
        """Run in a thread for the length of a `with` block, which gets this without `await`."""
        from controllerkit.manager.in_thread import in_thread

        return in_thread(self)

    def asgi(self) -> "ProbesApp":
        """What `http=` would serve, as an ASGI application to mount in your own."""
        from controllerkit.manager.asgi import ProbesApp

        self._asgi = self._asgi or ProbesApp(self)
        return self._asgi

    async def wait(self) -> None:
        """Return after `request_stop`, or raise what killed the manager."""
        if self._phase is ManagerPhase.NEW:
            raise RuntimeError("the manager is not running; use it inside `async with`")
        if not self._stop_requested.is_set():
            await self._on_own_loop(self._stop_requested.wait())
        if self._error is not None:
            self._error_seen = True
            raise self._error

    def request_stop(self) -> None:
        """Make `wait` return."""
        self._stop_requested.set()

    async def start(self, *runnables: AnyRunnable, initial_sync: InitialSync | None = None) -> None:
        """Start a group as entering does. If that fails or is cancelled, none of it runs."""
        refuse_inside_builder("start")
        arguments.check_callbacks(None, initial_sync)
        by_leader = work_began.get() is not None
        starting = self._group.start(runnables, initial_sync, for_one_term=by_leader)
        await self._operate(starting, cancellable=True)

    async def stop(self, *runnables: AnyRunnable) -> None:
        """Drain and stop these runnables. Keys that wait are kept for their next start."""
        refuse_inside_builder("stop")
        for runnable in runnables:
            name_of(runnable)
        await self._operate(self._group.stop(runnables))

    async def restart(self, kinds: Iterable[Kind], force: bool = False) -> bool:
        """Run the builder's controllers for `kinds`. Return `False` if that set already runs.

        If the builder raises, so does this, and the old set runs on. A kind that is not served or
        is forbidden waits, and starts by itself. `force` builds everything afresh, and relists.
        Cancelling the caller does not cancel the restart.

        Restarts run one at a time. Called from a reconcile, this and `stop` do not wait for that
        run, and a successor takes its key only after it ends. A shutdown ends a restart with an
        `Error`.
        """
        refuse_inside_builder("restart")
        if self._kinds is None:
            raise RuntimeError("restart needs a manager with a `builder`")
        return await self._operate(self._kinds.restart(arguments.checked_kinds(kinds), force))

    async def set_namespaces(self, names: Iterable[str] | AllNamespaces | None) -> bool:
        """Watch these namespaces, or all for `None`. Return `False` if that is the scope already.

        It returns once each new one is synced or has failed, and no run is left in one that went.
        Leaving the scope is not deletion: nothing is cleaned up or pruned.
        """
        refuse_inside_builder("set_namespaces")
        if isinstance(self._scope, ListOptions):
            raise RuntimeError("the manager's namespaces follow a selector; change their labels")
        wanted = arguments.checked_namespaces(names)
        return await self._operate(set_namespaces(self._clusters, self._group, wanted))

    @overload
    async def get(self, kind: type[T], key: Key | str) -> T | None: ...

    @overload
    async def get(self, kind: GVK | str, key: Key | str) -> dict[str, Any] | None: ...

    async def get(self, kind: Kind, key: Key | str) -> Any:
        """Read one object from the cache, which starts on first use."""
        self._check_running(ManagerPhase.STOPPING)
        return await self._on_own_loop(self._hub.get(kind, key))

    @overload
    async def list(
        self, kind: type[T], options: ListOptions | None = None, index: IndexValue | None = None
    ) -> builtins.list[T]: ...

    @overload
    async def list(
        self, kind: GVK | str, options: ListOptions | None = None, index: IndexValue | None = None
    ) -> builtins.list[dict[str, Any]]: ...

    async def list(
        self, kind: Kind, options: ListOptions | None = None, index: IndexValue | None = None
    ) -> builtins.list[Any]:
        """Read the matching objects from the cache, which starts on first use.

        In the reconcile of a namespaced object, and in its tasks, `options` must say where.
        """
        self._check_running(ManagerPhase.STOPPING)
        key = getattr(current_run.get(), "key", None)
        home = key.namespace if isinstance(key, Key) else ""
        return await self._on_own_loop(self._hub.list(kind, options, index, home))

    def health(self) -> Health:
        """The state of each controller and kind, and whether all of them are ready."""
        return snapshot_of(self).health()

    def explain(
        self, controller: Reconciler[Any] | str, key: Any, cluster: str | None = None
    ) -> Explanation:
        """Tell where a key is, what woke it, its last error, and what it is subscribed to."""
        from controllerkit.manager.observability.explain import explain

        return explain(snapshot_of(self), controller, key, cluster)

    async def _boot(self) -> None:
        from controllerkit.manager.rbac.permission_check import check_permissions

        if self._has_server:
            self._resources.enter_context(self._watchdog)
        self._resources.callback(self._runtime.threads.close)
        if self._owns_client:
            self._base_client.raw.session.hold()
            self._resources.push_async_callback(self._base_client.close)
        else:
            await self._resources.enter_async_context(self._base_client)
        if self.http is not None or self.metrics is not None:
            from controllerkit.manager.observability.probes import serving

            server = serving(
                lambda: snapshot_of(self),
                self._watchdog,
                self._base_client,
                self.http,
                self.metrics,
            )
            self.http, self.metrics = await self._resources.enter_async_context(server)
        if self._has_server:
            await check_permissions(self)
        await self._hub.caches.follow_selector()
        if self._members is not None:
            await self._members.open()
        if self._replicas is not None:
            await self._replicas.prepare()
        await self._group.start(self.runnables, self._initial_sync)
        if self._replicas is not None:
            self._background.spawn("replicas", self._replicas.run())
        if self.crds and self._has_server and self._phase is ManagerPhase.STARTING:
            from controllerkit.manager.crds.crd_check import check_crds

            # Nothing waits for this but the test kit's `settle`.
            self._operations.start(check_crds(self.client, self.crds))

    def _check_running(self, *also: ManagerPhase) -> None:
        if self._phase not in (ManagerPhase.STARTING, ManagerPhase.RUNNING, *also):
            raise RuntimeError(f"the manager is {self._phase.value}")

    def _on_own_loop(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        if self._loop is None or self._loop is asyncio.get_running_loop():
            return work
        return run_on(self._loop, work, self.sync_timeout)

    async def _operate(self, work: Coroutine[Any, Any, T], *, cancellable: bool = False) -> T:
        """Run `work` in a task of the manager's, which a shutdown cancels."""
        try:
            self._check_running()
        except RuntimeError:
            work.close()
            raise
        with with_origin(self._hub.origin):
            task = await self._on_own_loop(self._operations.run(work, cancellable=cancellable))
        if task.cancelled():
            raise self._error or Error("the manager stopped before this was done")
        return task.result()

    def _fail(self, error: BaseException) -> None:
        """Stop working at once, even if nobody is in `wait`."""
        if self._error is None:
            self._error = error
            log.error("the manager is stopping", error=describe(error))
            self._begin_shutdown()
        else:
            log.failure("something else failed while the manager stopped", error)

    def _begin_shutdown(self) -> None:
        if self._phase in (ManagerPhase.STARTING, ManagerPhase.RUNNING):
            self._phase = ManagerPhase.STOPPING
            self._stop_requested.set()
            self._group.halt()
            with with_origin(self._hub.origin):
                self._background.spawn("shutdown", self._stop_runnables())

    async def _stop_runnables(self) -> None:
        await self._operations.cancel_all()
        if self._replicas is not None:
            await self._replicas.halt()
        await self._group.close()
        await together(each.close() for each in (self._hub.events, self._members) if each)
        # Renewals go on through the drain, and only then is the lease given up.
        await self._background.stop("replicas")
        if self._replicas is not None:
            await self._replicas.release()

    async def _shut_down(self) -> None:
        async def release_everything() -> None:
            try:
                await self._background.wait("shutdown")
                await self._background.close()
                await self._hub.close()
            finally:
                self._phase = ManagerPhase.STOPPED
                await self._resources.aclose()

        self._begin_shutdown()
        await finish(release_everything())
