"""An informer: a cache of one kind that needs no manager."""

import builtins
import inspect
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, overload

from controllerkit._checks import check_positive
from controllerkit.client import Client
from controllerkit.objects import GVK, Key, Kind, ListOptions, as_key
from controllerkit.watch.cache.cache import Cache
from controllerkit.watch.cache.cache_options import CacheOptions
from controllerkit.watch.cache.store import Indexes, IndexValue, Query
from controllerkit.watch.change import Change
from controllerkit.watch.field_paths import check_field_selector
from controllerkit.watch.source import ListsAndWatches, ListWatch

T = TypeVar("T")


class Informer(Generic[T]):
    """Keeps a local copy of a kind. Entering returns once it is synced; leaving stops it.

    `client` is a `Client`, or a `ListWatch` or any other object with its two methods. With
    `resync`, handlers get an update for every object that often, from the cache. The other
    keywords are those of `CacheOptions`. Every read returns the reader's own copy. Of the methods,
    only `get` may be called from another thread.

    A controller can run on an informer of the manager's cluster, entered or not, and it shows the
    manager's writes at once.
    """

    @overload
    def __init__(
        self,
        client: Client | ListsAndWatches,
        kind: type[T],
        options: ListOptions | None = None,
        resync: float | None = None,
        indexes: Indexes | None = None,
        *,
        metadata_only: bool = False,
        transform: Callable[[T], T] | None = None,
    ) -> None: ...

    @overload
    def __init__(
        self: "Informer[Any]",
        client: Client | ListsAndWatches,
        kind: GVK | str | None = None,
        options: ListOptions | None = None,
        resync: float | None = None,
        indexes: Indexes | None = None,
        *,
        metadata_only: bool = False,
        transform: Callable[[Any], Any] | None = None,
    ) -> None: ...

    def __init__(
        self,
        client: Client | ListsAndWatches,
        kind: Kind | None = None,
        options: ListOptions | None = None,
        resync: float | None = None,
        indexes: Indexes | None = None,
        *,
        metadata_only: bool = False,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        if not (hasattr(client, "list") and hasattr(client, "watch")):
            raise TypeError(
                "an informer is fed by a Client, or by an object with the methods `list` and "
                f"`watch`, not by a {type(client).__name__}"
            )
        kind = kind or getattr(client, "kind", None)
        if kind is None:
            raise TypeError("an informer needs a kind, unless it is fed by a ListWatch")
        check_positive("resync", resync, optional=True)
        if type(client) is ListWatch:
            options = client.defaults.merge(options)
            client = client.client
        self.kind: Kind = kind
        self.source = client
        self.spec = CacheOptions(
            kind, options=options, metadata_only=metadata_only, transform=transform, indexes=indexes
        )
        self._resync = resync
        self._cache: Cache | None = None

    async def __aenter__(self) -> Self:
        cache = self.shared_cache().retain(self)
        try:
            await cache.wait_synced()
            cache.refuse_blank_namespace()
        except BaseException:
            await cache.release(self)
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        assert self._cache is not None
        await self._cache.release(self)

    def get(self, key: Key | str) -> T | None:
        """The cached object, or `None`. A string is a name in the default namespace."""
        cache = self._current()
        key = as_key(key, self._default_namespace())
        # A cluster-scoped kind ignores the namespace, and the user's own source names no scope.
        entry = cache.get(key) or cache.get(Key("", key.name))
        if entry is None and key.namespace and cache.options.namespace:
            self._query(cache, ListOptions(key.namespace), None)
        obj: T | None = cache.decode(self.kind, entry) if entry else None
        return obj

    def list(
        self, options: ListOptions | None = None, *, index: IndexValue | None = None
    ) -> builtins.list[T]:
        """The cached objects that match, sorted by key. `index` is a `(name, value)` pair.

        `options` select among what the informer follows, and raise `PermanentError` if they ask for
        another namespace, or for other values of a label or field by which it is narrowed.

        A selector may name any field of the kind's class. An object that does not fit its class
        raises `DecodeError` from each read that would return it, and the others stay readable.
        """
        cache = self._current()
        entries = cache.select(self._query(cache, options, index))
        return [cache.decode(self.kind, entry) for entry in entries]

    def subscribe(self, handler: Callable[[Change[T]], object]) -> Callable[[], None]:
        """Call `handler(change)` for each cached object, as an initial add, then for each change.

        It runs on the event loop and must not block. Call the result to unsubscribe.
        """
        if inspect.iscoroutinefunction(handler):
            raise TypeError("a handler is a plain function; to await, read from changes() instead")
        cache = self._current()
        for entry in builtins.list(cache.entries()):
            handler(Change(cache, self.kind, None, entry, True))

        def on_change(old: Any, new: Any) -> None:
            handler(Change(cache, self.kind, old, new, False))

        return cache.subscribe(on_change)

    def shared_cache(self, manager: str | None = None) -> Cache:
        """The cache behind this informer, for a manager that retains it. It is not public."""
        if self._cache is None or self._cache.closed:
            self._cache = Cache(self.source, self.spec, manager=manager, resync=self._resync)
        return self._cache

    def _query(self, cache: Cache, options: ListOptions | None, index: IndexValue | None) -> Query:
        """The reader chose the informer's options, so they hold wherever its own are silent."""
        check_field_selector(self.kind, options)
        query = cache.query(options, index)
        asks_for_all = options is not None and options.all_namespaces
        return cache.complete(query, None if asks_for_all else (), among_held=True)

    def _default_namespace(self) -> str:
        source = self.source
        if self.spec.options is not None and self.spec.options.namespace:
            return self.spec.options.namespace
        if isinstance(source, ListWatch):
            return source.defaults.namespace or source.client.namespace
        return source.namespace if isinstance(source, Client) else ""

    def _current(self) -> Cache:
        if self._cache is None or self._cache.closed or not self._cache.synced:
            raise RuntimeError("the informer is not running; use it inside `async with`")
        self._cache.check()
        return self._cache
