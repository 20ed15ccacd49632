"""Ready-made filters for a controller's `when`, and the mapping of other kinds to keys."""

from collections.abc import Callable, Iterable
from typing import Any, overload

from controllerkit._typing import Obj
from controllerkit.controller.argument_checks import check_filter
from controllerkit.objects import GVK, Key, Kind, ListOptions, gvk_of, metadata_of
from controllerkit.watch import Entry

When = Callable[[Obj | None, Obj], object]
ToKeys = Callable[[Obj], Iterable[Key | str] | Key | str | None]
OnEntries = Callable[[Entry | None, Entry], object]


def generation_changed(old: Any, new: Any) -> bool:
    """True for an add or a change of the spec. A kind without generations passes every change."""
    generation = metadata_of(new).generation
    return old is None or not generation or metadata_of(old).generation != generation


def labels_changed(old: Any, new: Any) -> bool:
    """True for an add or a change of labels."""
    return old is None or (metadata_of(old).labels or {}) != (metadata_of(new).labels or {})


def annotations_changed(old: Any, new: Any) -> bool:
    """True for an add or a change of annotations."""
    if old is None:
        return True
    return (metadata_of(old).annotations or {}) != (metadata_of(new).annotations or {})


class _AnyOf:
    def __init__(self, filters: tuple[When, ...]) -> None:
        self.filters = filters

    def __call__(self, old: Any, new: Any) -> bool:
        return any(when(old, new) for when in self.filters)


def any_of(*filters: When[Obj]) -> When[Obj]:
    """True if any of `filters` is."""
    if not filters:
        raise ValueError("any_of needs at least one filter")
    for when in filters:
        check_filter(when, "when", "old", "new")
    return _AnyOf(filters)


def on_entries(when: When, decode: Callable[[Entry], Any]) -> OnEntries:
    """Apply `when` to cache entries, without decoding them where their headers can answer."""
    if when is generation_changed:
        return lambda old, new: not (old and new.generation and old.generation == new.generation)
    if when is labels_changed:
        return lambda old, new: old is None or old.labels != new.labels
    if isinstance(when, _AnyOf):
        parts = [on_entries(part, decode) for part in when.filters]
        return lambda old, new: any(part(old, new) for part in parts)
    return lambda old, new: when(old and decode(old), decode(new))


class Watch:
    """Wakes the keys `to_keys(obj)` for the old and the new state of each object of `kind`.

    A string among them is a name in the object's namespace. `options` narrow what is watched.
    """

    @overload
    def __init__(
        self, kind: type[Obj], to_keys: ToKeys[Obj], options: ListOptions | None = None
    ) -> None: ...

    @overload
    def __init__(
        self, kind: GVK | str, to_keys: ToKeys[dict[str, Any]], options: ListOptions | None = None
    ) -> None: ...

    def __init__(
        self, kind: Kind, to_keys: ToKeys[Any], options: ListOptions | None = None
    ) -> None:
        gvk_of(kind)
        check_filter(to_keys, "to_keys", "obj")
        self.kind = kind
        self.to_keys = to_keys
        self.options = options
