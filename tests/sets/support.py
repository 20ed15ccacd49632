"""Small manifests, and a look at what a set has stored."""

import json

import controllerkit as ck
from tests.support.operators import Gadget, new_kinds, quiet

MARK = "controllerkit.dev/set"
PRUNE = "controllerkit.dev/prune"
HOLD = "tests.example.com/hold"


def manifest(kind, name, metadata=None, **fields):
    api_version, _, kind = str(kind).rpartition("/")
    metadata = {"name": name, **(metadata or {})}
    return {"apiVersion": api_version or "v1", "kind": kind, "metadata": metadata, **fields}


def settings(name, value="1", **metadata):
    return manifest("ConfigMap", name, metadata, data={"value": value})


def service(name):
    return manifest("Service", name, spec={"selector": {"app": name}, "ports": [{"port": 80}]})


def deployment(name, replicas=0, label=None, **metadata):
    labels = {"app": label or name}
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "a", "image": "a"}]}}
    spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": pod}
    return manifest("apps/v1/Deployment", name, metadata, spec=spec)


def new_kind():
    [(gvk, definition)] = new_kinds(1).items()
    return gvk, definition


def names(entries):
    return sorted(each.key.name for each in entries)


async def stored(client, obj):
    key = ck.Key.of(obj)
    return await client.get(
        f"{obj['apiVersion']}/{obj['kind']}", key if key.namespace else key.name
    )


async def edit(client, obj, **patch):
    kind = f"{obj['apiVersion']}/{obj['kind']}"
    return await client.patch(kind, obj["metadata"]["name"], patch, field_manager="someone")


async def records(client):
    options = ck.ListOptions(client.namespace, labels="controllerkit.dev/set-record")
    return await client.list("v1/ConfigMap", options)


async def recorded(client):
    parts = await records(client)
    return sorted(row[2] for part in parts for row in json.loads(part["data"]["objects"]))


async def write_into_record(client, *objects):
    [record] = await records(client)
    rows = json.loads(record["data"]["objects"])
    for obj in objects:
        kind = f"{obj['apiVersion']}/{obj['kind']}"
        rows.append([kind, *ck.Key.of(obj), obj["metadata"].get("uid", "")])
    await edit(client, record, data={"objects": json.dumps(rows)})


async def delete_record(client):
    [record] = await records(client)
    await client.delete("v1/ConfigMap", ck.Key.of(record))


class Engine:
    """Keeps `wanted[name]` as the set of the Gadget with that name."""

    def __init__(self, **wanted):
        self.wanted, self.outcomes, self.wait = wanted, {}, False

    def controller(self, **options):
        finalizer = ck.Finalizer("tests.example.com/set", self.cleanup)
        self.made = ck.Controller(Gadget, self.reconcile, finalizer=finalizer, **options)
        return self.made

    async def reconcile(self, key, ctx):
        if await ctx.get(Gadget, key) is not None:
            try:
                self.outcomes[key.name] = await ctx.apply_set("app", self.wanted[key.name])
            except (ck.Error, ck.NotReady) as error:
                self.outcomes[key.name] = error
                raise
            if self.wait:
                raise ck.NotReady("Waiting")

    async def cleanup(self, obj, ctx):
        await ctx.delete_set("app")

    async def change(self, manager, **wanted):
        self.wanted |= wanted
        self.made.enqueue_all()
        await quiet(manager)
