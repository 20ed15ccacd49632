"""Applies a set's members, without ever taking an object that is another's."""

import asyncio
from contextlib import suppress
from functools import partial

import msgspec

from controllerkit._text import printable
from controllerkit.apply.desired import Desired
from controllerkit.apply.engine import Applied, Postponed
from controllerkit.apply.ownership import SET_LABEL, other_controller, wrote_child
from controllerkit.apply.sets.access import Access
from controllerkit.apply.sets.borrowing import (
    BORROWABLE,
    NAMESPACE,
    labels_of_borrower,
    needed_change,
    set_labels,
)
from controllerkit.apply.sets.marks import (
    BORROWED_BY,
    RECORD_NAMESPACE,
    fetch_marker,
    record_namespace_of,
)
from controllerkit.apply.sets.members import Member, Members
from controllerkit.apply.sets.phases import Failures, Phase, in_phases
from controllerkit.apply.sets.record import Recorded
from controllerkit.apply.sets.recovery import Recovery, kept_elsewhere
from controllerkit.apply.sets.set_result import Identity, group_kind
from controllerkit.apply.target import ATTEMPTS, entry_of, is_same, pauses, read, read_once_gone
from controllerkit.client import ApiResource, Client
from controllerkit.errors import (
    AlreadyExists,
    ApiError,
    Conflict,
    Error,
    Invalid,
    KindNotServed,
    NotFound,
)
from controllerkit.objects import GVK, Key, readiness
from controllerkit.watch import Entry

_SERVED_WITHIN = 30.0
# The server gives no sign of when it starts to use a CRD's new schema, so a refused object of that
# kind is retried for this long.
_SCHEMA_WITHIN = 3.0


class _OfAnotherSet(Exception):
    """Ends the apply of a Namespace or a CRD, which is to be borrowed instead."""

    def __init__(self, live: Entry) -> None:
        self.live = live


class Sender:
    """The applies of one call. `applied` has the results, and `postponed` those that must wait.

    `owner_uid` is the reconciled object's.
    """

    def __init__(
        self,
        client: Client,
        access: Access,
        recovery: Recovery,
        members: Members,
        owner_uid: str | None,
        *,
        adopt: bool,
        dry_run: bool,
    ) -> None:
        self.applied: dict[Identity, Applied] = {}
        self.postponed: list[Postponed] = []
        # Whether an object had the set's label already, which the record did not know of.
        self.met_unrecorded = False
        self._client = client
        self._access = access
        self._name = recovery.name
        self._members = members
        self._known = recovery.entries  # The set's objects before this call.
        self._record_namespace = recovery.record.namespace
        self._owner_uid = owner_uid
        self._adopt = adopt
        self._dry_run = dry_run
        self._borrowed: set[Identity] = set()
        self._served: dict[GVK, ApiResource | Error] = {}
        self._retry_until: dict[GVK, float] = {}

    def held(self) -> list[Recorded]:
        """The objects that were applied, as the record lists them. A borrowed one has no UID."""
        return [
            Recorded(member.reference, "" if at in self._borrowed else self.applied[at].entry.uid)
            for member in self._members.known
            if (at := member.reference.identity) in self.applied
        ]

    async def send_all(self, failures: Failures) -> None:
        for reference, error in self._members.unserved:
            failures.add(reference, error)
        pending = (m for m in self._members.known if m.reference.identity not in self.applied)
        for phase, members in in_phases(pending).items():
            if phase is Phase.CUSTOM and not self._dry_run:
                one_of_each = {member.gvk: member for member in members}
                await failures.attempt(list(one_of_each.values()), self._await_kind)
            await failures.attempt(members, self.send)

    async def send(self, member: Member) -> None:
        try:
            self.applied[member.reference.identity] = await self._apply(member)
        except Postponed as postponed:
            self.postponed.append(postponed)
        except (KindNotServed, NotFound):
            if not (self._dry_run and self._depends_on_dry_run_object(member)):
                raise
            body = msgspec.json.encode(member.desired(member.resource).body)
            identity, entry = member.reference.identity, entry_of(body, self._name.field_manager)
            new_version = identity in self._known and not member.served
            self.applied[identity] = Applied("changed" if new_version else "created", entry)

    async def _apply(self, member: Member) -> Applied:
        resource = self._served.get(member.gvk, member.resource if member.served else None)
        if not isinstance(resource, ApiResource):
            raise resource or KindNotServed(f'the CRD for "{member.gvk}" was not applied')
        applied = await self._apply_or_borrow(member, resource)
        if applied.entry.terminating:
            await self._until_gone(member, resource, applied.entry)
            applied = await self._apply_or_borrow(member, resource)
        identity = member.reference.identity
        if applied.action == "unchanged" and identity not in self._borrowed:
            self.met_unrecorded |= self._recorded_uid(member) != applied.entry.uid
        return applied

    async def _apply_or_borrow(self, member: Member, resource: ApiResource) -> Applied:
        identity, key = member.reference.identity, member.reference.key
        check, conflicts = partial(self._check, member, resource), 0
        self._borrowed.discard(identity)
        while True:
            live = await self._access.get(resource, key, expected=identity in self._known)
            desired = self._desired(member, resource, live)
            try:
                return await self._access.apply(desired, live, check, self._dry_run)
            except _OfAnotherSet as other:
                try:
                    return await self._borrow(member, desired, other.live)
                except (Conflict, NotFound):
                    if (conflicts := conflicts + 1) == ATTEMPTS:
                        raise
            except (ApiError, KindNotServed) as error:
                by_schema = not isinstance(error, ApiError) or error.status in (400, 422, 500)
                if not by_schema or _now() >= self._retry_until.get(member.gvk, 0):
                    raise
            await asyncio.sleep(0.25)

    def _desired(self, member: Member, resource: ApiResource, live: Entry | None) -> Desired:
        manager = self._name.field_manager
        name = None if live is None else self._name.on(live)
        former = () if name is None or name.field_manager == manager else (name.field_manager,)
        annotate = self._name.may_have_twins
        if annotate and live is not None and name is self._name:
            # What an earlier release made is not written to just for the annotation.
            annotate = RECORD_NAMESPACE.encode() in live.managed.get((manager, "Apply"), b"")
        return member.desired(resource, self._record_namespace if annotate else "", former)

    def _recorded_uid(self, member: Member) -> str:
        return found.uid if (found := self._known.get(member.reference.identity)) else ""

    async def _check(self, member: Member, resource: ApiResource, live: Entry | None) -> None:
        """Raise `AlreadyExists` if the live object is not ours to overwrite."""
        if live is None:
            return
        name, is_recorded = self._name, self._recorded_uid(member) == live.uid
        may_borrow = group_kind(member.gvk) in BORROWABLE
        borrows = may_borrow and bool(labels_of_borrower(name, self._record_namespace, live))
        if await name.marks(self._client, resource, live):
            if is_recorded or (home := record_namespace_of(live)) in (None, self._record_namespace):
                self.met_unrecorded |= not is_recorded
                return
            raise (
                _OfAnotherSet(live)
                if may_borrow
                else kept_elsewhere(member.reference, name, str(home))
            )
        if (mark := live.labels.get(SET_LABEL)) is not None:
            if borrows and not member.take_over:
                raise _OfAnotherSet(live)
            manager = await fetch_marker(self._client, resource, live)
            # Naming another field manager in `take_over` is how a renamed controller gets its sets.
            if manager and (manager not in member.take_over or manager == name.field_manager):
                if may_borrow:
                    raise _OfAnotherSet(live)
                advice = f'adopt=True and take_over=["{manager}"]'
                if manager == name.field_manager:
                    advice = f"adopt=True once its label {SET_LABEL} is removed"
                cause = f'belongs to another set ({mark}, applied by "{manager}")'
                raise _taken(f"{cause}; to move it here, pass {advice}")
        # An edit can remove our mark, as `kubectl replace` does. That is drift like any other.
        # And what this set borrowed becomes its own when the other set has released it.
        if (is_recorded and (name.field_manager, "Apply") in live.managed) or borrows:
            return
        # The reconciled object's child may move into its set, if it is this controller's.
        owner_uid = self._owner_uid
        if not (owner_uid and wrote_child(live, name.field_manager, owner_uid, "Apply")):
            owner_uid = member.controller_uid
        if (controller := other_controller(live, owner_uid)) is not None:
            raise _taken(f"belongs to {controller}; not even adopt=True takes a controller's child")
        if not self._adopt:
            raise _taken("is not in this set; pass adopt=True to take it over")

    async def _borrow(self, member: Member, desired: Desired, live: Entry) -> Applied:
        if (path := needed_change(desired, live)) is not None and not live.terminating:
            raise _taken(
                f"belongs to another set ({live.labels[SET_LABEL]}); both may list it only if "
                f"this one needs no change, and it would change {path}"
            )
        home, label = self._record_namespace, BORROWED_BY + self._name.id
        if live.labels.get(label) != home and not live.terminating:
            labels = dict.fromkeys(labels_of_borrower(self._name, home, live)) | {label: home}
            reply = await set_labels(self._client, desired.resource, live, labels, self._dry_run)
            live = entry_of(reply, self._name.field_manager)
        self._borrowed.add(member.reference.identity)
        return Applied("unchanged", live)

    async def _until_gone(self, member: Member, resource: ApiResource, live: Entry) -> None:
        """An object that is being deleted accepts an apply, and then vanishes all the same."""
        patience = 0 if self._dry_run else self._access.patience
        if patience and not is_same(
            live, await read_once_gone(self._client, resource, live, patience)
        ):
            return
        held = f" (finalizers: {', '.join(live.finalizers)})" if live.finalizers else ""
        message = f"{member} is being deleted{held}, and can be created again once it has gone"
        raise Postponed("Terminating", printable(message), 30, None)

    async def _await_kind(self, member: Member) -> None:
        """Wait until the server serves the member's kind as the set's CRD for it says."""
        gvk, definition = member.gvk, self._members.definitions.get(group_kind(member.gvk))
        if definition is None or not (applied := self.applied.get(definition.reference.identity)):
            return
        if member.served and applied.action == "unchanged":
            return
        try:
            self._served[gvk] = await self._wait_until_served(gvk, definition)
        except Error as error:
            self._served[gvk] = error  # It is reported for each object of the kind.
        if applied.action == "changed":
            self._retry_until[gvk] = _now() + _SCHEMA_WITHIN

    async def _wait_until_served(self, gvk: GVK, definition: Member) -> ApiResource:
        for pause in pauses(_SERVED_WITHIN):
            entry = await read(self._client, definition.resource, definition.reference.key)
            state = readiness(entry and msgspec.json.decode(entry.data))
            if state.failed:
                raise Invalid(f"its CRD is refused: {state}", 422, state.reason)
            if entry is None or entry.terminating:
                raise KindNotServed(f"its CRD is not ready: {state}")
            if state:
                with suppress(KindNotServed):
                    return await self._client.resolve(gvk, refresh=True)
            await asyncio.sleep(pause)
        raise KindNotServed(f'"{gvk}" is not served {_SERVED_WITHIN:g} s after its CRD was applied')

    def _depends_on_dry_run_object(self, member: Member) -> bool:
        """Whether the member needs a Namespace or CRD that the dry run has not really created."""
        namespace = self.applied.get((*NAMESPACE, Key("", member.reference.key.namespace)))
        if namespace is not None and namespace.action == "created":
            return True
        definition = self._members.definitions.get(group_kind(member.gvk))
        defined = definition is not None and definition.reference.identity in self.applied
        return defined and not member.served


def _taken(cause: str) -> AlreadyExists:
    return AlreadyExists(printable(f"it already exists and {cause}"), 409, "AlreadyExists")


def _now() -> float:
    return asyncio.get_running_loop().time()
