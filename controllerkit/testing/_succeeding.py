"""What Pods and claims look like when all goes well, as functions of the objects alone."""

from typing import Any

Json = dict[str, Any]


def is_of_a_job(pod: Json) -> bool:
    owners = pod["metadata"].get("ownerReferences", ())
    return any((each["apiVersion"], each["kind"]) == ("batch/v1", "Job") for each in owners)


def ended(status: Json, exit_code: int, now: str) -> Json:
    """The status of a running Pod, once its containers have exited with this code."""

    def stopped(container: Json, code: int) -> Json:
        if "terminated" in container["state"]:
            return container
        times = {"startedAt": status["startTime"], "finishedAt": now}
        state = {"exitCode": code, "reason": "Error" if code else "Completed", **times}
        return container | {"ready": False, "started": False, "state": {"terminated": state}}

    reason = "PodFailed" if exit_code else "PodCompleted"
    unready = {"status": "False", "reason": reason, "lastTransitionTime": now}
    init = [stopped(each, 0) for each in status.get("initContainerStatuses", ())]
    return status | {
        "phase": "Failed" if exit_code else "Succeeded",
        "conditions": [
            each | unready if each["type"] in ("Ready", "ContainersReady") else each
            for each in status["conditions"]
        ],
        "containerStatuses": [stopped(each, exit_code) for each in status["containerStatuses"]],
        **({"initContainerStatuses": init} if init else {}),
    }


def volume_name(claim: Json) -> str:
    return f"pvc-{claim['metadata']['uid']}"


def reference_to(claim: Json) -> Json:
    return {name: claim["metadata"][name] for name in ("namespace", "name", "uid")}


def volume_for(claim: Json, reclaim_policy: str) -> Json:
    """The volume that a provisioner would make. It has no storage behind it."""
    spec, name = claim["spec"], volume_name(claim)
    copied = ("accessModes", "storageClassName", "volumeMode")
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": name},
        "spec": {
            **{field: spec[field] for field in copied if field in spec},
            "capacity": {"storage": spec["resources"]["requests"]["storage"]},
            "claimRef": reference_to(claim),
            "persistentVolumeReclaimPolicy": reclaim_policy,
            "csi": {"driver": "stand-in.controllerkit.dev", "volumeHandle": name},
        },
    }


def bound(volume: Json) -> Json:
    """The status of a claim that has this volume."""
    spec = volume["spec"]
    return {"phase": "Bound", "accessModes": spec["accessModes"], "capacity": spec["capacity"]}
