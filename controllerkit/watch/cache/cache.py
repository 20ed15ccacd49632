"""A cache: the store of one kind, filled by one informer for each namespace.

Handlers hear of every change after the first list, in order, as `(old, new)`. A new UID under an
old name is a delete and then an add. A resync comes as `(entry, entry)`. A cache counts its users:
it starts with the first, and stops when the last one has released it.

Each namespace has its own state. A read waits for, or fails with, only the informers that it spans.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Sequence
from typing import Any, Self, TypeVar

from controllerkit._log import log
from controllerkit._signal import Signal
from controllerkit._tasks import Supervisor
from controllerkit._text import describe
from controllerkit.client import ApiResource, Client, Members, Reduction
from controllerkit.errors import DecodeError, Error, Unreachable
from controllerkit.objects import (
    GVK,
    Key,
    Kind,
    ListOptions,
    decoder,
    gvk_of,
    refuse_blank_namespace,
)
from controllerkit.watch.cache.cache_options import CacheOptions
from controllerkit.watch.cache.coverage import answerable
from controllerkit.watch.cache.entry import Entry, EntryMaker
from controllerkit.watch.cache.handlers import Handlers
from controllerkit.watch.cache.informer_health import InformerHealth
from controllerkit.watch.cache.namespace_informer import Departure, NamespaceInformer
from controllerkit.watch.cache.store import IndexValue, Query, Store
from controllerkit.watch.reflector import State, state_after
from controllerkit.watch.source import CustomSource, ListsAndWatches, ServerSource, Source

T = TypeVar("T")
LeaveHandler = Callable[[Departure], None]

_SECONDS_BETWEEN_RESOLVES = 1
_OF_THE_KIND = (State.WAITING_FOR_KIND, State.UNWATCHABLE)  # These are no one namespace's trouble.


def kind_name(kind: Kind) -> str:
    return str(gvk_of(kind) or kind)


class Cache:
    """`state` and `error` are those of the informer that is worst off.

    It is `synced` once every informer has been, and `settled` once each has either synced or
    failed while the kind as a whole could be read. `manager` is the prefix of the field managers
    whose `managedFields` are kept.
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
        self.settled = False
        self.closed = False
        self.state = State.STARTING
        self.error: Error | None = None
        self.informers: dict[str | None, NamespaceInformer] = {}
        self.users: Counter[object] = Counter()
        decode, transform = decoder(spec.kind), spec.transform
        self._decoders: dict[Kind, Callable[[bytes], Any]] = {}
        self.store = Store(spec.indexes, decode)
        self.get: Callable[[Key], Entry | None] = self.store.entries.get
        reduce = transform and (lambda data: transform(decode(data)))
        reduction = None
        if not self.whole and isinstance(source, Client):
            reduction = Reduction(spec.metadata_only, reduce, self._data_at)
        self.maker = EntryMaker(
            manager=manager, transform=reduce, reduction=reduction, compress=spec.compress
        )
        self.troubled = InformerHealth()
        self._leave_handlers: list[LeaveHandler] = []
        self._handlers = Handlers(lambda: self.name)
        self.subscribe = self._handlers.subscribe
        self.vanishing = Handlers(lambda: self.name)
        self.changed = Signal()
        self._observers: list[Callable[[], None]] = []
        self._tasks: Supervisor[NamespaceInformer] = Supervisor(self._crashed)
        self._timers: Supervisor[str] = Supervisor()
        self.source = source
        self._resync = resync
        namespaces = [self.options.namespace] if self.options.namespace else namespaces
        self._namespaces: list[str | None] = [None] if namespaces is None else list(namespaces)
        self._unresolved: Error | None = None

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
        for namespace in self._namespaces if self._is_namespaced() else [None]:
            if namespace not in self.informers:
                informer = NamespaceInformer(self, self._source_for(namespace), namespace)
                self.informers[namespace] = informer
                self.troubled.update(informer)
                self._tasks.spawn(informer, informer.reflector.run())
        if not (self.informers or self.resource or "resolve" in self._timers):
            self._timers.spawn("resolve", self._resolve())

    def set_namespaces(self, names: Collection[str] | None, gone: Collection[str] = ()) -> None:
        """Watch these from now on. What leaves is dropped, and handlers do not hear of that."""
        self._namespaces = [None] if names is None else list(names)
        wanted = set(self._namespaces if self._is_namespaced() else [None])
        left = [self.informers.pop(name) for name in list(self.informers) if name not in wanted]
        self.start()
        if left:
            self._stop(*left)
            # One of them may have been cancelled while it told the handlers of its list.
            self._handlers.flush_until(math.inf)
            keys = [key for each in left for key in self.store.keys_in(each.namespace)]
            entries = [self.store.entries[key] for key in keys if self.excludes(key.namespace)]
            for entry in entries:
                self.store.put(entry.key, None)
            readable = {informer.namespace for informer in left if not informer.paused}
            for handler in list(self._leave_handlers):
                handler(Departure(entries, gone, readable))
        self._announce()

    async def close(self) -> None:
        self.closed = True
        self._announce()
        self._timers.cancel(*self._timers)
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

    def matching(self, query: Query, items: Iterable[Members]) -> list[Entry]:
        """Those of these listed objects that match, as entries that are not stored."""
        return [entry for entry in map(self.maker.make, items) if self.store.matches(query, entry)]

    def owned_by(self, uid: str) -> list[Entry]:
        """The entries whose controller has this UID."""
        return self.store.owned_by(uid)

    def covers(self, key: Key) -> bool:
        """Whether a miss proves that the object does not exist."""
        return self.resource is None or (not self.narrowed and self.informer_for(key) is not None)

    def selects(self, entry: Entry) -> bool:
        """Whether the cache's options would let it hold this whole object."""
        held = self.options
        namespace = held.namespace if self._is_namespaced() else None
        query = Query(namespace, held.label_selector, held.field_selector, None)
        return self.store.matches(query, entry)

    def same_kind(self, other: "Cache") -> bool:
        return other is self or (self.gvk is not None and self.gvk == other.gvk)

    def excludes(self, namespace: str | None) -> bool:
        """Whether no informer covers this namespace."""
        return bool(namespace) and not (None in self.informers or namespace in self.informers)

    @property
    def stale(self) -> bool:
        """Whether a part may lack another replica's writes."""
        return bool(self.troubled.stale)

    @property
    def recoveries(self) -> int:
        """How often a failing informer has recovered or left."""
        return self.troubled.recoveries

    @property
    def paused(self) -> bool:
        """Whether none of it can be read, for a cause that is not one namespace's."""
        if self.state in _OF_THE_KIND:
            return True
        whole = self.informers.get(None) or self.informers.get(self.options.namespace)
        return whole is not None and whole.paused

    @property
    def fails_only_in_namespaces(self) -> bool:
        """Whether any trouble is that of single namespaces, and not the kind's or the server's."""
        if not self.settled or self.state in _OF_THE_KIND or None in self.informers:
            return False
        return len(self.troubled.in_state[State.DISCONNECTED]) < len(self.informers)

    def paused_in(self, namespace: str) -> NamespaceInformer | None:
        """The informer of this namespace, if it cannot be read."""
        informer = self.informers.get(namespace)
        return informer if informer is not None and informer.paused else None

    def observe(self, observer: Callable[[], None]) -> Callable[[], None]:
        """Call `observer` whenever the state may have changed, until the result is called."""
        self._observers.append(observer)
        return lambda: self._observers.remove(observer)

    def observe_leaving(self, handler: LeaveHandler) -> Callable[[], None]:
        """Call `handler` whenever namespaces have left the scope, until the result is called."""
        self._leave_handlers.append(handler)
        return lambda: self._leave_handlers.remove(handler)

    def observe_vanished(self, handler: Callable[[Entry], None]) -> Callable[[], None]:
        """Call `handler` when the watch reports the end of an object that still had finalizers.

        That is one that was never marked as terminating. The handler gets its last state, before
        other handlers hear of the deletion. A deletion that only a list shows is not reported.
        A watch with a selector reports an object that stops matching in the same way.
        """
        return self.vanishing.subscribe(lambda _, last: handler(last) if last else None)

    def check(self) -> None:
        """Raise if the cache has stopped, or if a part of it cannot be kept current."""
        if self.closed:
            raise RuntimeError(f"the informer for {self.name} has stopped")
        for informer in self.troubled.faulty:
            if (error := informer.fault()) is not None:
                # Many callers share this error, and each raise would lengthen its traceback.
                raise error.with_traceback(None)

    def refuse_blank_namespace(self) -> None:
        """Raise if the kind is namespaced, and the options were given an unset namespace."""
        if self.resource is not None and self.resource.namespaced:
            refuse_blank_namespace(self.options, f"a watch of {self.name}")

    def unless_removed(self, waiting: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Await `waiting` through any outage, but raise if the cluster leaves its fleet."""
        source = self.source
        return source.raw.unless_closed(waiting) if isinstance(source, Client) else waiting

    async def wait_synced(self, timeout: float | None = None, *, partly: bool = False) -> None:
        """Wait for the first list and watch. Raises at once if forbidden or not served.

        With `partly`, it is no error if only some namespaces fail.
        """

        def is_synced() -> bool:
            tolerable = partly and len(self.troubled.paused) < len(self.informers)
            self._check_start(namespaces_too=not tolerable)
            return self.synced or (tolerable and self.settled)

        await self._wait_at_most(timeout, is_synced)

    async def wait_settled(self, timeout: float | None = None) -> None:
        """As `wait_synced`, but it is no error even if each namespace fails."""

        def is_settled() -> bool:
            self._check_start(namespaces_too=False)
            return self.settled

        await self._wait_at_most(timeout, is_settled)

    def _check_start(self, *, namespaces_too: bool) -> None:
        if self._unresolved is not None and self.state is State.WAITING_FOR_KIND:
            raise self._unresolved.with_traceback(None)
        if namespaces_too or self.closed or self.paused:
            self.check()

    async def wait_readable(self, namespace: str | None, timeout: float) -> None:
        """Wait until this namespace, or each one, is complete. Raises if it is failing."""

        def is_readable() -> bool:
            if self.closed:
                self.check()
            paused = self.troubled.paused
            spanning = (self.informers.get(None), self.informers.get(namespace))
            spanned = [each for each in spanning if each and each.paused] if namespace else paused
            for informer in spanned:
                if (error := informer.reflector.error) is not None:
                    raise (informer.fault() or error).with_traceback(None)
            return not spanned

        if not is_readable():
            await self._wait_at_most(timeout, is_readable)

    def informer_for(self, key: Key) -> NamespaceInformer | None:
        """The informer that covers the namespace of `key`."""
        return self.informers.get(None) or self.informers.get(key.namespace)

    def query(self, options: ListOptions | None, index: IndexValue | None) -> Query:
        query = self.store.query(options, index)
        cluster_scoped = self.resource is not None and not self.resource.namespaced
        return query._replace(namespace=None) if cluster_scoped else query

    def complete(
        self, query: Query, scope: Collection[str] | None, *, among_held: bool = False
    ) -> Query:
        """`query` as this cache must evaluate it. Raises if the answer could be incomplete.

        A query that names no namespace asks for those of `scope`, where `None` stands for all.
        With `among_held`, the cache's selectors count as the query's wherever that is silent.
        """
        if self.narrowed or self.options.namespace or (not self.whole and query.fields):
            scope = scope if self._is_namespaced() else ()
            return answerable(self.name, self.spec, query, scope, among_held)
        return query

    def decode(self, kind: Kind, entry: Entry) -> Any:
        """A copy of the object in the shape of `kind`."""
        if (decode := self._decoders.get(kind)) is None:
            decode = self._decoders[kind] = decoder(kind)
        try:
            return decode(entry.data)
        except DecodeError as error:
            raise DecodeError(f'{self.name} "{entry.key}": {error}') from None

    def put(self, key: Key, entry: Entry | None) -> None:
        self._handlers.tell(self.store.put(key, entry), entry)

    async def put_all(self, changes: Iterable[tuple[Key, Entry | None]]) -> None:
        """Change the store in one step, then tell the handlers without stalling the loop."""
        put, queue = self.store.put, self._handlers.queue
        for key, entry in changes:
            queue(put(key, entry), entry)
        await self._handlers.flush()

    async def resync(self) -> None:
        for entry in self.entries():
            self._handlers.queue(entry, entry)
        await self._handlers.flush()

    def set_resource(self, resource: ApiResource) -> None:
        self.resource, self.gvk, self.name = resource, resource.gvk, str(resource.gvk)
        self.maker.set_type(resource.gvk)
        if not resource.namespaced and None not in self.informers and self.informers:
            # The scope was unknown at the start. One watch sees all of a cluster-scoped kind.
            informer, *others = self.informers.values()
            informer.namespace = None
            self.informers = {None: informer}
            self._stop(*others)
        elif resource.namespaced and None in self.informers and None not in self._namespaces:
            # Its CRD was replaced by a namespaced one.
            self._stop(self.informers.pop(None))
            for entry in [entry for entry in self.entries() if not entry.key.namespace]:
                self.put(entry.key, None)
            self.start()
            self._announce()

    def state_changed(self, informer: NamespaceInformer) -> None:
        if self.informers.get(informer.namespace) is informer:
            self.troubled.update(informer)
        self._announce()

    def _data_at(self, key: Key, version: str) -> bytes | None:
        entry = self.get(key)
        return entry.data if entry is not None and entry.version == version else None

    def _stop(self, *informers: NamespaceInformer) -> None:
        self._tasks.cancel(*informers)
        for informer in informers:
            self.troubled.remove(informer)

    def _announce(self) -> None:
        """Work out the cache's own state, and tell the observers."""
        worst = self.troubled.worst()
        self.state, self.error = (worst.state, worst.error) if worst else (State.RUNNING, None)
        if not self.informers and self.resource is None:
            self.error = self._unresolved
            self.state = State.STARTING if self.error is None else state_after(self.error)
        else:
            self.synced = self.synced or not self.troubled.incomplete
            decided = self.resource is not None and not (self.troubled.undecided or self.paused)
            self.settled = self.settled or self.synced or decided
        self.changed.notify()
        for observer in list(self._observers):
            observer()

    def _is_namespaced(self) -> bool:
        return self.resource is None or self.resource.namespaced

    async def _resolve(self) -> None:
        """Find out whether the kind is cluster-scoped, while there is no reflector to do so."""
        source = self._source_for(None)
        while not self.informers and self.resource is None:
            try:
                resource = await source.resolve(refresh=self._unresolved is not None)
            except Error as error:
                self._unresolved = error
                self._announce()
                await asyncio.sleep(_SECONDS_BETWEEN_RESOLVES)
            else:
                assert resource is not None
                self.set_resource(resource)
                self.start()
        self._unresolved = None
        self._announce()

    async def _resync_every(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            await self.resync()

    def _source_for(self, namespace: str | None) -> Source:
        if not isinstance(self.source, Client):
            return CustomSource(self.source, self.options)
        options = self.options.replace(namespace=namespace)
        return ServerSource(
            self.source, self.spec.kind, options, metadata_only=self.spec.metadata_only
        )

    async def _wait_at_most(self, timeout: float | None, condition: Callable[[], bool]) -> None:
        if not await self.changed.until(condition, timeout):
            cause = f": {self.error}" if self.error else ""
            raise Unreachable(f"{self.name} did not sync within {timeout:g} s{cause}")

    def _crashed(self, informer: NamespaceInformer, error: BaseException) -> None:
        """After a bug in an informer, report it as failing and have it list again."""
        log.failure("watch failed; listing again", error, kind=self.name)
        if not self.closed and informer in self.informers.values():
            failure = Error(f"the watch of {self.name} failed: {describe(error)}")
            self._tasks.spawn(informer, informer.reflector.run(after=failure))
