"""Runs a variant for as long as a command takes, and removes it however the command ends.

    kubectl apply -f shop.yaml
    python experiment.py more-cpu.yaml ./load-test.sh

The command finds the names of the variant's Deployments in VARIANT_DEPLOYMENTS.
"""

import asyncio
import os
import sys

import controllerkit as ck
from controllerkit.variants import Provisioner

# Whatever a file says, an experiment may not run another image or command.
ALLOW = ("replicas", "env", "resources")


async def experiment(client: ck.Client, path: str, command: list[str]) -> int:
    provisioner = Provisioner.from_file(path, client, allow=ALLOW)
    for plan in await provisioner.plan():
        if plan.action != "create":
            raise ck.Error(f"{plan.variant} exists already; is someone else running this file?")
        for warning in plan.warnings:
            print("warning:", warning)
    try:
        deployments = await provisioner.apply()
        await provisioner.await_readiness(timeout=300, on_progress=print)
        return await measure(command, [each.metadata.name for each in deployments])
    finally:
        for key in await provisioner.teardown(timeout=120):
            print("removed", key)


async def measure(command: list[str], deployments: list[str]) -> int:
    env = os.environ | {"VARIANT_DEPLOYMENTS": " ".join(deployments)}
    process = await asyncio.create_subprocess_exec(*command, env=env)
    try:
        return await process.wait()
    finally:
        if process.returncode is None:
            process.terminate()
            await process.wait()


async def main(path: str, command: list[str]) -> int:
    async with ck.Client() as client:
        return await experiment(client, path, command)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    try:
        sys.exit(asyncio.run(main(sys.argv[1], sys.argv[2:])))
    except (ck.Error, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
