"""`Manager.set_namespaces`."""

from contextlib import suppress

from controllerkit._tasks import together
from controllerkit.cluster import Clusters
from controllerkit.controller import Runner
from controllerkit.errors import Error
from controllerkit.manager.group import RunnableGroup
from controllerkit.watch import Cache


async def set_namespaces(
    clusters: Clusters, group: RunnableGroup, names: tuple[str, ...] | None
) -> bool:
    """Change the scope of every cluster at once, then wait for the drains and the new lists."""
    hub, before = clusters.hub, clusters.hub.caches.namespaces
    if (None if before is None else set(before)) == (None if names is None else set(names)):
        return False
    for cluster in clusters.all():
        cluster.caches.set_namespaces(names)

    async def drain(runner: Runner) -> None:
        if runner.sources is not None:
            await runner.drain(group.drain_timeout, runner.sources.namespaces.has_left, spare=True)

    async def sync(cache: Cache) -> None:
        for informer in list(cache.troubled):
            with suppress(Error, RuntimeError):  # It has failed, or was released meanwhile.
                await cache.wait_readable(informer.namespace, hub.sync_timeout)

    # Only the hub's caches are awaited, since a member of the fleet may not answer.
    syncing = [sync(cache) for cache in hub.caches if hub.caches.is_dynamic(cache)]
    await together([*map(drain, group.runners()), *syncing])
    return True
