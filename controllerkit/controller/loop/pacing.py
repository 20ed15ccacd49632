"""Keeps reconciles and tasks that block the event loop from starving its other work.

A step is what a coroutine does between two awaits, and a turn is one iteration of the loop. A Lease
renewal or a webhook call needs dozens of turns. If each turn also ran a blocking step of every
worker, that would take minutes. So each step is timed, and long ones are followed by a rest: the
controllers that were seen to block take no step until the loop's other work is done.
"""

import asyncio
import types
from collections.abc import Callable, Coroutine, Generator
from operator import itemgetter
from time import monotonic, thread_time
from typing import Any

_LONG_STEP_SECONDS = 0.0025
# Long steps that add up to this in one turn are followed by a rest.
_LONG_TURN_SECONDS = 0.02
# A rest is extended, one tick at a time, for as long as the loop uses this much CPU in a tick.
_BUSY_SECONDS = 0.0005
_TICK_SHARE, _LONGEST_TICK, _LONGEST_REST = 0.05, 0.025, 1.0
# A run that has begun may be inside a timeout. So it resumes ahead of new runs, and its wait has a
# limit.
_HEAD_START_SECONDS = 5.0
_LONGEST_WAIT_SECONDS = 10.0

Work = Coroutine[Any, Any, None]


class Pacer:
    """One for each manager, since a rest is of no use while another controller blocks."""

    def __init__(self) -> None:
        self.step_began = 0.0  # By the monotonic clock, as a test's loop may have its own time.
        self._resting = False
        self._blockers: set[object] = set()
        self._held = 0.0  # Seconds for which long steps have held the loop in this turn.
        self._waiting: list[tuple[float, asyncio.Future[None]]] = []
        self._tick: asyncio.TimerHandle | None = None

    async def run(
        self, make: Callable[[], Work], owner: object, under_way: Callable[[], bool] = lambda: True
    ) -> None:
        """Await `make()`. `under_way` is false where its next step would begin a new run."""
        await self._steps(make(), owner, under_way)

    @types.coroutine
    def _steps(
        self, work: Work, owner: object, under_way: Callable[[], bool]
    ) -> Generator[Any, None, None]:
        now = asyncio.get_running_loop().time
        error: BaseException | None = None
        while True:
            if self._resting and owner in self._blockers:
                try:
                    if not isinstance(error, asyncio.CancelledError):
                        yield from self._wait(under_way())
                except asyncio.CancelledError as cancelled:
                    error = cancelled
            began, self.step_began = now(), monotonic()
            try:
                awaited = work.send(None) if error is None else work.throw(error)
            except StopIteration:
                return
            finally:
                error = None
                if (seconds := now() - began) > _LONG_STEP_SECONDS:
                    self._note_long_step(owner, seconds)
            try:
                yield awaited
            except GeneratorExit:
                work.close()
                raise
            except BaseException as thrown:
                error = thrown

    def _wait(self, under_way: bool) -> Generator[Any, None, None]:
        loop = asyncio.get_running_loop()
        since = loop.time()
        while self._resting and not (under_way and loop.time() - since > _LONGEST_WAIT_SECONDS):
            turn = loop.create_future()
            self._waiting.append((since - under_way * _HEAD_START_SECONDS, turn))
            yield from turn.__await__()

    def _note_long_step(self, owner: object, seconds: float) -> None:
        if not self._held:
            asyncio.get_running_loop().call_soon(self._end_turn)
        self._held += seconds
        self._blockers.add(owner)
        self._resting = self._resting or self._held > _LONG_TURN_SECONDS

    def _end_turn(self) -> None:
        held, self._held = self._held, 0.0
        if held > _LONG_TURN_SECONDS:
            if self._tick is not None:
                self._tick.cancel()
            self._resting = True
            until = asyncio.get_running_loop().time() + min(held, _LONGEST_REST)
            self._rest(min(held * _TICK_SHARE, _LONGEST_TICK), until)
        elif not self._resting:
            self._blockers.clear()

    def _rest(self, tick: float, until: float) -> None:
        loop, used = asyncio.get_running_loop(), thread_time()

        def look() -> None:
            if thread_time() - used > _BUSY_SECONDS and loop.time() < until:
                self._rest(tick, until)
            else:
                self._resume()

        self._tick = loop.call_later(tick, look)

    def _resume(self) -> None:
        """End the rest and wake the waiters in order. If one blocks, the others wait again."""
        waiting, self._waiting, self._resting, self._tick = self._waiting, [], False, None
        if not waiting:
            self._blockers.clear()
        for _, turn in sorted(waiting, key=itemgetter(0)):
            if not turn.done():
                turn.set_result(None)


def paced_work(frame: types.FrameType) -> Work | None:
    """If this is the pacer's frame, the coroutine that it drives. Stack traces go on from there."""
    return frame.f_locals["work"] if is_paced(frame) else None


def is_paced(frame: types.FrameType) -> bool:
    return frame.f_code is Pacer._steps.__code__
