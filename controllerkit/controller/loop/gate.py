"""The one place that decides whether a key that is due runs now."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from controllerkit._bounded import BoundedDict
from controllerkit.controller.loop.key_table import KeyTable
from controllerkit.controller.loop.run import KeyFilter, Trigger
from controllerkit.controller.loop.sources import Sources

_REMEMBERED_UNCLAIMED = 10_000


class Gate:
    """Stands between the queue and the workers. `give_back` queues a key that was held back."""

    def __init__(
        self, keys: KeyTable, sources: Sources | None, give_back: Callable[[Any], None]
    ) -> None:
        self._keys = keys
        self._queue = keys.queue
        self._sources = sources
        self._give_back = give_back
        # Keys from `enqueue` whose shard was another replica's. They are queued again if the shard
        # moves here, since no cache would produce them.
        self._unclaimed: BoundedDict[Hashable, None] = BoundedDict(_REMEMBERED_UNCLAIMED)

    @property
    def paused(self) -> bool:
        return self._sources is not None and self._sources.paused

    async def next_key(self) -> Any:
        """Wait for a key that may run. The caller holds it until `queue.done`."""
        keys, queue, sources = self._keys, self._queue, self._sources
        while True:
            key = await queue.get()
            if (run := keys.running.get(key)) is not None:  # A predecessor still has it.
                queue.done(key)
                run.pass_on = partial(self._give_back, key)
            elif sources is None:
                return key
            elif sources.paused:
                queue.done(key)
                queue.add(key)
                await sources.changed.until(lambda: not self.paused)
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

    def claim(self, among: KeyFilter) -> None:
        """Queue the keys that were turned away, if they are among these."""
        for key in [key for key in self._unclaimed if among(key)]:
            del self._unclaimed[key]
            self._keys.add(key, Trigger.ENQUEUE)
