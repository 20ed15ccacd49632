"""Remembers which classes an object went through, so that a write can keep what they left out.

The dict that `to_dict` makes of a narrow class looks like a whole one from which the code removed
fields. A visible mark would end up in the user's comparisons and files. So the mark is the very
string of the object's `uid`: each read makes a new one, and `deepcopy`, `replace` and `to_dict`
all pass it on as it is.

Serializing loses that string. A parsed copy is recognized by its `uid` and version, if this process
lately made a dict of that version through a class that declares every key of the copy.
"""

import sys
from collections import deque
from typing import Any

from controllerkit._bounded import BoundedDict
from controllerkit.objects.model.shape import shape_of, unknown_keys

Classes = tuple[type[Any], ...]

_SPARE = 1024
_RECENT = 4096
# By `id` of the string, which the entry keeps alive so that no other string gets that `id`.
_known: dict[int, tuple[str, Classes]] = {}
_sweep_at = _SPARE
# By `uid`: the version that last became a dict, and the classes through which it did.
_lately: BoundedDict[str, tuple[object, Classes]] = BoundedDict(_RECENT)
# The `uid` strings of the dicts that were last read as they are stored.
_whole: deque[object] = deque(maxlen=_RECENT)


def classes_of(obj: Any) -> Classes:
    """The classes that an object went through since it was read, in that order."""
    uid = _metadata(obj, "uid")
    if entry := _known.get(id(uid)):
        return entry[1]
    if type(uid) is not str or not isinstance(obj, dict):
        return ()
    version, classes = _lately.get(uid, (None, ()))
    if not classes or version != _metadata(obj, "resourceVersion") or id(uid) in map(id, [*_whole]):
        return ()
    return tuple(each for each in classes if not any(unknown_keys(obj, shape_of(each))))


def note_whole(obj: dict[str, Any]) -> None:
    """Record that a dict was read as it is stored, so that what it lacks later was removed."""
    if type(metadata := obj.get("metadata")) is dict:
        _whole.append(metadata.get("uid"))


def note_classes(obj: Any, classes: Classes) -> None:
    """Record that an object, in any form, went through `classes`."""
    uid = _metadata(obj, "uid")
    if not classes or type(uid) is not str or len(uid) < 2:  # Python shares shorter strings.
        return
    _known[id(uid)] = uid, _joined(_known.get(id(uid), (uid, ()))[1], classes)
    if len(_known) > _sweep_at:
        _sweep()
    if version := _metadata(obj, "resourceVersion"):
        last, before = _lately.get(uid, (None, ()))
        _lately[uid] = version, _joined(before, classes) if last == version else classes


def _joined(before: Classes, more: Classes) -> Classes:
    return before + tuple([each for each in more if each not in before])


def _metadata(obj: Any, name: str) -> object:
    metadata = obj.get("metadata") if isinstance(obj, dict) else getattr(obj, "metadata", None)
    return metadata.get(name) if isinstance(metadata, dict) else getattr(metadata, name, None)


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
