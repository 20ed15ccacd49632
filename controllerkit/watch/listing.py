"""One whole list of a kind, never older than the moment at which it began.

It comes in consistent pages, each asked for while the one before is still being read. They are
larger if the list is long and its objects are small. The server's watch cache may lag, and reading
it, in one reply or as a streaming list, is no faster.
"""

import asyncio
from collections.abc import Coroutine
from contextlib import closing
from typing import Any, Protocol

from controllerkit._backoff import Backoff
from controllerkit._tasks import finish
from controllerkit.client import ApiResource, Client, ListReply, Members
from controllerkit.errors import Unreachable
from controllerkit.objects import ListOptions

PAGE_SIZE = 500
# For each page, etcd counts all the keys that remain, so its work grows with the square of a list's
# length. A long list therefore comes in larger pages, up to a bound on the server's memory.
_PAGES_WANTED, _LARGEST_PAGE, _LARGEST_PAGE_BYTES = 32, 5000, 2**25
_ATTEMPTS = 4
_BACKOFF = Backoff(0.1, 1)


class Receiver(Protocol):
    """Takes the items of a list as they arrive."""

    async def add(self, items: list[Members], version: str) -> None:
        """`version` is that of a consistent read, or empty while none is known."""

    async def restart(self) -> None:
        """Forget the items so far. The list starts again."""


def page_after(token: str | None) -> ListOptions:
    return ListOptions(limit=PAGE_SIZE, continue_token=token)


class Listing:
    def __init__(
        self,
        client: Client,
        resource: ApiResource,
        options: ListOptions,
        receiver: Receiver,
        *,
        metadata_only: bool,
    ) -> None:
        self._raw, self._resource, self._options = client.raw, resource, options
        self._receiver, self._metadata_only = receiver, metadata_only
        self._version = ""
        self._token: str | None = None  # The continue token for the next page, if any.
        self._next: tuple[ListOptions, asyncio.Task[ListReply]] | None = None  # Asked for ahead.
        self._page_size = PAGE_SIZE
        self._items_read = 0

    async def run(self) -> str:
        """Give the receiver every item, and return the list's version."""
        try:
            while True:
                await self._read_page()
                if self._token is None:
                    return self._version
        finally:
            await self._drop_next()

    async def _read_page(self) -> None:
        """Read the next page. One that is cut is read again."""
        options, opening = self._next or (self._page(self._token), None)
        reply = await (opening or self._open(options))
        self._next, given, attempts = None, 0, 0
        while True:
            page, read, attempts = reply.page, 0, attempts + 1
            try:
                with closing(reply):
                    async for items in reply:
                        if self._token and page.token and self._next is None:
                            following = self._page(page.token)
                            self._next = following, asyncio.create_task(self._open(following))
                        read += len(items)
                        # Skip the items that an earlier attempt has already given.
                        del items[: max(0, len(items) - (read - given))]
                        given += len(items)
                        await self._receiver.add(items, page.version)
                        del items  # They hold a piece of the reply; free it before the next.
            except Unreachable:
                if attempts == _ATTEMPTS:
                    raise
            else:
                self._version, self._token = page.version, page.token
                self._resize_pages(read, page.size, page.remaining)
                return
            # A continue token fixes the version, so its page has the same items on each attempt. A
            # first page may have changed, so what was given of it is taken back.
            if self._token is None:
                given = 0
                await self._receiver.restart()
            await self._drop_next()
            await asyncio.sleep(_BACKOFF.delay(attempts - 1))
            reply = await self._open(options)

    def _resize_pages(self, items: int, size: int, remaining: int | None) -> None:
        """Choose the size of later pages, after one that had so many items and bytes."""
        self._items_read += items
        # With a selector the server does not count what remains, so the pages double instead.
        read = self._items_read
        wanted = read if remaining is None else (read + remaining) // _PAGES_WANTED
        fitting = _LARGEST_PAGE_BYTES * items // size
        self._page_size = max(PAGE_SIZE, min(wanted, fitting, _LARGEST_PAGE))

    async def _drop_next(self) -> None:
        ahead, self._next = self._next, None
        if ahead is not None:
            await finish(_abandon(ahead[1]))

    def _page(self, token: str | None) -> ListOptions:
        return self._options.replace(limit=self._page_size, continue_token=token)

    def _open(self, options: ListOptions) -> Coroutine[Any, Any, ListReply]:
        return self._raw.open_list(self._resource, options, metadata_only=self._metadata_only)


async def _abandon(opening: asyncio.Task[ListReply]) -> None:
    opening.cancel()
    await asyncio.wait([opening])
    if not opening.cancelled() and opening.exception() is None:
        opening.result().close()
