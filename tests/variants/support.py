"""A shop with a checkout Deployment, and variant files for it."""

import yaml

from controllerkit.objects import ListOptions, Selector

DEPLOYMENT = "apps/v1/Deployment"


def deployment(name="checkout", *, labels=None, selector=None, pod=None, metadata=None, **spec):
    selector = selector or {"app": name}
    web = {
        "name": "web",
        "image": "shop/checkout:1",
        "env": [{"name": "CACHE", "value": "off"}, {"name": "URL", "value": "$(CACHE)"}],
        "resources": {"limits": {"cpu": "1", "memory": "1Gi"}},
    }
    labels = labels or {**selector, "tier": "web", "team": "payments"}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name, "labels": dict(labels), **(metadata or {})},
        "spec": {
            "replicas": 0,
            "selector": {"matchLabels": selector},
            "template": {
                "metadata": {"labels": dict(labels)},
                "spec": {"containers": [web], **(pod or {})},
            },
            **spec,
        },
    }


def resource(kind, name, **spec):
    api_version, _, kind = kind.rpartition("/")
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec}


def service(name, **selector):
    return resource("v1/Service", name, selector=selector, clusterIP="None", ports=[{"port": 80}])


def file(web=None, replicas=None, **top):
    changes = {"containers": {"web": web}} if web else {}
    if replicas is not None:
        changes["replicas"] = replicas
    fields = {"experiment": "cpu", "variant": "more", "target": {"name": "checkout"}}
    return yaml.safe_dump(fields | {"changes": changes} | top, sort_keys=False)


async def names(client, kind=DEPLOYMENT, labels=None):
    found = await client.list(kind, ListOptions(client.namespace, labels=Selector.parse(labels)))
    return [each["metadata"]["name"] for each in found]


def real_writes(proxy):
    verbs = ("create", "update", "patch", "delete")
    return proxy.sent(verb=verbs, where=is_real)


def is_real(request):
    return "dryRun" not in request.query
