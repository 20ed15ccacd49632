"""Entries by key, and the indexes that find them. Nothing here awaits.

The namespace, label, field and owner indexes are built at their first use, so a cache pays only for
the questions that it is asked. Each costs time at every change, so only so many are kept.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import msgspec

from controllerkit._log import log
from controllerkit._text import describe, suggestion
from controllerkit.objects import FieldSelector, Key, ListOptions, Selector, selected_value
from controllerkit.watch._entry import Entry

Indexes = Mapping[str, Callable[[Any], Iterable[Hashable] | str | None]]
IndexValue = tuple[str, Hashable]
Facet = tuple[str, str]  # One way to look entries up: ("label", "app"), ("index", "node").

_NAMESPACE: Facet = ("namespace", "")
_OWNER: Facet = ("owner", "")
_MOST_BUILT = 64


def _as_dict(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except (RecursionError, msgspec.DecodeError):
        return {}  # Reading the object itself reports this; it must not break an index.


class Query(NamedTuple):
    """What a list asks for."""

    namespace: str | None
    labels: Selector
    fields: FieldSelector
    index: IndexValue | None  # type: ignore[assignment]  # It hides `tuple.index`.

    def anchors(self) -> list[tuple[Facet, Collection[Hashable]]]:
        """Facets in each of which a matching entry must have one of the values given."""
        found: list[tuple[Facet, Collection[Hashable]]] = []
        if self.index is not None:
            found.append((("index", self.index[0]), (self.index[1],)))
        found += [(("label", r.key), r.values) for r in self.labels.requirements if r.op == "in"]
        found += [(("field", r.path), (r.value,)) for r in self.fields.requirements if r.equal]
        if self.namespace is not None:
            found.append((_NAMESPACE, (self.namespace,)))
        return found

    def __str__(self) -> str:
        parts = (
            self.namespace and f"in {self.namespace}",
            self.labels and f"with labels {self.labels}",
            self.fields and f"with fields {self.fields}",
            self.index and f"with index {self.index[0]}={self.index[1]}",
        )
        return " ".join(str(part) for part in parts if part) or "all"


class Store:
    """`decode` makes the objects that the user's index functions are given."""

    def __init__(self, indexes: Indexes | None, decode: Callable[[bytes], Any]) -> None:
        self.entries: dict[Key, Entry] = {}
        self._functions = indexes or {}
        self._decode = decode
        self._indexes: dict[Facet, dict[Hashable, set[Key]]] = {
            ("index", name): {} for name in self._functions
        }
        # A function of the user's may not give the same values again when the entry is removed.
        self._filed: dict[Facet, dict[Key, tuple[Hashable, ...]]] = {f: {} for f in self._indexes}
        self._last: tuple[Entry, Any] | None = None

    def put(self, key: Key, new: Entry | None) -> Entry | None:
        """Store `new` under `key`, or remove what is there. Return what was there."""
        if new is None:
            old = self.entries.pop(key, None)
        else:
            old = self.entries.get(key)
            if old is not None:
                new.key = old.key  # One tuple for the store, the indexes and the queues.
            self.entries[key] = new
        if self._indexes:
            if old is not None:
                self._unindex(old)
            if new is not None:
                for facet, index in self._indexes.items():
                    self._index(new, facet, index)
        return old

    def query(self, options: ListOptions | None, index: IndexValue | None) -> Query:
        """Turn the arguments of a cached list into a query, or refuse them."""
        options = options or ListOptions()
        if options.limit or options.continue_token or options.resource_version or options.raw:
            raise ValueError("a cached list takes only namespace, labels and fields; read it live")
        if index is not None:
            if not isinstance(index, tuple) or len(index) != 2:
                raise TypeError(f"index must be a (name, value) pair, got {index!r}")
            if index[0] not in self._functions:
                hint = suggestion(index[0], self._functions) or "; declare it in `indexes`"
                raise ValueError(f'there is no index "{index[0]}"{hint}')
        return Query(options.namespace, options.label_selector, options.field_selector, index)

    def select(self, query: Query) -> list[Entry]:
        """The matching entries, in the order of their keys."""
        candidates: Collection[Key] = self.entries
        for facet, values in query.anchors():
            index = self._built(facet)
            buckets = [index[value] for value in values if value in index]
            if sum(map(len, buckets)) < len(candidates):
                candidates = buckets[0] if len(buckets) == 1 else set().union(*buckets)
        if query.index is not None:
            indexed = self._indexes["index", query.index[0]].get(query.index[1], ())
            candidates = [key for key in candidates if key in indexed]
            query = query._replace(index=None)
        entries = (self.entries[key] for key in sorted(candidates))
        return [entry for entry in entries if self.matches(query, entry)]

    def matches(self, query: Query, entry: Entry) -> bool:
        return (
            query.namespace in (None, entry.key.namespace)
            and query.labels.matches(entry.labels)
            and (not query.index or query.index[1] in self.values(("index", query.index[0]), entry))
            and (not query.fields or query.fields.matches(_as_dict(entry.data)))
        )

    def owned_by(self, uid: str) -> list[Entry]:
        """The entries whose controller has this UID."""
        return [self.entries[key] for key in sorted(self._built(_OWNER).get(uid, ()))]

    def values(self, facet: Facet, entry: Entry) -> Collection[Hashable]:
        """The values that `entry` has in `facet`."""
        match facet:
            case ("label", name):
                return (entry.labels[name],) if name in entry.labels else ()
            case ("namespace", _):
                return (entry.key.namespace,)
            case ("field", path):
                return (selected_value(_as_dict(entry.data), path),)
            case ("owner", _):
                return (entry.owner.uid,) if entry.owner else ()
        try:
            if self._last is None or self._last[0] is not entry:
                self._last = (entry, self._decode(entry.data))
            values = self._functions[facet[1]](self._last[1])
            return (values,) if isinstance(values, str) else set(values or ())
        except Exception as error:
            log.warning("index failed", index=facet[1], key=str(entry.key), error=describe(error))
            return ()

    def _built(self, facet: Facet) -> dict[Hashable, set[Key]]:
        if facet not in self._indexes:
            if len(self._indexes) >= len(self._filed) + _MOST_BUILT:
                del self._indexes[next(f for f in self._indexes if f[0] in ("label", "field"))]
            index = self._indexes[facet] = {}
            for entry in self.entries.values():
                self._index(entry, facet, index)
        return self._indexes[facet]

    def _index(self, entry: Entry, facet: Facet, index: dict[Hashable, set[Key]]) -> None:
        values = self.values(facet, entry)
        if values and facet in self._filed:
            self._filed[facet][entry.key] = tuple(values)
        for value in values:
            index.setdefault(value, set()).add(entry.key)

    def _unindex(self, entry: Entry) -> None:
        for facet, index in self._indexes.items():
            filed = self._filed.get(facet)
            for value in self.values(facet, entry) if filed is None else filed.pop(entry.key, ()):
                if keys := index.get(value):
                    keys.discard(entry.key)
                    if not keys:
                        del index[value]
