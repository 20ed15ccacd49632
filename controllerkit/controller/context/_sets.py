"""Sets in a reconcile: their objects are read from caches, and a change to one wakes the key.

The caches hold only objects that have a set's label. A set subscribes to each by one query for its
own label, and a cache is released once no set is subscribed to it.
"""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from controllerkit.apply import (
    RECORD_LABEL,
    SET_LABEL,
    Applied,
    Check,
    Desired,
    ObjectSet,
    Postponed,
    SetName,
    SetResult,
)
from controllerkit.client import ApiResource
from controllerkit.controller.context._children import Children
from controllerkit.controller.context._view import RunView
from controllerkit.errors import Error, NotReady
from controllerkit.objects import GVK, Key, ListOptions
from controllerkit.watch import UNREADABLE, Cache, Entry, Query, State

# A kind, the label that its cache selects, and the cache's namespace (`None` for all).
_CacheId = tuple[GVK, str, str | None]


class TrackedSet:
    """One call of `apply_set` or `delete_set`. It is also that set's `Access` to its objects."""

    def __init__(
        self, view: RunView, children: Children, name: str, record_namespace: str | None
    ) -> None:
        shared = view.shared
        self._view = view
        self._shared = shared
        self._children = children
        owner, runs_in = f"ctx:{view.run.key}", shared.schedule.cluster
        if runs_in not in (None, shared.cluster.name):
            # The same key runs in other clusters, and may write here too.
            owner += f" in {runs_in}"
        self._name = SetName(shared.field_manager, owner, name)
        namespace = shared.client.namespace if record_namespace is None else record_namespace
        record = f"the set {self._name.id}, recorded in {namespace}"
        shared.tracker.subscribe(view.run, shared.set_members, record)
        seen = shared.set_members.uids(record, view.run.key)
        self._set = ObjectSet(shared.client, self, self._name, namespace, seen)
        # A manager that is limited to namespaces may not be allowed to watch all of them.
        self._limited = shared.cluster.caches.namespaces is not None
        self._caches: dict[_CacheId, Cache | Error] = {}
        self._starting: dict[_CacheId, asyncio.Lock] = {}
        self._watched = {(c.gvk, c.options.namespace): c for c in self._subscribed_caches()}

    async def apply_set(
        self,
        objects: Iterable[Any],
        namespace: str | None,
        *,
        dry_run: bool,
        orphan: bool,
        **keywords: Any,
    ) -> SetResult:
        with self._unsubscribing(complete=not dry_run):
            try:
                namespace = namespace or self._view.namespace
                return await self._set.apply(objects, namespace, dry_run=dry_run, **keywords)
            except Postponed as wait:
                raise NotReady(wait.reason, str(wait), after=wait.after) from None

    async def delete_set(self) -> SetResult:
        with self._unsubscribing(complete=True):
            # Raised inside the block, so the kinds of later phases stay watched. Their caches
            # are how the objects are found if someone deletes the record meanwhile.
            if (waiting := await self._set.delete()) is not None:
                raise NotReady("Deleting", waiting)
        return self._set.result

    async def get(self, resource: ApiResource, key: Key, *, expected: bool) -> Entry | None:
        cache = await self._watch(self._cache_id(resource, key))
        entry = cache.get(key)
        if entry is not None and entry.labels.get(SET_LABEL) != self._name.id:
            # The object is another set's. Run this key again when that set has pruned it.
            self._shared.tracker.subscribe(self._view.run, self._shared.readers[cache], key)
        return entry

    async def peek(self, resource: ApiResource, key: Key) -> Entry | None:
        gvk, _, namespace = self._cache_id(resource, key)
        cache = self._watched.get((gvk, namespace))
        return cache.get(key) if cache is not None and cache.state is State.RUNNING else None

    def cached(self) -> Iterator[tuple[GVK, Entry]]:
        for (gvk, _), cache in self._watched.items():
            if gvk is not None:
                yield from ((gvk, entry) for entry in cache.select(self._query(cache, SET_LABEL)))

    async def get_record(self, resource: ApiResource, key: Key) -> Entry | None:
        return (await self._watch((resource.gvk, RECORD_LABEL, key.namespace))).get(key)

    async def apply(
        self, desired: Desired, live: Entry | None, check: Check, dry_run: bool
    ) -> Applied:
        cache = self._caches[self._cache_id(desired.resource, desired.key)]
        assert isinstance(cache, Cache)
        return await self._children.send(cache, desired, live, check=check, dry_run=dry_run)

    def _cache_id(self, resource: ApiResource, key: Key) -> _CacheId:
        return resource.gvk, SET_LABEL, (key.namespace or None) if self._limited else None

    async def _watch(self, cache_id: _CacheId) -> Cache:
        """Start or reuse a cache. One that fails to start is not tried again in this call."""
        if cache_id not in self._caches:
            async with self._starting.setdefault(cache_id, asyncio.Lock()):
                if cache_id not in self._caches:
                    try:
                        self._caches[cache_id] = await self._subscribe(*cache_id)
                    except Error as error:
                        self._caches[cache_id] = error
        if isinstance(cache := self._caches[cache_id], Error):
            raise cache.with_traceback(None)
        await self._view.make_current(cache)
        return cache

    async def _subscribe(self, gvk: GVK, label: str, namespace: str | None) -> Cache:
        shared, options = self._shared, ListOptions(namespace, labels=label)
        cache = await shared.hold(shared.cluster.caches.acquire_exactly(gvk, options), keep=False)
        shared.tracker.subscribe(self._view.run, shared.readers[cache], self._query(cache, label))
        return cache

    def _query(self, cache: Cache, label: str) -> Query:
        return cache.query(ListOptions(labels={label: self._name.id}), None)

    def _subscribed_caches(self) -> list[Cache]:
        """The caches in which this run or an earlier one subscribed to the set's objects."""
        mine = f"{SET_LABEL}={self._name.id}"
        reads = self._shared.tracker.reads.get(self._view.run.key, ())
        found = {r for r, what in reads if isinstance(what, Query) and str(what.labels) == mine}
        # The key may have a set of this name in other clusters too.
        return [cache for cache, readers in self._shared.readers.items() if readers in found]

    @contextmanager
    def _unsubscribing(self, *, complete: bool) -> Iterator[None]:
        """Unsubscribe from kinds that the set no longer holds, and from unreadable caches.

        This cannot be left to the end of the run, because a run that waits or fails keeps all of
        its subscriptions.
        """
        finished = False
        try:
            yield
            finished = complete
        finally:
            shared, used = self._shared, set(self._caches.values())
            for cache in self._subscribed_caches():
                if cache not in used and (finished or cache.state in UNREADABLE):
                    query = self._query(cache, SET_LABEL)
                    shared.tracker.unsubscribe(self._view.run, shared.readers[cache], query)
