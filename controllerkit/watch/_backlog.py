"""The changes that a stream's consumers have yet to take.

Changes to one object are merged, so memory is bounded by the number of objects, and the consumers
still end at the true state.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from controllerkit.objects import Key
from controllerkit.watch._entry import Entry


class Waiting(NamedTuple):
    """A change from the state that consumers know to the last one."""

    known: Entry | None
    last: Entry
    exists: bool = True
    initial: bool = False
    tried: bool = False  # A handler has failed on it, and may have done a part of its work.

    def then(self, later: "Waiting") -> list["Waiting"]:
        """What waits if `later`, a change under the same name, follows this one."""
        if later.last.uid != self.last.uid or (self.tried and not self.exists):
            return [self, later]
        if self.known is None and not (later.exists or self.tried):
            return []  # It came and went unseen.
        return [self._replace(last=later.last, exists=later.exists)]


class Backlog:
    """Iterating gives the keys that have changes, the oldest first."""

    def __init__(self, initial: Iterable[Entry]) -> None:
        self._changes = OrderedDict(
            (entry.key, [Waiting(None, entry, initial=True)]) for entry in initial
        )
        self._count = self.initial_left = len(self._changes)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Key]:
        return iter(self._changes)

    def __contains__(self, key: Key) -> bool:
        return key in self._changes

    def add(self, change: Waiting) -> None:
        key = change.last.key
        before = self._changes.get(key)
        self._replace(key, before[:-1] + before[-1].then(change) if before else [change])

    def take(self, key: Key) -> Waiting:
        first, *rest = self._changes[key]
        self._replace(key, rest)
        return first

    def put_back(self, failed: Waiting) -> None:
        """Make it the next change of its object. It takes in a newer state, which may cure it."""
        key, failed = failed.last.key, failed._replace(tried=True)
        later = self._changes.get(key)
        self._replace(key, failed.then(later[0]) + later[1:] if later else [failed])

    def clear(self) -> None:
        self._changes.clear()
        self._count = self.initial_left = 0

    def _replace(self, key: Key, changes: list[Waiting]) -> None:
        before = self._changes.get(key, [])
        self._count += len(changes) - len(before)
        if self.initial_left:
            self.initial_left += _count_initial(changes) - _count_initial(before)
        if changes:
            self._changes[key] = changes
        else:
            del self._changes[key]


def _count_initial(changes: list[Waiting]) -> int:
    return sum(each.initial and not each.tried for each in changes)
