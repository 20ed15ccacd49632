"""Keeps a run from creating, adopting or deleting children for an owner that is going.

The cache cannot tell: the garbage collector acts within milliseconds, and the watch of the children
may report that before the watch of the owner does. So the server is asked.
"""

import asyncio
from typing import Any

from controllerkit.apply import entry_of
from controllerkit.client import ApiResource
from controllerkit.controller.context.guarded_patch import lacking
from controllerkit.controller.context.run_view import RunView
from controllerkit.errors import Forbidden, KindNotServed, NotReady, PermanentError
from controllerkit.objects import Key, kind_of, metadata_of
from controllerkit.watch import Entry

# While one of these is on an owner, the garbage collector deletes or orphans each child it finds.
_COLLECTING = frozenset({"foregroundDeletion", "orphan"})
# The key is run again after this long, since `when` may ignore the removal of such a finalizer.
_COLLECTOR_SECONDS = 2


class OwnerGone(NotReady):
    """The owner no longer exists, so it can never have a child again."""


class Owner:
    """An owner as a run passed it, and the reference that its children get."""

    __slots__ = ("key", "metadata", "obj", "reference", "resource", "uid")

    def __init__(self, obj: Any, resource: ApiResource) -> None:
        self.obj, self.resource = obj, resource
        self.metadata = metadata = metadata_of(obj)
        self.key = Key(metadata.namespace, metadata.name)
        if not metadata.uid:
            raise PermanentError(f'the owner "{self.key}" has no UID; pass one that was read')
        self.uid = metadata.uid
        self.reference = {
            "apiVersion": resource.gvk.api_version,
            "kind": resource.gvk.kind,
            "name": metadata.name,
            "uid": metadata.uid,
            "controller": True,
            "blockOwnerDeletion": True,
        }

    def __str__(self) -> str:
        return f'{self.resource.gvk.kind} "{self.key}"'


class Owners:
    """What one run has learnt of its children's owners."""

    def __init__(self, view: RunView) -> None:
        self._view = view
        self._seen: dict[str, Entry] = {}
        self._last: Owner | None = None
        self._turn: asyncio.Lock | None = None

    async def of(self, obj: Any) -> Owner:
        if self._last is None or self._last.obj is not obj:
            shared, kind = self._view.shared, kind_of(obj)
            resource = cache.resource if (cache := shared.caches.get(kind)) else None
            self._last = Owner(obj, resource or await shared.client.resolve(kind))
        return self._last

    async def check(self, owner: Owner, *, again: bool = False, adopting: bool = False) -> bool:
        """Raise `NotReady` unless the owner may get or lose a child. Say if it is terminating.

        Only its own clean-up may go on with a terminating owner. The server is asked once in a
        run, or `again` when the run has since seen what the garbage collector may have done.
        """
        self._turn = self._turn or asyncio.Lock()
        async with self._turn:
            try:
                live = await self._read(owner, again)
            except Forbidden as error:
                self._refuse_if_foreign(owner)
                raise lacking(error, "get", owner.resource, "writing a child") from None
        if live is None:
            self._refuse_if_foreign(owner)
            raise OwnerGone("Terminating", f"{owner} is gone")
        if not live.terminating:
            return False
        if not (self._is_finalizing(live) and owner.metadata.deletion_timestamp):
            raise NotReady("Terminating", f"{owner} is being deleted")
        if not adopting and not _COLLECTING.isdisjoint(live.finalizers):
            message = f"the garbage collector is still at work on the children of {owner}"
            raise NotReady("Terminating", message, after=_COLLECTOR_SECONDS)
        return True

    def _refuse_if_foreign(self, owner: Owner) -> None:
        if self._view.is_foreign(owner.key, owner.uid):
            raise PermanentError(
                f"{owner} is in another cluster than its child, whose garbage collector would "
                "delete the child at once; leave out `owner`, or use `apply_set` and a finalizer"
            )

    async def _read(self, owner: Owner, again: bool) -> Entry | None:
        if again or owner.uid not in self._seen:
            self._seen.pop(owner.uid, None)
            shared = self._view.shared
            try:
                data = await shared.client.raw.get(owner.resource, owner.key)
            except KindNotServed:
                return None  # Its CRD was deleted.
            if data is None or (live := entry_of(data, shared.manager.name)).uid != owner.uid:
                return None
            self._seen[owner.uid] = live
        return self._seen[owner.uid]

    def _is_finalizing(self, live: Entry) -> bool:
        """Whether this is a `cleanup`, or a reconcile that keeps a finalizer by hand."""
        shared = self._view.shared
        # The default name of a manager is also that of every plain client.
        ours = {shared.field_manager, shared.manager.name} - {"controllerkit"}
        return self._view.run.cleaning or any(
            manager in ours and b'"f:finalizers"' in fields
            for (manager, _), fields in live.managed.items()
        )
