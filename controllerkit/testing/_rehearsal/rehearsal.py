"""Runs one key once, and reports what it did."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NoReturn

from controllerkit._checks import check_positive
from controllerkit._json import Json
from controllerkit.apply import CLAIM, RECORD_LABEL
from controllerkit.cluster import Cluster, Clusters
from controllerkit.controller import (
    Controller,
    Reconciler,
    Requeue,
    Runner,
    RunReport,
    Runtime,
    Task,
    current_run,
    current_wrapper,
    field_manager_of,
    idle_copy,
    reporting,
    wrapping_runs,
)
from controllerkit.errors import NotReady, WaitTimeout
from controllerkit.manager import Manager, declared_kinds, scope_of, snapshot_of
from controllerkit.objects import GVK, Key, decoder, encode, gvk_of, kind_of, metadata_of
from controllerkit.testing._rehearsal.inputs import Inputs
from controllerkit.testing._rehearsal.known_kinds import Kinds
from controllerkit.testing._rehearsal.memory_client import Backend, RehearsalClient
from controllerkit.testing._rehearsal.memory_store import Place, Store, place_of

if TYPE_CHECKING:
    from controllerkit.kinds.events.v1 import Event

_EVENTS = ("events.k8s.io", "events")


@dataclass(frozen=True, kw_only=True)
class Rehearsal:
    """What one run did. An object has the class in which it was given or used, or is a dict."""

    applied: list[Any]
    """The objects that it applied, created, updated or patched, in order, as they ended up.

    An object that was already right is left out. So are writes of the status, of the finalizer
    and of a set's record.
    """
    deleted: list[Any]
    """The objects that it deleted or pruned, in order, as they last were."""
    status: Any
    """The status of the reconciled object afterwards, or `None`."""
    events: "list[Event]"
    """The Events that it recorded, each with `reason`, `note` and `type`."""
    tasks: dict[str, tuple[Any, ...]]
    """The arguments of each task that it named, by the task's name."""
    result: Requeue | None
    """What it returned."""
    waiting: NotReady | None
    """The `NotReady` that ended it, if one did."""
    error: BaseException | None
    """The exception that `raises` named, or `None`."""
    objects: list[Any]
    """All objects afterwards, to be given to the next call."""


async def rehearse(
    controller: Reconciler[Any] | Manager,
    obj: Any,
    *,
    given: Iterable[Any] = (),
    now: datetime | None = None,
    tasks: Mapping[str, object] | None = None,
    raises: type[BaseException] | tuple[type[BaseException], ...] = (),
    timeout: float = 10,
) -> Rehearsal:
    """Run one reconcile of `obj`, or its `cleanup` if it is terminating, without a server.

    If `controller` is a manager, its controller for the object's kind runs, with the manager's
    name, namespaces, caches and builder. `obj` may be a key, and `now` is what `ctx.now()` returns.
    No task runs: `tasks` gives, by name, the result or the exception of each that has ended.

    An exception of the run is raised, unless `raises` names its class. It is then the result's
    `error`, and a run that does not raise it fails with `AssertionError`.

    `given` holds all the other objects that exist, and is never changed. Of two with one key, the
    later counts, and one without a namespace gets that of `obj`. A child with an owner reference
    to `obj` counts as applied by this controller, and any other object without `managedFields` as
    another writer's. If `obj` is also in `given`, it is an edit of that object, and keeps the
    metadata and the status that it does not state. If a CRD is in `given`, its defaults are filled
    into `obj` and the given objects, but not into what the run writes.

    A rehearsal tracks UIDs, versions, generations, finalizers and the ownership of fields. It has
    no other defaults, validation, admission, RBAC or garbage collection. An apply merges a list by
    its items' `uid`, `name` or `type`, and replaces any other list. It serves the built-in kinds,
    classes, and kinds that are declared or given; without a class or a CRD, a kind is namespaced.

    These need a server, and raise `NotImplementedError` even if the reconcile catches it: the
    client's `exec`, `logs`, `watch`, `api` and `kinds`; subresources other than `status`; reviews;
    a strategic merge patch of a list; reading an object in another version; the manager's `start`
    and `stop`; and fleets. Nothing else changes the objects, so a wait would never end: a run that
    lasts `timeout` seconds raises `WaitTimeout`.
    """
    check_positive("timeout", timeout)
    if isinstance(given, Mapping | str) or not isinstance(given, Iterable):
        raise TypeError("given is a list of objects: write given=[...]")
    expected = raises if isinstance(raises, tuple) else (raises,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in expected):
        raise TypeError(f"raises takes an exception's class, or a tuple of them, not {raises!r}")
    settings = controller if isinstance(controller, Manager) else None
    chosen = _choose(controller, obj)
    caches = list(settings.caches) if settings else []
    own = idle_copy(chosen)  # The user's own may be running, and must not be given our key.
    if isinstance(own, Controller) and own.informer is not None:
        caches.append(own.informer.spec)
        own.informer = None

    kinds = Kinds()
    store = Store(kinds, lambda: (now or datetime.now(UTC)).astimezone(UTC))
    backend = Backend(kinds, store)
    if isinstance(own, Controller) and own.per_cluster:
        backend.refuse("a per_cluster controller")
    home = _home(obj, settings) if isinstance(own, Controller) else "default"
    manager = _Manager(
        backend, own, settings, home, tasks or {}, caches=caches, sync_timeout=timeout
    )
    if now is not None:
        snapshot_of(manager).clock.hold_at(now)
    inputs = Inputs(kinds, store, home)
    given = list(given)
    kinds.declare(declared_kinds([own, *(settings.runnables if settings else ())]), given)
    inputs.add_given(given)
    key = inputs.add_subject(own, obj, field_manager_of(manager.name, own.name))

    run = _OneRun(manager, own, key)
    try:
        await run.perform(timeout)
    finally:
        if backend.refusal is not None:
            raise backend.refusal
    result = _result(run, backend)
    if result.error is not None and not isinstance(result.error, expected):
        raise result.error
    if expected and not isinstance(result.error or result.waiting, expected):
        ending = f"waits with {result.waiting}" if result.waiting else "succeeded"
        names = " or ".join(each.__name__ for each in expected)
        raise AssertionError(f"the run did not raise {names}; it {ending}")
    return result


class _Manager(Manager):
    """It has the settings that change what a run reads and writes, and no others."""

    def __init__(
        self,
        backend: Backend,
        own: Reconciler[Any],
        settings: Manager | None,
        home: str,
        ended: Mapping[str, object],
        **keywords: Any,
    ) -> None:
        if settings is not None:
            keywords |= {"name": settings.name, "namespaces": scope_of(settings)}
            keywords |= {"builder": settings.builder}
        super().__init__(own, client=RehearsalClient(backend, home), drain_timeout=0, **keywords)
        self.backend = backend
        self.has_name = True  # No other operator shares these objects, so `prune` needs no name.
        self.tasks: dict[str, tuple[Any, ...]] = {}
        self._ended = ended
        self._has_server = False  # So no permission is checked, and no watchdog runs.
        self._clusters = _NoFleet(self._hub, backend)

    def _make_runtime(self) -> Runtime:
        return Runtime(self._clock, current_wrapper(), self._note_task)

    def _note_task(self, task: Task[Any], arguments: tuple[Any, ...]) -> None:
        self.tasks[task.name] = arguments
        if isinstance(outcome := self._ended.get(task.name), BaseException):
            task.error = outcome
        elif task.name in self._ended:
            task.done, task.result = True, outcome

    async def start(self, *runnables: Any, initial_sync: Any = None) -> NoReturn:
        self.backend.refuse("manager.start")

    async def stop(self, *runnables: Any) -> NoReturn:
        self.backend.refuse("manager.stop")

    async def restart(self, kinds: Iterable[Any], force: bool = False) -> bool:
        if self.builder is None:
            self.backend.refuse("manager.restart, unless it is given the manager with its builder")
        return await super().restart(kinds, force)


class _NoFleet(Clusters):
    """Takes the place of the other clusters, which would otherwise look like an empty fleet."""

    def __init__(self, hub: Cluster, backend: Backend) -> None:
        super().__init__(hub)
        self._backend = backend

    def names(self) -> NoReturn:
        self._backend.refuse("a fleet, as in ctx.clusters")

    def reach(self, name: str) -> NoReturn:
        self._backend.refuse("a fleet, as in ctx.on")


class _OneRun:
    """Lets one key of one controller run once. All other runs do nothing."""

    report: RunReport
    runner: Runner

    def __init__(self, manager: _Manager, own: Reconciler[Any], key: Any) -> None:
        self.key = key
        self.own = own
        self.tasks = manager.tasks
        self._manager = manager
        self._done = asyncio.Event()

    async def perform(self, timeout: float) -> None:
        self.own.enqueue(self.key)
        with wrapping_runs(self._gate):
            async with self._manager:
                try:
                    async with asyncio.timeout(timeout):
                        await self._done.wait()
                        await self.runner.wait_idle()
                except TimeoutError:
                    runs = [r for c in snapshot_of(self._manager).controllers for r in c.runs]
                    places = [p for r in runs for p in r.waits_at() if not p.startswith(__file__)]
                    where = f" at {places[0]}" if places else ""
                    raise WaitTimeout(
                        f"the run still waits{where} after {timeout:g} s; "
                        "nothing else changes the objects of a rehearsal"
                    ) from None

    def _gate(self, call: Callable[[Any], Any]) -> Callable[[Any], Any]:
        reported = reporting(self._finish)(call)

        async def only_ours(key: Any) -> Any:
            run = current_run.get()
            if run is None or key != self.key:
                return None
            for runner, *_ in snapshot_of(self._manager).controllers:
                if runner.reconciler is self.own and runner.keys is run.keys:
                    self.runner = runner
                    return await reported(key)
            return None

        return only_ours

    def _finish(self, report: RunReport) -> None:
        self.report = report
        self.runner.halt()
        self._done.set()


def _choose(target: object, obj: Any) -> Reconciler[Any]:
    if isinstance(target, Reconciler):
        return target
    if not isinstance(target, Manager):
        raise TypeError(
            f"rehearse takes a Controller, a Reconciler or a Manager, not {type(target).__name__}"
        )
    found = [each for each in target.runnables if isinstance(each, Reconciler)]
    if len(found) > 1 and not isinstance(obj, str | Key):
        gvk = gvk_of(kind_of(obj))
        found = [
            each for each in found if isinstance(each, Controller) and gvk_of(each.kind) == gvk
        ]
    if len(found) != 1:
        raise ValueError(f"the manager has {len(found)} controllers for this; give the controller")
    return found[0]


def _home(obj: Any, settings: Manager | None) -> str:
    if isinstance(obj, str):
        obj = Key.parse(obj)
    namespace = obj.namespace if isinstance(obj, Key) else metadata_of(obj).namespace
    namespaces = settings.namespaces if settings is not None else None
    return namespace or (namespaces[0] if namespaces else "default")


def _result(run: _OneRun, backend: Backend) -> Rehearsal:
    store, kinds, state = backend.store, backend.kinds, run.runner.keys.peek(run.key)

    def typed(obj: Json) -> Any:
        gvk = GVK.parse(f"{obj['apiVersion']}/{obj['kind']}")
        return decoder(kinds.classes.get(gvk, gvk))(encode(obj))

    objects = {place: typed(obj) for place, obj in store.objects.items() if place[:2] != _EVENTS}
    own = None
    if isinstance(run.own, Controller):
        own = place_of(kinds.resolve(run.own.kind), run.key)
    applied: dict[Place, Any] = {}
    deleted: dict[Place, Any] = {}
    for reply in run.report.writes:
        write, place = reply.write, place_of(reply.write.resource, reply.key)
        last = store.objects.get(place) or store.removed.get(place)
        if last is None or write.subresource or RECORD_LABEL in last["metadata"].get("labels", ()):
            continue
        if write.verb == "delete":
            deleted[place] = typed(store.removed.get(place, last))
        elif not _is_bookkeeping(write.body, is_subject=place == own):
            applied[place] = objects.get(place) or typed(last)
    subject = objects.get(own) if own else None
    result = run.report.result
    return Rehearsal(
        applied=list(applied.values()),
        deleted=list(deleted.values()),
        status=subject.get("status")
        if isinstance(subject, dict)
        else getattr(subject, "status", None),
        events=_events([obj for place, obj in store.objects.items() if place[:2] == _EVENTS]),
        tasks=run.tasks,
        result=result if isinstance(result, Requeue) else None,
        waiting=state.wait,
        error=state.failure,
        objects=list(objects.values()),
    )


def _is_bookkeeping(body: Any, *, is_subject: bool) -> bool:
    """Whether a patch edits only the subject's finalizers, or a status that has no subresource."""
    if not isinstance(body, dict):
        return False
    metadata = body.get("metadata") or {}
    edited = {*body, *metadata} - {"metadata", "resourceVersion"}
    if (notes := metadata.get("annotations")) and all(name.startswith(CLAIM) for name in notes):
        edited = edited - {"annotations"} | {"finalizers"}
    is_guarded = "resourceVersion" in metadata
    return edited == {"status"} or (is_subject and is_guarded and edited == {"finalizers"})


def _events(stored: list[Json]) -> "list[Event]":
    from controllerkit.kinds.events.v1 import Event

    return [decoder(Event)(encode(obj)) for obj in stored]
