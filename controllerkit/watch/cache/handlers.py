"""Telling a cache's handlers of its changes, in order, without stalling the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable

from controllerkit._log import log
from controllerkit._masking import masking_objects
from controllerkit.watch.cache.entry import Entry

Handler = Callable[[Entry | None, Entry | None], None]

_SECONDS_BETWEEN_YIELDS = 0.005


class Handlers:
    """A handler hears only of changes made while it was subscribed, even if they were queued."""

    def __init__(self, kind: Callable[[], str]) -> None:
        self._kind = kind
        self._handlers: tuple[Handler, ...] = ()
        self._queued: deque[tuple[tuple[Handler, ...], Entry | None, Entry | None]] = deque()

    def subscribe(self, handler: Handler) -> Callable[[], None]:
        """Call `handler` for each change from now on, until the returned function is called."""
        self._handlers += (handler,)

        def unsubscribe() -> None:
            self._handlers = tuple(other for other in self._handlers if other is not handler)

        return unsubscribe

    def tell(self, old: Entry | None, new: Entry | None) -> None:
        """Call the handlers now, unless earlier changes are still queued."""
        if self._queued:
            self._queued.append((self._handlers, old, new))
        else:
            self._call(self._handlers, old, new)

    def queue(self, old: Entry | None, new: Entry | None) -> None:
        """Keep a change for `flush`."""
        if self._handlers:
            self._queued.append((self._handlers, old, new))

    async def flush(self) -> None:
        now = asyncio.get_running_loop().time
        while self._queued:
            self.flush_until(now() + _SECONDS_BETWEEN_YIELDS)
            await asyncio.sleep(0)

    def flush_until(self, deadline: float) -> None:
        now = asyncio.get_running_loop().time
        while self._queued and now() <= deadline:
            handlers, old, new = self._queued.popleft()
            if handlers is not self._handlers:
                handlers = tuple(each for each in handlers if each in self._handlers)
            self._call(handlers, old, new)

    def _call(self, handlers: tuple[Handler, ...], old: Entry | None, new: Entry | None) -> None:
        if old is not None and new is not None and old.uid != new.uid:
            self._call(handlers, old, None)
            old = None
        if (entry := new or old) is None:
            return
        for handler in handlers:
            try:
                handler(old, new)
            except (Exception, asyncio.CancelledError) as error:
                with masking_objects(old.data if old else None, entry.data):
                    log.failure(
                        "change handler failed", error, kind=self._kind(), key=str(entry.key)
                    )
