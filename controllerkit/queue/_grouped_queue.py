"""A work queue that hands out one key of a group at a time, and lets the groups take turns.

Each group has a line of keys. The groups themselves wait in an ordinary work queue, where a group
is held for as long as one of its keys is.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from time import monotonic
from typing import Any

import msgspec

from controllerkit.queue._limiters import RateLimiter
from controllerkit.queue._work_queue import (
    _FRESH,
    _HELD,
    _LOW,
    NO_KEY,
    K,
    Pending,
    WorkersQueue,
)


class BusyGroup(msgspec.Struct):
    """The keys that hold a group, and the queues in which its next turn waits for them."""

    keys: list[Any]
    queues: "list[GroupedQueue[Any]]"


class GroupedQueue(WorkersQueue[K]):
    """`group_of(key)` must not raise. Queues that share `busy` never hold one group together."""

    def __init__(
        self,
        group_of: Callable[[K], Hashable],
        busy: dict[Hashable, BusyGroup],
        rate_limiter: RateLimiter | None = None,
    ) -> None:
        super().__init__(rate_limiter)
        self._group_of = group_of
        self._busy = busy
        self._groups: WorkersQueue[Any] = WorkersQueue()
        self._groups._getters = self._getters  # A group whose turn can begin wakes our workers.
        self._fresh_lines: dict[Hashable, OrderedDict[K, None]] = {}
        self._low_lines: dict[Hashable, OrderedDict[K, None]] = {}
        self._passed_over: dict[Hashable, int] = {}  # How often each low line has had to yield.
        self._waiting: dict[K, Hashable] = {}
        self.held: dict[K, list[Hashable]] = {}  # The group that a key was taken in comes first.

    def __len__(self) -> int:
        """The number of keys that are due, also if their group is busy."""
        return len(self._waiting)

    def has_ready(self) -> bool:
        return self._groups.has_ready()

    def share_evenly(self) -> None:
        super().share_evenly()
        self._groups.share_evenly()

    def add(self, key: K, low_priority: bool = False) -> None:
        state = self._states.get(key)
        if state is None:
            self.adds += 1
            if self._due:
                self._due.pop(key, None)
            if self._waits is not None:
                self._time_wait(key, len(self._waiting))
            self._line_up(key, low_priority)
        elif state == _LOW and not low_priority:
            self._leave_line(key)
            self._line_up(key, False)
        else:
            self._add_again(key, low_priority)

    def regroup(self, key: K) -> None:
        """Ask for the key's group again. A key that is held then holds both of its groups."""
        if key in self._waiting:
            if self._group_of(key) != self._waiting[key]:
                self._leave_line(key)
                self._line_up(key, self._states[key] == _LOW)
        elif key in self.held and (group := self._group_of(key)) not in self.held[key]:
            self.held[key].append(group)
            self._busy.setdefault(group, BusyGroup([], [])).keys.append(key)

    def waits_for(self, key: K) -> tuple[Hashable, Any] | None:
        """The group of a key that is due, and the key which holds that group, if one does."""
        if key in self._waiting and (busy := self._busy.get(self._waiting[key])) is not None:
            return self._waiting[key], busy.keys[0]
        return None

    def done(self, key: K) -> None:
        super().done(key)
        for group in self.held.pop(key):
            busy = self._busy[group]
            busy.keys.remove(key)
            if not busy.keys:
                del self._busy[group]
                for queue in busy.queues:
                    queue._end_turn(group)

    def take_pending(self) -> list[Pending[K]]:
        taken = super().take_pending()
        self._groups.take_pending()
        for emptied in (self._fresh_lines, self._low_lines, self._passed_over, self._waiting):
            emptied.clear()
        return taken

    def _take(self) -> K:
        while (group := self._groups.take()) is not NO_KEY:
            if group in self._busy:
                self._busy[group].queues.append(self)
            elif (key := self._next_of(group)) is NO_KEY:
                self._groups.done(group)  # Its keys have moved to other groups.
            else:
                self._busy[group] = BusyGroup([key], [self])
                self.held[key] = [group]
                self._states[key] = _HELD
                if key in self._timed and self._waits is not None:
                    since, weight = self._timed.pop(key)
                    self._waits.observe(monotonic() - since, weight)
                return key
        return NO_KEY  # type: ignore[no-any-return]

    take = _take

    def _next_of(self, group: Hashable) -> K:
        lines = self._fresh_lines
        if group in self._low_lines:
            passed = self._passed_over.pop(group, 0) + 1
            if group in lines and passed < self._low_priority_turn:
                self._passed_over[group] = passed
            else:
                lines = self._low_lines
        if (line := lines.get(group)) is None:
            return NO_KEY  # type: ignore[no-any-return]
        key, _ = line.popitem(False)
        del self._waiting[key]
        if not line:
            del lines[group]
        return key

    def _end_turn(self, group: Hashable) -> None:
        if (is_fresh := group in self._fresh_lines) or group in self._low_lines:
            self._groups._line_up(group, not is_fresh)
        else:
            del self._groups._states[group]

    def _line_up(self, key: K, low_priority: bool) -> None:
        group = self._waiting[key] = self._group_of(key)
        self._states[key] = _LOW if low_priority else _FRESH
        lines = self._low_lines if low_priority else self._fresh_lines
        if (line := lines.get(group)) is None:
            line = lines[group] = OrderedDict()
            self._groups.add(group, low_priority)
        line[key] = None

    def _leave_line(self, key: K) -> None:
        group = self._waiting.pop(key)
        lines = self._low_lines if self._states[key] == _LOW else self._fresh_lines
        del lines[group][key]
        if not lines[group]:
            del lines[group]
            self._passed_over.pop(group, None)
