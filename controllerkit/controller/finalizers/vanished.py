"""Objects that were deleted although they had the controller's finalizer.

The API server decides whether a delete must wait before it calls the admission webhooks, so a
finalizer that is added meanwhile is overlooked. Such an object is owed its `cleanup`. One that is
only missing from a list is not: a person may have removed its finalizer in order to skip that.
"""

from collections.abc import Callable

from controllerkit._bounded import BoundedDict
from controllerkit.controller.loop.key_table import KeyTable
from controllerkit.controller.loop.run import ObjectChange
from controllerkit.objects import Key
from controllerkit.watch import Entry

_REMEMBERED = 1024


class VanishedObjects:
    """`is_ours` says whether this replica must clean up after an object."""

    def __init__(self, keys: KeyTable, kind: str, is_ours: Callable[[Entry], bool]) -> None:
        self._is_ours = is_ours
        self._keys = keys
        self._kind = kind
        self._left: BoundedDict[str, Entry] = BoundedDict(_REMEMBERED)
        self._deleted: BoundedDict[str, None] = BoundedDict(_REMEMBERED)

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
        return owed[0] if (owed := self._keys.peek(key).vanished) else None

    def done(self, key: Key) -> None:
        state = self._keys.state(key)
        state.vanished = state.vanished[1:]
        self._wake(key)

    def _match(self, uid: str) -> None:
        if uid in self._left and uid in self._deleted:
            del self._deleted[uid]
            last = self._left.pop(uid)
            self._keys.state(last.key).vanished += (last,)
            self._wake(last.key)

    def _wake(self, key: Key) -> None:
        self._keys.add(key, ObjectChange("delete", self._kind, key))
