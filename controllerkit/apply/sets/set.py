"""The steps of a set's apply: check, record ahead, send, prune, and record what is left."""

from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from controllerkit._text import abridged, printable
from controllerkit.apply.desired import BadArgument, checked_names
from controllerkit.apply.sets.access import Access
from controllerkit.apply.sets.borrowing import NAMESPACE
from controllerkit.apply.sets.marks import SetName
from controllerkit.apply.sets.members import Members, members_of
from controllerkit.apply.sets.phases import Failures
from controllerkit.apply.sets.pruner import Pruner
from controllerkit.apply.sets.record import Entries, Record, Recorded, another_namespace
from controllerkit.apply.sets.recovery import Caller, Recovery
from controllerkit.apply.sets.sending import Sender
from controllerkit.apply.sets.set_result import Identity, SetResult
from controllerkit.client import Client
from controllerkit.errors import Forbidden, NotFound
from controllerkit.objects import Key, as_key

_MOST_NAMED = 5


class ObjectSet:
    """One named set in one cluster, for one call."""

    def __init__(
        self, client: Client, access: Access, name: SetName, record_namespace: str, caller: Caller
    ) -> None:
        self.result = SetResult()
        self._client = client
        self._access = access
        self._name = name
        self._record_namespace = _checked("record_namespace", record_namespace)
        self._caller = caller

    async def apply(
        self,
        objects: Iterable[Any],
        namespace: str | None,
        default_namespace: str,
        *,
        adopt: bool,
        take_over: Iterable[str],
        dry_run: bool,
    ) -> SetResult:
        """Raises one error for all failures, or else `Postponed` if an object has to wait."""
        client, access, memory = self._client, self._access, self._caller.memory
        home = _checked("namespace", namespace or default_namespace)
        members = await members_of(
            client, self._name, objects, home, checked_names("take_over", take_over)
        )
        recovery = await self._open()
        await recovery.meet(members, home)
        name, record = recovery.name, recovery.record
        # A default that no object takes says nothing about the set.
        placed_in = home if namespace or members.take_default else ""
        check_namespace = partial(_check_namespace, name, placed_in, bool(namespace), members)
        if not record.notes.unplaced:
            check_namespace(recovery.namespace, recovery.entries)
        if not name.owner.startswith("ctx:"):
            _check_not_moved(name, members, recovery.entries)
        if self._caller.is_anonymous:
            listed = {each.reference.identity for each in members.known}
            _check_none_leaves(name, recovery.entries.keys() - listed)
        uid = self._caller.uid
        sender = Sender(client, access, recovery, members, uid, adopt=adopt, dry_run=dry_run)
        if not dry_run:
            memory.deleting = memory.deleted = False
            self._caller.search.note_change(name)
            recovery.note(placed_in, recovery.unknown)
            await self._record_ahead(members, recovery, sender)
            await recovery.delete_superseded()

        failures = Failures(f"apply {name}")
        await sender.send_all(failures)
        if sender.met_unrecorded and not recovery.searched:
            await recovery.search(exact=True)
            check_namespace("", recovery.found)
            if not dry_run:
                recovery.note(placed_in, recovery.unknown)
                await record.add(recovery.found.values())
        for member in members.known:
            if (applied := sender.applied.get(member.reference.identity)) is not None:
                self.result._add(member.reference, applied.action, member.kind, applied.entry)
        staying = sender.held()
        if not dry_run:
            memory.uids.update(each.uid for each in staying)
            record.note(unplaced=failures.are_refusals and _is_unplaced(placed_in, record, staying))

        pruner = Pruner(
            client, access, name, record.namespace, self.result, staying, dry_run=dry_run
        )
        if not failures and not sender.postponed:
            leaving = [each for at, each in recovery.entries.items() if at not in sender.applied]
            await pruner.prune(leaving, failures, wait_for_phases=False)
        if not dry_run:
            await record.update(staying, pruner.gone)
        failures.check()
        if sender.postponed:
            raise min(sender.postponed, key=lambda each: each.after)
        return self.result

    async def delete(self) -> str | None:
        """Remove as much as can go now. Returns what is still waited for, or `None` when done."""
        memory, failures = self._caller.memory, Failures(f"delete {self._name}")
        recovery = await self._open()
        if memory.deleted and not recovery.entries:
            return None
        # With a whole record the search is only a precaution, so it need not be complete.
        in_doubt = not recovery.entries or recovery.record.notes.partial
        if in_doubt or not memory.deleting:
            await recovery.search(exact=in_doubt)
            memory.deleting = True
        if self._caller.is_anonymous:
            _check_none_leaves(self._name, recovery.entries)
        record = recovery.record
        unknown = recovery.unknown if in_doubt else []
        if recovery.found or record.notes.partial != bool(unknown):
            # Recording them lets another process finish. If the record went with its namespace,
            # it cannot be written again, and that must not stop the deletion.
            recovery.note("", unknown)
            with suppress(Forbidden, NotFound):
                await record.add(recovery.found.values())
            await record.reload()
        if leaving := list(recovery.entries.values()):
            self._caller.search.note_change(self._name)
            memory.uids.update(each.uid for each in leaving)
        pruner = Pruner(self._client, self._access, recovery.name, record.namespace, self.result)
        await pruner.prune(leaving, failures, wait_for_phases=True)
        await record.update((), pruner.gone)
        if all(at in record.entries or it in pruner.gone for at, it in recovery.entries.items()):
            await recovery.delete_superseded()
        for error in unknown:
            failures.add("it has no record, or an incomplete one, and a search failed", error)
        failures.check()
        if not record.entries and pruner.gone.issuperset(leaving):
            memory.deleted = True
            return None
        going = sorted(
            f"{reference} (finalizers: {', '.join(live.finalizers) or 'none'})"
            for reference, live in pruner.terminating.items()
        )
        named = ", ".join(abridged(going, _MOST_NAMED)) or "its objects"
        return printable(f"{self._name} waits for the deletion of {named}")

    async def _open(self) -> Recovery:
        name, home = self._name, self._record_namespace
        return await Recovery.open(self._client, self._access, name, home, self._caller)

    async def _record_ahead(self, members: Members, recovery: Recovery, sender: Sender) -> None:
        record = recovery.record
        ahead = [*(Recorded(m.reference) for m in members.known), *recovery.found.values()]
        try:
            await record.add(ahead)
        except NotFound:
            # The record's namespace may be one that the set itself brings.
            namespace = (*NAMESPACE, Key("", record.namespace))
            own = [member for member in members.known if member.reference.identity == namespace]
            if not own:
                raise
            await sender.send(own[0])
            await record.add(ahead)


def _check_namespace(
    name: SetName, new: str, is_given: bool, members: Members, old: str, known: Entries
) -> None:
    """Refuse another `namespace=`, which would prune all that the set has in the `old` one.

    A record that was lost, or that an earlier release wrote, does not say which that is. It was
    another if the set has nothing in the `new` one, and moves an object there or keeps none.
    """
    if new and not old:
        placed = [at for at in known if at[2].namespace]
        if all(key.namespace != new for *_, key in placed):
            listed = {member.reference.identity for member in members.known}
            left = [at for at in placed if at not in listed]
            moved = [at for at in left if (*at[:2], Key(new, at[2].name)) in listed]
            if suspects := moved or (left if is_given and left == placed else []):
                [(old, _)] = Counter(key.namespace for *_, key in suspects).most_common(1)
    if new and old not in ("", new):
        raise another_namespace(name, old, new)


def _check_none_leaves(name: SetName, leaving: Collection[Identity]) -> None:
    """With neither a name nor a finalizer, nothing tells an operator's set from another's."""
    if leaving:
        raise BadArgument(
            f"deleting objects of {name} needs a name that tells this operator from another: give "
            'the Manager name="my-operator", or name="controllerkit" to keep its field manager'
        )


def _check_not_moved(name: SetName, members: Members, known: Entries) -> None:
    """Refuse a script's manifests that were rendered for other namespaces than all of the set's.

    A controller has one set for each key, so there such a move is what its object asks for.
    """
    old = {at for at, each in known.items() if at[2].namespace and each.uid}
    new = {at for member in members.known if (at := member.reference.identity)[2].namespace}
    if {key.namespace for *_, key in old}.isdisjoint(key.namespace for *_, key in new):
        homes = {(*at[:2], at[2].name): at[2].namespace for at in sorted(old)}
        for group, kind, key in sorted(new):
            if (home := homes.get((group, kind, key.name))) is not None:
                raise another_namespace(name, home, key.namespace)


def _is_unplaced(namespace: str, record: Record, staying: list[Recorded]) -> bool:
    """Whether the set has tried to put objects in this namespace, and has never succeeded."""
    everything = (*record.entries.values(), *staying)
    there = [each for each in everything if each.reference.key.namespace == namespace]
    return bool(namespace and there) and not any(each.uid for each in there)


def _checked(keyword: str, namespace: str) -> str:
    try:
        if as_key("name", namespace).namespace:
            return namespace
        raise ValueError("it is empty")
    except (TypeError, ValueError) as error:
        raise BadArgument(f"{keyword} is wrong: {error}") from None
