"""The caches of the kinds that a controller declares. They are acquired before it is built."""

from contextlib import AsyncExitStack
from dataclasses import dataclass

from controllerkit.client import Client
from controllerkit.cluster import Cluster
from controllerkit.controller.controller import Controller
from controllerkit.controller.predicates import Watch
from controllerkit.errors import ConfigError
from controllerkit.objects import Kind, ListOptions
from controllerkit.watch import Cache


@dataclass(frozen=True)
class DeclaredCaches:
    """They have been started, and may not be synced yet."""

    own: Cache
    # The cache that answers a read of each kind.
    by_kind: dict[Kind, Cache]
    owned: list[Cache]
    watched: list[tuple[Cache, Watch]]
    # With a finalizer and a selector, the metadata of the own kind's objects, selected or not.
    without_selector: Cache | None
    # Each cache, as often as it must be released.
    held: list[Cache]


async def acquire_caches(
    controller: Controller, cluster: Cluster, undo: AsyncExitStack
) -> DeclaredCaches:
    """The release of each cache is pushed on `undo`."""
    pool, held = cluster.caches, list[Cache]()

    def hold(cache: Cache) -> Cache:
        held.append(cache)
        undo.push_async_callback(pool.release, cache)
        return cache

    if (informer := controller.informer) is None:
        own = hold(await pool.acquire(controller.kind, controller.options))
    elif not isinstance(informer.source, Client) or await cluster.is_reached_by(informer.source):
        own = hold(pool.adopt(informer.shared_cache(cluster.manager)))
    else:
        raise ConfigError(
            f'the informer of "{controller.name}" is not known to follow the manager\'s cluster; '
            "give it the manager's client, or put its client into a Fleet and give the controller "
            "a kind and per_cluster=True"
        )
    # If `owns`, `reads` or `watches` name the controller's own kind too, reads of that kind use
    # the wider cache, which the controller's `options` do not narrow.
    by_kind: dict[Kind, Cache] = {await pool.identify(controller.kind): own}
    for kind in controller.reads:
        by_kind[await pool.identify(kind)] = hold(await pool.acquire(kind))
    # The namespace in `options` also narrows the children's kinds, unless `reads` names them.
    read = {await pool.identify(kind) for kind in controller.reads}
    children = await pool.for_children(controller.kind, controller.options)
    for kind in controller.owns:
        if (identity := await pool.identify(kind)) not in read:
            by_kind[identity] = hold(await pool.acquire(kind, children))
    watched = [(hold(await pool.acquire(w.kind, w.options)), w) for w in controller.watches]
    for cache, watch in watched:
        if watch.options is None:
            by_kind[await pool.identify(watch.kind)] = cache
    for kind in (controller.kind, *controller.owns, *controller.reads):
        by_kind.setdefault(kind, by_kind.get(await pool.identify(kind)) or own)
    owned = list(dict.fromkeys(by_kind[kind] for kind in controller.owns))
    without_selector = None
    if controller.finalizer is not None and own.narrowed:
        options = ListOptions(namespace=own.options.namespace)
        without_selector = hold(await pool.acquire(controller.kind, options, headers=True))
    return DeclaredCaches(own, by_kind, owned, watched, without_selector, held)
