"""The fence. It checks that each write is allowed, and records the reply in the writer's run."""

from controllerkit.controller import Revoked, current_run
from controllerkit.manager._group import RunnableGroup
from controllerkit.manager._service import current_work
from controllerkit.watch import Reply


class Fence:
    """Refuses a write unless the Lease or shard that it needs is held, and was renewed in time."""

    def __init__(self, group: RunnableGroup) -> None:
        self._group = group

    def check_write(self) -> None:
        run = current_run.get()
        if self._group.coordinators:
            work = current_work.get()
            coordinator = self._group.coordinator_of(run.keys.work if run else work)
            if coordinator is not None:
                coordinator.check_write(run.shard_key if run else work.shard_key)
        if run is not None and not run.may_write:
            raise Revoked

    def record_write(self, reply: Reply) -> None:
        if (run := current_run.get()) is not None:
            run.record_write(reply)
