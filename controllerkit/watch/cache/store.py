"""Entries by key, and the indexes that find them. Nothing here awaits.

The namespace, label, field and owner indexes are built at their first use, so a cache pays only for
the questions that it is asked. Each costs time at every change, so only so many are kept.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from enum import Enum
from typing import Any, NamedTuple

import msgspec

from controllerkit._log import log
from controllerkit._masking import masking_objects
from controllerkit._text import describe, suggestion
from controllerkit.errors import Error
from controllerkit.objects import FieldSelector, Key, ListOptions, Selector, selected_value
from controllerkit.watch.cache.entry import Entry

Indexes = Mapping[str, Callable[[Any], Iterable[Hashable] | Hashable]]
IndexValue = tuple[str, Hashable]
Facet = tuple[str, str]  # One way to look entries up: ("label", "app"), ("index", "node").

_NAMESPACE: Facet = ("namespace", "")
_OWNER: Facet = ("owner", "")
_LABEL_KEYS: Facet = ("label keys", "")
_NEED_KEY = ("exists", ">", "<")
_MOST_BUILT = 64
_EVERYTHING = ListOptions()


def _as_dict(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except (RecursionError, msgspec.DecodeError):
        return {}  # Reading the object itself reports this; it must not break an index.


def _index_values(returned: Any) -> Collection[Hashable]:
    """What an index function has returned, as values: none, one or several."""
    if returned is None:
        return ()
    is_record = isinstance(returned, tuple) and hasattr(returned, "_fields")  # Such as a `Key`.
    if is_record or isinstance(returned, str | bytes | Enum) or not isinstance(returned, Iterable):
        return {returned}
    # A plain tuple may be meant either way, so it is found both whole and by each item.
    return {returned, *returned} if isinstance(returned, tuple) and returned else set(returned)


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
        for key, op, values in self.labels.requirements:
            if op == "in":
                found.append((("label", key), values))
            elif op in _NEED_KEY:
                found.append((_LABEL_KEYS, (key,)))
        for path, equal, value in self.fields.requirements:
            if equal:
                found.append((("field", path), (value,)))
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
        self._failed: dict[str, dict[Key, str]] = {name: {} for name in self._functions}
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
        if not isinstance(options := _EVERYTHING if options is None else options, ListOptions):
            raise TypeError(f"options must be a ListOptions, not {type(options).__name__}")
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
            if facet[0] == "label" and facet not in self._indexes and self._is_full():
                facet, values = _LABEL_KEYS, (facet[1],)  # One index serves any number of keys.
            index = self._indexes.get(facet) or self._built(facet)
            buckets = [index[value] for value in values if value in index]
            if sum(map(len, buckets)) < len(candidates):
                candidates = buckets[0] if len(buckets) == 1 else set().union(*buckets)
            if len(candidates) <= 1:
                break
        if query.index is not None:
            self._check_indexed(query)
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
            and (not query.fields.requirements or query.fields.matches(_as_dict(entry.data)))
        )

    def owned_by(self, uid: str) -> list[Entry]:
        """The entries whose controller has this UID."""
        index = self._indexes.get(_OWNER) or self._built(_OWNER)
        return list(map(self.entries.__getitem__, sorted(index.get(uid, ()))))

    def keys_in(self, namespace: str | None) -> Collection[Key]:
        """The keys of one namespace, or of all, as a live view."""
        return self.entries if namespace is None else self._built(_NAMESPACE).get(namespace, ())

    def values(self, facet: Facet, entry: Entry) -> Collection[Hashable]:
        """The values that `entry` has in `facet`."""
        match facet:
            case ("label", name):
                return (entry.labels[name],) if name in entry.labels else ()
            case ("label keys", _):
                return entry.labels.keys()
            case ("namespace", _):
                return (entry.key.namespace,)
            case ("field", path):
                return (selected_value(_as_dict(entry.data), path),)
            case ("owner", _):
                return (entry.owner.uid,) if entry.owner else ()
        try:
            if self._last is None or self._last[0] is not entry:
                self._last = (entry, self._decode(entry.data))
            return _index_values(self._functions[facet[1]](self._last[1]))
        except Exception as error:
            with masking_objects(entry.data):
                log.warning(
                    "index failed", index=facet[1], key=str(entry.key), error=describe(error)
                )
            if self.entries.get(entry.key) is entry:
                self._failed[facet[1]][entry.key] = type(error).__name__
            return ()

    def _check_indexed(self, query: Query) -> None:
        """Raise if the answer may lack an object on which the index's function has failed."""
        assert query.index is not None
        for key, cause in self._failed[query.index[0]].items():
            if self.matches(query._replace(index=None), self.entries[key]):
                raise Error(
                    f'the function of the index "{query.index[0]}" raised {cause} for "{key}", so '
                    "the list could be incomplete; return None for an object that has no value"
                )

    def _is_full(self) -> bool:
        return len(self._indexes) >= len(self._filed) + _MOST_BUILT

    def _built(self, facet: Facet) -> dict[Hashable, set[Key]]:
        if facet not in self._indexes:
            if self._is_full():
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
        for failed in self._failed.values():
            failed.pop(entry.key, None)
        for facet, index in self._indexes.items():
            filed = self._filed.get(facet)
            for value in self.values(facet, entry) if filed is None else filed.pop(entry.key, ()):
                if keys := index.get(value):
                    keys.discard(entry.key)
                    if not keys:
                        del index[value]
