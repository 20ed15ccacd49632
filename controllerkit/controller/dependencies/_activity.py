"""The record of one run, made only if there is something to record."""

from collections.abc import Hashable
from typing import Any, Protocol

import msgspec

from controllerkit.controller.dependencies._own_writes import CacheChange, OwnWrites


class Subscribable(Protocol):
    """Keeps the keys that read each thing: a cache's objects and lists, or the fleet's clusters."""

    @property
    def name(self) -> str: ...

    def add(self, what: Any, reader: Hashable) -> None: ...

    def remove(self, what: Any, reader: Hashable) -> None: ...


Read = tuple[Subscribable, Hashable]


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

    def keep(self, change: CacheChange) -> bool:
        """Keep a change, unless there are so many that they cannot all be the run's own writes."""
        if is_kept := len(self.changes) < 8 * self.writes.count + 256:
            self.changes.append(change)
        return is_kept
