"""Reading the stack of another thread, and telling this package's frames from the user's."""

import gc
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# The start of the name of each of our files.
PACKAGE = os.path.dirname(__file__) + os.sep

_reading = threading.RLock()


@contextmanager
def stack_of(thread: int) -> Iterator[list[tuple[FrameType, int]]]:
    """A thread's frames and their lines, innermost first. Read `f_locals` only inside the block.

    Python 3.11 may collect garbage in the middle of `f_back` or `f_locals`. A finalizer then lets
    the other thread return from that frame, and the process crashes. So the collector is paused.
    """
    with _reading:
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            innermost = sys._current_frames().get(thread)
            yield list(traceback.walk_stack(innermost)) if innermost else []
        finally:
            if was_enabled:
                gc.enable()
