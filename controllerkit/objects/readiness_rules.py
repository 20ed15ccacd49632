"""Whether an object has become what its spec asks for, judged from that object alone.

Workloads follow `kubectl rollout status`. Other kinds follow kstatus, except where it calls
something done that a next step could not rely on, such as a Job that has only started. What
waits for a person or for another object is ready if it serves, and otherwise names what it waits
for, so that nobody takes it for progress.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from controllerkit.objects.model.kinds import gvk_of, kind_of
from controllerkit.objects.model.resource import Resource
from controllerkit.objects.model.shape import classes_in, layout_of, shape_of


@dataclass(frozen=True)
class Readiness:
    """What `readiness` found. It is true when the object is ready.

    `failed` means that waiting alone is unlikely to help. `reason` is one CamelCase word, fit for
    a condition, and `message` says the same for people.
    """

    ready: bool
    failed: bool
    reason: str
    message: str = ""

    def __bool__(self) -> bool:
        return self.ready

    def __str__(self) -> str:
        return self.message or self.reason


_READY = Readiness(True, False, "Ready")
_PROVISIONING = frozenset(
    {
        "volume.kubernetes.io/selected-node",
        "volume.kubernetes.io/storage-provisioner",
        "volume.beta.kubernetes.io/storage-provisioner",
    }
)


def readiness(obj: Any) -> Readiness:
    """Say whether an object, in any of its forms, is ready, has failed, or what it waits for.

    One that is missing (`None`) or terminating, or whose status is older than its spec, is not
    ready. Kinds without rules of their own go by `observedGeneration` and the conditions `Ready`,
    `Reconciling` and `Stalled`.

    | Kind | Ready | Failed |
    |---|---|---|
    | Deployment | `kubectl rollout status` would end, and no Pod is surplus | Past its deadline |
    | StatefulSet, DaemonSet | The same; `OnDelete` or a partition may keep old Pods | |
    | ReplicaSet, ReplicationController | All replicas are available | |
    | Job | Complete | Failed |
    | Pod | Ready, or succeeded | Failed, or in `CrashLoopBackOff` |
    | PersistentVolumeClaim | Bound | Lost |
    | Service | At once; a load balancer when it has an address | |
    | CRD, APIService, Namespace | Established, available, active | A CRD whose names are taken |
    | Any other | `Ready` is true or absent, and `Reconciling` is not true | `Stalled` is true |

    A custom resource without a status is ready, unless its class declares `conditions` or
    `observed_generation`.

    What waits by design is not ready, and its `reason` says so:

    | Reason | Object |
    |---|---|
    | `Paused` | A paused Deployment with a rollout to do; a custom resource with `spec.paused` |
    | `Suspended` | A Job that is suspended or has `parallelism: 0`; `spec.suspend` elsewhere |
    | `SchedulingGated`, `ReadinessGatesNotReady` | A Pod that a gate holds |
    | `WaitForFirstConsumer` | A claim of a storage class, which no provisioner was asked to fill |
    """
    if obj is None:
        return _waiting("NotFound", "it does not exist")
    gvk = gvk_of(kind_of(obj))
    assert gvk is not None
    metadata, status = _get(obj, "metadata"), _get(obj, "status")
    if _get(metadata, "deletionTimestamp"):
        return _waiting("Terminating", "it is being deleted")
    generation, observed = _get(metadata, "generation"), _get(status, "observedGeneration")
    rule = _RULES.get((gvk.group, gvk.kind))
    if rule in _ALWAYS_OBSERVED:
        observed = observed or 0
        generation = generation or 1
    unobserved = _is_older(observed, generation) or (status is None and _expects_status(obj))
    if rule is not None:
        return _unobserved() if unobserved else rule(obj, _get(obj, "spec"), status)
    found = _unobserved() if unobserved else _by_conditions(status, generation)
    return found if found.ready or found.failed else _held(_get(obj, "spec"), found)


def _held(spec: Any, found: Readiness) -> Readiness:
    """Flux, Cluster API and Argo Rollouts do not work on an object that has such a field."""
    for name, reason in (("suspend", "Suspended"), ("paused", "Paused")):
        if _get(spec, name) is True:
            return _waiting(reason, f"it is {reason.lower()} by spec.{name}: {found}")
    return found


def _deployment(obj: Any, spec: Any, status: Any) -> Readiness:
    if _get(_condition(status, "Progressing"), "reason") == "ProgressDeadlineExceeded":
        return _failed("ProgressDeadlineExceeded", "it exceeded its progress deadline")
    wanted, updated = _replicas(spec), _count(status, "updatedReplicas")
    old = _count(status, "replicas") - updated
    # A paused Deployment is still scaled, but gets no new ReplicaSet and keeps its old ones.
    if _get(spec, "paused") and wanted and (old > 0 or not updated):
        return _waiting("Paused", f"it is paused, with {updated} of {wanted} replicas updated")
    if updated < wanted:
        if _holds(failure := _condition(status, "ReplicaFailure")):
            return _cannot_create(failure)
        return _rolling(f"{updated} of {wanted} new replicas have been updated")
    if old > 0:
        return _rolling(f"{old} old replicas are pending termination")
    if updated > wanted:
        return _surplus(updated - wanted)
    if (available := _count(status, "availableReplicas")) < updated:
        return _rolling(f"{available} of {updated} updated replicas are available")
    return _READY


def _stateful_set(obj: Any, spec: Any, status: Any) -> Readiness:
    wanted, strategy = _replicas(spec), _get(spec, "updateStrategy")
    if (ready := _count(status, "readyReplicas")) < wanted:
        return _rolling(f"{ready} of {wanted} Pods are ready")
    if (extra := _count(status, "replicas") - wanted) > 0:
        return _surplus(extra)
    updated = _count(status, "updatedReplicas")
    if _get(strategy, "type") == "OnDelete":
        return _serving(updated, wanted, "the others are replaced when they are deleted")
    if (partition := _get(_get(strategy, "rollingUpdate"), "partition")) is not None:
        if updated < wanted - partition:
            return _rolling(f"{updated} of {wanted - partition} Pods have been updated")
        return _serving(updated, wanted, "its partition holds the others back")
    if _get(status, "updateRevision") != _get(status, "currentRevision"):
        return _rolling(f"{updated} of {wanted} Pods have been updated")
    return _READY


def _daemon_set(obj: Any, spec: Any, status: Any) -> Readiness:
    wanted = _count(status, "desiredNumberScheduled")
    updated = _count(status, "updatedNumberScheduled")
    if updated < wanted and _get(_get(spec, "updateStrategy"), "type") != "OnDelete":
        return _rolling(f"{updated} of {wanted} Pods have been updated")
    if (available := _count(status, "numberAvailable")) < wanted:
        return _rolling(f"{available} of {wanted} Pods are available")
    return _serving(updated, wanted, "the others are replaced when they are deleted")


def _replica_set(obj: Any, spec: Any, status: Any) -> Readiness:
    if _holds(failure := _condition(status, "ReplicaFailure")):
        return _cannot_create(failure)
    wanted = _replicas(spec)
    if (available := _count(status, "availableReplicas")) < wanted:
        return _rolling(f"{available} of {wanted} replicas are available")
    if (extra := _count(status, "replicas") - wanted) > 0:
        return _surplus(extra)
    return _READY


def _job(obj: Any, spec: Any, status: Any) -> Readiness:
    if _holds(failure := _condition(status, "Failed")):
        return _failed(*_explained(failure, "JobFailed"))
    if _holds(_condition(status, "Complete")):
        return _READY
    if _get(spec, "suspend"):
        return _waiting("Suspended", "it is suspended")
    if _get(spec, "parallelism") == 0:
        return _waiting("Suspended", "its parallelism is 0")
    return _waiting("JobRunning", "it has not completed")


def _pod(obj: Any, spec: Any, status: Any) -> Readiness:
    phase = _get(status, "phase")
    if phase == "Failed":
        return _failed("PodFailed", _get(status, "message") or "it ended with a failure")
    if phase == "Succeeded" or _holds(_condition(status, "Ready")):
        return _READY
    for name in ("initContainerStatuses", "containerStatuses"):
        for container in _get(status, name) or ():
            reason = _get(_get(_get(container, "state"), "waiting"), "reason")
            if reason and reason != "PodInitializing":
                verdict = _failed if reason == "CrashLoopBackOff" else _waiting
                return verdict(reason, f"container {_get(container, 'name')} waits: {reason}")
    if gates := _get(spec, "schedulingGates"):
        names = ", ".join(str(_get(gate, "name")) for gate in gates)
        return _waiting("SchedulingGated", f"it waits for its scheduling gates: {names}")
    if _holds(_condition(status, "ContainersReady")):
        types = (str(_get(gate, "conditionType")) for gate in _get(spec, "readinessGates") or ())
        if names := ", ".join(each for each in types if not _holds(_condition(status, each))):
            return _waiting("ReadinessGatesNotReady", f"it waits for its readiness gates: {names}")
    if _get(scheduled := _condition(status, "PodScheduled"), "status") == "False":
        return _waiting(*_explained(scheduled, "Unschedulable"))
    return _waiting("PodNotReady", f"it is {phase or 'Pending'}, and not ready")


def _claim(obj: Any, spec: Any, status: Any) -> Readiness:
    phase = _get(status, "phase")
    if phase == "Lost":
        return _failed("VolumeLost", "its volume is gone")
    if phase == "Bound":
        return _READY
    # Only the class knows its binding mode. But the claim is annotated as soon as a provisioner is
    # asked for its volume, which under `WaitForFirstConsumer` takes a Pod.
    asked = not _PROVISIONING.isdisjoint(_get(_get(obj, "metadata"), "annotations") or ())
    if (name := _get(spec, "storageClassName")) and not asked and not _get(spec, "volumeName"):
        return _waiting(
            "WaitForFirstConsumer",
            f'no volume is being made for it: its class "{name}" waits for a Pod that uses the '
            "claim, or does not exist",
        )
    return _waiting("NotBound", "it is not bound to a volume")


def _service(obj: Any, spec: Any, status: Any) -> Readiness:
    if _get(spec, "type") == "LoadBalancer" and not _get(_get(status, "loadBalancer"), "ingress"):
        return _waiting("NoAddress", "its load balancer has no address")
    return _READY


def _definition(obj: Any, spec: Any, status: Any) -> Readiness:
    if _get(names := _condition(status, "NamesAccepted"), "status") == "False":
        return _failed(*_explained(names, "NamesNotAccepted"))
    if _holds(_condition(status, "Established")):
        return _READY
    return _waiting("NotEstablished", "its kind is not served yet")


def _api_service(obj: Any, spec: Any, status: Any) -> Readiness:
    available = _condition(status, "Available")
    return _READY if _holds(available) else _waiting(*_explained(available, "NotAvailable"))


def _namespace(obj: Any, spec: Any, status: Any) -> Readiness:
    if _get(status, "phase") == "Terminating":
        return _waiting("Terminating", "it is being deleted")
    return _READY


def _by_conditions(status: Any, generation: Any) -> Readiness:
    stalled, reconciling, ready = (
        _condition(status, name) for name in ("Stalled", "Reconciling", "Ready")
    )
    if _holds(stalled):
        outdated = _is_older(_get(stalled, "observedGeneration"), generation)
        return _unobserved() if outdated else _failed(*_explained(stalled, "Stalled"))
    if _holds(reconciling):
        return _waiting(*_explained(reconciling, "Reconciling"))
    if _is_older(_get(ready, "observedGeneration"), generation):
        return _unobserved()
    return _READY if ready is None or _holds(ready) else _waiting(*_explained(ready, "NotReady"))


_RULES: dict[tuple[str, str], Callable[[Any, Any, Any], Readiness]] = {
    ("apps", "Deployment"): _deployment,
    ("apps", "StatefulSet"): _stateful_set,
    ("apps", "DaemonSet"): _daemon_set,
    ("apps", "ReplicaSet"): _replica_set,
    ("", "ReplicationController"): _replica_set,
    ("batch", "Job"): _job,
    ("", "Pod"): _pod,
    ("", "PersistentVolumeClaim"): _claim,
    ("", "Service"): _service,
    ("", "Namespace"): _namespace,
    ("apiextensions.k8s.io", "CustomResourceDefinition"): _definition,
    ("apiregistration.k8s.io", "APIService"): _api_service,
}
# Their controllers always write `observedGeneration`, so without one nothing has happened yet.
_ALWAYS_OBSERVED = (_deployment, _stateful_set, _daemon_set, _replica_set)


def _expects_status(obj: Any) -> bool:
    """Whether the class of a custom resource says that a controller will report on it."""
    if not isinstance(obj, Resource) or type(obj).__module__.startswith("controllerkit.kinds."):
        return False
    status = layout_of(type(obj)).members.get("status")
    if status is None or status.shape.form not in ("object", "union"):
        return False
    members = {name for cls in classes_in(status.shape) for name in layout_of(cls).members}
    return not members.isdisjoint(("conditions", "observedGeneration"))


def _waiting(reason: str, message: str) -> Readiness:
    return Readiness(False, False, reason, message)


def _failed(reason: str, message: str) -> Readiness:
    return Readiness(False, True, reason, message)


def _rolling(message: str) -> Readiness:
    return _waiting("RollingOut", message)


def _surplus(count: int) -> Readiness:
    return _rolling(f"{count} replicas are pending termination")


def _cannot_create(failure: Any) -> Readiness:
    return _waiting("ReplicaFailure", _get(failure, "message") or "it cannot create Pods")


def _serving(updated: int, wanted: int, why_not_all: str) -> Readiness:
    if updated >= wanted:
        return _READY
    return Readiness(True, False, "Ready", f"{updated} of {wanted} Pods are updated; {why_not_all}")


def _unobserved() -> Readiness:
    return _waiting("NotObserved", "its controller has not seen the latest change")


def _explained(condition: Any, fallback: str) -> tuple[str, str]:
    """A condition's reason and message. Some controllers put sentences where a word belongs."""
    reason, message = (str(_get(condition, name) or "") for name in ("reason", "message"))
    is_word = reason.isascii() and reason.isalnum() and reason[0].isalpha()
    return reason if is_word else fallback, message or reason or fallback


def _is_older(observed: Any, generation: Any) -> bool:
    if isinstance(observed, str) and observed.isdecimal():
        observed = int(observed)  # Argo Rollouts writes it as text.
    return isinstance(observed, int) and isinstance(generation, int) and observed < generation


def _replicas(spec: Any) -> int:
    replicas: int | None = _get(spec, "replicas")
    return 1 if replicas is None else replicas


def _count(status: Any, name: str) -> int:
    return _get(status, name) or 0


def _condition(status: Any, type: str) -> Any:
    conditions = _get(status, "conditions")
    for each in conditions if isinstance(conditions, list | tuple) else ():
        if _get(each, "type") == type:
            return each
    return None


def _holds(condition: Any) -> bool:
    return _get(condition, "status") in ("True", True)


def _get(value: Any, name: str) -> Any:
    """A field by its wire name. Converting the whole object would cost more than the judgement."""
    if value is None:
        return None
    cls: Any = type(value)
    if attribute := _attributes(cls).get(name):
        return getattr(value, attribute)
    return value.get(name) if isinstance(value, dict | Mapping) else None


@functools.lru_cache(maxsize=1024)
def _attributes(cls: Any) -> dict[str, str]:
    if hasattr(cls, "__struct_encode_fields__"):
        return dict(zip(cls.__struct_encode_fields__, cls.__struct_fields__, strict=True))
    members = layout_of(cls).members if shape_of(cls).form == "object" else {}
    return {wire: member.name for wire, member in members.items()}
