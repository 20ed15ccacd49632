"""The thread that finds the line which blocks the event loop."""

import asyncio
import subprocess
import sys
import threading
import time
from pathlib import Path

from structlog.testing import capture_logs

from controllerkit.controller.loop.pacing import Pacer
from controllerkit.manager.watchdog import _PING_SECONDS, Watchdog


async def test_blocks_that_keep_step_with_the_pings_are_found():
    async def block_until_warned():
        for _ in range(60):
            time.sleep(_PING_SECONDS)
            await asyncio.sleep(0)
            if lines:
                return

    with capture_logs() as lines, Watchdog(70):
        await Pacer().run(block_until_warned, owner=None)
    (warning,) = lines
    assert "this line blocks the event loop" in warning["event"]
    assert warning["at"].endswith("block_until_warned")


async def test_the_watchdog_outlives_a_stack_that_it_cannot_read(monkeypatch):
    looks = threading.Semaphore(0)

    def unreadable(watchdog):
        looks.release()
        raise AttributeError("f_lineno")

    monkeypatch.setattr(Watchdog, "_suspect", unreadable)
    with Watchdog(70):
        # Waiting here blocks the loop, which is what makes the watchdog look.
        assert looks.acquire(timeout=20) and looks.acquire(timeout=20)


def test_reading_a_stack_that_moves_does_not_crash_the_process():
    argv = [sys.executable, "-P", Path(__file__).with_name("read_moving_stack.py")]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "1000 True\n"), done.stderr
