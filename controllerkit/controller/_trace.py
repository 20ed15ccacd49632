"""The record of one run, made only if there is something to record."""

import msgspec

from controllerkit.controller._echoes import Heard, OwnWrites
from controllerkit.controller._readers import Readers
from controllerkit.controller._run import Run
from controllerkit.objects import Key
from controllerkit.watch import Query

Read = tuple[Readers, Key | Query]


class Trace(msgspec.Struct, eq=False):
    """What one run read, wrote and heard."""

    reads: set[Read] = set()
    writes: OwnWrites = msgspec.field(default_factory=OwnWrites)
    heard: list[Heard] = []
    read_unwatched: bool = False


def trace_of(run: Run) -> Trace:
    if run.trace is None:
        run.trace = Trace()
    return run.trace
