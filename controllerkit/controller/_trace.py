"""The record of one run, made only if there is something to record."""

from controllerkit.controller._echoes import Heard, OwnWrites
from controllerkit.controller._readers import Readers
from controllerkit.controller._run import Run
from controllerkit.objects import Key
from controllerkit.watch import Query

Read = tuple[Readers, Key | Query]


class Trace:
    """What one run read, wrote and heard."""

    def __init__(self) -> None:
        self.reads: set[Read] = set()
        self.writes = OwnWrites()
        self.heard: list[Heard] = []
        self.read_unwatched = False


def trace_of(run: Run) -> Trace:
    if run.trace is None:
        run.trace = Trace()
    return run.trace
