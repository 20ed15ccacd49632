"""Leader election: one replica at a time runs what needs the lease."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from time import monotonic
from typing import Any

from controllerkit._log import log
from controllerkit.cluster import Clusters
from controllerkit.controller import Work
from controllerkit.errors import Error, LeadershipLost
from controllerkit.manager.group import RunnableGroup
from controllerkit.manager.replicas.holder import LeaseHolder
from controllerkit.manager.replicas.lease_settings import Lease
from controllerkit.manager.replicas.leases import Leases, new_identity
from controllerkit.manager.runnable import Coordinator, Runnable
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
        on_lost: Callable[[Coordinator, Lease, BaseException], None],
        watchdog: Watchdog,
    ) -> None:
        self.admits = False
        self._clusters = clusters
        self._group = group
        self._lease = lease
        self._on_lost = on_lost
        self._watchdog = watchdog
        by_name = ListOptions(fields={"metadata.name": lease.name})
        self._leases = Leases(clusters.hub.unfenced, lease, identity, by_name)
        self.holder = LeaseHolder(self._leases, lease.name, {}, self._lost, watchdog)
        self._stage = _Stage.CAMPAIGNING
        self._won_at = 0.0

    @property
    def in_transition(self) -> bool:
        taking = self.holder.valid or self.holder.held_by_another() is None
        return self._stage is not _Stage.LEADING and taking

    def governs(self, work: Work) -> bool:
        return True

    def check_write(self, key: Any, began: float | None) -> None:
        if not self.holder.valid:
            raise LeadershipLost(
                f"refusing to write: this replica does not hold {self.holder}; "
                "to write on every replica, use manager.client.unfenced(), "
                "or give the runnable needs_lease=False"
            )
        if began is not None and began < self._won_at:
            raise LeadershipLost(f"refusing to write: {self.holder} was lost since this work began")

    def excuses(self, error: BaseException) -> bool:
        """Whether this failure of the leader's work came with a loss, so that it will run anew."""
        if self.holder.valid or self._lease.on_loss == "stop":
            return False
        if not isinstance(error, LeadershipLost):
            log.failure("work failed after the lease was lost", error)
        return True

    async def prepare(self) -> None:
        await self._leases.open(self._clusters.hub.sync_timeout)
        if self._leases.get(self.holder.name) is None:
            await self._leases.check_can_create(self.holder.name)

    async def run(self) -> None:
        """Return once this replica leads, and all that waited for that has started."""
        await self.holder.win()
        self._won_at = monotonic()
        log.info("leading", lease=self.holder.name, identity=self._leases.identity)
        await self._clusters.catch_up()
        try:
            if self.holder.valid:
                self._stage, self.admits = _Stage.STARTING, True
                await self._group.term.begin()
        except Exception as error:
            if not self.excuses(error):
                raise
        finally:
            self._stage = _Stage.LEADING

    async def wait_until_idle(self) -> None:
        await self._group.term.wait_until_idle()

    async def stand_by(self) -> None:
        await self.holder.stop()
        await self._group.term.prepare_next()
        if not self.holder.found_deleted:
            # Another may have led unseen. So the Lease as we last knew it must count as a
            # stranger's, and be waited out if it turns out to have been deleted.
            self._leases.identity = new_identity()
        self.holder = LeaseHolder(self._leases, self._lease.name, {}, self._lost, self._watchdog)
        self._stage = _Stage.CAMPAIGNING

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
        self._group.term.abort()
        self._on_lost(self, self._lease, error)
