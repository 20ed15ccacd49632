"""The calls of one run, and which of them have yet to start, are under way, or have failed."""

import asyncio
import inspect
import os
import weakref
from collections.abc import Awaitable, Callable, Iterator, MutableMapping
from contextvars import ContextVar
from types import CodeType
from typing import Any

from controllerkit._stacks import PACKAGE
from controllerkit.errors import Error

# The coroutine, then the code and the instruction that made the call.
_Call = tuple[Any, CodeType, int]
# Is given the error with which the run ends, if there is one.
Postponed = Callable[[BaseException | None], Awaitable[None]]

# A call that was given to a task starts in the next turn of the event loop. Each task between, as
# `wait_for` and `gather` make them, takes one more.
_TURNS_TO_START = 8
# How many calls a run makes before it lets go of those that have ended.
_SLACK = 64
BLOCK = " block"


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

    def have_ended_well(self) -> bool:
        """Whether nothing is left to look into. This is the usual end, and so a quick test."""
        for call in self.made:
            if call[0].cr_frame is not None:
                return False
        return not (self.forgotten or self.has_unseen_error())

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

    async def check(self) -> None:
        """Raise if a call was never awaited, or has failed in a task that nobody has awaited."""
        if forgotten := await self.unstarted():
            raise NeverAwaited(forgotten)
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

    async def are_in_doubt(self) -> bool:
        """Whether `check` would raise, unless the run goes on to await what it has not yet."""
        return not self.have_ended_well() and bool(
            await self.unstarted() or self.has_unseen_error()
        )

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


def _keeps_an_error(task: asyncio.Task[Any]) -> bool:
    """This is the flag by which asyncio would log the error. Nothing public tells it."""
    return bool(getattr(task, "_log_traceback", False))


def is_our_code(code: CodeType) -> bool:
    return code.co_filename.startswith(PACKAGE)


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
    owner, dot, method = name.removesuffix(BLOCK).rpartition(".")
    call = f"{'ctx' if owner == 'Context' else owner.lower()}{dot}{method}"
    where = f"{call}(...) at {os.path.basename(code.co_filename)}:{line}"
    if name.endswith(BLOCK):
        return f"{where} was never entered, so it did nothing; use it in a `with` statement"
    return f"{where} was never awaited, so it did nothing; put `await` before it"
