"""Deletes the objects that have left a set, in the reverse of the order of applying.

An object is touched only if our own field manager applied the set's label to it. Each write carries
the `resourceVersion` at which that was checked.
"""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import msgspec

from controllerkit.apply._ownership import HOLDS_DATA
from controllerkit.apply.sets._access import Access, read
from controllerkit.apply.sets._marks import PRUNE, SET_LABEL, SetName
from controllerkit.apply.sets._members import CRD, NAMESPACE
from controllerkit.apply.sets._phases import Failures, Phase, in_phases
from controllerkit.apply.sets._record import Recorded
from controllerkit.apply.sets._result import Reference, SetResult, group_kind
from controllerkit.client import ApiResource, Client, Write
from controllerkit.errors import ApiError, Conflict, KindNotServed, NotFound
from controllerkit.objects import GVK
from controllerkit.watch import Entry

_ATTEMPTS = 8
# For a moment the server still enforces a webhook or a policy that was deleted.
_ADMISSION_LAG = 3.0


class Pruner:
    """One pass over the objects that have left a set.

    Afterwards `gone` has those that can leave the record, and `terminating` those whose deletion is
    under way. `staying` are the objects that the set still holds.
    """

    def __init__(
        self,
        client: Client,
        access: Access,
        name: SetName,
        result: SetResult,
        staying: Collection[Recorded] = (),
        *,
        record_namespace: str | None = None,
        dry_run: bool = False,
    ) -> None:
        self.gone: set[Recorded] = set()
        self.terminating: dict[Reference, Entry] = {}
        self._client = client
        self._access = access
        self._name = name
        self._result = result
        self._staying = staying
        self._staying_uids = {each.uid for each in staying}
        self._record_namespace = record_namespace
        self._dry_run = dry_run
        self._resources: dict[GVK, ApiResource | None] = {}
        self._retry_until = 0.0

    async def prune(
        self, leaving: list[Recorded], failures: Failures, *, wait_for_phases: bool
    ) -> None:
        """With `wait_for_phases`, a phase starts only when the previous one's objects are gone."""
        phases = in_phases(leaving)
        for phase in reversed(phases):
            await failures.attempt(phases[phase], self._remove_with_retries)
            if phase is Phase.WEBHOOKS and self._result.pruned and not self._dry_run:
                self._retry_until = asyncio.get_running_loop().time() + _ADMISSION_LAG
            # The controller that must finalize a custom object may be among the workloads.
            needs_its_controller = phase is Phase.CUSTOM and Phase.WORKLOADS in phases
            if (wait_for_phases or needs_its_controller) and not self.gone.issuperset(
                phases[phase]
            ):
                break
        self._result.pruned.sort()
        self._result.released.sort()

    async def _remove_with_retries(self, recorded: Recorded) -> None:
        while True:
            try:
                return await self._remove(recorded)
            except ApiError:
                if asyncio.get_running_loop().time() >= self._retry_until:
                    raise
            await asyncio.sleep(0.25)

    async def _remove(self, recorded: Recorded) -> None:
        gvk = recorded.gvk
        try:
            if gvk not in self._resources:
                self._resources[gvk] = await self._client.resolve(gvk)
            await self._remove_from(self._resources[gvk], recorded)
        except KindNotServed:
            self._resources[gvk] = await self._in_any_version(gvk)
            await self._remove_from(self._resources[gvk], recorded)

    async def _remove_from(self, resource: ApiResource | None, recorded: Recorded) -> None:
        reference = recorded.reference
        if resource is None or resource.namespaced != bool(reference.key.namespace):
            self.gone.add(recorded)
            return
        # A cache miss does not prove that the object is gone, so the server is asked as well.
        live = await self._access.peek(resource, reference.key)
        for attempt in range(1, _ATTEMPTS + 1):
            live = live or await read(self._client, resource, reference.key)
            try:
                if live is None or await self._delete_or_release(resource, reference, live):
                    self.gone.add(recorded)
                return
            except Conflict:
                if attempt == _ATTEMPTS:
                    raise
                live = None

    async def _delete_or_release(
        self, resource: ApiResource, reference: Reference, live: Entry
    ) -> bool:
        """Return whether the object can leave the record: it is gone, released or no member."""
        # Two API groups can serve one object, such as an Event. If its UID stays in the set, only
        # its group has changed.
        if not self._name.marks(live) or live.uid in self._staying_uids:
            return True
        stored = msgspec.json.decode(live.data)
        default = "disabled" if group_kind(reference.gvk) in HOLDS_DATA else "enabled"
        if (stored["metadata"].get("annotations") or {}).get(PRUNE, default) != "enabled":
            await self._release(resource, live)
            self._result.released.append(reference)
            return True
        if self._holds_members(reference, stored):
            return False
        if not live.terminating:
            is_gone = await self._delete(resource, live)
            self._result.pruned.append(reference)
            if is_gone:
                return True
        # In a controller this read subscribes the key, so that it runs when the object is gone.
        seen = await self._access.get(resource, live.key, expected=False)
        if not _same_object(live, seen) and not _same_object(
            live, await read(self._client, resource, live.key)
        ):
            return True
        self.terminating[reference] = live
        return False

    async def _delete(self, resource: ApiResource, live: Entry) -> bool:
        """Start the deletion, and return whether it is already over."""
        guard = {"uid": live.uid, "resourceVersion": live.version}
        options: dict[str, Any] = {"preconditions": guard, "propagationPolicy": "Background"}
        if self._dry_run:
            options["dryRun"] = ["All"]  # With a body, the server ignores the query's options.
        write = Write("delete", resource, live.key, options, dry_run=self._dry_run)
        try:
            reply = await self._client.raw.write(write)
        except NotFound:
            return True
        # A Status in reply means that the object is gone. Some kinds reply with the object even
        # when it is gone, so that case needs a read.
        if self._dry_run or msgspec.json.decode(reply).get("status") == "Success":
            return True
        return not _same_object(live, await read(self._client, resource, live.key))

    async def _release(self, resource: ApiResource, live: Entry) -> None:
        patch = {"metadata": {"resourceVersion": live.version, "labels": {SET_LABEL: None}}}
        write = Write("patch", resource, live.key, patch, None, "merge", dry_run=self._dry_run)
        with suppress(NotFound):
            await self._client.raw.write(write)

    def _holds_members(self, reference: Reference, stored: dict[str, Any]) -> bool:
        """Deleting a Namespace or a CRD would also delete the set's objects or record in it."""
        if group_kind(reference.gvk) == NAMESPACE:
            if reference.key.name == self._record_namespace:
                return True
            return any(each.reference.key.namespace == reference.key.name for each in self._staying)
        if group_kind(reference.gvk) == CRD:
            defined = stored["spec"]["group"], stored["spec"]["names"]["kind"]
            return any(group_kind(each.gvk) == defined for each in self._staying)
        return False

    async def _in_any_version(self, gvk: GVK) -> ApiResource | None:
        """Where the kind is served now, or `None` if it is gone with all its objects."""
        if not gvk.group:
            return None
        try:
            group = await self._client.raw.request("GET", f"/apis/{gvk.group}")
        except NotFound:
            return None
        for version in (each["version"] for each in msgspec.json.decode(group)["versions"]):
            try:
                return await self._client.resolve(gvk._replace(version=version), refresh=True)
            except KindNotServed:
                # This raises for an API that is only unavailable, whose objects still exist.
                with suppress(NotFound):
                    await self._client.raw.request("GET", f"/apis/{gvk.group}/{version}")
        return None


def _same_object(live: Entry, other: Entry | None) -> bool:
    return other is not None and other.uid == live.uid
