"""What a key remembers of its sets, so that it can do without a record that was deleted."""

from collections.abc import Hashable


class SetMembers:
    """The UIDs of each record's objects, kept for as long as the key is subscribed to them."""

    name = "the members of"

    def __init__(self) -> None:
        self._uids: dict[tuple[str, Hashable], set[str]] = {}

    def add(self, what: str, reader: Hashable) -> None:
        self._uids.setdefault((what, reader), set())

    def remove(self, what: str, reader: Hashable) -> None:
        del self._uids[what, reader]

    def uids(self, what: str, reader: Hashable) -> set[str]:
        return self._uids.get((what, reader), set())
