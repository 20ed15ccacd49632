"""One whole list of a kind, never older than the moment at which it began.

It starts with a consistent page, which is all that a small kind needs. For a large kind the rest
comes in the first of these ways that works:

1. One reply from the server's watch cache, if that has reached the first page's version. A cache
   that has not may be up to date or may lag, and nothing cheap tells which.
2. A streaming list (`sendInitialEvents`), which the server makes consistent itself. It is not
   compressed and comes event by event, so it costs both sides about twice as much as that reply.
3. More consistent pages, each asked for while the one before is still being read. They are larger
   if the list is long and its objects are small.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import closing, suppress
from typing import Any, Protocol

import msgspec

from controllerkit._backoff import Backoff
from controllerkit._tasks import finish
from controllerkit.client import ApiResource, Client, ListReply, Members, version_number
from controllerkit.errors import ApiError, DecodeError, Unreachable
from controllerkit.objects import ListOptions

PAGE_SIZE = 500
# For each page, etcd counts all the keys that remain, so its work grows with the square of a list's
# length. A long list therefore comes in larger pages, up to a bound on the server's memory.
_PAGES_WANTED, _LARGEST_PAGE, _LARGEST_PAGE_BYTES = 32, 5000, 2**25
_PAGES_TO_WAIT = 4  # How long a watch cache has to reach the first page's version.
_ATTEMPTS = 4
_BACKOFF = Backoff(0.1, 1)
_STREAM_SECONDS = 3600
_STREAM_SILENCE = 10  # A server that ignores `sendInitialEvents` never says where the list ends.
_STREAMING = {"sendInitialEvents": "true", "resourceVersionMatch": "NotOlderThan"}
_END_OF_STREAM = "k8s.io/initial-events-end"


class Receiver(Protocol):
    """Takes the items of a list as they arrive."""

    async def add(self, items: list[Members], version: str) -> None:
        """`version` is that of a consistent read, or empty while none is known."""

    async def restart(self) -> None:
        """Forget the items so far. The list starts again."""


class _Bookmark(msgspec.Struct, rename="camel"):
    resource_version: str = ""
    annotations: dict[str, str] | None = None


def page_after(token: str | None) -> ListOptions:
    return ListOptions(limit=PAGE_SIZE, continue_token=token)


class Listing:
    """`failed` names the shortcuts that are not to be tried, and gains those that fail."""

    def __init__(
        self,
        client: Client,
        resource: ApiResource,
        options: ListOptions,
        receiver: Receiver,
        *,
        metadata_only: bool,
        failed: set[str],
    ) -> None:
        self._raw, self._resource, self._options = client.raw, resource, options
        self._receiver, self._metadata_only, self._failed = receiver, metadata_only, failed
        self._version = ""
        self._token: str | None = None  # The continue token for the next page, if any.
        self._next: tuple[ListOptions, asyncio.Task[ListReply]] | None = None  # Asked for ahead.
        self._page_size = PAGE_SIZE
        self._items_read = 0

    async def run(self) -> str:
        """Give the receiver every item, and return the list's version."""
        for _ in range(_PAGES_TO_WAIT):
            remaining = await self._read_page()
            if self._token is None:
                return self._version
            # With a selector, the server does not count what remains.
            if version_number(self._version) and (remaining is None or remaining > PAGE_SIZE):
                version = await self._try("cache", self._from_watch_cache)
                if version := version or await self._try("stream", self._stream):
                    return version
        try:
            while True:
                await self._read_page(ahead=True)
                if self._token is None:
                    return self._version
        finally:
            await self._drop_next()

    async def _try(self, name: str, shortcut: Callable[[], Awaitable[str]]) -> str:
        if name not in self._failed:
            try:
                return await shortcut()
            except (ApiError, DecodeError, Unreachable):
                self._failed.add(name)
                if self._token is None:
                    await self._receiver.restart()
        return ""

    async def _leave_pages(self) -> None:
        self._token = None
        await self._receiver.restart()

    async def _stream(self) -> str:
        options = self._options.replace(raw=self._options.raw | _STREAMING)
        async with self._raw.watch(
            self._resource,
            options,
            metadata_only=self._metadata_only,
            timeout_seconds=_STREAM_SECONDS,
            silence=_STREAM_SILENCE,
        ) as batches:
            async for batch in batches:
                if self._token is not None:
                    await self._leave_pages()
                end = next((n for n, event in enumerate(batch) if event.type != "ADDED"), None)
                await self._receiver.add([event.object for event in batch[:end]], "")
                if end is not None:
                    is_bookmark = batch[end].type == "BOOKMARK"
                    return self._fresh(_end_of_stream(batch[end].object) if is_bookmark else "")
        raise Unreachable("the streaming list ended early")

    async def _from_watch_cache(self) -> str:
        # Version 0 asks for whatever the watch cache holds. It ignores the limit, which is there
        # for kinds that have no such cache and come from etcd.
        options = self._options.replace(resource_version="0", limit=PAGE_SIZE)
        # First ask for one impossible name. That is cheap, and tells the cache's version.
        namespace = (options.namespace or "default") if self._resource.namespaced else None
        nothing = options.merge(ListOptions(namespace, fields={"metadata.name": "-"}))
        peeked = await self._raw.list(self._resource, nothing, metadata_only=True)
        if version_number(peeked.resource_version) < version_number(self._version):
            return ""
        with closing(await self._open(options)) as reply:
            await self._leave_pages()
            async for items in reply:
                # Behind a balancer, another server than before may have answered.
                if reply.page.version:
                    self._fresh(reply.page.version)
                await self._receiver.add(items, "")
        self._version, self._token = self._fresh(reply.page.version), reply.page.token
        if self._token is None:
            return self._version
        self._failed.add("cache")  # It was a page from etcd, so go on from its token.
        return ""

    def _fresh(self, version: str) -> str:
        if version_number(version) < version_number(self._version):
            raise Unreachable("the list is not known to be current")
        return version

    async def _read_page(self, *, ahead: bool = False) -> int | None:
        """Read the next page, and return how many items remain. One that is cut is read again."""
        options, opening = self._next or (self._page(self._token), None)
        reply = await (opening or self._open(options))
        self._next, given, attempts = None, 0, 0
        while True:
            page, read, attempts = reply.page, 0, attempts + 1
            try:
                with closing(reply):
                    async for items in reply:
                        if ahead and self._token and page.token and self._next is None:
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
                return page.remaining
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


def _end_of_stream(bookmark: Members) -> str:
    """The version at which a streaming list ends, if this bookmark marks its end."""
    with suppress(KeyError, msgspec.DecodeError):
        metadata = msgspec.json.decode(bookmark["metadata"], type=_Bookmark)
        if (metadata.annotations or {}).get(_END_OF_STREAM) == "true":
            return metadata.resource_version
    return ""


async def _abandon(opening: asyncio.Task[ListReply]) -> None:
    opening.cancel()
    await asyncio.wait([opening])
    if not opening.cancelled() and opening.exception() is None:
        opening.result().close()
