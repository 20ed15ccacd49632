"""Changing the watched kinds while running.

Restarts run one at a time, in call order: build, sync the new informers, drain the old
controllers, start the new ones. Until the old ones are drained, a failure changes nothing.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from controllerkit._tasks import call
from controllerkit.controller import Controller, Reconciler, TrackingRunner, check_arguments
from controllerkit.manager._crew import RELIST_PATIENCE, Crew
from controllerkit.manager._together import together
from controllerkit.objects import GVK, Kind, gvk_of

if TYPE_CHECKING:
    from controllerkit.manager._manager import Manager

Built = Iterable[Reconciler[Any]]
Builder = Callable[["Manager", frozenset[GVK]], Built | Awaitable[Built]]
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


def per_kind(factory: Factory) -> Callable[["Manager", frozenset[GVK]], list[Controller]]:
    """Make a builder that runs `factory(gvk)` for each kind, and keeps those of kinds that stay.

    A controller whose default name is taken is named `kind.version.group`.
    """
    check_arguments(factory, "factory", "gvk")

    def build(manager: "Manager", gvks: frozenset[GVK]) -> list[Controller]:
        this = _building.get() or _Build({}, set())
        found = {
            gvk: this.reusable[factory, gvk] for gvk in gvks if (factory, gvk) in this.reusable
        }
        names = this.taken | {controller.name for controller in found.values()}
        for gvk in sorted(gvks - found.keys()):
            controller = found[gvk] = factory(gvk)
            if not isinstance(controller, Controller):
                raise TypeError(f"factory returned {type(controller).__name__}, not a Controller")
            if controller.name in names and not controller._named:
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


class Kinds:
    """The set of kinds that runs, and the controllers that the builder made for it."""

    def __init__(self, builder: Builder, crew: Crew) -> None:
        self.current: frozenset[GVK] | None = None
        self._builder = builder
        self._crew = crew
        self._built: list[Reconciler[Any]] = []
        self._per_kind: dict[tuple[Factory, GVK], Controller] = {}
        self._turn = asyncio.Lock()

    async def restart(self, kinds: Sequence[Kind], force: bool) -> bool:
        async with self._turn:
            crew = self._crew
            client = crew.host.manager.client
            gvks = frozenset([gvk_of(kind) or (await client.resolve(kind)).gvk for kind in kinds])
            if gvks == self.current and not force:
                return False
            taken = {each.name for each in crew.members()} - {each.name for each in self._built}
            build = _Build({} if force else self._per_kind, taken)
            built = await self._build(build, gvks)
            ours, wanted = set(self._built), set(built)
            synced_before = {cache for cache in crew.host.pool if cache.synced}

            async def relist() -> None:
                caches = {
                    cache
                    for runner in crew.runners()
                    if isinstance(runner, TrackingRunner) and runner.reconciler in wanted
                    for cache in runner.held_caches()
                }
                await together(cache.relist(RELIST_PATIENCE) for cache in caches & synced_before)

            await crew.start(
                [each for each in built if not (each in ours and each in crew)],
                replacing=[each for each in self._built if each not in wanted],
                patient=True,
                when_synced=relist if force else None,
            )
            self.current, self._built, self._per_kind = gvks, built, build.made
            return True

    async def _build(self, build: _Build, gvks: frozenset[GVK]) -> list[Reconciler[Any]]:
        _building.set(build)
        try:
            return await call_builder(self._builder, self._crew.host.manager, gvks)
        finally:
            build.active = False
