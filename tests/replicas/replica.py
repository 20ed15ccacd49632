"""An operator that copies each ConfigMap's `value` to `done`, and logs while it holds a key.

The log is opened for appending, so the order of its lines is the order of events in all processes.
"""

import asyncio
import json
import os
import signal
import sys
import time
from contextlib import asynccontextmanager

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap

ENDS = {"on_loss": "stop"}
settings = json.loads(sys.argv[1])
log = os.open(settings["log"], os.O_WRONLY | os.O_APPEND)


def note(what, key=None):
    line = {"pid": os.getpid(), "what": what, "key": key and key.name, "time": time.monotonic()}
    os.write(log, json.dumps(line).encode() + b"\n")


async def reconcile(key, ctx):
    note("start", key)
    try:
        found = await ctx.get(ConfigMap, key)
        if found is None or found.data.get("done") == found.data["value"]:
            return
        await asyncio.sleep(settings.get("seconds", 0))
        if settings.get("freeze"):
            os.kill(os.getpid(), signal.SIGSTOP)
        try:
            await ctx.client.patch(ConfigMap, key, {"data": {"done": found.data["value"]}})
        except (ck.LeadershipLost, asyncio.CancelledError):
            note("refused", key)
            raise
    finally:
        note("end", key)


@asynccontextmanager
async def operator():
    async with (
        ck.Client(settings["kubeconfig"]) as client,
        ck.Manager(
            ck.Controller(ConfigMap, reconcile, options=ck.ListOptions(labels="test"), workers=40),
            client=client,
            namespaces=[client.namespace],
            lease=ck.Lease("op", **ENDS | settings["lease"]) if "lease" in settings else None,
            shards=ck.Shards("op", **ENDS | settings["shards"]) if "shards" in settings else None,
        ) as manager,
    ):
        note("ready")
        yield manager


ck.run(operator())
