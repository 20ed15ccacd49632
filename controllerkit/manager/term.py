"""The work that needs the Lease, from one term as leader to the next.

It begins at each win, in the batches in which it was started. A loss aborts it, and once it has
ended, runnables that have not begun take its place. The replica is then a standby like any other.
"""

import asyncio
from dataclasses import dataclass
from typing import TYPE_CHECKING

from controllerkit._log import log
from controllerkit._signal import Signal
from controllerkit._tasks import deadline, together
from controllerkit.controller import Runner, Work
from controllerkit.errors import Error, LeadershipLost
from controllerkit.manager.service import Service

if TYPE_CHECKING:
    from controllerkit.manager.group import GroupMember, InitialSync, RunnableGroup

_RETRY_SECONDS = 2.0


@dataclass(eq=False)
class _Batch:
    """The manager's own `initial_sync`, in the `first` batch, outlasts the batch's members."""

    members: list["GroupMember"]
    initial_sync: "InitialSync | None"
    for_one_term: bool
    first: bool
    begun: bool


class Term:
    def __init__(self, group: "RunnableGroup") -> None:
        self._group = group
        self._batches: list[_Batch] = []
        self._is_first = True
        self._starts: set[asyncio.Timeout] = set()  # The leader's calls of `start` under way.
        self._start_ended = Signal()
        self._aborted: list[GroupMember] = []

    async def add(
        self, members: list["GroupMember"], initial_sync: "InitialSync | None", for_one_term: bool
    ) -> None:
        """Begin as much of a synced batch as this replica may, and keep the rest for a win."""
        group = self._group
        if (election := group.coordinator_of(Work())) is None:
            return await group.begin_batch(members, initial_sync)
        batch = _Batch(list(members), initial_sync, for_one_term, self._is_first, election.admits)
        self._is_first = False
        if members or initial_sync is not None:
            self._batches.append(batch)
        try:
            if not batch.begun:
                await group.begin_batch([m for m in members if group.may_begin(m.work)], None)
            elif initial_sync is None and not self._led(batch):
                await group.begin_batch(members, None)
            else:
                await self._begin_unless_lost(members, initial_sync)
        except BaseException:
            self._batches = [each for each in self._batches if each is not batch]
            raise

    def remove(self, members: list["GroupMember"]) -> None:
        """A batch goes with its last member, unless its `initial_sync` has yet to run."""
        for batch in list(self._batches):
            if not set(members).isdisjoint(batch.members):
                batch.members = [each for each in batch.members if each not in members]
                is_due = batch.initial_sync is not None and (batch.first or not batch.begun)
                if not (batch.members or is_due):
                    self._batches.remove(batch)

    async def begin(self) -> None:
        """Start what waited for the lease."""
        while batch := next((each for each in self._batches if not each.begun), None):
            batch.begun = True
            await self._group.begin_batch(self._led(batch), batch.initial_sync)

    def abort(self) -> None:
        """Cancel all of the work at once."""
        election = self._group.coordinator_of(Work())
        assert election is not None
        self._aborted = self._group.launched(election)
        for member in self._aborted:
            assert member.runnable is not None
            member.runnable.abort()
        for start in self._starts:
            start.reschedule(0)

    async def wait_until_idle(self) -> None:
        await self._start_ended.until(lambda: not self._starts)
        for member in self._aborted:
            if isinstance(member.runnable, Runner | Service):
                await member.runnable.wait_idle()

    async def prepare_next(self) -> None:
        """Put all that was aborted back to where it was before the win."""
        group, aborted, self._aborted = self._group, self._aborted, []
        over = [batch for batch in self._batches if batch.for_one_term]
        self._batches = [batch for batch in self._batches if not batch.for_one_term]
        for batch in self._batches:
            batch.begun = False
        # A `per_cluster` controller replaces its members in the clusters by itself.
        placed = [member for member in aborted if member.cluster is not None]
        for member in group.dismiss([*placed, *(m for batch in over for m in batch.members)]):
            await member.gone.wait()
        spent = [each for each in aborted if isinstance(each.runnable, Runner | Service)]
        await together(map(self._relaunch, spent))
        for runner in group.runners():
            # Another leader may undo what a finished task did, so its result is not handed on.
            if runner.keys.work.needs_lease:
                runner.keys.runtime.finished_tasks.pop(runner.handover_id, None)

    async def _relaunch(self, member: "GroupMember") -> None:
        """The server may still be away, and is needed to look up a kind that a string names."""
        while True:
            try:
                return await self._group.relaunch(member)
            except Error as error:
                log.warning("cannot stand by yet", controller=member.name, error=str(error))
                await asyncio.sleep(_RETRY_SECONDS)

    def _led(self, batch: _Batch) -> list["GroupMember"]:
        of = self._group.coordinator_of
        return [member for member in batch.members if of(member.work) is of(Work())]

    async def _begin_unless_lost(
        self, members: list["GroupMember"], initial_sync: "InitialSync | None"
    ) -> None:
        def lost() -> LeadershipLost:
            return LeadershipLost("the lease was lost during this start; call it again")

        async with deadline(None, lost) as start:
            self._starts.add(start)
            try:
                await self._group.begin_batch(members, initial_sync)
            finally:
                self._starts.remove(start)
                self._start_ended.notify()
