"""What a version cannot express, kept in an annotation and restored by the reverse conversion.

A conversion is followed by its reverse. Where the result differs from the original, a `Change`
records the original value and what the reverse gave instead. Converting back is then a three-way
merge: a value is put back only where the converter still gives what it gave then, and only if the
result still converts to what the client wrote. So an edit always wins over the annotation.

The annotation is a stored format. `docs/compatibility.md` describes it.
"""

import hashlib
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import msgspec
from msgspec import UNSET

from controllerkit._json import Json
from controllerkit.objects import item_key, item_origins

ANNOTATION = "controllerkit.dev/conversion"

_Place = tuple[str, ...]

_LONGEST_TEXT = 64
_MOST_PARTS = 16


class Change(msgspec.Struct, omit_defaults=True):
    """How to get from a converter's result to the original, at one place in the object.

    For an object, `fields` has the changes of its members. For a list, `seen` has a sketch of each
    item that the converter gave, and `items` has the original's items in order: each is the one
    seen `at` some position, with its own changes, or else a whole `value`. Anything else was
    `value`, and the converter gave what `seen` sketches; one that is left out stands for no field.
    """

    value: Any = UNSET
    seen: Any = UNSET
    fields: "dict[str, Change] | None" = None
    items: "list[Change] | None" = None
    at: int | None = None
    marked: bool = False  # Whether each of its fields also has a mark; see `_drafts.py`.

    def __post_init__(self) -> None:
        if self.items is not None and not isinstance(self.seen, list):
            raise ValueError("a list's change needs the items that were seen")


_read = msgspec.json.Decoder(dict[str, Change]).decode
_canonical = msgspec.json.Encoder(order="deterministic").encode


def parse(text: str) -> dict[str, Change] | None:
    """The annotation's changes by version, or `None` if somebody has garbled it."""
    try:
        return _read(text)
    except (msgspec.DecodeError, RecursionError):
        return None


def render(changes: Mapping[str, Change]) -> str:
    return _canonical(changes).decode()


def difference(seen: Any, original: Any) -> Change | None:
    """What it takes to turn `seen` into `original`. `UNSET` stands for no field."""
    if seen == original:
        return None
    if isinstance(seen, dict) and isinstance(original, dict):
        changes = {
            name: difference(seen.get(name, UNSET), original.get(name, UNSET))
            for name in seen | original
        }
        return Change(fields={name: change for name, change in changes.items() if change})
    if isinstance(seen, list) and isinstance(original, list):
        origins, items = _aligned(seen, original), []
        for position, item in enumerate(original):
            if (at := origins.get(position)) is None:
                items.append(Change(value=item))
            else:
                items.append(difference(seen[at], item) or Change(fields={}))
                items[-1].at = at
        return Change(seen=[_sketch(item) for item in seen], items=items)
    return Change(value=original, seen=_brief(seen))


def restore(change: Change, converted: Json, agrees: Callable[[Json], bool]) -> Json:
    """`converted` with as much of `change` as `agrees` allows. Nothing is changed in place."""
    places = list(_places(change, ()))

    def allows(chosen: list[_Place]) -> bool:
        return agrees(_merge(change, converted, (), set(chosen)))

    merged: Json = _merge(change, converted, (), set(_choose([], places, allows)))
    return merged


def _aligned(seen: list[Any], original: list[Any]) -> dict[int, int]:
    """Map positions in `original` to those in `seen`. If the order was kept, nothing is sought."""
    if len(seen) == len(original) and all(
        isinstance(one, dict) and isinstance(other, dict) and one.items() <= other.items()
        for one, other in zip(seen, original, strict=True)
    ):
        return {at: at for at in range(len(seen))}
    return item_origins(seen, original)


def _brief(value: Any) -> Any:
    """A small value itself, and a digest of any other."""
    if isinstance(value, dict | list) or (isinstance(value, str) and len(value) > _LONGEST_TEXT):
        return "#" + hashlib.sha256(_canonical(value)).hexdigest()[:16]
    return value


def _sketch(item: Any) -> Any:
    """A summary of a list's item, enough to recognise it after it was moved or edited."""
    if isinstance(item, dict):
        return {name: _brief(value) for name, value in item.items()}
    return _brief(item)


def _places(change: Change, place: _Place) -> Iterator[_Place]:
    """The parts of a change that can be put back one by one."""
    if change.fields is not None:
        for name, inner in change.fields.items():
            yield from _places(inner, (*place, name))
    elif change.items is not None:
        yield (*place, "shape")
        for rank, item in enumerate(change.items):
            yield from _places(item, (*place, str(rank)))
    else:
        yield place


def _choose(
    kept: list[_Place], places: list[_Place], allows: Callable[[list[_Place]], bool]
) -> list[_Place]:
    """`kept`, and those of `places` that are allowed beside them."""
    if not places or allows(kept + places):
        return kept + places
    if len(places) == 1:
        return kept
    parts = _split(places)
    # Fields may only make sense together, as an amount and its unit do. So first look for one
    # part that is alone in contradicting the edit.
    for part in parts:
        rest = [place for other in parts if other is not part for place in other]
        if allows(kept + rest):
            return _choose(kept + rest, part, allows)
    for part in parts:
        kept = _choose(kept, part, allows)
    return kept


def _split(places: list[_Place]) -> list[list[_Place]]:
    """Group places by the first step in which they differ. Many groups are joined into two."""
    depth = 0
    while len({place[: depth + 1] for place in places}) == 1:
        depth += 1
    groups: dict[_Place, list[_Place]] = {}
    for place in places:
        groups.setdefault(place[: depth + 1], []).append(place)
    parts = list(groups.values())
    if len(parts) <= _MOST_PARTS:
        return parts
    halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    return [[place for part in half for place in part] for half in halves]


def _merge(change: Change, now: Any, place: _Place, chosen: Container[_Place]) -> Any:
    if change.fields is not None:
        if not isinstance(now, dict):
            return now
        merged = now | {
            name: _merge(inner, now.get(name, UNSET), (*place, name), chosen)
            for name, inner in change.fields.items()
        }
        return {name: value for name, value in merged.items() if value is not UNSET}
    if change.items is not None:
        return _merge_list(change, now, place, chosen) if isinstance(now, list) else now
    return change.value if place in chosen and _brief(now) == change.seen else now


def _merge_list(
    change: Change, now: list[Any], place: _Place, chosen: Container[_Place]
) -> list[Any]:
    items = change.items or []
    ranks = {item.at: rank for rank, item in enumerate(items) if item.at is not None}
    sketches = [_sketch(item) for item in now]
    origins = item_origins(change.seen, sketches)
    reshape = (*place, "shape") in chosen
    # Each item of the result, with its position in the original if it had one.
    result: list[tuple[int | None, Any]] = []
    for position, item in enumerate(now):
        at = origins.get(position)
        if at in ranks:
            rank = ranks[at]
            result.append((rank, _merge(items[rank], item, (*place, str(rank)), chosen)))
        elif not (reshape and at is not None and sketches[position] == change.seen[at]):
            result.append((None, item))  # Any other item is the converter's own, and is dropped.

    order = [origins[position] for position in sorted(origins)]
    if reshape and order == sorted(order):  # The client has not reordered the list.
        ranked = iter(sorted((each for each in result if each[0] is not None), key=_rank))
        result = [each if each[0] is None else next(ranked) for each in result]

    # The client may have added what was hidden from it, or edited another item into it.
    added = {
        _identity(item)
        for position, item in enumerate(now)
        if position not in origins or sketches[position] != change.seen[origins[position]]
    }
    for rank, item in enumerate(items):
        hidden = item.at is None and (*place, str(rank)) in chosen
        if hidden and _identity(item.value) not in added:
            earlier = [i for i, each in enumerate(result) if 0 <= _rank(each) < rank]
            result.insert(earlier[-1] + 1 if earlier else 0, (rank, item.value))
    return [item for _, item in result if item is not UNSET]


def _rank(each: tuple[int | None, Any]) -> int:
    return -1 if each[0] is None else each[0]


def _identity(item: Any) -> str:
    return item_key(item, across_edits=True) or repr(item)
