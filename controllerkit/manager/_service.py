"""The user's own runnables, each in a task of its own from its start to its end."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from contextvars import ContextVar
from typing import Any

from controllerkit._log import log
from controllerkit._tasks import Supervisor, call
from controllerkit.errors import Error
from controllerkit.watch import State

GRACE_SECONDS = 2  # For a cancelled task to end, before it is left behind.

# False inside a service that runs on every replica, whose writes need no lease.
service_needs_lease: ContextVar[bool] = ContextVar("controllerkit_needs_lease", default=True)


class Service:
    """A context manager is entered by `open`. A function, or a `run` method, waits for `begin`."""

    def __init__(
        self, runnable: Any, name: str, manager: object, fail: Callable[[BaseException], None]
    ) -> None:
        self.name = name
        self.needs_lease: bool = getattr(runnable, "needs_lease", True)
        self.working = False
        self._runnable = runnable
        self._manager = manager
        self._tasks: Supervisor[str] = Supervisor(lambda _, error: fail(error))
        self._begun = asyncio.Event()

    @property
    def alive(self) -> bool:
        """Whether its task has yet to end."""
        return bool(self._tasks)

    def status(self) -> tuple[State, str]:
        return (State.RUNNING if self.working else State.STARTING), ""

    async def open(self) -> None:
        opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._tasks.spawn(self.name, self._live(opened))
        await asyncio.wait([opened, self._tasks[self.name]], return_when=asyncio.FIRST_COMPLETED)
        if not opened.done():
            raise Error(f'"{self.name}" was stopped while it started')
        opened.result()

    def begin(self) -> None:
        self.working = True
        self._begun.set()

    def halt(self) -> None:
        self.working = False
        self._tasks.cancel(self.name)

    async def close(self, timeout: float) -> None:
        self.halt()
        if await self._tasks.wait(self.name, timeout=timeout + GRACE_SECONDS):
            log.error("service ignores cancellation", service=self.name)

    async def _live(self, opened: asyncio.Future[None]) -> None:
        service_needs_lease.set(self.needs_lease)
        runnable = self._runnable
        is_context = isinstance(runnable, AbstractAsyncContextManager)
        async with AsyncExitStack() as stack:
            try:
                if is_context:
                    await stack.enter_async_context(runnable)
            except Exception as error:
                opened.set_exception(error)
                return
            opened.set_result(None)
            if not is_context:
                await self._begun.wait()
                await call(getattr(runnable, "run", runnable), self._manager)
                return
            try:
                await asyncio.Future()
            except asyncio.CancelledError:
                # Being stopped is its ordinary end, so its block is left without an error.
                task = asyncio.current_task()
                assert task is not None
                task.uncancel()
