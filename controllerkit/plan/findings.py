"""Collects what a plan has found, once its manager has come to rest."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from controllerkit._json import field_at
from controllerkit._tasks import for_each
from controllerkit.apply import CLAIM, RECORD_LABEL
from controllerkit.client import Client
from controllerkit.controller import Runner
from controllerkit.errors import Error
from controllerkit.manager import Manager, snapshot_of
from controllerkit.objects import Key
from controllerkit.plan import calls
from controllerkit.plan.changes import Change, change_of
from controllerkit.plan.fields import ABSENT
from controllerkit.plan.journal import Cause, Gap
from controllerkit.plan.overlay import Actor, Overlay, Record
from controllerkit.plan.planner import NOT_RUN, Planner
from controllerkit.plan.runs import Runs
from controllerkit.plan.seen_secrets import SECRETS, newly_named
from controllerkit.watch import State

_ANOTHER_INSTALLATION = (
    "A finalizer's claim has the operator's name, selectors and namespace; "
    "if none is meant to change, give --operator-namespace."
)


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


class Findings:
    def __init__(self, manager: Manager, planner: Planner) -> None:
        self._manager = manager
        self._planner = planner

    def records(self) -> list[tuple[Overlay, Record]]:
        return [(overlay, record) for overlay in self._planner.overlays for record in overlay]

    def changes(self, records: list[tuple[Overlay, Record]]) -> list[Change]:
        planner, clusters = self._planner, snapshot_of(self._manager).clusters.all()[::-1]
        names = {planner.overlay_at(each.client.raw.session.route): each.name for each in clusters}
        secrets = planner.secrets
        for _, record in records:
            for data in (record.live, record.now) if record.address.collection == SECRETS else ():
                secrets.note(data)
        found = (change_of(r, names.get(where, where.server), secrets) for where, r in records)
        return [change for change in found if change is not None]

    def note_denied(self, runs: Runs) -> None:
        """The manager's caches show in its health, and its search for finalizers is optional."""
        cached = {
            (calls.Collection.of(cache.resource), namespace or "")
            for cluster in snapshot_of(self._manager).clusters.all()
            for cache in cluster.caches
            if cache.resource is not None
            for namespace in cache.informers
        }
        journal, reconciled = self._planner.journal, runs.reconciled()
        for (collection, _, key, _), needed in list(journal.denied.items()):
            if key.name or not (collection in reconciled or (collection, key.namespace) in cached):
                journal.add("forbidden", needed)

    async def read_newly_named_secrets(self) -> None:
        """Reading one is enough to have it masked."""
        for cluster in snapshot_of(self._manager).clusters.all():
            overlay = self._planner.overlay_at(cluster.client.raw.session.route)
            keys = {
                Key(record.address.key.namespace, name)
                for record in overlay or ()
                for name in newly_named(record.live, record.now)
            }
            await for_each(keys, partial(_try_to_read, cluster.client))

    def conclude(self, plan: Plan, runs: Runs, accepted: Collection[str]) -> None:
        """`accepted` has the reasons of waits that leave the plan complete."""
        plan.changes = self.changes(self.records())
        plan.gaps = [*self._gaps(runs), *self._troubles(), *self._partial_sets()]
        explained = {gap.actor for gap in plan.gaps}
        for runner, actor, wait in runs.waits():
            if (
                wait.reason in accepted
                or actor in explained
                or self._says(runner, actor, wait.reason)
            ):
                plan.waits.append((actor, str(wait)))
            else:
                plan.gaps.append(Gap("waiting", str(wait), actor))
        fields = (each for change in plan.changes for each in change.fields)
        if any(CLAIM in each.path and ABSENT not in (each.old, each.new) for each in fields):
            plan.notes.append(_ANOTHER_INSTALLATION)
        if timers := list(runs.timers()):
            plan.notes.append(_about_timers(len(timers), min(timers)))
        for runner in runs.runners():
            name = runner.name, runner.keys.cluster
            keys = plan.reconciled.setdefault(_subjects_of(runner), set())
            keys.update(actor for actor in self._planner.journal.keys if actor[:2] == name)

    def _gaps(self, runs: Runs) -> list[Gap]:
        """A run that was stopped also fails, and one line says enough."""
        journal = self._planner.journal
        lasting = list(journal.gaps)
        stopped = {gap.actor for gap in lasting if gap.cause == "stopped"}
        failures = [
            g for g in runs.failures() if g.actor not in stopped and NOT_RUN not in g.message
        ]
        failed = {gap.actor for gap in failures}
        passing = [
            Gap("failed", message, actor)
            for actor, trace in journal.keys.items()
            for message in dict.fromkeys(trace.refusals)
            if actor not in failed
        ]
        return [*failures, *passing, *lasting]

    def _says(self, runner: Runner, actor: Actor, reason: str) -> bool:
        """Whether the key's object shows this wait, so that the running operator has it too."""
        own, key = runner.view.own, actor.key
        if own is None or own.resource is None or not isinstance(key, Key):
            return False
        overlay = self._planner.overlay_at(runner.view.client.raw.session.route)
        collection = calls.Collection.of(own.resource)
        record, entry = overlay and overlay.get(calls.Address(collection, "", key)), own.get(key)
        data = record.live if record else entry and entry.data
        conditions = field_at(calls.decode(data or b"{}"), ("status", "conditions")) or ()
        return any(field_at(each, ["reason"]) == reason for each in conditions)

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

    def _partial_sets(self) -> Iterator[Gap]:
        """A set's search for lost members raises nothing. It marks the record that it rebuilds."""
        for _, record in self.records():
            if _is_a_partial_record(record.now) and not _is_a_partial_record(record.live):
                cause = "has lost its record, and not every kind could be searched for its objects"
                yield Gap("unknown", f"a set {cause}", next(iter(record.actors), None))


def _is_a_partial_record(data: bytes | None) -> bool:
    if data is None or RECORD_LABEL.encode() not in data:
        return False
    return bool(field_at(calls.decode(data), ("data", "partial")) == "true")


def _about_timers(count: int, first: float) -> str:
    keys = f"{count:,} key{'s' * (count != 1)}"
    delay = f"{first:.0f} s" if first < 120 else f"{first / 60:,.0f} min"
    return f"{keys} would run again by a timer, the first in about {delay}. That is not planned."


async def _try_to_read(client: Client, secret: Key) -> None:
    with suppress(Error, ValueError):
        await client.get("v1/Secret", secret)


def _subjects_of(runner: Runner) -> tuple[str, str]:
    """What one of a controller's keys is, and what several are."""
    if runner.view.own is None or (resource := runner.view.own.resource) is None:
        return f"key of {runner.name}", f"keys of {runner.name}"
    kind, plural = resource.gvk.kind, resource.plural
    stem = kind[:-1]  # The plural may change the last letter, as in NetworkPolicies.
    return kind, stem + plural[len(stem) :] if plural.startswith(stem.lower()) else plural
