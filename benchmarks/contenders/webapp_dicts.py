"""The children and the status that `examples/webapp` makes, as plain dicts."""

import hashlib
from datetime import UTC, datetime

DIGEST = "web.example.com/secret-digest"


def holds(parent, wanted, name):
    found = parent.get(name) if isinstance(parent, dict) else parent and parent[name]
    if isinstance(wanted, dict):
        return all(holds(found, inner, key) for key, inner in wanted.items())
    if isinstance(wanted, list):
        same_length = len(found or ()) == len(wanted)
        return same_length and all(holds(found, inner, n) for n, inner in enumerate(wanted))
    return found == wanted


def child_of(app, api_version, kind, spec):
    name, uid = app["metadata"]["name"], app["metadata"]["uid"]
    owner = {"apiVersion": "web.example.com/v1", "kind": "WebApp", "name": name, "uid": uid}
    owner |= {"controller": True, "blockOwnerDeletion": True}
    metadata = {"name": name, "ownerReferences": [owner]}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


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
