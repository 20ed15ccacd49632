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
