"""A cache: the store of one kind, filled by one informer for each namespace.

Handlers hear of every change after the first list, in order, as `(old, new)`. A new UID under an
old name is a delete and then an add. A resync comes as `(entry, entry)`. A cache counts its users:
it starts with the first, and stops when the last one has released it.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any, Self

from controllerkit._log import log
from controllerkit._tasks import Supervisor
from controllerkit._text import describe
from controllerkit.client import ApiResource, Client
from controllerkit.errors import DecodeError, Error, Unreachable
from controllerkit.objects import GVK, Key, Kind, ListOptions, decoder, gvk_of
from controllerkit.watch._entry import Entry, EntryMaker
from controllerkit.watch._namespace import Contents, NamespaceInformer
from controllerkit.watch._options import CacheOptions
from controllerkit.watch._reflector import State
from controllerkit.watch._source import CustomSource, ListsAndWatches, ServerSource, Source
from controllerkit.watch._store import IndexValue, Query, Store

Handler = Callable[[Entry | None, Entry | None], None]

UNREADABLE = (State.FORBIDDEN, State.WAITING_FOR_KIND)
_WORST_FIRST = (*UNREADABLE, State.DISCONNECTED, State.STARTING)
_SECONDS_BETWEEN_YIELDS = 0.005
_WORTH_A_PROBE = 500  # For fewer objects, a list of their metadata is as quick.


def kind_name(kind: Kind) -> str:
    return str(gvk_of(kind) or kind)


class Cache:
    """`state` and `error` are those of the informer that is worst off.

    `manager` is the prefix of the field managers whose `managedFields` are kept.
    """

    def __init__(
        self,
        source: Client | ListsAndWatches,
        spec: CacheOptions,
        *,
        namespaces: Sequence[str] | None = None,
        manager: str | None = None,
        resync: float | None = None,
    ) -> None:
        self.name = kind_name(spec.kind)
        self.gvk: GVK | None = gvk_of(spec.kind)
        self.spec = spec
        self.options = spec.options or ListOptions()
        self.narrowed = bool(
            self.options.label_selector or self.options.field_selector or self.options.raw
        )
        self.whole = not spec.metadata_only and spec.transform is None
        self.resource: ApiResource | None = None
        self.synced = False
        self.closed = False
        self.state = State.STARTING
        self.error: Error | None = None
        self.informers: dict[str | None, NamespaceInformer] = {}
        self.users: Counter[object] = Counter()
        decode, transform = decoder(spec.kind), spec.transform
        self.store = Store(spec.indexes, decode)
        self.get: Callable[[Key], Entry | None] = self.store.entries.get
        self.maker = EntryMaker(
            manager=manager,
            transform=transform and (lambda data: transform(decode(data))),
            compress=spec.compress,
        )
        self._troubled: dict[NamespaceInformer, None] = {}  # Not running, or not synced.
        self._handlers: tuple[Handler, ...] = ()
        self._observers: list[Callable[[], None]] = []
        self._outbox: deque[tuple[tuple[Handler, ...], Entry | None, Entry | None]] = deque()
        self._tasks: Supervisor[NamespaceInformer] = Supervisor(self._crashed)
        self._timers: Supervisor[str] = Supervisor()
        self._source = source
        self._resync = resync
        self._namespaces: Sequence[str | None] = (
            [self.options.namespace] if self.options.namespace else namespaces or [None]
        )

    def retain(self, user: object) -> Self:
        """Count one use by `user`."""
        if not self.users:
            self.start()
            if self._resync is not None:
                self._timers.spawn("resync", self._resync_every(self._resync))
        self.users[user] += 1
        return self

    async def release(self, user: object) -> None:
        self.users[user] -= 1
        if not self.users[user]:
            del self.users[user]
        if not self.users:
            await self.close()

    def start(self) -> None:
        for namespace in self._namespaces:
            if namespace not in self.informers:
                informer = NamespaceInformer(self, self._source_for(namespace), namespace)
                self.informers[namespace], self._troubled[informer] = informer, None
                self._tasks.spawn(informer, informer.reflector.run())

    async def close(self) -> None:
        self.closed = True
        self._announce()
        self._timers.cancel("resync")
        try:
            await self._tasks.close()
        finally:
            await self._timers.close()

    def entries(self) -> Collection[Entry]:
        """Everything that is cached, as a live view."""
        return self.store.entries.values()

    def select(self, query: Query) -> list[Entry]:
        """The matching entries, in the order of their keys."""
        return self.store.select(query)

    def owned_by(self, uid: str) -> list[Entry]:
        """The entries whose controller has this UID."""
        return self.store.owned_by(uid)

    def covers(self, key: Key) -> bool:
        """Whether a miss proves that the object does not exist."""
        return self.resource is None or (not self.narrowed and self.informer_for(key) is not None)

    def same_kind(self, other: "Cache") -> bool:
        return other is self or (self.gvk is not None and self.gvk == other.gvk)

    @property
    def stale(self) -> bool:
        return any(each.contents is Contents.STALE for each in self._troubled)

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
        if self.closed:
            raise RuntimeError(f"the informer for {self.name} has stopped")
        for informer in self._troubled:
            if (error := informer.fault()) is not None:
                # Many callers share this error, and each raise would lengthen its traceback.
                raise error.with_traceback(None)

    async def wait_synced(self, timeout: float | None = None) -> None:
        """Wait for the first list and watch. Raises at once if forbidden or not served."""

        def is_synced() -> bool:
            self.check()
            return self.synced

        try:
            async with asyncio.timeout(timeout):
                await self._wait_for(is_synced)
        except TimeoutError:
            cause = f": {self.error}" if self.error else ""
            raise Unreachable(f"{self.name} did not sync within {timeout:g} s{cause}") from None

    async def catch_up(self, patience: float | None = None) -> None:
        """As `relist`, but fetch only what the cache cannot prove that it has."""
        informers = list(self.informers.values())
        if len(self.store.entries) >= _WORTH_A_PROBE * len(informers):
            proofs = await asyncio.gather(*(each.proves_current() for each in informers))
            informers = [each for each, proof in zip(informers, proofs, strict=True) if not proof]
        compare = bool(self.store.entries) and not self.spec.metadata_only
        await self._await_lists(
            {each: each.relist(compare=compare) for each in informers}, patience
        )

    async def relist(self, patience: float | None = None) -> None:
        """Return once the cache holds everything that the server did at the time of the call.

        A cache that cannot be read, or has stopped, holds nobody back: it serves no reads. Nor
        does one that is failing after `patience` seconds: it is `stale` until its list arrives.
        """
        await self._await_lists({each: each.relist() for each in self.informers.values()}, patience)

    async def _await_lists(
        self, wanted: dict[NamespaceInformer, int], patience: float | None
    ) -> None:
        def behind() -> list[NamespaceInformer]:
            if self.closed or self.state in UNREADABLE:
                return []
            return [
                each for each in self.informers.values() if each.last_list < wanted.get(each, 0)
            ]

        if patience is not None and all(each.contents is Contents.INCOMPLETE for each in wanted):
            return  # Its first reader waits for a list that begins after this call.
        with suppress(TimeoutError):
            async with asyncio.timeout(0 if self.stale else patience):
                await self._wait_for(lambda: not behind())
        await self._wait_for(lambda: not behind() or (patience is not None and bool(self.error)))
        for informer in behind():
            if informer.contents is Contents.SYNCED:
                informer.contents = Contents.STALE
                self.state_changed(informer)

    def reads_from(self, client: Client) -> bool:
        """Whether this is a copy of what the server of `client` holds."""
        source = self._source
        return source is client or (isinstance(source, Client) and source.server == client.server)

    def informer_for(self, key: Key) -> NamespaceInformer | None:
        """The informer that covers the namespace of `key`."""
        return self.informers.get(None) or self.informers.get(key.namespace)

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
        self.resource, self.gvk, self.name = resource, resource.gvk, str(resource.gvk)
        self.maker.set_type(resource.gvk)
        if not resource.namespaced and None not in self.informers:
            # The scope was unknown at the start. One watch sees all of a cluster-scoped kind.
            informer, *others = self.informers.values()
            informer.namespace = None
            self.informers = {None: informer}
            self._tasks.cancel(*others)
            self._troubled = {informer: None}
        elif resource.namespaced and None in self.informers and None not in self._namespaces:
            # Its CRD was replaced by a namespaced one.
            informer = self.informers[None]
            informer.namespace = self._namespaces[0]
            self.informers = {informer.namespace: informer}
            self.start()

    def state_changed(self, informer: NamespaceInformer) -> None:
        well = informer.reflector.state is State.RUNNING and informer.contents is Contents.SYNCED
        if well or self.informers.get(informer.namespace) is not informer:
            self._troubled.pop(informer, None)
        else:
            self._troubled[informer] = None
        self._announce()

    def _announce(self) -> None:
        reflectors = [informer.reflector for informer in self._troubled]
        worst = next((r for state in _WORST_FIRST for r in reflectors if r.state is state), None)
        self.state, self.error = (worst.state, worst.error) if worst else (State.RUNNING, None)
        if not self.synced:
            self.synced = all(each.contents is not Contents.INCOMPLETE for each in self._troubled)
        for observer in list(self._observers):
            observer()

    async def _resync_every(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            await self.resync()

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

    def _crashed(self, informer: NamespaceInformer, error: BaseException) -> None:
        """A fault of our own must not leave a cache that looks current and is not."""
        log.failure("watch failed; listing again", error, kind=self.name)
        if not self.closed and informer in self.informers.values():
            failure = Error(f"the watch of {self.name} failed: {describe(error)}")
            self._tasks.spawn(informer, informer.reflector.run(after=failure))
