"""The kind that the sample operators reconcile, and the children that they make."""

from typing import Annotated, Any

import controllerkit as ck
from controllerkit.kinds.apps.v1 import Deployment
from controllerkit.kinds.batch.v1 import Job
from controllerkit.kinds.core.v1 import ConfigMap, Secret, Service

CHILDREN = [ConfigMap, Deployment, Job, Secret, Service]


class AppSpec(ck.Struct):
    replicas: Annotated[int, ck.Schema(minimum=0)] = 1
    expose: bool = False


class AppStatus(ck.Struct):
    notes: dict[str, Any] = {}
    observed_generation: int | None = None
    conditions: list[ck.Condition] = []


class App(ck.Resource, api_version="check.example.com/v1"):
    spec: AppSpec
    status: AppStatus | None = None


def app(**spec):
    return App(metadata=ck.ObjectMeta(name="demo"), spec=AppSpec(**spec))


def operator(act, *more, owns=(), cleanup=None, **settings):
    """A manager that calls `act(app, ctx)` for each App that exists."""

    async def reconcile(key, ctx):
        found = await ctx.get(App, key)
        return None if found is None else await act(found, ctx)

    finalizer = cleanup and ck.Finalizer("check.example.com/cleanup", cleanup)
    controller = ck.Controller(App, reconcile, owns=owns, finalizer=finalizer, **settings)
    return ck.Manager(controller, *more, name="sample", crds=[App])


def named(api_version, kind, name, **content):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **content}


def config(name, **data):
    return named("v1", "ConfigMap", name, data={k: str(v) for k, v in data.items()})


def secret(name, **data):
    return ck.to_dict(
        Secret(metadata=ck.ObjectMeta(name=name), data={k: v.encode() for k, v in data.items()})
    )


def service(name):
    return named("v1", "Service", name, spec={"selector": {"app": name}, "ports": [{"port": 80}]})


def pod_template(label, **container):
    main = {"name": "main", "image": "nginx", **container}
    return {"metadata": {"labels": {"app": label}}, "spec": {"containers": [main]}}


def deployment(name, replicas=1, label=None, kind="Deployment", **container):
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": {"app": label or name}},
        "template": pod_template(label or name, **container),
    }
    return named("apps/v1", kind, name, spec=spec)


def job(name):
    template = pod_template(name)
    template["spec"]["restartPolicy"] = "Never"
    return named("batch/v1", "Job", name, spec={"template": template})


def binding(name, namespace):
    group = "rbac.authorization.k8s.io"
    return named(
        f"{group}/v1",
        "ClusterRoleBinding",
        name,
        roleRef={"apiGroup": group, "kind": "ClusterRole", "name": "nothing"},
        subjects=[{"kind": "ServiceAccount", "name": "app", "namespace": namespace}],
    )
