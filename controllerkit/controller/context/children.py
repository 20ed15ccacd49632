"""Applying and creating objects, without ever taking one that has another owner."""

from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec

from controllerkit._calls import current_calls
from controllerkit._log import Logger
from controllerkit.apply import (
    Applied,
    BadArgument,
    Check,
    Claim,
    Desired,
    Postponed,
    apply,
    apply_edits,
    other_controller,
)
from controllerkit.client import Write
from controllerkit.cluster import scoped_key
from controllerkit.controller.context.guarded_patch import Stored, lacking, patch_guarded
from controllerkit.controller.context.owners import Owner, Owners
from controllerkit.controller.context.pruning import Identity, Pruning
from controllerkit.controller.context.run_view import RunView
from controllerkit.controller.loop.run import LEAVING
from controllerkit.errors import AlreadyExists, Conflict, Forbidden, NotReady, PermanentError
from controllerkit.objects import Key, Kind, kind_of, metadata_of
from controllerkit.watch import Cache, Entry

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
        self._named: set[Identity] = set()

    async def apply_if_changed(self, obj: Any, owned_by: Any, adopt: bool, **terms: Any) -> Any:
        kind, shared = kind_of(obj), self._shared
        owner = None if owned_by is None else await self._owners.of(owned_by)
        made_by = None if owner else shared.field_manager
        former = shared.controller.former_field_manager if owner else None
        cache, desired, cached = await self._prepare(
            kind, obj, owner, made_by=made_by, former=former, **terms
        )
        if (uid := desired.uid_as_read(cached)) and not self._is_copy(desired, uid):
            entry = await self._edit(cache, desired, cached, owner, adopt)
        elif cached is not None and shared.applied[cache].is_settled(desired, cached):
            entry = cached
        else:
            about = owner and owner.obj
            check = (
                partial(self._check_child, cache, desired, cached, owner, adopt) if owner else None
            )
            try:
                with self._reporting_fights(desired, about):
                    try:
                        result = await self._converge(
                            cache, desired, cached, check, adopt and not owner
                        )
                    except _StaysOrphan:
                        desired = Desired(obj, desired.resource, desired.key, **terms)
                        live = await shared.cluster.fetch(cache, desired.key)
                        result = await self._converge(cache, desired, live, None, adopt)
            except Postponed as wait:
                entry = self._try_again_later(wait)
            except Forbidden as error:
                return self._pass_over(desired, error)
            else:
                entry = self._report(cache, desired, result, about).entry
        self._view.note_read((entry,))
        return cache.decode(kind, entry)

    async def apply_member(
        self, cache: Cache, desired: Desired, live: Entry | None, check: Check, dry_run: bool
    ) -> Applied:
        """Apply an object of a set, which has its own rules for what may be taken over."""
        uid = desired.uid_as_read(None)
        if uid and self._view.as_read(uid, None) and not self._is_copy(desired, uid):
            check = partial(_check_is_as_read, desired, check)
            if live is None or live.version != metadata_of(desired.obj).resource_version:
                # A set's cache has only its members, and may be behind the one that was read.
                live = await self._shared.cluster.fetch(cache, desired.key)
        with self._reporting_fights(desired, None):
            result = await self._converge(cache, desired, live, check, False, dry_run)
        return self._report(cache, desired, result, None, dry_run)

    async def _check_child(
        self,
        cache: Cache,
        desired: Desired,
        cached: Entry | None,
        owner: Owner,
        adopt: bool,
        live: Entry | None,
    ) -> None:
        """Raise unless `live` is the owner's child, or may become it."""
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

    def _is_copy(self, desired: Desired, uid: str) -> bool:
        """Whether the run read the object with this UID under another name, or elsewhere."""
        if (found := self._view.as_read(uid, None)) is None:
            return False
        view, entry = found
        if entry.key != desired.key:
            return True
        if view.cluster is not self._shared.cluster:
            return not self._shared.has_cached(desired.key, uid)
        return bool(msgspec.json.decode(entry.data).get("kind") != desired.resource.gvk.kind)

    async def _edit(
        self, cache: Cache, desired: Desired, cached: Entry | None, owner: Owner | None, adopt: bool
    ) -> Entry:
        if desired.recreate or desired.take_over or desired.has_initial:
            raise BadArgument(
                f"{desired} was read, so only its edits are applied; for `initial`, `recreate` or "
                "`take_over`, build it afresh or clear metadata.uid"
            )
        version, memory = metadata_of(desired.obj).resource_version, self._shared.applied[cache]
        found = self._view.as_read(desired.uid_as_read(cached) or "", version)
        check = partial(self._check_child, cache, desired, cached, owner, adopt) if owner else None
        client, as_read = self._shared.client, found and found[1]
        try:
            return await apply_edits(client, desired, as_read, cached, check, memory)
        except _StaysOrphan:
            orphan = Desired(desired.obj, desired.resource, desired.key)
            return await apply_edits(client, orphan, as_read, None, None, memory)

    def _converge(
        self,
        cache: Cache,
        desired: Desired,
        live: Entry | None,
        check: Check | None,
        adopt: bool,
        dry_run: bool = False,
    ) -> Awaitable[Applied]:
        """Apply for this run's key, with this controller's memory of `cache`."""
        return apply(
            self._shared.client,
            desired,
            live,
            check=check,
            claim=self._claim(cache, desired, live, adopt),
            memory=self._shared.applied[cache],
            writer=self._view.run.key,
            dry_run=dry_run,
            patience=_RECREATE_PATIENCE,
        )

    def _try_again_later(self, wait: Postponed) -> Entry:
        """An object that has to wait is returned as it is. Without one, the run waits too."""
        if wait.live is None:
            raise NotReady(wait.reason, str(wait), after=wait.after) from None
        if (run := self._view.run).active:
            self._shared.keys.queue.add_after(run.key, wait.after)
        return wait.live

    def _pass_over(self, desired: Desired, error: Forbidden) -> Any:
        """Raise `error`, but only at the run's end if it says that another namespace is going.

        One namespace that is stuck must not keep a loop from the others, nor from its prune.
        """
        run, calls = self._view.run, current_calls.get()
        home = (run.key.namespace or run.key.name) if isinstance(run.key, Key) else None
        is_elsewhere = error.has_cause("NamespaceTerminating") and desired.key.namespace != home
        if not is_elsewhere or run.cleaning or calls is None or calls.ended or calls.daemon:
            raise error
        calls.wait = calls.wait or error
        return desired.obj

    @contextmanager
    def _reporting_fights(self, desired: Desired, about: Any) -> Iterator[None]:
        try:
            yield
        except Postponed as wait:
            if wait.is_news:
                self._log().warning("another writer undoes an apply", cause=str(wait))
                self._event(about, desired, wait.reason, str(wait), warning=True)
            raise

    def _report(
        self, cache: Cache, desired: Desired, result: Applied, about: Any, dry_run: bool = False
    ) -> Applied:
        """Tell of what was out of the ordinary, on `about` or else on the reconciled object."""
        if cache.get(desired.key) is None:
            # No watch will say when the object is gone.
            self._shared.applied[cache].forget_unless_needed(desired, result.entry)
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

    def _claim(self, cache: Cache, desired: Desired, live: Entry | None, adopt: bool) -> Claim:
        own, run = self._shared.own, self._view.run
        if own is None:
            return Claim(adopt)
        uid = entry.uid if (entry := own.get(run.key)) is not None else None
        if desired.key != run.key or own.resource is None or _kind(own) != _kind(cache):
            return Claim(adopt, uid)
        if desired.recreate:
            raise BadArgument(f"recreate is refused for {desired}: it is the reconciled object")

        def absent() -> Exception:
            changes = run.activity.changes if run.activity else ()
            if live is not None or any(c.cache is own and c.new is None for c in changes):
                return NotReady("Terminating", f"{desired} is gone")
            return PermanentError(
                f"{desired} does not exist, and no apply creates the reconciled object; return "
                "when `ctx.get` gives None, or create it with `ctx.create_if_missing`"
            )

        return Claim(adopt, uid if live is None else live.uid, absent)

    async def create_if_missing(self, obj: Any, owned_by: Any) -> Any:
        kind, shared = kind_of(obj), self._shared
        owner = None if owned_by is None else await self._owners.of(owned_by)
        cache, desired, entry = await self._prepare(kind, obj, owner)
        if entry is None:
            write = Write("create", desired.resource, desired.key, desired.body, source=obj)
            if owner is not None:
                await self._owners.check(owner)
            try:
                entry = shared.cluster.uncached_entry(await shared.client.raw.write(write))
            except AlreadyExists:
                if (entry := await shared.cluster.fetch(cache, desired.key)) is None:
                    raise
            except Forbidden as error:
                return self._pass_over(desired, error)
        if owner is not None and entry.owner is not None and entry.owner.uid != owner.uid:
            await self._refuse(cache, entry, owner)
        if owner and entry.owner and entry.owner.api_version != owner.resource.gvk.api_version:
            entry = await self._follow_version(desired, entry, owner)
        self._view.note_read((entry,))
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
            purpose = "updating the version in an owner reference"
            raise lacking(error, "patch", desired.resource, purpose) from None
        return shared.cluster.uncached_entry(reply) if reply else entry

    async def may_prune(self, owned_by: Any) -> bool:
        """If not, no call that the run has yet to make can give `prune` anything to do."""
        return await self._pruning().has_work(await self._owners.of(owned_by), self._named)

    async def prune(self, owned_by: Any) -> None:
        await self._pruning().prune(await self._owners.of(owned_by), self._named)

    def _pruning(self) -> Pruning:
        return Pruning(self._view, self._owners)

    async def _prepare(
        self, kind: Kind, obj: Any, owner: Owner | None, **terms: Any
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
        self._view.check_write_scope(key, resource)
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
        if same_name and not live.terminating:
            raise await self._pruning().make_way(cache, live, owner)
        error = _taken(cache, live, f"belongs to {other_controller(live, owner.uid)}")
        if live.terminating:
            raise AlreadyExists(str(error), 409, error.reason, {"causes": [{"reason": LEAVING}]})
        raise error

    def _log(self) -> Logger:
        return Logger(**self._view.run.log_fields())

    def _event(self, about: Any, desired: Desired, reason: str, note: str, warning: bool) -> None:
        own = self._shared.own
        if about is None and own is not None and own.resource is not None:
            entry = own.get(self._view.run.key)
            about = entry and msgspec.json.decode(entry.data)
        self._shared.event(about or desired.body, reason, note, warning)


async def _check_is_as_read(desired: Desired, check: Check, live: Entry | None) -> None:
    """A set applies the whole of an object that was read, which would undo any later change."""
    read = metadata_of(desired.obj)
    if (
        live is None
        or live.uid != read.uid
        or read.resource_version not in (None, "", live.version)
    ):
        raise Conflict(f"{desired} was changed or deleted after it was read", 409, "Conflict")
    await check(live)


def _kind(cache: Cache) -> tuple[str, str] | None:
    return cache.gvk and (cache.gvk.group, cache.gvk.kind)


def _taken(cache: Cache, live: Entry, cause: str) -> AlreadyExists:
    message = f'{cache.name} "{live.key}" already exists and {cause}'
    return AlreadyExists(message, 409, "AlreadyExists")
