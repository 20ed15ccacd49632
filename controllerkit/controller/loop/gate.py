"""The one place that decides whether a key that is due runs now."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from controllerkit._bounded import BoundedDict
from controllerkit.controller.loop.key_table import KeyTable
from controllerkit.controller.loop.run import KeyFilter, Trigger
from controllerkit.controller.loop.sources import Sources
from controllerkit.controller.rate import Rate
from controllerkit.queue import NO_KEY, GroupedQueue

_REMEMBERED_UNCLAIMED = 10_000
_SLOWED = "the governor, as it keeps running while nothing outside changes"


class Gate:
    """Stands between the queue and the workers. `give_back` queues a key that was held back."""

    def __init__(
        self,
        keys: KeyTable,
        sources: Sources | None,
        rate: Rate | None,
        give_back: Callable[[Any], None],
    ) -> None:
        self._keys = keys
        self._queue = keys.queue
        self._sources = sources
        self._give_back = give_back
        self._rate = rate
        self._limit = None if rate is None else keys.runtime.rate_limit(keys.name, rate)
        if rate is not None:
            self._queue.share_evenly()
        # Keys from `enqueue` whose shard was another replica's. They are queued again if the shard
        # moves here, since no cache would produce them.
        self._unclaimed: BoundedDict[Hashable, None] = BoundedDict(_REMEMBERED_UNCLAIMED)

    @property
    def paused(self) -> bool:
        return self._sources is not None and self._sources.paused

    async def next_key(self) -> Any:
        """Wait for a key that may run. The caller holds it until `queue.done`.

        A key stays in the queue while it waits for the rate, so it keeps its place and priority.
        """
        while True:
            if self._sources is not None and self._sources.paused:
                await self._sources.changed.until(lambda: not self.paused)
            elif not self._queue.has_ready():
                await self._queue.wait()
            else:
                if self._limit is not None:
                    await self._limit.wait()
                if (key := self.take(has_token=True)) is not NO_KEY:
                    return key
                if self._limit is not None:
                    self._limit.give_back()

    def take(self, has_token: bool = False) -> Any:
        """Like `next_key`, but return `NO_KEY` if that might have to wait."""
        keys, queue, sources = self._keys, self._queue, self._sources
        if (self._limit is not None and not has_token) or (sources is not None and sources.paused):
            return NO_KEY
        while (key := queue.take()) is not NO_KEY:
            if (run := keys.running.get(key)) is not None:  # A predecessor still has it.
                queue.done(key)
                run.pass_on = partial(self._give_back, key)
            elif sources is None:
                return key
            elif not keys.is_ours(key):
                queue.done(key)
                if keys.cause(key) is Trigger.ENQUEUE:
                    self._unclaimed[key] = None
                keys.forget(key)
            elif sources.namespaces.withholds(key):
                queue.done(key)
                sources.namespaces.set_aside(key)
            else:
                return key
        return NO_KEY

    def holds_back(self, key: Hashable) -> str:
        """What a key waits for, other than a worker or a delay of its own. Empty if nothing."""
        if (pending := self._queue.pending(key)) is None or key in self._keys.running:
            return ""
        if pending.delay:
            is_slowed = self._keys.governor.holds_back(key)
            return _SLOWED if is_slowed else ""
        if isinstance(self._queue, GroupedQueue) and (found := self._queue.waits_for(key)):
            return f"the group {found[0]!r:.200}, in which {found[1]} runs"
        if self._limit is not None and self._limit.is_spent():
            return f"the rate of {self._rate}"
        return ""

    def claim(self, among: KeyFilter) -> None:
        """Queue the keys that were turned away, if they are among these."""
        for key in [key for key in self._unclaimed if among(key)]:
            del self._unclaimed[key]
            self._keys.add(key, Trigger.ENQUEUE)
