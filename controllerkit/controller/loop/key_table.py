"""All that one reconciler knows of its keys: a `KeyState` for each, and the queue.

A key depends on what its last run read. A change that reaches a key while it runs is kept until the
run has ended. The run's own writes reach the caches before they return, so by then they can be told
from everybody else's.
"""

from collections.abc import Collection, Hashable, Iterator
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from controllerkit._bounded import BoundedDict
from controllerkit._log import Logger
from controllerkit._opaque import Opaque
from controllerkit._signal import Signal
from controllerkit.client import Write
from controllerkit.controller.host import Work
from controllerkit.controller.loop.activity import CacheChange, Read, Subscribable, paths_of
from controllerkit.controller.loop.governor import Governor
from controllerkit.controller.loop.run import Cause, KeyFilter, ObjectChange, Run, Trigger
from controllerkit.controller.loop.runtime import Runtime
from controllerkit.errors import NotReady
from controllerkit.objects import metadata_of
from controllerkit.queue import Pending, WorkersQueue
from controllerkit.watch import Cache, Entry, Pool

if TYPE_CHECKING:
    from controllerkit.controller.loop.subscriptions import Readers
    from controllerkit.controller.tasks.attempts import TaskEntry

_REMEMBERED_ABSENT = 1000
_REMEMBERED_FAILURES = 20_000
_WOKEN_AS_FRESH = 8


class LastRun(Enum):
    """A key whose object was deleted gets one more run, even outside the manager's namespaces."""

    OWED = auto()
    BEGUN = auto()


class KeyState(Opaque):
    """What is kept of a key between its runs. A key with nothing to keep has no state."""

    # What woke it last.
    cause: Cause | None = None
    # What it is subscribed to. At rest this is a tuple, which is far smaller than a set.
    reads: set[Read] | tuple[Read, ...] = ()
    # How its last run ended, if that was no success.
    failure: BaseException | None = None
    wait: NotReady | None = None
    # Whether it waits for a time that a change to its object's status does not cut short.
    wait_holds: bool = False
    # The governor's count, whether the next run adds to it, and the end of the governor's pause.
    rounds: float = 0
    follows_on: bool = False
    not_before: float = 0
    # Whether another process takes part in its loop, and that one's writes since its last run.
    is_answered: bool = False
    answers: int = 0
    # The tasks that it wants, by name.
    tasks: "dict[str, TaskEntry] | None" = None
    # The UID of its object, if we have claimed that and the cache may not show it.
    claimed: str | None = None
    # Objects of its name that vanished with our finalizer and are owed a cleanup, oldest first.
    vanished: tuple[Entry, ...] = ()
    last_run: LastRun | None = None

    def cool_down(self) -> None:
        self.rounds, self.follows_on, self.not_before = 0, False, 0
        self.is_answered, self.answers = False, 0


class _NoState(KeyState, frozen=True):  # type: ignore[misc]
    """Stands in for the state of every key that has none, so it refuses a change."""


_NO_STATE, _BLANK = _NoState(), KeyState()


class KeyTable:
    """The keys of the reconciler `name`, in the member `cluster` of the fleet or on the hub.

    `own` is the cache of their objects. A plain reconciler has none, and only `enqueue` feeds it.
    A key that `accepts` refuses is another replica's.
    """

    def __init__(
        self,
        name: str,
        cluster: str | None,
        work: Work,
        accepts: KeyFilter | None,
        queue: WorkersQueue[Any],
        runtime: Runtime,
        own: Cache | None,
    ) -> None:
        self.name = name
        self.cluster = cluster
        self.work = work
        self.runtime = runtime
        self.log = Logger(controller=name)
        self.queue = queue
        self.under_way = runtime.under_way(name, cluster)
        self.running = self.under_way.runs
        self.runs_changed = Signal()
        self.governor = Governor(self)
        # These order the keys that have a failure, a wait or no object, so that none can pile up.
        self.failing = BoundedDict[Hashable, None](_REMEMBERED_FAILURES, self._drop_ending)
        self.waiting = BoundedDict[Hashable, None](_REMEMBERED_FAILURES, self._drop_ending)
        self._absent = BoundedDict[Hashable, None](_REMEMBERED_ABSENT, self._expire)
        self._states: dict[Hashable, KeyState] = {}
        self.with_state = self._states.keys()
        self._accepts = accepts
        self._own = own
        self._usual_cause = Trigger.ENQUEUE if own is None else Trigger.START

    def states(self) -> Iterator[tuple[Hashable, KeyState]]:
        return iter(self._states.items())

    def peek(self, key: Hashable) -> KeyState:
        """The key's state, only to be read."""
        return self._states.get(key, _NO_STATE)

    def state(self, key: Hashable) -> KeyState:
        """The key's state, made if there is none. Whoever clears a field then calls `tidy`."""
        if (state := self._states.get(key)) is None:
            state = self._states[key] = KeyState()
        return state

    def tidy(self, key: Hashable) -> None:
        if self._states.get(key) == _BLANK:
            del self._states[key]

    def forget(self, key: Hashable) -> None:
        """Drop all that is known of a key that will not run here, and stop its tasks."""
        self.note_ending(key)
        self.queue.forget(key)
        self.drop_tasks(key)
        for readers, what in self._states.pop(key, _NO_STATE).reads:
            readers.remove(what, key)

    def is_ours(self, key: Hashable) -> bool:
        return self._accepts is None or self._accepts(self.work.shard_key or key)

    def uid_of(self, key: Any) -> str | None:
        entry = None if self._own is None else self._own.get(key)
        return entry.uid if entry else None

    def is_own(self, write: Write, pool: Pool) -> bool:
        """Whether a write to the cluster of `pool` is for an object of the reconciled kind."""
        own = self._own
        if write.subresource or own is None or own.resource is None or own not in pool.writers:
            return False
        ours, theirs = own.resource, write.resource
        return (ours.gvk.group, ours.plural) == (theirs.gvk.group, theirs.plural)

    def would_revive(self, write: Write) -> bool:
        """Whether such a write is an apply that would create its object, as the cache shows."""
        own = self._own
        if write.verb != "apply" or own is None or own.get(write.key) is not None:
            return False
        return own.covers(write.key) and not metadata_of(write.body).uid

    # Queueing.

    def add(self, key: Hashable, cause: Cause, low_priority: bool = False) -> None:
        if cause is not self._usual_cause or key in self._states:
            self.state(key).cause = cause
        self.queue.add(key, low_priority)

    def add_low_priority(self, key: Hashable, cause: Cause) -> None:
        """A key that already waits keeps its cause."""
        if self.queue.pending(key) is None:
            self.note_cause(key, cause)
        self.queue.add(key, True)

    def add_after(self, key: Hashable, seconds: float, cause: Cause) -> None:
        if (pending := self.queue.pending(key)) is None or seconds < pending.delay:
            self.note_cause(key, cause)
        self.queue.add_after(key, seconds)

    def restore(self, pending: Pending[Any]) -> None:
        if not pending.low_priority:
            self.note_cause(pending.key, Trigger.RETRY if pending.retries else Trigger.ENQUEUE)
        self.queue.restore(pending)

    def wake(self, keys: Collection[Hashable], change: CacheChange) -> None:
        """Queue these keys because of a change, or keep it for those that are running.

        If one change wakes many keys, they get low priority, so others are not delayed.
        """
        cause, is_many = ObjectChange.of(change), len(keys) > _WOKEN_AS_FRESH
        for key in keys:
            run = self.running.get(key)
            if run is not None and run.keys is self and run.record().keep(change):
                continue
            state = self.state(key)
            if run is not None:
                state.cool_down()
            elif state.wait_holds and self.is_own_status(key, change) and self.queue.pending(key):
                continue
            elif state.rounds:
                self.governor.judge(key, change)
                if pause := self.governor.pause(key):
                    self.add_after(key, pause, cause)
                    continue
            state.cause = cause
            self.queue.add(key, is_many)

    def is_own_status(self, key: Hashable, change: CacheChange) -> bool:
        """Whether this is a change to nothing but the status of the key's own object."""
        cache, old, new = change
        if not (old and new and new.key == key and self._own and self._own.same_kind(cache)):
            return False
        paths = paths_of(change)
        # If the cache leaves out what changed, only a generation tells that it was the status.
        is_in_doubt = old.generation != new.generation or not (paths or new.generation)
        if is_in_doubt and not cache.whole:
            return False
        return all(path[:1] == ("status",) for path in paths)

    def cause(self, key: Hashable) -> Cause:
        return self.peek(key).cause or self._usual_cause

    def note_cause(self, key: Hashable, cause: Cause) -> None:
        if cause is not self._usual_cause or key in self._states:
            self.state(key).cause = cause

    # Runs.

    def runs(self, among: KeyFilter | None = None) -> list[Run]:
        mine = (run for run in self.running.values() if run.keys is self)
        return [run for run in mine if among is None or among(run.key)]

    async def wait_for_present_runs(self) -> None:
        present = self.runs()
        await self.runs_changed.until(lambda: not any(run.active for run in present))

    def note_ending(
        self, key: Hashable, failure: BaseException | None = None, wait: NotReady | None = None
    ) -> None:
        """Record how the key's run has ended. With neither, it succeeded."""
        before = self._states.get(key, _NO_STATE)
        if failure is wait is before.failure is before.wait is None and not before.wait_holds:
            return
        state = self.state(key)
        state.failure, state.wait, state.wait_holds = failure, wait, False
        for index, ending in ((self.failing, failure), (self.waiting, wait)):
            if ending is None:
                index.pop(key, None)
            else:
                index[key] = None

    def rest(self, key: Hashable) -> None:
        """After a run, keep no more of a key without an object than it may need."""
        if (state := self._states.get(key)) is None:
            return
        is_absent = self.uid_of(key) is None
        if is_absent and self.queue.pending(key) is None:
            state.cool_down()
            if state.failure is None:
                state.cause = None
        if state == _BLANK:
            del self._states[key]
        elif is_absent and self._own is not None:
            self._absent[key] = None

    def _drop_ending(self, key: Hashable) -> None:
        self.note_ending(key)
        self.rest(key)

    def _expire(self, key: Hashable) -> None:
        """Forget the oldest absent key, unless it has work left. Its next run notes it again."""
        is_busy = key in self.running or key in self.under_way.tasks or self.queue.pending(key)
        if not (is_busy or self.peek(key).vanished) and self.uid_of(key) is None:
            self.forget(key)

    # Subscriptions and tasks.

    def subscribe(self, run: Run, readers: Subscribable, what: Hashable) -> None:
        """Call this before the read, so that no change falls between the two."""
        if self.running.get(key := run.key) is run:
            (run.activity or run.record()).reads.add(read := (readers, what))
            if read not in (reads := self._reads_to_edit(key)):
                readers.add(what, key)
                reads.add(read)

    def unsubscribe(self, run: Run, readers: Subscribable, what: Hashable) -> None:
        """End a subscription now, however the run ends."""
        if run.active and (read := (readers, what)) in self.peek(run.key).reads:
            self._reads_to_edit(run.key).remove(read)
            run.record().reads.discard(read)
            readers.remove(what, run.key)

    def unsubscribe_all(self, readers: "Readers") -> None:
        """Drop all subscriptions to a cache that is being released. No run may be using it."""
        for key in readers.everyone():
            state = self._states[key]
            state.reads = tuple(read for read in state.reads if read[0] is not readers)
            self.tidy(key)

    def commit(self, run: Run) -> None:
        """Keep only the subscriptions and the tasks that this successful run has named."""
        if (state := self._states.get(run.key)) is None:
            return
        activity = run.record()
        before, state.reads = state.reads, tuple(activity.reads)
        for readers, what in set(before) - activity.reads:
            readers.remove(what, run.key)
        if state.tasks:
            self.drop_tasks(run.key, state.tasks.keys() - run.named_tasks().names)

    def drop_tasks(self, key: Hashable, names: Collection[str] | None = None) -> None:
        """Want these tasks of the key no more, or none at all, and tell them to stop."""
        if not (wanted := self.peek(key).tasks):
            return
        for name in list(wanted) if names is None else names:
            if (entry := wanted.pop(name, None)) is not None and entry.run is not None:
                entry.run.stop()
        if not wanted:
            self._states[key].tasks = None
            self.tidy(key)

    def _reads_to_edit(self, key: Hashable) -> set[Read]:
        state = self._states.get(key) or self.state(key)
        if not isinstance(state.reads, set):
            state.reads = set(state.reads)
        return state.reads
