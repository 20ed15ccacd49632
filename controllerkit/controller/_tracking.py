"""A reconcile depends on what it read.

Changes that reach a key while it runs are judged when the run has ended. Its own writes reach the
cache before they return, so by then every echo has come.
"""

from collections.abc import Callable, Hashable, Iterable
from itertools import filterfalse
from typing import TYPE_CHECKING, Any

from controllerkit.controller._context import Context
from controllerkit.controller._echoes import Heard, paths_of
from controllerkit.controller._host import Host
from controllerkit.controller._readers import Readers
from controllerkit.controller._run import Requeue, Run
from controllerkit.controller._runner import Runner
from controllerkit.controller._trace import Read, trace_of
from controllerkit.objects import Key, Kind
from controllerkit.queue import Pending
from controllerkit.watch import Cache, Entry, Query, Reply

if TYPE_CHECKING:
    from controllerkit.controller._reconciler import Reconciler

SELF_WAKES = 32
UNWATCHED_SECONDS = 60.0
_SLOWEST_SELF_WAKE = 60.0
_FIELD_MANAGER_LENGTH = 128


def record_write(run: Run, reply: Reply) -> None:
    if isinstance(run.runner, TrackingRunner) and run.active:
        trace_of(run).writes.add(reply)
        run.runner.note_turn()


class TrackingRunner(Runner):
    """A runner whose runs have a context."""

    def __init__(self, reconciler: "Reconciler[Any]", host: Host) -> None:
        super().__init__(reconciler, host)
        self.field_manager = f"{host.manager.name}/{self.name}"[:_FIELD_MANAGER_LENGTH]
        self.client = host.manager.client.view(field_manager=self.field_manager)
        self.caches: dict[Kind, Cache] = {}
        self.own: Cache | None = None  # The cache of a controller's own kind.
        self.owned: list[Cache] = []
        self.applied: dict[Cache, dict[Key, tuple[bytes, bytes]]] = {}
        self._readers: dict[Cache, Readers] = {}
        self._reads: dict[Hashable, set[Read] | tuple[Read, ...]] = {}
        self._causes: dict[Hashable, str | tuple[str, str, Key]] = {}
        self._self_wakes: dict[Hashable, int] = {}
        self._held: list[Cache] = []
        self._cleanups: list[Callable[[], None]] = []
        self._closed = False
        self._call = self._reconcile_key
        self.enqueue = self._enqueue

    async def cache_for(self, kind: Kind) -> Cache:
        """The synced cache of `kind`. One that was not declared is started now, and kept."""
        if (cache := self.caches.get(kind)) is not None:
            return cache
        pool = self.host.pool
        gvk = (await self.client.resolve(kind)).gvk
        if gvk not in self.caches:
            cache = await pool.acquire(gvk)
            try:
                await cache.wait_synced(self.host.sync_timeout)
                if self._closed:
                    raise RuntimeError(f'"{self.name}" has stopped, and its context with it')
            except BaseException:
                await pool.release(cache)
                raise
            self._held.append(cache)
            if self.caches.setdefault(gvk, cache) is cache and cache not in self._readers:
                self._listen(cache)
                self.log.info("caching a kind that `owns` and `reads` do not name", kind=str(gvk))
        return self.caches.setdefault(kind, self.caches[gvk])

    def subscribe(self, run: Run, cache: Cache, what: Key | Query) -> None:
        """Call this and read the cache with no await between the two."""
        if run.active:
            readers = self._readers[cache]
            readers.add(what, run.key)
            trace_of(run).reads.add((readers, what))
            if not isinstance(reads := self._reads.get(run.key, ()), set):
                reads = self._reads[run.key] = set(reads)
            reads.add((readers, what))

    def subscriptions(self, key: Hashable) -> list[str]:
        return sorted(f"{readers.cache.name} {what}" for readers, what in self._reads.get(key, ()))

    def held_caches(self) -> list[Cache]:
        return list(dict.fromkeys(self._held))

    def cause(self, key: Hashable) -> str:
        cause = self._causes.get(key, "start")
        return cause if isinstance(cause, str) else "{} {} {}".format(*cause)

    def _enqueue(self, key: Hashable) -> None:
        self._causes[key] = "enqueue"
        self.queue.add(key)

    def restore(self, pending: Pending[Any]) -> None:
        if not pending.low_priority:
            self._causes[pending.key] = "retry" if pending.retries else "enqueue"
        self.queue.restore(pending)

    def wake(self, key: Hashable, cache: Cache, old: Entry | None, new: Entry | None) -> None:
        run = self.running.get(key)
        if run is not None and run.runner is self:
            trace = trace_of(run)
            # Far more changes than writes cannot all be echoes, and need not be kept.
            if len(trace.heard) < 8 * trace.writes.count + 256:
                trace.heard.append(Heard(cache, old, new))
                return
        if self._self_wakes:
            self._self_wakes.pop(key, None)
        self._wake_now(key, cache, old, new)

    async def close(self) -> None:
        self._closed = True
        while self._cleanups:
            self._cleanups.pop()()
        await super().close()
        while self._held:
            await self.host.pool.release(self._held.pop())

    def _listen(self, cache: Cache) -> None:
        readers = self._readers[cache] = Readers(cache)
        applied = self.applied[cache] = {}

        def on_change(old: Entry | None, new: Entry | None) -> None:
            if readers and old is not new:
                keys = readers.affected(old, new)
                if self.own is not None and cache.name == self.own.name and (entry := new or old):
                    keys.discard(entry.key)  # A list may hold it, but `when` decides.
                for key in keys:
                    self.wake(key, cache, old, new)
            if new is None and old is not None:
                applied.pop(old.key, None)

        self._cleanups.append(cache.subscribe(on_change))

    def _begin_tracking(self, key: Hashable) -> Run:
        run = self.running[key]
        if key in self._reads or key in self._causes:
            trace_of(run)  # So that what is kept of the key's last run is replaced.
        return run

    def _reconcile_key(self, key: Hashable) -> Any:
        run = self._begin_tracking(key)
        if self.reconciler._takes_context:
            return self._reconcile(key, Context(self, run))
        return self._reconcile(key)

    def _wake_now(self, key: Hashable, cache: Cache, old: Entry | None, new: Entry | None) -> None:
        entry = new or old
        assert entry is not None
        verb = "update of" if old and new else "add of" if new else "delete of"
        self._causes[key] = (verb, cache.name, entry.key)
        self.queue.add(key)

    def _exists(self, key: Hashable) -> bool:
        return self.own is not None and key in self.own.store.entries

    def _after_success(self, run: Run, result: Requeue | None) -> None:
        key, trace = run.key, trace_of(run)
        if before := self._reads.pop(key, ()):
            self._unsubscribe(key, set(before) - trace.reads)
        if trace.reads:
            self._reads[key] = tuple(trace.reads)  # Far smaller than a set, while it rests.
        wakes = self._self_wakes.pop(key, 0) + 1
        if result is not None or trace.read_unwatched:
            if self.queue.pending(key) is None:
                self._causes[key] = "requeue" if result else "a read that no watch covers"
        elif not self._exists(key) and self.queue.pending(key) is None:
            self._causes.pop(key, None)
        if trace.read_unwatched:
            self.queue.add_after(key, UNWATCHED_SECONDS)
        if not trace.heard:
            return
        # The exact test decodes objects, so it waits until its answer matters.
        is_own = trace.writes.caused if wakes > SELF_WAKES else trace.writes.candidates
        foreign = next(filterfalse(is_own, trace.heard), None)
        if foreign is not None or (result is not None and result.after == 0):
            self._wake_now(key, *(foreign or trace.heard[-1]))
            return
        self._self_wakes[key] = wakes
        if wakes <= SELF_WAKES:
            self._wake_now(key, *trace.heard[-1])
            return
        if wakes == SELF_WAKES + 1:
            fields = sorted({".".join(path) for heard in trace.heard for path in paths_of(heard)})
            self.log.warning("key keeps waking itself; slowing it", key=str(key), fields=fields)
        self._causes[key] = "its own write"
        self.queue.add_after(key, min(2.0 ** min(wakes - SELF_WAKES - 1, 10), _SLOWEST_SELF_WAKE))

    def _after_failure(self, run: Run, error: BaseException) -> None:
        trace = trace_of(run)
        self._self_wakes.pop(run.key, None)
        if trace.read_unwatched:
            self.queue.add_after(run.key, UNWATCHED_SECONDS)
        foreign = next(filterfalse(trace.writes.caused, trace.heard), None)
        if foreign is not None:
            self._wake_now(run.key, *foreign)
        elif self.queue.pending(run.key) is None or trace.read_unwatched:
            self._causes[run.key] = "retry"

    def _disown(self, key: Hashable) -> None:
        super()._disown(key)
        self._unsubscribe(key, self._reads.pop(key, ()))
        self._causes.pop(key, None)
        self._self_wakes.pop(key, None)

    @staticmethod
    def _unsubscribe(key: Hashable, reads: Iterable[Read]) -> None:
        for readers, what in reads:
            readers.remove(what, key)
