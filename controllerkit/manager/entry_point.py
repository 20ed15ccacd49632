"""A program's entry point: signals, logging, the event loop and the exit code.

This is the only place that changes process-wide settings.
"""

import asyncio
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from typing import NoReturn

from controllerkit._log import log
from controllerkit._masking import masking
from controllerkit._tasks import Supervisor
from controllerkit.controller import contain_exits
from controllerkit.errors import Error
from controllerkit.manager.inside import snapshot_of
from controllerkit.manager.interrupter import owns_signals
from controllerkit.manager.manager import Manager

_YOUNG_OBJECTS = 20_000


def run(
    target: AbstractAsyncContextManager[Manager],
    *,
    loop_factory: Callable[[], asyncio.AbstractEventLoop] | None = None,
) -> None:
    """Run a manager, or a context manager that yields one, until SIGTERM or Ctrl-C.

    The first signal drains it, and this returns. A second one ends the process at once. If the
    manager fails, the cause is logged and the process exits with code 1. It is for the main
    thread of a program of its own; anywhere else, use `async with manager`.

    `loop_factory` makes the event loop, as for `asyncio.Runner`: `uvloop.new_event_loop`, say.
    """
    from controllerkit.manager.observability.logging import configure_logging

    if not isinstance(target, AbstractAsyncContextManager):
        raise TypeError(f"run takes a Manager, not {type(target).__name__}")
    _check_caller()
    # Decoded objects have no cycles, so frequent collections would find nothing. Nor would a
    # search of what the imports made, which `freeze` below takes out of every collection.
    # The older generations keep their pace, or what outlived one collection, as a task or a
    # released cache does, would stay for hours. Python spaces full collections by the heap's size.
    gc.set_threshold(_YOUNG_OBJECTS, 1, 1)
    try:
        configure_logging()
    except Error as error:
        sys.exit(str(error))
    gc.freeze()
    with asyncio.Runner(loop_factory=loop_factory) as runner:
        succeeded = runner.run(_main(target))
    if not succeeded:
        sys.exit(1)


def _check_caller() -> None:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        raise RuntimeError(
            "ck.run starts an event loop, and one is already running; "
            "use `async with manager: await manager.wait()`"
        )
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError(
            "ck.run handles signals, which only the main thread can; use "
            "`with manager.in_thread():`, or `async with manager:` on an event loop of your own"
        )


async def _main(target: AbstractAsyncContextManager[Manager]) -> bool:
    contain_exits(asyncio.get_running_loop())
    owns_signals.set()
    managers: list[Manager] = []
    tasks: Supervisor[str] = Supervisor(lambda name, error: None)

    async def serve() -> None:
        with masking():  # A lifespan may read Secrets.
            async with target as manager:
                if not isinstance(manager, Manager):
                    raise TypeError(f"run needs a Manager, and was given {type(manager).__name__}")
                managers.append(manager)
                log.info("started", manager=manager.name)
                await manager.wait()

    async def listen(signals: asyncio.Queue[signal.Signals]) -> None:
        first = await signals.get()
        with suppress(OSError):  # The reader of the log may have gone first.
            log.info("stopping", signal=first.name)
        if managers:
            managers[0].request_stop()
        else:
            tasks.cancel("main")
        _exit_now(128 + await signals.get())

    with _receiving(signal.SIGINT, signal.SIGTERM) as signals:
        main = tasks.spawn("main", serve())
        tasks.spawn("signals", listen(signals))
        await tasks.wait("main")
        await tasks.close()
    error = None if main.cancelled() else main.exception()
    if isinstance(error, Error):
        log.error("stopped", error=str(error))
    elif error is not None:
        log.failure("stopped", error)
    if managers and snapshot_of(managers[0]).abandoned:
        _exit_now(1)  # The interpreter would wait for a callback's thread.
    await _end_other_tasks()
    return error is None


@contextmanager
def _receiving(*wanted: signal.Signals) -> Iterator[asyncio.Queue[signal.Signals]]:
    loop, received = asyncio.get_running_loop(), asyncio.Queue[signal.Signals]()
    for number in wanted:
        loop.add_signal_handler(number, received.put_nowait, number)
    try:
        yield received
    finally:
        for number in wanted:
            loop.remove_signal_handler(number)


async def _end_other_tasks() -> None:
    """Closing the loop would wait for ever for a callback that ignores cancellation."""
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in others:
            task.cancel()
        if left := (await asyncio.wait(others, timeout=1))[1]:
            log.error("exiting with tasks that will not end", tasks=[t.get_name() for t in left])
            _exit_now(1)


def _exit_now(code: int) -> NoReturn:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)
