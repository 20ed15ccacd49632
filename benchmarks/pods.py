"""The Pods: replicas of 200 workloads, each with a status and two field managers."""

import asyncio
import functools
import hashlib
import sys
import uuid
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from benchmarks.cluster import Cluster
from benchmarks.contenders import probe
from benchmarks.model import require
from benchmarks.pod_shapes import MARKS, Shape
from benchmarks.template import Template, varint

NAMESPACES, WORKLOADS = 20, 200
EPOCH = int(datetime(2026, 1, 1, tzinfo=UTC).timestamp())
FIRST_TENTH = "tenth=part-0"
"""Selects a tenth of the replicas of every workload: those for which `tenth` is 0."""

_SHAPES = [Shape(number) for number in range(WORKLOADS)]
_STARTED, _READY = EPOCH - 86_400, EPOCH - 3600
_PREFIX, _BATCH = "/registry/pods/", 50
_LETTERS = "bcdfghjklmnpqrstvwx2456789"


def name(number: int) -> str:
    return _SHAPES[number % WORKLOADS].prefix + _suffix(number)


def _suffix(number: int) -> str:
    """Five letters that look random. The factor shares no divisor with 26, so none repeats."""
    scrambled = number * 7_368_787 + 1
    return "".join(_LETTERS[scrambled // 26**place % 26] for place in range(5))


def namespace(number: int) -> str:
    return f"shop-{number % NAMESPACES:02}"


def tenth(number: int) -> int:
    return number // WORKLOADS % 10


def ip(number: int) -> str:
    return f"10.244.{100 + number // 150 % 150}.{100 + number % 150}"


def uid(text: str) -> str:
    return str(uuid.UUID(bytes=hashlib.sha256(text.encode()).digest()[:16], version=4))


def timestamp(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def checksum(numbers: Iterable[int]) -> int:
    """What a contender reports that has read the address of each of these Pods."""
    return sum(probe.checksum(name(number), ip(number)) for number in numbers)


def stored(templates: Sequence[Template], number: int, started: int = EPOCH) -> tuple[str, bytes]:
    """A Pod's key and value in etcd."""
    key, values = _particulars(number)
    return key, templates[number % WORKLOADS].copy({**values, "started": varint(started)})


@functools.lru_cache(1024)  # `churn` stores the same Pods again and again.
def _particulars(number: int) -> tuple[str, dict[str, str | bytes]]:
    pod, node = name(number), number * 7919 % 4999
    noise, created = hashlib.shake_128(pod.encode()).hexdigest(128), EPOCH + number * 7 % 86_400
    return f"{_PREFIX}{namespace(number)}/{pod}", {
        "suffix": _suffix(number),
        "ip": ip(number),
        "host": f"172.31.{100 + node // 150}.{100 + node % 150}",
        "node": f"node-{node:04}",
        "token": f"api-access-{_suffix(number + 10**6)}",
        "tenth": f"part-{tenth(number)}",
        "uid": uid(pod),
        "created": varint(created),
        "ready": varint(created + number % 40),
        **{f"container{place}": noise[place * 64 :][:64] for place in range(4)},
    }


async def fill(cluster: Cluster, count: int) -> None:
    """Make the cluster hold exactly `count` Pods. Growing keeps those that are there."""
    made = await template(cluster)
    if (present := await cluster.count(_PREFIX)) == count:
        return
    if present > count:
        await cluster.clear(_PREFIX)
        present = 0
    print(f"Storing {count - present:,} Pods", file=sys.stderr)
    batches = (range(start, min(start + _BATCH, count)) for start in range(present, count, _BATCH))
    revision = await cluster.put([stored(made, number) for number in batch] for batch in batches)
    await cluster.caught_up(f"/api/v1/namespaces/{namespace(0)}/pods/{name(0)}", revision)
    page = await cluster.get("/api/v1/pods", limit=1)
    served = len(page["items"]) + page["metadata"].get("remainingItemCount", 0)
    require(served == count, f"the API server has {served} Pods, not {count}")
    await cluster.at_rest()


async def template(cluster: Cluster) -> Sequence[Template]:
    """One Pod of each workload, as the API server stores it."""
    if "pod" not in cluster.memory:
        for number in range(NAMESPACES):
            await cluster.create("/api/v1/namespaces", {"metadata": {"name": namespace(number)}})
        made: list[Template] = []
        for start in range(0, WORKLOADS, 10):
            made += await asyncio.gather(*(_first_pod(cluster, start + n) for n in range(10)))
        cluster.memory["pod"] = made
    found: list[Template] = cluster.memory["pod"]
    return found


async def _first_pod(cluster: Cluster, workload: int) -> Template:
    shape, home = _SHAPES[workload], namespace(workload)
    pod, status = shape.pod_and_status(uid(shape.prefix), timestamp(_STARTED), timestamp(_READY))
    pod["metadata"]["labels"]["tenth"] = "part-z"
    path, first = f"/api/v1/namespaces/{home}/pods", pod["metadata"]["name"]
    await cluster.create(path, pod, fieldManager="kube-controller-manager")
    made = await cluster.patch(f"{path}/{first}/status", status, fieldManager="kubelet")
    created = datetime.fromisoformat(made["metadata"]["creationTimestamp"]).timestamp()
    data = await cluster.take(f"{_PREFIX}{home}/{first}")
    marks: dict[str, str | bytes] = {
        # Not every workload has four containers.
        **{what: mark for what, mark in MARKS.items() if mark.encode() in data},
        "tenth": "part-z",
        "uid": made["metadata"]["uid"],
        "created": varint(int(created)),
        "started": varint(_STARTED),
        "ready": varint(_READY),
    }
    return Template(data, marks)
