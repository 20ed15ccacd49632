"""What must become true once the faults stop.

The checks only look. `settle` would list again, and so repair what they are here to find.
"""

import asyncio
import json
from collections.abc import Iterator, Sequence

import controllerkit as ck
from tests.chaos.fleet import ChangingFleet
from tests.chaos.replicas import Replicas
from tests.chaos.subjects import Subjects, children_of, value_of
from tests.chaos.world import (
    CONFIG_MAP,
    OUR_FINALIZER,
    SECRET,
    Finding,
    Objects,
    Report,
    World,
    brief,
    comparable,
    state_of,
)

Truth = dict[ck.GVK, Objects]


class Checks:
    def __init__(
        self,
        world: World,
        client: ck.Client,
        subjects: Subjects,
        others: Sequence[Replicas | ChangingFleet],
        report: Report,
        patience: float,
    ) -> None:
        self._world, self._client, self._subjects = world, client, subjects
        self._report, self._patience = report, patience
        self._others = others
        self._reported: set[tuple[str, str]] = set()

    async def converge(self, *, copies_only: bool = False) -> bool:
        """Wait until every check passes, or report the failures. A lasting one is reported once."""
        now = asyncio.get_running_loop().time
        deadline, pause = now() + self._patience, 0.05
        while True:
            late = now() > deadline
            try:
                problems = await self._problems(copies_only)
            except ck.Error as error:
                problems = [Finding("server", "reading", str(error))]
            new = [problem for problem in problems if problem[:2] not in self._reported]
            if late or not new:
                break
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 1)
        self._reported = {problem[:2] for problem in problems}
        for problem in new:
            self._report.found(*problem)
        return not new

    async def _problems(self, copies_only: bool) -> list[Finding]:
        subjects = self._subjects
        truth = {kind: await self._world.read(self._client, kind) for kind in self._world.kinds}
        problems = [*self._health(), *self._caches(truth)]
        for consumer in subjects.consumers:
            wanted = _within(consumer.options, truth[consumer.kind])
            problems += _differences("stream", consumer.kind.kind, consumer.objects, wanted)
        if not copies_only:
            problems += [*self._last_states(truth), *self._widgets(truth)]
            problems += [Finding("idle", f"{k.kind} {key}", "runs") for k, key in subjects.held]
            for other in self._others:
                problems += await other.problems()
        for kind, objects in truth.items():
            rows = {ck.Key.of(o): comparable(o) for o in await subjects.collector.db.list(kind)}
            wanted = _within(subjects.inventory_options, objects)
            problems += _differences("inventory", kind.kind, rows, wanted)
        return problems

    def _health(self) -> Iterator[Finding]:
        for problem in self._subjects.manager.health().problems:
            yield Finding("health", *problem.split(": ", 1))
        if not (collector := self._subjects.collector).has_parity:
            yield Finding("health", "inventory", collector.reason)

    def _caches(self, truth: Truth) -> Iterator[Finding]:
        for cache in self._subjects.caches():
            kind = ck.GVK.parse(cache.name)
            held = {key: comparable(json.loads(e.data)) for key, e in cache.store.entries.items()}
            wanted = _within(cache.options, truth[kind])
            name = f"selected {kind.kind}" if cache.narrowed else kind.kind
            if cache.spec.metadata_only:
                name = f"metadata of {name}"
                wanted = {key: {"metadata": obj["metadata"]} for key, obj in wanted.items()}
            yield from _differences("cache", name, held, wanted)

    def _last_states(self, truth: Truth) -> Iterator[Finding]:
        subjects, widget = self._subjects, self._world.widget
        for kind in (CONFIG_MAP, widget, *subjects.manager.kinds):
            objects = _within(subjects.scopes.get(kind, ck.ListOptions()), truth[kind])
            reconciled = subjects.reconciled[kind]
            for key in objects.keys() | reconciled.keys():
                if kind == widget and _is_terminating(truth[kind].get(key)):
                    reconciled.pop(key, None)  # It goes to the finalizer instead.
                    continue
                last, stored = reconciled.get(key, state_of(None)), state_of(objects.get(key))
                if last != stored:
                    detail = f"the last success saw {last}, and the server has {stored}"
                    yield Finding("last state", f"{kind.kind} {key}", detail)

    def _widgets(self, truth: Truth) -> Iterator[Finding]:
        subjects, widgets = self._subjects, truth[self._world.widget]
        alive = {widget["metadata"]["uid"] for widget in widgets.values()}
        for uid, key in subjects.awaiting_cleanup.items():
            if uid not in alive:
                yield Finding("finalizer", f"Widget {key}", f"UID {uid} went without its cleanup")
        selected = _within(subjects.scopes[self._world.widget], widgets)
        for key, widget in widgets.items():
            metadata, subject = widget["metadata"], f"Widget {key}"
            held = OUR_FINALIZER in metadata.get("finalizers", ())
            if _is_terminating(widget):
                if held:
                    yield Finding("finalizer", subject, f"never removed: {brief(metadata)}")
            elif key in selected:
                if not held:
                    yield Finding("finalizer", subject, f"never added: {brief(metadata)}")
                secret = truth[SECRET].get(ck.Key(key.namespace, widget["spec"]["secret"]))
                status = {
                    "observedGeneration": metadata["generation"],
                    "secretValue": value_of(secret),
                }
                if widget.get("status") != status:
                    yield Finding("status", subject, f"{widget.get('status')} should be {status}")
                children = {
                    child_key: child["data"]
                    for child_key, child in truth[CONFIG_MAP].items()
                    if metadata["uid"] in child_key.name
                }
                if children != (wanted := children_of(widget)):
                    yield Finding("children", subject, f"{children} should be {wanted}")


def _is_terminating(obj: dict | None) -> bool:
    return obj is not None and "deletionTimestamp" in obj["metadata"]


def _within(options: ck.ListOptions, objects: Objects) -> Objects:
    return {
        key: obj
        for key, obj in objects.items()
        if (options.namespace is None or key.namespace in (options.namespace, ""))
        and options.label_selector.matches(obj["metadata"].get("labels", {}))
    }


def _differences(check: str, name: str, copy: Objects, wanted: Objects) -> Iterator[Finding]:
    for key in sorted(copy.keys() | wanted.keys()):
        if (ours := copy.get(key)) != (theirs := wanted.get(key)):
            show = brief if state_of(ours) == state_of(theirs) else state_of
            detail = f"it holds {show(ours)}, and the server {show(theirs)}"
            yield Finding(check, f"{name} {key}", detail)
