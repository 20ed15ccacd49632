"""The floor under `operator`: the same requests and watches, on controllerkit's client alone.

It has no manager, informer, apply logic, typed objects, probes or logs, and it handles no failure.
"""

import asyncio
import collections
import gc
import signal

import msgspec

from benchmarks.contenders import probe
from benchmarks.contenders.webapp_dicts import deployment_for, holds, service_for, status_for
from controllerkit.client import Client, Write
from controllerkit.objects import Key, ListOptions

KINDS = APP, SECRET, DEPLOYMENT, SERVICE = (
    "web.example.com/v1/WebApp",
    "v1/Secret",
    "apps/v1/Deployment",
    "v1/Service",
)


class Operator:
    """Each object has the name of its WebApp."""

    def __init__(self, client, namespace, count):
        self.client, self.namespace, self.count = client, namespace, count
        self.tally = probe.Tally(count, "reconciled")
        self.resources, self.stored = {}, {kind: {} for kind in KINDS}
        self.queue, self.queued = asyncio.Queue(), set()
        self.turns = collections.defaultdict(asyncio.Lock)

    async def run(self):
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, self.resync)
        versions = await asyncio.gather(*map(self.list, KINDS))
        await asyncio.gather(*map(self.watch, KINDS, versions), *(self.work() for _ in range(4)))

    def resync(self):
        self.tally = probe.Tally(self.count, "resynced")
        for name in self.stored[APP]:
            self.enqueue(name)

    def enqueue(self, name):
        if name not in self.queued:
            self.queued.add(name)
            self.queue.put_nowait(name)

    def store(self, kind, data):
        """Keep an object and return its name, unless the stored one is as new."""
        obj = msgspec.json.decode(data)
        metadata = obj["metadata"]
        old = self.stored[kind].get(metadata["name"])
        if old and int(old["metadata"]["resourceVersion"]) >= int(metadata["resourceVersion"]):
            return None
        metadata.pop("managedFields", None)
        self.stored[kind][metadata["name"]] = obj
        return metadata["name"]

    async def list(self, kind):
        resource = self.resources[kind] = await self.client.resolve(kind)
        page = await self.client.raw.list(resource, ListOptions(namespace=self.namespace))
        for item in page.items:
            self.enqueue(self.store(kind, msgspec.json.encode(item)))
        return page.resource_version

    async def watch(self, kind, version):
        options = ListOptions(namespace=self.namespace, resource_version=version)
        watch = self.client.raw.watch(self.resources[kind], options, timeout_seconds=3600)
        async with watch as batches:
            async for batch in batches:
                for event in batch:
                    is_change = event.type in ("ADDED", "MODIFIED")
                    if is_change and (name := self.store(kind, msgspec.json.encode(event.object))):
                        self.enqueue(name)

    async def work(self):
        while True:
            self.queued.discard(name := await self.queue.get())
            async with self.turns[name]:
                await self.reconcile(Key(self.namespace, name))
            self.tally.add(name, "")

    async def reconcile(self, key):
        app, secret = self.stored[APP][key.name], self.stored[SECRET][key.name]
        if key.name not in self.stored[DEPLOYMENT]:
            await self.client.raw.get(self.resources[APP], key)
        for kind, child in ((DEPLOYMENT, deployment_for(app, secret)), (SERVICE, service_for(app))):
            if not holds(self.stored[kind].get(key.name), child["spec"], "spec"):
                await self.write(kind, Write("apply", self.resources[kind], key, child, force=True))
        if (status := status_for(app, self.stored[DEPLOYMENT][key.name])) != app.get("status"):
            patch = Write("patch", self.resources[APP], key, {"status": status}, "status", "merge")
            await self.write(APP, patch)

    async def write(self, kind, write):
        self.store(kind, await self.client.raw.write(write))


async def operate(namespace, count, **_):
    async with Client() as client:
        await Operator(client, namespace, count).run()


if __name__ == "__main__":
    gc.set_threshold(20_000)  # As `ck.run` does.
    asyncio.run(operate(**probe.settings()))
