"""What `examples/webapp` does, on kopf: indexes as caches, and event handlers that store nothing.

kopf has no client for other objects and no resync, so aiohttp and a loop over the index stand in.
"""

import asyncio
import collections
import json
import os
import signal

import kopf

from benchmarks.contenders import probe, rest
from benchmarks.contenders.webapp_dicts import deployment_for, holds, service_for, status_for

APPS = ("web.example.com", "v1", "webapps")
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
