"""Where a reflector gets its lists and events: a server, or an object with `list` and `watch`."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, contextmanager
from typing import Any, Protocol

from controllerkit._text import describe
from controllerkit.client import (
    ApiResource,
    Client,
    History,
    Page,
    RawEvent,
    RawPage,
    WatchEvent,
    split_members,
)
from controllerkit.errors import Error, Unreachable
from controllerkit.objects import Key, Kind, ListOptions, encode
from controllerkit.watch.listing import Listing, Receiver, page_after

Batch = list[RawEvent]
Batches = AsyncIterator[Batch]


class ListsAndWatches(Protocol):
    """What can feed an informer."""

    async def list(self, options: ListOptions) -> Page[Any]: ...

    def watch(self, options: ListOptions) -> AsyncGenerator[WatchEvent[Any], None]: ...


class ListWatch:
    """Lists and watches one kind, with `defaults` merged into the options of each call.

    An `Informer` also takes a subclass, or any object with these two methods. `list` returns
    `(items, version, continue_token)`, and may ignore `options.limit`. `watch` is an async
    generator of `(type, object)` after `options.resource_version`, where the type is `"ADDED"`,
    `"MODIFIED"` or `"DELETED"`. An `ApiError` with status 410 asks for a new list, and an exception
    that is no `Error` counts as a lost connection.
    """

    def __init__(self, client: Client, kind: Kind, defaults: ListOptions | None = None) -> None:
        self.client = client
        self.kind = kind
        self.defaults = defaults or ListOptions()

    async def list(self, options: ListOptions | None = None) -> Page[Any]:
        """Return one page: its items, its version and its continue token."""
        return await self.client.list_page(self.kind, self.defaults.merge(options or ListOptions()))

    def watch(self, options: ListOptions | None = None) -> AsyncGenerator[WatchEvent[Any], None]:
        """Yield the events of one watch, until the server ends it."""
        return self.client.watch(self.kind, self.defaults.merge(options or ListOptions()))


class Source(Protocol):
    """A reflector's view of a kind, in undecoded items and batches of events."""

    @property
    def watch_seconds(self) -> int | None:
        """How long a watch may be asked to last; `None` if the source decides."""

    @property
    def history(self) -> History:
        """What the source shares with all others of its server."""

    async def resolve(self, *, refresh: bool) -> ApiResource | None: ...

    async def list(self, receiver: Receiver) -> str:
        """Give `receiver` the whole kind, as it is now or later, and return that version."""

    async def probe(self) -> str:
        """Return the server's present version."""

    def watch(self, version: str, seconds: int | None) -> AbstractAsyncContextManager[Batches]: ...


class ServerSource:
    """One kind of one cluster. A cluster-scoped kind ignores the namespace of `options`."""

    _resource: ApiResource

    def __init__(
        self,
        client: Client,
        kind: Kind,
        options: ListOptions | None = None,
        *,
        metadata_only: bool = False,
    ) -> None:
        self._client = client
        self._kind = kind
        self._options = _scope_of(options or ListOptions())
        self._namespace = self._options.namespace
        self._metadata_only = metadata_only

    @property
    def history(self) -> History:
        return self._client.raw.session.history

    @property
    def watch_seconds(self) -> int:
        # The server ends a healthy watch before its silence could be taken for a dead connection.
        return max(1, int(self._client.watch_silence * 0.8))

    async def resolve(self, *, refresh: bool) -> ApiResource:
        self._resource = await self._client.resolve(self._kind, refresh=refresh)
        namespace = self._namespace if self._resource.namespaced else None
        self._options = self._options.replace(namespace=namespace)
        return self._resource

    async def list(self, receiver: Receiver) -> str:
        return await Listing(
            self._client,
            self._resource,
            self._options,
            receiver,
            metadata_only=self._metadata_only,
        ).run()

    async def probe(self) -> str:
        options = self._options.replace(limit=1)
        page = await self._client.raw.list(self._resource, options, metadata_only=True)
        return page.resource_version

    async def page_of(self, key: Key) -> RawPage:
        """List one object. Unlike a get, a miss has a version too."""
        options = self._options.merge(ListOptions.single(key))
        return await self._client.raw.list(
            self._resource, options, metadata_only=self._metadata_only
        )

    def watch(self, version: str, seconds: int | None) -> AbstractAsyncContextManager[Batches]:
        return self._client.raw.watch(
            self._resource,
            self._options.replace(resource_version=version),
            metadata_only=self._metadata_only,
            timeout_seconds=seconds or self.watch_seconds,
        )


class CustomSource:
    """The user's own `list` and `watch`. Whatever they raise counts as a lost connection."""

    watch_seconds = None

    def __init__(self, source: ListsAndWatches, options: ListOptions) -> None:
        self._source = source
        self._options = _scope_of(options)
        self.history = History()

    async def resolve(self, *, refresh: bool) -> None:
        return None

    async def list(self, receiver: Receiver) -> str:
        token = None
        while True:
            items, version, token = await self._page(page_after(token))
            await receiver.add(items, version)
            if not token:
                return version

    async def probe(self) -> str:
        return (await self._page(ListOptions(limit=1))).resource_version

    async def _page(self, options: ListOptions) -> RawPage:
        with _as_unreachable():
            items, version, token = await self._source.list(self._options.merge(options))
            return RawPage([split_members(encode(item)) for item in items], version, token)

    @asynccontextmanager
    async def watch(self, version: str, seconds: int | None) -> AsyncIterator[Batches]:
        async with aclosing(self._batches(version)) as batches:
            yield batches

    async def _batches(self, version: str) -> AsyncGenerator[Batch, None]:
        options = self._options.replace(resource_version=version)
        with _as_unreachable():
            async with aclosing(self._source.watch(options)) as events:
                async for type_, obj in events:
                    yield [RawEvent(type_, split_members(encode(obj)))]


def _scope_of(options: ListOptions) -> ListOptions:
    """Keep the namespace and the selectors. The reflector chooses pages and versions itself."""
    return options.replace(limit=None, continue_token=None, resource_version=None)


@contextmanager
def _as_unreachable() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise Unreachable(f"the informer's source failed: {describe(error)}") from error
