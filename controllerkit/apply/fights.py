"""Slows our half of a fight: another writer changes an object, and we keep changing it back.

A write is a correction if we have sent the same before, or if a field was taken from us since our
last write. After 20 corrections with no calm minute between them, each waits twice as long as the
one before, from 1 s up to 30 s.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Hashable

import msgspec

from controllerkit._backoff import Backoff
from controllerkit._json import Json
from controllerkit._text import printable
from controllerkit.apply.desired import Desired
from controllerkit.apply.field_sets import differences, path_text, records_of
from controllerkit.objects import Key
from controllerkit.watch import Entry

_FREE_CORRECTIONS = 20
_SLOWING = Backoff(1.0, 30.0)
_CALM = 60.0
_MOST_WRITERS = 8
_MOST_NAMED = 5


class _Record(msgspec.Struct, gc=False):
    """Our recent writes to one object."""

    # The fingerprint that each of our writers sent last, by the writer's hash.
    sent: dict[int, bytes]
    at: float = 0.0
    owned: int = 0
    corrections: int = 0
    reported: bool = False


class Fights:
    """The last minute's writes by one field manager to the objects of one kind."""

    def __init__(self, manager: str) -> None:
        self._ours = (manager, "Apply")
        self._records: OrderedDict[Key, _Record] = OrderedDict()

    def pause(self, desired: Desired, writer: Hashable) -> float:
        """The seconds for which this write must wait."""
        record = self._records.get(desired.key)
        if record is None or (beyond := record.corrections - _FREE_CORRECTIONS) < 0:
            return 0
        # A new desired state waits only briefly, however long the fight over the old one was.
        is_new = not self.has_sent(desired, writer)
        pause = _SLOWING.delay(0 if is_new else beyond)
        return max(0.0, record.at + pause - asyncio.get_running_loop().time())

    def has_sent(self, desired: Desired, writer: Hashable) -> bool:
        record = self._records.get(desired.key)
        return record is not None and record.sent.get(hash(writer)) == desired.fingerprint

    def first_report(self, key: Key) -> bool:
        """True once for each fight."""
        record = self._records[key]
        first, record.reported = not record.reported, True
        return first

    def wrote(self, desired: Desired, writer: Hashable, old: Entry | None, new: Entry) -> None:
        key, fingerprint = desired.key, desired.fingerprint
        records, now = self._records, asyncio.get_running_loop().time()
        while records and next(iter(records.values())).at < now - _CALM:
            records.popitem(last=False)
        if (record := records.pop(key, None)) is None:
            record = _Record({})
        elif record.sent.pop(hash(writer), None) == fingerprint or record.owned != self._owned(old):
            record.corrections += 1
        record.at, record.owned = now, self._owned(new)
        record.sent[hash(writer)] = fingerprint
        if len(record.sent) > _MOST_WRITERS:
            del record.sent[next(iter(record.sent))]
        records[key] = record

    def _owned(self, entry: Entry | None) -> int:
        return hash(entry and entry.managed.get(self._ours))


def describe_fight(body: Json, live: Json | None, manager: str) -> str:
    """Name the contested fields and who holds them. `live` has its `managedFields`."""
    if live is None:
        return "it is deleted again and again"
    contested = differences(body, live)
    holders = {name for names in contested.values() for name in names}
    # A field that was removed has no owner, so any of the other writers may have done it.
    writers = {each.get("manager") for each in records_of(live) if not each.get("subresource")}
    names = sorted(map(str, holders - {manager} or holders or writers - {manager}))[:_MOST_NAMED]
    who = " or ".join(f'"{name}"' for name in names) or "another writer"
    what = ", ".join(map(path_text, list(contested)[:_MOST_NAMED])) or "its fields"
    return printable(f"{who} keeps changing {what}")
