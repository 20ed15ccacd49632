"""A manager whose clusters and namespaces come and go, and what must hold for it.

Its two members are the hub's own cluster, through the fault proxy, and a second control plane. A
member's name moves between them. Every source object names its cluster and is never deleted.
"""

import asyncio
import itertools
import random
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import controllerkit as ck
from controllerkit.queue import ExponentialBackoff
from controllerkit.testing import ControlPlane, FaultProxy
from tests.chaos.world import CONFIG_MAP, NAMESPACE, Finding, Report, World

_MEMBERS = {"east": "near", "west": "far"}  # Where each name leads in a calm.
_SOURCES = ck.ListOptions(labels="source")


def _config_map(namespace: str, name: str, value: str, **more: Any) -> dict[str, Any]:
    metadata = {"namespace": namespace, "name": name, **more}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"v": value}}


class ChangingFleet:
    def __init__(self, proxy: FaultProxy, admin: ck.Client, world: World, report: Report) -> None:
        self._report = report
        self._admins, self._ways = {"near": admin}, {"near": proxy}
        self._namespaces = [f"{world.home}-tenant-{number}" for number in range(3)]
        self._left: set[str] = set()  # Names of namespaces and clusters in which no run may begin.
        self._fleet = ck.Fleet()
        limits = {"options": _SOURCES, "rate_limiter": ExponentialBackoff(0.01, 1)}
        self._manager = ck.Manager(
            ck.Controller(CONFIG_MAP, self._place, name="place", **limits),
            ck.Controller(CONFIG_MAP, self._echo, name="echo", per_cluster=True, **limits),
            name="fleet",
            client=self._client("near"),
            namespaces=self._namespaces,
            fleet=self._fleet,
            drain_timeout=0.5,
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator["ChangingFleet"]:
        async with AsyncExitStack() as stack:
            far = self._ways["far"] = await stack.enter_async_context(ControlPlane())
            self._admins["far"] = await stack.enter_async_context(far.client())
            for cluster, name in itertools.product(self._admins, self._namespaces):
                namespace = {"apiVersion": "v1", "kind": NAMESPACE.kind, "metadata": {"name": name}}
                await self._admins[cluster].create(namespace)
                await self._write(cluster, name, "first")
            await stack.enter_async_context(self._manager)
            await self.calm_down()
            yield self

    async def write_something(self, rng: random.Random) -> None:
        cluster, namespace = rng.choice(list(self._admins)), rng.choice(self._namespaces)
        with suppress(ck.ApiError, ck.Unreachable):
            await self._write(cluster, namespace, f"{rng.getrandbits(40):x}")
            self._report.writes["for the fleet"] += 1

    async def change(self, rng: random.Random) -> None:
        name, luck = rng.choice(list(_MEMBERS)), rng.random()
        if luck < 0.4:
            await self._set_namespaces([each for each in self._namespaces if rng.random() < 0.6])
        elif luck < 0.8:
            await self._put(name, rng.choice(list(self._ways)))
        elif name not in self._left:
            await self._fleet.remove(name)
            self._left.add(name)
        self._report.upheavals[f"change of {'namespaces' if luck < 0.4 else 'clusters'}"] += 1

    async def calm_down(self) -> None:
        await self._set_namespaces(self._namespaces)
        for name, cluster in _MEMBERS.items():
            await self._put(name, cluster)

    async def problems(self) -> list[Finding]:
        """What has yet to become true. Nothing removes a write that reached the wrong cluster."""
        found = [Finding("health", "fleet", each) for each in self._manager.health().problems]
        for namespace in self._namespaces:
            held = {}
            for cluster, admin in self._admins.items():
                objects = await admin.list(CONFIG_MAP, ck.ListOptions(namespace))
                held[cluster] = {obj["metadata"]["name"]: obj["data"]["v"] for obj in objects}
            for cluster, values in held.items():
                source = values["source"]
                wanted = {"source": source, f"echo-{cluster}": source}
                wanted["copy"] = held["near"]["source"]
                if values != wanted:
                    detail = f"{values} should be {wanted}"
                    found.append(Finding("fleet", f"{namespace} in {cluster}", detail))
        return found

    async def _place(self, key: ck.Key, ctx: ck.Context) -> None:
        if (source := await self._read(key, ctx)) is not None:
            for name in ctx.clusters():
                with suppress(ck.Unreachable):
                    await ctx.on(name).apply(
                        _config_map(key.namespace, "copy", source["data"]["v"])
                    )

    async def _echo(self, key: ck.Key, ctx: ck.Context) -> None:
        if (source := await self._read(key, ctx)) is not None:
            await asyncio.sleep(random.uniform(0, 0.3))  # The name may lead elsewhere by then.
            name = f"echo-{source['metadata']['labels']['source']}"
            await ctx.apply(_config_map(key.namespace, name, source["data"]["v"]))

    async def _read(self, key: ck.Key, ctx: ck.Context) -> dict[str, Any] | None:
        self._report.reconciles["in the fleet"] += 1
        for name in self._left & {key.namespace, ctx.cluster_name}:
            self._report.found("scope", key, f"a run began after {name} had left")
        if (source := await ctx.get(CONFIG_MAP, key)) is None:
            self._report.found(
                "scope", key, f"it seemed deleted in {ctx.cluster_name or 'the hub'}"
            )
        return source

    async def _set_namespaces(self, names: list[str]) -> None:
        self._left -= set(names)
        await self._manager.set_namespaces(names)
        self._left |= set(self._namespaces) - set(names)

    async def _put(self, name: str, cluster: str) -> None:
        self._left.discard(name)
        await self._fleet.put(name, self._client(cluster))

    def _client(self, cluster: str) -> ck.Client:
        return self._ways[cluster].client(timeout=4, watch_silence=5)

    async def _write(self, cluster: str, namespace: str, value: str) -> None:
        source = _config_map(namespace, "source", value, labels={"source": cluster})
        await self._admins[cluster].apply(source)
