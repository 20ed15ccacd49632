"""Sets in a reconcile: their objects are read from caches, and a change to one wakes the key.

The caches hold only objects that have a set's label. A set subscribes to each by one query for its
own label, and a cache is released once no set is subscribed to it.
"""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from controllerkit._tasks import for_each
from controllerkit.apply import Applied, Check, Desired, Postponed
from controllerkit.apply.sets import (
    RECORD_LABEL,
    SET_LABEL,
    Caller,
    Found,
    Member,
    ObjectSet,
    Reference,
    SetName,
    SetResult,
    record_namespace_of,
)
from controllerkit.client import ApiResource
from controllerkit.controller.context.children import Children
from controllerkit.controller.context.run_view import RunView
from controllerkit.controller.field_manager import field_manager_of
from controllerkit.errors import Error, NotReady, PermanentError
from controllerkit.objects import GVK, Key, ListOptions
from controllerkit.watch import UNREADABLE, Cache, Entry, Query, State

_CACHES_AT_ONCE = 32

# A kind, the label that its cache selects, and the cache's namespace (`None` for all).
_CacheId = tuple[GVK, str, str | None]


def _identity(view: RunView, name: str) -> SetName:
    shared, keys = view.shared, view.run.keys
    owner = f"ctx:{view.run.key}"
    if keys.cluster not in (None, shared.cluster.name):
        # The same key runs in other clusters, and may write here too.
        owner += f" in {keys.cluster}"
    # Two members of the fleet may lead to one cluster. Earlier releases left the member out.
    owners = (
        [owner] if shared.cluster.name is None else [f"{owner} on {shared.cluster.name}", owner]
    )
    unnamed = field_manager_of("controllerkit", keys.name)
    managers = dict.fromkeys((shared.field_manager, unnamed))
    _, *former = (
        SetName(manager, each, name, lacks_member=each != owners[0])
        for manager in managers
        for each in owners
    )
    return SetName(shared.field_manager, owners[0], name, tuple(former))


class TrackedSet:
    """One call of `apply_set` or `delete_set`. It is also that set's `Access` to its objects."""

    patience = 0.0  # The deletion wakes the key.

    def __init__(
        self, view: RunView, children: Children, name: str, record_namespace: str | None
    ) -> None:
        shared = view.shared
        self._view = view
        self._shared = shared
        self._children = children
        self._name = _identity(view, name)
        namespace = shared.client.namespace if record_namespace is None else record_namespace
        record = f"the set {self._name.id}, recorded in {namespace}"
        shared.keys.subscribe(view.run, shared.set_members, record)
        self._applied = shared.set_members.applied.setdefault(children, set())
        # A manager that is limited to namespaces may not be allowed to watch all of them.
        scope = shared.cluster.caches.namespaces
        self._limited = scope is not None
        self._caches: dict[_CacheId, Cache | Error] = {}
        self._starting: dict[_CacheId, asyncio.Lock] = {}
        self._watched = {(c.gvk, c.options.namespace): c for c in self._subscribed_caches()}
        key, in_member = view.run.key, shared.cluster.name is not None
        own = shared.own.get(key) if shared.own is not None and isinstance(key, Key) else None
        follows_kubeconfig = in_member and record_namespace is None
        caller = Caller(
            memory=shared.set_members.memory(record, key),
            search=shared.set_members.search,
            namespace=view.namespace,
            scope=scope or (),
            is_hub=not in_member,
            installation=shared.manager.client.namespace if follows_kubeconfig else "",
            has_name=shared.controller.has_name,
            finalizers=() if shared.controller.has_name else shared.controller.finalizers,
            uid=None if own is None else own.uid,
            cleaning=view.run.cleaning,
        )
        self._set = ObjectSet(shared.client, self, self._name, namespace, caller)

    async def apply_set(
        self,
        objects: Iterable[Any],
        namespace: str | None,
        *,
        dry_run: bool,
        orphan: bool,
        **keywords: Any,
    ) -> SetResult:
        if not (orphan or self._shared.controller.finalizers):
            raise PermanentError(
                f"nothing would delete {self._name} when its owner goes; give the controller a "
                "finalizer whose cleanup calls delete_set, or pass orphan=True to leave the objects"
            )
        if not dry_run:
            if self._name.name in self._applied:
                raise PermanentError(
                    f"{self._name} was already applied in this run, and a second call would prune "
                    "the objects of the first; pass them at once, give each call its own name, or "
                    "return ck.Requeue() after the first if the second is a later state"
                )
            self._applied.add(self._name.name)
        with self._unsubscribing(complete=not dry_run):
            try:
                return await self._set.apply(
                    objects, namespace, self._view.namespace, dry_run=dry_run, **keywords
                )
            except Postponed as wait:
                raise NotReady(wait.reason, str(wait), after=wait.after) from None

    async def delete_set(self) -> SetResult:
        with self._unsubscribing(complete=True):
            # Raised inside the block, so the kinds of later phases stay watched. Their caches
            # are how the objects are found if someone deletes the record meanwhile.
            if (waiting := await self._set.delete()) is not None:
                raise NotReady("Deleting", waiting)
        self._applied.discard(self._name.name)
        return self._set.result

    async def get(self, resource: ApiResource, key: Key, *, expected: bool) -> Entry | None:
        cache = await self._watch(self._cache_id(resource, key), *key)
        entry = cache.get(key)
        if entry is not None and entry.labels.get(SET_LABEL) != self._name.id:
            # The object is another set's. Run this key again when that set has pruned it.
            self._shared.keys.subscribe(self._view.run, self._shared.readers[cache], key)
        return entry

    async def peek(self, resource: ApiResource, key: Key) -> Entry | None:
        gvk, _, namespace = self._cache_id(resource, key)
        cache = self._watched.get((gvk, namespace))
        if cache is None or cache.state is not State.RUNNING:
            return None
        await self._view.make_current(cache, *key)
        return cache.get(key)

    def cached(self) -> Iterator[tuple[ApiResource, Entry]]:
        for cache in self._watched.values():
            if (resource := cache.resource) is not None:
                yield from ((resource, e) for e in cache.select(self._query(cache, SET_LABEL)))

    async def members_like(self, new: list[Member], name: SetName, is_empty: bool) -> list[Found]:
        found: list[Found] = []
        resources = {self._cache_id(m.resource, m.reference.key): m.resource for m in new}

        async def search(cache_id: _CacheId) -> None:
            with suppress(Error):
                cache, resource = await self._watch(cache_id), resources[cache_id]
                for each in name.by_id.values():
                    query = cache.query(ListOptions(labels={SET_LABEL: each.id}), None)
                    for entry in list(cache.select(query)):
                        if await name.marks(self._shared.client, resource, entry):
                            reference = Reference(resource.gvk, entry.key)
                            marks = each.id, each.field_manager, record_namespace_of(entry)
                            found.append(Found(reference, entry.uid, *marks))

        await for_each(resources, search, _CACHES_AT_ONCE)
        # The set's own roles or CRDs may be what these caches lack, so they get another try.
        self._caches = {at: c for at, c in self._caches.items() if not isinstance(c, Error)}
        return found

    async def get_record(self, resource: ApiResource, key: Key) -> Entry | None:
        return (await self._watch((resource.gvk, RECORD_LABEL, key.namespace), *key)).get(key)

    async def apply(
        self, desired: Desired, live: Entry | None, check: Check, dry_run: bool
    ) -> Applied:
        cache = self._caches[self._cache_id(desired.resource, desired.key)]
        assert isinstance(cache, Cache)
        return await self._children.apply_member(cache, desired, live, check, dry_run)

    def _cache_id(self, resource: ApiResource, key: Key) -> _CacheId:
        return resource.gvk, SET_LABEL, (key.namespace or None) if self._limited else None

    async def _watch(
        self, cache_id: _CacheId, namespace: str | None = None, name: str | None = None
    ) -> Cache:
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
        await self._view.make_current(cache, namespace, name)
        return cache

    async def _subscribe(self, gvk: GVK, label: str, namespace: str | None) -> Cache:
        shared, options = self._shared, ListOptions(namespace, labels=label)
        cache = await shared.hold(shared.cluster.caches.acquire_exactly(gvk, options), keep=False)
        shared.keys.subscribe(self._view.run, shared.readers[cache], self._query(cache, label))
        return cache

    def _query(self, cache: Cache, label: str) -> Query:
        return cache.query(ListOptions(labels={label: self._name.id}), None)

    def _subscribed_caches(self) -> list[Cache]:
        """The caches in which this run or an earlier one subscribed to the set's objects."""
        mine = f"{SET_LABEL}={self._name.id}"
        reads = self._shared.keys.peek(self._view.run.key).reads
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
                    shared.keys.unsubscribe(self._view.run, shared.readers[cache], query)
