"""One replica of an operator with children and a finalizer, as a process of its own.

All replicas append to one log, so the order of its lines is the order of events in all of them.
"""

import asyncio
import json
import os
import random
import sys
from contextlib import asynccontextmanager, contextmanager

import controllerkit as ck
from controllerkit.queue import ExponentialBackoff

settings = json.loads(sys.argv[1])
log = os.open(settings["log"], os.O_WRONLY | os.O_APPEND)
FLOCK, CONFIG_MAP = ck.GVK.parse(settings["kind"]), ck.GVK.parse("v1/ConfigMap")


def note(what, key=None, obj=None):
    version = int(obj["metadata"]["resourceVersion"]) if obj else 0
    os.write(log, json.dumps([os.getpid(), what, str(key), version]).encode() + b"\n")


@contextmanager
def holding(key):
    note("start", key)
    try:
        yield
    finally:
        note("end", key)


async def reconcile(key, ctx):
    with holding(key):
        if (flock := await ctx.get(FLOCK, key)) is None:
            return
        note("read", key, flock)
        spec = flock["spec"]
        for number in range(spec["size"]):
            metadata = {"name": f"{flock['metadata']['uid']}-{number}"}
            child = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}
            await ctx.apply(child | {"data": {"value": spec["value"]}}, owner=flock)
        await asyncio.sleep(random.uniform(0, 0.1))
        await ctx.prune(flock)
        if (flock["metadata"].get("annotations") or {}).get("done") != spec["value"]:
            done = {"metadata": {"annotations": {"done": spec["value"]}}}
            note("wrote", key, await ctx.client.patch(FLOCK, key, done))


async def clean_up(flock, ctx):
    """No garbage collector runs, so a child that this misses stays for the checks to find."""
    with holding(ck.Key.of(flock)):
        await ctx.prune(flock)


@asynccontextmanager
async def operator():
    controller = ck.Controller(
        FLOCK,
        reconcile,
        owns=[CONFIG_MAP],
        finalizer=ck.Finalizer("chaos.example.com/flock", clean_up),
        rate_limiter=ExponentialBackoff(0.01, 1),
    )
    sharing = {"lease": ck.Lease("flocks"), "shards": ck.Shards("flocks", 8)}
    async with (
        ck.Client(settings["kubeconfig"], timeout=4, watch_silence=5) as client,
        ck.Manager(
            controller,
            name="flocks",
            client=client,
            namespaces=[client.namespace],
            **{settings["mode"]: sharing[settings["mode"]]},
        ) as manager,
    ):
        note("ready")
        yield manager


ck.run(operator())
