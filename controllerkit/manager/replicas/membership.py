"""Which replicas share the shards. Each holds a member Lease, and its shards are valid with that.

So a replica renews one Lease however many shards it has. It is a member until that Lease has been
vacated, by itself or by a peer that saw it expire. An identity that has left never joins again,
so a replica that has lost its membership takes a new one.

Each replica works out alone who should hold which shard, and all get the same answer.

Shares differ by at most one shard, and no fewer shards could move to make them so. Carrying out
any part of a plan leaves the plan as it was, so replicas need not act in step.
"""

from collections.abc import Callable, Iterable, Sequence

from controllerkit._log import log
from controllerkit.errors import ConfigError, Error
from controllerkit.manager.replicas.holder import LeaseHolder
from controllerkit.manager.replicas.lease_settings import (
    COUNT_LABEL,
    GROUP_LABEL,
    LEAVING_LABEL,
    Shards,
    member_lease_name,
)
from controllerkit.manager.replicas.leases import Leases, Record, clock
from controllerkit.manager.watchdog import Watchdog


def plan(holders: Sequence[str], members: Iterable[str]) -> list[str]:
    """Given each shard's holder, return the member that should hold it, or "" if there is none."""
    held: dict[str, list[int]] = {member: [] for member in sorted(members)}
    wanted = [""] * len(holders)
    if not held:
        return wanted
    for shard, holder in enumerate(holders):
        if holder in held:
            held[holder].append(shard)
    share, spare = divmod(len(holders), len(held))
    # The larger shares go first to those who would otherwise have to give a shard away.
    larger = set(sorted(held, key=lambda member: len(held[member]) <= share)[:spare])
    takers: list[str] = []
    for member, shards in held.items():
        quota = share + (member in larger)
        for shard in shards[:quota]:
            wanted[shard] = member
        takers += [member] * (quota - len(shards))
    next_taker = iter(takers)
    return [member or next(next_taker) for member in wanted]


class Membership:
    """`former` is this replica's last identity, whose work has ended, so it is not waited for."""

    def __init__(
        self,
        leases: Leases,
        shards: Shards,
        on_lost: Callable[[BaseException], None],
        watchdog: Watchdog,
        shards_in_use: Callable[[], list[str]],
        former: str | None = None,
    ) -> None:
        self._former = former
        self._leases = leases
        self._shards = shards
        # The last replica that was found to have left. One request then serves all of its shards.
        self._last_gone = ""
        labels = {GROUP_LABEL: shards.name, COUNT_LABEL: str(shards.count)}
        self.holder = LeaseHolder(
            leases,
            member_lease_name(shards, leases.identity),
            labels,
            on_lost,
            watchdog,
            shards_in_use,
        )

    def records(self) -> list[Record]:
        return [record for record in self._leases.all() if COUNT_LABEL in record.labels]

    def peers(self) -> set[str]:
        """The other replicas that may still work on their shards."""
        ours = (self._leases.identity, self._former)
        return {each.holder for each in self.records() if each.holder and each.holder not in ours}

    def takers(self) -> set[str]:
        """The members among which the shards are shared out."""
        return {
            record.holder
            for record in self.records()
            if record.holder
            and self._agrees(record)
            and not (record.deleted or LEAVING_LABEL in record.labels)
        }

    def should_evict(self, record: Record) -> bool:
        """Whether this is a peer's member Lease that is vacant or has expired."""
        ended = record.holder in ("", self._former) or record.expires <= clock()
        return ended and not record.deleted and record.name != self.holder.name

    async def has_left(self, identity: str) -> bool:
        """Whether this replica is no member, according to the server.

        The watch cannot tell: it may show a new holder's shard before it shows its member Lease.
        """
        if identity != self._last_gone:
            record = await self._leases.read(member_lease_name(self._shards, identity))
            if record is not None and record.holder:
                return False
            self._last_gone = identity
        return True

    async def evict(self, record: Record) -> None:
        """Remove a peer's member Lease.

        It is vacated first, since the others would wait out a Lease that is deleted while held.
        """
        try:
            if record.holder:
                vacated = await self._leases.vacate(record)
                log.info("a replica is gone", shards=self._shards.name, identity=record.holder)
                await self._leases.delete(vacated)
            else:
                await self._leases.delete(record)
        except Error as error:
            self._leases.warn("cannot remove the lease of a replica that is gone", error)
        await self._leases.wait_past(record.name, record)

    async def check_count(self) -> None:
        """Raise if a live replica has another shard count. Wait to see if it renews or expires."""
        renewed_at: dict[str, object] = {}
        while others := [r for r in self.records() if r.holder and not self._agrees(r)]:
            for record in others:
                renewed = record.spec.get("renewTime")
                first = renewed_at.setdefault(record.name, renewed)
                if renewed != first and LEAVING_LABEL not in record.labels:
                    raise ConfigError(
                        f'the replicas of the shards "{self._leases.namespace}/{self._shards.name}"'
                        f" disagree: this one has count={self._shards.count}, and "
                        f"{record.holder!r} has count={record.labels[COUNT_LABEL]}; "
                        "to change the count, stop every replica first"
                    )
            oldest = min(others, key=lambda record: record.expires)
            if self.should_evict(oldest):
                await self.evict(oldest)
            else:
                await self._leases.wait(oldest.expires)

    async def join(self) -> None:
        await self.holder.win()
        # Of two replicas that join at once, at least the later one now sees the other.
        while not self._leases.is_mine(seen := self._leases.get(self.holder.name)):
            await self._leases.wait_past(self.holder.name, seen)
        await self.check_count()

    async def check_watch(self) -> None:
        """Until cancelled, list again whenever the watch misses this replica's own renewals.

        Renewals succeed without the watch, but only the watch tells of a newcomer, or of a shard's
        Lease that was deleted and that a peer may take after `duration`.
        """
        leases, name = self._leases, self.holder.name
        extra = (self._shards.renew_deadline - self._shards.retry_period) / 2
        while True:
            await leases.wait_past(name, leases.get(name), extra)

    async def leave(self) -> None:
        """Free all of this replica's shards, in one write."""
        if record := await self.holder.vacate():
            await self._leases.delete(record)

    async def mark_leaving(self) -> None:
        """Ask for no shards, but keep those still held until the membership runs out."""
        await self.holder.label({LEAVING_LABEL: "true"})

    def _agrees(self, record: Record) -> bool:
        return record.labels[COUNT_LABEL] == str(self._shards.count)
