"""Subscriptions to things that are not objects, such as a cluster of the fleet."""

from collections.abc import Collection, Hashable


class Topics:
    """The keys that are subscribed to each topic. `explain` shows one as `name`, then the topic."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._keys: dict[str, set[Hashable]] = {}

    def add(self, what: str, reader: Hashable) -> None:
        self._keys.setdefault(what, set()).add(reader)

    def remove(self, what: str, reader: Hashable) -> None:
        self._keys[what].discard(reader)
        if not self._keys[what]:
            del self._keys[what]

    def readers_of(self, what: str) -> Collection[Hashable]:
        return self._keys.get(what, ())
