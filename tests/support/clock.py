"""An event loop whose clock jumps to the next timer whenever nothing else can run."""

import asyncio
import functools
import selectors
import time

from tests.support.leaks import fail_on_leaked_tasks


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0
    busy_threads = 0

    def select(self, timeout=None):
        if timeout is None or self.busy_threads:
            # A thread works in real time, and a jump would run every timeout out under it.
            started = time.monotonic()
            events = super().select(timeout)
            if timeout:
                self.now += min(timeout, time.monotonic() - started)
            return events
        events = super().select(0)
        if not events:
            self.now += timeout
        return events


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._jumping = _JumpingSelector()
        super().__init__(self._jumping)
        # Far from zero, a float cannot hold the nanoseconds by which asyncio calls a timer due.
        self._clock_resolution = 1e-6

    def time(self):
        return self._jumping.now

    def run_in_executor(self, executor, func, *args):
        future = super().run_in_executor(executor, func, *args)
        self._thread_count(+1)
        future.add_done_callback(lambda _: self._thread_count(-1))
        return future

    async def shutdown_default_executor(self, *args):
        self._thread_count(+1)
        await super().shutdown_default_executor(*args)

    def _thread_count(self, change):
        self._jumping.busy_threads += change


def virtual_time(test):
    """Turn an async test into a sync one that runs on virtual time, starting at 0."""

    async def checked(*args, **kwargs):
        await test(*args, **kwargs)
        await fail_on_leaked_tasks()

    @functools.wraps(test)
    def run(*args, **kwargs):
        with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
            runner.run(checked(*args, **kwargs))

    return run
