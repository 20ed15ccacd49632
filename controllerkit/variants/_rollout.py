"""When a variant is ready, by the rules of `kubectl rollout status`, and if it is not, why."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from controllerkit.objects import readiness
from controllerkit.variants._variant_marks import annotations_of

Json = Mapping[str, Any]
State = Literal["ready", "progressing", "failed", "stopped"]

_REVISION = "deployment.kubernetes.io/revision"
_UNPULLABLE = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_STARTING = ("ContainerCreating", "PodInitializing")


@dataclass(frozen=True)
class Rollout:
    """The state of one of a variant's Deployments. `message` includes the cause, if known."""

    name: str
    state: State
    message: str
    desired: int = 0
    updated: int = 0
    available: int = 0


@dataclass(frozen=True)
class Readiness:
    """The state of all of a variant's Deployments. It is true when the variant is ready."""

    rollouts: tuple[Rollout, ...] = ()

    @property
    def ready(self) -> bool:
        """Whether the variant exists and each of its Deployments has rolled out, with Pods."""
        return bool(self.rollouts) and all(each.state == "ready" for each in self.rollouts)

    @property
    def failed(self) -> bool:
        """Whether waiting longer is of no use."""
        return any(each.state == "failed" for each in self.rollouts)

    def __bool__(self) -> bool:
        return self.ready

    def __str__(self) -> str:
        lines = [f"{each.name}: {each.message}" for each in self.rollouts]
        return "\n".join(lines) or "the variant has not been applied"


class RolloutTracker:
    """Assesses Deployments repeatedly, and remembers which were seen replacing their Pods."""

    def __init__(self) -> None:
        self._replacing: set[tuple[str, int]] = set()

    def assess(
        self, deployment: Json, replica_sets: Sequence[Json], pods: Sequence[Json]
    ) -> Rollout:
        """Assess a Deployment. ReplicaSets and Pods that are not its own are ignored."""
        metadata, status = deployment["metadata"], deployment.get("status", {})
        desired = deployment["spec"].get("replicas", 1)
        updated, available = status.get("updatedReplicas", 0), status.get("availableReplicas", 0)

        def verdict(state: State, message: str) -> Rollout:
            return Rollout(metadata["name"], state, message, desired, updated, available)

        if metadata.get("deletionTimestamp"):
            return verdict("failed", "it is being deleted")
        if not _observed(deployment):
            return verdict("progressing", "waiting for the Deployment controller to see the change")
        problems = sorted(self._problems(deployment, replica_sets, pods), reverse=True)
        fatal, cause = problems[0] if problems else (False, "")
        because = f": {cause}" if cause else ""
        if found := readiness({"apiVersion": "apps/v1", "kind": "Deployment", **deployment}):
            return verdict("ready", "rolled out") if desired else verdict("stopped", "stopped")
        if fatal and not found.failed:
            return verdict("failed", cause)
        return verdict("failed" if found.failed else "progressing", found.message + because)

    def _problems(
        self, deployment: Json, replica_sets: Sequence[Json], pods: Sequence[Json]
    ) -> Iterator[tuple[bool, str]]:
        """Yield (fatal, cause) for the newest revision only, since it may fix an older one."""
        revision = annotations_of(deployment).get(_REVISION)
        own = _owned(replica_sets, deployment)
        current = next((r for r in own if annotations_of(r).get(_REVISION) == revision), None)
        if current is None:
            if (stalled := _condition(deployment, "Progressing")).get("status") == "False":
                message = stalled.get("message", "")
                if stalled.get("reason") == "ReplicaSetCreateError":
                    yield _over_quota(message), message
            return
        new = _owned(pods, current)
        old = [pod for other in own if other is not current for pod in _owned(pods, other)]
        # Old Pods hold quota until they end, so a rollout that can retire them may yet fit.
        attempt = (deployment["metadata"]["uid"], deployment["metadata"]["generation"])
        if any(_terminating(pod) for pod in (*old, *new)) or (
            old and (new or _allows_unavailable(deployment))
        ):
            self._replacing.add(attempt)
        failure = _condition(current, "ReplicaFailure")
        short = current["spec"].get("replicas", 1) > current.get("status", {}).get("replicas", 0)
        if failure.get("status") == "True" and short and _observed(current):
            message = failure.get("message", "")
            fatal = _over_quota(message) and attempt not in self._replacing
            yield fatal, f"cannot create Pods: {message}"
        for pod in new:
            if not _terminating(pod):
                yield from _pod_problems(pod)


def _pod_problems(pod: Json) -> Iterator[tuple[bool, str]]:
    name, status = pod["metadata"]["name"], pod.get("status", {})
    for each in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = each.get("state", {}).get("waiting", {})
        if (reason := waiting.get("reason")) and reason not in _STARTING:
            where = f"container {each['name']} of Pod {name}"
            detail = f"{reason}: {waiting['message']}" if waiting.get("message") else reason
            if reason in _UNPULLABLE:
                yield True, f"cannot pull the image {each.get('image')} for {where}: {detail}"
            else:
                yield False, f"{where} is waiting: {detail}"
    if (scheduled := _condition(pod, "PodScheduled")).get("status") == "False":
        detail = scheduled.get("message") or scheduled.get("reason")
        yield False, f"Pod {name} is not scheduled: {detail}"


def _allows_unavailable(deployment: Json) -> bool:
    """Whether the strategy retires an old Pod before a new one is ready."""
    rolling = deployment["spec"].get("strategy", {}).get("rollingUpdate")
    if rolling is None:
        return True
    unavailable = rolling.get("maxUnavailable", 0)
    if isinstance(unavailable, str):
        unavailable = int(unavailable.rstrip("%")) * deployment["spec"].get("replicas", 1) // 100
    return bool(unavailable) or rolling.get("maxSurge") in (0, "0%")


def _over_quota(message: str) -> bool:
    # "status unknown for quota" is left out: it passes once the quota has been counted.
    return "exceeded quota" in message or "failed quota" in message


def _terminating(pod: Json) -> bool:
    return bool(pod["metadata"].get("deletionTimestamp"))


def _observed(obj: Json) -> bool:
    return bool(obj["metadata"]["generation"] <= obj.get("status", {}).get("observedGeneration", 0))


def _condition(obj: Json, type: str) -> Json:
    conditions = obj.get("status", {}).get("conditions") or ()
    return next((each for each in conditions if each["type"] == type), {})


def _owned(objects: Sequence[Json], owner: Json) -> list[Json]:
    uid = owner["metadata"]["uid"]
    return [
        obj
        for obj in objects
        if any(ref["uid"] == uid for ref in obj["metadata"].get("ownerReferences", ()))
    ]
