"""What `examples/webapp` does, on kopf: indexes as caches, and event handlers that store nothing.

kopf has no client for other objects and no resync, so aiohttp and a loop over the index stand in.
"""

import asyncio
import collections
import hashlib
import json
import os
import signal
from datetime import UTC, datetime

import kopf

from benchmarks.contenders import probe, rest

APPS, DIGEST = ("web.example.com", "v1", "webapps"), "web.example.com/secret-digest"
APPLY = {"Content-Type": "application/apply-patch+yaml"}
COUNT = probe.settings()["count"]

turns, workers = collections.defaultdict(asyncio.Lock), asyncio.Semaphore(4)
state = {"tally": probe.Tally(COUNT, "reconciled")}


@kopf.on.startup()
async def configure(settings, **indexes):
    settings.posting.enabled = False
    state["api"] = rest.connect(os.environ["KUBECONFIG"])

    def resync():
        state["tally"] = probe.Tally(COUNT, "resynced")
        state["resync"] = asyncio.gather(*(reconcile(key, **indexes) for key in indexes["apps"]))

    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, resync)


@kopf.on.cleanup()
async def close(**_):
    await state["api"].close()


def keep(namespace, name, body, **_):
    metadata = {key: value for key, value in body["metadata"].items() if key != "managedFields"}
    return {(namespace, name): {**body, "metadata": metadata}}


kopf.index(*APPS, id="apps")(keep)
kopf.index("v1", "secrets", id="secrets")(keep)
kopf.index("apps", "v1", "deployments", id="deployments")(keep)
kopf.index("v1", "services", id="services")(keep)


@kopf.index(*APPS)
async def readers(namespace, name, spec, **_):
    return {(namespace, spec["secretName"]): name}


@kopf.on.event(*APPS)
@kopf.on.event("apps", "v1", "deployments")
@kopf.on.event("v1", "services")
async def changed(namespace, name, **indexes):
    await reconcile((namespace, name), **indexes)


@kopf.on.event("v1", "secrets")
async def secret_changed(namespace, name, readers, **indexes):
    for app in list(readers.get((namespace, name), ())):
        await reconcile((namespace, app), **indexes)


def one(index, key):
    return next(iter(index.get(key, ())), None)


async def reconcile(key, apps, secrets, deployments, services, **_):
    async with turns[key], workers:
        if (app := one(apps, key)) is None:
            return
        namespace, name = key
        if (secret := one(secrets, (namespace, app["spec"]["secretName"]))) is None:
            return
        path = f"/apis/apps/v1/namespaces/{namespace}/deployments/{name}"
        deployment = await apply(path, deployment_for(app, secret), one(deployments, key))
        path = f"/api/v1/namespaces/{namespace}/services/{name}"
        await apply(path, service_for(app), one(services, key))
        if (status := status_for(app, deployment)) != app.get("status"):
            path = f"/apis/web.example.com/v1/namespaces/{namespace}/webapps/{name}/status"
            await patch(path, {"status": status}, rest.MERGE_PATCH)
        state["tally"].add(name, "")


async def apply(path, wanted, live):
    if holds(live, wanted["spec"], "spec"):
        return live
    return await patch(f"{path}?fieldManager=webapp-operator&force=true", wanted, APPLY)


async def patch(path, body, headers):
    async with state["api"].patch(path, data=json.dumps(body), headers=headers) as reply:
        return await reply.json()


def holds(parent, wanted, name):
    found = parent.get(name) if isinstance(parent, dict) else parent and parent[name]
    if isinstance(wanted, dict):
        return all(holds(found, inner, key) for key, inner in wanted.items())
    if isinstance(wanted, list):
        same_length = len(found or ()) == len(wanted)
        return same_length and all(holds(found, inner, n) for n, inner in enumerate(wanted))
    return found == wanted


def child_of(app, api_version, kind, spec):
    child = {"apiVersion": api_version, "kind": kind, "spec": spec}
    child["metadata"] = {"name": app["metadata"]["name"]}
    kopf.append_owner_reference(child, owner=app)
    return child


def labels_for(app):
    return {"web.example.com/app": app["metadata"]["name"]}


def deployment_for(app, secret):
    spec, content = app["spec"], repr((secret["metadata"]["uid"], sorted(secret["data"].items())))
    notes = {DIGEST: hashlib.sha256(content.encode()).hexdigest()}
    environment = [{"secretRef": {"name": spec["secretName"]}}]
    template = {
        "metadata": {"labels": labels_for(app), "annotations": notes},
        "spec": {"containers": [{"name": "web", "image": spec["image"], "envFrom": environment}]},
    }
    wanted = {"replicas": spec["replicas"], "selector": {"matchLabels": labels_for(app)}}
    return child_of(app, "apps/v1", "Deployment", {**wanted, "template": template})


def service_for(app):
    port = {"name": "http", "protocol": "TCP", "port": 80, "targetPort": app["spec"]["port"]}
    return child_of(app, "v1", "Service", {"selector": labels_for(app), "ports": [port]})


def status_for(app, deployment):
    seen, generation = deployment.get("status", {}), app["metadata"]["generation"]
    counts = {seen.get(name, 0) for name in ("replicas", "updatedReplicas", "availableReplicas")}
    current = seen.get("observedGeneration") == deployment["metadata"]["generation"]
    ready = current and counts == {app["spec"]["replicas"]}
    since = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    for old in app.get("status", {}).get("conditions", ()):
        if old["status"] == str(ready):
            since = old["lastTransitionTime"]
    condition = {"type": "Ready", "status": str(ready), "message": "", "lastTransitionTime": since}
    condition |= {"reason": "Reconciled" if ready else "RollingOut"}
    return {
        "readyReplicas": seen.get("readyReplicas", 0),
        "observedGeneration": generation,
        "conditions": [{**condition, "observedGeneration": generation}],
    }
