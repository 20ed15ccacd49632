"""A set's record: the objects that it may have made, listed in ConfigMaps. It is a stored format.

An object is recorded before it is applied and stays recorded until it is gone, so a crash at any
point leaks nothing. The record only says where to look; it proves nothing about an object.

A long record is split over several ConfigMaps, which cannot be written atomically. That is safe
because an entry never moves between them, and each is marked `continued` before the next one is
created.
"""

import itertools
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import msgspec

from controllerkit._text import printable
from controllerkit.apply.desired import BadArgument
from controllerkit.apply.sets.marks import RECORD_LABEL, SetName
from controllerkit.apply.sets.set_result import Identity, Reference
from controllerkit.apply.target import ATTEMPTS, entry_of, read
from controllerkit.client import ApiResource, Client, Write
from controllerkit.errors import Conflict, DecodeError
from controllerkit.objects import GVK, Key, as_key
from controllerkit.watch import Entry

CONFIG_MAP = GVK("", "v1", "ConfigMap")
_FORMAT = "1"
# Half of a ConfigMap's limit, which leaves room for entries whose API version gets longer.
_PART_BYTES = 512 * 1024
_UID_BYTES = 36


class Recorded(NamedTuple):
    """`uid` is empty until the object has been applied."""

    reference: Reference
    uid: str = ""

    def __str__(self) -> str:
        return str(self.reference)

    @property
    def gvk(self) -> GVK:
        return self.reference.gvk


Entries = dict[Identity, Recorded]
Get = Callable[[ApiResource, Key], Awaitable[Entry | None]]


class Notes(NamedTuple):
    """What a record says of the set as a whole. Earlier releases ignore it, and wrote none."""

    # The set's `namespace=`.
    namespace: str = ""
    # In a member of a fleet, the namespace of the operator in the hub.
    installation: str = ""
    # The finalizer of a controller that has no name, which is all that tells it from another such.
    finalizer: str = ""
    # Whether it is a controller's set in its manager's own cluster, and not in a fleet's member.
    hub: bool = False
    # Whether it was rebuilt by a search that could not list every kind.
    partial: bool = False
    # Whether the server has refused every object in `namespace`, which may then still be corrected.
    unplaced: bool = False


@dataclass
class _Part:
    """One ConfigMap. `version` is `None` if it does not exist."""

    version: str | None = None
    entries: Entries = field(default_factory=dict)
    continued: bool = False
    labelled: bool = True
    notes: Notes = field(default_factory=Notes)


class _Stored(msgspec.Struct):
    data: dict[str, str] = {}


class Record:
    """The record of one set, as `load` found it and as our writes have left it."""

    def __init__(
        self, client: Client, resource: ApiResource, name: SetName, namespace: str
    ) -> None:
        self.entries: Entries = {}
        self.namespace = namespace
        self._client = client
        self._resource = resource
        self._name = name
        self._noted: dict[str, Any] = {}
        self._finalizers: Sequence[str] = ()
        self._parts: list[_Part] = []

    @classmethod
    async def load(
        cls, client: Client, name: SetName, namespace: str, get: Get | None = None
    ) -> "Record":
        """Read it through `get`, or else from the server."""
        record = cls(client, await client.resolve(CONFIG_MAP), name, namespace)
        await record.reload(get)
        return record

    @property
    def notes(self) -> Notes:
        """As they are stored."""
        return self._parts[0].notes if self._parts else Notes()

    def note(self, **notes: Any) -> None:
        """Change these `Notes` with the next write."""
        self._noted |= notes

    def claim(self, finalizers: Sequence[str]) -> None:
        """Raise, now or at a write, if another operator without a name keeps this set.

        `finalizers` are the name of ours, and those that it replaces.
        """
        self._finalizers = finalizers
        if finalizers and (theirs := self.notes.finalizer) and theirs not in finalizers:
            raise BadArgument(
                f"{self._name} is kept by another operator without a name, whose finalizer is "
                f'"{printable(theirs)}"; give the Manager name="my-operator"'
            )

    async def reload(self, get: Get | None = None) -> None:
        get = get or partial(read, self._client)
        parts: list[_Part] = []
        while not parts or parts[-1].continued:
            if (entry := await get(self._resource, self._key(len(parts)))) is None:
                break
            parts.append(self._parse(entry))
        self._parts = parts
        self.entries = {at: each for part in parts for at, each in part.entries.items()}

    async def add(self, objects: Iterable[Recorded]) -> None:
        """Record objects that are about to be applied, or that were found."""
        new = {each.reference.identity: each for each in objects}
        await self._change(lambda entries: new | entries)

    async def update(self, applied: Iterable[Recorded], gone: Iterable[Recorded]) -> None:
        """Store the applied objects' UIDs and drop the `gone` ones. An empty record is deleted."""
        new, old = {each.reference.identity: each for each in applied}, set(gone)
        # An entry that has changed since we read it was applied again by another process.
        await self._change(lambda entries: {k: v for k, v in entries.items() if v not in old} | new)

    async def _change(self, change: Callable[[Entries], Entries]) -> None:
        for attempt in range(1, ATTEMPTS + 1):
            entries = change(self.entries)
            try:
                await self._store(self._split(entries))
            except Conflict:
                if attempt == ATTEMPTS:
                    raise
                await self.reload()
            else:
                self.entries = entries
                return

    def _split(self, entries: Entries) -> list[Entries]:
        shares = [{at: entries[at] for at in p.entries if at in entries} for p in self._parts]
        new = [each for at, each in entries.items() if at not in self.entries]
        for number in itertools.count():
            if not new:
                break
            if number == len(shares):
                shares.append({})
            size = sum(map(_size, shares[number].values()))
            while new and size < _PART_BYTES:
                size += _size(each := new.pop())
                shares[number][each.reference.identity] = each
        while shares and not shares[-1]:
            shares.pop()
        return shares

    async def _store(self, shares: list[Entries]) -> None:
        parts, old_namespace = self._parts, self.notes.namespace
        notes = self.notes._replace(**self._noted)
        self.claim(self._finalizers)  # We may have lost a race.
        if old_namespace and notes.namespace not in ("", old_namespace) and not self.notes.unplaced:
            raise another_namespace(self._name, old_namespace, notes.namespace)  # We lost a race.
        notes = notes._replace(namespace=notes.namespace or old_namespace)
        while len(parts) > len(shares):
            key = self._key(len(parts) - 1)
            await self._client.delete(CONFIG_MAP, key, resource_version=parts[-1].version)
            parts.pop()
        parts += [_Part() for _ in shares[len(parts) :]]
        for number, (old, entries) in enumerate(zip(parts, shares, strict=True)):
            new = _Part(old.version, entries, continued=number + 1 < len(shares), notes=notes)
            if new != old or old.version is None:
                new.version = await self._write(self._key(number), new)
                parts[number] = new

    async def _write(self, key: Key, part: _Part) -> str:
        name = self._name
        lines = b",\n".join(sorted(map(_line, part.entries.values())))
        data = {"format": _FORMAT, "set": name.name, "owner": name.owner}
        data |= {"fieldManager": name.field_manager, "objects": f"[\n{lines.decode()}\n]\n"}
        # Send `continued` even when false, so that we take the field back if someone edits it.
        data["continued"] = "true" if part.continued else "false"
        data |= {k: "true" if v is True else v for k, v in part.notes._asdict().items() if v}
        metadata = {
            "name": key.name,
            "namespace": key.namespace,
            "labels": {RECORD_LABEL: name.id},
            # No object has resourceVersion 1, so such an apply can create but never overwrite.
            "resourceVersion": part.version or "1",
        }
        body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}
        reply = await self._client.raw.write(Write("apply", self._resource, key, body, force=True))
        return entry_of(reply, name.field_manager).version

    def _key(self, number: int) -> Key:
        suffix = f"-{number + 1}" if number else ""
        return Key(self.namespace, f"controllerkit-set-{self._name.id}{suffix}")

    def _parse(self, entry: Entry) -> _Part:
        data = msgspec.json.decode(entry.data, type=_Stored).data
        what = f'the record of {self._name}, the ConfigMap "{entry.key}",'
        if (found := data.get("format", _FORMAT)) != _FORMAT:
            cause = f'has the format "{found}" of a newer release; upgrade controllerkit'
            raise DecodeError(printable(f"{what} {cause}"))
        try:
            rows = msgspec.json.decode(data["objects"], type=list[tuple[str, str, str, str]])
            kinds = {kind: GVK.parse(kind) for kind in {row[0] for row in rows}}
            listed = [
                Recorded(Reference(kinds[kind], as_key(Key(namespace, name), "")), uid)
                for kind, namespace, name, uid in rows
            ]
        except (KeyError, ValueError, msgspec.DecodeError) as error:
            advice = "mend it, or delete it to have it rebuilt"
            raise DecodeError(printable(f"{what} is damaged ({error}); {advice}")) from None
        entries = {each.reference.identity: each for each in listed}
        labelled = entry.labels.get(RECORD_LABEL) == self._name.id
        texts = {name: data.get(name, "") for name in ("namespace", "installation", "finalizer")}
        flags = {name: data.get(name) == "true" for name in ("hub", "partial", "unplaced")}
        notes = Notes._make((texts | flags)[name] for name in Notes._fields)
        return _Part(entry.version, entries, data.get("continued") == "true", labelled, notes)


def another_namespace(name: SetName, old: str, new: str) -> BadArgument:
    return BadArgument(
        f'{name} is in the namespace "{old}", and applying it to "{new}" would delete its objects '
        "there; give each namespace a set with its own name, or call delete_set first"
    )


def _line(each: Recorded) -> bytes:
    return msgspec.json.encode((str(each.gvk), *each.reference.key, each.uid))


def _size(each: Recorded) -> int:
    return len(_line(each)) + (0 if each.uid else _UID_BYTES)
