"""An operator with sets, shards, a fleet and tasks, whose objects come and go."""

import asyncio

import controllerkit as ck
from benchmarks.contenders import probe
from benchmarks.contenders.ck_fleet import client_as
from benchmarks.contenders.scenario import play
from controllerkit.kinds.core.v1 import ConfigMap, LimitRange, Secret, ServiceAccount


def members(name, number):
    """Some kinds are in few sets, so that their caches come and go too."""
    metadata = ck.ObjectMeta(name=name)
    yield ConfigMap(metadata=metadata, data={"number": str(number)})
    yield Secret(metadata=metadata, string_data={"token": f"token-{number}"})
    if number % 2:
        yield ServiceAccount(metadata=metadata)
    if number % 7 == 0:
        yield LimitRange(metadata=metadata)


async def prepare(task, number):
    await asyncio.sleep(0.01)


async def serve(task):
    await asyncio.Event().wait()


async def reconcile(key, ctx):
    if (owner := await ctx.get(ConfigMap, key)) is None:
        return
    number = owner.data["number"]
    prepared = ctx.ensure_task("prepare", prepare, number)
    ctx.ensure_task("serve", serve)
    await ctx.apply_set("here", members(key.name, int(number)), "hub")
    await ctx.on("member").apply_set("there", members(key.name, int(number)), "member")
    if not prepared.done:
        raise ck.NotReady("Preparing")
    if (owner.metadata.annotations or {}).get("done") != number:
        ctx.event(owner, "Done", number)
        await ctx.client.patch(ConfigMap, key, {"metadata": {"annotations": {"done": number}}})


async def cleanup(owner, ctx):
    await ctx.delete_set("here")
    await ctx.on("member").delete_set("there")


def main(namespace):
    fleet, finalizer = ck.Fleet(), ck.Finalizer("example.com/sets", cleanup)
    owners = ck.Controller(
        ConfigMap, reconcile, options=ck.ListOptions(namespace), finalizer=finalizer
    )

    async def scenario():
        await fleet.put("member", client_as("member"))
        probe.report("ready")
        await asyncio.Event().wait()

    shards = ck.Shards("memory", namespace="default")
    play(ck.Manager(owners, name="memory", fleet=fleet, shards=shards), scenario)


if __name__ == "__main__":
    main(**probe.settings())
