"""What a controller remembers of its sets in one cluster, beyond what their records say."""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

from controllerkit.apply.sets import Search, SetMemory


class SetMembers:
    """The memory of each set is kept for as long as its key is subscribed to it."""

    name = "the members of"

    def __init__(self) -> None:
        self.search = Search()
        # The names of the sets that each run under way has applied.
        self.applied: WeakKeyDictionary[object, set[str]] = WeakKeyDictionary()
        self._memories: dict[tuple[str, Hashable], SetMemory] = {}

    def add(self, what: str, reader: Hashable) -> None:
        if (what, reader) not in self._memories:
            self._memories[what, reader] = SetMemory()

    def remove(self, what: str, reader: Hashable) -> None:
        del self._memories[what, reader]

    def memory(self, what: str, reader: Hashable) -> SetMemory:
        return self._memories.get((what, reader)) or SetMemory()
