"""The JSON patch for a mutator's edits, which leaves alone what the mutator left alone.

Reading an object into a class and writing it back is not neutral: defaults appear, nulls vanish
and times are respelt. So edits are found between two written-back forms, `before` and `after`, and
are then addressed to `sent`, the object as the server sent it.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

_ABSENT: Any = object()
_canonical = msgspec.json.Encoder(order="sorted").encode


def edits(sent: Any, before: Any, after: Any, path: str = "") -> Iterator[dict[str, Any]]:
    """Yield the operations that do to `sent` what turned `before` into `after`."""
    if _same(before, after):
        return
    if after is _ABSENT:
        if sent is not _ABSENT:
            yield {"op": "remove", "path": path}
    elif all(isinstance(value, dict) for value in (sent, before, after)):
        for key in {**before, **after}:
            step = str(key).replace("~", "~0").replace("/", "~1")
            was, old, new = (value.get(key, _ABSENT) for value in (sent, before, after))
            yield from edits(was, old, new, f"{path}/{step}")
    elif all(isinstance(value, list) for value in (sent, before, after)):
        yield from _list_edits(sent, before, after, path)
    else:
        yield {"op": "add" if sent is _ABSENT else "replace", "path": path, "value": after}


def _list_edits(
    sent: list[Any], before: list[Any], after: list[Any], path: str
) -> Iterator[dict[str, Any]]:
    if len(sent) != len(before):
        yield {"op": "replace", "path": path, "value": after}
        return
    old, new = [_canonical(item) for item in before], [_canonical(item) for item in after]
    originals = dict(zip(old, sent, strict=True))
    moved = any(now != was and now in originals for was, now in zip(old, new, strict=False))
    if moved or len(after) < len(before):
        items = [originals.get(form, item) for form, item in zip(new, after, strict=True)]
        yield {"op": "replace", "path": path, "value": items}
        return
    for index, item in enumerate(sent):
        yield from edits(item, before[index], after[index], f"{path}/{index}")
    for item in after[len(sent) :]:
        yield {"op": "add", "path": f"{path}/-", "value": item}


def _same(one: Any, other: Any) -> bool:
    if one is _ABSENT or other is _ABSENT:
        return one is other
    # To Python, True equals 1.
    return bool(one == other) and _canonical(one) == _canonical(other)
