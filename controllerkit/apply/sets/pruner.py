"""Deletes the objects that have left a set, in the reverse of the order of applying.

An object is touched only if our own field manager applied the set's label to it. Each write carries
the `resourceVersion` at which that was checked.
"""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import msgspec

from controllerkit._text import printable
from controllerkit.apply.ownership import SET_LABEL, taken_by_controller, why_it_stays
from controllerkit.apply.sets.access import Access
from controllerkit.apply.sets.borrowing import CRD, NAMESPACE, labels_of_borrower, set_labels
from controllerkit.apply.sets.marks import SetName, borrower_labels, record_namespace_of
from controllerkit.apply.sets.phases import Failures, Phase, in_phases, is_built_in
from controllerkit.apply.sets.record import Recorded
from controllerkit.apply.sets.set_result import Reference, SetResult, group_kind
from controllerkit.apply.target import ATTEMPTS, guard_of, is_same, read
from controllerkit.client import ApiResource, Client, Write
from controllerkit.errors import ApiError, Conflict, Forbidden, KindNotServed, NotFound
from controllerkit.objects import GVK, Key, ListOptions
from controllerkit.watch import Entry

_DEFINITION = GVK(CRD[0], "v1", CRD[1])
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
        record_namespace: str,
        result: SetResult,
        staying: Collection[Recorded] = (),
        *,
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
        self._unserved: dict[GVK, KindNotServed] = {}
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
            if gvk in self._unserved:
                raise self._unserved[gvk].with_traceback(None) from None
            try:
                self._resources[gvk] = await self._in_any_version(gvk)
            except KindNotServed as error:
                self._unserved[gvk] = error
                raise
            await self._remove_from(self._resources[gvk], recorded)

    async def _remove_from(self, resource: ApiResource | None, recorded: Recorded) -> None:
        reference = recorded.reference
        if resource is None or resource.namespaced != bool(reference.key.namespace):
            self.gone.add(recorded)
            return
        # A cache miss does not prove that the object is gone, so the server is asked as well.
        live = await self._access.peek(resource, reference.key)
        for attempt in range(1, ATTEMPTS + 1):
            live = live or await read(self._client, resource, reference.key)
            try:
                if live is None or await self._delete_or_release(resource, recorded, live):
                    self.gone.add(recorded)
                return
            except Conflict:
                if attempt == ATTEMPTS:
                    raise
                live = None

    async def _delete_or_release(
        self, resource: ApiResource, recorded: Recorded, live: Entry
    ) -> bool:
        """Return whether the object can leave the record: it is gone, released or no member."""
        # Two API groups can serve one object, such as an Event. If its UID stays in the set, only
        # its group has changed.
        if live.uid in self._staying_uids:
            return True
        reference, home = recorded.reference, self._record_namespace
        labels = labels_of_borrower(self._name, home, live)
        is_member = await self._name.marks(self._client, resource, live) and (
            live.uid == recorded.uid or record_namespace_of(live) in (None, home)
        )
        stored = msgspec.json.decode(live.data)
        if not is_member or self._must_stay(reference, live, stored):
            if labels := labels + [SET_LABEL] * is_member:
                with suppress(NotFound):
                    gone = dict.fromkeys(labels)
                    await set_labels(self._client, resource, live, gone, self._dry_run)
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
        now = seen if is_same(live, seen) else await read(self._client, resource, live.key)
        if now is None:
            return True
        if now.uid != live.uid:
            # What the cache showed as terminating may have been made again, as a member.
            return not live.terminating or await self._delete_or_release(resource, recorded, now)
        self.terminating[reference] = live
        return False

    async def _delete(self, resource: ApiResource, live: Entry) -> bool:
        """Start the deletion, and return whether it is already over."""
        options: dict[str, Any] = {
            "preconditions": guard_of(live),
            "propagationPolicy": "Background",
        }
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
        return not is_same(live, await read(self._client, resource, live.key))

    def _must_stay(self, reference: Reference, live: Entry, stored: dict[str, Any]) -> bool:
        """Whether a member cannot be made again, or is now also another set's or a controller's."""
        return bool(
            why_it_stays(reference.gvk, stored, applied=True)
            or borrower_labels(live.labels)
            or taken_by_controller(live, self._name.field_manager)
        )

    def _holds_members(self, reference: Reference, stored: dict[str, Any]) -> bool:
        """Deleting a Namespace or a CRD would also delete the set's objects or record in it."""
        if group_kind(reference.gvk) == NAMESPACE:
            if self._staying and reference.key.name == self._record_namespace:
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
        versions = []
        with suppress(NotFound):
            group = await self._client.raw.request("GET", f"/apis/{gvk.group}")
            versions = [each["version"] for each in msgspec.json.decode(group)["versions"]]
        for version in versions:
            try:
                return await self._client.resolve(gvk._replace(version=version), refresh=True)
            except KindNotServed:
                # This raises for an API that is only unavailable, whose objects still exist.
                with suppress(NotFound):
                    await self._client.raw.request("GET", f"/apis/{gvk.group}/{version}")
        await self._check_undefined(gvk)
        return None

    async def _check_undefined(self, gvk: GVK) -> None:
        """Raise unless the kind has no CRD. One that serves no version still keeps its objects."""
        if is_built_in(gvk):
            return
        what = f'"{gvk}" is not served'
        try:
            resource = await self._client.resolve(_DEFINITION)
            page = await self._client.raw.list(resource, ListOptions(), metadata_only=True)
            names = [msgspec.json.decode(item["metadata"])["name"] for item in page.items]
            of_group = [name for name in names if name.partition(".")[2] == gvk.group]
            definitions = [await self._client.get(_DEFINITION, Key("", n)) for n in of_group]
        except Forbidden as error:
            advice = "grant get and list on customresourcedefinitions"
            cause = f"{what}, and its objects may still be stored; {advice}: {error}"
            raise KindNotServed(printable(cause)) from None
        for definition in filter(None, definitions):
            if definition.get("status", {}).get("acceptedNames", {}).get("kind") == gvk.kind:
                cause = f"{what}, but its CRD still holds its objects; serve it, or delete the CRD"
                raise KindNotServed(printable(cause))
