"""The marks of a set, which are a stored format, and what they prove.

A label alone proves nothing: Endpoints inherit a Service's labels, and anybody can copy one. An
object is a member only if the label is among the fields that our own field manager applied.
"""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from controllerkit._text import printable
from controllerkit.apply.desired import BadArgument
from controllerkit.apply.ownership import SET_LABEL, is_in_a_set, marked_by
from controllerkit.client import ApiResource, Client
from controllerkit.watch import Entry

RECORD_LABEL = "controllerkit.dev/set-record"
# Two installations of one operator give their sets the same ID. This annotation tells their
# objects apart even when a record is lost, or cannot be read.
RECORD_NAMESPACE = "sets.controllerkit.dev/record-namespace"
# The start of a label that ends in a borrower's ID. Its value is the namespace of that record.
BORROWED_BY = "borrowed-by.controllerkit.dev/"

_LONGEST_NAME = 253


@dataclass(frozen=True)
class SetName:
    """A set's identity. `owner` is the reconciled key, or else the record's namespace.

    `former` has the identities under which an earlier release, or the manager before it had a name,
    would have kept this set. One that `lacks_member` is from before the fleet's member was part of
    the owner. It is still the identity of the key's set in the hub, which may be the same cluster.
    """

    field_manager: str
    owner: str
    name: str
    former: "tuple[SetName, ...]" = field(default=(), compare=False)
    lacks_member: bool = field(default=False, compare=False)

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

    @cached_property
    def by_id(self) -> "dict[str, SetName]":
        """This identity and the former ones."""
        return {each.id: each for each in (self, *self.former)}

    @property
    def may_have_twins(self) -> bool:
        """Whether a set with its record in another namespace can have the same ID."""
        return self.owner.startswith("ctx:")

    def on(self, entry: Entry) -> "SetName | None":
        """Which of the set's identities the object's label names. It may be a copied label."""
        name = self.by_id.get(entry.labels.get(SET_LABEL, ""))
        # No release that left the member out wrote the annotation, so this object is the hub's.
        return None if name and name.lacks_member and record_namespace_of(entry) else name

    async def marks(self, client: Client, resource: ApiResource, entry: Entry) -> bool:
        """Whether the set has applied its label to the object, under any of its identities."""
        if (name := self.on(entry)) is None:
            return False
        if name.field_manager == self.field_manager:
            return is_in_a_set(entry, self.field_manager)
        # An entry knows only the fields of our present field manager.
        return await fetch_marker(client, resource, entry) == name.field_manager


async def fetch_marker(client: Client, resource: ApiResource, entry: Entry) -> str | None:
    """As `marked_by`, for the object as the server has it now."""
    data = await client.raw.get(resource, entry.key)
    return None if data is None else marked_by(msgspec.json.decode(data)["metadata"])


def record_namespace_of(entry: Entry) -> str | None:
    """Where the object says that its record is. A script's and an earlier release's do not say."""
    annotations = msgspec.json.decode(entry.data)["metadata"].get("annotations") or {}
    return annotations.get(RECORD_NAMESPACE)


def borrower_labels(labels: Iterable[str]) -> list[str]:
    return [label for label in labels if label.startswith(BORROWED_BY)]
