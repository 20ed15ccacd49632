"""The planned state of one cluster: the objects that differ from the server's, and their watchers.

A `SyncClient` calls from an event loop of its own. So nothing here belongs to a loop, and a writer
holds no lock while it waits: it swaps the record that it began with, or starts again.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from controllerkit._json import Json
from controllerkit._masking import Secrets
from controllerkit._opaque import Opaque
from controllerkit.objects import Key
from controllerkit.plan.calls import Address, Collection, encode

# Made-up versions lie above any that etcd reaches, so caches take them for newer.
_FIRST_VERSION = 10**15
_BOOKKEEPING = ("resourceVersion", "generation", "managedFields", "creationTimestamp")
NAMESPACES = Collection("", "namespaces")
DEFINITIONS = Collection("apiextensions.k8s.io", "customresourcedefinitions")


class Actor(NamedTuple):
    """The key whose run did something."""

    controller: str
    cluster: str | None
    key: Hashable

    def __str__(self) -> str:
        return f"{self.controller} {self.key}" + (f" in {self.cluster}" if self.cluster else "")


class Record(Opaque, gc=False):
    """One object, as JSON: `live` on the server, `before` the operator's writes, and `now`."""

    address: Address
    live: bytes | None
    before: bytes | None
    now: bytes | None
    # What it was before it was deleted.
    last: bytes | None = None
    # The contents that it has had between `before` and `now`, and how often its content changed.
    on_the_way: tuple[bytes, ...] = ()
    writes: int = 0
    # Its last state before a rollout that the plan has not started was taken to succeed.
    unforeseen: bytes | None = None
    version: int = 0
    # Who has written its content and its status: the manager of an apply, and `None` for all else.
    writers: frozenset[str | None] = frozenset()
    status_writers: frozenset[str | None] = frozenset()
    # Whether `live` has gone, and how it was last deleted: a propagation policy, or "Owner".
    deleted: bool = False
    propagation: str = ""
    # Why the server has not validated `now`, and whether that leaves it unknown.
    unchecked: str = ""
    is_unknown: bool = False
    after_rollout: bool = False
    # The keys that changed its content, and its status.
    actors: frozenset[Actor] = frozenset()
    status_actors: frozenset[Actor] = frozenset()
    # Those that its writers knew.
    secrets: frozenset[Secrets] = frozenset()


def content_of(obj: Json | None) -> Json | None:
    """An object without its status, and without what the server keeps track of."""
    if obj is None:
        return None
    metadata = {k: v for k, v in obj["metadata"].items() if k not in _BOOKKEEPING}
    return {k: v for k, v in obj.items() if k != "status"} | {"metadata": metadata}


Listener = Callable[[Record, bytes | None], None]


class Overlay:
    """`listeners` get each new record, and the object as it was until then."""

    def __init__(self, server: str) -> None:
        self.server = server
        self.version = _FIRST_VERSION
        self.lock = threading.RLock()
        self.listeners: dict[Collection, set[Listener]] = {}
        # The collections that are watched, each with its namespace.
        self.watched: set[Address] = set()
        # By an owner's UID, the planned objects that have named it; and the UIDs that have gone.
        self.dependents: dict[str, set[Address]] = {}
        self.gone: set[str] = set()
        self.written: set[Key] = set()
        # Whether a rollout has been taken to succeed, so that later writes may depend on that.
        self.after_rollout = False
        # Whether that includes one that was under way, whose statuses are no part of the plan.
        self.foresees = False
        self._records: dict[Collection, dict[str, dict[str, Record]]] = {}

    def __iter__(self) -> Iterator[Record]:
        with self.lock:
            return iter([each for collection in self._records for each in self.among(collection)])

    def get(self, address: Address) -> Record | None:
        namespace, name = address.key
        return self._records.get(address.collection, {}).get(namespace, {}).get(name)

    def among(self, collection: Collection, namespace: str = "") -> list[Record]:
        with self.lock:
            found = self._records.get(collection, {})
            groups = [found.get(namespace, {})] if namespace else found.values()
            return [record for group in groups for record in group.values()]

    def swap(self, seen: Record | None, record: Record, obj: Json | None) -> bool:
        """Store `record` with `obj` as its state, unless `seen` is no longer the present one."""
        address = record.address
        with self.lock:
            if self.get(address) is not seen:
                return False
            self.version = record.version = self.version + 1
            old, record.now = record.now, None
            record.last = old if obj is None else None
            record.deleted |= obj is None
            if obj is not None:
                for owner in obj["metadata"].get("ownerReferences") or ():
                    self.dependents.setdefault(owner["uid"], set()).add(address)
                metadata = obj["metadata"] | {"resourceVersion": str(self.version)}
                record.now = encode(obj | {"metadata": metadata})
            self.written.add(address.key)
            in_collection = self._records.setdefault(address.collection, {})
            in_collection.setdefault(address.key.namespace, {})[address.key.name] = record
            for listener in list(self.listeners.get(address.collection, ())):
                listener(record, old)
            return True

    def is_only_planned(self, collection: Collection, name: str) -> bool:
        """Whether the plan creates this cluster-scoped object."""
        record = self._records.get(collection, {}).get("", {}).get(name)
        return record is not None and record.live is None and record.now is not None
