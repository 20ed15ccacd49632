"""The harness's own control plane: its API server, its etcd, and keeping it up for tuning."""

import asyncio
import base64
import contextlib
import json
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import aiohttp
import filelock
import psutil

from benchmarks.contenders import rest
from benchmarks.model import Failed
from benchmarks.peers import cache_folder
from controllerkit.errors import ConfigError
from controllerkit.testing import ControlPlane

_REQUESTS = re.compile(
    r'^apiserver_request_total\{.*\bresource="([^"]*)".*verb="([^"]*)".*\} (\S+)$', re.MULTILINE
)


@dataclass(frozen=True)
class Address:
    kubeconfig: str
    etcd: str
    assets: str
    servers: Sequence[int]


class Cluster:
    """`memory` holds the templates that a workload has made."""

    def __init__(
        self, address: Address, api: aiohttp.ClientSession, etcd: aiohttp.ClientSession
    ) -> None:
        self.address = address
        self.api = api
        self.memory: dict[str, Any] = {}
        self._etcd = etcd

    async def get(self, path: str, **query: Any) -> Any:
        async with self.api.get(path, params=query) as reply:
            return await reply.json()

    async def create(self, path: str, body: Any, **query: Any) -> None:
        """An object that is already there stays as it is."""
        async with self.api.post(path, json=body, params=query, raise_for_status=False) as reply:
            text = await reply.text()
        if reply.status >= 300 and reply.status != 409:
            raise Failed(f"cannot create an object in {path}: {text}")

    async def patch(self, path: str, body: Any, **query: Any) -> Any:
        data = json.dumps(body)
        async with self.api.patch(path, data=data, params=query, headers=rest.MERGE_PATCH) as reply:
            return await reply.json()

    async def requests(self) -> Counter[tuple[str, str]]:
        """How many requests the API server has answered, by verb and resource."""
        async with self.api.get("/metrics", headers={"Accept-Encoding": "identity"}) as reply:
            found = _REQUESTS.findall(await reply.text())
        counts: Counter[tuple[str, str]] = Counter()
        for resource, verb, count in found:
            counts[verb, resource] += int(float(count))
        return counts

    def cpu_seconds(self) -> float:
        """The CPU time of the API server and etcd together."""
        return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in self.address.servers)

    async def at_rest(self) -> None:
        """Wait, for at most a minute, until the servers have finished with what was stored."""
        for _ in range(300):
            before = self.cpu_seconds()
            await asyncio.sleep(0.2)
            if self.cpu_seconds() - before < 0.035:
                return

    async def read(self, prefix: str) -> dict[str, bytes]:
        """The keys in etcd that start with `prefix`, and what they hold."""
        found = (await self._call("range", **_range(prefix))).get("kvs", ())
        return {base64.b64decode(kv["key"]).decode(): base64.b64decode(kv["value"]) for kv in found}

    async def collect_garbage(self) -> None:
        """Have the API server collect, so that the contender does not pay for the setup."""
        async with self.api.get("/debug/pprof/heap", params={"gc": 1}) as reply:
            await reply.read()

    async def take(self, key: str) -> bytes:
        """Remove a key from etcd, and return what it held."""
        reply = await self._call("deleterange", key=_encode(key), prev_kv=True)
        return base64.b64decode(reply["prev_kvs"][0]["value"])

    async def count(self, prefix: str) -> int:
        return int((await self._call("range", **_range(prefix), count_only=True)).get("count", 0))

    async def clear(self, prefix: str) -> None:
        await self._call("deleterange", **_range(prefix))

    async def put(self, batches: Iterable[Sequence[tuple[str, bytes]]], rate: float = 0) -> int:
        """Store each batch in one revision, `rate` batches a second. Return the last revision."""
        numbered, started, last = enumerate(batches), time.monotonic(), 0

        async def work() -> None:
            nonlocal last
            for number, batch in numbered:
                if rate:
                    await asyncio.sleep(started + number / rate - time.monotonic())
                puts = [{"requestPut": {"key": _encode(k), "value": _encode(v)}} for k, v in batch]
                reply = await self._call("txn", success=puts)
                last = max(last, int(reply["header"]["revision"]))

        await asyncio.gather(*(work() for _ in range(8)))
        return last

    async def caught_up(self, path: str, revision: int) -> None:
        """Wait until the API server's watch cache, which holds `path`, has reached `revision`."""
        async with asyncio.timeout(300):
            while True:
                query = {"resourceVersion": revision}
                async with self.api.get(path, params=query, raise_for_status=False) as reply:
                    text = await reply.text()
                if reply.status == 200:
                    return
                if reply.status not in (429, 504):
                    raise Failed(f"the API server does not serve {path}: {text}")
                await asyncio.sleep(0.2)

    async def _call(self, name: str, **body: Any) -> Any:
        async with self._etcd.post(f"/v3/kv/{name}", json=body) as reply:
            return await reply.json()


def _encode(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


def _range(prefix: str) -> dict[str, str]:
    return {"key": _encode(prefix), "range_end": _encode(prefix[:-1] + chr(ord(prefix[-1]) + 1))}


@contextlib.asynccontextmanager
async def connected(address: Address) -> AsyncIterator[Cluster]:
    async with (
        rest.connect(address.kubeconfig) as api,
        aiohttp.ClientSession(address.etcd, raise_for_status=True) as etcd,
    ):
        yield Cluster(address, api, etcd)


@contextlib.asynccontextmanager
async def started() -> AsyncIterator[Cluster]:
    async with ControlPlane() as plane:
        children = psutil.Process().children()
        servers = [each.pid for each in children if each.name() in ("etcd", "kube-apiserver")]
        etcd = plane._servers._etcd_url
        address = Address(str(plane.kubeconfig), etcd, str(plane.assets), servers)
        async with connected(address) as cluster:
            await cluster.at_rest()
            yield cluster


def _held_file() -> Path:
    return cache_folder() / "held.json"


@contextlib.asynccontextmanager
async def holding() -> AsyncIterator[Cluster]:
    """Start a control plane that `reused` can find once `offer` was called."""
    lock = filelock.FileLock(f"{_held_file()}.lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise ConfigError("a control plane is already held; use it with --reuse") from None
    try:
        _held_file().unlink(missing_ok=True)
        async with started() as cluster:
            yield cluster
    finally:
        _held_file().unlink(missing_ok=True)
        lock.release()


def offer(cluster: Cluster) -> None:
    _held_file().write_text(json.dumps(asdict(cluster.address)))


def reused() -> contextlib.AbstractAsyncContextManager[Cluster]:
    """The held control plane. The lock shows that its holder lives, so its ports are still its."""
    try:
        with filelock.FileLock(f"{_held_file()}.lock").acquire(blocking=False):
            problem = "no control plane is held; start one with `python -m benchmarks hold`"
    except filelock.Timeout:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return connected(Address(**json.loads(_held_file().read_text())))
        problem = "the held control plane is not ready yet"
    raise ConfigError(problem)
