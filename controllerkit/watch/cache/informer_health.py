"""The informers of a cache that are not running or not synced, grouped by what is wrong.

A cache with thousands of namespaces asks about them at each change of any one, so no answer may
take a pass over all.
"""

from collections.abc import Iterator

from controllerkit.watch.cache.namespace_informer import UNREADABLE, Contents, NamespaceInformer
from controllerkit.watch.reflector import Reflector, State

_WORST_FIRST = (*UNREADABLE, State.DISCONNECTED, State.STARTING)

_Group = dict[NamespaceInformer, None]  # A set that keeps its order.


class InformerHealth:
    """Call `update` whenever the state or the contents of an informer have changed.

    `recoveries` counts the times that an informer which an error had paused recovered or left.
    """

    def __init__(self) -> None:
        self.recoveries = 0
        self.in_state: dict[State, _Group] = {state: {} for state in _WORST_FIRST}
        self.paused: _Group = {}
        self.stale: _Group = {}
        self.incomplete: _Group = {}
        self.undecided: _Group = {}  # Incomplete, and without an error so far.
        self.faulty: _Group = {}  # Their reads raise.
        self._failed: _Group = {}  # Paused, and has had an error since it was paused.
        self._groups_of: dict[NamespaceInformer, list[_Group]] = {}

    def __iter__(self) -> Iterator[NamespaceInformer]:
        return iter(self._groups_of)

    def __len__(self) -> int:
        return len(self._groups_of)

    def worst(self) -> Reflector | None:
        """The reflector that has been longest in the worst state, unless all are running."""
        return next((each.reflector for group in self.in_state.values() for each in group), None)

    def update(self, informer: NamespaceInformer) -> None:
        had_failed, reflector = self._take_out(informer), informer.reflector
        paused, has_error = informer.paused, reflector.error is not None
        self.recoveries += had_failed and not paused
        if not paused and reflector.state is State.RUNNING:
            return
        incomplete = informer.contents is Contents.INCOMPLETE
        memberships = (
            (self.paused, paused),
            (self.stale, informer.contents is Contents.STALE),
            (self.incomplete, incomplete),
            (self.undecided, incomplete and not has_error),
            (self.faulty, informer.fault() is not None),
            (self._failed, paused and (had_failed or has_error)),
            *((group, state is reflector.state) for state, group in self.in_state.items()),
        )
        groups = self._groups_of[informer] = [group for group, belongs in memberships if belongs]
        for group in groups:
            group[informer] = None

    def remove(self, informer: NamespaceInformer) -> None:
        self.recoveries += self._take_out(informer)

    def _take_out(self, informer: NamespaceInformer) -> bool:
        """Returns whether an error had paused it."""
        had_failed = informer in self._failed
        for group in self._groups_of.pop(informer, ()):
            del group[informer]
        return had_failed
