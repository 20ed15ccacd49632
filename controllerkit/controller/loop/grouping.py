"""Which group a key is in, by the user's `group_by`.

A deleted object stays in its last group. Keys of which no object is known share one group.
"""

from collections.abc import Callable, Hashable
from enum import Enum
from typing import Any

from controllerkit._bounded import BoundedDict
from controllerkit._masking import mask_error, masking_objects
from controllerkit.objects import Key, Kind
from controllerkit.queue import BusyGroup, GroupedQueue, RateLimiter
from controllerkit.watch import Cache, Entry

_REMEMBERED_DELETED = 20_000
_NOTE = "`group_by` failed for this key"


class _Unknown(Enum):
    GROUP = "of the keys without an object"

    def __repr__(self) -> str:
        return self.value


class _Failure:
    """The group of one key for which `group_by` has raised. That key's run raises the error."""

    def __init__(self, error: BaseException) -> None:
        self.error = error
        if _NOTE not in getattr(error, "__notes__", ()):
            error.add_note(_NOTE)


class Grouping:
    """Groups the keys of a plain reconciler, for which `group_by` is given the key."""

    def __init__(
        self,
        group_by: Callable[[Any], Hashable],
        busy: dict[Hashable, BusyGroup],
        rate_limiter: RateLimiter | None,
    ) -> None:
        self.queue: GroupedQueue[Any] = GroupedQueue(self._group_of, busy, rate_limiter)
        self._group_by = group_by

    def checked(self, call: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Wrap a callback, so that a key without a group fails instead of running."""
        held = self.queue.held

        def call_if_grouped(key: Any) -> Any:
            if isinstance(group := held[key][0], _Failure):
                raise group.error
            return call(key)

        return call_if_grouped

    def changed(self, old: Entry | None, new: Entry | None) -> None:
        """Call this for each change of a key's object, before the key is queued for it."""

    def _group_of(self, key: Any) -> Hashable:
        try:
            hash(group := self._group_by(key))
        except (Exception, SystemExit) as error:
            return _Failure(error)
        return group


class ObjectGrouping(Grouping):
    """Groups the keys of a controller by their objects in `own`."""

    def __init__(
        self,
        group_by: Callable[[Any], Hashable],
        busy: dict[Hashable, BusyGroup],
        rate_limiter: RateLimiter | None,
        own: Cache,
        kind: Kind,
        vanished: Callable[[Key], tuple[Entry, ...]],
    ) -> None:
        super().__init__(lambda entry: group_by(own.decode(kind, entry)), busy, rate_limiter)
        self._own = own
        self._vanished = vanished
        self._deleted: BoundedDict[Key, Hashable] = BoundedDict(_REMEMBERED_DELETED)

    def changed(self, old: Entry | None, new: Entry | None) -> None:
        if new is not None:
            self._deleted.pop(new.key, None)
            self.queue.regroup(new.key)
        elif old is not None:
            self._deleted[old.key] = self._group_of_entry(old, is_leaving=True)
            self.queue.regroup(old.key)

    def _group_of(self, key: Key) -> Hashable:
        if owed := self._vanished(key):
            return self._group_of_entry(owed[0], is_leaving=True)
        if (entry := self._own.get(key)) is None:
            return self._deleted.get(key, _Unknown.GROUP)
        return self._group_of_entry(entry, is_leaving=entry.terminating)

    def _group_of_entry(self, entry: Entry, *, is_leaving: bool) -> Hashable:
        group = super()._group_of(entry)
        if isinstance(group, _Failure):
            if is_leaving:
                return _Unknown.GROUP  # A failure here would keep the object from being deleted.
            with masking_objects(entry.data):
                mask_error(group.error)
        return group
