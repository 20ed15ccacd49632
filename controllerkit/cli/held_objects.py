"""What an operator leaves in a cluster: finalizers that nobody will remove."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from controllerkit.client import Client
from controllerkit.controller import Controller, HeldObjects
from controllerkit.errors import Error, KindNotServed
from controllerkit.kinds.coordination.v1 import Lease
from controllerkit.manager import (
    GROUP_LABEL,
    InstalledNames,
    Manager,
    built_for,
    installation_name,
    scope_of,
)
from controllerkit.objects import Key, ListOptions
from controllerkit.watch import Pool


class Leftovers:
    """Those of `manager`, as installed in `namespace` under `name`."""

    def __init__(
        self, manager: Manager, namespace: str, name: str | None, kinds: Sequence[str]
    ) -> None:
        self._manager = manager
        self._names = InstalledNames(name or installation_name(manager.name), namespace)
        self._own = ListOptions(namespace, labels=self._names.labels)
        self._kinds = kinds
        self._found: list[HeldObjects] = []

    @property
    def count(self) -> int:
        return len({entry.uid for each in self._found for entry in each.ours})

    async def find(self, client: Client) -> list[str]:
        """Look for the objects, and return lines that tell of them."""
        manager, lines = self._manager, []
        kinds = [(await client.resolve(kind)).gvk for kind in self._kinds]
        runnables = [*manager.runnables, *(await built_for(manager, kinds) if kinds else ())]
        if manager.builder is not None and not kinds:
            lines.append("note: the builder's controllers are left out; give its kinds with --kind")
        pool = Pool(client, manager.caches, scope_of(manager), manager.name, manager.sync_timeout)
        try:
            await pool.follow_selector()
            for each in runnables:
                if not isinstance(each, Controller) or each.finalizer is None:
                    continue
                if each.per_cluster:
                    lines.append(f'note: "{each.name}" runs in the fleet, which is left out')
                    continue
                with suppress(KindNotServed):  # Then it has no objects.
                    home = self._names.namespace
                    self._found.append(
                        await HeldObjects.find(each, client, pool, manager.name, home)
                    )
        finally:
            await pool.close()
        return [*self._describe(), *lines]

    async def release(self, client: Client) -> None:
        for each in self._found:
            await each.release(client)

    async def refuse_if_running(self, client: Client) -> None:
        if signs := [sign async for sign in self._signs_of_life(client)]:
            raise Error(
                f"the operator is still running, since {signs[0]}; nothing was changed. Delete the "
                "objects that it should clean up, then remove it, and run this again"
            )

    def _describe(self) -> Iterator[str]:
        ours = {(each.finalizer.name, entry.uid) for each in self._found for entry in each.ours}
        others = set()
        for each in self._found:
            for entry in each.ours:
                state = " (being deleted, and goes once released)" if entry.terminating else ""
                yield f"{each.resource} {entry.key}: {each.finalizer.name}{state}"
            others |= {(each.finalizer.name, entry.uid) for entry in each.others}
        if count := len(others - ours):
            yield (
                f"note: {count} more belong to another installation, or another --namespace or "
                "--watch-namespace"
            )

    async def _signs_of_life(self, client: Client) -> AsyncIterator[str]:
        for each in await client.list("apps/v1/Deployment", self._own):
            if each["spec"].get("replicas") and "deletionTimestamp" not in each["metadata"]:
                yield f"the Deployment {Key.of(each)} wants replicas"
        for each in await client.list("v1/Pod", self._own):
            if each.get("status", {}).get("phase") not in ("Succeeded", "Failed"):
                yield f"the Pod {Key.of(each)} has not ended"
        for lease in await self._leases(client):
            if (spec := lease.spec) and spec.holder_identity and spec.renew_time:
                end = spec.renew_time + timedelta(seconds=spec.lease_duration_seconds or 0)
                if end > datetime.now(UTC):
                    yield f"{spec.holder_identity} holds the Lease {Key.of(lease)}"

    async def _leases(self, client: Client) -> list[Lease]:
        home, found = self._names.namespace, []
        if (lease := self._manager.lease) is not None:
            only = ListOptions.single(Key(lease.namespace or home, lease.name))
            found += await client.list(Lease, only)
        if (shards := self._manager.shards) is not None:
            group = ListOptions(shards.namespace or home, labels={GROUP_LABEL: shards.name})
            found += await client.list(Lease, group)
        return found
