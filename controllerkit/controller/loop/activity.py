"""The record of one run, made only if there is something to record.

To tell a run's own write from someone else's, a matching version is not enough: a patch that
changes nothing returns their version, and a reply may carry changes that the watch had yet to
deliver.
"""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, Protocol

import msgspec

from controllerkit.client import Write
from controllerkit.objects import FieldPath, Key, changed_paths, within_body, within_json_patch
from controllerkit.watch import Cache, Entry, Reply


class CacheChange(NamedTuple):
    """One object of a cache, before and after a change."""

    cache: Cache
    old: Entry | None
    new: Entry | None


def paths_of(change: CacheChange) -> list[FieldPath]:
    if change.old is None or change.new is None:
        return []
    try:
        decode = msgspec.json.decode
        return list(changed_paths(decode(change.old.data), decode(change.new.data)))
    except (RecursionError, msgspec.DecodeError):
        return [()]


class OwnWrites(msgspec.Struct, eq=False):
    """The writes of one run."""

    count: int = 0
    # By version; under "" if the reply had none, as for a delete.
    _writes: dict[tuple[str, Key, str], list[Write]] = {}

    def add(self, reply: Reply) -> None:
        version = reply.header.resource_version if reply.header else ""
        identity = (reply.write.resource.plural, reply.key, version)
        self._writes.setdefault(identity, []).append(reply.write)
        self.count += 1

    def all(self) -> Iterator[tuple[str, Key, Write]]:
        """Each write, after the plural and the key of its object."""
        for (plural, key, _), writes in self._writes.items():
            for write in writes:
                yield plural, key, write

    def candidates(self, change: CacheChange) -> list[Write]:
        """The writes that may have caused this change."""
        entry, resource = change.new or change.old, change.cache.resource
        if entry is None or resource is None:
            return []
        found = self._writes.get((resource.plural, entry.key, ""), [])
        if change.new is not None:
            return self._writes.get((resource.plural, entry.key, entry.version), []) + found
        return found

    def caused(self, change: CacheChange) -> bool:
        """Whether all of this change is the run's own doing."""
        return any(_explains(write, change) for write in self.candidates(change))


def _explains(write: Write, change: CacheChange) -> bool:
    old, new = change.old, change.new
    if new is None or old is None:
        return new is None or write.verb != "delete"
    if write.verb == "delete":
        return new.terminating and not old.terminating
    sent = write.body.get("metadata") if isinstance(write.body, dict) else None
    if isinstance(sent, dict) and sent.get("resourceVersion") == old.version:
        return True  # The server checked that nothing came between.
    try:
        before, after = (_content(entry) for entry in (old, new))
        return _within(write, before, after)
    except (RecursionError, msgspec.DecodeError):
        return False


def _content(entry: Entry) -> dict[str, Any]:
    obj: dict[str, Any] = msgspec.json.decode(entry.data)
    for name in ("resourceVersion", "generation"):
        obj.get("metadata", {}).pop(name, None)
    return obj


def _within(write: Write, old: dict[str, Any], new: dict[str, Any]) -> bool:
    if isinstance(write.body, list):
        return within_json_patch(old, new, write.body)
    sent = write.body or {}
    if write.subresource == "scale":
        return all(path[-1] == "replicas" for path in changed_paths(old, new))
    if write.subresource == "status":
        sent = {"status": new.get("status") if write.verb == "update" else sent.get("status")}
    merges_lists = write.verb == "apply" or write.patch_type == "strategic"
    return within_body(old, new, sent, merges_lists)


class Subscribable(Protocol):
    """Keeps the keys that read each thing: a cache's objects and lists, or the fleet's clusters."""

    @property
    def name(self) -> str: ...

    def add(self, what: Any, reader: Hashable) -> None: ...

    def remove(self, what: Any, reader: Hashable) -> None: ...


Read = tuple[Subscribable, Hashable]


class NamedTasks(msgspec.Struct, eq=False):
    """The tasks that a run has named. `unfinished` is whether any was not done at that moment."""

    names: set[str] = set()
    unfinished: bool = False
    object_gone: bool = False


class Activity(msgspec.Struct, eq=False):
    """`changes` are those that would have woken the key, had it not been running."""

    reads: set[Read] = set()
    writes: OwnWrites = msgspec.field(default_factory=OwnWrites)
    changes: list[CacheChange] = []
    read_unwatched: bool = False
    enqueued_itself: bool = False
    tasks: NamedTasks | None = None

    def keep(self, change: CacheChange) -> bool:
        """Keep a change, unless there are so many that they cannot all be the run's own writes."""
        if is_kept := len(self.changes) < 8 * self.writes.count + 256:
            self.changes.append(change)
        return is_kept
