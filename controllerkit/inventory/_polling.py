"""A collector for any source that can be listed. Only a complete, valid poll changes the file."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from controllerkit._checks import check_positive
from controllerkit._tasks import call, deadline
from controllerkit.errors import Unreachable
from controllerkit.inventory._collector import Collector
from controllerkit.inventory._records import Records, Writer, batches


class PollingCollector(Collector):
    """Calls `fetch()` every `interval` seconds, and makes the file hold exactly what it gave.

    `fetch` is an async function that returns records, or an async generator that yields them,
    which keeps memory flat. There is parity while the last poll succeeded. One that takes more
    than `timeout` seconds has failed, as has one that raises, gives a key twice or gives anything
    but records. A failed poll changes no row.
    """

    def __init__(
        self,
        owner: Any,
        fetch: Callable[[], Awaitable[Records] | AsyncIterable[Any]],
        path: str | os.PathLike[str],
        interval: float = 60,
        *,
        timeout: float = 120,
        name: str | None = None,
        source: str | None = None,
        adopt: bool = False,
    ) -> None:
        if not callable(fetch):
            raise TypeError(f"fetch is an async function, not {type(fetch).__name__}")
        check_positive("interval", interval)
        check_positive("timeout", timeout)
        super().__init__(owner, path, name=name, source=source, adopt=adopt)
        self._fetch = fetch
        self._interval = interval
        self._timeout = timeout
        self._backoff = replace(self._backoff, longest=min(interval, self._backoff.longest))

    async def collect(self, writer: Writer) -> None:
        while True:
            async with self._poll(storing=True) as records:
                await writer.replace(records)
            self.set_parity(True)
            await asyncio.sleep(self._interval)

    async def test(self) -> None:
        """Poll once and check each record, storing nothing."""
        async with self._poll(storing=False) as records:
            async for _ in batches(records):
                await asyncio.sleep(0)

    @asynccontextmanager
    async def _poll(self, *, storing: bool) -> AsyncIterator[Records]:
        def check_whole() -> None:
            """Raise if `fetch` swallowed a cancellation, since its result may be incomplete."""
            if limit.expired():
                raise TimeoutError
            if storing and self._halting:
                raise asyncio.CancelledError

        async def checked(records: AsyncIterable[Any]) -> AsyncIterator[Any]:
            async for record in records:
                yield record
            check_whole()

        def overdue() -> Unreachable:
            return Unreachable(f"a poll took more than {self._timeout:g} s")

        records: Any = None
        try:
            async with deadline(self._timeout, overdue) as limit:
                records = await call(self._fetch)
                check_whole()
                yield checked(records) if isinstance(records, AsyncIterable) else records
        finally:
            if isinstance(records, AsyncGenerator):
                await records.aclose()
