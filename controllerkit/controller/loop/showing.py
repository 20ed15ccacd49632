"""What the reconciled object shows of a run, beyond what the run's own code wrote.

Whoever made the object cannot read the operator's log. So a wait is an Event, and a failure that
no status block could record is an Event and a false condition.
"""

import asyncio
from collections.abc import Iterable
from typing import Any

import msgspec

from controllerkit._calls import NeverAwaited
from controllerkit._text import describe
from controllerkit.controller.context.cluster_view import ClusterView
from controllerkit.controller.context.guarded_patch import Stored
from controllerkit.controller.context.not_ready import reason_and_message
from controllerkit.controller.context.run_view import RunView
from controllerkit.controller.context.status import LAST_WRITE_SECONDS, StatusEdit
from controllerkit.controller.loop.run import LEAVING, Run
from controllerkit.errors import Conflict, DecodeError, LeadershipLost, NotReady
from controllerkit.objects import Kind, decoder

# Every rollout passes through these waits, so a kept condition that tells of one is enough.
_MERE_PROGRESS = ("RollingOut", "NotObserved")
_CLEANUP_FAILED = "CleanupFailed"
# Only a condition that `condition=` keeps has one of these reasons.
_OUR_REASONS = ("Reconciled", "TimedOut", "NeverAwaited", _CLEANUP_FAILED)


class Showing:
    """Writes to the objects of one controller, whose class is `kind`."""

    def __init__(self, view: ClusterView, kind: Kind) -> None:
        self._view = view
        self._kind = kind

    def new_wait(self, run: Run, wait: NotReady) -> bool:
        """Record an Event unless the object tells of it. Return whether it is worth a log line."""
        own = self._view.own
        if own is None or (entry := own.get(run.key)) is None:
            return True
        if wait.reason == LEAVING and wait.after is None and not run.cleaning:
            return True  # Its owner is being deleted, so it waits for nothing.
        reason, message = reason_and_message(wait)
        stored = _conditions(msgspec.json.decode(entry.data))
        told_by = {each["type"] for each in stored if each.get("reason") == reason}
        if reason in _MERE_PROGRESS and told_by & self._view.controller.conditions:
            return False
        # If the object told this reason before the run, it is new only to this process.
        if not told_by or run.record().writes.count:
            self._event(run, entry.uid, reason, message, warning=False)
        return True

    async def failure(self, run: Run, error: BaseException) -> None:
        """This raises nothing and takes a bounded time, as the key's retry waits for it."""
        if isinstance(error, DecodeError):
            self._show_misfit(run)
        is_unseen = run.cleaning or run.timed_out or isinstance(error, NeverAwaited)
        if not is_unseen or isinstance(error, Conflict | LeadershipLost):
            return
        reason, message = reason_and_message(run.timed_out or error)
        if run.cleaning:
            reason, message = _CLEANUP_FAILED, f"the cleanup failed: {message}"
        try:
            async with asyncio.timeout(LAST_WRITE_SECONDS):
                await self._show(run, reason, message)
        except (Exception, asyncio.CancelledError) as failure:
            log = self._view.keys.log
            log.warning("cannot write status", key=str(run.key), error=describe(failure))

    def _show_misfit(self, run: Run) -> None:
        """Record an Event if it is the run's own object that does not fit its class."""
        own = self._view.own
        if own is not None and (entry := own.get(run.key)) is not None:
            try:
                own.decode(self._kind, entry)
            except DecodeError as error:
                self._event(run, entry.uid, "DecodeFailed", str(error), warning=True)

    async def _show(self, run: Run, reason: str, message: str) -> None:
        view, own = self._view, self._view.own
        if own is None or own.resource is None:
            return
        is_told, entry = run.shown is not None, own.get(run.key)
        if entry is not None and not is_told:
            self._event(run, entry.uid, reason, message, warning=True)
        run.shown = run.shown or frozenset()
        # The cache may lack the status, the record of who wrote it, or the object itself.
        if (data := await view.client.raw.get(own.resource, run.key)) is None:
            return
        stored = msgspec.json.decode(data)
        if entry is not None and stored["metadata"]["uid"] != entry.uid:
            return
        if entry is None and not is_told:
            self._event(run, stored["metadata"]["uid"], reason, message, warning=True)
        kept = view.controller.conditions or self._kept_before_a_restart(stored, run.cleaning)
        if types := ({"Ready"} if "Ready" in kept else kept) - run.shown:
            run.shown |= types
            edit = StatusEdit(RunView(view, run), decoder(self._kind)(data))
            await edit.falsify(types, reason, message)

    def _kept_before_a_restart(self, stored: Stored, cleaning: bool) -> set[str]:
        """The conditions that this controller wrote, and that look as if a block kept them.

        No reconcile follows a cleanup, so there "Ready" counts whatever its reason.
        """
        owned = [
            record.get("fieldsV1", {}).get("f:status", {}).get("f:conditions")
            for record in stored["metadata"].get("managedFields", ())
            if record.get("manager") == self._view.field_manager
        ]
        return {
            each["type"]
            for each in _conditions(stored)
            if (each.get("reason") in _OUR_REASONS or (cleaning and each["type"] == "Ready"))
            and any(_covers(fields, each["type"]) for fields in owned if fields is not None)
        }

    def _event(self, run: Run, uid: str, reason: str, message: str, *, warning: bool) -> None:
        own = self._view.own
        # An Event about an Event would be reconciled in its turn, without end.
        if own is not None and own.resource is not None and own.resource.gvk.kind != "Event":
            gvk, metadata = own.resource.gvk, {**run.key._asdict(), "uid": uid}
            obj = {"apiVersion": gvk.api_version, "kind": gvk.kind, "metadata": metadata}
            self._view.event(obj, reason, message, warning)


def _conditions(stored: Stored) -> Iterable[Stored]:
    status: Any = stored.get("status")
    found = status.get("conditions") if isinstance(status, dict) else None
    items = found if isinstance(found, list) else ()
    return [each for each in items if isinstance(each, dict) and "type" in each]


def _covers(fields: Stored, type: str) -> bool:
    """Whether a manager owns this condition, or the list as a whole."""
    return not fields or f"k:{msgspec.json.encode({'type': type}).decode()}" in fields
