"""Makes one plan, from loading the operator to the result."""

import asyncio
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from yarl import URL

from controllerkit._guard import Guard
from controllerkit._text import abridged
from controllerkit.apply import CLAIM
from controllerkit.client import Client
from controllerkit.client.http import only_dry_runs
from controllerkit.controller import (
    Controller,
    Reconciler,
    Runner,
    contain_exits,
    current_run,
    wrapping_runs,
)
from controllerkit.errors import ConfigError, Error, Forbidden
from controllerkit.manager import (
    NAMESPACES_VARIABLE,
    CustomKinds,
    Manager,
    WebhookServer,
    check_crds,
    prepare_for_a_plan,
    scope_of,
    snapshot_of,
)
from controllerkit.objects import ALL_NAMESPACES, ListOptions, Resource, crd_name
from controllerkit.plan.changes import Change, change_of, secrets_in
from controllerkit.plan.edits import as_baseline, lay_over, read_edits
from controllerkit.plan.fields import ABSENT
from controllerkit.plan.gaps import Cause, Gap
from controllerkit.plan.home import find_home
from controllerkit.plan.overlay import DEFINITIONS, Actor, Overlay, Record
from controllerkit.plan.planner import NOT_RUN, Planner
from controllerkit.plan.runs import Runs
from controllerkit.watch import State

_PROMISE = (
    "a plan runs your code, and cannot undo what that does outside Kubernetes; give a controller "
    "side_effects=False if it does nothing there, or tests ctx.dry_run first"
)
_ANOTHER_INSTALLATION = "Finalizers would pass to another installation; see --operator-namespace."

_for_good = ExitStack()


@dataclass(kw_only=True)
class Settings:
    files: list[Path] = field(default_factory=list)
    namespaces: Collection[str] = ()
    operator_namespace: str | None = None
    # The names of controllers, services and tasks whose absence leaves a plan complete.
    skip: Collection[str] = ()
    allow: Collection[str] = ()
    timeout: float = 600


@dataclass(kw_only=True)
class Plan:
    """`given` are the edits of `-f`, and `reconciled` has the keys, by ("Shop", "Shops")."""

    server: str
    operator_namespace: str
    changes: list[Change] = field(default_factory=list)
    given: list[Change] = field(default_factory=list)
    reconciled: dict[tuple[str, str], set[Actor]] = field(default_factory=dict)
    waits: list[tuple[Actor, str]] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def make_plan(load: Callable[[], Manager], settings: Settings, show: Callable[[str], None]) -> Plan:
    """`load` runs the user's code, and `show` gets the progress.

    The guards hold from before `load` until the process ends, since the code may leave threads and
    exit handlers behind.
    """
    planner, edits = Planner(), read_edits(settings.files)

    def waits_at() -> list[str]:
        return run.waits_at() if (run := current_run.get()) else []

    try:
        guard = Guard(
            allow=settings.allow,
            on_stop=lambda call: planner.gaps.add("stopped", str(call)),
            waits_at=waits_at,
        )
    except ValueError as error:
        raise ConfigError(str(error)) from None
    _for_good.enter_context(only_dry_runs(planner.answer))
    _for_good.enter_context(guard)
    with suppress(ConfigError):
        _bar(guard, Client())
    manager = load()
    _bar(guard, manager.client)
    return asyncio.run(_Planning(manager, planner, settings, show).run(edits))


def _bar(guard: Guard, client: Client) -> None:
    """Another library's writes would be real, so `--allow` never opens the API server to it."""
    url = URL(client.server)
    guard.bar(f"{url.host_subcomponent}:{url.port}")


class _Planning:
    def __init__(
        self, manager: Manager, planner: Planner, settings: Settings, show: Callable[[str], None]
    ) -> None:
        self._manager = manager
        self._planner = planner
        self._settings = settings
        self._show = show
        self._runs = Runs(manager, planner, settings.namespaces)
        self._notes: dict[str, None] = {}
        self._skipped: set[str] = set()

    async def run(self, edits: list[Any]) -> Plan:
        manager, settings = self._manager, self._settings
        if not any(self._may_run(each) for each in manager.runnables):
            raise ConfigError(f"no controller is declared free of side effects: {_PROMISE}")
        contain_exits(asyncio.get_running_loop())
        self._show("Reading the cluster")
        async with manager.client.unfenced() as client:
            await self._check_namespaces(client, edits)
            earlier = {overlay: overlay.version for overlay in self._planner.overlays}
            await lay_over(client, edits, next(iter(settings.namespaces), client.namespace))
            laid = [
                (overlay, record)
                for overlay, record in self._records()
                if record.version > earlier.get(overlay, 0)
            ]
            home = settings.operator_namespace or await find_home(
                client, manager, settings.namespaces
            )
            plan = Plan(server=client.server, operator_namespace=home, given=self._changes(laid))
            for overlay, record in laid:
                as_baseline(overlay, record)
            client.raw.session.config.namespace = home
            narrowed = tuple(settings.namespaces) if await self._is_a_tenant(client) else None
            prepare_for_a_plan(manager, self._runs_in_a_plan, self._instead_of_task, narrowed)
            try:
                with wrapping_runs(self._runs.wrap):
                    async with manager:
                        await self._until_rest()
                        await self._check_crds(client)
                        self._conclude(plan)
            except Forbidden as error:
                steps = f"grant that, or narrow the plan with -n or {NAMESPACES_VARIABLE}"
                raise ConfigError(f"{error}; {steps}") from None
        return plan

    async def _check_namespaces(self, client: Client, edits: list[Any]) -> None:
        """A misspelt namespace must not give an empty plan."""
        scope = scope_of(self._manager)
        given = {obj["metadata"].get("name") for obj, _ in edits if obj["kind"] == "Namespace"}
        for name in self._settings.namespaces:
            if isinstance(scope, tuple) and name not in scope:
                raise ConfigError(f'the manager watches {", ".join(scope)}, and not "{name}"')
            with suppress(Forbidden):
                if name not in given and await client.get("v1/Namespace", name) is None:
                    raise ConfigError(f'there is no namespace "{name}" at {client.server}')

    async def _is_a_tenant(self, client: Client) -> bool:
        """Whether `-n` must narrow the caches too, since this user may read no others.

        Otherwise it narrows only the keys, as a reconcile may read beyond its namespace.
        """
        if not self._settings.namespaces or scope_of(self._manager) is not None:
            return False
        try:
            for each in filter(self._may_run, self._manager.runnables):
                if isinstance(each, Controller) and not each.per_cluster:
                    await client.list_page(each.kind, ListOptions(ALL_NAMESPACES, limit=1))
        except Forbidden:
            return True
        except Error:
            pass  # The manager's start has the better message.
        return False

    def _may_run(self, given: object) -> bool:
        return isinstance(given, Reconciler) and not given.side_effects

    def _runs_in_a_plan(self, given: Any, name: str) -> bool:
        if self._may_run(given) and name not in self._settings.skip:
            given.rate = None  # It paces what is real.
            return True
        if isinstance(given, WebhookServer):
            self._notes["The webhooks are not run. Those that are installed judge each write."] = (
                None
            )
        elif isinstance(given, Reconciler):
            self._leave_out(name, f'the controller "{name}", which lacks side_effects=False')
        else:
            self._leave_out(name, name if name == "initial_sync" else f'the service "{name}"')
        return False

    def _instead_of_task(self, task: Any, arguments: object) -> None:
        self._leave_out(task.name, f'the task "{task.name}"')

    def _leave_out(self, name: str, what: str) -> None:
        if name in self._settings.skip:
            self._notes[f'"{name}" is left out by --skip.'] = None
        else:
            self._planner.gaps.add("not-run", what)

    async def _until_rest(self) -> None:
        def show_progress() -> None:
            written = sum(len(overlay.written) for overlay in self._planner.overlays)
            self._show(f"Planning: {len(self._runs.keys):,} reconciled, {written:,} written")

        try:
            async with asyncio.timeout(self._settings.timeout):
                await self._runs.until_rest(show_progress)
        except TimeoutError:
            busy = "; ".join(islice(self._runs.busy_with(), 3)) or "objects keep changing"
            self._planner.gaps.add("unsettled", f"after {self._settings.timeout:g} s, {busy}")

    async def _check_crds(self, client: Client) -> None:
        def report(cls: type[Resource], fields: list[str]) -> None:
            dropped = ", ".join(abridged(fields, 10))
            step = "apply this release's CRDs first"
            self._planner.gaps.add("dropped", f"the CRD {crd_name(cls)} drops {dropped}; {step}")

        manager = self._manager
        classes = manager.crds or CustomKinds(manager.runnables).possibly_ours()
        overlay = self._planner.overlay_at(client.raw.session.route)
        installed = [
            c
            for c in classes
            if not (overlay and overlay.is_only_planned(DEFINITIONS, crd_name(c)))
        ]
        await check_crds(client, installed, report)

    def _conclude(self, plan: Plan) -> None:
        runs, gaps = self._runs, self._planner.gaps
        plan.changes, plan.waits, plan.notes = (
            self._changes(self._records()),
            list(runs.waits()),
            list(self._notes),
        )
        fields = (each for change in plan.changes for each in change.fields)
        if any(CLAIM in each.path and ABSENT not in (each.old, each.new) for each in fields):
            plan.notes.append(_ANOTHER_INSTALLATION)
        # A run that was stopped also fails, and one line says enough.
        lasting = gaps.lasting()
        stopped = {gap.actor for gap in lasting if gap.cause == "stopped"}
        failures = [
            gap
            for gap in runs.failures()
            if gap.actor not in stopped and NOT_RUN not in gap.message
        ]
        failed = {gap.actor for gap in failures}
        passing = [gap for gap in gaps.passing() if gap.actor not in failed]
        plan.gaps = [*failures, *passing, *lasting, *self._troubles()]
        for runner in runs.runners():
            own = {
                a
                for a in runs.keys
                if (a.controller, a.cluster) == (runner.name, runner.keys.cluster)
            }
            plan.reconciled.setdefault(_subjects_of(runner), set()).update(own)

    def _troubles(self) -> Iterator[Gap]:
        """A kind that is not served is no gap, since the operator would find the same."""
        health = self._manager.health()
        for what, statuses in (("", health.kinds), ("the cluster ", health.clusters)):
            for name, status in statuses.items():
                if status.state not in (State.RUNNING, State.UNWATCHABLE, State.WAITING_FOR_KIND):
                    cause: Cause = "forbidden" if status.state is State.FORBIDDEN else "unknown"
                    reason = status.reason or status.state
                    yield Gap(cause, f"{what}{name} cannot be read: {reason}")
        for runner, status, _ in snapshot_of(self._manager).controllers:
            if runner.gate.paused and runner.view.cluster.state is State.RUNNING:
                where = f" in {runner.keys.cluster}" if runner.keys.cluster else ""
                yield Gap("not-run", f'the controller "{runner.name}"{where}: {status.reason}')

    def _records(self) -> list[tuple[Overlay, Record]]:
        return [(overlay, record) for overlay in self._planner.overlays for record in overlay]

    def _changes(self, records: list[tuple[Overlay, Record]]) -> list[Change]:
        planner, clusters = self._planner, snapshot_of(self._manager).clusters.all()[::-1]
        names = {planner.overlay_at(each.client.raw.session.route): each.name for each in clusters}
        secrets = secrets_in(record for _, record in records)
        found = (change_of(r, names.get(where, where.server), secrets) for where, r in records)
        return [change for change in found if change is not None]


def _subjects_of(runner: Runner) -> tuple[str, str]:
    """What one of a controller's keys is, and what several are."""
    if runner.view.own is None or (resource := runner.view.own.resource) is None:
        return f"key of {runner.name}", f"keys of {runner.name}"
    kind, plural = resource.gvk.kind, resource.plural
    letters = zip(kind.ljust(len(plural)), plural, strict=False)
    return kind, "".join(cased if cased.lower() == plain else plain for cased, plain in letters)
