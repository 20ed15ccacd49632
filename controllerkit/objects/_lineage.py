"""Remembers which classes an object went through, so that a write can keep what they left out.

The dict that `to_dict` makes of a narrow class looks like a whole one from which the code removed
fields. A visible mark would end up in the user's comparisons and files. So the mark is the very
string of the object's `uid`: each read makes a new one, and `deepcopy`, `replace` and `to_dict`
all pass it on as it is.
"""

import sys
from typing import Any

Classes = tuple[type[Any], ...]

_SPARE = 1024
# By `id` of the string, which the entry keeps alive so that no other string gets that `id`.
_known: dict[int, tuple[str, Classes]] = {}
_sweep_at = _SPARE


def classes_of(obj: Any) -> Classes:
    """The classes that an object went through since it was read, in that order."""
    entry = _known.get(id(_uid(obj)))
    return () if entry is None else entry[1]


def note_classes(obj: Any, classes: Classes) -> None:
    """Record that an object, in any form, went through `classes`."""
    uid = _uid(obj)
    if type(uid) is not str or len(uid) < 2:  # Python shares shorter strings.
        return
    before = entry[1] if (entry := _known.get(id(uid))) else ()
    if added := tuple([each for each in classes if each not in before]):
        _known[id(uid)] = (uid, before + added)
        if len(_known) > _sweep_at:
            _sweep()


def _uid(obj: Any) -> object:
    metadata = obj.get("metadata") if isinstance(obj, dict) else getattr(obj, "metadata", None)
    return metadata.get("uid") if isinstance(metadata, dict) else getattr(metadata, "uid", None)


def _sweep() -> None:
    """Forget the strings that only this table holds. A string takes no weak reference."""
    global _sweep_at
    unused = _references((str(object()), ()))
    for identity, entry in _known.copy().items():
        if _references(entry) <= unused:
            _known.pop(identity, None)
    _sweep_at = 2 * len(_known) + _SPARE


def _references(entry: tuple[str, Classes]) -> int:
    return sys.getrefcount(entry[0])
