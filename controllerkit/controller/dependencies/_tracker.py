"""A reconcile depends on what it read.

A change that reaches a key while it runs is kept until the run has ended. The run's own writes
reach the caches before they return, so by then they can be told from everybody else's.
"""

from collections.abc import Collection, Hashable, Iterable

from controllerkit.controller._run import ObjectChange, Run, Schedule
from controllerkit.controller.dependencies._activity import Read, Subscribable
from controllerkit.controller.dependencies._own_writes import CacheChange
from controllerkit.controller.dependencies._readers import Readers
from controllerkit.controller.tasks._tasks import Tasks
from controllerkit.watch import Cache, Entry, Reply

_WOKEN_AS_FRESH = 8


def record_write(run: Run, reply: Reply) -> None:
    if run.written is not None:
        run.written.append(reply)
    if run.schedule.tracked and run.active:
        run.record().writes.add(reply)
        run.schedule.note_turn()


class Tracker:
    """The subscriptions and the tasks of one reconciler's keys.

    `self_wakes` counts, for each key, the runs in a row that only its own writes followed.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.reads: dict[Hashable, set[Read] | tuple[Read, ...]] = {}
        self.self_wakes: dict[Hashable, int] = {}
        self.tasks = Tasks(schedule)
        self._schedule = schedule

    def begin(self, key: Hashable) -> Run:
        """Return the run of `key`, which will replace what is kept of the key's last run."""
        run = self._schedule.running[key]
        if key in self.reads or key in self._schedule.causes or key in self.tasks.wanted:
            run.record()
        return run

    def knows(self, key: Hashable) -> bool:
        return key in self.reads or key in self.tasks.wanted

    def subscribe(self, run: Run, readers: Subscribable, what: Hashable) -> None:
        """Call this before the read, so that no change falls between the two."""
        if run.active:
            readers.add(what, run.key)
            run.record().reads.add((readers, what))
            if not isinstance(reads := self.reads.get(run.key, ()), set):
                reads = self.reads[run.key] = set(reads)
            reads.add((readers, what))

    def unsubscribe(self, run: Run, readers: Subscribable, what: Hashable) -> None:
        """End a subscription now, however the run ends."""
        if run.active and (read := (readers, what)) in (reads := self.reads.get(run.key, ())):
            if not isinstance(reads, set):
                reads = self.reads[run.key] = set(reads)
            reads.remove(read)
            run.record().reads.discard(read)
            readers.remove(what, run.key)

    def commit(self, run: Run) -> None:
        """Drop the key's subscriptions to whatever this run did not read, and its other tasks."""
        if self.tasks.wanted:
            self.tasks.commit(run)
        reads = run.record().reads
        if before := self.reads.pop(run.key, ()):
            self._unsubscribe(run.key, set(before) - reads)
        if reads:
            self.reads[run.key] = tuple(reads)  # At rest, a tuple is far smaller than a set.

    def forget(self, key: Hashable) -> None:
        self.tasks.forget(key)
        self._unsubscribe(key, self.reads.pop(key, ()))
        self._schedule.causes.pop(key, None)
        self.self_wakes.pop(key, None)

    def drop(self, readers: Readers) -> None:
        """Drop all subscriptions to a cache that is being released. No run may be using it."""
        for key in readers.everyone():
            self.reads[key] = tuple(read for read in self.reads[key] if read[0] is not readers)

    def subscriptions(self, key: Hashable) -> list[str]:
        return sorted(f"{readers.name} {what}" for readers, what in self.reads.get(key, ()))

    def wake_all(
        self, keys: Collection[Hashable], cache: Cache, old: Entry | None, new: Entry | None
    ) -> None:
        """If one change wakes many keys, they get low priority, so others are not delayed."""
        for key in keys:
            self.wake(key, cache, old, new, len(keys) > _WOKEN_AS_FRESH)

    def wake(
        self, key: Hashable, cache: Cache, old: Entry | None, new: Entry | None, low: bool = False
    ) -> None:
        """Queue `key` because of this change, or keep the change if the key is running."""
        run = self._schedule.running.get(key)
        if run is not None and run.schedule is self._schedule:
            activity = run.record()
            # Far more changes than writes cannot all be the run's own, and need not be kept.
            if len(activity.changes) < 8 * activity.writes.count + 256:
                activity.changes.append(CacheChange(cache, old, new))
                return
        if self.self_wakes:
            self.self_wakes.pop(key, None)
        self.wake_now(key, cache, old, new, low)

    def wake_now(
        self, key: Hashable, cache: Cache, old: Entry | None, new: Entry | None, low: bool = False
    ) -> None:
        entry = new or old
        assert entry is not None
        verb = "update" if old and new else "add" if new else "delete"
        self._schedule.causes[key] = ObjectChange(verb, cache.name, entry.key)
        self._schedule.queue.add(key, low)

    @staticmethod
    def _unsubscribe(key: Hashable, reads: Iterable[Read]) -> None:
        for readers, what in reads:
            readers.remove(what, key)
