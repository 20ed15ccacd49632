"""Applies a folder of manifests as a set, from a script."""

import asyncio
from pathlib import Path

import controllerkit as ck
from benchmarks.contenders import probe


async def main(folder, namespace):
    async with ck.Client() as client:
        objects = ck.load_yaml(Path(folder))
        await ck.apply_set(client, "all", objects, namespace, record_namespace=namespace)
    probe.report("done")


if __name__ == "__main__":
    asyncio.run(main(**probe.settings()))
