"""Stands in for the controllers of workloads, storage and load balancers. All of them succeed."""

import hashlib
from contextlib import suppress

import msgspec

from controllerkit._json import Json, canonical, timestamp
from controllerkit._rolled_out import rolled_out
from controllerkit.errors import ApiError
from controllerkit.objects import Selector
from controllerkit.testing import _succeeding
from controllerkit.testing._check.collector import with_metadata, without_finalizer
from controllerkit.testing._check.world import Ref, World, is_terminating, owners_of, uid_of

WORKLOADS = {
    *(("apps", kind) for kind in ("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet")),
    ("batch", "Job"),
}
POD, CLAIM = ("", "Pod"), ("", "PersistentVolumeClaim")
_BALANCED = (("", "Service"), ("networking.k8s.io", "Ingress"))
# The status of these kinds is written here, and tells nothing about the operator.
STANDS_IN_FOR = {*WORKLOADS, POD, CLAIM, *_BALANCED}
# Marks a Pod that a workload has made, with the digest of its template.
TEMPLATE = "controller-revision-hash"

_PROTECTION = "kubernetes.io/pvc-protection"
_BALANCER = {"ingress": [{"ip": "198.18.0.1"}]}
_MOST_PODS = 10


def storage_class(name: str, *, is_default: bool = False) -> Json:
    annotations = {"storageclass.kubernetes.io/is-default-class": str(is_default).lower()}
    return {
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": name, "annotations": annotations},
        "provisioner": "stand-in.controllerkit.dev",
        "allowVolumeExpansion": True,
    }


class Workloads:
    """Most operators never look at Pods, so workloads get none until `with_pods` is set."""

    def __init__(self, world: World) -> None:
        self.with_pods = False
        self._world = world
        self._minor: int | None = None

    async def take_turn(self) -> None:
        """Take one step for each object that needs one. A refusal leaves it as it is."""
        for ref, obj in sorted(self._world.objects.items()):
            with suppress(ApiError):
                if ref[:2] == CLAIM:
                    await self._bind(obj)
                elif is_terminating(obj) or ref[:2] not in STANDS_IN_FOR:
                    pass
                elif ref[:2] == POD:
                    await self._run(obj)
                elif ref[:2] in WORKLOADS:
                    await self._roll_out(ref, obj)
                elif ref.kind == "Ingress" or obj["spec"]["type"] == "LoadBalancer":
                    address = obj["status"].get("loadBalancer") or _BALANCER
                    await self._show(obj, obj["status"] | {"loadBalancer": address})

    async def _show(self, obj: Json, status: Json) -> None:
        if status != obj.get("status"):
            await self._world.update(obj | {"status": status}, "status")

    async def _run(self, pod: Json) -> None:
        if _succeeding.is_runnable(pod):
            code = None if pod["spec"]["restartPolicy"] == "Always" else 0
            used = {each["status"].get("podIP") for each in self._world.of_kind(*POD)}
            free = (each for each in _succeeding.pod_addresses() if each not in used)
            await self._show(pod, _succeeding.pod_status(pod, free, code))
            await self._world.refresh()

    async def _bind(self, claim: Json) -> None:
        world, spec = self._world, claim["spec"]
        finalizers = claim["metadata"].get("finalizers", [])
        if is_terminating(claim):
            if _PROTECTION in finalizers and not self._is_in_use(Ref.of(claim)):
                await world.update(without_finalizer(claim, _PROTECTION))
        elif _PROTECTION not in finalizers:
            if name := spec.get("storageClassName"):
                await world.add_fixture(storage_class(name))
            bound = spec | {"volumeName": spec.get("volumeName") or _succeeding.volume_name(claim)}
            protected = with_metadata(claim, finalizers=[*finalizers, _PROTECTION])
            await world.update(protected | {"spec": bound})
        else:
            volume = _succeeding.volume_for(claim, "Delete")
            await self._show(claim, claim["status"] | _succeeding.bound(volume))

    def _is_in_use(self, claim: Ref) -> bool:
        """Whether a running Pod mounts it, or one would that a workload has not been given."""
        for ref, obj in self._world.objects.items():
            if ref.namespace != claim.namespace:
                continue
            if ref[:2] == POD:
                pods = [obj] if _succeeding.is_runnable(obj) else []
            elif ref[:2] in WORKLOADS and ref.kind != "Job" and not self.with_pods:
                pods = _pods_of(ref, obj)
            else:
                continue
            for volume in (each for pod in pods for each in pod["spec"].get("volumes", ())):
                if volume.get("persistentVolumeClaim", {}).get("claimName") == claim.name:
                    return True
        return False

    async def _roll_out(self, ref: Ref, workload: Json) -> None:
        world = self._world
        for claim in _claims_of(ref, workload):
            if Ref.of(claim) not in world.objects:
                await world.create(claim)
        if not self.with_pods or await self._has_its_pods(ref, workload):
            status = rolled_out(workload, timestamp()) or workload["status"]
            if ref.kind == "Job" and "conditions" in status and await self._is_before_1_31():
                # Such a server refuses this condition, which later ones demand before `Complete`.
                met = [c for c in status["conditions"] if c["type"] != "SuccessCriteriaMet"]
                status = status | {"conditions": met}
            await self._show(workload, status)

    async def _is_before_1_31(self) -> bool:
        if self._minor is None:
            version = msgspec.json.decode(await self._world.client.raw.request("GET", "/version"))
            self._minor = int(version["minor"].rstrip("+"))
        return self._minor < 31

    async def _has_its_pods(self, ref: Ref, workload: Json) -> bool:
        """Make and delete Pods, and return whether there was no need to."""
        world, spec = self._world, workload["spec"]
        if ref.kind == "Job" and "completionTime" in workload["status"]:
            return True
        wanted = {Ref.of(pod): pod for pod in _pods_of(ref, workload)}
        selector, is_done = Selector.parse(spec["selector"]), True
        replaces = spec.get("updateStrategy", {}).get("type") != "OnDelete"
        for pod in world.of_kind(*POD):
            labels, owners = pod["metadata"].get("labels", {}), owners_of(pod)
            is_orphan = not owners and TEMPLATE in labels and selector.matches(labels)
            is_its_own = any(each["uid"] == uid_of(workload) for each in owners)
            if Ref.of(pod).namespace != ref.namespace or not (is_orphan or is_its_own):
                continue
            fresh = wanted.pop(Ref.of(pod), None)
            if not fresh or (
                replaces and fresh["metadata"]["labels"][TEMPLATE] != labels[TEMPLATE]
            ):
                await world.delete(pod)
            elif is_orphan:
                await world.update(with_metadata(pod, ownerReferences=owners_of(fresh)))
            elif pod["status"].get("phase") != "Pending":
                continue
            is_done = False
        for pod in wanted.values():
            await world.create(pod)
        return is_done and not wanted


def _count(workload: Json) -> int:
    spec = workload["spec"]
    return 0 if spec.get("suspend") else min(int(spec.get("replicas", 1)), _MOST_PODS)


def _pods_of(ref: Ref, workload: Json) -> list[Json]:
    """The Pods that it should have. A Deployment owns them itself, with no ReplicaSet between."""
    template, is_stateful = workload["spec"]["template"], ref.kind == "StatefulSet"
    digest = hashlib.sha256(canonical(template)).hexdigest()[:10]
    owner = {"apiVersion": workload["apiVersion"], "kind": ref.kind, "name": ref.name}
    owner |= {"uid": uid_of(workload), "controller": True, "blockOwnerDeletion": True}
    pods = []
    for number in range(_count(workload)):
        name = f"{ref.name}-{number}" if is_stateful else f"{ref.name}-{digest}-{number}"
        labels = template["metadata"].get("labels", {}) | {TEMPLATE: f"{ref.name[:52]}-{digest}"}
        if is_stateful:
            labels["statefulset.kubernetes.io/pod-name"] = name
        volumes = {each["name"]: each for each in template["spec"].get("volumes", ())}
        for each in workload["spec"].get("volumeClaimTemplates", ()):
            claim = {"claimName": f"{each['metadata']['name']}-{name}"}
            volumes[each["metadata"]["name"]] = {
                "name": each["metadata"]["name"],
                "persistentVolumeClaim": claim,
            }
        metadata = {"name": name, "namespace": ref.namespace, "ownerReferences": [owner]}
        pods.append(
            {
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": template["metadata"] | metadata | {"labels": labels},
                "spec": template["spec"] | {"volumes": list(volumes.values())},
            }
        )
    return pods


def _claims_of(ref: Ref, workload: Json) -> list[Json]:
    spec, claims = workload["spec"], []
    policy = spec.get("persistentVolumeClaimRetentionPolicy", {})
    for template in spec.get("volumeClaimTemplates", ()):
        for pod in _pods_of(ref, workload):
            given = template["metadata"]
            metadata = given | {
                "name": f"{given['name']}-{pod['metadata']['name']}",
                "namespace": ref.namespace,
                "labels": given.get("labels", {}) | spec["selector"].get("matchLabels", {}),
                "ownerReferences": owners_of(pod) if policy.get("whenDeleted") == "Delete" else [],
            }
            claim = {"apiVersion": "v1", "kind": CLAIM[1], "spec": template["spec"]}
            claims.append(claim | {"metadata": metadata})
    return claims
