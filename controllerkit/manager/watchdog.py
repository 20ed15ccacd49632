"""Watching the event loop from a thread: how long it has been blocked, and by which line."""

import asyncio
import inspect
import random
import threading
from contextlib import ExitStack
from time import monotonic
from types import FrameType
from typing import NamedTuple

from controllerkit._bounded import BoundedDict
from controllerkit._log import log
from controllerkit._stacks import stack_of
from controllerkit.controller import Run, is_paced
from controllerkit.manager.interrupter import Interrupter

_PING_SECONDS = 0.5
_ANSWER_SECONDS = 0.02
_SAMPLE_SECONDS = 0.1
# For how many seconds a call may block before a warning: in a reconcile or a task, in the user's
# other async code, and anywhere else, such as in a filter that we call.
_IN_A_RUN, _IN_ASYNC_CODE, _ELSEWHERE = 0.1, 1.0, 5.0
_OURS = ("controllerkit", "asyncio")
_REMEMBERED_PLACES = 256
# How long an interruption has to take effect, before the loop counts as stuck.
_GRACE_SECONDS = 1.5


class _Suspect(NamedTuple):
    frame: FrameType
    place: str
    patience: float


class _Ping(NamedTuple):
    sent: float
    answered: threading.Event


class Watchdog:
    """Safe from any thread. A loop that is blocked for more than `limit` seconds is `stuck`.

    Under `ck.run`, the run that blocks it is first interrupted, if that is safe.
    """

    _loop: asyncio.AbstractEventLoop
    _loop_thread: int

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._grace = 0.0
        self._interrupted_at = float("-inf")
        self._entered = ExitStack()
        self._ping: _Ping | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._warned: BoundedDict[str, None] = BoundedDict(_REMEMBERED_PLACES)

    def __enter__(self) -> None:
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self._thread = threading.Thread(
            target=self._watch, name="controllerkit watchdog", daemon=True
        )
        self._thread.start()
        if Interrupter.is_possible():
            self._grace = _GRACE_SECONDS
            self._entered.enter_context(Interrupter(self.limit, self._note_interruption).armed())

    def _note_interruption(self) -> None:
        self._interrupted_at = monotonic()

    def __exit__(self, *_: object) -> None:
        self._entered.close()
        with self._lock:
            self._closed.set()
            if self._ping is not None:
                self._ping.answered.set()
        self._thread.join(1)  # It ends at once, unless it is writing a line to a full pipe.

    def ping(self) -> threading.Event:
        """An event that is set at the loop's next turn."""
        with self._lock:
            if self._closed.is_set() or not self._loop.is_running():
                (nobody := threading.Event()).set()
                return nobody
            if self._ping is None or self._ping.answered.is_set():
                self._ping = _Ping(monotonic(), threading.Event())
                self._loop.call_soon_threadsafe(self._ping.answered.set)
            return self._ping.answered

    @property
    def blocked_for(self) -> float:
        ping = self._ping
        return 0.0 if ping is None or ping.answered.is_set() else monotonic() - ping.sent

    @property
    def stuck(self) -> bool:
        # Another run may block before the loop turns, and gets its own time to be interrupted.
        seconds = min(self.blocked_for, monotonic() - self._interrupted_at)
        return seconds > self.limit + self._grace

    def describe(self) -> str:
        suspect = self._suspect()
        where = f", at {suspect.place}" if suspect else ""
        who = f" by {run.keys.name} {run.key}" if (run := self._blocking_run()) else ""
        return f"the event loop has been blocked for {self.blocked_for:.0f} s{who}{where}"

    def _blocking_run(self) -> Run | None:
        """One thread cannot read another's context variables, so this looks in our frames."""
        with stack_of(self._loop_thread) as stack:
            for frame, _ in stack:
                if _is_ours(frame) and isinstance(run := frame.f_locals.get("run"), Run):
                    return run
        return None

    def _watch(self) -> None:
        # At a fixed interval, each ping could fall on the end of a block that keeps recurring. The
        # generator is our own, since this thread would disturb a sequence that the user has seeded.
        jitter = random.Random()
        while not self._closed.wait(_PING_SECONDS * jitter.uniform(0.5, 1)):
            if not (answered := self.ping()).wait(_ANSWER_SECONDS):
                try:
                    self._follow_block(answered)
                except Exception as error:
                    # The pings must go on, since the liveness probe relies on them.
                    log.failure("cannot tell what blocks the event loop", error)

    def _follow_block(self, answered: threading.Event) -> None:
        """Sample the loop's stack until it answers. Blame a line only if the same call persists."""
        first, since, reported_stuck = self._suspect(), monotonic(), False
        while not answered.wait(_SAMPLE_SECONDS) and self._loop.is_running():
            suspect = self._suspect()
            if suspect is None or first is None or suspect.frame is not first.frame:
                first, since = suspect, monotonic()
            elif monotonic() - since >= suspect.patience and suspect.place not in self._warned:
                self._warned[suspect.place] = None
                log.warning(
                    "this line blocks the event loop; use a plain `def`, which runs in a thread",
                    at=suspect.place,
                    **self._blame(),
                )
            if self.stuck and not reported_stuck:
                reported_stuck = True
                log.error("blocked for longer than block_timeout", error=self.describe())

    def _blame(self) -> dict[str, str]:
        run = self._blocking_run()
        return {"controller": run.keys.name, "key": str(run.key)} if run else {}

    def _suspect(self) -> _Suspect | None:
        """The user's line that blocks: the first at or below the innermost coroutine's frame.

        It is given longer before a warning if that coroutine is ours, or is calling our code.
        """
        with stack_of(self._loop_thread) as stack:
            is_coroutine = [bool(each.f_code.co_flags & inspect.CO_COROUTINE) for each, _ in stack]
        calls = stack[: is_coroutine.index(True) + 1][::-1] if any(is_coroutine) else stack[:1]
        if calls and any(is_coroutine) and not any(_is_ours(frame) for frame, _ in calls[:2]):
            patience = _IN_A_RUN if any(is_paced(frame) for frame, _ in stack) else _IN_ASYNC_CODE
        else:
            patience = _ELSEWHERE
        for frame, line in calls:
            if not _is_ours(frame):
                code = frame.f_code
                return _Suspect(frame, f"{code.co_filename}:{line} in {code.co_qualname}", patience)
        return None


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _OURS
