"""Comparing JSON values: which fields changed, which patch makes a change, and whose change it is.

Reading an object into a class and writing it back changes it: defaults appear, nulls vanish and
times are reformatted. Others also write meanwhile. So both kinds of patch take three values: the
edits are found between `before` and `after`, and are then addressed to `stored`, the server's own
form.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from controllerkit._json import Json, canonical
from controllerkit.objects.fields.list_keys import item_key

FieldPath = tuple[str, ...]

_ABSENT: Any = object()
_DEEPEST = 32
_BOOKKEEPING = {("metadata", "resourceVersion"), ("metadata", "generation")}


def changed_paths(
    old: Any, new: Any, at: FieldPath = (), *, items: bool = False
) -> Iterator[FieldPath]:
    """The fields in which two values differ, apart from an object's version and generation.

    A very deep part counts as one field. So does a list, unless `items` is set and the list has
    kept its length: then its positions count as fields.
    """
    if at in _BOOKKEEPING or _equal(old, new):
        return
    old, new = ({} if side is _ABSENT else side for side in (old, new))
    if items and _all(list, old, new) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if _all(dict, old, new) and (old or new) and len(at) < _DEEPEST:
        for name in old | new:
            before, after = old.get(name, _ABSENT), new.get(name, _ABSENT)
            yield from changed_paths(before, after, (*at, str(name)), items=items)
    else:
        yield at


def json_pointer(path: Iterable[object]) -> str:
    """A path as RFC 6901 writes it."""
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)


def json_patch(stored: Any, before: Any, after: Any, path: str = "") -> Iterator[Json]:
    """The JSON patch operations that do to `stored` what turned `before` into `after`."""
    if before is after or same_json(before, after):
        return
    if after is _ABSENT:
        if stored is not _ABSENT:
            yield {"op": "remove", "path": path}
    elif _all(dict, stored, before, after):
        for name in before | after:
            was, old, new = (side.get(name, _ABSENT) for side in (stored, before, after))
            yield from json_patch(was, old, new, path + json_pointer([name]))
    elif _all(list, stored, before, after) and len(stored) == len(before):
        yield from _list_patch(stored, before, after, path)
    else:
        yield {"op": "add" if stored is _ABSENT else "replace", "path": path, "value": after}


def _list_patch(
    stored: list[Any], before: list[Any], after: list[Any], path: str
) -> Iterator[Json]:
    old, new = [canonical(item) for item in before], [canonical(item) for item in after]
    originals = dict(zip(old, stored, strict=True))
    moved = any(now != was and now in originals for was, now in zip(old, new, strict=False))
    if moved or len(after) < len(before):
        items = [originals.get(form, item) for form, item in zip(new, after, strict=True)]
        yield {"op": "replace", "path": path, "value": items}
        return
    for index, item in enumerate(stored):
        yield from json_patch(item, before[index], after[index], f"{path}/{index}")
    for item in after[len(stored) :]:
        yield {"op": "add", "path": f"{path}/-", "value": item}


def merge_patch(stored: Json, before: Json, after: Json) -> Json:
    """The merge patch that does to `stored` what turned `before` into `after`.

    A merge patch replaces whole lists, so conditions that others set are carried over by type.
    """
    patch: Json = {name: None for name in before if name not in after and name in stored}
    for name, value in after.items():
        old, current = before.get(name), stored.get(name)
        if value == old:
            continue
        if isinstance(value, dict) and isinstance(current, dict):
            if inner := merge_patch(current, old if isinstance(old, dict) else {}, value):
                patch[name] = inner
            continue
        if name == "conditions" and all(map(are_conditions, (old or [], value, current))):
            value = _merge_conditions(current, old or [], value)
        if value != current:
            patch[name] = value
    return patch


def are_conditions(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(c, dict) and "type" in c for c in value)


def _merge_conditions(stored: Any, before: list[Json], after: list[Json]) -> list[Json]:
    merged, old, new = ({c["type"]: c for c in side} for side in (stored, before, after))
    for type_ in old.keys() - new.keys():
        merged.pop(type_, None)
    merged.update((type_, value) for type_, value in new.items() if value != old.get(type_))
    return list(merged.values())


def within_json_patch(old: Any, new: Any, operations: list[Json]) -> bool:
    """Whether all that differs between `old` and `new` lies where these operations write."""
    targets = [op.get("path", "") + "/" for op in operations if op.get("op") != "test"]
    return all(
        any(pointer.startswith(target) or target.startswith(pointer) for target in targets)
        for pointer in (json_pointer(path) + "/" for path in changed_paths(old, new, items=True))
    )


def within_body(old: Any, new: Any, sent: Any, merges_lists: bool) -> bool:
    """Whether all that differs between `old` and `new` is named in `sent`, a write's body."""
    if old == new or new == sent:
        return True
    if isinstance(sent, dict):
        old, new = (side if isinstance(side, dict) else {} for side in (old, new))
        return all(
            name in sent and within_body(old.get(name), new.get(name), sent[name], merges_lists)
            for name in old | new
            if old.get(name) != new.get(name)
        )
    if merges_lists and _all(list, old, new, sent):
        before, after, ours = (
            {item_key(item) or repr(item): item for item in side} for side in (old, new, sent)
        )
        added = (after.keys() - before.keys()) & ours.keys()  # With the server's defaults.
        return within_body(before | {name: after[name] for name in added}, after, ours, True)
    return True


def same_json(one: Any, other: Any) -> bool:
    """Whether two values are equal as JSON. `==` is not enough, since `True == 1` in Python."""
    return bool(one == other) and canonical(one) == canonical(other)


def _all(type_: type, *values: Any) -> bool:
    return all(isinstance(value, type_) for value in values)


def _equal(old: Any, new: Any) -> bool:
    try:
        return bool(old == new)
    except RecursionError:
        return False
