"""The caches that one manager has of one cluster: shared by all who ask for the same thing."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from controllerkit.client import Client
from controllerkit.errors import KindNotServed
from controllerkit.objects import GVK, Kind, ListOptions, gvk_of
from controllerkit.watch._cache import Cache
from controllerkit.watch._options import CacheOptions
from controllerkit.watch._writes import Reply, WriteThrough


class Pool:
    """`configured` holds the user's choices for some kinds; `manager` is the manager's name."""

    def __init__(
        self,
        client: Client,
        configured: Sequence[CacheOptions],
        namespaces: Sequence[str] | None,
        manager: str,
    ) -> None:
        self._client = client
        self._configured = configured
        self.namespaces = namespaces
        self._manager = manager
        self._gvks: dict[Kind, GVK] = {}
        self._shared: dict[Hashable, Cache] = {}
        self._identities: dict[Cache, Hashable] = {}
        self._writers: dict[Cache, WriteThrough] = {}

    def __iter__(self) -> Iterator[Cache]:
        return iter(list(self._writers))

    async def identify(self, kind: Kind) -> GVK | str:
        """The GVK of `kind`, or its own text while the cluster does not know that name."""
        if (gvk := gvk_of(kind) or self._gvks.get(kind)) is None:
            try:
                gvk = self._gvks[kind] = (await self._client.resolve(kind)).gvk
            except KindNotServed:
                return str(kind)
        return gvk

    async def find(self, kind: Kind) -> Cache | None:
        """The kind's ordinary cache, if anybody holds it."""
        return self._shared.get((await self._describe(kind, None))[0])

    async def acquire(
        self, kind: Kind, options: ListOptions | None = None, *, headers: bool = False
    ) -> Cache:
        """Return a started cache, to be released later.

        `options` narrow the kind's ordinary cache. With `headers` the cache holds the metadata
        of every object in their namespace, whatever any selector says.
        """
        identity, spec = await self._describe(kind, options, headers)
        cache = self._shared.get(identity)
        if cache is None:
            cache = Cache(self._client, spec, namespaces=self.namespaces, manager=self._manager)
            self._shared[identity] = cache
            self._identities[cache] = identity
        return self.adopt(cache)

    def acquire_exactly(self, gvk: GVK, options: ListOptions) -> Cache:
        """Return a started cache of whole objects, whatever the scope and the user's choices."""
        if (cache := self._shared.get(identity := (gvk, options))) is None:
            cache = Cache(self._client, CacheOptions(gvk, options=options), manager=self._manager)
            self._shared[identity], self._identities[cache] = cache, identity
        return self.adopt(cache)

    def adopt(self, cache: Cache) -> Cache:
        """Count a user of `cache`, which need not be the pool's own, and show it our writes."""
        if cache not in self._writers:
            self._writers[cache] = WriteThrough(cache)
        return cache.retain(self)

    async def release(self, cache: Cache) -> None:
        if cache.users[self] == 1:
            del self._writers[cache]
            self._shared.pop(self._identities.pop(cache, None), None)
        await cache.release(self)

    def writer(self, cache: Cache) -> WriteThrough:
        return self._writers[cache]

    async def show(self, reply: Reply) -> None:
        """Bring an acknowledged write into every cache of its resource."""
        written = reply.write.resource
        writers = [
            writer
            for cache, writer in self._writers.items()
            if (resource := cache.resource) is not None
            and resource.plural == written.plural
            and resource.gvk.group == written.gvk.group
            and cache.reads_from(self._client)  # An adopted one may follow another cluster.
        ]
        for writer in writers:
            writer.take(reply)
        for writer in writers:
            if writer.unsure:
                await writer.try_confirm(reply.key)

    async def _describe(
        self, kind: Kind, options: ListOptions | None, headers: bool = False
    ) -> tuple[Hashable, CacheOptions]:
        identity = await self.identify(kind)
        spec = CacheOptions(identity)
        for configured in self._configured:
            if await self.identify(configured.kind) == identity:
                spec = configured
        merged = (spec.options or ListOptions()).merge(options or ListOptions())
        if headers:
            merged = ListOptions(namespace=merged.namespace)
            spec = CacheOptions(identity, metadata_only=True)
        return (identity, merged, headers), replace(spec, options=merged)
