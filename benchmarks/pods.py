"""The Pods: a web workload with two containers, a status and two field managers."""

import hashlib
import sys
import uuid
from datetime import UTC, datetime
from typing import Any

from benchmarks.cluster import Cluster
from benchmarks.contenders import probe
from benchmarks.model import require
from benchmarks.template import Template, varint

NAMESPACES = 20
EPOCH = int(datetime(2026, 1, 1, tzinfo=UTC).timestamp())

_STARTED = EPOCH - 86_400
_MARKS = {
    "name": "web-999999",
    "namespace": "shop-99",
    "app": "web-999",
    "hash": "zzzzzzzzzz",
    "tag": ":1.99.0",
    "setting": "value-99-",
    "ip": "10.244.255.255",
}


def name(number: int) -> str:
    return f"web-{number:06}"


def namespace(number: int) -> str:
    return f"shop-{number % NAMESPACES:02}"


def ip(number: int) -> str:
    return f"10.244.{100 + number // 150 % 150}.{100 + number % 150}"


def uid(text: str) -> str:
    return str(uuid.UUID(bytes=hashlib.sha256(text.encode()).digest()[:16], version=4))


def timestamp(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def checksum(numbers: range) -> int:
    """What a contender reports that has read the address of each of these Pods."""
    return sum(probe.checksum(name(number), ip(number)) for number in numbers)


def stored(template: Template, number: int, started: int = EPOCH) -> tuple[str, bytes]:
    """A Pod's key and value in etcd."""
    values: dict[str, str | bytes] = {
        "name": name(number),
        "namespace": namespace(number),
        "app": f"web-{number % 200:03}",
        "hash": f"{number % 200:010x}",
        "tag": f":1.{10 + number % 40}.0",
        "setting": f"value-{number % 97:02}-",
        "ip": ip(number),
        "uid": uid(name(number)),
        "created": varint(EPOCH + number // 100),
        "started": varint(started),
    }
    return f"/registry/pods/{namespace(number)}/{name(number)}", template.copy(values)


async def fill(cluster: Cluster, count: int) -> None:
    """Make the cluster hold exactly `count` Pods."""
    made = await template(cluster)
    if await cluster.count("/registry/pods/") == count:
        return
    print(f"Storing {count:,} Pods", file=sys.stderr)
    await cluster.clear("/registry/pods/")
    for number in range(NAMESPACES):
        await cluster.create("/api/v1/namespaces", {"metadata": {"name": namespace(number)}})
    revision = await cluster.put([stored(made, number)] for number in range(count))
    await cluster.caught_up(f"/api/v1/namespaces/{namespace(0)}/pods/{name(0)}", revision)
    page = await cluster.get("/api/v1/pods", limit=1)
    served = len(page["items"]) + page["metadata"].get("remainingItemCount", 0)
    require(served == count, f"the API server has {served} Pods, not {count}")


async def template(cluster: Cluster) -> Template:
    if "pod" not in cluster.memory:
        home, pod = _MARKS["namespace"], _MARKS["name"]
        path = f"/api/v1/namespaces/{home}/pods"
        await cluster.create("/api/v1/namespaces", {"metadata": {"name": home}})
        await cluster.create(path, _pod(), fieldManager="deployer")
        made = await cluster.patch(f"{path}/{pod}/status", _status(), fieldManager="node")
        created = datetime.fromisoformat(made["metadata"]["creationTimestamp"]).timestamp()
        marks = {
            **_MARKS,
            "uid": made["metadata"]["uid"],
            "created": varint(int(created)),
            "started": varint(_STARTED),
        }
        cluster.memory["pod"] = Template(await cluster.take(f"/registry/pods/{home}/{pod}"), marks)
    found: Template = cluster.memory["pod"]
    return found


def _pod() -> dict[str, Any]:
    labels = {"app": _MARKS["app"], "tier": "front", "pod-template-hash": _MARKS["hash"]}
    annotations = {"prometheus.io/scrape": "true"}
    return {
        "metadata": {"name": _MARKS["name"], "labels": labels, "annotations": annotations},
        "spec": {
            "containers": [_container("web", 8083), _container("proxy", 8085)],
            "volumes": [{"name": "config", "configMap": {"name": _MARKS["app"]}}],
        },
    }


def _container(role: str, port: int) -> dict[str, Any]:
    container: dict[str, Any] = {"name": role}
    container["image"] = f"registry.example.com/shop/{role}{_MARKS['tag']}"
    container["ports"] = [{"name": role, "containerPort": port}]
    container["env"] = [
        {"name": f"SETTING_{digit}", "value": _MARKS["setting"] + digit} for digit in "01234"
    ]
    container["resources"] = {
        "requests": {"cpu": "100m", "memory": "128Mi"},
        "limits": {"memory": "256Mi"},
    }
    container["readinessProbe"] = {"httpGet": {"path": "/healthz", "port": port}}
    container["volumeMounts"] = [{"name": "config", "mountPath": "/etc/app"}]
    return container


def _status() -> dict[str, Any]:
    reached = {"status": "True", "lastTransitionTime": timestamp(EPOCH - 3600)}
    stages = ("Initialized", "Ready", "ContainersReady", "PodScheduled")
    status = {"phase": "Running", "podIP": _MARKS["ip"], "startTime": timestamp(_STARTED)}
    return {"status": {**status, "conditions": [{"type": stage, **reached} for stage in stages]}}
