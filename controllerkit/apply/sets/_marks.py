"""The marks of a set, which are a stored format, and what they prove.

A label alone proves nothing: Endpoints inherit a Service's labels, and anybody can copy one. An
object is a member only if the label is among the fields that our own field manager applied.
"""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from controllerkit._text import printable
from controllerkit.apply._desired import BadArgument
from controllerkit.watch import Entry

SET_LABEL = "controllerkit.dev/set"
RECORD_LABEL = "controllerkit.dev/set-record"
PRUNE = "controllerkit.dev/prune"
INITIAL = "controllerkit.dev/initial"
RECREATE = "controllerkit.dev/recreate"

_LONGEST_NAME = 253


@dataclass(frozen=True)
class SetName:
    """A set's identity. `owner` is the reconciled key, or else the record's namespace."""

    field_manager: str
    owner: str
    name: str

    def __post_init__(self) -> None:
        name = self.name
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
            raise BadArgument(f"a set's name is 1 to {_LONGEST_NAME} printable characters")

    def __str__(self) -> str:
        return printable(f'the set "{self.name}"')

    @cached_property
    def id(self) -> str:
        """The value of the set's labels: a readable prefix of its name, and a hash."""
        text = "\0".join((self.field_manager, self.owner, self.name))
        start = re.sub("[^a-z0-9]+", "-", self.name.lower())[:30].strip("-") or "set"
        return f"{start}-{hashlib.sha256(text.encode()).hexdigest()[:24]}"

    def marks(self, entry: Entry) -> bool:
        """Whether the object is a member of this set."""
        return entry.labels.get(SET_LABEL) == self.id and is_in_a_set(entry, self.field_manager)


def is_in_a_set(entry: Entry, field_manager: str) -> bool:
    """Whether the object is a member of any set of this field manager's."""
    fields = entry.managed.get((field_manager, "Apply"))
    return fields is not None and _has_mark(msgspec.json.decode(fields))


def marked_by(whole: dict[str, Any]) -> str | None:
    """The field manager that applied the set label, or `None` if the label was only copied."""
    for record in whole["metadata"].get("managedFields") or ():
        if record.get("operation") == "Apply" and _has_mark(record.get("fieldsV1") or {}):
            return str(record.get("manager"))
    return None


def _has_mark(fields: dict[str, Any]) -> bool:
    return f"f:{SET_LABEL}" in fields.get("f:metadata", {}).get("f:labels", ())
