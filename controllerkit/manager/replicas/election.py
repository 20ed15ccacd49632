"""Leader election: one replica at a time runs what needs the lease."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

from controllerkit._log import log
from controllerkit.cluster import Clusters
from controllerkit.controller import Work
from controllerkit.errors import Error, LeadershipLost
from controllerkit.manager.group import RunnableGroup
from controllerkit.manager.replicas.holder import LeaseHolder
from controllerkit.manager.replicas.lease_settings import Lease
from controllerkit.manager.replicas.leases import Leases
from controllerkit.manager.runnable import Runnable
from controllerkit.manager.watchdog import Watchdog
from controllerkit.objects import ListOptions


class _Stage(Enum):
    CAMPAIGNING = auto()  # Or catching up with the last leader's writes.
    STARTING = auto()  # Services open, and `initial_sync` runs.
    LEADING = auto()


class Election:
    """The coordinator that gives all work to the holder of one Lease."""

    accepts = None

    def __init__(
        self,
        clusters: Clusters,
        group: RunnableGroup,
        lease: Lease,
        identity: str,
        fail: Callable[[BaseException], None],
        watchdog: Watchdog,
    ) -> None:
        self.admits = False
        self._clusters = clusters
        self._group = group
        self._fail = fail
        by_name = ListOptions(fields={"metadata.name": lease.name})
        self._leases = Leases(clusters.hub.unfenced, lease, identity, by_name)
        self.holder = LeaseHolder(self._leases, lease.name, {}, self._lost, watchdog)
        self._stage = _Stage.CAMPAIGNING

    @property
    def in_transition(self) -> bool:
        taking = self.holder.valid or self.holder.held_by_another() is None
        return self._stage is not _Stage.LEADING and taking

    def governs(self, work: Work) -> bool:
        return True

    def check_write(self, key: Any) -> None:
        if not self.holder.valid:
            raise LeadershipLost(
                f"refusing to write: this replica does not hold {self.holder}; "
                "what must write on every replica needs needs_lease=False"
            )

    async def prepare(self) -> None:
        await self._leases.open(self._clusters.hub.sync_timeout)
        if self._leases.get(self.holder.name) is None:
            await self._leases.check_can_create(self.holder.name)

    async def run(self) -> None:
        """Return once this replica leads, and all that waited for that has started."""
        await self.holder.win()
        log.info("leading", lease=self.holder.name, identity=self._leases.identity)
        await self._clusters.catch_up()
        try:
            if self.holder.valid:
                self._stage, self.admits = _Stage.STARTING, True
                await self._group.begin_deferred()
        finally:
            self._stage = _Stage.LEADING

    async def release(self, runnables: Sequence[Runnable]) -> None:
        """If work that needs the lease still runs, the Lease is left to run out."""
        busy = self._stage is _Stage.STARTING or any(each.busy for each in runnables)
        await self.holder.stop()
        try:
            if busy:
                log.warning("not releasing the lease: work still runs", lease=self.holder.name)
            elif await self.holder.vacate():
                log.info("released the lease", lease=self.holder.name)
        except Error as error:
            self._leases.warn("cannot release the lease; it will run out", error)
        finally:
            await self._leases.close()

    def _lost(self, error: BaseException) -> None:
        self.admits = False
        for runnable in self._group.governed_by(self):
            runnable.abort()
        self._fail(error)
