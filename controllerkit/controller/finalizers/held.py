"""The objects that still have a controller's finalizer, seen from outside a running operator."""

from typing import Self

from controllerkit._tasks import for_each
from controllerkit.client import ApiResource, Client
from controllerkit.controller.controller import Controller
from controllerkit.controller.field_manager import field_manager_of
from controllerkit.controller.finalizers.finalizer import Finalizer, holds, set_finalizer
from controllerkit.controller.finalizers.installation import Installation
from controllerkit.errors import Forbidden
from controllerkit.watch import Cache, Entry, Pool


class HeldObjects:
    """`ours` are this installation's to release, and `others` have a finalizer of the same name."""

    def __init__(self, resource: ApiResource, finalizer: Finalizer, field_manager: str) -> None:
        self.resource = resource
        self.finalizer = finalizer
        self.ours: list[Entry] = []
        self.others: list[Entry] = []
        self._field_manager = field_manager

    @classmethod
    async def find(
        cls, controller: Controller, client: Client, pool: Pool, manager: str, home: str
    ) -> Self:
        """`pool` has the manager's caches and scope, and `home` is the operator's own namespace."""
        finalizer, kind = controller.finalizer, controller.kind
        assert finalizer is not None
        field_manager = field_manager_of(manager, controller.name)
        held = cls(await client.resolve(kind), finalizer, field_manager)
        if controller.informer is not None:
            own = pool.adopt(Cache(client, controller.informer.spec))
        else:
            own = await pool.acquire(kind, controller.options)
        await pool.wait_synced(own)
        try:
            everywhere = await pool.acquire_outside(kind, None)
            await everywhere.wait_synced()
        except Forbidden:
            everywhere = await pool.acquire(kind, controller.options, headers=True)
            await pool.wait_synced(everywhere)
        installation = Installation(finalizer.name, field_manager, home, own.options, pool)
        for entry in sorted(everywhere.entries(), key=lambda entry: entry.key):
            if holds(finalizer, entry, False):
                # An object from before there were claims is ours only if we would reconcile it.
                is_ours = installation.has_claimed(entry) or (
                    installation.may_own(entry) and own.get(entry.key) is not None
                )
                (held.ours if is_ours else held.others).append(entry)
        return held

    async def release(self, client: Client) -> None:
        """Take the finalizer off `ours`, without any clean-up."""
        client = client.view(field_manager=self._field_manager)

        async def release(entry: Entry) -> None:
            await set_finalizer(client, self.resource, self.finalizer, entry, None)

        await for_each(self.ours, release)
