"""Applies a folder of manifests as a set: once from a script, or in a controller."""

import asyncio
import time
from pathlib import Path

import controllerkit as ck
from benchmarks.contenders import probe


async def once(folder, namespace):
    async with ck.Client() as client:
        objects = ck.load_yaml(Path(folder))
        await ck.apply_set(client, "all", objects, namespace, record_namespace=namespace)
    probe.report("done")


async def managed(folder, namespace):
    """The second run has nothing to do."""
    finished, objects = asyncio.Event(), []

    async def reconcile(key, ctx):
        if finished.is_set():
            return None
        if is_first := not objects:
            probe.report("ready")
            objects.extend(ck.load_yaml(Path(folder)))
        started = time.monotonic()
        result = await ctx.apply_set(
            "all", objects, namespace, record_namespace=namespace, orphan=True
        )
        if is_first:
            return ck.Requeue()
        probe.report("done", unchanged=len(result.unchanged), idle=time.monotonic() - started)
        finished.set()
        return None

    options = ck.ListOptions(fields={"metadata.name": namespace})
    controller = ck.Controller("v1/Namespace", reconcile, options=options)
    async with ck.Manager(controller, namespaces=[namespace]):
        await finished.wait()


if __name__ == "__main__":
    given = probe.settings()
    asyncio.run(globals()[given.pop("workload")](**given))
