"""Deleting children: those that a run no longer names, and those of a deleted namesake."""

import asyncio
from collections.abc import Collection

from controllerkit._text import abridged
from controllerkit.apply import (
    entry_of,
    is_our_child,
    why_child_stays,
)
from controllerkit.controller.context.owners import Owner, Owners
from controllerkit.controller.context.run_view import RunView
from controllerkit.errors import AlreadyExists, Conflict, NotReady, PermanentError
from controllerkit.objects import GVK, Key
from controllerkit.watch import Cache, Entry

# A kind's group and name, and an object's key.
Identity = tuple[str, str, Key]

_ATTEMPTS = 4
_MOST_NAMED = 5
# How long the garbage collector has to remove the child of a deleted owner.
_COLLECTOR_PATIENCE = 10.0
_NOT_OURS = "this controller did not make it"
_NO_NAME = (
    "prune needs a name that tells this operator's children from another's: give the Manager "
    'name="my-operator", or name="controllerkit" to keep its field manager'
)


class Pruning:
    def __init__(self, view: RunView, owners: Owners) -> None:
        self._view = view
        self._shared = view.shared
        self._owners = owners

    async def _caches(self, owner: Owner) -> list[Cache]:
        shared = self._shared
        if not shared.controller.has_name:
            raise PermanentError(_NO_NAME)
        if not shared.controller.owns:
            raise PermanentError("prune looks among the controller's `owns`, which is empty")
        caches = []
        for kind in shared.controller.owns:
            caches.append(cache := shared.caches.get(kind) or await shared.cache_for(kind))
            await self._view.make_current(cache, owner.key.namespace)
        return caches

    async def has_work(self, owner: Owner, named: Collection[Identity]) -> bool:
        for cache in await self._caches(owner):
            if cache.narrowed or cache.options.namespace:
                return True  # It must check that the cache would show each child.
            group, _, kind = _gvk(cache)
            for entry in cache.owned_by(owner.uid):
                if (group, kind, entry.key) not in named:
                    return True
        return False

    async def prune(self, owner: Owner, named: Collection[Identity]) -> None:
        shared, spared = self._shared, []
        for cache in await self._caches(owner):
            gvk, seen = _gvk(cache), shared.applied[cache].spared
            keys = (key for group, name, key in named if (group, name) == (gvk.group, gvk.kind))
            for entry in await self._view.children_in(cache, owner.uid, keys):
                state = (entry.uid, entry.version)
                if (gvk.group, gvk.kind, entry.key) in named or seen.get(entry.key) == state:
                    continue
                if (reason := await self._delete(cache, entry, owner.uid, owner)) is not None:
                    if reason != _NOT_OURS and seen.get(entry.key, "?")[0] != entry.uid:
                        spared.append(f'{gvk.kind} "{entry.key.name}" ({reason})')
                    seen[entry.key] = state
        if spared:
            note = (
                f"prune leaves {', '.join(abridged(spared, _MOST_NAMED))}; "
                'the annotation controllerkit.dev/prune: "enabled" lets it delete such a child'
            )
            shared.event(owner.obj, "NotPruned", note, False)

    async def make_way(self, cache: Cache, live: Entry, owner: Owner) -> Exception:
        """Deal with the child of a deleted owner of the same name. Return how the run ends."""
        assert live.owner is not None
        what = f'{_gvk(cache).kind} "{live.key}" belongs to an earlier {owner}, which was deleted'
        now, waiting = asyncio.get_running_loop().time(), self._shared.applied[cache].in_the_way
        if waiting.get(live.key, "?")[0] != live.uid:
            waiting[live.key] = (live.uid, now)
        if (left := waiting[live.key][1] + _COLLECTOR_PATIENCE - now) > 0:
            return NotReady("Terminating", what, after=left)
        if not self._shared.controller.has_name:
            reason: str | None = "neither the manager nor the controller has a name"
        else:
            reason = await self._delete(cache, live, live.owner.uid, owner)
        if reason is None:
            return NotReady("Terminating", what, after=1)
        message = f"{what}. It is not replaced, as {reason}; delete it, or remove its owner"
        return AlreadyExists(message, 409, "AlreadyExists")

    async def _delete(self, cache: Cache, seen: Entry, parent: str, owner: Owner) -> str | None:
        """Delete a child of the owner with the UID `parent`, or say why it stays.

        The version guards against a child that was orphaned or annotated while the cache lagged.
        """
        shared, attempts = self._shared, 0
        # A transform may have removed the annotations.
        entry = seen if cache.whole else await shared.cluster.fetch(cache, seen.key)
        while entry is not None and entry.uid == seen.uid and not entry.terminating:
            if (reason := await self._why_kept(cache, entry, parent, owner)) is not None:
                return reason
            await self._owners.check(owner)
            try:
                await shared.client.delete(
                    _gvk(cache),
                    entry.key,
                    uid=entry.uid,
                    resource_version=entry.version,
                    propagation="Background",
                )
            except Conflict:
                if (attempts := attempts + 1) == _ATTEMPTS:
                    raise
                entry = await shared.cluster.fetch(cache, entry.key)
            else:
                break
        return None

    async def _why_kept(self, cache: Cache, entry: Entry, parent: str, owner: Owner) -> str | None:
        manager = self._shared.field_manager
        if not is_our_child(entry, manager, parent, owner.metadata.labels):
            return _NOT_OURS
        writers, former = {manager: entry}, self._shared.controller.former_field_manager
        if former is not None and former in entry.managers:
            assert cache.resource is not None
            if data := await self._shared.client.raw.get(cache.resource, entry.key):
                writers[former] = entry_of(data, former)
        return why_child_stays(_gvk(cache), parent, manager, writers)


def _gvk(cache: Cache) -> GVK:
    assert cache.resource is not None
    return cache.resource.gvk
