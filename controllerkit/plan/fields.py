"""The fields in which two objects differ, with paths for people."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any, NamedTuple

from controllerkit._json import canonical
from controllerkit.objects import MERGE_KEYS

ABSENT: Any = object()
_PLAIN = re.compile(r"[\w-]+")


class FieldChange(NamedTuple):
    """`path` is like `spec.containers[web].env[MODE]`. `old` or `new` may be `ABSENT`."""

    path: str
    old: Any
    new: Any


def field_changes(old: Any, new: Any, path: str = "") -> Iterator[FieldChange]:
    if ABSENT not in (old, new) and canonical(old) == canonical(new):
        return
    if _are(dict, old, new):
        before, after = (_or(side, {}) for side in (old, new))
        for name in before | after:
            step = f".{name}" if _PLAIN.fullmatch(name) else f"[{canonical(name).decode()}]"
            inner = (path + step).removeprefix(".")
            was, now = before.get(name, ABSENT), after.get(name, ABSENT)
            if ABSENT in (was, now) and ABSENT not in (old, new) and _is_a_block(path, was, now):
                yield FieldChange(inner, was, now)
            else:
                yield from field_changes(was, now, inner)
    elif _are(list, old, new) and (key := _key_of(_or(old, []), _or(new, []))):
        before, after = ({item[key]: item for item in _or(side, [])} for side in (old, new))
        for name in before | after:
            was, now = _values(key, before.get(name, ABSENT), after.get(name, ABSENT))
            if ABSENT in (was, now):
                yield FieldChange(f"{path}[{name}]", was, now)
            else:
                yield from field_changes(was, now, f"{path}[{name}]")
        if [name for name in before if name in after] != [name for name in after if name in before]:
            yield FieldChange(f"{path} (order)", list(before), list(after))
    elif ABSENT not in (old, new) and _are(list, old, new) and _are(dict, *old, *new):
        yield from _item_changes(old, new, path)
    else:
        yield FieldChange(path, old, new)


def _is_a_block(parent: str, *sides: Any) -> bool:
    """Whether a part that comes or goes, deep in an object, reads better as one value."""
    return "." in parent and any(isinstance(side, dict) and len(side) > 2 for side in sides)


def _item_changes(old: list[Any], new: list[Any], path: str) -> Iterator[FieldChange]:
    """Items without a key, such as a Role's rules, are matched as the lines of a text are."""
    matcher = SequenceMatcher(None, list(map(canonical, old)), list(map(canonical, new)))
    for how, start, end, new_start, new_end in matcher.get_opcodes():
        pairs = zip_longest(old[start:end], new[new_start:new_end], fillvalue=ABSENT)
        for offset, (was, now) in enumerate(pairs if how != "equal" else ()):
            at = f"{path}[{offset + (start if now is ABSENT else new_start)}]"
            if ABSENT in (was, now):
                yield FieldChange(at, was, now)
            else:
                yield from field_changes(was, now, at)


def _are(type_: type, *values: Any) -> bool:
    """Whether all are of this type or absent, and one has members."""
    sides = [side for side in values if side is not ABSENT]
    return all(isinstance(side, type_) for side in sides) and any(sides)


def _or(value: Any, default: Any) -> Any:
    return default if value is ABSENT else value


def _key_of(*lists: list[Any]) -> str | None:
    """A field that tells the items of each list apart. A name says the most to a reader."""
    for key in ("name", *MERGE_KEYS):
        for items in lists:
            values = [item.get(key) if isinstance(item, dict) else None for item in items]
            if not all(isinstance(v, str | int) for v in values) or len(set(values)) < len(values):
                break
        else:
            return key
    return None


def _values(key: str, *items: Any) -> list[Any]:
    """The items without their key. Variables and their like are shown as their values alone."""
    rest = [
        item if item is ABSENT else {k: v for k, v in item.items() if k != key} for item in items
    ]
    if all(each is ABSENT or each.keys() == {"value"} for each in rest):
        return [each if each is ABSENT else each["value"] for each in rest]
    return rest
