"""The benchmark of a set's first apply, beside kubectl's."""

import secrets
import time
from pathlib import Path

import yaml

from benchmarks import objects
from benchmarks.model import WALL, Benchmark, Contender, Figures, Target, require
from benchmarks.rig import Rig
from benchmarks.suites.caching import OURS

_RBAC = "rbac.authorization.k8s.io"
# Where etcd keeps each kind of `_application`.
_STORED = (
    *("serviceaccounts", "configmaps", "secrets", "roles", "rolebindings", "deployments"),
    *("services/specs", "networkpolicies"),
)


def _application(name: str) -> list[dict]:
    labels = {"app": name}
    container = {
        "name": "web",
        "image": "registry.example.com/web:1.2.3",
        "ports": [{"name": "http", "containerPort": 8080}],
        "envFrom": [{"configMapRef": {"name": name}}, {"secretRef": {"name": name}}],
        "resources": {"requests": {"cpu": "100m", "memory": "64Mi"}},
    }
    pod = {"serviceAccountName": name, "containers": [container]}
    template = {"metadata": {"labels": labels}, "spec": pod}
    ports = [{"name": "http", "port": 80, "targetPort": "http"}]
    parts = {
        "v1/ServiceAccount": {},
        "v1/ConfigMap": {"data": {f"SETTING_{n}": f"value-{n}" for n in range(10)}},
        "v1/Secret": {"stringData": {"TOKEN": name}},
        f"{_RBAC}/v1/Role": {
            "rules": [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}]
        },
        f"{_RBAC}/v1/RoleBinding": {
            "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name}],
        },
        "apps/v1/Deployment": {"spec": {"selector": {"matchLabels": labels}, "template": template}},
        "v1/Service": {"spec": {"clusterIP": "None", "selector": labels, "ports": ports}},
        "networking.k8s.io/v1/NetworkPolicy": {"spec": {"podSelector": {"matchLabels": labels}}},
    }
    metadata = {"name": name, "labels": labels}
    return [
        {"apiVersion": kind.rpartition("/")[0], "kind": kind.rpartition("/")[2]}
        | {"metadata": metadata, **fields}
        for kind, fields in parts.items()
    ]


async def _prepare(rig: Rig, count: int) -> tuple[Path, str]:
    """A folder of `count` objects, with a file for each application, and an empty namespace."""
    folder, namespace = rig.shared / f"manifests-{count}", f"set-{secrets.token_hex(4)}"
    if not folder.exists():
        folder.mkdir()
        for number, start in enumerate(range(0, count, len(_STORED))):
            documents = _application(objects.name(number))[: count - start]
            (folder / f"{objects.name(number)}.yaml").write_text(yaml.safe_dump_all(documents))
    await rig.cluster.create("/api/v1/namespaces", {"metadata": {"name": namespace}})
    return folder, namespace


async def _check(rig: Rig, namespace: str, count: int) -> None:
    prefixes = [f"/registry/{kind}/{namespace}/" for kind in _STORED]
    stored = sum([await rig.cluster.count(f"{prefix}item-") for prefix in prefixes])
    require(stored == count, f"{stored} objects were stored, not {count}")


async def with_apply_set(rig: Rig) -> Figures:
    folder, namespace = await _prepare(rig, count := rig.settings["objects"])
    process = rig.start("ck_sets", folder=str(folder), namespace=namespace)
    figures = process.figures(await process.report("done"))
    await _check(rig, namespace, count)
    return figures


async def with_kubectl(rig: Rig) -> Figures:
    folder, namespace = await _prepare(rig, count := rig.settings["objects"])
    kubectl = Path(rig.cluster.address.assets, "kubectl")
    process = rig.spawn([kubectl, "apply", "--server-side", "-n", namespace, "-f", folder])
    await process.until(lambda: process.popen.poll() == 0, "it had applied every object")
    seconds = time.monotonic() - process.started
    await _check(rig, namespace, count)
    return {WALL: seconds}


APPLY_SET = Benchmark(
    "apply-set",
    "The first apply of {objects:,} objects of eight kinds",
    {OURS: Contender(with_apply_set), "kubectl": Contender(with_kubectl, ours=False)},
    (Target("wall time / kubectl apply --server-side", (OURS, WALL), ("kubectl", WALL), 1),),
    {"objects": 1000},
)
