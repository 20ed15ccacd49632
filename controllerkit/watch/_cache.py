"""A cache: the store of one kind, kept current by one watch for each namespace.

Handlers hear of every change after the first list, in order, as `(old, new)`. A new UID under an
old name is a delete and then an add. A resync comes as `(entry, entry)`.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any

from controllerkit._log import log
from controllerkit._tasks import Supervisor
from controllerkit._text import describe
from controllerkit.client import ApiResource, Client
from controllerkit.errors import ApiError, DecodeError, Error, Unreachable
from controllerkit.objects import Key, Kind, ListOptions, decoder, gvk_of
from controllerkit.watch._entry import Entry, EntryMaker
from controllerkit.watch._feed import Feed
from controllerkit.watch._loop import State
from controllerkit.watch._source import CustomSource, ListsAndWatches, ServerSource, Source
from controllerkit.watch._store import Indexes, IndexValue, Query, Store

Handler = Callable[[Entry | None, Entry | None], None]

_WORST_FIRST = (State.FORBIDDEN, State.WAITING_FOR_KIND, State.DISCONNECTED, State.STARTING)
_SECONDS_BETWEEN_YIELDS = 0.005


@dataclass(frozen=True, eq=False)
class CacheOptions:
    """How to cache one kind.

    `options` narrows it, and `metadata_only` drops all but `metadata`. `transform(obj)` returns
    what to keep of each object. `indexes` maps names to functions that return an object's values.
    `compress=False` spends memory to save a few microseconds on each read and change.
    """

    kind: Kind
    _: KW_ONLY
    options: ListOptions | None = None
    metadata_only: bool = False
    transform: Callable[[Any], Any] | None = None
    indexes: Indexes | None = None
    compress: bool = True

    def __post_init__(self) -> None:
        gvk_of(self.kind)
        if not isinstance(self.options, ListOptions | None):
            raise TypeError(f"options is a ListOptions, not {type(self.options).__name__}")
        if self.transform is not None and not callable(self.transform):
            raise TypeError("transform is a function of one object")
        indexes = {} if self.indexes is None else self.indexes
        if not isinstance(indexes, Mapping) or not all(map(callable, indexes.values())):
            raise TypeError("indexes maps names to functions of one object")


def kind_name(kind: Kind) -> str:
    return str(gvk_of(kind) or kind)


class Cache:
    """`manager` is the prefix of the field managers whose `managedFields` are kept."""

    def __init__(
        self,
        source: Client | ListsAndWatches,
        spec: CacheOptions,
        *,
        namespaces: Sequence[str] | None = None,
        manager: str | None = None,
    ) -> None:
        self.name = kind_name(spec.kind)
        self.spec = spec
        self.options = spec.options or ListOptions()
        self.narrowed = bool(
            self.options.label_selector or self.options.field_selector or self.options.raw
        )
        self.resource: ApiResource | None = None
        self.synced = False
        self.stale = False
        self._wanted: dict[Feed, int] = {}
        self.state = State.STARTING
        self.error: Error | None = None
        self.feeds: dict[str | None, Feed] = {}
        decode, transform = decoder(spec.kind), spec.transform
        self.store = Store(spec.indexes, decode)
        self.maker = EntryMaker(
            manager=manager,
            transform=transform and (lambda data: transform(decode(data))),
            compress=spec.compress,
        )
        self._handlers: tuple[Handler, ...] = ()
        self._observers: list[Callable[[], None]] = []
        self._outbox: deque[tuple[tuple[Handler, ...], Entry | None, Entry | None]] = deque()
        self._tasks: Supervisor[Feed] = Supervisor(self._crashed)
        self._closed = False
        self._source = source
        self._namespaces: Sequence[str | None] = (
            [self.options.namespace] if self.options.namespace else namespaces or [None]
        )

    def start(self) -> None:
        for namespace in self._namespaces:
            if namespace not in self.feeds:
                feed = self.feeds[namespace] = Feed(self, self._source_for(namespace), namespace)
                self._tasks.spawn(feed, feed.follower.run())

    async def close(self) -> None:
        self._closed = True
        self.state_changed()
        await self._tasks.close()

    def subscribe(self, handler: Handler) -> Callable[[], None]:
        """Call `handler` for each change from now on, until the returned function is called."""
        self._handlers += (handler,)

        def unsubscribe() -> None:
            self._handlers = tuple(other for other in self._handlers if other is not handler)

        return unsubscribe

    def observe(self, observer: Callable[[], None]) -> Callable[[], None]:
        """Call `observer` whenever the state may have changed, until the result is called."""
        self._observers.append(observer)
        return lambda: self._observers.remove(observer)

    def check(self) -> None:
        """Raise if reads would give answers that nothing keeps current."""
        if self._closed:
            raise RuntimeError(f"the informer for {self.name} has stopped")
        error = self.error
        if self.stale:
            raise Unreachable(f"{self.name} has yet to be listed again: {error or 'under way'}")
        if error is None:
            return
        busy = isinstance(error, ApiError) and (error.status in (410, 429) or error.status >= 500)
        if self.state is State.DISCONNECTED and (self.synced or busy or self._has_listed()):
            return
        # Many callers share this error, and each raise would lengthen its traceback.
        raise error.with_traceback(None)

    async def wait_synced(self, timeout: float | None = None) -> None:
        """Wait for the first list and the first watch, raising what patience will not cure."""

        def is_synced() -> bool:
            self.check()
            return self.synced

        try:
            async with asyncio.timeout(timeout):
                await self._wait_for(is_synced)
        except TimeoutError:
            cause = f": {self.error}" if self.error else ""
            raise Unreachable(f"{self.name} did not sync within {timeout:g} s{cause}") from None

    async def relist(self, patience: float | None = None) -> None:
        """Return once the cache holds everything that the server did at the time of the call.

        A cache that cannot be read, or has stopped, holds nobody back: it serves no reads. Nor
        does one that is failing after `patience` seconds: it is `stale` until its list arrives.
        """
        wanted = {feed: feed.lists_begun + 1 for feed in self.feeds.values()}
        self._wanted = wanted
        for feed in wanted:
            feed.follower.relist()

        def is_done() -> bool:
            unreadable = self.state in (State.WAITING_FOR_KIND, State.FORBIDDEN)
            return self._closed or unreadable or self._has_listed_since(wanted)

        if patience is not None and not any(feed.synced for feed in wanted):
            return  # Its first reader waits for a list that begins after this call.
        with suppress(TimeoutError):
            async with asyncio.timeout(0 if self.stale else patience):
                await self._wait_for(is_done)
        await self._wait_for(lambda: is_done() or (patience is not None and bool(self.error)))
        if not is_done():
            self.stale = True
            self.state_changed()

    def reads_from(self, client: Client) -> bool:
        """Whether this is a copy of what the server of `client` holds."""
        source = self._source
        return source is client or (isinstance(source, Client) and source.server == client.server)

    def feed_for(self, key: Key) -> Feed | None:
        """The watch that covers the namespace of `key`."""
        return self.feeds.get(None) or self.feeds.get(key.namespace)

    def query(self, options: ListOptions | None, index: IndexValue | None) -> Query:
        query = self.store.query(options, index)
        cluster_scoped = self.resource is not None and not self.resource.namespaced
        return query._replace(namespace=None) if cluster_scoped else query

    def decode(self, kind: Kind, entry: Entry) -> Any:
        """A copy of the object in the shape of `kind`."""
        try:
            return decoder(kind)(entry.data)
        except DecodeError as error:
            raise DecodeError(f'{self.name} "{entry.key}": {error}') from None

    def put(self, key: Key, entry: Entry | None) -> None:
        old = self.store.put(key, entry)
        if self._outbox:
            self._outbox.append((self._handlers, old, entry))
        else:
            self._tell(self._handlers, old, entry)

    async def put_all(self, changes: Iterable[tuple[Key, Entry | None]]) -> None:
        """Change the store in one step, then tell the handlers without stalling the loop."""
        put, handlers = self.store.put, self._handlers
        for key, entry in changes:
            old = put(key, entry)
            if handlers:
                self._outbox.append((handlers, old, entry))
        await self._flush()

    async def resync(self) -> None:
        self._outbox.extend((self._handlers, e, e) for e in self.store.entries.values())
        await self._flush()

    def set_resource(self, resource: ApiResource) -> None:
        self.resource = resource
        self.name = str(resource.gvk)
        self.maker.set_type(resource.gvk)
        if not resource.namespaced and None not in self.feeds:
            # The scope was unknown at the start. One watch sees all of a cluster-scoped kind.
            feed, *others = self.feeds.values()
            feed.namespace = None
            self.feeds = {None: feed}
            self._tasks.cancel(*others)
        elif resource.namespaced and None in self.feeds and None not in self._namespaces:
            # Its CRD was replaced by a namespaced one.
            feed = self.feeds[None]
            feed.namespace = self._namespaces[0]
            self.feeds = {feed.namespace: feed}
            self.start()

    def state_changed(self) -> None:
        followers = [feed.follower for feed in self.feeds.values()]
        worst = next((f for state in _WORST_FIRST for f in followers if f.state is state), None)
        self.state, self.error = (worst.state, worst.error) if worst else (State.RUNNING, None)
        self.synced = self.synced or all(feed.synced for feed in self.feeds.values())
        self.stale = self.stale and not self._has_listed_since(self._wanted)
        for observer in list(self._observers):
            observer()

    def _has_listed_since(self, wanted: dict[Feed, int]) -> bool:
        return all(feed.last_list >= wanted.get(feed, 0) for feed in self.feeds.values())

    def _has_listed(self) -> bool:
        """After a good list, a lost connection is routine rather than a wrong set-up."""
        return isinstance(self.error, Unreachable) and any(f.last_list for f in self.feeds.values())

    def _source_for(self, namespace: str | None) -> Source:
        if not isinstance(self._source, Client):
            return CustomSource(self._source, self.options)
        options = self.options.replace(namespace=namespace)
        return ServerSource(
            self._source, self.spec.kind, options, metadata_only=self.spec.metadata_only
        )

    async def _wait_for(self, condition: Callable[[], bool]) -> None:
        changed = asyncio.Event()
        stop = self.observe(changed.set)
        try:
            while not condition():
                await changed.wait()
                changed.clear()
        finally:
            stop()

    async def _flush(self) -> None:
        now = asyncio.get_running_loop().time
        while self._outbox:
            until = now() + _SECONDS_BETWEEN_YIELDS
            while self._outbox and now() <= until:
                handlers, old, new = self._outbox.popleft()
                if handlers is not self._handlers:
                    handlers = tuple(each for each in handlers if each in self._handlers)
                self._tell(handlers, old, new)
            await asyncio.sleep(0)

    def _tell(self, handlers: tuple[Handler, ...], old: Entry | None, new: Entry | None) -> None:
        if old is not None and new is not None and old.uid != new.uid:
            self._tell(handlers, old, None)
            old = None
        if (entry := new or old) is None:
            return
        for handler in handlers:
            try:
                handler(old, new)
            except (Exception, asyncio.CancelledError) as error:
                log.failure("change handler failed", error, kind=self.name, key=str(entry.key))

    def _crashed(self, feed: Feed, error: BaseException) -> None:
        """A fault of our own must not leave a cache that looks current and is not."""
        log.failure("watch failed; listing again", error, kind=self.name)
        if not self._closed and feed in self.feeds.values():
            failure = Error(f"the watch of {self.name} failed: {describe(error)}")
            self._tasks.spawn(feed, feed.follower.run(after=failure))
