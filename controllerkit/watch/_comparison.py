"""Brings a warm cache up to date by a list of metadata, and fetches only the objects that differ.

The result is the kind at exactly the version of that list, as a full list would have given it.
"""

import asyncio
from collections.abc import Callable

from controllerkit.client import Members, version_number
from controllerkit.errors import Error
from controllerkit.objects import Key
from controllerkit.watch._entry import Header, header_of
from controllerkit.watch._listing import Receiver
from controllerkit.watch._source import ServerSource

# Past this many objects, and this share of all, one full list costs less than their requests.
_MOST_FETCHED, _MOST_FETCHED_SHARE = 16, 0.02
_AT_ONCE = 8


class Comparison:
    """`keep(header)` puts the cached object into the listing if it is unchanged, and says so."""

    def __init__(
        self, source: ServerSource, receiver: Receiver, keep: Callable[[Header], bool]
    ) -> None:
        self._source, self._receiver, self._keep = source, receiver, keep
        self._listed = 0
        self._changed: list[Key] = []

    async def run(self) -> str | None:
        """Return the listing's version, or None if it takes a full list after all."""
        version = await self._source.list(self, metadata_only=True)
        changed = self._changed
        too_many = len(changed) > max(_MOST_FETCHED, self._listed * _MOST_FETCHED_SHARE)
        if too_many or not version_number(version):
            return None
        for start in range(0, len(changed), _AT_ONCE):
            fetches = (self._source.page_of(key, version) for key in changed[start:][:_AT_ONCE])
            for page in await asyncio.gather(*fetches, return_exceptions=True):
                if isinstance(page, Error):
                    return None
                if isinstance(page, BaseException):
                    raise page
                # An aggregated API may ignore the version that was asked for.
                if page.resource_version != version or len(page.items) != 1:
                    return None
                await self._receiver.add(page.items, version)
        return version

    async def add(self, items: list[Members], version: str) -> None:
        await self._receiver.add([], version)
        self._listed += len(items)
        for header in map(header_of, items):
            if not self._keep(header):
                self._changed.append(Key(header.namespace, header.name))

    async def restart(self) -> None:
        self._listed, self._changed = 0, []
        await self._receiver.restart()
