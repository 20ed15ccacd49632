"""Makes one object what it should be, by forced server-side applies that converge.

- Nothing is sent if the object already is what it should be.
- Where it matters who owns the object or what it holds, a write is guarded by the version from
  which it was decided, and decided again if that was stale.
- Ownership of fields is changed, and an object is deleted, only after a dry run has shown that
  the apply will then succeed.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from typing import Any, Literal

import msgspec

from controllerkit._opaque import Opaque
from controllerkit.apply._desired import Desired
from controllerkit.apply._fields import Json, path_text, records_of
from controllerkit.apply._fights import describe_fight
from controllerkit.apply._initial import with_live_values
from controllerkit.apply._leftovers import Merge
from controllerkit.apply._memory import Memory
from controllerkit.apply._recreate import check_recreation
from controllerkit.apply._takeover import claimed, own_fields, taken_over
from controllerkit.apply._unchanged import looks_applied, state_digest
from controllerkit.client import Client, Write, split_members
from controllerkit.errors import ApiError, Conflict, Invalid, NotFound, PermanentError, WaitTimeout
from controllerkit.objects import json_pointer
from controllerkit.watch import Entry, EntryMaker

Action = Literal["unchanged", "created", "changed", "recreated"]
Check = Callable[[Entry | None], Awaitable[None]]

_ATTEMPTS = 8
# When an object is refused only for its size, the fields of others are their data, not left-overs.
_ABOUT_SIZE = ("FieldValueTooLong", "FieldValueTooMany")
_decode = msgspec.json.decode


class Applied(Opaque):
    """What an apply did, or in a dry run would do. `entry` is the object as stored."""

    action: Action
    entry: Entry
    # Paths of the left-over fields that had to go for the apply to be valid.
    removed: tuple[str, ...] = ()


class Postponed(WaitTimeout):
    """The apply cannot be finished now. Repeat it when the object changes, or in `after` seconds.

    `reason` is `"Recreating"` or `"Contested"`. `live` is the object, if it can serve meanwhile:
    it has had this very apply, and only a correction waits. `is_news` is true the first time that
    a fight is reported.
    """

    def __init__(
        self, reason: str, message: str, after: float, live: Entry | None, is_news: bool = False
    ) -> None:
        super().__init__(message)
        self.reason, self.after, self.live, self.is_news = reason, after, live, is_news


async def apply(
    client: Client,
    desired: Desired,
    live: Entry | None,
    *,
    check: Check | None = None,
    memory: Memory | None = None,
    writer: Hashable = None,
    dry_run: bool = False,
    patience: float = 60,
) -> Applied:
    """Apply under the client's field manager. `live` is the object as last seen, and may be stale.

    `check(live)` is awaited before each write, with the state by which that write is guarded. It
    raises to refuse, and by returning vouches that the object is ours to change or to recreate.
    With a `memory`, idle applies are cheap and fights are slowed; `writer` tells apart those who
    share it. `patience` is how long to wait for an object to go, in order to create it again.
    """
    run = _Apply(client, desired, check, memory, writer, dry_run, patience)
    return await run.converge(live)


async def fetch(client: Client, desired: Desired) -> Entry | None:
    """Read the object from the server, in the form that `apply` takes."""
    data = await client.raw.get(desired.resource, desired.key)
    return None if data is None else entry_of(data, client.raw.field_manager)


def entry_of(data: bytes, manager: str) -> Entry:
    """An object that the server sent, as an entry that knows this field manager's fields."""
    return EntryMaker(field_manager=manager, compress=False).make(split_members(data))


class _Apply:
    """One call of `apply`."""

    def __init__(
        self,
        client: Client,
        desired: Desired,
        check: Check | None,
        memory: Memory | None,
        writer: Hashable,
        dry_run: bool,
        patience: float,
    ) -> None:
        self._client = client
        self._manager = client.raw.field_manager
        self._desired = desired
        self._check = check
        self._memory = memory
        self._writer = writer
        self._dry_run = dry_run
        self._patience = patience
        self._guarded = bool(desired.initial or check or desired.take_over or desired.recreate)
        # The object that was deleted to make room for this one.
        self._replaced = None if memory is None else memory.replaced_by(desired)

    async def converge(self, live: Entry | None) -> Applied:
        attempts = 0
        while live is None or not self._is_current(live):
            if self._check is not None:
                await self._check(live)
            await self._avoid_fight(live)
            try:
                return self._note(live, await self._attempt(live))
            except (Conflict, Invalid, NotFound) as error:
                seen, (live, whole) = live, await self._read()
                attempts += 1
                if _state(seen) != _state(live):
                    # Our view was stale. A successor of the same name gives Invalid, for its UID.
                    if attempts >= _ATTEMPTS:
                        raise
                    continue
                if live is None or whole is None or error.status != 422:
                    raise
                refusal = error
            try:
                if (repaired := await self._repair(live, whole)) is not None:
                    return self._note(live, repaired)
                await self._delete(live, whole, refusal)
            except Conflict:
                if attempts >= _ATTEMPTS:
                    raise
                live, _ = await self._read()
                continue
            if self._dry_run:
                return Applied("recreated", live)
            live = await self._until_gone(live)
        return Applied("unchanged", live)

    def _is_current(self, live: Entry) -> bool:
        if self._memory is None:
            return looks_applied(self._desired, live, self._manager)
        return self._memory.is_current(self._desired, live)

    def _body(self, stored: Json, owned: Json | None) -> Json:
        desired = self._desired
        if not desired.initial:
            return desired.body
        return with_live_values(desired.body, desired.initial, stored, owned or None)

    def _first_body(self, replaced: Json | None) -> Json:
        desired = self._desired
        if replaced is None or not desired.initial:
            return desired.body
        return with_live_values(desired.body, desired.initial, replaced, {})

    def _note(self, old: Entry | None, result: Applied) -> Applied:
        if (memory := self._memory) is not None and not self._dry_run:
            desired = self._desired
            memory.note_applied(desired, result.entry)
            if result.action != "unchanged":
                memory.fights.wrote(desired, self._writer, old, result.entry)
        return result

    async def _avoid_fight(self, live: Entry | None) -> None:
        if self._memory is None or self._dry_run:
            return
        fights, desired = self._memory.fights, self._desired
        if pause := fights.pause(desired, self._writer):
            cause = "another writer keeps changing it"
            if is_news := fights.first_report(desired.key):
                with suppress(ApiError):
                    _, whole = await self._read()
                    body = self._body(whole, None) if whole else desired.body
                    cause = describe_fight(body, whole, self._manager)
            message = f"applies of {desired} are slowed down: {cause}"
            is_repeat = fights.has_sent(desired, self._writer)
            raise Postponed("Contested", message, pause, live if is_repeat else None, is_news)

    async def _attempt(self, live: Entry | None) -> Applied:
        desired = self._desired
        if live is None:
            # No object has the version 1, so with this guard the apply can only create.
            guard = {"resourceVersion": "1"} if self._guarded else {}
            entry = await self._send(self._first_body(self._replaced), guard)
            return Applied("created" if self._replaced is None else "recreated", entry)
        fields = live.managed.get((self._manager, "Apply"))
        # A cache knows the managers only of objects that we have written.
        to_take = any(fields is None or name in live.managers for name in desired.take_over)
        if to_take and (result := await self._take_over(live)) is not None:
            return result
        body = desired.body
        if desired.initial:
            body = self._body(_decode(live.data), _decode(fields) if fields else None)
        entry = await self._send(body, _guard(live) if self._guarded else {})
        # An object without managers gets one, "before-first-apply", from its first apply.
        unseen = set(entry.managers).difference(live.managers).intersection(desired.take_over)
        if unseen and not self._dry_run and (result := await self._take_over(entry)) is not None:
            return result
        if entry.generation != live.generation:
            return Applied("changed", entry)
        # The version cannot show a change: a dry run keeps it, and a status write raises it.
        before, after = (state_digest(desired, each, self._manager) for each in (live, entry))
        return Applied("unchanged" if before == after else "changed", entry)

    async def _take_over(self, live: Entry) -> Applied | None:
        desired = self._desired
        fresh, whole = await self._read()
        if whole is None or _state(fresh) != _state(live):
            raise Conflict(f"{desired} changed while its fields were taken over", 409, "Conflict")
        taken = taken_over(whole, desired.body, self._manager, desired.take_over)
        if taken is whole:
            return None
        body = self._body(whole, own_fields(taken, self._manager))
        merged = Merge(body, taken, self._manager, desired.initial).without([])
        trial = await self._try(whole, merged)  # This raises if the result would be invalid.
        if self._dry_run:
            return Applied("changed", trial)
        return Applied("changed", await self._send_as_owner(whole, taken, body))

    async def _repair(self, live: Entry, whole: Json) -> Applied | None:
        desired = self._desired
        taken = taken_over(whole, desired.body, self._manager, desired.take_over)
        body = self._body(whole, own_fields(taken, self._manager))
        merge = Merge(body, taken, self._manager, desired.initial)

        async def validate(merged: Json) -> list[str] | None:
            try:
                await self._try(whole, merged)
            except ApiError as error:
                if error.status not in (400, 403, 422):
                    raise
                causes = error.details.get("causes") or ()
                causes = [each for each in causes if each.get("reason") not in _ABOUT_SIZE]
                return [str(each["field"]) for each in causes if each.get("field")]
            return None

        if not (leftovers := await merge.leftovers(validate)):
            return None
        removed = tuple(map(path_text, leftovers))
        if self._dry_run:
            return Applied("changed", await self._try(whole, merge.without(leftovers)), removed)
        entry = await self._send_as_owner(whole, claimed(taken, self._manager, leftovers), body)
        return Applied("changed", entry, removed)

    async def _send_as_owner(self, whole: Json, taken: Json, body: Json) -> Entry:
        """Store the `managedFields` of `taken`, and apply. If that is refused, restore the old."""
        edited = await self._set_owners(whole, records_of(taken))
        try:
            return await self._send(body, _guard(entry_of(edited, self._manager)))
        except ApiError:
            await self._restore_owners(whole, _decode(edited))
            raise

    async def _restore_owners(self, whole: Json, edited: Json) -> None:
        for _ in range(_ATTEMPTS):
            _, now = await self._read()
            if now is None or now["metadata"]["uid"] != whole["metadata"]["uid"]:
                return
            # What others have written since then stays theirs.
            newer = {
                _name(each): each for each in records_of(now) if each not in records_of(edited)
            }
            records = {_name(each): each for each in records_of(whole)} | newer
            with suppress(Conflict):
                await self._set_owners(now, list(records.values()))
                return

    async def _set_owners(self, whole: Json, records: list[Json]) -> bytes:
        version = whole["metadata"]["resourceVersion"]
        # An empty list would be ignored; one empty entry clears it.
        patch = {"metadata": {"resourceVersion": version, "managedFields": records or [{}]}}
        desired = self._desired
        write = Write("patch", desired.resource, desired.key, patch, patch_type="merge")
        return await self._client.raw.write(write)

    async def _delete(self, live: Entry, whole: Json, refusal: ApiError) -> None:
        """Start the deletion of an object that refuses the change, or raise why not."""
        desired, managers = self._desired, {self._manager, *self._desired.take_over}
        if desired.recreate is None:
            raise refusal
        if not live.terminating:
            await check_recreation(self._client, desired, self._first_body(whole), whole)
            if self._check is None and managers.isdisjoint(live.managers):
                raise PermanentError(f"{refusal}; it is not recreated, as we never applied it")
            await self._client.delete(
                desired.resource.gvk,
                desired.key,
                uid=live.uid,
                resource_version=live.version,
                propagation=desired.recreate,
                dry_run=self._dry_run,
            )
        self._replaced = _decode(live.data)
        if self._memory is not None and not self._dry_run:
            self._memory.replaced[desired.key] = self._replaced

    async def _until_gone(self, old: Entry) -> Entry | None:
        """Wait until `old` is gone, and return the object that then has its name, if any.

        This polls, which needs only the `get` permission. The wait is usually short.
        """
        now = asyncio.get_running_loop().time
        end, pause = now() + self._patience, 0.02
        while (live := (await self._read())[0]) is not None and live.uid == old.uid:
            if now() >= end:
                held = f" (finalizers: {', '.join(live.finalizers)})" if live.finalizers else ""
                message = f"{self._desired} is being deleted, to be created again{held}"
                raise Postponed("Recreating", message, 30, None)
            await asyncio.sleep(min(pause, end - now()))
            pause = min(pause * 2, 1)
        return live

    async def _read(self) -> tuple[Entry | None, Json | None]:
        """The object as an entry, and whole, with its `managedFields`."""
        data = await self._client.raw.get(self._desired.resource, self._desired.key)
        return (None, None) if data is None else (entry_of(data, self._manager), _decode(data))

    async def _send(self, body: Json, guard: dict[str, str]) -> Entry:
        desired, guarded = self._desired, body | {"metadata": body["metadata"] | guard}
        write = Write(
            "apply", desired.resource, desired.key, guarded, force=True, dry_run=self._dry_run
        )
        return entry_of(await self._client.raw.write(write), self._manager)

    async def _try(self, whole: Json, merged: Json) -> Entry:
        """Have the server validate `merged` as the next state of `whole`, in a dry run.

        It is sent as a JSON patch, since an operator that applies may lack the `update` permission.
        """
        parts = {(name,): merged.get(name) for name in whole | merged if name != "metadata"}
        marks = {("metadata", n): merged["metadata"].get(n) for n in ("labels", "annotations")}
        steps = [
            {"op": "add", "path": json_pointer(path), "value": value}
            for path, value in [*parts.items(), *marks.items()]
        ]
        desired = self._desired
        write = Write("patch", desired.resource, desired.key, steps, None, "json", dry_run=True)
        return entry_of(await self._client.raw.write(write), self._manager)


def _state(entry: Entry | None) -> tuple[str, str] | None:
    return None if entry is None else (entry.uid, entry.version)


def _guard(live: Entry) -> dict[str, str]:
    """The UID keeps a deleted object from being made again; the version guards all else."""
    return {"uid": live.uid, "resourceVersion": live.version}


def _name(record: Json) -> tuple[Any, ...]:
    """What tells the entries of `managedFields` apart."""
    return tuple(record.get(name) for name in ("manager", "operation", "apiVersion", "subresource"))
