"""An operator whose async reconcile blocks for as many seconds as a ConfigMap's `value` says.

With `tasks` it keeps a task for each key instead. It logs as `replica.py` does.
"""

import asyncio
import json
import os
import signal
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap, Secret

settings = json.loads(sys.argv[1])
log = os.open(settings["log"], os.O_WRONLY | os.O_APPEND)


def note(what, key=None):
    line = {"pid": os.getpid(), "what": what, "key": key, "time": time.monotonic()}
    os.write(log, json.dumps(line).encode() + b"\n")


async def block(key, ctx):
    found = await ctx.get(ConfigMap, key, live=settings.get("live", False))
    if found is None or "done" in found.data:
        return
    note("start", key.name)
    time.sleep(float(found.data["value"]))  # The line that blocks.
    try:
        await ctx.client.patch(ConfigMap, key, {"data": {"done": str(os.getpid())}})
    except (ck.LeadershipLost, asyncio.CancelledError):
        note("refused", key.name)
        raise
    note("end", key.name)


async def async_task(task_ctx, name):
    note("start", name)
    try:
        await task_ctx.stopping.wait()
    finally:
        try:
            await asyncio.sleep(0.2)
        finally:
            # One that is already stopping when the lease is lost is cancelled again, and ends here.
            note("end", name)


def plain_task(task_ctx, name):
    note("start", name)
    task_ctx.stopping.wait()
    time.sleep(0.2)
    note("end", name)


async def keep_tasks(key, ctx):
    if await ctx.get(ConfigMap, key):
        ctx.ensure_task("async", async_task, f"{key.name} async")
        ctx.ensure_task("plain", plain_task, f"{key.name} plain")


def build(manager, kinds):
    reconcile = keep_tasks if settings.get("tasks") else block
    options, workers = ck.ListOptions(labels="test"), settings.get("workers", 4)
    return [ck.Controller(ConfigMap, reconcile, options=options, workers=workers)]


async def allow(old, new, request):
    note("admitted")


async def restart_on_signal(manager):
    wanted = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, wanted.set)
    while True:
        await manager.restart([ConfigMap], force=True)
        note("ready", manager.http)
        await wanted.wait()
        wanted.clear()


restart_on_signal.needs_lease = False


@asynccontextmanager
async def operator():
    async with AsyncExitStack() as stack:
        client, runnables = await stack.enter_async_context(ck.Client(settings["kubeconfig"])), []
        if settings.get("webhook"):
            from controllerkit.admission import Validator, Webhooks
            from controllerkit.testing import register_webhooks

            runnables.append(hooks := Webhooks(Validator(Secret, allow)))
            name = client.namespace
            await stack.enter_async_context(
                register_webhooks(client, hooks, name=name, namespaces=[name])
            )
        manager = ck.Manager(
            restart_on_signal,
            *runnables,
            builder=build,
            client=client,
            namespaces=[client.namespace],
            http="127.0.0.1:0",
            lease=ck.Lease("op", **settings["lease"], on_loss="stop")
            if "lease" in settings
            else None,
            shards=ck.Shards("op", **settings["shards"], on_loss="stop")
            if "shards" in settings
            else None,
            block_timeout=settings.get("block_timeout", 70),
        )
        yield await stack.enter_async_context(manager)


if "block_timeout" in settings:
    # With the alarm taken, the block cannot be interrupted.
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
ck.run(operator())
