"""What a call did to a set."""

from functools import cached_property
from typing import Any, NamedTuple

from controllerkit._text import printable
from controllerkit.objects import GVK, Key, Kind, decoder
from controllerkit.watch import Entry

# Group, kind and key. An object is the same one in every version of its kind.
Identity = tuple[str, str, Key]


def group_kind(gvk: GVK) -> tuple[str, str]:
    return gvk.group, gvk.kind


class Reference(NamedTuple):
    """One object of a set."""

    gvk: GVK
    key: Key

    def __str__(self) -> str:
        return printable(f'{self.gvk.kind} "{self.key}"')

    @property
    def identity(self) -> Identity:
        return self.gvk.group, self.gvk.kind, self.key


class SetResult:
    """What `apply_set` or `delete_set` did, or in a dry run would do.

    `created`, `changed`, `unchanged`, `pruned` and `released` are lists of entries with `.gvk` and
    `.key`. `kinds` has the `GVK`s of the set's objects.
    """

    def __init__(self) -> None:
        self.created: list[Reference] = []
        self.changed: list[Reference] = []
        self.unchanged: list[Reference] = []
        self.pruned: list[Reference] = []
        self.released: list[Reference] = []
        self.kinds: set[GVK] = set()
        self._stored: list[tuple[Kind, Entry]] = []

    def __repr__(self) -> str:
        names = ("created", "changed", "unchanged", "pruned", "released")
        return f"<{', '.join(f'{len(getattr(self, name))} {name}' for name in names)}>"

    def _add(self, reference: Reference, action: str, kind: Kind, stored: Entry) -> None:
        lists = {"created": self.created, "unchanged": self.unchanged}
        lists.get(action, self.changed).append(reference)
        self.kinds.add(reference.gvk)
        self._stored.append((kind, stored))

    @cached_property
    def objects(self) -> list[Any]:
        """The objects as stored, in the order and the form in which they were given."""
        return [decoder(kind)(entry.data) for kind, entry in self._stored]
