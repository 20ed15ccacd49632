"""Where the loop gets its pages and events: a `ListWatch`, or any object with its two methods."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, contextmanager
from typing import Any, Protocol

from controllerkit._text import describe
from controllerkit.client import (
    ApiResource,
    Client,
    Page,
    RawEvent,
    RawPage,
    WatchEvent,
    split_members,
)
from controllerkit.errors import Error, Unreachable
from controllerkit.objects import Key, Kind, ListOptions, encode

Batches = AsyncIterator[list[RawEvent]]


class ListsAndWatches(Protocol):
    """What can feed an informer."""

    async def list(self, options: ListOptions) -> Page[Any]: ...

    def watch(self, options: ListOptions) -> AsyncGenerator[WatchEvent[Any], None]: ...


class ListWatch:
    """Lists and watches one kind, with `defaults` merged into the options of each call."""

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
    """The loop's view of a kind, in undecoded pages and batches of events."""

    @property
    def watch_seconds(self) -> int | None:
        """How long a watch may be asked to last; `None` if the source decides."""

    async def resolve(self, *, refresh: bool) -> ApiResource | None: ...

    async def page(self, options: ListOptions) -> RawPage: ...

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
    def watch_seconds(self) -> int:
        # The server ends a healthy watch before its silence could be taken for a dead connection.
        return max(1, int(self._client.watch_silence * 0.8))

    async def resolve(self, *, refresh: bool) -> ApiResource:
        self._resource = await self._client.resolve(self._kind, refresh=refresh)
        namespace = self._namespace if self._resource.namespaced else None
        self._options = self._options.replace(namespace=namespace)
        return self._resource

    async def page(self, options: ListOptions) -> RawPage:
        return await self._client.raw.list(
            self._resource, self._options.merge(options), metadata_only=self._metadata_only
        )

    async def page_of(self, key: Key) -> RawPage:
        """The one object, if it is in scope. Unlike a get, this dates its absence too."""
        return await self.page(ListOptions.single(key))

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

    async def resolve(self, *, refresh: bool) -> None:
        return None

    async def page(self, options: ListOptions) -> RawPage:
        with _as_unreachable():
            items, version, token = await self._source.list(self._options.merge(options))
            return RawPage([split_members(encode(item)) for item in items], version, token)

    @asynccontextmanager
    async def watch(self, version: str, seconds: int | None) -> AsyncIterator[Batches]:
        async with aclosing(self._batches(version)) as batches:
            yield batches

    async def _batches(self, version: str) -> AsyncGenerator[list[RawEvent], None]:
        options = self._options.replace(resource_version=version)
        with _as_unreachable():
            async with aclosing(self._source.watch(options)) as events:
                async for type_, obj in events:
                    yield [RawEvent(type_, split_members(encode(obj)))]


def _scope_of(options: ListOptions) -> ListOptions:
    """Paging and versions are the loop's business."""
    return options.replace(limit=None, continue_token=None, resource_version=None)


@contextmanager
def _as_unreachable() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise Unreachable(f"the informer's source failed: {describe(error)}") from error
