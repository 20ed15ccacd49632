"""Runs each `WebApp` as a Deployment and a Service, and rolls its Pods when its Secret changes."""

import hashlib
import os
from typing import Annotated, Any

import controllerkit as ck
from controllerkit.kinds.apps.v1 import Deployment, DeploymentSpec
from controllerkit.kinds.core.v1 import (
    Container,
    EnvFromSource,
    PodSpec,
    PodTemplateSpec,
    Secret,
    SecretEnvSource,
    Service,
    ServicePort,
    ServiceSpec,
)


class WebAppSpec(ck.Struct):
    image: str
    secret_name: str
    replicas: Annotated[int, ck.Schema(minimum=0, maximum=9)] = 1
    port: Annotated[int, ck.Schema(minimum=1, maximum=65535)] | None = None


class WebAppStatus(ck.Struct):
    ready_replicas: int = 0
    observed_generation: int | None = None
    conditions: list[ck.Condition] = []


class WebApp(
    ck.Resource,
    api_version="web.example.com/v1",
    columns=[ck.Column("Image", ".spec.image"), ck.Column("Ready", ".status.readyReplicas")],
):
    spec: WebAppSpec
    status: WebAppStatus | None = None


def labels_for(app: WebApp) -> dict[str, str]:
    return {"web.example.com/app": app.metadata.name}


def deployment_for(app: WebApp, secret: Secret) -> Deployment:
    # Pods read their environment once, so a new digest in the template is what replaces them.
    # The UID salts it against guessing by those who may read Deployments and not Secrets.
    content = repr((secret.metadata.uid, sorted((secret.data or {}).items())))
    digest = {"web.example.com/secret-digest": hashlib.sha256(content.encode()).hexdigest()}
    environment = EnvFromSource(secret_ref=SecretEnvSource(name=app.spec.secret_name))
    container = Container(name="web", image=app.spec.image, env_from=[environment])
    return Deployment(
        metadata=ck.ObjectMeta(name=app.metadata.name),
        spec=DeploymentSpec(
            replicas=app.spec.replicas,
            selector=ck.LabelSelector(match_labels=labels_for(app)),
            template=PodTemplateSpec(
                metadata=ck.ObjectMeta(labels=labels_for(app), annotations=digest),
                spec=PodSpec(containers=[container]),
            ),
        ),
    )


def service_for(app: WebApp) -> Service:
    port = ServicePort(name="http", protocol="TCP", port=80, target_port=app.spec.port)
    return Service(
        metadata=ck.ObjectMeta(name=app.metadata.name),
        spec=ServiceSpec(selector=labels_for(app), ports=[port]),
    )


async def reconcile(key: ck.Key, ctx: ck.Context) -> None:
    if (app := await ctx.get(WebApp, key)) is None:
        return  # Kubernetes deletes the children of a deleted owner.
    async with ctx.status(app, condition="Ready") as status:
        secret = await ctx.require(Secret, app.spec.secret_name)  # A change to it wakes this key.
        deployment = await ctx.apply(deployment_for(app, secret), owner=app)
        if app.spec.port is not None:
            await ctx.apply(service_for(app), owner=app)
        await ctx.prune(app)
        status.ready_replicas = (deployment.status and deployment.status.ready_replicas) or 0
        ctx.require_ready(deployment)  # Until it has rolled out, `Ready` is false and says why.


def manager(**overrides: Any) -> ck.Manager:
    apps = ck.Controller(
        WebApp, reconcile, owns=[Deployment, Service], reads=[Secret], side_effects=False
    )
    settings: dict[str, Any] = {
        "name": "webapp-operator",
        "lease": ck.Lease("webapp-operator"),
        "http": os.environ.get("HTTP_ADDRESS", ":8080"),
        "metrics": os.environ.get("METRICS_ADDRESS", ":8443"),
    }
    return ck.Manager(apps, crds=[WebApp], **settings | overrides)
