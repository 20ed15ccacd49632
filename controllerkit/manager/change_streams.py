"""`changes`: a stream from a watch of its own, or from a manager's cache."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, TypeVar, overload

from controllerkit._checks import check_positive
from controllerkit.client import Client
from controllerkit.cluster import Caller
from controllerkit.errors import PermanentError
from controllerkit.manager.inside import hub_of
from controllerkit.manager.manager import Manager
from controllerkit.objects import GVK, Kind, ListOptions
from controllerkit.watch import (
    Cache,
    CacheOptions,
    ChangeStream,
    check_field_selector,
    running,
    streaming,
)

T = TypeVar("T")


@overload
def changes(
    client: Client | Manager,
    kind: type[T],
    options: ListOptions | None = None,
    rate: float | None = None,
) -> AbstractAsyncContextManager[ChangeStream[T]]: ...


@overload
def changes(
    client: Client | Manager,
    kind: GVK | str,
    options: ListOptions | None = None,
    rate: float | None = None,
) -> AbstractAsyncContextManager[ChangeStream[dict[str, Any]]]: ...


def changes(
    client: Client | Manager,
    kind: Kind,
    options: ListOptions | None = None,
    rate: float | None = None,
) -> AbstractAsyncContextManager[ChangeStream[Any]]:
    """Stream an add for each existing object, then every change, at most `rate` a second.

    Entering returns once the watch is open, and raises if the kind cannot be read. After that
    the stream outlasts any fault. Leaving the block ends it for all consumers.

    Given a running manager in place of a client, it is fed from the manager's cache, covers what
    `manager.list` would, and ends when the manager stops.
    """
    check_positive("rate", rate, optional=True)
    if isinstance(client, Manager):
        return _from_cache(client, kind, options, rate)
    return _from_watch(client, CacheOptions(kind, options=options), rate)


@asynccontextmanager
async def _from_watch(
    client: Client, spec: CacheOptions, rate: float | None
) -> AsyncIterator[ChangeStream[Any]]:
    async with running(Cache(client, spec)) as cache:
        cache.refuse_blank_namespace()
        with streaming(cache, spec.kind, None, rate) as stream:
            yield stream


@asynccontextmanager
async def _from_cache(
    manager: Manager, kind: Kind, options: ListOptions | None, rate: float | None
) -> AsyncIterator[ChangeStream[Any]]:
    check_field_selector(kind, options)
    hub = hub_of(manager)
    cache = await hub.caches.acquire(kind)
    try:
        await hub.caches.wait_synced(cache, hub.sync_timeout, partly=True)
        caller = Caller("", hub.caches.named_namespaces())
        query = hub.query(cache, options, None, caller)
        if namespace := hub.unwatched(cache, query, caller):
            raise PermanentError(
                f'the manager does not watch {cache.name} in "{namespace}"; pass manager.client '
                "to give this stream a watch of its own"
            )
        await hub.make_current(cache, query.namespace)
        with streaming(cache, kind, query, rate) as stream:
            yield stream
    finally:
        await hub.caches.release(cache)
