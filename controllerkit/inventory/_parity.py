"""Parity as a reader of the file sees it.

A writer that is killed or frozen, or whose disk is full, cannot record that it has lost parity. So
the record counts only while it is being renewed, and while its writer holds the lock.
"""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from controllerkit._tasks import Supervisor
from controllerkit.inventory._sqlite_file import PARITY_AT, PARITY_LOST, InventoryError
from controllerkit.inventory._writer import Store

RENEW_SECONDS = 5.0
VALID_SECONDS = 15.0


@dataclass(frozen=True)
class Parity:
    """What `Database.parity` returns. It is true while the file is equal to its source."""

    reason: str
    """Why there is no parity; empty while there is."""
    as_of: datetime | None
    """When the file was last known to have parity; `None` if that was never recorded."""

    def __bool__(self) -> bool:
        return not self.reason


def parity_in(meta: Mapping[str, str], *, has_writer: bool) -> Parity:
    try:
        as_of = datetime.fromtimestamp(float(meta[PARITY_AT]), UTC)
    except (KeyError, ValueError, OverflowError):
        as_of = None
    if not has_writer:
        return Parity("no collector that records parity is writing to it", as_of)
    if PARITY_LOST in meta or as_of is None:
        return Parity(meta.get(PARITY_LOST) or "collecting", as_of)
    is_recent = abs(time.time() - as_of.timestamp()) < VALID_SECONDS
    return Parity("" if is_recent else "its collector has stopped responding", as_of)


class ParityRecord:
    """Keeps a collector's `reason()` in its file while it is entered."""

    def __init__(self, store: Store, reason: Callable[[], str]) -> None:
        self._store = store
        self._reason = reason
        self._recorded: str | None = None
        self._changed = asyncio.Event()
        self._lock = asyncio.Lock()
        self._tasks: Supervisor[str] = Supervisor()

    async def __aenter__(self) -> None:
        await self.flush()
        self._tasks.spawn("parity", self._keep())

    async def __aexit__(self, *_: object) -> None:
        await self._tasks.close()
        await self.flush()

    def changed(self) -> None:
        self._changed.set()

    async def flush(self, *, renew: bool = False) -> None:
        async with self._lock:
            reason = self._reason()
            if reason == self._recorded and (reason or not renew):
                return
            meta = {PARITY_LOST: reason.encode(errors="replace").decode() or None}
            if not reason:
                meta[PARITY_AT] = f"{time.time():.3f}"
            # If the file cannot be written, the record runs out. The collector reports the fault.
            with suppress(InventoryError):
                await self._store.claim(meta, clear=False)
                self._recorded = reason

    async def _keep(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(RENEW_SECONDS):
                    await self._changed.wait()
            self._changed.clear()
            await self.flush(renew=True)
