"""The clusters of one manager: its hub, and the members of its fleet by name."""

from collections.abc import Callable

from controllerkit.cluster.cluster import Cluster
from controllerkit.errors import Unreachable
from controllerkit.watch import distrust


class Clusters:
    """The hub and the members of the fleet.

    `refused` has the members for which no client could be made, each with the cause. `observers`
    are called with a member's name when it joins, leaves, goes down or comes back.
    """

    def __init__(self, hub: Cluster) -> None:
        self.hub = hub
        self.members: dict[str, Cluster] = {}
        self.refused: dict[str, str] = {}
        self.observers: dict[Callable[[str], None], None] = {}

    def all(self) -> list[Cluster]:
        return [self.hub, *self.members.values()]

    def names(self) -> list[str]:
        return sorted([*self.members, *self.refused])

    def reach(self, name: str) -> Cluster:
        """The member of this name. Raises `Unreachable` unless it answers."""
        if (cluster := self.members.get(name)) is None:
            cause = self.refused.get(name, "it is not in the fleet")
            raise Unreachable(f'the cluster "{name}" cannot be reached: {cause}')
        cluster.check()
        return cluster

    def announce(self, name: str) -> None:
        for observer in list(self.observers):
            observer(name)

    async def catch_up(self) -> None:
        """Return once no cache would serve a read that lacks another replica's writes.

        This waits only for the hub, since a member may be slow or down. A member's caches are
        marked as stale, so their readers wait until they have caught up.
        """
        for member in self.members.values():
            for cache in member.caches:
                distrust(cache)
        await self.hub.catch_up()
