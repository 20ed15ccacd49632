"""One `ctx.status` block. It writes what the block changed, and keeps what others wrote.

A condition that the block sets carries the generation that the run saw. With `condition=`, a
failure is recorded on the object. If the write fails, the run fails and is retried, even if the
block ended with `NotReady`.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from controllerkit._calls import Calls, current_calls
from controllerkit._masking import mask_status
from controllerkit._tasks import shielded
from controllerkit._text import describe
from controllerkit.client import ApiResource, split_members
from controllerkit.controller.context.guarded_patch import Stored, lacking, patch_guarded
from controllerkit.controller.context.not_ready import reason_and_message
from controllerkit.controller.context.run_view import RunView, in_another_cluster
from controllerkit.controller.context.status_form import (
    StatusForm,
    count_generations,
    for_next_generation,
)
from controllerkit.controller.loop.run import as_failure, not_ready, recording_timeout
from controllerkit.errors import (
    Conflict,
    DecodeError,
    Error,
    Forbidden,
    Invalid,
    KindNotServed,
    LeadershipLost,
    PermanentError,
)
from controllerkit.objects import (
    ConditionEdits,
    Key,
    check_conditions,
    set_condition,
    to_dict,
)

# We add these, so it is no mistake of the code if a CRD's schema lacks them.
_FILLED_IN = (
    "metadata",
    "status.observedGeneration",
    "status.conditions.observedGeneration",
    "status.conditions.lastTransitionTime",
    "status.conditions.reason",
    "status.conditions.message",
)
# How long the write may take that records a failure of a run which has had its time.
LAST_WRITE_SECONDS = 5.0


class Cancelled(Error):
    """How a condition shows that the user's own code cancelled its block, as a timeout does."""


class StatusEdit:
    """One `async with ctx.status(obj)` block."""

    __slots__ = (
        "_before",
        "_condition",
        "_edits",
        "_form",
        "_obj",
        "_on_entry",
        "_status",
        "_told",
        "_view",
    )

    def __init__(
        self,
        view: RunView,
        obj: Any,
        condition: str | None = None,
        on_entry: Callable[[], None] = lambda: None,
    ) -> None:
        self._view, self._obj, self._condition = view, obj, condition
        self._on_entry, self._told = on_entry, False

    async def __aenter__(self) -> Any:
        self._on_entry()
        self._form = form = StatusForm(self._obj)
        key, uid = Key.of(form.read), form.read["metadata"].get("uid")
        # One server can have two addresses, so this server is asked before the write is refused.
        if uid and self._view.is_foreign(key, uid):
            await self._refuse_unless_here(key)
        self._before: Stored = form.read.get("status") or {}
        written = self._view.statuses
        try:
            if written and (last := written.get(form.read["metadata"].get("uid"))) is not None:
                # A later block goes on from where an earlier one ended.
                self._before = to_dict(form.make(_status_in(last) if type(last) is bytes else last))
            self._status = form.make(self._before)
        except DecodeError as error:
            raise PermanentError(f"cannot make a status to edit: {error}") from None
        if (condition := self._condition) is not None:
            if not (isinstance(condition, str) and condition):
                raise PermanentError(f'condition takes a type, such as "Ready", not {condition!r}')
            try:
                check_conditions(self._status)
            except TypeError as error:
                raise PermanentError(f'cannot keep the condition "{condition}": {error}') from None
            if self._is_of_own_object(key):
                self._view.shared.controller.conditions.add(condition)
        self._edits = ConditionEdits(self._status)
        return self._status

    async def __aexit__(self, _: object, raised: BaseException | None, __: object) -> None:
        calls, postponed = current_calls.get(), False
        try:
            # What the block says may rest on a call that is yet to be awaited, or never will be.
            if calls is not None and not calls.ended:
                raised = raised or calls.wait
                in_doubt = raised is None and await calls.are_in_doubt()
                postponed = bool(calls.postponed or in_doubt)
                if postponed:
                    self._remember(to_dict(self._status))
                    calls.postponed.append(partial(self._end_with_run, calls, raised))
                    return
            await self._end(raised)
        except asyncio.CancelledError:
            if self._view.run.timed_out and not isinstance(raised, asyncio.CancelledError):
                await self.interrupt()  # It was the write that ran out of time.
            raise
        finally:
            if not postponed:
                self._edits.close()

    async def interrupt(self) -> None:
        """Write what a cancelled block has got so far, unless its key is leaving this replica.

        It may have the only record of something that the run has made outside the cluster.
        """
        if (run := self._view.run).cancelled:
            return
        cause = run.timed_out or Cancelled("the block was cancelled before its end")
        token = recording_timeout.set(True)
        try:
            if self._condition is not None:
                self._keep_condition(self._condition, cause, failed=True)
            self._stamp()
            if self._status != self._form.make(self._before):
                with shielded():
                    async with asyncio.timeout(LAST_WRITE_SECONDS):
                        await self._write(self._as_json())
        except Exception as error:
            self._warn(error)
        finally:
            recording_timeout.reset(token)

    async def falsify(self, types: Iterable[str], reason: str, message: str) -> None:
        """In place of a block, make these conditions false and change nothing else."""
        await self.__aenter__()
        try:
            for type in sorted(types):
                set_condition(self._status, type, False, reason, message)
            self._stamp()
        finally:
            self._edits.close()
        if (after := self._as_json()) != self._before:
            await self._write(after)

    async def _end_with_run(
        self, calls: Calls, raised: BaseException | None, error: BaseException | None
    ) -> None:
        if error is not None and not_ready(error, cleaning=self._view.run.cleaning):
            error = None  # That wait began after this block.
        try:
            if not calls.forgotten:
                await self._end(raised or error)
        finally:
            self._edits.close()

    async def _end(self, raised: BaseException | None) -> None:
        if isinstance(raised, asyncio.CancelledError) or (not raised and self._view.run.timed_out):
            await self.interrupt()
            return
        if raised is not None and not isinstance(raised := as_failure(raised), Exception):
            return
        waiting = raised and not_ready(raised, cleaning=self._view.run.cleaning)
        if self._condition is not None:
            self._keep_condition(self._condition, waiting or raised, failed=waiting is None)
        if (after := self._finish(completed=raised is None)) is None:
            return
        try:
            await self._write(after)
        except Exception as error:
            if self._condition is not None and isinstance(error, Invalid | Forbidden):
                self._view.shared.event(self._obj, *reason_and_message(error), warning=True)
            # A wait and a permanent error get no retry, so their status would never be written.
            is_final = self._condition is not None and isinstance(raised, PermanentError)
            if raised is None or waiting or (is_final and not isinstance(error, Invalid)):
                raise
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        key, log = str(Key.of(self._form.read)), self._view.shared.keys.log
        log.warning("cannot write status", key=key, error=describe(error))

    def _is_of_own_object(self, key: Key) -> bool:
        own = self._view.shared.own
        entry = own.get(key) if own is not None and key == self._view.run.key else None
        return entry is not None and entry.uid == self._form.read["metadata"].get("uid")

    def _remember(self, status: Stored | bytes) -> None:
        if uid := self._form.read["metadata"].get("uid"):
            self._view.statuses = {**(self._view.statuses or {}), uid: status}

    async def _refuse_unless_here(self, key: Key) -> None:
        with suppress(KindNotServed, Forbidden):
            if await self._exists(await self._view.shared.client.resolve(self._form.kind)):
                return
        raise in_another_cluster(key, "write the status of")

    def _keep_condition(self, type: str, raised: BaseException | None, *, failed: bool) -> None:
        if raised is None:
            if not self._edits.was_set(type):
                set_condition(self._status, type, True, "Reconciled")
            return
        reason, message = reason_and_message(raised)
        set_condition(self._status, type, False, reason, message)
        # A conflict or a lost Lease is no fault of the object, so it gets no Event.
        if failed and not self._told and not isinstance(raised, Conflict | LeadershipLost):
            self._told, run = True, self._view.run
            self._view.shared.event(self._obj, reason, message, warning=True)
            if self._is_of_own_object(Key.of(self._form.read)):
                run.shown = frozenset({type, *(run.shown or ())})

    def _stamp(self) -> bool:
        is_stored = self._form.kind not in self._view.shared.without_generations
        return self._edits.stamp(self._form.read["metadata"].get("generation"), add=is_stored)

    def _finish(self, *, completed: bool) -> Stored | None:
        """Fill in the generations, and return the status as JSON if it is to be written."""
        form, status = self._form, self._status
        generation = form.read["metadata"].get("generation")
        all_stamped = self._stamp()
        if not completed and status == form.make(self._before):
            return None  # It failed with no edit, so `observedGeneration` must not move either.
        # `kubectl wait` takes this for the generation of each condition that has none.
        if generation is not None and (completed or all_stamped):
            if not isinstance(status, dict):
                if hasattr(status, "observed_generation"):
                    status.observed_generation = generation
            elif "observedGeneration" in status:
                status["observedGeneration"] = generation
        after = self._as_json()
        return None if after == self._before else after

    def _as_json(self) -> Stored:
        after: Stored = mask_status(to_dict(self._status), self._before)
        return after

    async def _write(self, after: Stored) -> None:
        form, view, client = self._form, self._view, self._view.shared.client
        sent: Stored = {}
        wanted = after
        source = {"status": self._status}
        ours = _FILLED_IN if self._condition is None else (*_FILLED_IN, "status.conditions")

        def compute(stored: Stored) -> Stored | None:
            nonlocal sent
            sent = form.patch(stored, self._before, wanted)
            return {"status": sent} if sent else None

        async def send(resource: ApiResource, stored: Stored) -> bytes | None:
            nonlocal wanted
            subresource = "status" if "status" in resource.subresources else None
            generation, wanted = form.read["metadata"].get("generation"), after
            if subresource is None and generation is not None:
                wanted = for_next_generation(self._before, after, generation)
            try:
                return await patch_guarded(
                    client, resource, stored, compute, subresource, source=source, ours=ours
                )
            except Forbidden as error:
                if subresource is None and error.search("cannot patch resource"):
                    # Generated roles allow only the subresource: they are made without the CRD.
                    purpose = "this kind has no status subresource, so writing its status"
                    raise lacking(error, "patch", resource, purpose) from None
                raise

        resource = await client.resolve(form.kind)
        reply = await send(resource, self._latest(after))
        if await self._may_have_missed(resource, sent, reply):
            # The CRD may have gained or lost its status subresource since it was discovered.
            again = await client.resolve(form.kind, refresh=True)
            if ("status" in again.subresources) != ("status" in resource.subresources):
                reply = await send(again, self._unread())
        count = count_generations(sent)
        if count and reply and count_generations(_status_in(reply)) < count:
            # Its schema drops them. Sending them again would make every run write.
            view.shared.without_generations.add(form.kind)
        self._remember(reply or wanted)

    async def _may_have_missed(
        self, resource: ApiResource, sent: Stored, reply: bytes | None
    ) -> bool:
        """Whether the write may have gone to the wrong path."""
        if "." not in resource.gvk.group:
            return False
        if "status" not in resource.subresources:
            return bool(reply) and not _holds(_status_in(reply or b""), sent)
        if reply is not None:
            return False
        # A path that is not served gives the same 404 as an object that is gone.
        return await self._exists(resource)

    async def _exists(self, resource: ApiResource) -> bool:
        shared, key = self._view.shared, Key.of(self._form.read)
        data = await shared.client.raw.get(resource, key)
        uid = self._form.read["metadata"].get("uid")
        return data is not None and shared.cluster.uncached_entry(data).uid == uid

    def _latest(self, after: Stored) -> Stored:
        """The stored object from which to compute the patch.

        The cached copy is best: it has the run's earlier writes, and fields that the class lacks.
        """
        form = self._form
        cache = self._view.shared.caches.get(form.kind)
        if cache is not None and not cache.whole:
            return self._unread()
        entry = None if cache is None else cache.get(Key.of(form.read))
        if entry is not None and entry.uid == form.read["metadata"].get("uid"):
            latest: Stored = msgspec.json.decode(entry.data)
            return latest
        is_partial = isinstance(form.kind, type) and form.replaces_list(self._before, after)
        return self._unread() if is_partial or self._view.statuses else form.read

    def _unread(self) -> Stored:
        """A state without a version, which makes a guarded patch read the object first."""
        return {"metadata": {**self._form.read["metadata"], "resourceVersion": None}}


def _status_in(data: bytes) -> Stored:
    return msgspec.json.decode(split_members(data).get("status", b"null")) or {}


def _holds(value: Any, patch: Any) -> bool:
    """Whether a merge patch has taken effect. The server may have added defaults."""
    if isinstance(patch, dict) and isinstance(value, dict):
        return all(_holds(value.get(name), inner) for name, inner in patch.items())
    if isinstance(patch, list) and isinstance(value, list) and len(patch) == len(value):
        return all(map(_holds, value, patch))
    return bool(value == patch)
