"""The small objects: ConfigMaps that name one another, owners, and tenants' namespaces."""

import asyncio
import sys

from benchmarks.cluster import Cluster
from benchmarks.pods import uid
from benchmarks.template import Template

TENANT_RESOURCES = ("configmaps", "secrets", "serviceaccounts")
OWNERS = "owners"

_NAME, _NEXT = "item-9999999", "item-8888888"
_BATCH = 100


def name(number: int) -> str:
    return f"item-{number:07}"


async def config_maps(cluster: Cluster, count: int) -> str:
    """Return a namespace with exactly `count` ConfigMaps, each of which names the next."""
    namespace = f"small-{count}"
    path, prefix = (
        f"/api/v1/namespaces/{namespace}/configmaps",
        f"/registry/configmaps/{namespace}/",
    )
    if await cluster.count(prefix) == count:
        return namespace
    print(f"Storing {count:,} ConfigMaps", file=sys.stderr)
    await cluster.create("/api/v1/namespaces", {"metadata": {"name": namespace}})
    await cluster.create(
        path, {"metadata": {"name": _NAME}, "data": {"next": _NEXT, "value": "none"}}
    )
    made = await cluster.get(f"{path}/{_NAME}")
    marks = {"name": _NAME, "uid": made["metadata"]["uid"], "next": _NEXT}
    template = Template(await cluster.take(prefix + _NAME), marks)

    def stored(number: int) -> tuple[str, bytes]:
        key, following = prefix + name(number), name((number + 1) % count)
        return key, template.copy({"name": name(number), "uid": uid(key), "next": following})

    batches = (range(start, min(start + _BATCH, count)) for start in range(0, count, _BATCH))
    revision = await cluster.put(list(map(stored, batch)) for batch in batches)
    await cluster.caught_up(f"{path}/{name(0)}", revision)
    await cluster.at_rest()
    return namespace


async def owners(cluster: Cluster, count: int) -> None:
    """Store `count` ConfigMaps, and for each three Secrets with a label whose key is its name."""
    await cluster.create("/api/v1/namespaces", {"metadata": {"name": OWNERS}})
    path, waiting = f"/api/v1/namespaces/{OWNERS}", map(name, range(count))

    async def work() -> None:
        for owner in waiting:
            await cluster.create(f"{path}/configmaps", {"metadata": {"name": owner}})
            for number in range(3):
                metadata = {"name": f"{owner}-{number}", "labels": {owner: ""}}
                await cluster.create(f"{path}/secrets", {"metadata": metadata})

    await asyncio.gather(*(work() for _ in range(8)))
    await cluster.at_rest()


async def tenants(cluster: Cluster, count: int) -> list[str]:
    """Return `count` namespaces. Each has one labelled object of each of `TENANT_RESOURCES`."""
    namespaces = [f"tenant-{number}" for number in range(count)]
    waiting = iter(namespaces)

    async def work() -> None:
        for namespace in waiting:
            await cluster.create("/api/v1/namespaces", {"metadata": {"name": namespace}})
            body = {"metadata": {"name": "one", "labels": {"tenant": namespace}}}
            for resource in TENANT_RESOURCES:
                await cluster.create(f"/api/v1/namespaces/{namespace}/{resource}", body)

    print(f"Storing {count} namespaces", file=sys.stderr)
    await asyncio.gather(*(work() for _ in range(8)))
    await cluster.at_rest()
    return namespaces
