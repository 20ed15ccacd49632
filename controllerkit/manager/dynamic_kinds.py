"""Changing the watched kinds while running.

Restarts run one at a time, in call order: build, sync the new informers, drain the old
controllers, start the new ones. Until the old ones are drained, a failure changes nothing.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

from controllerkit._tasks import call, together
from controllerkit.cluster import RELIST_PATIENCE, Cluster
from controllerkit.controller import (
    Controller,
    ManagerView,
    Reconciler,
    check_arguments,
)
from controllerkit.manager.group import RunnableGroup, Stage
from controllerkit.objects import GVK, Kind, gvk_of
from controllerkit.watch import relist

Built = Iterable[Reconciler[Any]]
Builder = Callable[[Any, frozenset[GVK]], Built | Awaitable[Built]]
Factory = Callable[[GVK], Controller]


class _Build:
    """One call of the builder. `reusable` and `made` are what `per_kind` builders remember.

    `taken` are the names of the runnables that the builder did not make.
    """

    def __init__(self, reusable: dict[tuple[Factory, GVK], Controller], taken: set[str]) -> None:
        self.taken = taken
        self.reusable = reusable
        self.made: dict[tuple[Factory, GVK], Controller] = {}
        self.active = True


_building: ContextVar[_Build | None] = ContextVar("controllerkit_build", default=None)


def refuse_inside_builder(what: str) -> None:
    if (build := _building.get()) is not None and build.active:
        raise RuntimeError(f"a builder cannot call {what}: it only returns the controllers to run")


def per_kind(factory: Factory) -> Callable[[ManagerView, frozenset[GVK]], list[Controller]]:
    """Make a builder that runs `factory(gvk)` for each kind, and keeps those of kinds that stay.

    A controller whose default name is taken is named `kind.version.group`.
    """
    check_arguments(factory, "factory", "gvk")

    def build(manager: ManagerView, gvks: frozenset[GVK]) -> list[Controller]:
        this = _building.get() or _Build({}, set())
        found = {
            gvk: this.reusable[factory, gvk] for gvk in gvks if (factory, gvk) in this.reusable
        }
        names = this.taken | {controller.name for controller in found.values()}
        for gvk in sorted(gvks - found.keys()):
            controller = found[gvk] = factory(gvk)
            if not isinstance(controller, Controller):
                raise TypeError(f"factory returned {type(controller).__name__}, not a Controller")
            if controller.name in names and controller._has_default_name:
                controller.name = f"{gvk.kind.lower()}.{gvk.version}.{gvk.group}".rstrip(".")
            names.add(controller.name)
        this.made.update(((factory, gvk), controller) for gvk, controller in found.items())
        return [found[gvk] for gvk in sorted(found)]

    return build


async def call_builder(
    builder: Builder, manager: object, gvks: frozenset[GVK]
) -> list[Reconciler[Any]]:
    result = await call(builder, manager, gvks)
    built = list(result) if isinstance(result, Iterable) else [result]
    for each in built:
        if not isinstance(each, Reconciler):
            raise TypeError(f"a builder returns controllers, not {type(each).__name__}")
    return built


class DynamicKinds:
    """The set of kinds that runs, and the controllers that the builder made for it."""

    def __init__(
        self, builder: Builder, manager: ManagerView, hub: Cluster, group: RunnableGroup
    ) -> None:
        self.current: frozenset[GVK] | None = None
        self._builder = builder
        self._manager = manager
        self._hub = hub
        self._group = group
        self._built: list[Reconciler[Any]] = []
        self._per_kind: dict[tuple[Factory, GVK], Controller] = {}
        self._turn = asyncio.Lock()

    async def restart(self, kinds: Sequence[Kind], force: bool) -> bool:
        async with self._turn:
            group, client = self._group, self._manager.client
            gvks = frozenset([gvk_of(kind) or (await client.resolve(kind)).gvk for kind in kinds])
            if gvks == self.current and not force:
                return False
            taken = {m.name for m in group.members() if m.stage is not Stage.LEAVING}
            taken -= {each.name for each in self._built}
            build = _Build({} if force else self._per_kind, taken)
            built = await self._build(build, gvks)
            ours, wanted = set(self._built), set(built)
            synced_before = {cache for cache in self._hub.caches if cache.settled}

            async def relist_held() -> None:
                runners = (each for each in group.runners() if each.reconciler in wanted)
                caches = {cache for runner in runners for cache in runner.view.held}
                await together(relist(cache, RELIST_PATIENCE) for cache in caches & synced_before)

            await group.start(
                [each for each in built if not (each in ours and each in group)],
                replacing=[each for each in self._built if each not in wanted],
                tolerant=True,
                when_synced=relist_held if force else None,
            )
            self.current, self._built, self._per_kind = gvks, built, build.made
            return True

    async def _build(self, build: _Build, gvks: frozenset[GVK]) -> list[Reconciler[Any]]:
        _building.set(build)
        try:
            return await call_builder(self._builder, self._manager, gvks)
        finally:
            build.active = False
