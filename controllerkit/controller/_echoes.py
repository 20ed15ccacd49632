"""Telling the echo of a run's own write from a change by someone else.

A matching version is not enough: a patch that changes nothing returns someone else's version,
and a reply may carry changes that the watch had yet to deliver.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from controllerkit.client import Write
from controllerkit.objects import Key
from controllerkit.watch import Cache, Entry, Path, Reply, changed_paths

_MERGE_KEYS = ("uid", "mountPath", "containerPort", "port", "name", "type", "key", "ip")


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

    def candidates(self, heard: Heard) -> list[Write]:
        """The writes that may have caused this change."""
        entry, resource = heard.new or heard.old, heard.cache.resource
        if entry is None or resource is None:
            return []
        found = self._writes.get((resource.plural, entry.key, ""), [])
        if heard.new is not None:
            return self._writes.get((resource.plural, entry.key, entry.version), []) + found
        return found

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
        targets = [op.get("path", "") + "/" for op in write.body if op.get("op") != "test"]
        return all(
            any(pointer.startswith(target) or target.startswith(pointer) for target in targets)
            for pointer in _pointers(old, new, "/")
        )
    sent = write.body or {}
    if write.subresource == "scale":
        return all(path[-1] == "replicas" for path in changed_paths(old, new))
    if write.subresource == "status":
        sent = {"status": new.get("status") if write.verb == "update" else sent.get("status")}
    merges_lists = write.verb == "apply" or write.patch_type == "strategic"
    return _was_sent(old, new, sent, merges_lists)


def _pointers(old: Any, new: Any, at: str) -> Iterator[str]:
    """The JSON pointers of what differs, each with a slash at its end."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old.keys() | new.keys():
            step = str(name).replace("~", "~0").replace("/", "~1")
            yield from _pointers(old.get(name), new.get(name), f"{at}{step}/")
    elif old != new:
        yield at


def _was_sent(old: Any, new: Any, sent: Any, merges_lists: bool) -> bool:
    if old == new or new == sent:
        return True
    if isinstance(sent, dict):
        old, new = (side if isinstance(side, dict) else {} for side in (old, new))
        return all(
            name in sent and _was_sent(old.get(name), new.get(name), sent[name], merges_lists)
            for name in old.keys() | new.keys()
            if old.get(name) != new.get(name)
        )
    if merges_lists and all(isinstance(side, list) for side in (old, new, sent)):
        before, after, ours = (
            {_identity(item): item for item in side} for side in (old, new, sent)
        )
        added = (after.keys() - before.keys()) & ours.keys()  # With the server's defaults.
        return _was_sent(before | {name: after[name] for name in added}, after, ours, True)
    return True


def _identity(item: Any) -> str:
    """Lists merge by a key that only their schema names. These are the usual ones."""
    names = (name for name in _MERGE_KEYS if isinstance(item, dict) and name in item)
    return repr(next((item[name] for name in names), item))
