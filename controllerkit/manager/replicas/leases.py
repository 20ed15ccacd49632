"""Some Leases of one namespace: a watch of them, and writes that compare and swap.

Safety rests on the writes alone. Each names the version that it replaces, so a watch that lags can
delay a takeover but never cause a wrong one. The times in a Lease are written for people and never
read: a Lease's age is how long this process has seen it unchanged.
"""

import contextlib
import math
import os
import socket
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import msgspec

from controllerkit._json import timestamp
from controllerkit._log import log
from controllerkit._signal import Signal
from controllerkit._tasks import deadline
from controllerkit.client import ApiResource, Client, Write, for_another_loop
from controllerkit.errors import AlreadyExists, ApiError, Conflict, NotFound, Unreachable
from controllerkit.manager.replicas.lease_settings import Lease, Shards
from controllerkit.objects import GVK, Key, ListOptions
from controllerkit.watch import Cache, CacheOptions, Entry, relist

T = TypeVar("T")

LEASE = GVK("coordination.k8s.io", "v1", "Lease")


def clock() -> float:
    """Monotonic seconds, which on Linux go on while the machine is suspended."""
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.monotonic()


def new_identity() -> str:
    """A restarted container has the same host name, and must not pass for its predecessor."""
    return f"{socket.gethostname()}_{os.urandom(8).hex()}"


@dataclass(frozen=True, eq=False)
class Record:
    """One version of a Lease. `holder` is "" if it is free, and `expires` is by `clock`.

    If a held Lease is deleted, its record is kept as `deleted` until it would have expired, since
    its holder may work on until then.
    """

    name: str
    holder: str
    labels: Mapping[str, str]
    body: dict[str, Any]
    expires: float
    deleted: bool = False

    @property
    def spec(self) -> dict[str, Any]:
        return self.body.get("spec") or {}


class Leases:
    """The Leases that `selection` matches, as the replica called `identity` sees them."""

    _resource: ApiResource
    _cache: Cache | None = None

    def __init__(
        self, client: Client, settings: Lease | Shards, identity: str, selection: ListOptions
    ) -> None:
        self.settings = settings
        self.identity = identity
        self._client = client.view(priority=True)
        self._selection = selection
        self._records: dict[str, Record] = {}
        self._woken = Signal()
        self._last_warning = ""
        # Half of the time left for a renewal, so that one that hangs can be followed by another.
        self._timeout = (settings.renew_deadline - settings.retry_period) / 2

    @property
    def namespace(self) -> str:
        return self.settings.namespace or self._client.namespace

    async def open(self, timeout: float) -> None:
        self._resource = await self._client.resolve(LEASE)
        options = self._selection.replace(namespace=self.namespace)
        self._cache = Cache(self._client, CacheOptions(LEASE, options=options, compress=False))
        self._cache.subscribe(self._changed)
        self._cache.start()
        await self._cache.wait_synced(timeout)

    async def close(self) -> None:
        if self._cache is not None:
            await self._cache.close()

    @contextlib.asynccontextmanager
    async def on_this_loop(self) -> AsyncIterator["Leases"]:
        """For another thread: the same Leases without the watch, on a connection of its own."""
        async with for_another_loop(self._client) as client:
            here = Leases(client, self.settings, self.identity, self._selection)
            here._resource = self._resource
            yield here

    def get(self, name: str) -> Record | None:
        record = self._records.get(name)
        if record is not None and record.deleted and record.expires <= clock():
            del self._records[name]
            return None
        return record

    def all(self) -> list[Record]:
        return [record for name in list(self._records) if (record := self.get(name))]

    def is_mine(self, record: Record | None) -> bool:
        return record is not None and not record.deleted and record.holder == self.identity

    def wake(self) -> None:
        """End every `wait`."""
        self._woken.notify()

    async def wait(self, until: float | None = None) -> None:
        """Wait for the next change, but no longer than until that time of `clock`."""
        await self._woken.next(until and max(until - clock(), 0))

    async def relist(self) -> None:
        """List again. Afterwards the records are at least as new as the time of the call."""
        assert self._cache is not None
        await relist(self._cache)

    async def wait_past(self, name: str, seen: Record | None, extra: float = 0) -> None:
        """Wait until the watch shows a newer version than `seen`. If it is late, list again."""
        until = clock() + self.settings.retry_period + extra
        while self.get(name) is seen:
            if clock() >= until:
                await self.relist()
                return
            await self.wait(until)

    async def read(self, name: str) -> Record | None:
        """Get a Lease from the server, not from the watch."""
        key = Key(self.namespace, name)
        data = await self._in_time(self._client.raw.get(self._resource, key), name)
        return None if data is None else self._record(data)

    async def read_all(self) -> dict[str, Record]:
        """List the Leases on the server, by name."""
        options = self._selection.replace(namespace=self.namespace)
        page = await self._in_time(self._client.raw.list(self._resource, options), "*")
        records = (self._record(msgspec.json.encode(item)) for item in page.items)
        return {record.name: record for record in records}

    async def check_can_create(self, name: str) -> None:
        """Try a dry run, so that a lasting cause such as a missing namespace fails the start."""
        try:
            with contextlib.suppress(AlreadyExists, Unreachable):
                await self._write(name, None, {}, {}, dry_run=True)
        except ApiError as error:
            if error.status != 429 and error.status < 500:
                raise

    async def claim(self, name: str, over: Record | None, labels: Mapping[str, str]) -> Record:
        """Take or renew a Lease, provided that it is still at `over`."""
        over = None if over is None or over.deleted else over
        spec: dict[str, Any] = {
            "holderIdentity": self.identity,
            "leaseDurationSeconds": math.ceil(self.settings.duration),
            "renewTime": timestamp(micro=True),
        }
        if not self.is_mine(over):
            spec["acquireTime"] = spec["renewTime"]
            spec["leaseTransitions"] = over.spec.get("leaseTransitions", 0) + 1 if over else 0
        return await self._write(name, over, spec, labels)

    async def vacate(self, over: Record) -> Record:
        """Leave a Lease without a holder, as client-go does, provided it is still at `over`."""
        spec = {"holderIdentity": "", "leaseDurationSeconds": 1, "renewTime": timestamp(micro=True)}
        return await self._write(over.name, over, spec, {})

    async def delete(self, record: Record) -> None:
        metadata = record.body["metadata"]
        body = {"preconditions": {field: metadata[field] for field in ("uid", "resourceVersion")}}
        write = Write("delete", self._resource, Key(self.namespace, record.name), body)
        with contextlib.suppress(NotFound):
            await self._in_time(self._client.raw.write(write), record.name)

    def warn(self, event: str, error: Exception) -> None:
        """Log a failed request, unless it only lost a race or fails as the one before did."""
        line = event + type(error).__name__
        if line != self._last_warning and not isinstance(error, AlreadyExists | Conflict):
            self._last_warning = line
            log.warning(event, lease=f"{self.namespace}/{self.settings.name}", error=str(error))

    async def _write(
        self,
        name: str,
        over: Record | None,
        spec: Mapping[str, Any],
        labels: Mapping[str, str],
        dry_run: bool = False,
    ) -> Record:
        # The UID goes along with the version: without it, an update brings a deleted Lease back.
        old = over.body if over else {"metadata": {"name": name, "namespace": self.namespace}}
        body = {
            **old,
            "apiVersion": LEASE.api_version,
            "kind": LEASE.kind,
            "metadata": {**old["metadata"], "labels": {**(over.labels if over else {}), **labels}},
            "spec": {**(over.spec if over else {}), **spec},
        }
        key = Key(self.namespace, name)
        write = Write("update" if over else "create", self._resource, key, body, dry_run=dry_run)
        record = self._record(await self._in_time(self._client.raw.write(write), name))
        self._last_warning = ""
        return record

    async def _in_time(self, request: Awaitable[T], name: str) -> T:
        def overdue() -> Unreachable:
            where = f'the Lease "{self.namespace}/{name}"'
            return Unreachable(f"no answer about {where} within {self._timeout:.3g} s")

        async with deadline(self._timeout, overdue):
            return await request

    def _record(self, data: bytes) -> Record:
        try:
            body = msgspec.json.decode(data, type=dict[str, Any])
            metadata, spec = body["metadata"], body.get("spec") or {}
        except (KeyError, msgspec.DecodeError):
            raise Unreachable("the answer about a Lease is not a Lease") from None
        metadata.pop("managedFields", None)
        holder, labels = spec.get("holderIdentity") or "", metadata.get("labels") or {}
        return Record(metadata["name"], holder, labels, body, self._expiry(spec))

    def _expiry(self, spec: Mapping[str, Any]) -> float:
        return clock() + float(spec.get("leaseDurationSeconds") or self.settings.duration)

    def _changed(self, old: Entry | None, new: Entry | None) -> None:
        if new is not None:
            record, known = self._record(new.data), self._records.get(new.key.name)
            if known is not None and not known.deleted and known.spec == record.spec:
                record = replace(record, expires=known.expires)  # Only metadata has changed.
            self._records[record.name] = record
        elif old is not None and (known := self._records.pop(old.key.name, None)) and known.holder:
            expires = self._expiry(known.spec)
            self._records[known.name] = replace(known, deleted=True, expires=expires)
        self.wake()
