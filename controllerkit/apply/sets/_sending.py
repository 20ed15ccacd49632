"""Applies a set's members, without ever taking an object that is another's."""

import asyncio
from contextlib import suppress
from functools import partial

import msgspec

from controllerkit._text import printable
from controllerkit.apply._engine import Applied, Postponed, entry_of
from controllerkit.apply._readiness import readiness
from controllerkit.apply.sets._access import Access, read
from controllerkit.apply.sets._marks import SET_LABEL, SetName, marked_by
from controllerkit.apply.sets._members import NAMESPACE, Member, Members
from controllerkit.apply.sets._phases import Failures, Phase, in_phases
from controllerkit.apply.sets._record import Record
from controllerkit.apply.sets._result import Identity, group_kind
from controllerkit.client import ApiResource, Client
from controllerkit.errors import AlreadyExists, ApiError, Error, Invalid, KindNotServed, NotFound
from controllerkit.objects import GVK, Key
from controllerkit.watch import Entry

_SERVED_WITHIN = 30.0
# The server gives no sign of when it starts to use a CRD's new schema, so a refused object of that
# kind is retried for this long.
_SCHEMA_WITHIN = 3.0


class Sender:
    """The applies of one call. `applied` has the results, and `postponed` those that must wait."""

    def __init__(
        self,
        client: Client,
        access: Access,
        name: SetName,
        members: Members,
        record: Record,
        *,
        adopt: bool,
        dry_run: bool,
    ) -> None:
        self.applied: dict[Identity, Applied] = {}
        self.postponed: list[Postponed] = []
        self._client = client
        self._access = access
        self._name = name
        self._members = members
        self._record = record
        self._adopt = adopt
        self._dry_run = dry_run
        self._expected = set(record.entries)
        self._served: dict[GVK, ApiResource | Error] = {}
        self._retry_until: dict[GVK, float] = {}

    async def send_all(self, failures: Failures) -> None:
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
            new_version = identity in self._expected and not member.served
            self.applied[identity] = Applied("changed" if new_version else "created", entry)

    async def _apply(self, member: Member) -> Applied:
        resource = self._served.get(member.gvk, member.resource if member.served else None)
        if not isinstance(resource, ApiResource):
            raise resource or KindNotServed(f'the CRD for "{member.gvk}" was not applied')
        desired, check = member.desired(resource), partial(self._check, member, resource)
        expected = member.reference.identity in self._expected
        while True:
            live = await self._access.get(resource, desired.key, expected=expected)
            try:
                return await self._access.apply(desired, live, check, self._dry_run)
            except (ApiError, KindNotServed) as error:
                by_schema = not isinstance(error, ApiError) or error.status in (400, 422, 500)
                if not by_schema or _now() >= self._retry_until.get(member.gvk, 0):
                    raise
            await asyncio.sleep(0.25)

    async def _check(self, member: Member, resource: ApiResource, live: Entry | None) -> None:
        """Raise `AlreadyExists` if the live object is not ours to overwrite."""
        if live is None or self._name.marks(live):
            return
        if (mark := live.labels.get(SET_LABEL)) is not None:
            data = await self._client.raw.get(resource, live.key)
            manager = None if data is None else marked_by(msgspec.json.decode(data))
            # Naming another field manager in `take_over` is how a renamed controller gets its sets.
            if manager and (manager not in member.take_over or manager == self._name.field_manager):
                cause = f'belongs to another set ({mark}, applied by "{manager}")'
                raise AlreadyExists(
                    printable(f"it already exists and {cause}"), 409, "AlreadyExists"
                )
        # An edit can remove our mark, as `kubectl replace` does. That is drift like any other.
        recorded = self._record.entries.get(member.reference.identity)
        applied_here = (self._name.field_manager, "Apply") in live.managed
        if not (self._adopt or (applied_here and recorded and recorded.uid == live.uid)):
            message = "it already exists and is not in this set; pass adopt=True to take it over"
            raise AlreadyExists(message, 409, "AlreadyExists")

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
        end, pause = _now() + _SERVED_WITHIN, 0.02
        while _now() < end:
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
            pause = min(pause * 2, 0.5)
        raise KindNotServed(f'"{gvk}" is not served {_SERVED_WITHIN:g} s after its CRD was applied')

    def _depends_on_dry_run_object(self, member: Member) -> bool:
        """Whether the member needs a Namespace or CRD that the dry run has not really created."""
        namespace = self.applied.get((*NAMESPACE, Key("", member.reference.key.namespace)))
        if namespace is not None and namespace.action == "created":
            return True
        definition = self._members.definitions.get(group_kind(member.gvk))
        defined = definition is not None and definition.reference.identity in self.applied
        return defined and not member.served


def _now() -> float:
    return asyncio.get_running_loop().time()
