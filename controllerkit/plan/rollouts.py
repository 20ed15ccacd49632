"""Takes the rollouts that a plan starts for successful, so that the steps behind them are seen."""

from collections.abc import Container

from msgspec.structs import replace

from controllerkit._json import Json, timestamp
from controllerkit._rolled_out import rolled_out
from controllerkit.kinds import lookup
from controllerkit.objects import kind_of, readiness
from controllerkit.plan.calls import Address, Collection, decode
from controllerkit.plan.overlay import Overlay, Record

_SOME_ADDRESS = "192.0.2.1"  # It is reserved for examples.
_READY = {"type": "Ready", "status": "True", "reason": "Assumed", "message": ""}


class Rollouts:
    def __init__(self) -> None:
        self._looked_at: dict[tuple[Overlay, object, bool], int] = {}

    def finish(self, overlays: list[Overlay], ours: Container[Collection] | None) -> bool:
        """Give each changed workload the status of its success. Return whether there was one.

        Unless `ours` is `None`, so do custom resources, except those that the plan reconciles.
        """
        found = False
        for overlay in overlays:
            for record in overlay:
                name = (overlay, record.address, ours is None)
                if record.now is None or self._looked_at.get(name) == record.version:
                    continue
                obj, live = decode(record.now), record.live and decode(record.live)["metadata"]
                is_new = not live or record.deleted
                if is_new or (live and live.get("generation") != obj["metadata"].get("generation")):
                    is_foreign = ours is not None and record.address.collection not in ours
                    status = _after_success(obj, is_foreign)
                    if status is not None and status != obj.get("status"):
                        new = replace(record, status_writers=record.status_writers | {None})
                        overlay.swap(record, new, obj | {"status": status})
                        found, record = True, new
                self._looked_at[name] = record.version
        for overlay in overlays if found else ():
            overlay.after_rollout = True
        return found


def finish_under_way(overlay: Overlay, address: Address, data: bytes) -> bool:
    """Do the same for a workload that the plan has not changed, and for which a key waits."""
    obj, seen = decode(data), overlay.get(address)
    if (status := rolled_out(obj, timestamp())) is None or status == obj.get("status"):
        return False
    record = replace(seen) if seen else Record(address, data, data, data)
    record.status_writers |= {None}
    overlay.after_rollout = overlay.foresees = True
    return overlay.swap(seen, record, obj | {"status": status})


def _after_success(obj: Json, is_foreign: bool) -> Json | None:
    now, old, kind = timestamp(), obj.get("status") or {}, obj["kind"]
    if (status := rolled_out(obj, now)) is not None:
        return status

    def with_conditions(*conditions: Json) -> Json:
        types = {each["type"] for each in conditions}
        others = [each for each in old.get("conditions") or () if each.get("type") not in types]
        new = [each | {"lastTransitionTime": now} for each in conditions]
        return old | {"conditions": [*others, *new]}

    if obj["apiVersion"] == "apiextensions.k8s.io/v1" and not readiness(obj):
        return with_conditions(*(_READY | {"type": t} for t in ("NamesAccepted", "Established")))
    if obj["apiVersion"] == "v1" and kind == "Pod" and not readiness(obj):
        ends = obj["spec"].get("restartPolicy", "Always") != "Always"
        return with_conditions(_READY) | {"phase": "Succeeded" if ends else "Running"}
    if obj["apiVersion"] == "v1" and kind == "PersistentVolumeClaim":
        return old | {"phase": "Bound"}
    if obj["apiVersion"] == "v1" and kind == "Service" and not readiness(obj):
        return old | {"loadBalancer": {"ingress": [{"ip": _SOME_ADDRESS}]}}
    seen = {"observedGeneration": obj["metadata"].get("generation", 1)}
    if is_foreign and not lookup(kind_of(obj)) and old | seen != old:
        return with_conditions(_READY | seen) | seen
    return None
