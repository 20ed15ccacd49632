"""What Pods and claims look like when all goes well, as functions of the objects alone."""

import ipaddress
import itertools
from collections.abc import Callable, Iterator

from controllerkit._json import Json, timestamp

# Reserved for tests of networks, so nothing routes there. Endpoints refuse loopback addresses.
_ADDRESSES = ipaddress.IPv4Network("198.18.0.0/15")


def pod_addresses() -> Iterator[str]:
    numbers = itertools.cycle(range(1, _ADDRESSES.num_addresses - 1))
    return (str(_ADDRESSES[number]) for number in numbers)


def is_runnable(pod: Json) -> bool:
    has_ended = pod.get("status", {}).get("phase") in ("Succeeded", "Failed")
    return not has_ended and not pod["spec"].get("schedulingGates")


def is_of_a_job(pod: Json) -> bool:
    owners = pod["metadata"].get("ownerReferences", ())
    return any((each["apiVersion"], each["kind"]) == ("batch/v1", "Job") for each in owners)


def pod_status(
    pod: Json,
    addresses: Iterator[str],
    exit_code: int | None,
    waiting: Callable[[Json], Json | None] = lambda container: None,
) -> Json:
    """The status of a Pod that runs, or with `exit_code` has ended.

    `waiting` gives the reason and the message of a container that cannot start.
    """
    spec, old = pod["spec"], pod.get("status", {})
    now = timestamp()
    start = old.get("startTime", now)
    earlier = old.get("initContainerStatuses", ())
    finished = {each["name"] for each in earlier if "terminated" in each["state"]}
    restarts = {e["name"]: e["restartCount"] for e in (*earlier, *old.get("containerStatuses", ()))}
    init: list[Json] = []

    def status_of(container: Json, *, ends: bool) -> Json:
        state: Json = {"running": {"startedAt": start}}
        if ends:
            state = {"terminated": {"exitCode": 0, "startedAt": start, "finishedAt": start}}
        if container["name"] in finished:
            pass  # What has finished cannot fail any more.
        elif not all(each["ready"] for each in init):
            state = {"waiting": {"reason": "PodInitializing"}}
        elif why := waiting(container):
            state = {"waiting": why}
        return {
            "name": container["name"],
            "image": container["image"],
            "imageID": "",
            "ready": "waiting" not in state,
            "started": "running" in state,
            "restartCount": restarts.get(container["name"], 0),
            "state": state,
            "lastState": {},
        }

    for container in spec.get("initContainers", ()):
        init.append(status_of(container, ends=container.get("restartPolicy") != "Always"))
    main = [status_of(each, ends=False) for each in spec["containers"]]
    reasons = {each["state"]["waiting"]["reason"] for each in main if not each["ready"]}

    conditions = {each["type"]: each for each in old.get("conditions", ())}
    gates = [conditions.get(gate["conditionType"], {}) for gate in spec.get("readinessGates", ())]
    for name, holds in {
        "PodScheduled": True,
        "Initialized": all(each["ready"] for each in init),
        "ContainersReady": not reasons,
        "Ready": not reasons and all(gate.get("status") == "True" for gate in gates),
    }.items():
        if conditions.get(name, {}).get("status") != str(holds):
            conditions[name] = {"type": name, "status": str(holds), "lastTransitionTime": now}
    address = old.get("podIP") or next(addresses)
    running = old.get("phase") == "Running" or reasons <= {"CrashLoopBackOff"}
    status: Json = old | {
        "phase": "Running" if running else "Pending",
        "startTime": start,
        "podIP": address,
        "podIPs": old.get("podIPs") or [{"ip": address}],
        "conditions": list(conditions.values()),
        "containerStatuses": main,
        **({"initContainerStatuses": init} if init else {}),
    }
    return status if reasons or exit_code is None else _ended(status, exit_code, now)


def _ended(status: Json, exit_code: int, now: str) -> Json:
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
