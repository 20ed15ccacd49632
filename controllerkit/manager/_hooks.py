"""What a manager does around each write through its client: fence it, then show it to reads."""

from typing import TYPE_CHECKING

from controllerkit.client import Write
from controllerkit.controller import current_run, record_write
from controllerkit.manager._service import service_needs_lease
from controllerkit.watch import Pool, Reply

if TYPE_CHECKING:
    from controllerkit.manager._replicas import Replicas


class Hooks:
    pool: Pool
    replicas: "Replicas | None" = None

    def before_write(self, write: Write) -> None:
        if self.replicas is not None:
            run = current_run.get()
            if run.runner.needs_lease if run is not None else service_needs_lease.get():
                self.replicas.check_write(run)

    async def after_write(self, write: Write, reply: bytes | None) -> None:
        if "watch" not in write.resource.verbs:
            return  # A review, which stores nothing.
        answer = Reply(write, reply)
        if (run := current_run.get()) is not None:
            record_write(run, answer)
        await self.pool.show(answer)
