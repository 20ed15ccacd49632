"""One manager whose fleet grows from one cluster to many, each another user of one server."""

import asyncio
import json
import os
from pathlib import Path

import controllerkit as ck
from benchmarks.contenders import probe
from benchmarks.contenders.scenario import play


def client_as(user):
    config = json.loads(Path(os.environ["KUBECONFIG"]).read_text(encoding="utf-8"))
    config["users"][0]["user"] |= {"as": user, "as-groups": ["system:masters"]}
    return ck.Client.from_kubeconfig(json.dumps(config))


def main(count, resources, namespace):
    fleet, tally, runs = ck.Fleet(), probe.Tally(count * len(resources), "reconciled"), []

    def controller(kind):
        async def reconcile(key, ctx):
            name = (await ctx.get(kind, key))["metadata"]["name"]
            runs.append(None)
            if ctx.cluster_name != "first":
                tally.add(f"{ctx.cluster_name}/{kind}", name)

        return ck.Controller(
            kind, reconcile, options=ck.ListOptions(labels="fleet"), per_cluster=True
        )

    async def join(names, event):
        wanted = len(runs) + len(names) * len(resources)
        for name in names:
            await fleet.put(name, client_as(name))
        while len(runs) < wanted:
            await asyncio.sleep(0.05)
        while any(each.state != "running" for each in manager.health().clusters.values()):
            await asyncio.sleep(0.25)
        probe.report(event, files=len(os.listdir("/proc/self/fd")))

    async def scenario():
        await join(["first"], "ready")  # It pays for what is imported at first use.
        await join([f"cluster-{number}" for number in range(count)], "done")

    manager = ck.Manager(*map(controller, resources), fleet=fleet, namespaces=[namespace])
    play(manager, scenario)


if __name__ == "__main__":
    main(**probe.settings())
