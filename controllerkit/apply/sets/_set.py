"""The steps of a set's apply: check, record ahead, send, prune, and record what is left."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from controllerkit._text import printable
from controllerkit.apply._desired import BadArgument, checked_names
from controllerkit.apply.sets._access import Access
from controllerkit.apply.sets._marks import SetName
from controllerkit.apply.sets._members import NAMESPACE, Members, members_of
from controllerkit.apply.sets._phases import Failures
from controllerkit.apply.sets._pruning import Pruner
from controllerkit.apply.sets._record import Entries, Record, Recorded
from controllerkit.apply.sets._result import Reference, SetResult
from controllerkit.apply.sets._sending import Sender
from controllerkit.client import Client
from controllerkit.errors import Forbidden, NotFound
from controllerkit.objects import Key, as_key

_MOST_NAMED = 5


class ObjectSet:
    """One named set in one cluster, for one call.

    `seen` has the UIDs that earlier calls knew to belong to this record. The call updates it.
    """

    def __init__(
        self, client: Client, access: Access, name: SetName, record_namespace: str, seen: set[str]
    ) -> None:
        self.result = SetResult()
        self._client = client
        self._access = access
        self._name = name
        self._seen = seen
        self._record_namespace = _checked("record_namespace", record_namespace)
        self._record = Record(client, access, name, record_namespace)

    async def apply(
        self,
        objects: Iterable[Any],
        namespace: str,
        *,
        adopt: bool,
        take_over: Iterable[str],
        dry_run: bool,
    ) -> SetResult:
        """Raises one error for all failures, or else `Postponed` if an object has to wait."""
        client, access, name, record = self._client, self._access, self._name, self._record
        namespace, take_over = (
            _checked("namespace", namespace),
            checked_names("take_over", take_over),
        )
        members = await members_of(client, name, objects, namespace, take_over)
        await record.load()
        sender = Sender(client, access, name, members, record, adopt=adopt, dry_run=dry_run)
        unrecorded = self._unrecorded()
        if not dry_run:
            await self._record_ahead(members, unrecorded, sender)

        failures = Failures(f"apply {name}")
        for reference, error in members.unserved:
            failures.add(reference, error)
        await sender.send_all(failures)
        staying = []
        for member in members.known:
            if (applied := sender.applied.get(member.reference.identity)) is not None:
                self.result._add(member.reference, applied.action, member.kind, applied.entry)
                staying.append(Recorded(member.reference, applied.entry.uid))
        if not dry_run:
            self._seen.update(each.uid for each in staying)

        pruner = Pruner(
            client,
            access,
            name,
            self.result,
            staying,
            record_namespace=self._record_namespace,
            dry_run=dry_run,
        )
        if not failures and not sender.postponed:
            known = unrecorded | record.entries
            leaving = [each for at, each in known.items() if at not in sender.applied]
            await pruner.prune(leaving, failures, wait_for_phases=False)
        if not dry_run:
            await record.update(staying, pruner.gone)
        failures.check()
        if sender.postponed:
            raise min(sender.postponed, key=lambda each: each.after)
        return self.result

    async def delete(self) -> str | None:
        """Remove as much as can go now. Returns what is still waited for, or `None` when done."""
        record, failures = self._record, Failures(f"delete {self._name}")
        await record.load()
        if unrecorded := self._unrecorded():
            # Recording them lets another process finish. If the record went with its namespace,
            # it cannot be written again, and that must not stop the deletion.
            with suppress(Forbidden, NotFound):
                await record.add(each.reference for each in unrecorded.values())
            await record.load(live=True)
        leaving = list((unrecorded | record.entries).values())
        pruner = Pruner(self._client, self._access, self._name, self.result)
        await pruner.prune(leaving, failures, wait_for_phases=True)
        await record.update((), pruner.gone)
        failures.check()
        if not record.entries and pruner.gone.issuperset(leaving):
            return None
        going = sorted(
            f"{reference} (finalizers: {', '.join(live.finalizers) or 'none'})"
            for reference, live in pruner.terminating.items()
        )
        more = f" and {len(going) - _MOST_NAMED} more" if len(going) > _MOST_NAMED else ""
        named = ", ".join(going[:_MOST_NAMED]) or "its objects"
        return printable(f"{self._name} waits for the deletion of {named}{more}")

    def _unrecorded(self) -> Entries:
        """The cached members that the record has lost, because someone deleted or edited it.

        The label does not prove that: a set with the same ID and a record in another namespace,
        such as that of a second installation, marks its objects alike.
        """
        recorded = {each.uid for each in self._record.entries.values()}
        lost = self._seen - recorded
        found = {
            entry.uid: Reference(gvk, entry.key)
            for gvk, entry in (self._access.cached() if lost else ())
            if entry.uid in lost and self._name.marks(entry)
        }
        self._seen.clear()
        self._seen.update(recorded, found)
        return {
            each.identity: Recorded(each)
            for each in found.values()
            if each.identity not in self._record.entries
        }

    async def _record_ahead(self, members: Members, unrecorded: Entries, sender: Sender) -> None:
        references = [each.reference for each in unrecorded.values()]
        references += (member.reference for member in members.known)
        try:
            await self._record.add(references)
        except NotFound:
            # The record's namespace may be one that the set itself brings.
            namespace = (*NAMESPACE, Key("", self._record_namespace))
            own = [member for member in members.known if member.reference.identity == namespace]
            if not own:
                raise
            await sender.send(own[0])
            await self._record.add(references)


def _checked(keyword: str, namespace: str) -> str:
    try:
        if as_key("name", namespace).namespace:
            return namespace
        raise ValueError("it is empty")
    except (TypeError, ValueError) as error:
        raise BadArgument(f"{keyword} is wrong: {error}") from None
