"""Under `ck.run`, raises an error in a reconcile or task that holds the event loop for too long.

The loop keeps putting off an alarm, so the alarm rings only once the loop stands still. The kernel
sends it, so it also reaches code that holds the GIL, such as a regular expression.

As with Ctrl-C, the error can arise between any two instructions. So it is raised only where nothing
but the user's code and its libraries lies between that point and the user's coroutine. To the code
that awaits that coroutine, it is then like any other error.
"""

import asyncio
import inspect
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from types import FrameType
from typing import Any, NoReturn

from controllerkit.controller import Interrupted, Run, current_run

# Set by `ck.run`. A manager that is embedded in another program leaves its signals alone.
owns_signals = threading.Event()

_BEAT_SECONDS = 0.25
# The state of these outlives the run, and an error at an arbitrary point could damage it.
_SHARED = ("controllerkit", "asyncio", "importlib", "logging", "structlog", "prometheus_client")
_DEBUGGERS = ("bdb", "pdb")
# A retry would probably block again, so the other keys first get this many times as long.
_REST = 10


class Interrupter:
    """`on_interrupt` is called in the signal handler, just before the error is raised."""

    def __init__(self, limit: float, on_interrupt: Callable[[], None]) -> None:
        self._limit = min(limit, 1e8)  # The timer refuses much more.
        self._on_interrupt = on_interrupt
        self._interrupted: list[Run] = []  # Since the loop last turned.
        self._traced: FrameType | None = None

    @staticmethod
    def is_possible() -> bool:
        return (
            owns_signals.is_set()
            and threading.current_thread() is threading.main_thread()
            and hasattr(signal, "setitimer")
            and signal.getsignal(signal.SIGALRM) is signal.SIG_DFL
        )

    @contextmanager
    def armed(self) -> Iterator[None]:
        signal.signal(signal.SIGALRM, self._ring)
        self._beat()
        try:
            yield
        finally:
            self._next_beat.cancel()
            self._stop_tracing()
            self._clear_alarm()
            if self._has_handler():
                signal.signal(signal.SIGALRM, signal.SIG_DFL)

    def _beat(self) -> None:
        self._interrupted.clear()
        self._stop_tracing()
        if self._has_handler():
            self._set_alarm()
        else:
            self._clear_alarm()  # The program has taken the signal for itself.
        self._next_beat = asyncio.get_running_loop().call_later(_BEAT_SECONDS, self._beat)

    def _has_handler(self) -> bool:
        return signal.getsignal(signal.SIGALRM) == self._ring

    def _set_alarm(self) -> None:
        seconds = self._limit + _BEAT_SECONDS
        signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
        self._interval = signal.getitimer(signal.ITIMER_REAL)[1]

    def _clear_alarm(self) -> None:
        if signal.getitimer(signal.ITIMER_REAL)[1] == self._interval:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _ring(self, number: int, frame: FrameType | None) -> None:
        run = current_run.get()
        if run is None or run in self._interrupted:
            return  # A run that swallows the error is left to the watchdog.
        if monotonic() - run.started < self._limit - _BEAT_SECONDS:
            return  # Something else has used up the time.
        is_safe = True
        while frame is not None:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package in _DEBUGGERS:
                return
            if package in _SHARED:
                is_safe = False
            elif frame.f_code.co_flags & inspect.CO_COROUTINE:
                if is_safe:
                    self._interrupt(run)
                self._interrupt_at_next_line(run, frame)
                return
            frame = frame.f_back

    def _interrupt_at_next_line(self, run: Run, frame: FrameType) -> None:
        """For a loop that spends its time in our code, as on reads that never have to wait."""

        def trace(frame: FrameType, event: str, argument: object) -> Any:
            if event == "line":
                self._interrupt(run)  # Python ends the tracing when this raises.
            if event == "return":
                self._stop_tracing()
            return trace

        if sys.gettrace() is None:
            self._traced, frame.f_trace = frame, trace
            sys.settrace(_trace_no_calls)

    def _stop_tracing(self) -> None:
        if self._traced is not None:
            self._traced.f_trace, self._traced = None, None
            if sys.gettrace() is _trace_no_calls:
                sys.settrace(None)

    def _interrupt(self, run: Run) -> NoReturn:
        self._interrupted.append(run)
        self._on_interrupt()
        problem = f"the code held the event loop for {self._limit:g} s, and was interrupted"
        raise Interrupted(problem, retry_after=self._limit * _REST)


def _trace_no_calls(frame: FrameType, event: str, argument: object) -> None:
    return None
