"""Telling the echo of a run's own write from a change by someone else.

A matching version is not enough: a patch that changes nothing returns someone else's version,
and a reply may carry changes that the watch had yet to deliver.
"""

from typing import NamedTuple

import msgspec

from controllerkit.client import Write
from controllerkit.objects import Key
from controllerkit.watch import Cache, Entry, Path, Reply, changed_paths


class Heard(NamedTuple):
    """A change that would have woken a key, had it not been running."""

    cache: Cache
    old: Entry | None
    new: Entry | None


def paths_of(heard: Heard) -> list[Path]:
    if heard.old is None or heard.new is None:
        return []
    try:
        decode = msgspec.json.decode
        return list(changed_paths(decode(heard.old.data), decode(heard.new.data)))
    except (RecursionError, msgspec.DecodeError):
        return [()]


class OwnWrites:
    """The writes of one run."""

    def __init__(self) -> None:
        self.count = 0
        # By version; under "" if the reply had none, as for a delete.
        self._writes: dict[tuple[str, Key, str], list[Write]] = {}

    def add(self, reply: Reply) -> None:
        version = reply.header.resource_version if reply.header else ""
        identity = (reply.write.resource.plural, reply.key, version)
        self._writes.setdefault(identity, []).append(reply.write)
        self.count += 1

    def candidates(self, heard: Heard) -> list[Write]:
        """The writes that may have caused this change."""
        entry, resource = heard.new or heard.old, heard.cache.resource
        if entry is None or resource is None:
            return []
        versions = (entry.version, "") if heard.new else ("",)
        keys = ((resource.plural, entry.key, version) for version in versions)
        return [write for key in keys for write in self._writes.get(key, ())]

    def caused(self, heard: Heard) -> bool:
        """Whether all of this change is the run's own doing."""
        return any(_explains(write, heard) for write in self.candidates(heard))


def _explains(write: Write, heard: Heard) -> bool:
    old, new = heard.old, heard.new
    if new is None or old is None:
        return new is None or write.verb != "delete"
    if write.verb == "delete":
        return new.terminating and not old.terminating
    sent = write.body.get("metadata") if isinstance(write.body, dict) else None
    if isinstance(sent, dict) and sent.get("resourceVersion") == old.version:
        return True  # The server checked that nothing came between.
    return all(_was_sent(write, path) for path in paths_of(heard))


def _was_sent(write: Write, path: Path) -> bool:
    if write.subresource == "scale":
        return path[-1:] == ("replicas",)
    if write.subresource == "status" and path[:1] != ("status",):
        return False
    if write.verb == "update" and write.subresource == "status":
        return True
    body = write.body
    if isinstance(body, list):
        pointer = "".join("/" + step.replace("~", "~0").replace("/", "~1") for step in path) + "/"
        targets = (op.get("path", "") + "/" for op in body if op.get("op") != "test")
        return any(pointer.startswith(each) or each.startswith(pointer) for each in targets)
    for step in path:
        if not isinstance(body, dict):
            return True
        if step not in body:
            return False
        body = body[step]
    return bool(path)
