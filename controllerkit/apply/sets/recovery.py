"""Works out all that a set holds, when its record does not say.

The record may have been deleted or edited, may be under a former identity of the set, or may be in
another namespace. Objects that are found go back into it, unless they are those of a twin: the set
with the same ID that a second installation of the operator keeps.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from controllerkit._log import log
from controllerkit._text import printable
from controllerkit.apply.sets.access import Access
from controllerkit.apply.sets.borrowing import BORROWABLE
from controllerkit.apply.sets.marks import RECORD_LABEL, SetName
from controllerkit.apply.sets.members import Members
from controllerkit.apply.sets.record import CONFIG_MAP, Entries, Record, Recorded
from controllerkit.apply.sets.search import Found, Search
from controllerkit.apply.sets.set_result import Reference, group_kind
from controllerkit.client import Client
from controllerkit.errors import AlreadyExists, Error, Forbidden
from controllerkit.objects import Key, ListOptions


@dataclass(slots=True)
class SetMemory:
    """What earlier calls of this process know of one set."""

    # The objects that were in its record.
    uids: set[str] = field(default_factory=set)
    # Where its record was found, if not where it would be made now.
    record_namespace: str | None = None
    searched: bool = False
    # Since its last apply: whether a deletion has searched, and whether one has ended.
    deleting: bool = False
    deleted: bool = False


@dataclass(frozen=True, slots=True)
class Caller:
    """What the caller knows beyond one call. A script knows nothing."""

    memory: SetMemory = field(default_factory=SetMemory)
    search: Search = field(default_factory=Search)
    # Where else its roles may let it write: the key's namespace, and the manager's.
    namespace: str = ""
    scope: Collection[str] = ()
    is_hub: bool = False
    # The operator's own namespace, if the record's comes from a fleet member's kubeconfig.
    installation: str = ""
    # A controller without a name is known by its finalizer, and by those that this replaces.
    has_name: bool = True
    finalizers: tuple[str, ...] = ()
    # The UID of the reconciled object, and whether this is its cleanup.
    uid: str | None = None
    cleaning: bool = False

    @property
    def is_anonymous(self) -> bool:
        """Whether nothing tells its sets from those of another operator."""
        return not (self.has_name or self.finalizers)


class Recovery:
    """All that a set holds. `found` has the objects that `record` does not list yet.

    `unknown` has the errors that kept a search from being complete. `name` has only those former
    identities that no other set has now.
    """

    def __init__(
        self, client: Client, access: Access, name: SetName, record: Record, caller: Caller
    ) -> None:
        self.record = record
        self.name = name
        self.found: Entries = {}
        self.unknown: list[Error] = []
        self.searched = False
        self._client = client
        self._access = access
        self._caller = caller
        self._namespaces: set[str] = set()
        # The identities that are known to be this set's. One with another field manager may be
        # that of another operator, which has no name either.
        self._names = {n for n in name.by_id.values() if n.field_manager == name.field_manager}
        if caller.cleaning:
            self._names.update(name.former)
        # The records that `record` replaces, and the namespaces in which it once was.
        self._superseded: dict[tuple[str, str], Record] = {}
        self._earlier_homes: set[str] = set()

    @classmethod
    async def open(
        cls, client: Client, access: Access, name: SetName, record_namespace: str, caller: Caller
    ) -> "Recovery":
        """Read the record, and those that the set had under its former identities."""
        home = caller.memory.record_namespace or record_namespace
        record = await Record.load(client, name, home, access.get_record)
        record.claim(caller.finalizers)
        recovery = cls(client, access, name, record, caller)
        for former in name.former:
            if former in recovery._names or former.lacks_member:
                await recovery._supersede(former)
        await recovery._recall()
        return recovery

    @property
    def entries(self) -> Entries:
        return self.found | self.record.entries

    @property
    def namespace(self) -> str:
        """The set's `namespace=`, if a record remembers one."""
        records = (self.record, *self._superseded.values())
        return next((each.notes.namespace for each in records if each.notes.namespace), "")

    async def meet(self, members: Members, namespace: str) -> None:
        """Before an apply writes, look among its kinds for objects that the record has lost."""
        self._namespaces = {namespace, *(each.reference.key.namespace for each in members.known)}
        new = [m for m in members.known if m.served and not self._knows(m.reference)]
        met = await self._access.members_like(new, self.name, not self.entries) if new else []
        listed = {member.reference.identity for member in new}
        claimed = await self._claim([each for each in met if each.reference.identity in listed])
        claimed += (
            each
            for each in met
            if self.name.by_id[each.set_id] in self._names
            and each.record_namespace in (None, self.record.namespace)
        )
        is_lost = not all(self._knows(each.reference) for each in claimed)
        if is_lost or (self.record.notes.partial and not self._caller.memory.searched):
            await self.search(exact=True)

    async def search(self, *, exact: bool) -> None:
        """Add to `found` what the cluster holds of this set."""
        caller, record = self._caller, self.record
        namespaces = {record.namespace, self.namespace, caller.namespace, *caller.scope}
        namespaces.update(self._namespaces)
        namespaces.update(each.reference.key.namespace for each in self.entries.values())
        found, self.unknown = await caller.search.find(
            self._client, self._names, namespaces - {""}, exact=exact
        )
        homes = {each.record_namespace or record.namespace for each in found} - {record.namespace}
        for home in homes:
            await self._follow(home)
        known = {each.uid for each in self.entries.values()}
        found = [each for each in found if each.uid not in known]
        ours = (self.record.namespace, *self._earlier_homes)
        self._add(each for each in found if each.record_namespace in ours)
        if silent := [each for each in found if each.record_namespace is None]:
            try:
                theirs = await self._recorded_elsewhere(silent)
            except Forbidden as error:
                doubt = f"{silent[0].reference} may be another installation's"
                self.unknown.append(Forbidden(f"{doubt}: {error}", 403, "Forbidden"))
            else:
                self._add(each for each in silent if each.uid not in theirs)
        if not self.entries and (elsewhere := homes - self._earlier_homes):
            event = "a set of this name has its record in another namespace, and is left alone"
            log.warning(event, set=self.name.id, record_namespaces=sorted(elsewhere))
        self.searched = caller.memory.searched = True

    def note(self, namespace: str, unknown: list[Error]) -> None:
        """Have the record's next write say where the set is, and whether it may lack objects."""
        record, caller = self.record, self._caller
        record.note(namespace=namespace or self.namespace)
        record.note(installation=caller.installation, hub=caller.is_hub)
        record.note(finalizer=next(iter(caller.finalizers), ""))
        if self.searched:
            record.note(partial=bool(unknown))
            if unknown:
                event = "cannot search every kind for the objects of a set whose record was lost"
                log.warning(event, set=self.name.id, error=str(unknown[0]))

    async def delete_superseded(self) -> None:
        """Call this when `record` has the objects of the records that it replaces."""
        for record in self._superseded.values():
            await record.update((), record.entries.values())
        self._superseded.clear()

    async def _claim(self, listed: list[Found]) -> list[Found]:
        """Return those listed objects with our label that are this set's. Raise for a twin's."""
        homes: dict[str, str] = {}
        # If that cannot be told, it is enough that we list the very object.
        with suppress(Forbidden):
            homes = await self._recorded_elsewhere([f for f in listed if not f.record_namespace])
        claimed = []
        for each in listed:
            name = self.name.by_id[each.set_id]
            home = each.record_namespace or homes.get(each.uid, self.record.namespace)
            if home not in (self.record.namespace, *self._earlier_homes):
                if group_kind(each.reference.gvk) in BORROWABLE:
                    # Twins may share this, so it does not show that the other set is this one.
                    if not await self._follow(home, name):
                        continue
                elif not await self._was_home(home, name):
                    raise kept_elsewhere(each.reference, self.name, home)
            if name not in self._names:
                self._names.add(name)
                await self._supersede(name)
            claimed.append(each)
        return claimed

    async def _was_home(self, home: str, name: SetName) -> bool:
        """Whether the record in `home` is ours, or is gone, as with a deleted namespace."""
        if await self._follow(home, name):
            return True
        with suppress(Forbidden):
            if not (await Record.load(self._client, name, home)).entries:
                self._earlier_homes.add(home)
                return True
        return False

    async def _follow(self, home: str, name: SetName | None = None) -> bool:
        """Use the record in `home` if we made it, when the member's kubeconfig led there."""
        if not (installation := self._caller.installation):
            return False
        try:
            other = await Record.load(self._client, name := name or self.name, home)
        except Forbidden:
            return False
        if other.notes.installation != installation:
            return False
        if self.record.entries or name != self.name:
            self._earlier_homes.add(home)
            self._take(name, other)
        else:
            self.record, self._caller.memory.record_namespace = other, home
        return True

    async def _supersede(self, name: SetName) -> None:
        home, get = self.record.namespace, self._access.get_record
        record = await Record.load(self._client, name, home, get)
        if name.lacks_member and record.notes.hub:
            self.name = replace(self.name, former=tuple(n for n in self.name.former if n != name))
            self._names.discard(name)
        elif name in self._names:
            self._take(name, record)

    def _take(self, name: SetName, record: Record) -> None:
        if record.entries:
            self._superseded[name.id, record.namespace] = record
            self.found |= record.entries

    async def _recorded_elsewhere(self, found: list[Found]) -> dict[str, str]:
        """For each UID that a twin lists, the namespace of its record.

        An object is recorded before it is applied, so one that was found first is not missed.
        """
        homes: dict[str, str] = {}
        for set_id in {each.set_id for each in found} if self.name.may_have_twins else ():
            options = ListOptions(labels={RECORD_LABEL: set_id})
            parts = await self._client.list(CONFIG_MAP, options)
            for home in {Key.of(part).namespace for part in parts} - {self.record.namespace}:
                listed = (await Record.load(self._client, self.name.by_id[set_id], home)).entries
                homes |= {each.uid: home for each in found if each.reference.identity in listed}
        return homes

    async def _recall(self) -> None:
        """Find in the caches what this process saw in the record, and is no longer there."""
        seen, recorded = self._caller.memory.uids, {each.uid for each in self.entries.values()}
        if lost := seen - recorded:
            for resource, entry in self._access.cached():
                if entry.uid in lost and await self.name.marks(self._client, resource, entry):
                    reference = Reference(resource.gvk, entry.key)
                    self.found[reference.identity] = Recorded(reference, entry.uid)
                    recorded.add(entry.uid)
        seen.clear()
        seen.update(recorded)

    def _knows(self, reference: Reference) -> bool:
        return reference.identity in self.record.entries or reference.identity in self.found

    def _add(self, found: Iterable[Found]) -> None:
        self.found |= {f.reference.identity: Recorded(f.reference, f.uid) for f in found}


def kept_elsewhere(reference: Reference, name: SetName, home: str) -> AlreadyExists:
    message = (
        f'{reference} belongs to {name} whose record is in the namespace "{home}". If that is '
        f'this set, and not that of another installation, pass record_namespace="{home}"'
    )
    return AlreadyExists(printable(message), 409, "AlreadyExists")
