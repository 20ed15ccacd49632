"""What is put to the test: a manager's controllers, two change streams and an inventory.

The callbacks fail and dawdle while a storm lasts, and note the state that each success saw. There
is no resync and no requeue, so that nothing hides a lost change.
"""

import asyncio
import random
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import controllerkit as ck
from controllerkit.inventory import KubernetesCollector
from controllerkit.queue import ExponentialBackoff
from tests.chaos.world import (
    CONFIG_MAP,
    OUR_FINALIZER,
    SECRET,
    SELECTED,
    Objects,
    Report,
    World,
    comparable,
    state_of,
)
from tests.support.operators import caches_of

_RECONCILE_TIMEOUT = 5


class Injected(ck.Error):
    """A callback failed on purpose."""


def children_of(widget: dict[str, Any]) -> dict[ck.Key, dict[str, str]]:
    """The data of each child. With the UID in their names, no orphan is in a successor's way."""
    metadata, spec = widget["metadata"], widget["spec"]
    names = (f"child-{metadata['uid']}-{number}" for number in range(spec["children"]))
    return {ck.Key(metadata["namespace"], name): {"value": spec["value"]} for name in names}


def value_of(secret: dict[str, Any] | None) -> str:
    return secret["data"]["value"] if secret else "missing"


def _note(reconciled: dict[ck.Key, str], key: ck.Key, obj: dict[str, Any] | None) -> None:
    if obj is None:
        reconciled.pop(key, None)
    else:
        reconciled[key] = state_of(obj)


class Consumer:
    """Builds a copy of a kind from nothing but a stream's changes."""

    def __init__(self, kind: ck.GVK, options: ck.ListOptions) -> None:
        self.kind, self.options = kind, options
        self.objects: Objects = {}

    def take(self, change: ck.Change[dict[str, Any]], report: Report) -> None:
        known, obj = self.objects.pop(change.key, None), comparable(change.object)
        expected = None if change.type is ck.ChangeType.ADD else obj["metadata"]["uid"]
        if (known and known["metadata"]["uid"]) != expected:
            detail = f"{change.type} of {state_of(obj)} after {state_of(known)}"
            report.found("stream order", f"{self.kind.kind} {change.key}", detail)
        if change.type is not ck.ChangeType.DELETE:
            self.objects[change.key] = obj


class Subjects:
    """`reconciled` has, for each kind, the last state of each object that a run has dealt with.

    A key's entry in `interludes` is awaited once, inside a run that has just read the object.
    """

    def __init__(self, world: World, client: ck.Client, folder: Path, report: Report) -> None:
        self.stormy = False
        self.reconciled: defaultdict[ck.GVK, dict[ck.Key, str]] = defaultdict(dict)
        self.awaiting_cleanup: dict[str, ck.Key] = {}
        self.held: set[tuple[ck.GVK, ck.Key]] = set()
        self.interludes: dict[ck.Key, Callable[[], Awaitable[None]]] = {}
        self._world, self._client, self._report = world, client, report
        self._rng = random.Random(f"{report.seed} callbacks")
        self._wanted: Sequence[ck.GVK] = ()
        selected = ck.ListOptions(labels=SELECTED)
        self.scopes = {CONFIG_MAP: selected, world.widget: selected}
        widgets = ck.Controller(
            world.classes[world.widget],
            self._reconcile_widget,
            options=selected,
            owns=[CONFIG_MAP],
            reads=[SECRET],
            finalizer=ck.Finalizer(OUR_FINALIZER, self._clean_up_widget),
            rate_limiter=ExponentialBackoff(0.01, 1),
            timeout=_RECONCILE_TIMEOUT,
        )
        self.manager = ck.Manager(
            widgets,
            self._observer(CONFIG_MAP),
            client=client,
            name="chaos",
            namespaces=world.namespaces,
            builder=ck.per_kind(self._observer),
            drain_timeout=0.5,
        )
        self.consumers = [
            Consumer(CONFIG_MAP, selected.replace(namespace=world.home)),
            Consumer(world.gadget, ck.ListOptions()),
        ]
        self.inventory_options = ck.ListOptions(namespace=world.home)
        self.collector = KubernetesCollector(
            "chaos",
            client,
            world.kinds,
            folder / "inventory.db",
            self.inventory_options,
            secret_values=True,
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self.manager)
            await stack.enter_async_context(self.collector)
            tasks = await stack.enter_async_context(asyncio.TaskGroup())
            for consumer in self.consumers:
                changes = ck.changes(self._client, consumer.kind, consumer.options)
                tasks.create_task(self._consume(consumer, await stack.enter_async_context(changes)))
            yield

    async def restart(self, kinds: Sequence[ck.GVK], force: bool = False) -> None:
        self._wanted = kinds
        await self.manager.restart(kinds, force)
        for kind in set(self._world.changing_kinds).difference(kinds):
            self.reconciled.pop(kind, None)  # Nobody will hear of its deletes.

    def caches(self) -> list[Any]:
        """Every cache, also the narrowed ones that `manager.list` does not read."""
        return caches_of(self.manager)

    async def all_have(self, kind: ck.GVK, key: ck.Key) -> bool:
        """Whether the controller, every cache and stream, and the inventory have seen an object."""
        copies = [
            self.reconciled[kind],
            *(cache.store.entries for cache in self.caches() if cache.name == str(kind)),
            *(consumer.objects for consumer in self.consumers if consumer.kind == kind),
            {ck.Key.of(obj) for obj in await self.collector.db.list(kind)},
        ]
        return all(key in copy for copy in copies)

    def _observer(self, kind: ck.GVK) -> ck.Controller:
        """A controller that writes only Events, so no own write can hide a lost run."""
        # Taken now, so that a run which outlasts its kind leaves no note for the next controller.
        reconciled = self.reconciled[kind]
        # Always the same Event: the manager remembers thousands, which would look like a leak.
        metadata = {"namespace": self._world.home, "name": "ledger"}
        ledger = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}

        async def observe(key: ck.Key, ctx: ck.Context) -> None:
            async with self._holding(kind, key):
                obj = await ctx.get(kind, key)
                if obj is not None and (interlude := self.interludes.pop(key, None)):
                    await interlude()
                if self.stormy and kind in self._wanted and self._rng.random() < 0.01:
                    # This run's successor now starts while the key is still held.
                    await self.manager.restart(self._wanted, force=True)
                    self._report.upheavals["restart from a reconcile"] += 1
                    await asyncio.sleep(0.2)
                await self._misbehave()
                ctx.event(ledger, "Observed", "an object was reconciled")
                _note(reconciled, key, obj)

        options, limiter = self.scopes.get(kind), ExponentialBackoff(0.01, 1)
        return ck.Controller(kind, observe, options=options, workers=3, rate_limiter=limiter)

    async def _reconcile_widget(self, key: ck.Key, ctx: ck.Context) -> None:
        kind = self._world.widget
        async with self._holding(kind, key):
            widget = await ctx.get(self._world.classes[kind], key)
            if widget is None:
                _note(self.reconciled[kind], key, None)
                return
            read = ck.to_dict(widget)
            if OUR_FINALIZER in (widget.metadata.finalizers or ()):
                self.awaiting_cleanup[widget.metadata.uid] = key
            async with ctx.status(widget) as status:
                status.secret_value = value_of(await ctx.get(SECRET, widget.spec.secret))
                for child, data in children_of(read).items():
                    metadata = {"name": child.name, "labels": {"child": "yes"}}
                    body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}
                    await ctx.apply(body | {"data": data}, owner=widget)
                await self._misbehave(may_hang=True)
                await ctx.prune(widget)
            _note(self.reconciled[kind], key, read)

    async def _clean_up_widget(self, widget: Any, ctx: ck.Context) -> None:
        kind, key = self._world.widget, ck.Key.of(widget)
        async with self._holding(kind, key):
            await self._misbehave(may_hang=True)
            await ctx.prune(widget)
            self.awaiting_cleanup.pop(widget.metadata.uid, None)
            _note(self.reconciled[kind], key, None)

    @asynccontextmanager
    async def _holding(self, kind: ck.GVK, key: ck.Key) -> AsyncIterator[None]:
        if (kind, key) in self.held:
            self._report.found("held twice", f"{kind.kind} {key}", "a run began during another")
        self.held.add((kind, key))
        outcome = "failed"
        try:
            yield
            outcome = "succeeded"
        except asyncio.CancelledError:
            outcome = "cancelled"
            raise
        finally:
            self.held.discard((kind, key))
            self._report.reconciles[outcome] += 1

    async def _misbehave(self, may_hang: bool = False) -> None:
        if not self.stormy:
            return
        luck = self._rng.random()
        if luck < 0.1:
            raise Injected("bad luck")
        if luck < 0.35:
            await asyncio.sleep(self._rng.expovariate(1 / 0.25))
        elif luck < 0.355 and may_hang:
            await asyncio.Event().wait()

    async def _consume(self, consumer: Consumer, stream: Any) -> None:
        async for change in stream:
            consumer.take(change, self._report)
            if self.stormy and self._rng.random() < 0.2:
                await asyncio.sleep(self._rng.random())  # Changes merge meanwhile.
