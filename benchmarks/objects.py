"""The small objects: ConfigMaps that name one another, Widgets, and many kinds of one object."""

import asyncio
import sys
from collections.abc import Callable
from typing import Any

import controllerkit as ck
from benchmarks.cluster import Cluster
from benchmarks.pods import uid
from benchmarks.template import Template
from controllerkit.testing import install

GROUP = "benchmarks.example.com"
TENANT_RESOURCES = ("configmaps", "secrets", "serviceaccounts")

_NAME, _NEXT, _SIZE = "item-9999999", "item-8888888", 987_654_321
_BATCH = 100


def name(number: int) -> str:
    return f"item-{number:07}"


def size(number: int) -> int:
    return 100_000_000 + number


async def config_maps(cluster: Cluster, count: int) -> str:
    """Return a namespace with exactly `count` ConfigMaps, each of which names the next."""
    namespace = f"small-{count}"
    prefix = f"/registry/configmaps/{namespace}/"
    if await cluster.count(prefix) != count:
        print(f"Storing {count:,} ConfigMaps", file=sys.stderr)
        await cluster.create("/api/v1/namespaces", {"metadata": {"name": namespace}})
        await _copy(
            cluster,
            f"/api/v1/namespaces/{namespace}/configmaps",
            prefix,
            {"data": {"next": _NEXT, "value": "none"}},
            (_NEXT, lambda number: name((number + 1) % count)),
            count,
        )
    return namespace


async def widgets(cluster: Cluster, count: int) -> tuple[str, str]:
    """Return the namespace and path of `count` Widgets, which have no status now."""
    namespace = f"widgets-{count}"
    path = f"/apis/{GROUP}/v1/namespaces/{namespace}/widgets"
    if namespace not in cluster.memory:
        await _install(cluster, [_definition(GROUP, "Widget")])
        await cluster.create("/api/v1/namespaces", {"metadata": {"name": namespace}})
        cluster.memory[namespace] = True
    await _copy(
        cluster,
        path,
        f"/registry/{GROUP}/widgets/{namespace}/",
        {"apiVersion": f"{GROUP}/v1", "kind": "Widget", "spec": {"size": _SIZE}},
        (str(_SIZE), lambda number: str(size(number))),
        count,
    )
    return namespace, path


async def kinds(cluster: Cluster, count: int) -> list[str]:
    """Return `count` custom kinds, ten to a group. The object of the nth has `size(n)`."""
    gvks = [ck.GVK(f"group{n // 10}.{GROUP}", "v1", f"Thing{n}") for n in range(count)]

    async def create(number: int, gvk: ck.GVK) -> None:
        body = {"apiVersion": gvk.api_version, "kind": gvk.kind, "spec": {"size": size(number)}}
        path = f"/apis/{gvk.api_version}/namespaces/default/{gvk.kind.lower()}s"
        await cluster.create(path, {**body, "metadata": {"name": "one"}})

    if cluster.memory.get("kinds") != count:
        print(f"Installing {count} kinds", file=sys.stderr)
        for start in range(0, count, 50):
            batch = gvks[start : start + 50]
            await _install(cluster, [_definition(gvk.group, gvk.kind) for gvk in batch])
        await asyncio.gather(*(create(number, gvk) for number, gvk in enumerate(gvks)))
        cluster.memory["kinds"] = count
    return list(map(str, gvks))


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

    if cluster.memory.get("tenants") != count:
        print(f"Storing {count} namespaces", file=sys.stderr)
        await asyncio.gather(*(work() for _ in range(8)))
        cluster.memory["tenants"] = count
    return namespaces


async def _copy(
    cluster: Cluster,
    path: str,
    prefix: str,
    body: dict[str, Any],
    varying: tuple[str, Callable[[int], str]],
    count: int,
) -> None:
    """Store copies of `body`, in which the mark of `varying` is replaced as its function says."""
    mark, vary = varying
    await cluster.create(path, {**body, "metadata": {"name": _NAME}})
    made = await cluster.get(f"{path}/{_NAME}")
    marks = {"name": _NAME, "uid": made["metadata"]["uid"], "varying": mark}
    template = Template(await cluster.take(prefix + _NAME), marks)

    def stored(number: int) -> tuple[str, bytes]:
        key = prefix + name(number)
        return key, template.copy({"name": name(number), "uid": uid(key), "varying": vary(number)})

    batches = (range(start, min(start + _BATCH, count)) for start in range(0, count, _BATCH))
    revision = await cluster.put(list(map(stored, batch)) for batch in batches)
    await cluster.caught_up(f"{path}/{name(0)}", revision)


async def _install(cluster: Cluster, definitions: list[dict[str, Any]]) -> None:
    async with ck.Client(cluster.address.kubeconfig) as client:
        await install(client, *definitions)


def _definition(group: str, kind: str) -> dict[str, Any]:
    plural = f"{kind.lower()}s"
    sized = {"type": "object", "properties": {"size": {"type": "integer"}}}
    # kopf keeps notes of its own in the status.
    status = {**sized, "x-kubernetes-preserve-unknown-fields": True}
    schema = {"type": "object", "properties": {"spec": sized, "status": status}}
    version = {"name": "v1", "served": True, "storage": True, "subresources": {"status": {}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{**version, "schema": {"openAPIV3Schema": schema}}],
        },
    }
