"""The status of a workload once its rollout has succeeded, as a function of the object alone."""

import hashlib

from controllerkit._json import Json, canonical


def rolled_out(obj: Json, now: str) -> Json | None:
    """The whole status. `None` for another kind, and for one that is paused or suspended."""
    kind, spec, old = obj["kind"], obj.get("spec") or {}, obj.get("status") or {}
    if (
        obj["apiVersion"] not in ("apps/v1", "batch/v1")
        or spec.get("paused")
        or spec.get("suspend")
    ):
        return None

    def holding(**reasons: str) -> Json:
        """Conditions that are true. One that was already keeps its times."""
        were = {
            each["type"]: each for each in old.get("conditions", ()) if each["status"] == "True"
        }
        new = {"status": "True", "lastTransitionTime": now}
        conditions = [were.get(t, new) | {"type": t, "reason": r} for t, r in reasons.items()]
        return {"conditions": conditions}

    def counts(number: int, *names: str) -> Json:
        return dict.fromkeys(names, number) if number else {}  # The server leaves out a zero.

    replicas, seen = (
        spec.get("replicas", 1),
        {"observedGeneration": obj["metadata"].get("generation", 1)},
    )
    ready = seen | counts(replicas, "replicas", "readyReplicas", "availableReplicas")
    if kind == "Deployment":
        reasons = holding(
            Available="MinimumReplicasAvailable", Progressing="NewReplicaSetAvailable"
        )
        return ready | counts(replicas, "updatedReplicas") | reasons
    if kind == "ReplicaSet":
        return {"replicas": 0} | ready | counts(replicas, "fullyLabeledReplicas")
    if kind == "StatefulSet":
        digest = hashlib.sha256(canonical(spec["template"])).hexdigest()
        revision = f"{obj['metadata']['name']}-{digest[:10]}"
        revisions = {"currentRevision": revision, "updateRevision": revision}
        updated = counts(replicas, "currentReplicas", "updatedReplicas")
        return {"replicas": 0, "availableReplicas": 0} | ready | updated | revisions
    if kind == "DaemonSet":
        names = ("desiredNumberScheduled", "currentNumberScheduled", "updatedNumberScheduled")
        nodes = old.get("desiredNumberScheduled") or 1
        return (
            seen
            | {"numberMisscheduled": 0}
            | counts(nodes, *names, "numberReady", "numberAvailable")
        )
    if kind == "Job":
        times = {
            "startTime": old.get("startTime", now),
            "completionTime": old.get("completionTime", now),
        }
        done = {"succeeded": spec.get("completions", 1), "ready": 0, "terminating": 0}
        if spec.get("completionMode") == "Indexed" and (last := done["succeeded"] - 1) >= 0:
            done["completedIndexes"] = f"0-{last}" if last > 1 else "0,1"[: 2 * last + 1]
        return (
            times
            | done
            | holding(SuccessCriteriaMet="CompletionsReached", Complete="CompletionsReached")
        )
    return None
