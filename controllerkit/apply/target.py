"""The requests that an apply makes for one object: reads, applies, trials and edits of owners."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from controllerkit._backoff import Backoff
from controllerkit._json import Json
from controllerkit.apply.desired import Desired
from controllerkit.apply.field_sets import records_of
from controllerkit.client import ApiResource, Client, Write, split_members
from controllerkit.errors import ApiError, Conflict
from controllerkit.migration import moved_entries
from controllerkit.objects import Key, json_pointer
from controllerkit.watch import Entry, EntryMaker

ATTEMPTS = 8
# When an object is refused only for its size, the fields of others are their data, not left-overs.
_ABOUT_SIZE = ("FieldValueTooLong", "FieldValueTooMany")
_POLLING = Backoff(0.02, 0.5)
_decode = msgspec.json.decode


def entry_of(data: bytes, manager: str) -> Entry:
    """An object that the server sent, as an entry that knows this field manager's fields."""
    return EntryMaker(field_manager=manager, compress=False).make(split_members(data))


async def read(client: Client, resource: ApiResource, key: Key) -> Entry | None:
    """The object as the server has it now."""
    data = await client.raw.get(resource, key)
    return None if data is None else entry_of(data, client.raw.field_manager)


def pauses(patience: float) -> Iterator[float]:
    """Growing pauses, for as long as `patience` lasts."""
    now = asyncio.get_running_loop().time
    end = now() + patience
    for pause in _POLLING:
        if now() >= end:
            return
        yield min(pause, end - now())


async def read_once_gone(
    client: Client, resource: ApiResource, old: Entry, patience: float
) -> Entry | None:
    """The object with the name of `old` once that has gone, or else when `patience` ends.

    This polls, which needs only the `get` permission. The wait is usually short.
    """
    for pause in pauses(patience):
        if not is_same(old, live := await read(client, resource, old.key)):
            return live
        await asyncio.sleep(pause)
    return await read(client, resource, old.key)


def is_same(entry: Entry, other: Entry | None) -> bool:
    return other is not None and other.uid == entry.uid


class Target:
    """The object on the server that `desired` describes. With `dry_run`, applies store nothing."""

    def __init__(self, client: Client, desired: Desired, dry_run: bool = False) -> None:
        self._client = client
        self._manager = client.raw.field_manager
        self._desired = desired
        self._dry_run = dry_run

    async def read_again(self, live: Entry) -> Json:
        """The whole object in the state of `live`. If that is stale, the apply is decided anew."""
        fresh, whole = await self.read()
        if whole is None or state_of(fresh) != state_of(live):
            raise Conflict(f"{self._desired} changed while it was applied", 409, "Conflict")
        return whole

    async def read(self) -> tuple[Entry | None, Json | None]:
        """The object as an entry, and whole, with its `managedFields`."""
        data = await self._client.raw.get(self._desired.resource, self._desired.key)
        return (None, None) if data is None else (entry_of(data, self._manager), _decode(data))

    async def patch_fields(self, body: Json, guard: dict[str, str], *, force: bool = True) -> Entry:
        desired, guarded = self._desired, body | {"metadata": body["metadata"] | guard}
        write = Write(
            "apply",
            desired.resource,
            desired.key,
            guarded,
            source=desired.obj,
            force=force,
            dry_run=self._dry_run,
            initial=desired.initial,
        )
        return entry_of(await self._client.raw.write(write), self._manager)

    async def try_out(self, whole: Json, merged: Json) -> Entry:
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

    async def refused_fields(self, whole: Json, merged: Json) -> list[str] | None:
        try:
            await self.try_out(whole, merged)
        except ApiError as error:
            if error.status not in (400, 403, 422):
                raise
            causes = error.details.get("causes") or ()
            causes = [each for each in causes if each.get("reason") not in _ABOUT_SIZE]
            return [str(each["field"]) for each in causes if each.get("field")]
        return None

    async def move_owners(self, whole: Json, refusal: ApiError) -> Entry | None:
        """An apply fails while any manager's fields are recorded in a version that was dropped."""
        if self._dry_run or (records := moved_entries(whole)) is None:
            raise refusal
        with suppress(Conflict):
            await self._set_owners(whole, records)
        return (await self.read())[0]

    async def empty(self, whole: Json, paths: list[tuple[str, ...]]) -> Entry | None:
        """Make these maps empty by a patch, since an apply cannot."""
        values: dict[tuple[str, ...], Any] = {path: {} for path in paths}
        values["metadata", "resourceVersion"] = whole["metadata"]["resourceVersion"]
        steps = [
            {"op": "replace", "path": json_pointer(path), "value": value}
            for path, value in values.items()
        ]
        desired = self._desired
        with suppress(Conflict):
            write = Write("patch", desired.resource, desired.key, steps, patch_type="json")
            await self._client.raw.write(write)
        return (await self.read())[0]

    async def apply_as_owner(self, whole: Json, taken: Json, body: Json) -> Entry:
        """Store the `managedFields` of `taken`, and apply. If that is refused, restore the old."""
        edited = await self._set_owners(whole, records_of(taken))
        try:
            return await self.patch_fields(body, guard_of(entry_of(edited, self._manager)))
        except ApiError:
            await self._restore_owners(whole, _decode(edited))
            raise

    async def _restore_owners(self, whole: Json, edited: Json) -> None:
        for _ in range(ATTEMPTS):
            _, now = await self.read()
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


def emptied_maps(whole: Json, refusal: ApiError) -> list[tuple[str, ...]]:
    """The maps of a custom resource that the refused apply would have left without a member.

    The server turns such a map into null, and then finds that invalid (kubernetes#117447).
    Lists are not searched, since the refusal may count their items differently.
    """
    causes = refusal.details.get("causes") or ()
    causes = [each for each in causes if each.get("field") not in (None, "", "<nil>")]
    if not all(str(each.get("message")).startswith('Invalid value: "null"') for each in causes):
        return []
    fields = {each["field"] for each in causes}

    def find(value: Any, path: tuple[str, ...], text: str) -> Iterator[tuple[str, ...]]:
        if value and isinstance(value, dict) and text[1:] in fields:
            yield path
        elif isinstance(value, dict):
            for name, inner in value.items():
                yield from find(inner, (*path, name), f"{text}.{name}")

    return list(find(whole, (), "")) if fields else []


def state_of(entry: Entry | None) -> tuple[str, str] | None:
    return None if entry is None else (entry.uid, entry.version)


def guard_of(live: Entry) -> dict[str, str]:
    """The UID keeps a deleted object from being made again; the version guards all else."""
    return {"uid": live.uid, "resourceVersion": live.version}


def _name(record: Json) -> tuple[Any, ...]:
    """What tells the entries of `managedFields` apart."""
    return tuple(record.get(name) for name in ("manager", "operation", "apiVersion", "subresource"))
