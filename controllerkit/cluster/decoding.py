"""Decoding the entries of a cached list, without keeping the event loop from other work."""

import asyncio
from time import monotonic
from typing import Any

from controllerkit.objects import Kind
from controllerkit.watch import Cache, Entry

_SECONDS_BETWEEN_YIELDS = 0.002


async def decode_all(
    cache: Cache, kind: Kind, entries: list[Entry], long_lists: asyncio.Lock
) -> list[Any]:
    """Decode the entries, yielding to the event loop every 2 ms.

    Entries never change, so the result is one consistent view however long this takes. Long lists
    that share the lock go one at a time: side by side they would end no sooner, and would all be in
    memory at once.
    """
    objects: list[Any] = []
    rest = iter(entries)

    def decode_some() -> bool:
        until = monotonic() + _SECONDS_BETWEEN_YIELDS
        for entry in rest:
            objects.append(cache.decode(kind, entry))
            if monotonic() > until:
                break
        return len(objects) < len(entries)

    if decode_some():
        async with long_lists:
            await asyncio.sleep(0)
            while decode_some():
                await asyncio.sleep(0)
    return objects
