"""One cluster, as a manager and its controllers read and write it.

A cached read includes every write made through `client`, and never calls an object missing unless
a watch covers it or the server has said so. Cached or live, a read gives the server's answer within
the manager's scope, or raises.
"""

import asyncio
import builtins
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from functools import cached_property, partial
from typing import Any, TypeVar

import msgspec

from controllerkit._log import Origin, with_origin
from controllerkit._opaque import Opaque
from controllerkit._tasks import finish, for_each, together
from controllerkit.client import (
    Client,
    Page,
    WriteHooks,
    all_pages,
    decode_object,
    split_members,
)
from controllerkit.cluster.decoding import decode_all
from controllerkit.cluster.event_recorder import EventRecorder
from controllerkit.cluster.identity import ClusterId
from controllerkit.cluster.reachability import Reachability
from controllerkit.cluster.scope import Caller, Scope
from controllerkit.objects import Key, Kind, ListOptions, as_key
from controllerkit.watch import (
    Cache,
    CacheOptions,
    Entry,
    EntryMaker,
    IndexValue,
    Pool,
    Query,
    State,
    catch_up,
    check_field_selector,
)

T = TypeVar("T")

RELIST_PATIENCE = 3.0


class LiveObject(Opaque):
    """An object as the caller asked for it, and as the server sent it."""

    obj: Any
    data: bytes


def scoped_key(cache: Cache, key: Key | str, namespace: str) -> Key:
    """Check `key`. A string is a name in `namespace`, if the kind has namespaces."""
    key = as_key(key, namespace)
    if cache.resource is None:
        return key
    if not cache.resource.namespaced:
        return Key("", key.name)
    if not key.namespace:
        raise ValueError(f'{cache.name} is namespaced, and the key "{key}" has no namespace')
    return key


class Cluster:
    """A cluster's client, caches and Event recorder.

    Writes through `client` are fenced and reach the caches; those through `unfenced` do neither. A
    member of a fleet has a `name`, and calls `on_change` when it goes down or comes back. While it
    is down, its reads and the calls of its `client` raise `Unreachable` at once.
    """

    def __init__(
        self,
        client: Client,
        make_hooks: Callable[[Pool], WriteHooks],
        *,
        manager: str,
        caches: Sequence[CacheOptions],
        namespaces: Sequence[str] | ListOptions | None,
        sync_timeout: float,
        name: str | None = None,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self.name = name
        self.manager = manager
        self.sync_timeout = sync_timeout
        self.origin: Origin = partial(_log_fields, manager, name, client)
        self.unfenced = client.view(field_manager=manager)
        with with_origin(self.origin):
            self.caches = Pool(self.unfenced, caches, namespaces, manager, sync_timeout)
        self.client = client.view(hooks=make_hooks(self.caches), field_manager=manager)
        self.scope = Scope(self.caches, client, namespaces)
        self.events = EventRecorder(self.unfenced, manager)
        self._kept: set[Cache] = set()  # Started by `get` or `list`.
        self._long_lists = asyncio.Lock()
        self._closed = False
        self._reachability: Reachability | None = None
        if name is not None:
            self._reachability = Reachability(name, self._probe, on_change)
            self.client.raw.guard = self._reachability
            self.caches.observers.append(self._cache_changed)

    @property
    def state(self) -> State:
        """Whether the cluster answers. The hub is not probed, and always counts as running."""
        return State.RUNNING if self._reachability is None else self._reachability.state

    @property
    def reason(self) -> str:
        return "" if self._reachability is None else self._reachability.reason

    @cached_property
    def id(self) -> ClusterId:
        """It is made at first use, since that loads the client's settings."""
        return ClusterId(self.unfenced)

    async def is_reached_by(self, client: Client) -> bool:
        """Whether `client`, which may have another address or credential, provably leads here."""
        other = ClusterId(client)
        if not self.id.matches(other):
            await together([self.id.learn(self.unfenced), other.learn(client)])
        return self.id.matches(other)

    def open(self) -> None:
        """Start using a member's client. This does not wait for the cluster."""
        assert self._reachability is not None
        with with_origin(self.origin):
            self.client.raw.session.enter()
            self._reachability.suspect()

    def check(self) -> None:
        if self._reachability is not None:
            self._reachability.check()

    def guard(self, waiting: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Await `waiting`, but raise `Unreachable` as soon as the cluster goes down."""
        return waiting if self._reachability is None else self._reachability.guard(waiting)

    async def make_current(
        self,
        cache: Cache,
        namespace: str | None = None,
        name: str | None = None,
        *,
        in_run: bool = False,
    ) -> None:
        """Prepare the cache for a read of one name, of `namespace`, or of all namespaces.

        Raises if the cache cannot be read. An object that was written, and that the cache may not
        show yet, is fetched first. A failed write counts only `in_run`, since a webhook or a web
        handler is better served by the last known state than by waiting for a server in trouble.
        """
        if self._reachability is not None:
            self._reachability.check()
        if cache.troubled.paused or cache.closed:
            await self.guard(cache.wait_readable(namespace, self.sync_timeout))
        if (writer := self.caches.writers[cache]).unsure or (in_run and writer.doubted):
            await self.guard(writer.confirm(namespace, name, doubts=in_run))

    async def entry(self, cache: Cache, key: Key, *, in_run: bool = False) -> Entry | None:
        """The cached object. If the cache does not cover the key, a miss asks the server."""
        await self.make_current(cache, key.namespace, key.name, in_run=in_run)
        entry = cache.get(key)
        return entry if entry is not None or cache.covers(key) else await self.fetch(cache, key)

    def query(
        self, cache: Cache, options: ListOptions | None, index: IndexValue | None, caller: Caller
    ) -> Query:
        """What a cached list asks for. Raises if the caller may not, or the cache cannot answer."""
        query = cache.query(options, index)
        if cache.resource is None or cache.resource.namespaced:
            self.scope.check_list(caller, options, cache.name)
        return cache.complete(query, self.caches.namespaces)

    def unwatched(self, cache: Cache, query: Query, caller: Caller) -> str | None:
        """The namespace that this query covers and the cache does not, if there is one."""
        if None in cache.informers or cache.resource is None or not cache.resource.namespaced:
            return None
        namespace = query.namespace or self.scope.left_behind(caller)
        return None if namespace in cache.informers else namespace

    async def entries(
        self, cache: Cache, query: Query, caller: Caller, *, in_run: bool = False
    ) -> builtins.list[Entry]:
        """The matching objects. A namespace that is not watched is listed from the server."""
        await self.make_current(cache, query.namespace, in_run=in_run)
        if (namespace := self.unwatched(cache, query, caller)) is None:
            return cache.select(query)
        assert cache.resource is not None
        options, metadata_only = (
            cache.options.replace(namespace=namespace),
            cache.spec.metadata_only,
        )
        page = await self.client.raw.list(cache.resource, options, metadata_only=metadata_only)
        await self.make_current(cache, query.namespace, in_run=in_run)
        found = {entry.key: entry for entry in cache.matching(query, page.items)}
        found.update((entry.key, entry) for entry in cache.select(query))
        return [found[key] for key in sorted(found)]

    async def fetch(self, cache: Cache, key: Key) -> Entry | None:
        """Read the whole object from the server, as an entry that no cache holds."""
        assert cache.resource is not None
        data = await self.client.raw.get(cache.resource, key)
        return None if data is None else self.uncached_entry(data)

    def uncached_entry(self, data: bytes) -> Entry:
        return EntryMaker(manager=self.manager, compress=False).make(split_members(data))

    async def get(self, kind: Kind, key: Key | str, home: str = "") -> Any:
        """A cached read from outside a reconcile, on behalf of an object in `home`, if any."""
        async with self._cache_of(kind) as cache:
            key = scoped_key(cache, key, self.client.namespace)
            self.scope.check(self._caller(home), key.namespace, f'read {cache.name} "{key}"')
            entry = await self.entry(cache, key)
            return entry and cache.decode(kind, entry)

    async def list(
        self, kind: Kind, options: ListOptions | None, index: IndexValue | None, home: str = ""
    ) -> builtins.list[Any]:
        async with self._cache_of(kind) as cache:
            check_field_selector(kind, options)
            caller = self._caller(home)
            entries = await self.entries(cache, self.query(cache, options, index, caller), caller)
            return await decode_all(cache, kind, entries, self._long_lists)

    async def get_live(self, kind: Kind, key: Key, caller: Caller) -> LiveObject | None:
        resource = await self.client.resolve(kind)
        key = Key((key.namespace or self.client.namespace) if resource.namespaced else "", key.name)
        if resource.namespaced:
            await self.guard(self.caches.follow_selector())
            self.scope.check(caller, key.namespace, f'read {resource.gvk} "{key}"')
        data = await self.client.raw.get(resource, key)
        return None if data is None else LiveObject(decode_object(kind, resource, data), data)

    async def list_live(
        self, kind: Kind, options: ListOptions | None, caller: Caller
    ) -> builtins.list[LiveObject]:
        """What a cached list would give if the cache were current, and narrowed by nothing."""
        if not isinstance(options, ListOptions | None):
            raise TypeError(f"options must be a ListOptions, not {type(options).__name__}")
        resource, wanted = await self.client.resolve(kind), options or ListOptions()
        namespaces: Sequence[str | None] = (None,)
        if resource.namespaced:
            await self.guard(self.caches.follow_selector())
            self.scope.check_list(caller, options, resource.gvk)
            namespaces = (wanted.namespace,) if wanted.namespace else self.scope.spanned(caller)
        # The items of a built-in kind's list do not say what they are.
        header = {"apiVersion": resource.gvk.api_version, "kind": resource.gvk.kind}
        found: builtins.list[LiveObject] = []

        async def read_page(page: ListOptions) -> Page[LiveObject]:
            items, version, token = await self.client.raw.list(resource, page)
            encoded = (msgspec.json.encode({**header, **item}) for item in items)
            objects = [LiveObject(decode_object(kind, resource, data), data) for data in encoded]
            return Page(objects, version, token)

        async def read(namespace: str | None) -> None:
            found.extend((await all_pages(read_page, wanted.replace(namespace=namespace))).items)

        await (read(namespaces[0]) if len(namespaces) == 1 else for_each(namespaces, read))
        return sorted(found, key=lambda each: Key.of(each.obj))

    async def catch_up(self, patience: float | None = RELIST_PATIENCE) -> None:
        """Return once the caches hold all that another replica may have written until now.

        After `patience` seconds, a kind that is failing holds back only its own controllers.
        """
        await together(catch_up(cache, patience) for cache in self.caches)

    async def close(self) -> None:
        """Stop every cache. A fleet's member also sends its last Events and closes its client."""
        if not self._closed:
            self._closed = True
            await finish(self._close())

    async def _close(self) -> None:
        if self._reachability is None:
            await self.caches.close()
            return
        answers = self.state is State.RUNNING
        await self._reachability.close()
        await self.caches.close()
        await self.events.close(flush=answers)
        await self.client.raw.session.leave()

    async def _probe(self) -> None:
        await together([self.unfenced.raw.ping(), self.id.learn(self.unfenced)])

    def _caller(self, home: str) -> Caller:
        return Caller(home, self.caches.named_namespaces())

    def _cache_changed(self, cache: Cache) -> None:
        if self._reachability is not None and cache.state is State.DISCONNECTED:
            self._reachability.suspect()

    @asynccontextmanager
    async def _cache_of(self, kind: Kind) -> AsyncIterator[Cache]:
        """Use a controller's cache of the kind, or else start one and keep it for later reads."""
        borrowed = await self.caches.find(kind) is not None
        cache = await self.caches.acquire(kind)
        try:
            await self.caches.wait_synced(cache, self.sync_timeout, partly=True)
            if not (borrowed or self._closed or cache in self._kept):
                self._kept.add(self.caches.adopt(cache))
            yield cache
        finally:
            await self.caches.release(cache)


def _log_fields(manager: str, name: str | None, client: Client) -> dict[str, str]:
    """The fields of a cluster's log lines. The hub has no name, so its address stands in."""
    cluster = name or client.raw.session.host
    return {"manager": manager} | ({"cluster": cluster} if cluster else {})
