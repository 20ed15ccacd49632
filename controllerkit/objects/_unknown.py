"""Keeps an update from changing what the code did not, such as fields that its class lacks.

Reads pay nothing for this. At the write, the stored object goes through the class and back:
whatever that loses is unknown, and is copied to the same place in the new object.
"""

from collections import defaultdict, deque
from typing import Any

import msgspec

from controllerkit.objects._decode import decoder
from controllerkit.objects._diff import item_key, same_json
from controllerkit.objects._encode import to_dict, to_json
from controllerkit.objects._kinds import Kind
from controllerkit.objects._struct import INLINE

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
                result.setdefault(name, to_json(value))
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


def item_origins(old: list[Any], new: list[Any]) -> dict[int, int]:
    """For each position in `new`, the position in `old` that its item came from, if any."""
    unchanged: dict[bytes, deque[int]] = defaultdict(deque)
    for at, item in enumerate(old):
        unchanged[msgspec.json.encode(item, order="sorted")].append(at)
    origins = {}
    for at, item in enumerate(new):
        if positions := unchanged.get(msgspec.json.encode(item, order="sorted")):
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
