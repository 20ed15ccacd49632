import subprocess
import sys

import pytest

SCRIPT = """
import asyncio, uvloop, controllerkit as ck
async def look(manager):
    print(type(asyncio.get_running_loop()).__module__.partition(".")[0])
    manager.request_stop()
ck.run(ck.Manager(look), {})
"""


@pytest.mark.parametrize(
    ("choice", "loop"), [("", "asyncio"), ("loop_factory=uvloop.new_event_loop", "uvloop")]
)
def test_run_uses_uvloop_only_when_told_to(choice, loop):
    argv = [sys.executable, "-c", SCRIPT.format(choice)]
    assert subprocess.check_output(argv, text=True).split() == [loop]


CYCLES = """
import collections, controllerkit as ck
class Cycle:
    alive = 0
    def __init__(self):
        self.me, Cycle.alive = self, Cycle.alive + 1
    def __del__(self):
        Cycle.alive -= 1
async def work(manager):
    in_use, most = collections.deque(maxlen=30_000), 0
    for _ in range(1_500_000):
        in_use.append(Cycle())
        most = max(most, Cycle.alive)
    print(most)
    manager.request_stop()
ck.run(ck.Manager(work))
"""


def test_under_run_garbage_that_was_in_use_for_a_while_does_not_pile_up():
    """Tasks, sets and released caches hold cycles, and outlive a young collection."""
    assert int(subprocess.check_output([sys.executable, "-c", CYCLES])) < 250_000
