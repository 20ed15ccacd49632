"""The world of the `operator` benchmark: WebApps, their Secrets, and rollouts that succeed.

The harness's own changes go straight into etcd, so that the API server's requests and nearly all
of its CPU time are the contender's.
"""

import asyncio
import base64
import contextlib
import json
import re
import time
from collections.abc import AsyncIterator
from typing import Any

import controllerkit as ck
from benchmarks import objects
from benchmarks.cluster import Cluster
from benchmarks.contenders import rest
from benchmarks.model import require
from benchmarks.pods import EPOCH, uid
from benchmarks.template import Template, field, with_fields
from controllerkit.testing import install
from examples.webapp.main import WebApp

NAMESPACE = "webapps"
APPS = f"/apis/web.example.com/v1/namespaces/{NAMESPACE}/webapps"
DEPLOYMENTS = f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments"
SERVICES = f"/api/v1/namespaces/{NAMESPACE}/services"
SECRETS = f"/api/v1/namespaces/{NAMESPACE}/secrets"
REPLICAS, PORT = 2, 8000

_STORED = {
    APPS: f"/registry/web.example.com/webapps/{NAMESPACE}/",
    SECRETS: f"/registry/secrets/{NAMESPACE}/",
    DEPLOYMENTS: f"/registry/deployments/{NAMESPACE}/",
    SERVICES: f"/registry/services/specs/{NAMESPACE}/",
}
_NAME, _TOKEN = objects.name(9_999_999), "z" * 36
_CHANGES_A_SECOND = 1000

Json = dict[str, Any]


def image(name: str) -> str:
    return f"registry.example.com/shop/{name}:1.0"


class World:
    """`count` WebApps, each with a Secret of its own."""

    def __init__(self, cluster: Cluster, count: int) -> None:
        self._cluster = cluster
        self.names = [objects.name(number) for number in range(count)]
        self._ready: dict[str, str] = {}
        self._watching: asyncio.Task[None] | None = None

    @contextlib.asynccontextmanager
    async def fresh(self) -> AsyncIterator[None]:
        """Store WebApps that have no children and no status, and follow their statuses."""
        await self._prepare()
        await self._clear()  # With --reuse, the run before has left its objects.
        for path in (APPS, SECRETS):
            revision = await self._cluster.put([self._stored(path, name, 1)] for name in self.names)
            await self._cluster.caught_up(f"{path}/{self.names[0]}", revision)
        await self._cluster.at_rest()
        opened = asyncio.Event()
        self._watching = watching = asyncio.create_task(self._follow(opened))
        watching.add_done_callback(lambda _: opened.set())
        try:
            await opened.wait()
            yield
        finally:
            watching.cancel()
            await asyncio.wait([watching])

    def all_ready(self, status: str) -> bool:
        """Whether the condition `Ready` of every WebApp has this status."""
        if self._watching and self._watching.done():
            self._watching.result()
        return list(self._ready.values()).count(status) == len(self.names)

    async def change_secrets(self) -> None:
        changes = ([self._stored(SECRETS, name, 2)] for name in self.names)
        await self._cluster.put(changes, _CHANGES_A_SECOND)

    async def roll_out(self, generation: int) -> None:
        """Write each Deployment's status as its controller does when all new Pods are ready."""
        stored = await self._cluster.read(_STORED[DEPLOYMENTS])
        require(len(stored) == len(self.names), "a WebApp has a status and no Deployment")
        fields = _FIRST_ROLLOUT if generation == 1 else field(3, field(1, generation))
        changes = ([(key, with_fields(value, fields))] for key, value in stored.items())
        await self._cluster.put(changes, _CHANGES_A_SECOND)

    async def check(self, generation: int) -> set[str]:
        """Raise unless each WebApp has its children and status. Return the Secrets' digests."""
        found = []
        for path in (APPS, DEPLOYMENTS, SERVICES):
            found.append((await self._cluster.get(path))["items"])
            names = [each["metadata"]["name"] for each in found[-1]]
            require(names == self.names, f"{path} does not hold one object for each WebApp")
        digests = {check_app(*each, generation) for each in zip(*found, strict=True)}
        require(len(digests) == len(self.names), "two Secrets have the same digest")
        return digests

    async def _follow(self, opened: asyncio.Event) -> None:
        async for app in rest.watch(self._cluster.api, APPS, opened.set):
            for condition in app.get("status", {}).get("conditions", ()):
                self._ready[app["metadata"]["name"]] = condition["status"]

    def _stored(self, path: str, name: str, version: int) -> tuple[str, bytes]:
        key = _STORED[path] + name
        values = {"name": name, "uid": uid(key), "token": uid(f"{key} {version}")}
        return key, self._cluster.memory[path].copy(values)

    async def _prepare(self) -> None:
        cluster = self._cluster
        async with ck.Client(cluster.address.kubeconfig) as client:
            await install(client, WebApp)
        await cluster.create("/api/v1/namespaces", {"metadata": {"name": NAMESPACE}})
        spec = {"image": image(_NAME), "secretName": _NAME, "replicas": REPLICAS, "port": PORT}
        app = {"apiVersion": "web.example.com/v1", "kind": "WebApp", "spec": spec}
        secret = {"data": {"TOKEN": base64.b64encode(_TOKEN.encode()).decode()}}
        for path, body, marks in ((APPS, app, {}), (SECRETS, secret, {"token": _TOKEN})):
            await cluster.create(path, {**body, "metadata": {"name": _NAME}})
            made = await cluster.get(f"{path}/{_NAME}")
            varying = {"name": _NAME, "uid": made["metadata"]["uid"], **marks}
            cluster.memory[path] = Template(await cluster.take(_STORED[path] + _NAME), varying)

    async def _clear(self) -> None:
        cluster = self._cluster
        if not await cluster.count(_STORED[APPS]):
            return
        for prefix in _STORED.values():
            await cluster.clear(prefix)
        deadline = time.monotonic() + 60
        for path in (DEPLOYMENTS, SERVICES):
            while (await cluster.get(path, resourceVersion=0))["items"]:
                require(time.monotonic() < deadline, f"the API server still serves {path}")
                await asyncio.sleep(0.1)
        # The server would collect the Services' addresses a minute later, during another run.
        await cluster.clear("/registry/ipaddresses/")


def check_app(app: Json, deployment: Json, service: Json, generation: int) -> str:
    """Raise unless one WebApp is in the end state. Return the digest of its Secret."""
    name, status = app["metadata"]["name"], app.get("status", {})
    labels, template = {"web.example.com/app": name}, deployment["spec"]["template"]
    owner = {"apiVersion": "web.example.com/v1", "kind": "WebApp", "name": name}
    owner |= {"uid": app["metadata"]["uid"], "controller": True, "blockOwnerDeletion": True}
    web = {"name": "web", "image": image(name), "envFrom": [{"secretRef": {"name": name}}]}
    ready = {"type": "Ready", "status": "True", "reason": "Reconciled", "observedGeneration": 1}
    port = {"name": "http", "protocol": "TCP", "port": 80, "targetPort": PORT}
    wanted = {
        "status": (status, {"readyReplicas": REPLICAS, "observedGeneration": 1}),
        "condition": (status.get("conditions"), [ready]),
        "Deployment": (
            deployment["metadata"],
            {"generation": generation, "ownerReferences": [owner]},
        ),
        "replicas": (
            deployment["spec"],
            {"replicas": REPLICAS, "selector": {"matchLabels": labels}},
        ),
        "Pods": (template, {"metadata": {"labels": labels}, "spec": {"containers": [web]}}),
        "Service": (service["metadata"], {"ownerReferences": [owner]}),
        "ports": (service["spec"], {"selector": labels, "ports": [port]}),
    }
    for part, (found, expected) in wanted.items():
        require(_holds(found, expected), f"{name} has the wrong {part}: {json.dumps(found)}")
    digest: str = (
        template["metadata"].get("annotations", {}).get("web.example.com/secret-digest", "")
    )
    require(re.fullmatch("[0-9a-f]{64}", digest), f"{name} has no digest of its Secret")
    return digest


def _holds(found: Any, expected: Any) -> bool:
    """Whether `found` has all of `expected`. The server adds defaults."""
    if isinstance(found, dict) and isinstance(expected, dict):
        return all(_holds(found.get(name), inner) for name, inner in expected.items())
    if isinstance(found, list) and isinstance(expected, list):
        return len(found) == len(expected) and all(map(_holds, found, expected))
    return bool(found == expected)


def _first_rollout() -> bytes:
    """The protobuf fields of a Deployment's first status, and of the record of who wrote it."""
    now, kinds = field(1, EPOCH), ("Available", "Progressing")
    reasons = ("MinimumReplicasAvailable", "NewReplicaSetAvailable")
    conditions = (
        field(1, kind) + field(2, "True") + field(4, reason) + field(6, now) + field(7, now)
        + field(5, "The Deployment has the replicas that it needs.")
        for kind, reason in zip(kinds, reasons, strict=True)
    )  # fmt: skip
    # observedGeneration; then replicas, and those of them that are updated, available and ready.
    status = field(1, 1) + b"".join(field(number, REPLICAS) for number in (2, 3, 4, 7))
    status += b"".join(field(6, each) for each in conditions)

    def leaves(names: str) -> Json:
        return {f"f:{name}": {} for name in names.split()}

    parts = {".": {}, **leaves("lastTransitionTime lastUpdateTime message reason status type")}
    owned = leaves("availableReplicas observedGeneration readyReplicas replicas updatedReplicas")
    owned["f:conditions"] = {".": {}, **{f'k:{{"type":"{kind}"}}': parts for kind in kinds}}
    record = field(1, "kube-controller-manager") + field(2, "Update") + field(3, "apps/v1")
    record += field(4, now) + field(6, "FieldsV1") + field(8, "status")
    record += field(7, field(1, json.dumps({"f:status": owned}, separators=(",", ":"))))
    return field(1, field(17, record)) + field(3, status)


_FIRST_ROLLOUT = _first_rollout()
