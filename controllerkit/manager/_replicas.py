"""A manager's dealings with its replicas: the election, the shards, and the fence on writes.

Nothing is released while work that depends on it may still run, and a replica that cannot be sure
of what it holds starts no write.
"""

import os
import socket
from collections.abc import Callable

from controllerkit._log import log
from controllerkit._tasks import Supervisor
from controllerkit.client import Client
from controllerkit.controller import ControllerRunner, Run, Runner
from controllerkit.manager._crew import Crew, Member
from controllerkit.manager._election import Election
from controllerkit.manager._lease_settings import Lease, Shards
from controllerkit.manager._service import GRACE_SECONDS
from controllerkit.manager._sharding import Sharding
from controllerkit.manager._together import together


class Replicas:
    """The calls come in the order `prepare`, `run`, `halt`, `release`; the last two always do."""

    def __init__(
        self,
        client: Client,
        crew: Crew,
        lease: Lease | None,
        shards: Shards | None,
        fail: Callable[[BaseException], None],
    ) -> None:
        # A restarted container has the same host name, and must not pass for its predecessor.
        self.identity = f"{socket.gethostname()}_{os.urandom(8).hex()}"
        self._crew = crew
        self._election = Election(client, crew, lease, self.identity, fail) if lease else None
        self._sharding = Sharding(client, crew, shards, self.identity, fail) if shards else None
        self._tasks: Supervisor[str] = Supervisor(lambda _, error: fail(error))
        self._stopping: list[Member] | None = None
        if self._sharding is not None:
            crew.accepts = self._sharding.accepts

    @property
    def is_leader(self) -> bool:
        return self._election is None or self._election.tenure.sure

    @property
    def held_shards(self) -> frozenset[int]:
        return frozenset() if self._sharding is None else self._sharding.held

    @property
    def in_transition(self) -> bool:
        """Whether this replica is taking the lease, or taking or giving a shard."""
        return any(part.in_transition for part in (self._election, self._sharding) if part)

    def check_write(self, run: Run | None) -> None:
        """Raise `LeadershipLost` unless `run`, or code outside any run, may write now."""
        if self._sharding is not None and run is not None and self._is_sharded(run.runner):
            self._sharding.check_write(run.key)
        elif self._election is not None:
            self._election.check_write()

    async def prepare(self) -> None:
        """Start watching the Leases, and raise what patience will not cure. Nothing is taken."""
        await together(part.prepare() for part in (self._election, self._sharding) if part)

    async def run(self) -> None:
        """Campaign and rebalance until `halt`. What is won is renewed until `release`."""
        if self._stopping is None:
            for name, part in (("election", self._election), ("shards", self._sharding)):
                if part is not None:
                    self._tasks.spawn(name, part.run())
            await self._tasks.wait(*self._tasks)

    async def halt(self) -> None:
        # The crew forgets its members when it closes, even those that would not stop.
        self._stopping = self._crew.everyone()
        self._tasks.cancel(*self._tasks)
        if await self._tasks.wait(*self._tasks, timeout=GRACE_SECONDS):
            log.error("an initial_sync ignores cancellation")

    async def release(self) -> None:
        """Give up whatever no work depends on any more. A failure is logged, not raised."""
        members = [member for member in self._stopping or () if member.needs_lease]
        releases = []
        if self._election is not None:
            busy = any(_is_busy(member) for member in members if not self._is_sharded(member))
            # The election's task is the one that runs `initial_sync`.
            releases.append(self._election.release(busy=busy or "election" in self._tasks))
        if self._sharding is not None:
            sharded = (member for member in members if isinstance(member, ControllerRunner))
            releases.append(self._sharding.release([r.key for m in sharded for r in m.runs()]))
        await together(releases)

    def _is_sharded(self, member: Member) -> bool:
        return self._sharding is not None and isinstance(member, ControllerRunner)


def _is_busy(member: Member) -> bool:
    return bool(member.runs()) if isinstance(member, Runner) else member.alive
