"""Leader election: one replica at a time runs what needs the lease."""

from collections.abc import Callable

from controllerkit._log import log
from controllerkit.client import Client
from controllerkit.errors import Error, LeadershipLost
from controllerkit.manager._crew import Crew
from controllerkit.manager._lease_settings import Lease
from controllerkit.manager._leases import Leases
from controllerkit.manager._tenure import Tenure
from controllerkit.objects import ListOptions


class Election:
    def __init__(
        self,
        client: Client,
        crew: Crew,
        lease: Lease,
        identity: str,
        fail: Callable[[BaseException], None],
    ) -> None:
        self._crew = crew
        self._fail = fail
        by_name = ListOptions(fields={"metadata.name": lease.name})
        self._leases = Leases(client, lease, identity, by_name)
        self.tenure = Tenure(self._leases, lease.name, {}, self._lost)
        self._started = False

    @property
    def in_transition(self) -> bool:
        return not self._started and (self.tenure.sure or self.tenure.rival() is None)

    def check_write(self) -> None:
        if not self.tenure.sure:
            raise LeadershipLost(
                f"refusing to write: this replica does not hold {self.tenure}; "
                "what must write on every replica needs needs_lease=False"
            )

    async def prepare(self) -> None:
        await self._leases.open(self._crew.host.sync_timeout)
        if self._leases.get(self.tenure.name) is None:
            await self._leases.check_can_create(self.tenure.name)

    async def run(self) -> None:
        """Return once this replica leads, and all that waited for that has started."""
        await self.tenure.win()
        log.info("leading", lease=self.tenure.name, identity=self._leases.identity)
        await self._crew.catch_up()
        if self.tenure.sure:
            await self._crew.lead()
        self._started = True

    async def release(self, *, busy: bool) -> None:
        """If work that needs the lease is still `busy`, the Lease is left to run out."""
        await self.tenure.stop()
        try:
            if busy:
                log.warning("not releasing the lease: work still runs", lease=self.tenure.name)
            elif await self.tenure.vacate():
                log.info("released the lease", lease=self.tenure.name)
        except Error as error:
            self._leases.warn("cannot release the lease; it will run out", error)
        finally:
            await self._leases.close()

    def _lost(self, error: BaseException) -> None:
        self._crew.abort()
        self._fail(error)
