"""The fence, which each write of a manager and each reply to one passes."""

from controllerkit.client import Write, not_created_by_apply
from controllerkit.controller import Revoked, current_run
from controllerkit.manager.group import RunnableGroup
from controllerkit.manager.service import current_work, work_began
from controllerkit.watch import Pool, Reply


class Fence:
    """The write hooks of the client of one cluster, whose caches are in `pool`."""

    def __init__(self, group: RunnableGroup, pool: Pool, *, checks_lease: bool = True) -> None:
        self._group = group
        self._pool = pool
        self._checks_lease = checks_lease

    def unfenced(self) -> "Fence":
        """The hooks for `Client.unfenced`."""
        return Fence(self._group, self._pool, checks_lease=False)

    def before_write(self, write: Write) -> None:
        """Raise unless the Lease or shard that the caller needs is held, and renewed in time."""
        run = current_run.get()
        work = run.keys.work if run else current_work.get()
        if self._checks_lease and (coordinator := self._group.coordinator_of(work)) is not None:
            if run is None:
                coordinator.check_write(work.shard_key, work_began.get())
            else:
                coordinator.check_write(run.shard_key, run.started)
        if run is not None and not run.may_write:
            raise Revoked
        # `Client.apply` has asked the server. This stops a generated API's apply as well.
        if run is not None and self.is_reconciled(write) and run.keys.would_revive(write):
            raise not_created_by_apply(write)

    def is_reconciled(self, write: Write) -> bool:
        run = current_run.get()
        return run is not None and write.key == run.key and run.keys.is_own(write, self._pool)

    async def after_write(self, write: Write, reply: bytes | None) -> None:
        """Note the reply in the writer's run, and put it into the caches."""
        if "watch" in write.resource.verbs:  # Others, such as reviews, store nothing.
            answer = Reply(write, reply)
            if (run := current_run.get()) is not None:
                run.record_write(answer)
            await self._pool.show(answer)

    def after_failure(self, write: Write, may_have_landed: bool) -> None:
        """Leave it to the next read to ask. Asking now would more often come too early."""
        for writer in self._pool.writers_of(write.resource):
            writer.doubt(write.key, may_have_landed)
