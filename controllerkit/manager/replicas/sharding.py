"""This replica's shards: taking, working and handing over.

A shard's Lease names its holder, and is good for as long as that holder is a member. A shard goes
through `_Stage` in order: no key of it runs before the caches have caught up with its last holder,
and its Lease is not given up while one of its keys runs.
"""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Sequence
from enum import Enum, auto
from time import monotonic
from typing import Any

from controllerkit._log import log
from controllerkit._tasks import Supervisor, together
from controllerkit.cluster import Clusters
from controllerkit.controller import Run, Runner, Work
from controllerkit.errors import AlreadyExists, ConfigError, Conflict, Error, LeadershipLost
from controllerkit.manager.group import RunnableGroup
from controllerkit.manager.replicas.lease_settings import (
    GROUP_LABEL,
    SHARD_LABEL,
    Shards,
    shard_lease_name,
)
from controllerkit.manager.replicas.leases import Leases, Record, clock, new_identity
from controllerkit.manager.replicas.membership import Membership, plan
from controllerkit.manager.runnable import Coordinator, Runnable
from controllerkit.manager.watchdog import Watchdog
from controllerkit.objects import Key, ListOptions

_CATCH_UP = "catching up"
_WRITES_AT_ONCE = 4
_GATHER_SECONDS = 0.05


class _Stage(Enum):
    CATCHING_UP = auto()
    WORKING = auto()
    DRAINING = auto()
    RELEASING = auto()


_MAY_WRITE = (_Stage.WORKING, _Stage.DRAINING)


class Sharding:
    """The coordinator that gives each key of a controller to the holder of its shard."""

    admits = True

    def __init__(
        self,
        clusters: Clusters,
        group: RunnableGroup,
        shards: Shards,
        identity: str,
        fail: Callable[[BaseException], None],
        on_lost: Callable[[Coordinator, Shards, BaseException], None],
        watchdog: Watchdog,
    ) -> None:
        self.in_transition = True  # As of the last step.
        self._clusters = clusters
        self._group = group
        self._shards = shards
        self._on_lost = on_lost
        self._watchdog = watchdog
        self._leases = Leases(
            clusters.hub.unfenced, shards, identity, ListOptions(labels={GROUP_LABEL: shards.name})
        )
        self._membership = Membership(
            self._leases, shards, self._lost, watchdog, self._names_in_use
        )
        self._holder = self._membership.holder
        self._names = [shard_lease_name(shards, shard) for shard in range(shards.count)]
        self._stages: dict[int, _Stage] = {}
        self._working_since: dict[int, float] = {}
        self._arrived: set[int] = set()  # Catching up, and not covered by a catch-up under way.
        self._writes = asyncio.Semaphore(_WRITES_AT_ONCE)
        # One task for each Lease that is being changed, by its name, and one to catch up.
        self._tasks: Supervisor[str] = Supervisor(lambda _, error: fail(error))

    @property
    def held(self) -> frozenset[int]:
        stages = self._stages.items() if self._holder.valid else ()
        return frozenset(shard for shard, stage in stages if stage in _MAY_WRITE)

    def governs(self, work: Work) -> bool:
        return work.shardable

    def accepts(self, key: Key) -> bool:
        stage = self._stages.get(self._shards.shard_of(key))
        return stage is _Stage.WORKING and self._holder.valid

    def check_write(self, key: Key, began: float | None) -> None:
        shard = self._shards.shard_of(key)
        if not (self._stages.get(shard) in _MAY_WRITE and self._holder.valid):
            raise LeadershipLost(
                f'refusing to write: this replica does not hold the shard of "{key}", '
                f'"{self._leases.namespace}/{self._names[shard]}"'
            )
        if began is not None and began < self._working_since[shard]:
            raise LeadershipLost(
                f'refusing to write: the shard of "{key}" was given up since this work began'
            )

    async def prepare(self) -> None:
        await self._leases.open(self._clusters.hub.sync_timeout)
        await self._leases.check_can_create(self._holder.name)
        await self._membership.check_count()

    async def run(self) -> None:
        """Follow the plan until cancelled."""
        await self._membership.join()
        try:
            await together([self._follow_plan(), self._membership.check_watch()])
        finally:
            await self._tasks.close()

    async def wait_until_idle(self) -> None:
        await self._group.give_up(self, lambda key: True)

    async def stand_by(self) -> None:
        await self._holder.stop()
        self._stages.clear()
        self._arrived.clear()
        leases = self._leases
        former, leases.identity = leases.identity, new_identity()
        self._membership = Membership(
            leases, self._shards, self._lost, self._watchdog, self._names_in_use, former
        )
        self._holder = self._membership.holder

    async def release(self, runnables: Sequence[Runnable]) -> None:
        """Give up the shards, except those with a key that still runs, which are left to expire."""
        was_member = self._holder.valid
        await self._holder.stop()
        self._stages.clear()
        kept = {self._shards.shard_of(run.shard_key) for run in _runs_of(runnables)}
        try:
            if kept and was_member:
                log.warning("not releasing shards: work still runs", numbers=sorted(kept))
                await self._membership.mark_leaving()
                await self._vacate_all_but(kept)
            elif not kept:
                was_last = was_member and self._membership.takers() == {self._leases.identity}
                await self._membership.leave()
                if was_last:  # No peer is left to take the shards' Leases, so vacate them.
                    await self._vacate_all_but(kept)
        except Error as error:
            self._leases.warn("cannot release the shards; they will run out", error)
        finally:
            await self._leases.close()

    def _names_in_use(self) -> list[str]:
        """The Leases of the shards that this replica has or is about to use. Any thread may ask."""
        stages = self._stages.copy().items()
        return [self._names[shard] for shard, stage in stages if stage is not _Stage.RELEASING]

    async def _follow_plan(self) -> None:
        while self._holder.valid:
            now = clock()
            self._step()
            timed = (*self._membership.records(), *(r for r in self._leases.all() if r.deleted))
            coming = (record.expires for record in timed if record.expires > now)
            await self._leases.wait(min(coming, default=clock() + self._shards.retry_period))

    def _step(self) -> None:
        """Start whatever the Leases, as they are now, call for."""
        leases, members = self._leases, self._membership.records()
        for member in members:
            if member.name not in self._tasks and self._membership.should_evict(member):
                self._spawn(member.name, self._membership.evict(member))
        present = self._membership.peers()
        records = [leases.get(name) for name in self._names]
        wanted = plan([r.holder if r else "" for r in records], self._membership.takers())
        for shard, (name, record) in enumerate(zip(self._names, records, strict=True)):
            mine, wanted_here = leases.is_mine(record), wanted[shard] == leases.identity
            if not mine and shard in self._stages:
                self._drop(shard)
            if name in self._tasks:
                continue
            if mine and not wanted_here:
                working = self._stages.get(shard) is _Stage.WORKING
                self._stages[shard] = _Stage.DRAINING if working else _Stage.RELEASING
                self._spawn(name, self._give(shard))
            elif mine and shard not in self._stages:
                self._stages[shard] = _Stage.CATCHING_UP
                self._arrived.add(shard)
            elif wanted_here and not mine and not (record and record.holder in present):
                self._spawn(name, self._take(shard, record))
        if self._arrived and _CATCH_UP not in self._tasks:
            self._spawn(_CATCH_UP, self._catch_up())
        self.in_transition = len(self._tasks) > 0

    def _spawn(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.spawn(name, work).add_done_callback(lambda _: self._leases.wake())

    async def _take(self, shard: int, seen: Record | None) -> None:
        """Claim a shard. It counts as ours when the watch shows that, since a reply may be lost."""
        leases, name = self._leases, self._names[shard]
        holder = seen.holder if seen and seen.holder != leases.identity else ""
        labels = {GROUP_LABEL: self._shards.name, SHARD_LABEL: str(shard)}
        found = None
        try:
            async with self._writes:
                if not holder or await self._membership.has_left(holder):
                    found = await self._claim(name, seen, labels)
        except Error as error:
            leases.warn("cannot take a shard; still trying", error)
        if found is not None and found.labels.get(GROUP_LABEL) != self._shards.name:
            raise ConfigError(
                f'the Lease "{leases.namespace}/{name}" exists, and lacks the label '
                f"{GROUP_LABEL}={self._shards.name}; delete it, or give the shards another name"
            )
        await leases.wait_past(name, seen)

    async def _claim(self, name: str, seen: Record | None, labels: dict[str, str]) -> Record | None:
        """Return the Lease as written, or the one that stood in the way."""
        try:
            return await self._leases.claim(name, seen, labels)
        except AlreadyExists:
            return await self._leases.read(name)

    async def _catch_up(self) -> None:
        # Shards arrive in bursts, and a catch-up lists every cache, so wait for the burst to end.
        count = 0
        while count != len(self._arrived):
            count = len(self._arrived)
            await asyncio.sleep(_GATHER_SECONDS)
        batch, self._arrived = self._arrived, set()
        await self._clusters.catch_up()
        # A shard that was lost and taken again meanwhile needs the next catch-up.
        ready = {s for s in batch - self._arrived if self._stages.get(s) is _Stage.CATCHING_UP}
        if ready:
            self._stages.update(dict.fromkeys(ready, _Stage.WORKING))
            self._working_since.update(dict.fromkeys(ready, monotonic()))
            log.info("took shards", shards=self._shards.name, numbers=sorted(ready))
            await self._group.gain(self, lambda key: self._shards.shard_of(key) in ready)

    async def _drain(self, shard: int) -> None:
        """End the shard's runs and tasks, and the work in the clusters that belong to it."""
        await self._group.give_up(self, lambda key: self._shards.shard_of(key) == shard)

    async def _give(self, shard: int) -> None:
        await self._drain(shard)
        if shard in self._stages:
            self._stages[shard] = _Stage.RELEASING
        # A release that seems to fail may still land, so keep trying and never resume the shard.
        leases, name = self._leases, self._names[shard]
        while (seen := leases.get(name)) and leases.is_mine(seen):
            try:
                await self._vacate(seen)
            except Error as error:
                leases.warn("cannot release a shard; still trying", error)
            await leases.wait_past(name, seen)

    async def _vacate(self, record: Record) -> None:
        async with self._writes:
            await self._leases.vacate(record)

    async def _vacate_all_but(self, kept: set[int]) -> None:
        async def vacate(record: Record) -> None:
            # An interrupted release may have landed, or a newcomer was quicker.
            with contextlib.suppress(Conflict):
                await self._vacate(record)

        records = (self._leases.get(n) for s, n in enumerate(self._names) if s not in kept)
        await together(vacate(r) for r in records if r and self._leases.is_mine(r))

    def _runs(self, shard: int | None = None) -> list[Run]:
        runs = _runs_of(self._group.governed_by(self))
        return [
            run for run in runs if shard is None or self._shards.shard_of(run.shard_key) == shard
        ]

    def _drop(self, shard: int) -> None:
        """Stop at once on a shard whose Lease no longer names this replica."""
        if self._stages.pop(shard) is not _Stage.RELEASING:
            log.warning("a shard's lease was deleted or overwritten", lease=self._names[shard])
            for run in self._runs(shard):
                run.cancel()
            if self._names[shard] not in self._tasks:  # Otherwise `_give` is draining it already.
                self._spawn(self._names[shard], self._drain(shard))

    def _lost(self, error: BaseException) -> None:
        self._stages.clear()
        for run in self._runs():
            run.cancel()
        self.in_transition = True
        self._on_lost(self, self._shards, error)


def _runs_of(runnables: Sequence[Runnable]) -> list[Run]:
    return [run for each in runnables if isinstance(each, Runner) for run in each.work()]
