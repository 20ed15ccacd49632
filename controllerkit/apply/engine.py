"""Makes one object what it should be, by forced server-side applies that converge.

- Nothing is sent if the object already is what it should be.
- A write is guarded by the version from which it was decided, and decided again if that was stale.
- Ownership of fields is changed, and an object is deleted, only after a dry run has shown that
  the apply will then succeed.
- What is a stranger's is neither overwritten, repaired nor recreated.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import msgspec

from controllerkit._json import Json
from controllerkit._opaque import Opaque
from controllerkit._text import printable
from controllerkit.apply.additions import with_list
from controllerkit.apply.desired import Desired, has_content
from controllerkit.apply.field_sets import path_text
from controllerkit.apply.fights import describe_fight
from controllerkit.apply.leftovers import Merge
from controllerkit.apply.memory import Memory
from controllerkit.apply.ownership import (
    Claim,
    conflicts_with_others,
    is_a_strangers,
    unseen_conflicts,
)
from controllerkit.apply.recreate import check_recreation, revision
from controllerkit.apply.takeover import claimed, own_fields, taken_over
from controllerkit.apply.target import (
    ATTEMPTS,
    Target,
    emptied_maps,
    guard_of,
    pauses,
    read_once_gone,
    state_of,
)
from controllerkit.apply.unchanged import looks_applied, state_digest
from controllerkit.client import Client
from controllerkit.errors import (
    ApiError,
    Conflict,
    FieldConflict,
    Forbidden,
    Invalid,
    NotFound,
    PermanentError,
    WaitTimeout,
)
from controllerkit.watch import Entry

Action = Literal["unchanged", "created", "changed", "recreated"]
Check = Callable[[Entry | None], Awaitable[None]]

# No object has the version 1, so with this guard an apply can only create.
_ONLY_CREATE = {"resourceVersion": "1"}
_DROPPED_VERSION = "request to convert CR to an invalid group/version"
_NO_CLAIM = Claim()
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


def apply(
    client: Client,
    desired: Desired,
    live: Entry | None,
    *,
    check: Check | None = None,
    claim: Claim = _NO_CLAIM,
    memory: Memory | None = None,
    writer: Hashable = None,
    dry_run: bool = False,
    patience: float = 60,
) -> Coroutine[Any, Any, Applied]:
    """Apply under the client's field manager. `live` is the object as last seen, and may be stale.

    `check(live)` is awaited before each write, with the state by which that write is guarded. It
    raises to refuse, and by returning vouches that the object is ours to change or to recreate.
    Without it, the object and the `claim` decide that.
    With a `memory`, idle applies are cheap and fights are slowed; `writer` tells apart those who
    share it. `patience` is how long to wait for an object to go, in order to create it again.
    """
    return _Apply(client, desired, check, claim, memory, writer, dry_run, patience).converge(live)


class _Apply:
    """One call of `apply`."""

    def __init__(
        self,
        client: Client,
        desired: Desired,
        check: Check | None,
        claim: Claim,
        memory: Memory | None,
        writer: Hashable,
        dry_run: bool,
        patience: float,
    ) -> None:
        self._client = client
        self._manager = client.raw.field_manager
        self._desired = desired
        self._target = Target(client, desired, dry_run)
        self._check = check
        self._memory = memory
        self._writer = writer
        self._dry_run = dry_run
        self._patience = patience
        self._claim = claim if check is None else claim._replace(checked=True)
        # The object that was deleted to make room for this one.
        self._replaced = None if memory is None else memory.replaced_by(desired)

    async def converge(self, live: Entry | None) -> Applied:
        if live is None and self._claim.absent is not None:
            live, _ = await self._target.read()
        attempts = 0
        while live is None or not self._is_current(live):
            if live is None and self._claim.absent is not None:
                raise self._claim.absent()
            if self._check is not None:
                await self._check(live)
            self._desired.check_is_whole(live)
            await self._avoid_fight(live)
            try:
                if live is None and self._replaced is None:
                    created = await self._target.patch_fields(self._desired.body, _ONLY_CREATE)
                    return self._note(live, Applied("created", created))
                write = self._create_again() if live is None else self._change(live)
                return self._note(live, await write)
            except ApiError as error:
                gone_version = error.status == 500 and error.search(_DROPPED_VERSION)
                if not (gone_version or isinstance(error, Conflict | Invalid | NotFound)):
                    raise
                seen, (live, whole) = live, await self._target.read()
                attempts += 1
                if gone_version and whole is not None and attempts < ATTEMPTS:
                    live = await self._target.move_owners(whole, error)
                    continue
                if state_of(seen) != state_of(live):
                    # Our view was stale. A successor of the same name gives Invalid, for its UID.
                    if attempts >= ATTEMPTS:
                        raise
                    continue
                if live is None or whole is None or error.status != 422:
                    raise
                refusal = error
            if attempts < ATTEMPTS and (emptied := emptied_maps(whole, refusal)):
                if self._dry_run:
                    return Applied("changed", live)
                live = await self._target.empty(whole, emptied)
                continue
            try:
                if (result := await self._repair_or_delete(live, whole, refusal)) is not None:
                    return self._note(live, result)
            except Conflict:
                if attempts >= ATTEMPTS:
                    raise
                live, _ = await self._target.read()
                continue
            if self._dry_run:
                return Applied("recreated", live)
            live = await self._until_gone(live)
        return Applied("unchanged", live)

    def _is_current(self, live: Entry) -> bool:
        if self._memory is None:
            return looks_applied(self._desired, live, self._manager)
        is_current = self._memory.is_current(self._desired, live)
        if not self._dry_run:
            self._memory.note_standing(self._desired.key, live, is_current)
        return is_current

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
                    _, whole = await self._target.read()
                    body = desired.body_for(whole, None) if whole else desired.body
                    cause = describe_fight(body, whole, self._manager)
            message = f"applies of {desired} are slowed down: {cause}"
            is_repeat = fights.has_sent(desired, self._writer)
            raise Postponed("Contested", message, pause, live if is_repeat else None, is_news)

    async def _change(self, live: Entry) -> Applied:
        desired, fields = self._desired, live.managed.get((self._manager, "Apply"))
        # A cache knows the managers only of objects that we have written.
        to_take = any(fields is None or name in live.managers for name in desired.take_over)
        to_take = to_take or (fields is None and desired.former is not None)
        if to_take and (result := await self._take_over(live)) is not None:
            return result
        owned = _decode(fields) if fields else None
        body = desired.body_for(stored := _decode(live.data), owned)
        self._claim.check_stays_put(desired, live, body, self._manager)
        if not self._claim.may_overwrite(live) and is_a_strangers(stored, owned, self._manager):
            entry = await self._add_to_stranger(live, body)
        else:
            entry = await self._target.patch_fields(body, guard_of(live))
        # An object without managers gets one, "before-first-apply", from its first apply.
        unseen = set(entry.managers).difference(live.managers).intersection(desired.take_over)
        if unseen and not self._dry_run and (result := await self._take_over(entry)) is not None:
            return result
        return self._outcome(live, entry)

    def _outcome(self, live: Entry, entry: Entry) -> Applied:
        if entry.generation != live.generation:
            return Applied("changed", entry)
        # The version cannot show a change: a dry run keeps it, and a status write raises it.
        before, after = (state_digest(self._desired, each, self._manager) for each in (live, entry))
        return Applied("unchanged" if before == after else "changed", entry)

    async def _create_again(self) -> Applied:
        assert self._replaced is not None
        body = self._desired.body_after(self._replaced)
        for pause in pauses(self._patience):
            try:
                return Applied("recreated", await self._target.patch_fields(body, _ONLY_CREATE))
            except Forbidden as error:
                if not error.search("exceeded quota"):
                    raise
            await asyncio.sleep(pause)  # A quota learns a moment later that the old one has gone.
        return Applied("recreated", await self._target.patch_fields(body, _ONLY_CREATE))

    async def _add_to_stranger(self, live: Entry, body: Json) -> Entry:
        """Add fields to another's object. If they are more than metadata, list them on it."""
        if self._desired.made_by is None or not has_content(body):
            # With no list, only our memory tells drift from a value that was never ours.
            if self._memory is not None and self._memory.has_applied(self._desired, live):
                return await self._target.patch_fields(body, guard_of(live))
            return await self._without_overwriting(self._target, live, body)
        # Only the server knows how finely the body is merged.
        dry = Target(self._client, self._desired, dry_run=True)
        trial = await self._without_overwriting(dry, live, body)
        body = with_list(body, live, trial, self._manager)
        return await self._target.patch_fields(body, guard_of(live))

    async def _without_overwriting(self, target: Target, live: Entry, body: Json) -> Entry:
        """Apply to a stranger's object, and replace only values that had replaced ours."""
        theirs = unseen_conflicts(self._desired.resource.gvk, body, live, self._manager)
        if not theirs:
            try:
                return await target.patch_fields(body, guard_of(live), force=False)
            except FieldConflict as error:
                if not (theirs := conflicts_with_others(error, live, self._manager)):
                    return await target.patch_fields(body, guard_of(live))
        await self._target.read_again(live)
        cause = f"applying it would overwrite {', '.join(theirs[:5])}"
        refusal = self._claim.refusal(self._desired, live, cause)
        if self._desired.recreate is not None:
            raise PermanentError(f"{refusal}; it is not recreated, as we never applied it")
        raise refusal

    async def _take_over(self, live: Entry) -> Applied | None:
        desired, whole = self._desired, await self._target.read_again(live)
        taken = taken_over(whole, desired, self._manager)
        if taken is whole:
            return None
        if self._claim.other_controller(live):
            cause = "take_over would remove or overwrite its fields"
            raise self._claim.refusal(desired, live, cause)
        body = desired.body_for(whole, own_fields(taken, self._manager))
        merged = Merge(body, taken, self._manager, desired.initial).without([])
        trial = await self._target.try_out(whole, merged)  # It raises if that is invalid.
        if self._dry_run:
            return Applied("changed", trial)
        return Applied("changed", await self._target.apply_as_owner(whole, taken, body))

    async def _repair_or_delete(
        self, live: Entry, whole: Json, refusal: ApiError
    ) -> Applied | None:
        """Deal with an object that refuses the apply. `None` means that it is being deleted."""
        desired = self._desired
        is_ours = self._claim.may_remove(live, whole, self._manager, desired.take_over)
        taken = taken_over(whole, desired, self._manager)
        body = desired.body_for(whole, own_fields(taken, self._manager))
        merge = Merge(body, taken, self._manager, desired.initial)
        if leftovers := await merge.leftovers(partial(self._target.refused_fields, whole)):
            removed = tuple(map(path_text, leftovers))
            if not is_ours:
                cause = f"we did not make it, so {', '.join(removed)} cannot be removed ({refusal})"
                raise self._claim.refusal(desired, live, printable(cause))
            if self._dry_run:
                return Applied(
                    "changed", await self._target.try_out(whole, merge.without(leftovers)), removed
                )
            entry = await self._target.apply_as_owner(
                whole, claimed(taken, self._manager, leftovers), body
            )
            return Applied("changed", entry, removed)
        if desired.recreate is None:
            raise refusal
        if not is_ours:
            raise PermanentError(
                f"{refusal}; it is not recreated, as we never applied it as a whole; "
                "pass adopt=True if it is ours to replace"
            )
        if not live.terminating:
            changed, as_stored = await revision(self._client, desired, body, taken)
            if as_stored != body:
                with suppress(Invalid):
                    return self._outcome(live, await self._apply_as(live, whole, taken, as_stored))
            if not changed:
                cause = "as our body has not changed; delete it to have it made again"
                refusal.args = (f"{refusal}; it is not recreated, {cause}",)
                raise refusal
            await check_recreation(self._client, desired, taken)
        self._replaced = old = _decode(live.data)
        if self._memory is not None and not self._dry_run:
            self._memory.note_replacing(desired.key, old)
        if not live.terminating:
            await self._delete(live)
        return None

    async def _apply_as(self, live: Entry, whole: Json, taken: Json, body: Json) -> Entry:
        if taken is whole or self._dry_run:
            return await self._target.patch_fields(body, guard_of(live))
        # The plain apply shows that the body is accepted, before any field changes hands.
        await Target(self._client, self._desired, dry_run=True).patch_fields(body, guard_of(live))
        return await self._target.apply_as_owner(whole, taken, body)

    async def _delete(self, live: Entry) -> None:
        desired = self._desired
        try:
            await self._client.delete(
                desired.resource.gvk,
                desired.key,
                uid=live.uid,
                resource_version=live.version,
                propagation=desired.recreate,
                dry_run=self._dry_run,
            )
        except ApiError as error:
            if error.status < 500 and not self._dry_run:
                self._replaced = None
                if self._memory is not None:
                    self._memory.replaced.pop(desired.key, None)
            raise

    async def _until_gone(self, old: Entry) -> Entry | None:
        """Wait until `old` is gone, and return the object that then has its name, if any."""
        live = await read_once_gone(self._client, self._desired.resource, old, self._patience)
        if live is not None and live.uid == old.uid:
            held = f" (finalizers: {', '.join(live.finalizers)})" if live.finalizers else ""
            message = f"{self._desired} is being deleted, to be created again{held}"
            raise Postponed("Recreating", message, 30, None)
        return live
