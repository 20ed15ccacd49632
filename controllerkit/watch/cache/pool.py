"""The caches that one manager has of one cluster: shared by all who ask for the same thing."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from controllerkit._log import origin, with_origin
from controllerkit.client import ApiResource, Client
from controllerkit.errors import Error, KindNotServed
from controllerkit.objects import GVK, Kind, ListOptions, gvk_of
from controllerkit.watch.cache.cache import Cache
from controllerkit.watch.cache.cache_options import CacheOptions, merged
from controllerkit.watch.cache.namespace_selector import NamespaceSelector
from controllerkit.watch.cache.write_through import Reply, WriteThrough
from controllerkit.watch.reflector import State


def _namespaces_of(options: Iterable[ListOptions | None]) -> frozenset[str]:
    return frozenset(each.namespace for each in options if each and each.namespace)


class Pool:
    """`configured` holds the user's choices for some kinds; `manager` is the manager's name.

    `namespaces` is the scope of every cache whose options name no namespace. It is `dynamic` if a
    selector chooses it, or once it was set by hand. A namespace that fails is then only paused,
    while in a fixed list it means that the list is wrong.
    """

    def __init__(
        self,
        client: Client,
        configured: Sequence[CacheOptions],
        namespaces: Sequence[str] | ListOptions | None,
        manager: str,
        sync_timeout: float = 60,
    ) -> None:
        self.selector: NamespaceSelector | None = None
        if isinstance(namespaces, ListOptions):
            self.selector = NamespaceSelector(client, namespaces, self.set_namespaces)
            namespaces = ()
        self.namespaces = None if namespaces is None else tuple(namespaces)
        self._included = frozenset(namespaces or ())
        self.dynamic = self.selector is not None
        self.configured_namespaces = _namespaces_of(each.options for each in configured)
        self.scope_observers: dict[Callable[[], None], None] = {}  # Hear when the scope changes.
        self.optional: set[Cache] = set()  # Nothing depends on these, so health leaves them out.
        self._client = client
        self._configured = configured
        self.observers: list[Callable[[Cache], None]] = []  # Hear of each cache's state.
        self._sync_timeout = sync_timeout
        self._origin = origin.get()
        self._in_scope: set[Cache] = set()
        self._named: set[Cache] = set()
        self._manager = manager
        self._gvks: dict[Kind, GVK] = {}
        self._shared: dict[Hashable, Cache] = {}
        self._identities: dict[Cache, Hashable] = {}
        self.writers: dict[Cache, WriteThrough] = {}

    def __iter__(self) -> Iterator[Cache]:
        return iter(list(self.writers))

    def includes(self, namespace: str) -> bool:
        """Whether the namespace is in scope now."""
        return self.namespaces is None or namespace in self._included

    def is_dynamic(self, cache: Cache) -> bool:
        """Whether the namespaces of `cache` come and go."""
        return self.dynamic and cache in self._in_scope

    def has_left(self, cache: Cache, namespace: str | None) -> bool:
        """Whether the namespaces of `cache` come and go, and this one is not among them now."""
        return self.dynamic and cache in self._in_scope and cache.excludes(namespace)

    def status(self, cache: Cache) -> tuple[State, Error | None]:
        """The state and the error of `cache`, as they count for the manager's health."""
        if self.is_dynamic(cache) and cache.fails_only_in_namespaces:
            return State.RUNNING, None
        return cache.state, cache.error

    async def wait_synced(
        self, cache: Cache, timeout: float | None = None, *, partly: bool = False
    ) -> None:
        """As `Cache.wait_synced`, but no namespace of a dynamic scope makes it fail."""
        if self.is_dynamic(cache):
            await cache.wait_settled(timeout)
        else:
            await cache.wait_synced(timeout, partly=partly)

    def named_namespaces(self) -> frozenset[str]:
        """Those that the `options` of any running controller or `Watch` name."""
        return _namespaces_of(cache.options for cache in self._named)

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
        await self.follow_selector()
        named = bool(spec.options and spec.options.namespace)
        cache = self._share(identity, spec, in_scope=not named)
        if named:
            self._named.add(cache)
        return cache

    async def acquire_outside(self, kind: Kind, namespace: str | None) -> Cache:
        """Return an optional cache of the metadata in one namespace or all, in scope or not."""
        identity = await self.identify(kind)
        spec = CacheOptions(identity, options=ListOptions(namespace), metadata_only=True)
        self.optional.add(cache := self._share((identity, namespace), spec, in_scope=False))
        return cache

    async def follow_selector(self) -> None:
        """Return once the scope is known."""
        if self.selector is not None:
            if self.selector.cache not in self.writers and not self.selector.cache.closed:
                self.adopt(self.selector.cache)
            await self.selector.wait_synced(self._sync_timeout)

    def set_namespaces(self, names: Collection[str] | None, gone: Collection[str] = ()) -> None:
        self.namespaces, self.dynamic = None if names is None else tuple(names), True
        self._included = frozenset(names or ())
        for cache in list(self._in_scope):
            cache.set_namespaces(names, gone)
        for observer in list(self.scope_observers):
            observer()

    def acquire_exactly(self, gvk: GVK, options: ListOptions) -> Cache:
        """Return a started cache of whole objects, whatever the scope and the user's choices."""
        return self._share((gvk, options), CacheOptions(gvk, options=options), in_scope=False)

    def adopt(self, cache: Cache) -> Cache:
        """Count a user of `cache`, which must follow the pool's cluster, and show it our writes."""
        if cache not in self.writers:
            self.writers[cache] = WriteThrough(cache)
        with with_origin(self._origin):
            return cache.retain(self)

    async def close(self) -> None:
        """Stop every cache, whoever still holds it."""
        for cache in self:
            while cache.users[self]:
                await self.release(cache)

    async def release(self, cache: Cache) -> None:
        if not cache.users[self]:
            return  # The pool was closed.
        if cache.users[self] == 1:
            del self.writers[cache]
            self._in_scope.discard(cache)
            self._named.discard(cache)
            self.optional.discard(cache)
            self._shared.pop(self._identities.pop(cache, None), None)
        await cache.release(self)

    def writers_of(self, written: ApiResource) -> list[WriteThrough]:
        """Those of every cache of this resource, in any version."""
        return [
            writer
            for cache, writer in self.writers.items()
            if (resource := cache.resource) is not None
            and resource.plural == written.plural
            and resource.gvk.group == written.gvk.group
        ]

    async def show(self, reply: Reply) -> None:
        """Bring an acknowledged write into every cache of its resource."""
        writers = self.writers_of(reply.write.resource)
        for writer in writers:
            writer.take(reply)
        for writer in writers:
            if writer.unsure:
                await writer.try_confirm(reply.key)

    def _share(self, identity: Hashable, spec: CacheOptions, *, in_scope: bool) -> Cache:
        if (cache := self._shared.get(identity)) is None:
            cache = self._shared[identity] = Cache(
                self._client,
                spec,
                namespaces=self.namespaces if in_scope else None,
                manager=self._manager,
            )
            self._identities[cache] = identity
            for observer in self.observers:
                cache.observe(partial(observer, cache))
            if in_scope:
                self._in_scope.add(cache)
        return self.adopt(cache)

    async def options_for(self, kind: Kind, options: ListOptions | None) -> ListOptions:
        """Those of the cache that `acquire` would return."""
        return (await self._describe(kind, options))[1].options or ListOptions()

    async def for_children(self, owner: Kind, options: ListOptions | None) -> ListOptions | None:
        """The options for the children of the owners that `options` select.

        Those of a namespaced owner are in its namespace.
        """
        if options is None or not options.namespace:
            return None
        with suppress(Error):  # A kind that cannot be looked up yet is taken at the user's word.
            if not (await self._client.resolve(owner)).namespaced:
                return None
        return ListOptions(options.namespace)

    async def _describe(
        self, kind: Kind, options: ListOptions | None, headers: bool = False
    ) -> tuple[Hashable, CacheOptions]:
        identity = await self.identify(kind)
        given = [each for each in self._configured if await self.identify(each.kind) == identity]
        spec = merged(given) if given[1:] else given[0] if given else CacheOptions(identity)
        options = (spec.options or ListOptions()).merge(options)
        if headers:
            options = ListOptions(namespace=options.namespace)
            spec = CacheOptions(identity, metadata_only=True)
        return (identity, options, headers), replace(spec, options=options)
