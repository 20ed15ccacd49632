"""Whether a server-side apply would change nothing.

It would not if we own exactly the desired fields, and they have the desired values. A subset
test is not enough, since an apply also removes what we owned and no longer want. In doubt the
answer is no: an apply too many is harmless.
"""

import functools
import hashlib
from typing import Any

import msgspec

from controllerkit._json import Json, canonical
from controllerkit.apply.desired import Desired
from controllerkit.apply.field_sets import ABSENT, FieldSet, step_of
from controllerkit.apply.stored_forms import adds_nothing, has_stored_forms, is_stored_as
from controllerkit.client import split_members
from controllerkit.objects import Quantity
from controllerkit.watch import Entry

_decode = msgspec.json.decode
_QUANTITY_MAPS = {"limits", "requests", "hard", "capacity", "overhead"}
_PLAIN = (str, int, bool)


def state_digest(desired: Desired, live: Entry, manager: str) -> bytes:
    """A digest of all in `live` that bears on this apply. No value is decoded for it.

    It leaves out the version, and a status that an apply cannot write.
    """
    members = split_members(live.data)
    metadata = split_members(members.pop("metadata"))
    metadata.pop("resourceVersion", None)
    if "status" in desired.resource.subresources:
        members.pop("status", None)
    to_take = [name for name in desired.take_over if name in live.managers]
    state = canonical(
        (members, metadata, to_take, manager in live.other_version)
    ) + live.managed.get((manager, "Apply"), b"")
    return hashlib.sha256(state).digest()[:16]


def looks_applied(desired: Desired, live: Entry, manager: str) -> bool:
    """Whether comparing the two shows that `manager` has nothing to apply or to take over."""
    fields = live.managed.get((manager, "Apply"))
    if fields is None or any(name in live.managers for name in desired.take_over):
        return False
    if manager in live.other_version:
        return False  # Once that version is dropped, the server would fail every apply.
    stored, owned = _decode(live.data), _decode(fields)
    return already_applied(owned, desired.body_for(stored, owned), stored)


def already_applied(owned: FieldSet, body: Json, live: Json) -> bool:
    """`owned` holds the fields of our last apply."""
    wanted = body | {"metadata": (metadata := body["metadata"].copy())}
    del wanted["apiVersion"], wanted["kind"]
    for name in ("name", "namespace"):
        metadata.pop(name, None)
    if not metadata:
        del wanted["metadata"]
    # Only built-in kinds rewrite values; elsewhere "0.5" and "500m" are different text.
    normalises = has_stored_forms(body["apiVersion"], body["kind"])
    return _comparison(normalises).same(owned, wanted, live, "", "")


class _Comparison:
    def __init__(self, normalises: bool) -> None:
        self._normalises = normalises

    def same(self, owned: FieldSet, wanted: Any, live: Any, parent: str, name: str) -> bool:
        """`name` is that of the value, and `parent` that of the map which holds it."""
        count = len(owned) - ("." in owned)
        if not count:
            return self._same_whole(wanted, live, parent, name)
        if type(wanted) is not type(live) or type(wanted) not in (dict, list):
            return False
        if type(wanted) is list:
            return len(wanted) == count and self._same_items(owned, wanted, live, parent, name)
        for field, value in wanted.items():
            part, stored = owned.get("f:" + field), live.get(field, ABSENT)
            if part is not None:
                count -= 1
            elif value != []:  # Nobody owns an empty list that is merged by key.
                return False
            if type(value) in _PLAIN and type(value) is type(stored) and value == stored:
                continue
            if self._normalises and not (value or part) and adds_nothing(name, field, value):
                continue
            if not self.same(part or {}, value, stored, name, field):
                return False
        return not count

    def _same_whole(self, wanted: Any, live: Any, parent: str, name: str) -> bool:
        """Compare a value that an apply replaces as a whole. Either may be `ABSENT`."""
        if _equal(wanted, live):
            return True
        if not self._normalises:
            return False
        if type(wanted) is type(live) is dict:
            return all(
                self._same_whole(wanted.get(field, ABSENT), live.get(field, ABSENT), name, field)
                for field in wanted | live
            )
        if type(wanted) is type(live) is list:
            return len(wanted) == len(live) and all(
                self._same_whole(*pair, parent, name) for pair in zip(wanted, live, strict=True)
            )
        return is_stored_as(parent, name, wanted, live) or _same_amount(wanted, live, parent, name)

    def _same_items(
        self, owned: FieldSet, wanted: list[Any], live: list[Any], parent: str, name: str
    ) -> bool:
        """Others' items may lie between ours, but ours must keep their order."""
        rest = wanted[::-1]
        for item in live:
            step = step_of(item, owned)
            if step and not (rest and self.same(owned[step], rest.pop(), item, parent, name)):
                return False
        return not rest


_comparison = functools.cache(_Comparison)


def _same_amount(wanted: Any, live: Any, parent: str, name: str) -> bool:
    if parent not in _QUANTITY_MAPS and (parent, name) != ("emptyDir", "sizeLimit"):
        return False
    try:
        return Quantity(wanted) == Quantity(live)
    except (TypeError, ValueError):
        return False


def _equal(wanted: Any, live: Any) -> bool:
    """Python's own comparison would take `True` for 1."""
    if type(wanted) is not type(live) or wanted != live:
        return False
    return type(wanted) not in (dict, list) or canonical(wanted) == canonical(live)
