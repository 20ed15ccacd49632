"""The async calls that a run has made, so that a forgotten `await` cannot pass for success.

Each marked function notes the coroutine that it returns. The coroutine's own state later tells
whether it has yet to start, is under way, or has ended. A call also notes the task in which it
runs, since a task that nobody awaits would keep the call's error to itself.
"""

import asyncio
import functools
import inspect
import logging
import os
import re
import sys
import traceback
import warnings
import weakref
from collections.abc import Awaitable, Callable, Iterator, MutableMapping
from contextvars import ContextVar
from sys import _getframe
from types import CodeType, FrameType
from typing import Any, TypeVar

from controllerkit.errors import Error

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)

# The coroutine, then the code and the instruction that made the call.
_Call = tuple[Any, CodeType, int]
# Is given the error with which the run ends, if there is one.
Postponed = Callable[[BaseException | None], Awaitable[None]]

_PACKAGE = os.path.dirname(__file__) + os.sep
# A call that was given to a task starts in the next turn of the event loop. Each task between, as
# `wait_for` and `gather` make them, takes one more.
_TURNS_TO_START = 8
# How many calls a run makes before it lets go of those that have ended.
_SLACK = 64
_DROPPED = re.compile("coroutine '(.*)' was never awaited")
_BLOCK = " block"
_CONTEXTS = ("controllerkit.controller", "controllerkit.admission", "controllerkit.manager")


class NeverAwaited(Error):
    """A call did nothing, because its `await` or its `with` is missing."""


class Calls:
    """The calls of one run, or of one attempt of a task.

    A call that has not started may still be awaited later. So what would rely on it, such as a
    prune, goes into `postponed` and is done at the end of the run, when that is known.

    A `daemon` may never end. So its calls are looked at as it makes them, and it keeps no task
    alive, which lets asyncio log the error of one that was dropped.
    """

    __slots__ = (
        "daemon",
        "ended",
        "forgotten",
        "made",
        "postponed",
        "sweep_at",
        "tasks",
        "unseen",
        "wait",
    )

    def __init__(self, *, daemon: bool = False) -> None:
        self.made: list[_Call] = []
        self.postponed: list[Postponed] = []
        self.ended = False
        self.daemon = daemon
        self.sweep_at = 1 if daemon else _SLACK
        self.forgotten: str | None = None  # About a call that can no longer be awaited.
        self.tasks: MutableMapping[Any, None] = weakref.WeakKeyDictionary() if daemon else {}
        self.unseen: BaseException | None = None  # From a future that can no longer be awaited.
        self.wait: Exception | None = None  # Ends the run as not ready, once the rest is done.

    def sweep(self) -> None:
        """Let go of the calls that have ended, and raise for one that nobody else refers to.

        Work that never returns, as a daemon, learns of its missing `await` in this way.
        """
        made = [] if self.ended else [call for call in self.made if call[0].cr_frame is not None]
        self.made = []
        while made:
            coroutine, code, offset = made.pop()
            if _is_unstarted(coroutine) and _is_users((coroutine, code, offset)):
                name, reference = coroutine.__qualname__, weakref.ref(coroutine)
                del coroutine
                if (coroutine := reference()) is None:
                    self.forgotten = _complaint(name, code, offset)
                    continue
            self.made.append((coroutine, code, offset))
        self.made.reverse()
        if not self.daemon:
            self.tasks = {t: None for t in self.tasks if not t.done() or _keeps_an_error(t)}
        self.sweep_at = 2 * len(self.made) + (1 if self.daemon else _SLACK)
        if self.forgotten and not self.ended:
            raise NeverAwaited(self.forgotten)

    def open(self) -> list[_Call]:
        """The user's calls that have not ended, apart from those that the caller is inside."""
        return [
            call
            for call in self.made
            if call[0].cr_frame is not None and not call[0].cr_running and _is_users(call)
        ]

    async def unstarted(self, *, but: tuple[str, ...] = ()) -> str | None:
        """A sentence about the first call, not named in `but`, that no task starts either."""
        for turn in range(_TURNS_TO_START + 1):
            if self.forgotten or not (calls := self._unstarted(but)):
                return self.forgotten
            if turn < _TURNS_TO_START:
                await asyncio.sleep(0)
        coroutine, code, offset = calls[0]
        return _complaint(coroutine.__qualname__, code, offset)

    def has_unseen_error(self) -> bool:
        """Whether a task that made a call has failed, and nobody has awaited it since."""
        return self.unseen is not None or any(map(_keeps_an_error, self.tasks))

    def take_unseen_errors(self) -> list[BaseException]:
        errors = [] if self.unseen is None else [self.unseen]
        errors += [task.exception() for task in self.tasks if _keeps_an_error(task)]
        self.unseen = None
        for error in errors:
            error.add_note("This was raised in an asyncio task that was never awaited.")
        return errors

    def raise_unseen_error(self) -> None:
        if self.has_unseen_error():
            raise self.take_unseen_errors()[0]

    def end(self) -> None:
        self.ended, self.unseen, self.wait = True, None, None
        self.made.clear()
        self.tasks.clear()

    async def wait_for_tasks(self, *, of_any_call: bool) -> None:
        """Wait for the tasks in which a call is under way, and raise the first one's error.

        A task that does more than one call of a client may be meant to outlast the run, so it
        counts only with `of_any_call`.
        """
        while True:
            await self.unstarted()
            pending = {call[0] for call in self.open() if call[0].cr_suspended}
            tasks = [
                task
                for task in (asyncio.all_tasks() if pending else ())
                for depth, step in enumerate(_steps(task))
                if step in pending and (of_any_call or not depth or _is_of_context(step))
            ]
            if not tasks:
                return
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
            for task in done:
                if not task.cancelled():
                    task.result()

    async def must_postpone(self) -> bool:
        """Whether a call is open even after the tasks that were just made have had their turn."""
        await asyncio.sleep(0)
        return bool(self.forgotten or self.open() or self.has_unseen_error()) and not self.ended

    def discard_unstarted(self) -> None:
        """Close them, so that Python does not warn of what the run's error has said already."""
        for coroutine, _, _ in self._unstarted(()):
            coroutine.close()

    def _unstarted(self, but: tuple[str, ...]) -> list[_Call]:
        return [c for c in self.open() if _is_unstarted(c[0]) and c[0].__name__ not in but]


current_calls: ContextVar[Calls | None] = ContextVar("controllerkit_calls", default=None)


def notice_dropped_coroutines() -> None:
    """Have Python's warning about a coroutine that was never awaited fail the run that dropped it.

    That is the only trace of the user's own async helper, which never got to call anything. Code
    that handles warnings replaces the hook, so each run calls this.
    """
    if isinstance(warnings.showwarning, _WarningHook):
        return
    # By default a warning is shown once for each line, and the run's retry would pass.
    warnings.filterwarnings("always", _DROPPED.pattern, RuntimeWarning)
    warnings.showwarning = _WarningHook(warnings.showwarning)
    logging.getLogger("asyncio").addFilter(_pass_error_to_its_run)


def _pass_error_to_its_run(record: logging.LogRecord) -> bool:
    """asyncio's log is the only trace of a call that failed in a `gather` without `await`."""
    error = record.exc_info[1] if record.exc_info else None
    if error is None or "exception was never retrieved" not in str(record.msg):
        return True
    for frame, _ in traceback.walk_tb(error.__traceback__):
        calls = frame.f_locals.get("calls") if frame.f_globals is globals() else None
        if calls is not None and not calls.ended and calls.unseen is None:
            calls.unseen = error
            return bool(calls.daemon)  # Any other run soon ends, and reports it then.
    return True


def _keeps_an_error(task: asyncio.Task[Any]) -> bool:
    """This is the flag by which asyncio would log the error. Nothing public tells it."""
    return bool(getattr(task, "_log_traceback", False))


class _WarningHook:
    def __init__(self, show: Callable[..., None]) -> None:
        self._show = show

    def __call__(
        self, message: Any, category: Any, filename: str, lineno: int, *rest: Any, **keywords: Any
    ) -> None:
        calls, found = current_calls.get(), _DROPPED.match(str(message))
        if calls is None or calls.ended or found is None or not _has_context(filename):
            self._show(message, category, filename, lineno, *rest, **keywords)
        elif calls.forgotten is None:
            where = f"{found[1].rpartition('<locals>.')[2]}(...)"
            if not filename.startswith(_PACKAGE):
                where += f" at {os.path.basename(filename)}:{lineno}"
            calls.forgotten = f"{where} was never awaited, so it did nothing; put `await` before it"


def _has_context(filename: str) -> bool:
    """Whether the running code of this file holds a context. A library's slip must fail no run."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    frame = next((each for each in frames if each.f_code.co_filename == filename), None)
    return frame is not None and any(
        type(value).__module__.startswith(_CONTEXTS) for value in frame.f_locals.values()
    )


def must_await(function: F) -> F:
    """Mark an async function, so that a run that calls it and never awaits it fails."""

    @functools.wraps(function)
    async def in_its_task(calls: Calls, args: Any, keywords: Any) -> Any:
        if not calls.ended:
            calls.tasks[asyncio.current_task()] = None
        return await function(*args, **keywords)

    def call(*args: Any, **keywords: Any) -> Any:
        if (calls := current_calls.get()) is None:
            return function(*args, **keywords)
        if len(calls.made) >= calls.sweep_at:
            calls.sweep()
        coroutine, caller = in_its_task(calls, args, keywords), _getframe(1)
        calls.made.append((coroutine, caller.f_code, caller.f_lasti))
        return coroutine

    # Mocks made from a class ask which of its methods are async.
    if sys.version_info >= (3, 12):
        inspect.markcoroutinefunction(call)
    else:
        flags = call.__code__.co_flags | inspect.CO_COROUTINE
        call.__code__ = call.__code__.replace(co_flags=flags)
    return functools.wraps(function)(call)  # type: ignore[return-value]


def must_await_methods(cls: C) -> C:
    """Mark each public async method of a class with `must_await`."""
    for name, member in list(vars(cls).items()):
        if not name.startswith("_") and inspect.iscoroutinefunction(member):
            setattr(cls, name, must_await(member))
    return cls


def must_enter(name: str) -> Callable[[], None]:
    """Note a block that the caller's caller has made. Entering it must call what this returns."""
    if (calls := current_calls.get()) is None:
        return lambda: None
    token: Any = _block()
    token.__qualname__ = name + _BLOCK
    caller: FrameType = _getframe(2)
    calls.made.append((token, caller.f_code, caller.f_lasti))
    return token.close  # type: ignore[no-any-return]


async def _block() -> None:
    """Stands for a block among the calls. It counts as not started until it is closed."""


def is_our_code(code: CodeType) -> bool:
    return code.co_filename.startswith(_PACKAGE)


def _is_unstarted(coroutine: Any) -> bool:
    return inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED


def _is_of_context(coroutine: Any) -> bool:
    return bool(coroutine.__qualname__.startswith("Context."))


def _is_users(call: _Call) -> bool:
    """Only for a thread do we call a context ourselves. Our other calls are part of the user's."""
    return not is_our_code(call[1]) or _is_of_context(call[0])


def _steps(task: asyncio.Task[Any]) -> Iterator[Any]:
    step: Any = task.get_coro()
    while inspect.iscoroutine(step):
        yield step
        step = step.cr_await


def _complaint(name: str, code: CodeType, offset: int) -> str:
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), "?")
    owner, dot, method = name.removesuffix(_BLOCK).rpartition(".")
    call = f"{'ctx' if owner == 'Context' else owner.lower()}{dot}{method}"
    where = f"{call}(...) at {os.path.basename(code.co_filename)}:{line}"
    if name.endswith(_BLOCK):
        return f"{where} was never entered, so it did nothing; use it in a `with` statement"
    return f"{where} was never awaited, so it did nothing; put `await` before it"
