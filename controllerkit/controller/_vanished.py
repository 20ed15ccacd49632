"""Objects that were deleted although they had the controller's finalizer.

The API server decides whether a delete must wait before it calls the admission webhooks, so a
finalizer that is added meanwhile is overlooked. Such an object is owed its `cleanup`. One that is
only missing from a list is not: a person may have removed its finalizer in order to skip that.
"""

from collections.abc import Callable

from controllerkit._bounded import BoundedDict
from controllerkit.objects import Key
from controllerkit.watch import Entry

_REMEMBERED = 1024


class VanishedObjects:
    """`is_ours` says whether this replica must clean up after an object. `wake` queues a key."""

    def __init__(self, is_ours: Callable[[Entry], bool], wake: Callable[[Key], None]) -> None:
        self._is_ours = is_ours
        self._wake = wake
        self._left: BoundedDict[str, Entry] = BoundedDict(_REMEMBERED)
        self._deleted: BoundedDict[str, None] = BoundedDict(_REMEMBERED)
        self._owed: dict[Key, list[Entry]] = {}

    def left(self, last: Entry) -> None:
        """The controller's own watch has lost the object, which may only have left its selector."""
        if self._is_ours(last):
            self._left[last.uid] = last
            self._match(last.uid)

    def deleted(self, last: Entry) -> None:
        """A watch without a selector has seen the object go."""
        if self._is_ours(last):
            self._deleted[last.uid] = None
            self._match(last.uid)

    def first(self, key: Key) -> Entry | None:
        """The last state of the oldest object of this name that is owed its cleanup."""
        return owed[0] if (owed := self._owed.get(key)) else None

    def done(self, key: Key) -> None:
        del self._owed[key][0]
        if not self._owed[key]:
            del self._owed[key]
        self._wake(key)

    def _match(self, uid: str) -> None:
        if uid in self._left and uid in self._deleted:
            del self._deleted[uid]
            last = self._left.pop(uid)
            self._owed.setdefault(last.key, []).append(last)
            self._wake(last.key)
