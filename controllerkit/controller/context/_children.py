"""Applying, creating and pruning objects, without ever taking one that has another owner."""

from typing import Any

import msgspec

from controllerkit._log import Logger
from controllerkit.apply import Applied, Check, Desired, Postponed, apply, is_in_a_set
from controllerkit.client import Write
from controllerkit.cluster import scoped_key
from controllerkit.controller._run import LEAVING
from controllerkit.controller.context._guarded import Stored, patch_guarded
from controllerkit.controller.context._owners import Owner, Owners
from controllerkit.controller.context._view import RunView
from controllerkit.errors import AlreadyExists, Conflict, Forbidden, NotReady, PermanentError
from controllerkit.objects import GVK, Key, Kind, kind_of
from controllerkit.watch import Cache, Entry

_ATTEMPTS = 4
# How long a run holds its worker for an object to go, in order to create it again.
_RECREATE_PATIENCE = 2.0


class _StaysOrphan(Exception):
    """A `cleanup` applies to a child that was orphaned, which must not get its owner back."""


class Children:
    """Applies and creates objects for one run, and remembers which, so that `prune` spares them."""

    def __init__(self, view: RunView) -> None:
        self._view = view
        self._shared = view.shared
        self._owners = Owners(view)
        self._named: set[tuple[str, str, Key]] = set()

    async def apply(self, obj: Any, owned_by: Any, adopt: bool, **terms: Any) -> Any:
        kind = kind_of(obj)
        owner = None if owned_by is None else await self._owners.of(owned_by)
        cache, desired, cached = await self._prepare(kind, obj, owner, terms)
        if cached is not None and self._shared.applied[cache].is_settled(desired, cached):
            return cache.decode(kind, cached)
        if owner is None:
            return cache.decode(kind, (await self.put(cache, desired, cached)).entry)

        async def check(live: Entry | None) -> None:
            if live is None:
                await self._owners.check(owner, again=cached is not None)
            elif live.owner is None:
                # It may have just been orphaned, so an earlier answer does not count.
                terminating = await self._owners.check(owner, again=True, adopting=True)
                was_ours = (self._shared.field_manager, "Apply") in live.managed
                if terminating and (adopt or was_ours):
                    raise _StaysOrphan
                if not adopt:
                    raise _taken(cache, live, "has no owner; pass adopt=True to take it over")
            elif live.owner.uid != owner.uid:
                await self._refuse(cache, live, owner)
            elif desired.recreate:
                await self._owners.check(owner)

        try:
            result = await self.put(cache, desired, cached, check=check, about=owned_by)
        except _StaysOrphan:
            orphan = Desired(obj, desired.resource, desired.key, **terms)
            live = await self._shared.cluster.fetch(cache, desired.key)
            result = await self.put(cache, orphan, live, about=owned_by)
        return cache.decode(kind, result.entry)

    async def put(
        self,
        cache: Cache,
        desired: Desired,
        live: Entry | None,
        *,
        check: Check | None = None,
        about: Any = None,
    ) -> Applied:
        """As `send`, but an object that has to wait is returned as it is, and tried again later.

        If there is none to return, this raises `NotReady`.
        """
        try:
            return await self.send(cache, desired, live, check=check, about=about)
        except Postponed as wait:
            if wait.live is None:
                raise NotReady(wait.reason, str(wait), after=wait.after) from None
            if (run := self._view.run).active:
                self._shared.schedule.queue.add_after(run.key, wait.after)
            return Applied("unchanged", wait.live)

    async def send(
        self,
        cache: Cache,
        desired: Desired,
        live: Entry | None,
        *,
        check: Check | None = None,
        about: Any = None,
        dry_run: bool = False,
    ) -> Applied:
        """Apply with this controller's memory of `cache`, and report what was out of the ordinary.

        Events go on `about`, or else on the reconciled object.
        """
        shared, run = self._shared, self._view.run
        memory = shared.applied[cache]
        try:
            result = await apply(
                shared.client,
                desired,
                live,
                check=check,
                memory=memory,
                writer=run.key,
                dry_run=dry_run,
                patience=_RECREATE_PATIENCE,
            )
        except Postponed as wait:
            if wait.is_news:
                self._log().warning("another writer undoes an apply", cause=str(wait))
                self._event(about, desired, wait.reason, str(wait), warning=True)
            raise
        if cache.get(desired.key) is None:
            # No watch will say when the object is gone.
            memory.forget_unless_needed(desired, result.entry)
        if result.removed and not dry_run:
            removed = list(result.removed)
            self._log().warning("removed left-over fields", object=str(desired), removed=removed)
            note = f"removed {', '.join(removed)} from {desired}, as that made its apply invalid"
            self._event(about, desired, "Repaired", note, warning=True)
        if result.action == "recreated" and not dry_run:
            self._log().info("recreated an object", object=str(desired), policy=desired.recreate)
            note = f"deleted {desired} and created it again, as it refused a change"
            self._event(about, desired, "Recreated", note, warning=False)
        return result

    async def create_if_missing(self, obj: Any, owned_by: Any) -> Any:
        kind, shared = kind_of(obj), self._shared
        owner = None if owned_by is None else await self._owners.of(owned_by)
        cache, desired, entry = await self._prepare(kind, obj, owner, {})
        if entry is None:
            write = Write("create", desired.resource, desired.key, desired.body)
            if owner is not None:
                await self._owners.check(owner)
            try:
                entry = shared.cluster.uncached_entry(await shared.client.raw.write(write))
            except AlreadyExists:
                if (entry := await shared.cluster.fetch(cache, desired.key)) is None:
                    raise
        if owner is not None and entry.owner is not None and entry.owner.uid != owner.uid:
            await self._refuse(cache, entry, owner)
        if owner and entry.owner and entry.owner.api_version != owner.resource.gvk.api_version:
            entry = await self._follow_version(desired, entry, owner)
        return cache.decode(kind, entry)

    async def _follow_version(self, desired: Desired, entry: Entry, owner: Owner) -> Entry:
        """The garbage collector ignores a reference to a version that is no longer served."""

        def compute(stored: Stored) -> Stored | None:
            old = stored["metadata"].get("ownerReferences") or []
            version = {"apiVersion": owner.reference["apiVersion"]}
            new = [each | version if each["uid"] == owner.uid else each for each in old]
            return None if new == old else {"metadata": {"ownerReferences": new}}

        shared, stored = self._shared, msgspec.json.decode(entry.data)
        try:
            reply = await patch_guarded(shared.client, desired.resource, stored, compute)
        except Forbidden as error:
            event = "cannot update the version in an owner reference"
            shared.warn_once(event, str(desired.resource), error)
            return entry
        return shared.cluster.uncached_entry(reply) if reply else entry

    async def prune(self, owned_by: Any) -> None:
        shared, owner = self._shared, await self._owners.of(owned_by)
        if not shared.owns:
            raise PermanentError("prune looks among the controller's `owns`, which is empty")
        for kind in shared.owns:
            cache = shared.caches.get(kind) or await shared.cache_for(kind)
            await self._view.make_current(cache, owner.key.namespace)
            assert cache.resource is not None
            gvk = cache.resource.gvk
            for entry in cache.owned_by(owner.uid):
                if (gvk.group, gvk.kind, entry.key) not in self._named:
                    await self._delete_if_ours(cache, gvk, entry, owner)

    async def _delete_if_ours(self, cache: Cache, gvk: GVK, entry: Entry, owner: Owner) -> None:
        """The version guards against a child that was orphaned while the cache lagged."""
        shared, uid = self._shared, entry.uid
        for attempt in range(1, _ATTEMPTS + 1):
            made_here = any(
                manager == shared.field_manager and owner.uid.encode() in fields
                for (manager, _), fields in entry.managed.items()
            )
            owned = entry.owner is not None and entry.owner.uid == owner.uid
            if entry.uid != uid or entry.terminating or not (made_here and owned):
                return
            if is_in_a_set(entry, shared.field_manager):
                return  # Its manifest names the owner, but it is its set that prunes it.
            await self._owners.check(owner)
            try:
                await shared.client.delete(
                    gvk,
                    entry.key,
                    uid=uid,
                    resource_version=entry.version,
                    propagation="Background",
                )
            except Conflict:
                if attempt == _ATTEMPTS:
                    raise
                if (live := await shared.cluster.fetch(cache, entry.key)) is not None:
                    entry = live
                    continue
            return

    async def _prepare(
        self, kind: Kind, obj: Any, owner: Owner | None, terms: dict[str, Any]
    ) -> tuple[Cache, Desired, Entry | None]:
        shared = self._shared
        cache = shared.caches.get(kind) or await shared.cache_for(kind)
        if (resource := cache.resource) is None:
            raise PermanentError(f"{cache.name} is fed by a custom source; use ctx.client")
        namespace, name = Key.of(obj)
        if not name:
            raise PermanentError(f"the {cache.name} has no name; for generateName use ctx.client")
        home = (owner is not None and owner.key.namespace) or self._view.namespace
        key = scoped_key(cache, name, namespace or home)
        reference = None if owner is None else owner.reference
        desired = Desired(obj, resource, key, owner=reference, **terms)
        if owner is not None and owner.key.namespace not in ("", key.namespace):
            where = "in another namespace" if key.namespace else "that is cluster-scoped"
            raise PermanentError(
                f"{owner} cannot own {desired}: Kubernetes does not honour a namespaced owner of "
                f"an object {where}; use a finalizer instead"
            )
        self._named.add((resource.gvk.group, resource.gvk.kind, key))
        source, entry = await self._view.read(cache, key)
        if entry is not None and not source.whole:
            entry = await shared.cluster.fetch(cache, key)
        return cache, desired, entry

    async def _refuse(self, cache: Cache, live: Entry, owner: Owner) -> None:
        """Raise for an object that has another owner."""
        assert live.owner is not None
        other, name = live.owner, (owner.resource.gvk.kind, owner.key.name)
        if same_name := (other.kind, other.name) == name:
            # Two owners with one name cannot both exist. If ours is the one that is gone, say so.
            await self._owners.check(owner, again=True, adopting=True)
            same_name = other.api_version.rpartition("/")[0] == owner.resource.gvk.group
        error = _taken(cache, live, f'belongs to {other.kind} "{other.name}" (UID {other.uid})')
        if same_name or live.terminating:
            error.details = {"causes": [{"reason": LEAVING}]}
        raise error

    def _log(self) -> Logger:
        return Logger(**self._view.run.log_fields())

    def _event(self, about: Any, desired: Desired, reason: str, note: str, warning: bool) -> None:
        own = self._shared.own
        if about is None and own is not None and own.resource is not None:
            entry = own.get(self._view.run.key)
            about = entry and msgspec.json.decode(entry.data)
        self._shared.event(about or desired.body, reason, note, warning)


def _taken(cache: Cache, live: Entry, cause: str) -> AlreadyExists:
    message = f'{cache.name} "{live.key}" already exists and {cause}'
    return AlreadyExists(message, 409, "AlreadyExists")
