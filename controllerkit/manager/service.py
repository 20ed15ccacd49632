"""The user's own runnables, each in a task of its own from its start to its end."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncContextDecorator
from contextvars import ContextVar
from time import monotonic
from typing import Any

from controllerkit._log import log
from controllerkit._masking import mask_error, masking
from controllerkit._tasks import Supervisor, call
from controllerkit.cluster import Cluster
from controllerkit.controller import Phase, Status, Work
from controllerkit.errors import Error
from controllerkit.manager.runnable import work_of
from controllerkit.manager.webhook_server import WebhookServer, endpoints_of
from controllerkit.watch import Cache, State

GRACE_SECONDS = 2  # For a cancelled task to end, before it is left behind.

# Tells the fence what a write from outside any run needs: by default, the lease.
current_work: ContextVar[Work] = ContextVar("controllerkit_work", default=Work())  # noqa: B039
# When the service or the `initial_sync` began that this code is a part of, if it needs the lease.
work_began: ContextVar[float | None] = ContextVar("controllerkit_work_began", default=None)


class Service:
    """A context manager is entered by `open`. A function, or a `run` method, waits for `begin`."""

    def __init__(
        self, runnable: Any, name: str, manager: object, fail: Callable[[BaseException], None]
    ) -> None:
        self.name = name
        self.phase = Phase.NEW
        self._runnable = runnable
        self._manager = manager
        self._tasks: Supervisor[str] = Supervisor(lambda _, error: fail(error))
        self._begun = asyncio.Event()

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    def status(self) -> Status:
        return Status(State.RUNNING if self.phase is Phase.WORKING else State.STARTING)

    async def sync(self, *, tolerant: bool) -> None:
        """Only a webhook server has caches."""

    async def open(self) -> None:
        opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._tasks.spawn(self.name, self._live(opened))
        await asyncio.wait([opened, self._tasks[self.name]], return_when=asyncio.FIRST_COMPLETED)
        if not opened.done():
            raise Error(f'"{self.name}" was stopped while it started')
        opened.result()

    def begin(self) -> None:
        self.phase = Phase.WORKING
        self._begun.set()

    def abort(self) -> None:
        self.phase = Phase.HALTED
        self._tasks.cancel(self.name)

    async def wait_idle(self) -> None:
        await self._tasks.wait(self.name)

    async def stop(self, timeout: float) -> None:
        self.abort()
        if await self._tasks.wait(self.name, timeout=timeout + GRACE_SECONDS):
            log.error("service ignores cancellation", service=self.name)

    async def _live(self, opened: asyncio.Future[None]) -> None:
        with masking():
            await self._serve(opened)

    async def _serve(self, opened: asyncio.Future[None]) -> None:
        runnable, work = self._runnable, work_of(self._runnable)
        current_work.set(work)
        work_began.set(monotonic() if work.needs_lease else None)
        if not isinstance(runnable, AbstractAsyncContextManager):
            opened.set_result(None)
            await self._begun.wait()
            await call(getattr(runnable, "run", runnable), self._manager)
            return
        try:
            if isinstance(runnable, AsyncContextDecorator):
                # What `asynccontextmanager` makes can be entered only once, but as a decorator it
                # starts afresh each time, and the next term as leader needs that.
                await runnable(_stay_open)(opened)
            else:
                async with runnable:
                    await _stay_open(opened)
        except Exception as error:
            if opened.done():
                raise
            mask_error(error)
            opened.set_exception(error)


async def _stay_open(opened: asyncio.Future[None]) -> None:
    opened.set_result(None)
    try:
        await asyncio.Future()
    except asyncio.CancelledError:
        # Cancellation is how a service is stopped, so its `__aexit__` is shown no error.
        task = asyncio.current_task()
        assert task is not None
        task.uncancel()


class WebhookService(Service):
    """Holds its hooks' caches. With converters, it opens while the controllers' caches sync."""

    def __init__(
        self,
        server: WebhookServer,
        name: str,
        manager: object,
        fail: Callable[[BaseException], None],
        cluster: Cluster,
    ) -> None:
        super().__init__(server, name, manager, fail)
        self._endpoints = endpoints_of(server)
        self._cluster = cluster
        self._caches: list[Cache] = []

    def status(self) -> Status:
        return Status(super().status().state, self._endpoints.failure_summary())

    async def sync(self, *, tolerant: bool) -> None:
        self._endpoints.manager, self._endpoints.client = self._manager, self._cluster.unfenced
        if self._endpoints.converts:
            await super().open()
        for kind in self._endpoints.reads:
            self._caches.append(await self._cluster.caches.acquire(kind))
        for cache in self._caches:
            await self._cluster.caches.wait_synced(cache, self._cluster.sync_timeout)

    async def open(self) -> None:
        if not self._endpoints.converts:
            await super().open()

    async def stop(self, timeout: float) -> None:
        await super().stop(timeout)
        while self._caches:
            await self._cluster.caches.release(self._caches.pop())
