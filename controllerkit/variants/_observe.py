"""Finds a variant's objects by its marks alone, and follows them until it is ready."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from typing import Any

from controllerkit._json import Json
from controllerkit._tasks import call
from controllerkit.client import Client
from controllerkit.objects import GVK, ListOptions
from controllerkit.variants._rollout import Readiness, Rollout, RolloutTracker
from controllerkit.variants._survey import DEPLOYMENTS, PODS, REPLICA_SETS
from controllerkit.variants._variant_errors import RolloutFailed
from controllerkit.variants._variant_marks import Identity
from controllerkit.watch import Informer

_KINDS = (DEPLOYMENTS, REPLICA_SETS, PODS)


class Observer:
    """One variant in one namespace. A Deployment in `expected` that is gone has failed."""

    def __init__(
        self, client: Client, identity: Identity, namespace: str, expected: Iterable[str] = ()
    ) -> None:
        self.last: Readiness | None = None
        self._client = client
        self._identity = identity
        self.scope = ListOptions(namespace=namespace, labels=identity.labels)
        self._expected = set(expected)
        self._tracker = RolloutTracker()

    async def deployments(self) -> list[dict[str, Any]]:
        """The variant's Deployments."""
        return [each for each in await self._list(DEPLOYMENTS) if self._identity.made(each)]

    async def probe(self) -> Readiness:
        """Ask the server."""
        # List owners first, so that no ReplicaSet or Pod is older than the owner it is compared
        # with.
        return self._assess(*[await self._list(kind) for kind in _KINDS])

    async def until_ready(self, on_progress: Callable[[Readiness], object] | None) -> Readiness:
        """Watch until the variant is ready or has stopped, or raise `RolloutFailed`."""
        changed = asyncio.Event()
        async with AsyncExitStack() as stack:
            caches = []
            for kind in _KINDS:
                cache = await stack.enter_async_context(Informer(self._client, kind, self.scope))
                cache.subscribe(lambda *_: changed.set())
                caches.append(cache)
            while True:
                changed.clear()
                readiness = self._assess(*[cache.list() for cache in caches])
                if readiness.failed:
                    # The three caches lag by different amounts, so confirm a failure on the server.
                    readiness = await self.probe()
                previous, self.last = self.last, readiness
                if on_progress is not None and readiness != previous:
                    await call(on_progress, readiness)
                states = {each.state for each in readiness.rollouts}
                if states and states <= {"ready", "stopped"}:
                    return readiness
                if readiness.failed or not readiness.rollouts:
                    raise RolloutFailed(str(readiness), readiness)
                await changed.wait()

    async def _list(self, kind: GVK) -> list[dict[str, Any]]:
        return await self._client.list(kind, self.scope)

    def _assess(
        self, deployments: Sequence[Json], replica_sets: Sequence[Json], pods: Sequence[Json]
    ) -> Readiness:
        own = {each["metadata"]["name"]: each for each in deployments if self._identity.made(each)}
        self._expected.update(own)
        return Readiness(
            tuple(
                self._tracker.assess(own[name], replica_sets, pods)
                if name in own
                else Rollout(name, "failed", "it was deleted")
                for name in sorted(self._expected)
            )
        )
