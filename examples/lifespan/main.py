"""A status page for Deployments: an aiohttp service with a manager inside its lifespan.

`python main.py` serves it on `HTTP_ADDRESS`. Requests are answered from memory, and cost the API
server nothing. The page has no login, so keep it inside the cluster.
"""

import os
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Any

from aiohttp import web

import controllerkit as ck
from controllerkit.kinds.apps.v1 import Deployment

Outages = dict[ck.Key, datetime]


def replicas_of(deployment: Deployment) -> dict[str, int]:
    return {
        "wanted": (deployment.spec and deployment.spec.replicas) or 0,
        "ready": (deployment.status and deployment.status.ready_replicas) or 0,
    }


def manager(outages: Outages | None = None, **overrides: Any) -> ck.Manager:
    """Keeps in `outages` the Deployments that lack Pods, and when that was first seen."""
    since = {} if outages is None else outages

    async def reconcile(key: ck.Key, ctx: ck.Context) -> None:
        deployment = await ctx.get(Deployment, key)
        replicas = deployment and replicas_of(deployment)
        if not replicas or replicas["ready"] >= replicas["wanted"]:
            if since.pop(key, None):
                ctx.log.info("outage ended")
        elif key not in since:
            since[key] = datetime.now(UTC)
            ctx.log.warning("outage began", **replicas)

    # No lease: every replica of the service needs its own view.
    return ck.Manager(ck.Controller(Deployment, reconcile), name="status-page", **overrides)


def application(kube: ck.Manager, outages: Outages) -> web.Application:
    async def lifespan(app: web.Application) -> AsyncIterator[None]:
        async with kube:  # The port opens only once the cache is synced.
            yield

    async def list_outages(request: web.Request) -> web.Response:
        return web.json_response({str(key): time.isoformat() for key, time in outages.items()})

    async def get_deployment(request: web.Request) -> web.Response:
        key = ck.Key(request.match_info["namespace"], request.match_info["name"])
        try:
            deployment = await kube.get(Deployment, key)
        except ValueError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        if deployment is None:
            raise web.HTTPNotFound
        return web.json_response(replicas_of(deployment))

    async def readiness(request: web.Request) -> web.Response:
        health = kube.health()
        return web.Response(status=200 if health.ready else 503, text="\n".join(health.problems))

    app = web.Application()
    app.cleanup_ctx.append(lifespan)
    app.router.add_get("/outages", list_outages)
    app.router.add_get("/deployments/{namespace}/{name}", get_deployment)
    app.router.add_get("/readyz", readiness)
    return app


if __name__ == "__main__":
    seen: Outages = {}
    host, _, port = os.environ.get("HTTP_ADDRESS", ":8080").rpartition(":")
    web.run_app(application(manager(seen), seen), host=host or None, port=int(port))
