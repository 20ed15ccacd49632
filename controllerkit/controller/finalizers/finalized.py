"""The objects that a controller's finalizer is on, and which of them are this installation's."""

from collections.abc import Callable, Iterator

from controllerkit.controller.context.cluster_view import ClusterView
from controllerkit.controller.finalizers.finalizer import Finalizer, holds, is_in_place
from controllerkit.controller.finalizers.installation import Installation
from controllerkit.controller.finalizers.unselected import UnselectedObjects
from controllerkit.controller.finalizers.vanished import VanishedObjects
from controllerkit.controller.loop.declared import DeclaredCaches
from controllerkit.objects import Key, Kind
from controllerkit.watch import Departure, Entry


class FinalizedObjects:
    """`is_working` says whether this replica takes keys."""

    def __init__(
        self,
        view: ClusterView,
        kind: Kind,
        caches: DeclaredCaches,
        finalizer: Finalizer,
        is_working: Callable[[], bool],
    ) -> None:
        own = caches.own
        self.installation = Installation(
            finalizer.name,
            view.field_manager,
            view.manager.client.namespace,
            own.options,
            view.cluster.caches,
        )
        self.unselected = UnselectedObjects(
            view, kind, own, caches.without_selector, finalizer, self.installation
        )
        self.vanished = VanishedObjects(view.keys, own.name, self._is_ours)
        self._keys = view.keys
        self._own = own
        self._finalizer = finalizer
        self._is_working = is_working

    def follow(self) -> Iterator[Callable[[], None]]:
        """Start to follow the caches. Yields the functions that end the subscriptions."""
        own = self._own
        yield own.subscribe(self._changed)
        yield own.observe_leaving(self._left)
        yield own.observe_vanished(self.vanished.left)
        yield (self.unselected.without_selector or own).observe_vanished(self.vanished.deleted)
        self.unselected.start()

    def is_claimed(self, entry: Entry) -> bool:
        """Whether the object has the finalizer, and needs no annotation from this installation."""
        if not is_in_place(self._finalizer, entry):
            return False
        return self.installation.has_claimed(entry) or (
            self._keys.peek(entry.key).claimed == entry.uid and self._may_hide_claim(entry)
        )

    def note_claim(self, before: Entry) -> None:
        """Two installations that select one object must not take it from each other for ever."""
        if self._may_hide_claim(before) and self._own.get(before.key) is not None:
            self._keys.state(before.key).claimed = before.uid

    def _may_hide_claim(self, entry: Entry) -> bool:
        return self._own.spec.transform is not None or not self.installation.may_own(entry)

    def _changed(self, old: Entry | None, new: Entry | None) -> None:
        if new is None and old is not None:
            self._drop_claim(old.key)

    def _left(self, departure: Departure) -> None:
        for entry in departure.entries:
            self._drop_claim(entry.key)
        self.unselected.left(departure)

    def _is_ours(self, last: Entry) -> bool:
        """A standby must not save it for later: by then the leader has cleaned up."""
        is_here = self._is_working() and self._keys.is_ours(last.key)
        return is_here and holds(self._finalizer, last, False)

    def _drop_claim(self, key: Key) -> None:
        self._keys.state(key).claimed = None
        self._keys.tidy(key)
