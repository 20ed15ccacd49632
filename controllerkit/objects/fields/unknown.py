"""Keeps an update from changing what the code did not, such as fields that its class lacks.

Reads pay nothing for this. At the write, the stored object goes through the class and back:
whatever that loses is unknown, and is copied to the same place in the new object. What a cache
left out is kept likewise, by `overlay`.
"""

from collections import defaultdict, deque
from typing import Any

import msgspec

from controllerkit._json import canonical
from controllerkit._text import printable
from controllerkit.errors import PermanentError
from controllerkit.objects.fields.diff import same_json
from controllerkit.objects.fields.list_keys import item_key
from controllerkit.objects.model.decode import decoder
from controllerkit.objects.model.encode import to_dict, to_json
from controllerkit.objects.model.kinds import Kind
from controllerkit.objects.model.struct import INLINE

_TYPE = ("apiVersion", "kind")


def keep_unknown(kind: Kind, stored: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """`new`, plus the fields of `stored` that the class does not know. Neither is changed.

    Unknown fields follow their list item when it moves, and go when it or their parent goes.
    Raises `DecodeError` if `stored` does not fit the class.
    """
    if not isinstance(kind, type):
        return new
    obj = decoder(kind)(msgspec.json.encode(stored))
    merged: dict[str, Any] = _restore(stored, _mark_sets(obj, to_dict(obj)), new)
    return {name: new[name] for name in _TYPE if name in new} | merged


class _Set(list[Any]):
    """The JSON of a Python set. It is sorted, so its positions differ from the stored list's."""


def _mark_sets(value: Any, known: Any) -> Any:
    """Turn each list in `known`, the JSON of `value`, that stands for a set into a `_Set`."""
    if isinstance(value, set | frozenset):
        return _Set(known)
    if isinstance(value, list | tuple):
        return list(map(_mark_sets, value, known))
    if isinstance(value, dict):
        return dict(zip(known, map(_mark_sets, value.values(), known.values()), strict=True))
    if isinstance(value, msgspec.Struct):
        members = zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True)
        known.update(
            (wire, _mark_sets(each, known[wire]))
            for wire, each in members
            if wire in known and wire != INLINE
        )
    return known


def _restore(stored: Any, known: Any, new: Any) -> Any:
    if same_json(new, known):
        # Send an untouched value exactly as stored. For a custom resource, another spelling of the
        # same value counts as a change.
        return to_json(stored)
    if isinstance(known, _Set) and isinstance(stored, list):
        return _restore_set(stored, known, new)
    if stored == known or not (type(stored) is type(known) is type(new)):
        return new
    if isinstance(new, dict):
        # A default that the class filled in is no edit.
        result = {
            name: value
            for name, value in new.items()
            if name in stored or name not in known or not same_json(value, known[name])
        }
        for name, value in stored.items():
            if name not in known:
                result[name] = overlay(value, None, new.get(name), name)
            elif name in new:
                result[name] = _restore(value, known[name], new[name])
        return result
    if isinstance(new, list) and len(stored) == len(known):
        origins = item_origins(known, new)
        return [
            _restore(stored[origins[at]], known[origins[at]], item) if at in origins else item
            for at, item in enumerate(new)
        ]
    return new


def _restore_set(stored: list[Any], known: list[Any], new: Any) -> Any:
    if not any(isinstance(item, dict) for item in known):
        return new
    sources = item_origins(stored, known)
    in_order = [stored[sources[at]] if at in sources else item for at, item in enumerate(known)]
    return _restore(in_order, list(known), new)


def overlay(stored: Any, seen: Any, new: Any, path: str = "") -> Any:
    """`stored`, with the edits that turned `seen`, a reduced form of it, into `new`.

    `None` stands for an absent value. What `seen` lacks stays, unless its list item was removed.
    Raises `PermanentError` for an edit that may or may not be meant to replace something unseen.
    """
    if same_json(new, seen) or same_json(new, stored):
        return to_json(stored)
    shapes = {type(each) for each in (stored, seen, new) if each is not None}
    if same_json(stored, seen) or shapes not in ({dict}, {list}):
        return new
    if shapes == {list}:
        items = _overlay_items(stored or [], seen or [], new or [], path)
        return items if items or new is not None else None
    stored, seen, edited, result = stored or {}, seen or {}, new or {}, {}
    for name in stored | edited:
        inner = f"{path}.{name}" if path else name
        value = overlay(stored.get(name), seen.get(name), edited.get(name), inner)
        if value is not None or (name in stored and stored[name] is None):
            result[name] = value
    return result if result or new is not None else None


def _overlay_items(stored: list[Any], seen: list[Any], new: list[Any], path: str) -> list[Any]:
    in_stored, in_seen = item_origins(stored, seen), item_origins(seen, new)
    unseen = sorted(set(range(len(stored))) - set(in_stored.values()))
    after_edit = {source: new[at] for at, source in in_seen.items()}
    # The cache made these up, or changed them past recognition.
    strange = [at for at in range(len(seen)) if at not in in_stored]
    unclear = any(not same_json(seen[at], after_edit.get(at)) for at in strange)

    def identity(item: Any) -> object:
        return item_key(item, across_edits=True) or canonical(item)

    placed: list[tuple[int | None, Any]] = []
    for at, item in enumerate(new):
        if at not in in_seen:
            twin = next((each for each in unseen if identity(stored[each]) == identity(item)), None)
            if twin is not None:
                unseen.remove(twin)
            placed.append((twin, item if twin is None else overlay(stored[twin], None, item, path)))
        elif (source := in_stored.get(in_seen[at])) is not None:
            placed.append((source, overlay(stored[source], seen[in_seen[at]], item, path)))
    # Unnamed items, such as arguments, may be meant to add to an unseen list or to replace it.
    if unclear or (unseen and not seen and not all(map(item_key, new))):
        raise PermanentError(
            printable(
                f"{path} was changed, but was not read as it is stored; change it with "
                "client.patch, or read the object with client.get and a class that has this field"
            )
        )
    for source in unseen:
        before = [at for at, (each, _) in enumerate(placed) if each is not None and each < source]
        placed.insert(before[-1] + 1 if before else 0, (source, to_json(stored[source])))
    return [item for _, item in placed]


def item_origins(old: list[Any], new: list[Any]) -> dict[int, int]:
    """For each position in `new`, the position in `old` that its item came from, if any."""
    unchanged: dict[bytes, deque[int]] = defaultdict(deque)
    for at, item in enumerate(old):
        unchanged[canonical(item)].append(at)
    origins = {}
    for at, item in enumerate(new):
        if positions := unchanged.get(canonical(item)):
            origins[at] = positions.popleft()

    # An edited item can only come from one with the same identity.
    edited: dict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for at in sorted(set(range(len(old))) - set(origins.values())):
        edited[item_key(old[at], across_edits=True)][0].append(at)
    for at in sorted(set(range(len(new))) - set(origins)):
        edited[item_key(new[at], across_edits=True)][1].append(at)
    for sources, targets in edited.values():
        pairs = [(-_likeness(old[s], new[t]), abs(s - t), s, t) for s in sources for t in targets]
        free, same_count = set(sources), len(sources) == len(targets)
        for likeness, _, source, target in sorted(pairs):
            if source in free and target not in origins and (likeness or same_count):
                origins[target] = source
                free.remove(source)
    return origins


def _likeness(old: Any, new: Any) -> int:
    """How many values two items share."""
    if isinstance(old, dict) and isinstance(new, dict):
        return sum(_likeness(value, new[name]) for name, value in old.items() if name in new)
    if isinstance(old, list) and isinstance(new, list):
        return sum(map(_likeness, old, new))
    return int(old == new)
