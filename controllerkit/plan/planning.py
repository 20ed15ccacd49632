"""Makes one plan, from loading the operator to the result."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from yarl import URL

from controllerkit._guard import Guard
from controllerkit._text import abridged
from controllerkit.client import Client
from controllerkit.client.http import only_dry_runs
from controllerkit.controller import (
    Controller,
    Reconciler,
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
)
from controllerkit.objects import ALL_NAMESPACES, ListOptions, Resource, crd_name
from controllerkit.plan.edits import as_baseline, lay_over, read_edits
from controllerkit.plan.findings import Findings, Plan
from controllerkit.plan.home import find_home
from controllerkit.plan.overlay import DEFINITIONS, Overlay, Record
from controllerkit.plan.planner import Planner
from controllerkit.plan.runs import Runs, loose_tasks

_PROMISE = (
    "a plan runs your code, and cannot undo what that does outside Kubernetes; give a controller "
    "side_effects=False if it does nothing there, or tests ctx.dry_run first"
)
_WEBHOOKS = "The webhooks are not run. Those that are installed judge each write."
_OUTSIDE = "Keys outside -n were not run, so what they would do after these changes is not planned."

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


def make_plan(load: Callable[[], Manager], settings: Settings, show: Callable[[str], None]) -> Plan:
    """`load` runs the user's code, and `show` gets the progress.

    The guards hold from before `load` until the process ends, since the code may leave threads and
    exit handlers behind.
    """
    edits = read_edits(settings.files)
    planner = Planner(on_server=lambda server: _bar(guard, server))

    def waits_at() -> list[str]:
        return run.waits_at() if (run := current_run.get()) else []

    try:
        guard = Guard(
            allow=settings.allow,
            on_stop=lambda call: planner.journal.add("stopped", str(call)),
            waits_at=waits_at,
        )
    except ValueError as error:
        raise ConfigError(str(error)) from None
    _for_good.enter_context(only_dry_runs(planner.answer))
    _for_good.enter_context(guard)
    with suppress(ConfigError):
        _bar(guard, Client().server)
    try:
        manager = load()
    except ConfigError as error:
        step = "; do that in a service, which a plan does not run, and not at the import"
        raise ConfigError(f"{error}{step}" if guard.calls else str(error)) from None
    _bar(guard, manager.client.server)
    return asyncio.run(_Planning(manager, planner, settings, show).run(edits))


def _bar(guard: Guard, server: str) -> None:
    """Another library's writes would be real, so `--allow` never opens an API server to it."""
    url = URL(server)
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

    async def run(self, edits: list[Any]) -> Plan:
        manager, settings = self._manager, self._settings
        if not any(self._may_run(each) for each in manager.runnables):
            raise ConfigError(f"no controller is declared free of side effects: {_PROMISE}")
        if all(each.name in settings.skip for each in filter(self._may_run, manager.runnables)):
            raise ConfigError("--skip leaves no controller to plan")
        contain_exits(asyncio.get_running_loop())
        self._show("Reading the cluster")
        findings = Findings(manager, self._planner)
        async with manager.client.unfenced() as client:
            await self._check_namespaces(client, edits)
            earlier = {overlay: overlay.version for overlay in self._planner.overlays}
            await lay_over(client, edits, next(iter(settings.namespaces), client.namespace))
            laid = [
                (overlay, record)
                for overlay, record in findings.records()
                if record.version > earlier.get(overlay, 0)
            ]
            home = settings.operator_namespace or await find_home(
                client, manager, settings.namespaces
            )
            plan = Plan(server=client.server, operator_namespace=home, given=findings.changes(laid))
            for overlay, record in laid:
                as_baseline(overlay, record)
            client.raw.session.config.namespace = home
            scope = scope_of(manager)
            has_all = isinstance(scope, tuple) and set(scope) <= set(settings.namespaces)
            narrowed = tuple(settings.namespaces) if await self._is_a_tenant(client) else None
            prepare_for_a_plan(manager, self._runs_in_a_plan, self._instead_of_task, narrowed)
            self._planner.journal.denied.clear()  # The plan itself does without these.
            try:
                with wrapping_runs(self._runs.wrap):
                    async with manager:
                        await self._until_rest()
                        findings.note_denied(self._runs)
                        await self._check_crds(client)
                        await findings.read_newly_named_secrets()
                        self._account_for_the_rest(laid)
                        plan.notes = list(self._notes)
                        findings.conclude(plan, self._runs, settings.skip)
            except Forbidden as error:
                steps = f"grant that, or narrow the plan with -n or {NAMESPACES_VARIABLE}"
                raise ConfigError(f"{error}; {steps}") from None
        if settings.namespaces and not has_all and (plan.given or plan.changes):
            plan.notes.append(_OUTSIDE)
        return plan

    async def _check_namespaces(self, client: Client, edits: list[Any]) -> None:
        """A misspelt namespace must not give an empty plan."""
        scope = scope_of(self._manager)
        given = {obj["metadata"].get("name") for obj, _ in edits if obj["kind"] == "Namespace"}
        if isinstance(scope, tuple) and not self._settings.namespaces:
            with suppress(Forbidden):
                if not any([n in given or await client.get("v1/Namespace", n) for n in scope]):
                    raise ConfigError(
                        f"{client.server} has none of the manager's namespaces: {', '.join(scope)}"
                    )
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
        is_context = isinstance(given, AbstractAsyncContextManager)
        if is_context and getattr(given, "side_effects", True) is False:
            return True
        if isinstance(given, WebhookServer):
            self._notes[_WEBHOOKS] = None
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
            self._planner.journal.add("not-run", what)

    async def _until_rest(self) -> None:
        def show_progress() -> None:
            written = sum(len(overlay.written) for overlay in self._planner.overlays)
            self._show(
                f"Planning: {len(self._planner.journal.keys):,} reconciled, {written:,} written"
            )

        try:
            async with asyncio.timeout(self._settings.timeout):
                await self._runs.until_rest(show_progress)
        except TimeoutError:
            busy = "; ".join(islice(self._runs.busy_with(), 3)) or "objects keep changing"
            self._planner.journal.add("unsettled", f"after {self._settings.timeout:g} s, {busy}")

    async def _check_crds(self, client: Client) -> None:
        def report(cls: type[Resource], fields: list[str]) -> None:
            dropped = ", ".join(abridged(fields, 10))
            step = "really apply this release's CRDs first, since -f cannot change a schema"
            self._planner.journal.add("dropped", f"the CRD {crd_name(cls)} drops {dropped}; {step}")

        manager = self._manager
        classes = manager.crds or CustomKinds(manager.runnables).possibly_ours()
        overlay = self._planner.overlay_at(client.raw.session.route)
        installed = [
            c
            for c in classes
            if not (overlay and overlay.is_only_planned(DEFINITIONS, crd_name(c)))
        ]
        await check_crds(client, installed, report)

    def _account_for_the_rest(self, laid: list[tuple[Overlay, Record]]) -> None:
        """What would otherwise let a plan pass for complete, though it has planned nothing."""
        for name in loose_tasks().values():
            self._leave_out(name, f'the rest of the asyncio task "{name}"')
        scope = self._manager.namespaces
        for overlay, record in laid:
            collection, _, key, _ = record.address
            places = {a.key.namespace for a in overlay.watched if a.collection == collection}
            if places and places.isdisjoint(("", key.namespace)) and scope is not None:
                self._planner.journal.add("not-run", f"{key} of -f, whose namespace is not watched")
