"""What keys are subscribed to: the objects of a cache, topics such as a cluster, and their sets.

An event costs the same however many keys are subscribed.
"""

from collections.abc import Callable, Collection, Hashable, Iterable
from weakref import WeakKeyDictionary

from controllerkit.apply.sets import Search, SetMemory
from controllerkit.objects import Key
from controllerkit.watch import Cache, Entry, Facet, Query

_Slot = tuple[str | None, Hashable]  # A namespace, or all of them, and a value in a facet.
_EVERYTHING: Facet = ("all", "")


class Readers:
    """Each query is filed under one value that a matching object must have."""

    def __init__(
        self, cache: Cache, cluster: str | None = None, on_empty: Callable[[], None] = lambda: None
    ) -> None:
        self.cache = cache
        self._cluster = cluster
        self._on_empty = on_empty
        self._readers: dict[Key | Query, set[Hashable] | tuple[Hashable]] = {}
        self._filed: dict[Facet, dict[_Slot, set[Query]]] = {}
        self._not_labels: set[Facet] = set()  # The facets in `_filed` that are no label.
        self._places: dict[Query, tuple[Facet, list[_Slot]]] = {}

    @property
    def name(self) -> str:
        return f"{self._cluster}: {self.cache.name}" if self._cluster else self.cache.name

    def __bool__(self) -> bool:
        return bool(self._readers)

    def add(self, what: Key | Query, reader: Hashable) -> None:
        readers = self._readers.get(what)
        if readers is None:
            self._readers[what] = (reader,)  # Most have one reader, and a set is four times this.
            if isinstance(what, Query):
                self._file(what)
        elif isinstance(readers, set):
            readers.add(reader)
        elif reader not in readers:
            self._readers[what] = {*readers, reader}

    def remove(self, what: Key | Query, reader: Hashable) -> None:
        readers = self._readers[what]
        if isinstance(readers, set):
            readers.discard(reader)
        if not readers or readers == (reader,):
            del self._readers[what]
            if isinstance(what, Query):
                self._unfile(what)
            if not self._readers:
                self._on_empty()

    def everyone(self) -> set[Hashable]:
        return {reader for readers in self._readers.values() for reader in readers}

    def outside_scope(self, lists_too: bool) -> set[Hashable]:
        """The readers of namespaces outside the scope and, with `lists_too`, of all namespaces."""
        return {
            reader
            for what, readers in self._readers.items()
            if self.cache.excludes(what.namespace) or (lists_too and what.namespace is None)
            for reader in readers
        }

    def affected(self, old: Entry | None, new: Entry | None) -> set[Hashable]:
        """The readers whose answer this change may alter."""
        store = self.cache.store
        found: set[Hashable] = set()
        for entry in (old, new):
            if entry is None:
                continue
            found.update(self._readers.get(entry.key, ()))
            for facet in self._facets_for(entry):
                slots = self._filed[facet]
                for value in (None,) if facet is _EVERYTHING else store.values(facet, entry):
                    for namespace in (None, entry.key.namespace):
                        for query in slots.get((namespace, value), ()):
                            if store.matches(query, entry):
                                found.update(self._readers[query])
        return found

    def _facets_for(self, entry: Entry) -> Iterable[Facet]:
        """Each reader may select by a label of its own, so then go by the entry's few labels."""
        if len(self._filed) - len(self._not_labels) <= len(entry.labels):
            return self._filed
        labels = (("label", key) for key in entry.labels)
        return [*self._not_labels, *(facet for facet in labels if facet in self._filed)]

    def _file(self, query: Query) -> None:
        choices = [
            (facet, [(query.namespace, value) for value in values])
            for facet, values in query.anchors()
            if facet[0] != "namespace"
        ] or [(_EVERYTHING, [(query.namespace, None)])]
        # A label that every selector shares, such as `app=shop`, would be a poor choice.
        facet, slots = self._places[query] = min(choices, key=self._crowding)
        if facet[0] != "label":
            self._not_labels.add(facet)
        for slot in slots:
            self._filed.setdefault(facet, {}).setdefault(slot, set()).add(query)

    def _crowding(self, choice: tuple[Facet, list[_Slot]]) -> int:
        filed = self._filed.get(choice[0], {})
        return sum(len(filed.get(slot, ())) for slot in choice[1])

    def _unfile(self, query: Query) -> None:
        facet, slots = self._places.pop(query)
        filed = self._filed.get(facet, {})
        for slot in set(slots):
            filed[slot].discard(query)
            if not filed[slot]:
                del filed[slot]
        if not filed:
            self._filed.pop(facet, None)
            self._not_labels.discard(facet)


class Topics:
    """The keys that are subscribed to each topic. `explain` shows one as `name`, then the topic."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._keys: dict[str, set[Hashable]] = {}

    def add(self, what: str, reader: Hashable) -> None:
        self._keys.setdefault(what, set()).add(reader)

    def remove(self, what: str, reader: Hashable) -> None:
        self._keys[what].discard(reader)
        if not self._keys[what]:
            del self._keys[what]

    def readers_of(self, what: str) -> Collection[Hashable]:
        return self._keys.get(what, ())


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
