"""Where a trial is played: the operator and the stand-ins take turns until all of them rest.

`settle` would not do, since it lists every kind again, which ends a lag.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any

import msgspec

from controllerkit._json import Json
from controllerkit._tasks import call
from controllerkit.client import ApiResource, Client
from controllerkit.errors import ApiError, ConfigError
from controllerkit.manager import Manager, snapshot_of
from controllerkit.testing._check.collector import collect
from controllerkit.testing._check.lens import Lens
from controllerkit.testing._check.life import LONGEST_TURN, Life, caches_of
from controllerkit.testing._check.places import with_place
from controllerkit.testing._check.tap import Tap
from controllerkit.testing._check.workloads import POD, TEMPLATE, Workloads
from controllerkit.testing._check.world import OUTSIDE, Ref, Snapshot, World
from controllerkit.watch import Cache, relist

_LONGEST_START = 300
_LONGEST_REST, _MOST_TURNS = 30, 3000
# A task that has run for so long is taken to run for ever, and is not awaited again.
_TASK_SECONDS = 5
# A cache whose watch takes longer is listed again.
_CATCH_UP_SECONDS = 3
# The stand-ins get a turn when the operator is idle, and at the latest after so many rounds.
_ROUNDS_A_TURN = 3
# A correct operator with a stale cache fights the collector, so a lag must end.
_LONGEST_LAG = 6
_MOST_FIRINGS, _RETRIES = 15, 4


class Unsettled(Exception):
    """The operator does not start, or does not come to rest."""


class Stage:
    """`load` makes the operator afresh, and `connect` a client for it."""

    def __init__(
        self,
        world: World,
        load: Callable[[], Manager],
        connect: Callable[[], Client],
        probe: Callable[[], Any] | None,
    ) -> None:
        self.world = world
        self.workloads = Workloads(world)
        self.tap = Tap(world, self.workloads)
        self.lens = Lens(world.by_uid)
        self.probe = probe
        self.webhooks: Manager | None = None
        self.is_learning = True
        self.last_busy_with: str | None = None
        self.endless_tasks: set[str] = set()
        # What the outside state held when the trial began.
        self.outside_at_start: Json | None = None
        self._load, self._connect = load, connect
        self._life: Life | None = None
        self._ahead = 0.0

    @property
    def life(self) -> Life:
        assert self._life is not None
        return self._life

    @asynccontextmanager
    async def trial(self, subjects: Iterable[Ref]) -> AsyncIterator[None]:
        """Start the operator on an empty cluster, and leave that empty.

        At the end, it gets to clean up after those of the `subjects` that are still there.
        """
        self.outside_at_start = (await self.snapshot()).get(OUTSIDE)
        self._ahead = 0
        try:
            await self.start()
            yield
        except Unsettled:
            raise
        except Exception:
            await self._clean_up(subjects)
            raise
        else:
            await self._clean_up(subjects)
        finally:
            self.last_busy_with = self._life.busy_with() if self._life else None
            await self.stop()
            self.tap.planned = None
            self.tap.end_lag()
            await self.world.reset()

    async def start(self) -> None:
        self.tap.revive()
        self._life = life = Life(self._load(), self._connect(), self.tap)
        snapshot_of(life.manager).clock.advance(self._ahead)
        starting = asyncio.ensure_future(life.start())
        end = monotonic() + _LONGEST_START
        try:
            # A crash may hit a write of the start itself, which then hangs.
            while not (starting.done() or self.tap.is_dead):
                if monotonic() > end:
                    raise Unsettled(f"the operator does not start within {_LONGEST_START} s")
                await asyncio.wait([starting], timeout=0.05)
        finally:
            if not starting.done():
                starting.cancel()
                self.tap.bury()
                await asyncio.wait([starting])
        if not starting.cancelled() and (error := starting.exception()) is not None:
            raise Unsettled(f"the operator does not start: {with_place(error)}")

    async def stop(self) -> None:
        if (life := self._life) is not None:
            self._life = None
            await life.kill()

    async def restart(self) -> None:
        await self.stop()
        await self.start()

    def cached_kinds(self) -> set[ApiResource]:
        return {cache.resource for cache in caches_of(self.life.manager) if cache.resource}

    async def apply(self, objects: Iterable[Json]) -> None:
        for obj in objects:
            await self.world.apply(obj)

    async def delete(self, refs: Iterable[Ref]) -> None:
        await self.world.refresh()
        for ref in refs:
            if (obj := self.world.objects.get(ref)) and ref not in self.world.fixtures:
                await self.world.delete(obj)

    async def snapshot(self) -> Snapshot:
        """The objects that the steps and the operator have made or changed, and the probe's."""
        fixtures = self.world.fixtures
        found = {
            ref: obj
            for ref, obj in self.world.objects.items()
            if not (ref[:2] == POD and TEMPLATE in obj["metadata"].get("labels", ()))
            and not (ref in fixtures and _content(obj) == _content(fixtures[ref]))
        }
        if self.probe is not None:
            found[OUTSIDE] = {"metadata": {}, "value": await look_outside(self.probe)}
        return found

    async def rest(self) -> Snapshot:
        """Play until nothing is left to do, and firing the timers brings nothing new."""
        await self.until_idle()
        state, unchanged = await self.snapshot(), 0
        for _ in range(_MOST_FIRINGS):
            if not self.life.timers() or unchanged >= (
                _RETRIES if any(self.life.failures()) else 1
            ):
                break
            self.life.fire_timers()
            await self.until_idle()
            before, state = state, await self.snapshot()
            unchanged = unchanged + 1 if self.lens.is_alike(before, state) else 0
        return state

    async def wait_out(self, seconds: float) -> AsyncIterator[Snapshot]:
        """Yield the state as time passes: first on the operator's clock, then `seconds` of ours."""
        for _ in range(_RETRIES):
            if timers := self.life.timers():
                self._ahead += max(timers)
                snapshot_of(self.life.manager).clock.advance(max(timers))
                yield await self.rest()
        async for state in self.linger(seconds):
            yield state

    async def linger(self, seconds: float) -> AsyncIterator[Snapshot]:
        """Yield the state for this long, if the operator may do more without being woken."""
        end = self.tap.waited + seconds
        while self.life.may_act_later() and self.tap.waited < end:
            await self.tap.pause(0.1)
            yield await self.rest()

    async def until_idle(self, *, ends_lag: bool = True) -> None:
        world, tap = self.world, self.tap
        began = quiet_since = tap.waited
        rounds = turns = 0
        self.life.runs.clear()
        while True:
            if tap.is_dead:
                await self.restart()
            life = self.life
            await world.refresh()
            shown = world.objects
            await self._let_caches_catch_up()
            has_run = await life.run_round()
            rounds += has_run
            if (key := life.hot_key()) is not None:
                last = tap.writes[-1] if tap.writes else None
                doing = f", last to {last.what}{last.place and f' ({last.place})'}" if last else ""
                raise Unsettled(f"{key} never settles: it runs again and again{doing}")
            if turns > _MOST_TURNS:
                raise Unsettled("the operator never settles: objects keep changing")
            if tap.waited - began > _LONGEST_REST:
                why = life.busy_with() or "objects keep changing"
                raise Unsettled(f"the operator is still busy after {_LONGEST_REST} s: {why}")
            if tap.is_dead or (has_run and rounds % _ROUNDS_A_TURN):
                continue
            has_changed = await self.let_kubernetes_act() or world.objects != shown
            if has_run or has_changed:
                quiet_since, turns = tap.waited, turns + 1
            is_stuck = tap.waited - quiet_since > LONGEST_TURN
            is_quiet = is_stuck or not (has_run or has_changed or life.busy_with())
            if tap.lagging and (rounds >= _LONGEST_LAG or is_quiet):
                if not ends_lag:
                    return
                tap.end_lag()
            elif has_run or has_changed:
                pass
            elif self._is_busy():
                if is_stuck:  # A run or a task may wait for what another key does later.
                    quiet_since = tap.waited
                    life.fire_timers()
                await tap.pause(0.005)
            elif not await self._is_missing_something():
                return

    async def let_kubernetes_act(self) -> bool:
        """Give each stand-in one turn. Return whether anything has changed."""
        before = self.world.objects
        await self.world.refresh()
        await collect(self.world)
        await self.world.refresh()
        await self.workloads.take_turn()
        await self.world.refresh()
        return self.world.objects != before

    def _is_busy(self) -> bool:
        tasks = self.life.tasks()
        overdue = {name for name, seconds in tasks.items() if seconds > _TASK_SECONDS}
        if self.is_learning:
            self.endless_tasks |= overdue
        return bool(tasks.keys() - overdue - self.endless_tasks or self.life.busy_with())

    async def _is_missing_something(self) -> bool:
        """Look for what was written without a client of ours, unless the clean runs had none."""
        world = self.world
        if await world.refresh():
            return True
        if (self.is_learning or world.has_unseen_writers) and await world.refresh(everything=True):
            world.has_unseen_writers = True
            return True
        return self.tap.is_dead or self._is_busy()

    async def _let_caches_catch_up(self) -> None:
        lagging, end = self.tap.lagging, monotonic() + _CATCH_UP_SECONDS
        caches = [
            cache
            for cache in caches_of(self.life.manager)
            if not (lagging and cache.gvk and cache.gvk[::2] == lagging.gvk[::2])
        ]
        for cache in [*caches, *(caches_of(self.webhooks) if self.webhooks else ())]:
            if cache.resource is None or not isinstance(cache.source, Client) or cache.options.raw:
                continue
            if await self.world.follow(cache.resource):
                while not (
                    self.tap.is_dead or cache.paused or cache.closed or self._is_current(cache)
                ):
                    if monotonic() > end:
                        await relist(cache, _LONGEST_REST)
                        break
                    await asyncio.sleep(0.001)
                    # A cache may also be ahead of us, by a write that we did not see.
                    await self.world.refresh(everything=end - monotonic() < _CATCH_UP_SECONDS - 0.1)

    def _is_current(self, cache: Cache) -> bool:
        """Whether it shows the cluster as it was last listed, or later."""
        assert cache.resource is not None
        kind, options = cache.resource.gvk[::2], cache.options
        versions = {entry.key: int(entry.version) for entry in cache.entries()}
        for ref, obj in self.world.objects.items():
            if (
                ref[:2] == kind
                and cache.informer_for(ref.key) is not None
                and options.label_selector.matches(obj["metadata"].get("labels", {}))
                and options.field_selector.matches(obj)
                and versions.pop(ref.key, 0) < int(obj["metadata"]["resourceVersion"])
            ):
                return False
        return all(version > self.world.listed_at.get(kind, 0) for version in versions.values())

    async def _clean_up(self, subjects: Iterable[Ref]) -> None:
        """Let the operator remove what it has made outside, which the next trial would meet."""
        self.tap.planned = None
        self.tap.end_lag()
        await self.world.refresh()
        objects = self.world.objects
        present = [ref for ref in subjects if ref in objects]
        if any(self.probe or objects[ref]["metadata"].get("finalizers") for ref in present):
            with suppress(ApiError, Unsettled):
                if self._life is None:
                    await self.start()
                await self.delete(present)
                await self.rest()


async def look_outside(probe: Callable[[], Any]) -> Any:
    """A copy of what the probe gives, since the operator may go on to change the original."""
    try:
        found = await call(probe)
        return msgspec.json.decode(msgspec.json.encode(found, enc_hook=str, order="deterministic"))
    except Exception as error:
        raise ConfigError(f"the probe failed: {with_place(error)}") from error


def _content(obj: Json) -> Json:
    ignored = dict.fromkeys(("resourceVersion", "managedFields"))
    return obj | {"metadata": obj["metadata"] | ignored}
