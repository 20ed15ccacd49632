"""One `ctx.status` block. It writes what the block changed, and keeps what others wrote.

A condition that the block sets carries the generation that the run saw. With `condition=`, a
failure is recorded on the object. If the write fails, the run fails and is retried, even if the
block ended with `NotReady`.
"""

from contextlib import suppress
from typing import Any

import msgspec

from controllerkit._text import describe
from controllerkit.client import ApiResource, split_members
from controllerkit.controller._run import not_ready
from controllerkit.controller.context._guarded import Stored, patch_guarded
from controllerkit.controller.context._status_form import (
    StatusForm,
    count_generations,
    for_next_generation,
)
from controllerkit.controller.context._view import RunView, in_another_cluster
from controllerkit.controller.context._waiting import reason_and_message
from controllerkit.errors import (
    Conflict,
    DecodeError,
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


class StatusEdit:
    """One `async with ctx.status(obj)` block."""

    __slots__ = ("_before", "_condition", "_edits", "_form", "_obj", "_status", "_view")

    def __init__(self, view: RunView, obj: Any, condition: str | None) -> None:
        self._view, self._obj, self._condition = view, obj, condition

    async def __aenter__(self) -> Any:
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
        self._edits = ConditionEdits(self._status)
        return self._status

    async def __aexit__(self, _: object, raised: BaseException | None, __: object) -> None:
        try:
            if raised is not None and not isinstance(raised, Exception):
                return
            waiting = raised and not_ready(raised, cleaning=self._view.run.cleaning)
            if self._condition is not None:
                self._keep_condition(self._condition, waiting or raised, failed=waiting is None)
            after = self._finish(completed=raised is None)
        finally:
            self._edits.close()
        if after is None:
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
            key, log = str(Key.of(self._form.read)), self._view.shared.schedule.log
            log.warning("cannot write status", key=key, error=describe(error))

    async def _refuse_unless_here(self, key: Key) -> None:
        with suppress(KindNotServed):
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
        if failed and not isinstance(raised, Conflict | LeadershipLost):
            self._view.shared.event(self._obj, reason, message, warning=True)

    def _finish(self, *, completed: bool) -> Stored | None:
        """Fill in the generations, and return the status as JSON if it is to be written."""
        form, status = self._form, self._status
        generation = form.read["metadata"].get("generation")
        is_stored = form.kind not in self._view.shared.without_generations
        all_stamped = self._edits.stamp(generation, add=is_stored)
        if not completed and status == form.make(self._before):
            return None  # It failed with no edit, so `observedGeneration` must not move either.
        # `kubectl wait` takes this for the generation of each condition that has none.
        if generation is not None and (completed or all_stamped):
            if not isinstance(status, dict):
                if hasattr(status, "observed_generation"):
                    status.observed_generation = generation
            elif "observedGeneration" in status:
                status["observedGeneration"] = generation
        after = to_dict(status)
        return None if after == self._before else after

    async def _write(self, after: Stored) -> None:
        form, view, client = self._form, self._view, self._view.shared.client
        sent: Stored = {}
        wanted = after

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
                return await patch_guarded(client, resource, stored, compute, subresource)
            except Forbidden as error:
                if subresource is None and "cannot patch resource" in str(error):
                    error.args = (f"{error}; {_rule_for_status_in_place(resource)}",)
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
        if uid := form.read["metadata"].get("uid"):
            view.statuses = {**(view.statuses or {}), uid: reply or wanted}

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
        try:
            data = await shared.client.raw.get(resource, key)
        except Forbidden:
            return False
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


def _rule_for_status_in_place(resource: ApiResource) -> str:
    """Generated roles allow only the subresource, since they are made without seeing the CRD."""
    group, plural = resource.gvk.group, resource.plural
    rule = f'{{"apiGroups": ["{group}"], "resources": ["{plural}"], "verbs": ["patch"]}}'
    return f"this kind has no status subresource, so writing its status needs rbac=[{rule}]"


def _status_in(data: bytes) -> Stored:
    return msgspec.json.decode(split_members(data).get("status", b"null")) or {}


def _holds(value: Any, patch: Any) -> bool:
    """Whether a merge patch has taken effect. The server may have added defaults."""
    if isinstance(patch, dict) and isinstance(value, dict):
        return all(_holds(value.get(name), inner) for name, inner in patch.items())
    if isinstance(patch, list) and isinstance(value, list) and len(patch) == len(value):
        return all(map(_holds, value, patch))
    return bool(value == patch)
