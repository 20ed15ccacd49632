"""The record of one run, made only if there is something to record."""

import msgspec

from controllerkit.controller.dependencies._own_writes import CacheChange, OwnWrites
from controllerkit.controller.dependencies._readers import Readers
from controllerkit.objects import Key
from controllerkit.watch import Query

Read = tuple[Readers, Key | Query]


class NamedTasks(msgspec.Struct, eq=False):
    """The tasks that a run has named. `unfinished` is whether any was not done at that moment."""

    names: set[str] = set()
    unfinished: bool = False
    object_gone: bool = False


class Activity(msgspec.Struct, eq=False):
    """`changes` are those that would have woken the key, had it not been running."""

    reads: set[Read] = set()
    writes: OwnWrites = msgspec.field(default_factory=OwnWrites)
    changes: list[CacheChange] = []
    read_unwatched: bool = False
    tasks: NamedTasks | None = None
