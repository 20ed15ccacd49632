import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap
from tests.support.operators import config_map

OURS = ck.ListOptions(labels="test")


async def put(client, name, value=""):
    return await client.apply(config_map(name, {"v": value}, labels={"test": ""}), force=True)


async def value_of(client, name):
    found = await client.get(ConfigMap, name)
    return found and found.data["v"]


async def fleet_of(**members):
    fleet = ck.Fleet()
    for name, member in members.items():
        await fleet.put(name, member.client())
    return fleet


def states(manager):
    return {name: status.state for name, status in manager.health().clusters.items()}


class Audit(list):
    """A `per_cluster` controller that notes each cluster, name and value that it read."""

    def controller(self, **options):
        async def audit(key, ctx):
            found = await ctx.get(ConfigMap, key)
            self.append((ctx.cluster_name, key.name, found and found.data["v"]))

        return ck.Controller(ConfigMap, audit, options=OURS, per_cluster=True, **options)


class Placer(dict):
    """A hub's controller that copies each ConfigMap to every cluster, and notes where it could."""

    def controller(self):
        async def place(key, ctx):
            if (source := await ctx.get(ConfigMap, key)) is not None:
                self.clear()
                for name in ctx.clusters():
                    try:
                        await ctx.on(name).apply(config_map(f"copy-{key.name}", source.data))
                        self[name] = True
                    except ck.Unreachable:
                        self[name] = False

        return ck.Controller(ConfigMap, place, name="place", options=OURS)
