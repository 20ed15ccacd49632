"""Workloads as dicts, and the engine as a plain client calls it."""

import controllerkit as ck
from controllerkit.apply import Desired, apply, entry_of


def workload(kind="Deployment", name="web", container=None, labels=None, **spec):
    labels = labels or {"app": name}
    containers = [{"name": "web", "image": "web:1", **(container or {})}]
    template = {"metadata": {"labels": labels}, "spec": {"containers": containers}}
    return {
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": labels}, "template": template, **spec},
    }


def service(ports=None, name="web", **spec):
    ports = ports or [{"name": "http", "port": 80}]
    spec = {"ports": ports, **spec}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


async def put(client, obj, *, dry_run=False, patience=60, **terms):
    resource = await client.resolve(ck.objects.kind_of(obj))
    key = ck.Key(client.namespace if resource.namespaced else "", ck.Key.of(obj).name)
    desired = Desired(obj, resource, key, made_by=client.raw.field_manager, **terms)
    data = await client.raw.get(resource, key)
    live = data and entry_of(data, client.raw.field_manager)
    return await apply(client, desired, live, dry_run=dry_run, patience=patience)


async def stored(client, obj):
    return await client.get(f"{obj['apiVersion']}/{obj['kind']}", obj["metadata"]["name"])


async def edit(client, obj, patch, manager="someone"):
    """Patch as another writer: a list is a JSON patch, and a dict a strategic or a merge patch."""
    custom = "example.com" in obj["apiVersion"]
    type = "json" if isinstance(patch, list) else "merge" if custom else "strategic"
    kind, name = f"{obj['apiVersion']}/{obj['kind']}", obj["metadata"]["name"]
    return await client.patch(kind, name, patch, type, field_manager=manager)


def owners(obj):
    return {
        (each["manager"], each["operation"]): each["fieldsV1"]
        for each in obj["metadata"]["managedFields"]
        if not each.get("subresource") and each["manager"] != "kube-controller-manager"
    }
