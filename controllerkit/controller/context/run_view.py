"""A cluster as one run sees it. Each read subscribes the run's key to what was read."""

import builtins
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from controllerkit._opaque import Opaque
from controllerkit.client import ApiResource
from controllerkit.cluster import Caller, Cluster, OutsideScope, scoped_key
from controllerkit.controller.context.cluster_view import ClusterView
from controllerkit.controller.loop.run import Run
from controllerkit.errors import Error, PermanentError
from controllerkit.objects import Key, Kind, ListOptions, as_key
from controllerkit.watch import Cache, Entry, IndexValue, check_field_selector


def in_another_cluster(key: Key, action: str) -> PermanentError:
    return PermanentError(
        f'cannot {action} "{key}": it is in another cluster than this context; '
        "use the context or the client that read it"
    )


def _uid_of(obj: Any) -> str | None:
    if isinstance(obj, dict):
        return (obj.get("metadata") or {}).get("uid")
    return getattr(obj.metadata, "uid", None)


class RunView(Opaque, eq=False):
    shared: ClusterView
    run: Run
    statuses: dict[str, Any] | None = None  # What this run last wrote, by the object's UID.
    # The UIDs that were read live, by their cluster. A run's views share it.
    live_reads: dict[Cluster, set[str]] = {}
    # What user code was given, and by which cluster. A live read is kept as its JSON until it is
    # asked for. A run's views share this too.
    handed: builtins.list[tuple[ClusterView, Sequence[Entry | bytes]]] = []
    # The first `indexed` items of `handed`, by UID.
    by_uid: dict[str, builtins.list[tuple[ClusterView, Entry]]] | None = None
    indexed: int = 0
    home: ClusterView | None = None  # The cluster of the key, if this view is of another.

    @property
    def namespace(self) -> str:
        key = self.run.key
        return (isinstance(key, Key) and key.namespace) or self.shared.client.namespace

    @property
    def caller(self) -> Caller:
        key, shared = self.run.key, self.shared
        if not isinstance(key, Key):
            return Caller("", shared.controller.named_namespaces)
        # A key that `to_keys` or `enqueue` has merely named opens no namespace.
        home = self.home or shared
        own, pool = home.own, home.cluster.caches
        is_open = own is not None and (pool.is_dynamic(own) or own.informer_for(key) is not None)
        return Caller(
            key.namespace, shared.controller.named_namespaces, is_open or self.run.cleaning
        )

    def on(self, cluster: ClusterView) -> "RunView":
        """The same run in another cluster."""
        home = self.home or self.shared
        return RunView(cluster, self.run, live_reads=self.live_reads, handed=self.handed, home=home)

    def note_read(self, entries: Sequence[Entry | bytes]) -> None:
        """Remember that user code was given these objects of this cluster."""
        self.handed.append((self.shared, entries))

    def as_read(self, uid: str, version: str | None) -> tuple[ClusterView, Entry] | None:
        """The object as user code was given it in this run: at `version`, or else the latest.

        If one version was read both whole and in part, this is the part. What the code holds may
        be either, and only against the part does a missing field never look like an edit.
        """
        reads = self._reads_of(uid)
        if version is None and reads:
            version = reads[-1][1].version
        found = [read for read in reads if read[1].version == version]
        if len(found) > 1:
            return min(found, key=lambda read: len(read[1].data))
        return found[0] if found else None

    def _reads_of(self, uid: str) -> Sequence[tuple[ClusterView, Entry]]:
        if self.by_uid is None:
            self.by_uid = {}
        for view, entries in self.handed[self.indexed :]:
            for each in entries:
                entry = view.cluster.uncached_entry(each) if isinstance(each, bytes) else each
                self.by_uid.setdefault(entry.uid, []).append((view, entry))
        self.indexed = len(self.handed)
        return self.by_uid.get(uid, ())

    def check_write_scope(self, key: Key, resource: ApiResource) -> None:
        """Raise if a namespaced key would write outside the manager's `namespaces`.

        A cluster-scoped key is no tenant's, and may have just made the namespace that it fills.
        """
        if resource.namespaced and isinstance(self.run.key, Key) and self.run.key.namespace:
            self._check_scope("write", resource.gvk, key)

    def _check_scope(self, verb: str, kind: object, key: Key) -> None:
        cluster = self.shared.cluster
        if not cluster.caches.includes(key.namespace):
            with self._within_scope():
                cluster.scope.check(self.caller, key.namespace, f'{verb} {kind} "{key}"')

    @contextmanager
    def _within_scope(self) -> Iterator[None]:
        try:
            yield
        except OutsideScope:
            self.shared.wake_on_new_scope(self.run)
            raise

    async def children_in(
        self, cache: Cache, owner_uid: str, named: Iterable[Key]
    ) -> builtins.list[Entry]:
        """The owner's children, for `prune`. `named` are the objects that this run has applied.

        If the cache is narrowed so as to leave one of those out, it would also miss that child once
        it is no longer wanted. So this raises.
        """
        shared = self.shared
        for key in named if cache.narrowed or cache.options.namespace else ():
            child = None if cache.get(key) else await shared.cluster.fetch(cache, key)
            if child is None or child.owner is None or child.owner.uid != owner_uid:
                continue
            if (shared.field_manager, "Apply") in child.managed and not cache.selects(child):
                raise PermanentError(
                    f"cannot prune {cache.name}: its cache is narrowed to {cache.options!r}, which "
                    f'leaves out the child "{key}"; make the child match, or widen the cache'
                )
        return cache.owned_by(owner_uid)

    def note_live(self, objects: Iterable[Any]) -> None:
        uids = self.live_reads.setdefault(self.shared.cluster, set())
        uids.update(uid for obj in objects if (uid := _uid_of(obj)))

    def is_foreign(self, key: Key, uid: str) -> bool:
        """Whether the run has this object from another cluster, and not from this view's too."""
        here, views = self.shared, self.shared.controller.views()
        if len(views) == 1 or here.has_cached(key, uid):
            return False
        found_in = [cluster for cluster, uids in self.live_reads.items() if uid in uids]
        found_in += [view.cluster for view in views if view.has_cached(key, uid)]
        return bool(found_in) and not any(here.cluster.id.matches(each.id) for each in found_in)

    async def get(self, kind: Kind, key: Key | str) -> tuple[Cache, Entry | None]:
        shared = self.shared
        cache = shared.caches.get(kind) or await shared.cache_for(kind)
        if key is not self.run.key or cache is not shared.own:
            key = scoped_key(cache, key, self.namespace)
            if cache.informer_for(key) is None:
                self._check_scope("read", cache.name, key)
        assert isinstance(key, Key)
        cache, entry = await self.read(cache, key)
        if entry is not None:
            self.handed.append((shared, (entry,)))
        return cache, entry

    async def get_live(self, kind: Kind, key: Key | str) -> Any:
        with self._within_scope():
            key = as_key(key, self.namespace)
            found = await self.shared.cluster.get_live(kind, key, self.caller)
        if found is None:
            return None
        self.note_live((found.obj,))
        self.note_read((found.data,))
        return found.obj

    async def list_live(
        self, kind: Kind, options: ListOptions | None, index: IndexValue | None
    ) -> builtins.list[Any]:
        if index is not None:
            raise ValueError("an index exists only in the cache, so it cannot be read live")
        with self._within_scope():
            found = await self.shared.cluster.list_live(kind, options, self.caller)
        self.note_live(objects := [each.obj for each in found])
        self.note_read([each.data for each in found])
        return objects

    async def read(self, cache: Cache, key: Key) -> tuple[Cache, Entry | None]:
        """Like `get`, for a key that is already checked. Also returns the cache that answered."""
        shared, run, own = self.shared, self.run, self.shared.own
        if own is not None and key == run.key and own.same_kind(cache):
            # The key's own object is read from the controller's cache, and needs no subscription:
            # `when` decides which of its changes wake the key.
            try:
                await shared.cluster.make_current(own, key.namespace, key.name, in_run=True)
            except Error:
                self.wake_on_resume(own)
                raise
            if (
                shared.cluster.caches.has_left(own, key.namespace)
                and not shared.keys.peek(key).last_run
            ) or (run.cleaning and own.resource is not None and own.informer_for(key) is None):
                return own, await shared.cluster.fetch(own, key)  # Its namespace has left.
            return own, own.get(key)
        shared.keys.subscribe(run, shared.readers[cache], key)
        if cache.get(key) is None and not cache.covers(key):
            run.record().read_unwatched = True
        try:
            return cache, await shared.cluster.entry(cache, key, in_run=True)
        except Error:
            self.wake_on_resume(cache)
            raise

    async def list(
        self, kind: Kind, options: ListOptions | None, index: IndexValue | None
    ) -> tuple[Cache, builtins.list[Entry]]:
        shared = self.shared
        check_field_selector(kind, options)
        cache = await shared.cache_for(kind)
        cluster, caller = shared.cluster, self.caller
        try:
            query = cluster.query(cache, options, index, caller)
        except OutsideScope:
            shared.wake_on_new_scope(self.run)
            raise
        shared.keys.subscribe(self.run, shared.readers[cache], query)
        if cluster.unwatched(cache, query, caller):
            self.run.record().read_unwatched = True
        try:
            entries = await cluster.entries(cache, query, caller, in_run=True)
        except Error:
            self.wake_on_resume(cache)
            raise
        self.note_read(entries)
        return cache, entries

    async def make_current(
        self, cache: Cache, namespace: str | None = None, name: str | None = None
    ) -> None:
        """As `Cluster.make_current`, for code that then reads `cache` directly."""
        try:
            await self.shared.cluster.make_current(cache, namespace, name, in_run=True)
        except Error:
            self.wake_on_resume(cache)
            raise

    def wake_on_resume(self, cache: Cache) -> None:
        """Call this when a read has failed. The run may catch the error, and then gets no retry."""
        if cache.troubled:
            self.shared.keys.subscribe(self.run, self.shared.paused_reads, cache.name)
