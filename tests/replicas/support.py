"""Replicas for the tests: managers in this process, and real processes with a shared log."""

import asyncio
import json
import sys
from pathlib import Path

import controllerkit as ck
from controllerkit.kinds.coordination.v1 import Lease
from controllerkit.kinds.core.v1 import ConfigMap
from controllerkit.manager import snapshot_of

# The first never runs out by accident, and the second is for a replica that is meant to lose.
STEADY = {"duration": 60, "renew_deadline": 50, "retry_period": 0.25}
BRIEF = {"duration": 3, "renew_deadline": 2.75, "retry_period": 0.25}


def held_shards(manager):
    return snapshot_of(manager).shards[manager.shards.name] if manager.shards else frozenset()


class Operator:
    """A manager whose controller notes each key with the value that it read."""

    def __init__(self, client, *others, then=None, **options):
        self.seen = []
        self.then = then
        self.controller = ck.Controller(
            ConfigMap, self.reconcile, options=ck.ListOptions(labels="test")
        )
        self.manager = ck.Manager(
            self.controller, *others, client=client, namespaces=[client.namespace], **options
        )

    async def reconcile(self, key, ctx):
        found = await ctx.get(ConfigMap, key)
        self.seen.append((key.name, found and found.data["value"]))
        if self.then is not None:
            await self.then(key, ctx)

    @property
    def names(self):
        return {name for name, _ in self.seen}

    @property
    def held(self):
        return held_shards(self.manager)

    async def __aenter__(self):
        await self.manager.__aenter__()
        return self

    async def __aexit__(self, *exc_info):
        await self.manager.__aexit__(*exc_info)

    async def stop(self):
        await self.manager.__aexit__(None)

    async def failure(self):
        try:
            await asyncio.wait_for(self.manager.wait(), 30)
        except ck.Error as error:
            return error


class Gate:
    """Holds reconciles until it is opened."""

    def __init__(self, *, stubborn=False):
        self.open = asyncio.Event()
        self.waiting = set()
        self.cancelled = set()
        self._stubborn = stubborn

    async def __call__(self, key, ctx):
        self.waiting.add(key.name)
        try:
            while not self.open.is_set():
                try:
                    await self.open.wait()
                except asyncio.CancelledError:
                    self.cancelled.add(key.name)
                    if not self._stubborn:
                        raise
        finally:
            self.waiting.discard(key.name)


def config_map(name, value="1"):
    metadata = ck.ObjectMeta(name=name, labels={"test": "yes"})
    return ConfigMap(metadata=metadata, data={"value": value})


async def put(client, name, value="1"):
    await client.apply(config_map(name, value), force=True)


async def holder(client, name):
    lease = await client.get(Lease, name)
    return lease and lease.spec.holder_identity


async def leases(client, labels=None):
    return await client.list(
        Lease, ck.ListOptions(namespace=client.namespace, labels=labels or ck.LabelSelector())
    )


async def renewals(client, name, count):
    """Wait until the Lease has been renewed so many more times."""
    seen = set()
    await ck.until(
        client, Lease, name, lambda x: seen.add(x.spec.renew_time) or len(seen) > count, timeout=60
    )


class Processes:
    """Starts programs, and ends those that are left."""

    def __init__(self, folder):
        self.folder = folder
        self.started = []
        self._log = folder / "shared.log"
        self._log.touch()

    async def start(self, *command, **options):
        with (self.folder / f"{len(self.started)}.out").open("wb") as output:
            process = await asyncio.create_subprocess_exec(
                *command, stdout=output, stderr=output, **options
            )
        self.started.append(process)
        return process

    async def replica(self, kubeconfig, program="replica.py", **settings):
        settings |= {"kubeconfig": str(kubeconfig), "log": str(self._log)}
        path = Path(__file__).with_name(program)
        return await self.start(sys.executable, path, json.dumps(settings))

    def output(self, process):
        return (self.folder / f"{self.started.index(process)}.out").read_text(errors="replace")

    def log(self, process=None, what=None):
        """The lines of the shared log so far, in the order in which they were written."""
        lines = [json.loads(line) for line in self._log.read_text().split("\n")[:-1]]
        return [
            line
            for line in lines
            if what in (None, line["what"]) and (process is None or line["pid"] == process.pid)
        ]

    async def kill(self, process):
        process.kill()
        await process.wait()
        with self._log.open("a") as log:
            log.write(json.dumps({"pid": process.pid, "what": "killed"}) + "\n")

    async def close(self):
        for process in self.started:
            if process.returncode is None:
                await self.kill(process)
            print(f"--- process {process.pid}\n{self.output(process)[-3000:]}")
