"""A manager's coordinators, from its start to its stop.

Nothing is released while work that depends on it may still run, and nothing that was lost is
sought again until that work has ended.
"""

import asyncio
from collections.abc import Callable

from controllerkit._log import log
from controllerkit._tasks import Supervisor, together
from controllerkit.cluster import Clusters
from controllerkit.errors import LeadershipLost
from controllerkit.manager.group import RunnableGroup
from controllerkit.manager.replicas.election import Election
from controllerkit.manager.replicas.lease_settings import Lease, Shards
from controllerkit.manager.replicas.leases import new_identity
from controllerkit.manager.replicas.sharding import Sharding
from controllerkit.manager.runnable import Coordinator, Runnable
from controllerkit.manager.service import GRACE_SECONDS
from controllerkit.manager.watchdog import Watchdog


class Replicas:
    """The order of calls is `prepare`, `run`, `halt`, `release`.

    The last two are called even if the start has failed.
    """

    def __init__(
        self,
        clusters: Clusters,
        group: RunnableGroup,
        lease: Lease | None,
        shards: Shards | None,
        fail: Callable[[BaseException], None],
        watchdog: Watchdog,
    ) -> None:
        identity = new_identity()
        self.election = (
            Election(clusters, group, lease, identity, self._lost, watchdog) if lease else None
        )
        self.sharding = (
            Sharding(clusters, group, shards, identity, fail, self._lost, watchdog)
            if shards
            else None
        )
        # Shards come first: the election governs only what they do not.
        group.coordinators = [each for each in (self.sharding, self.election) if each]
        self._group = group
        self._fail = fail
        self._tasks: Supervisor[str] = Supervisor(lambda _, error: fail(error))
        self._stopping: dict[Coordinator, list[Runnable]] | None = None

    async def prepare(self) -> None:
        await together(each.prepare() for each in self._group.coordinators)

    async def run(self) -> None:
        """Campaign and rebalance until `halt`. What is won is renewed until `release`."""
        if self._stopping is None:
            for each in self._group.coordinators:
                self._tasks.spawn(type(each).__name__, each.run())
            await self._tasks.wait(*self._tasks)

    async def halt(self) -> None:
        # `release` must know of runnables that would not stop, and by then the group has forgotten
        # them. So they are noted now.
        self._stopping = {each: self._group.governed_by(each) for each in self._group.coordinators}
        self._tasks.cancel(*self._tasks)
        if await self._tasks.wait(*self._tasks, timeout=GRACE_SECONDS):
            log.error("an initial_sync ignores cancellation")

    async def release(self) -> None:
        await together(each.release(them) for each, them in (self._stopping or {}).items())

    def _lost(self, loser: Coordinator, settings: Lease | Shards, error: BaseException) -> None:
        if settings.on_loss == "stop" or not isinstance(error, LeadershipLost):
            self._fail(error)
            return
        log.warning("lost the lease; its work is cancelled", error=str(error))
        if self._stopping is None:
            name = type(loser).__name__
            self._tasks.cancel(name)
            self._tasks.spawn(f"{name} after a loss", self._stand_by(name, loser, error))

    async def _stand_by(self, name: str, loser: Coordinator, loss: LeadershipLost) -> None:
        patience = self._group.drain_timeout + GRACE_SECONDS
        try:
            async with asyncio.timeout(patience):
                await self._tasks.wait(name)
                await loser.wait_until_idle()
        except TimeoutError:
            raise LeadershipLost(
                f"{loss}, and some of its work has not stopped after {patience:g} s"
            ) from None
        await loser.stand_by()
        log.info("standing by")
        self._tasks.spawn(name, loser.run())
