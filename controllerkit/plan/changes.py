"""What the overlay's records mean to a reader. No value of a Secret leaves this module."""

from dataclasses import dataclass, field
from typing import Any, Literal

from controllerkit._json import Json, field_at
from controllerkit._masking import HIDDEN, mask_value, masking, may_hold_a_copy
from controllerkit.apply import RECORD_LABEL
from controllerkit.objects import Key
from controllerkit.plan.calls import decode
from controllerkit.plan.deletes import WITH_ITS_OWNER
from controllerkit.plan.fields import ABSENT, FieldChange, field_changes
from controllerkit.plan.overlay import DEFINITIONS, NAMESPACES, Actor, Record, content_of
from controllerkit.plan.seen_secrets import SECRETS, SeenSecrets

Action = Literal["delete", "recreate", "change", "create", "temporary", "unknown", "status"]

_IDENTITY = ("name", "namespace", "uid", "deletionTimestamp", "deletionGracePeriodSeconds")


@dataclass(kw_only=True)
class Change:
    """One object. `cluster` is `None` for the manager's own, `restarts` and `stops` count Pods."""

    action: Action
    cluster: str | None
    api_version: str
    kind: str
    key: Key
    fields: list[FieldChange] = field(default_factory=list)
    # Those that get another value for a while, and end as they began.
    on_the_way: list[FieldChange] = field(default_factory=list)
    status: list[FieldChange] = field(default_factory=list)
    restarts: int = 0
    stops: int = 0
    after_rollout: bool = False
    notes: list[str] = field(default_factory=list)
    actors: frozenset[Actor] = frozenset()


def change_of(record: Record, cluster: str | None, secrets: SeenSecrets) -> Change | None:
    """What the operator would do to the object, if anything."""
    old, new = (None if data is None else decode(data) for data in (record.before, record.now))
    between = [decode(data) for data in record.on_the_way]
    obj = new or old or (between and between[-1])
    if not obj or RECORD_LABEL in (obj["metadata"].get("labels") or ()):
        return None
    change = Change(
        action="change",
        cluster=cluster,
        api_version=record.address.api_version,
        kind=obj["kind"],
        key=record.address.key,
        after_rollout=record.after_rollout,
        actors=record.actors,
    )
    if new is None and old is None:
        change.action, change.notes = "temporary", ["created, and deleted again"]
    elif new is None or (old and _is_terminating(new) and not _is_terminating(old)):
        change.action, change.notes = "delete", _about_deletion(record, new)
    else:
        change.fields = _masked(record, secrets, _shown(old), _shown(new))
        if old is None:
            change.action = "create"
        else:
            if old["metadata"].get("uid") != new["metadata"].get("uid"):
                change.action = "recreate"
            takes_its_pods = change.action == "recreate" and record.propagation != "Orphan"
            change.restarts = _restarts(old, new, takes_its_pods)
            change.stops = max(0, _replicas(old) - _replicas(new))
            for state in between:
                _add_detour(change, _masked(record, secrets, _shown(old), _shown(state)))
                stopped = min(_replicas(old), _replicas(new)) - _replicas(state)
                change.restarts = max(change.restarts, stopped, _restarts(old, state, False))
        if record.status_actors:
            sides = (old, decode(record.unforeseen) if record.unforeseen else new)
            statuses = ({"status": (each or {}).get("status") or {}} for each in sides)
            change.status = _masked(record, secrets, *statuses)
    if record.is_unknown:
        change.notes.insert(
            0, f"the code would {change.action} it, and the server could not be asked"
        )
        change.action = "unknown"
    elif record.unchecked:
        change.notes.append(f"not validated, as {record.unchecked}")
    if change.action == "change" and not (change.fields or change.on_the_way):
        change.action, change.actors = "status", record.status_actors
        return change if change.status else None
    return change


def _add_detour(change: Change, fields: list[FieldChange]) -> None:
    known = {each.path for each in change.fields}
    change.on_the_way += [f for f in fields if f.path not in known and f not in change.on_the_way]


def _replicas(obj: Json) -> int:
    return int(field_at(obj, ("spec", "replicas"), 0)) if obj["apiVersion"] == "apps/v1" else 0


def _is_terminating(obj: Json) -> bool:
    return "deletionTimestamp" in obj["metadata"]


def _about_deletion(record: Record, left: Json | None) -> list[str]:
    notes = ["with its owner"] if record.propagation == WITH_ITS_OWNER else []
    if record.address.collection in (NAMESPACES, DEFINITIONS):
        notes.append("with all of its objects")
    if left is not None:
        notes.append(f"once the finalizers {', '.join(left['metadata']['finalizers'])} are gone")
    return notes


def _shown(obj: Json | None) -> Json:
    if (content := content_of(obj)) is None:
        return {}
    metadata = {k: v for k, v in content["metadata"].items() if k not in _IDENTITY}
    rest = {k: v for k, v in content.items() if k not in ("apiVersion", "kind", "metadata")}
    return ({"metadata": metadata} if metadata else {}) | rest


def _masked(record: Record, secrets: SeenSecrets, old: Json, new: Json) -> list[FieldChange]:
    changes = []
    for path, *values in field_changes(old, new):
        was, now = values
        if record.address.collection == SECRETS and _holds_values(path, values):
            was, now = (each if each is ABSENT else HIDDEN for each in values)
        for known in (*secrets.for_objects_in(record.address.key.namespace), *record.secrets):
            if known.any:
                with masking(known):
                    path, was, now = mask_value(path), _masked_value(was), _masked_value(now)
        # Where the new value has a Secret, the old may have its earlier one, which nobody knows.
        if was is not ABSENT and _count_hidden(was) < _count_hidden(now):
            was = HIDDEN
        elif _count_hidden(now) and was == now:
            was = now = HIDDEN
        changes.append(FieldChange(path, was, now))
    return changes


def _count_hidden(value: Any) -> int:
    return repr(value).count(HIDDEN)


def _masked_value(value: Any) -> Any:
    return value if value is ABSENT else mask_value(value)


def _holds_values(path: str, values: list[Any]) -> bool:
    """Whether this field of a Secret may give away its values. A digest lets one guess them."""
    if path.startswith("metadata.annotations"):
        name = path.removeprefix("metadata.annotations").strip('.["]')
        return any(may_hold_a_copy(name, each) for each in values)
    return not path.startswith(("metadata", "type", "immutable"))


def _restarts(old: Json, new: Json, takes_its_pods: bool) -> int:
    """How many of its Pods would be replaced."""
    kind, was, spec = old["kind"], old.get("spec") or {}, new.get("spec") or {}
    if (old["apiVersion"], kind) == ("v1", "Pod"):
        images = [[each.get("image") for each in side["containers"]] for side in (was, spec)]
        return int(takes_its_pods or images[0] != images[1])
    if old["apiVersion"] != "apps/v1" or "template" not in spec:
        return 0
    pods: int = min(was.get("replicas", 1), spec.get("replicas", 1))
    if kind == "DaemonSet":
        pods = field_at(old, ("status", "currentNumberScheduled"), 0)
    if takes_its_pods:
        return pods
    strategy = spec.get("updateStrategy") or {}
    if kind == "ReplicaSet" or spec.get("paused") or strategy.get("type") == "OnDelete":
        return 0
    if was["template"] == spec["template"]:
        return 0
    return max(0, pods - int(field_at(strategy, ("rollingUpdate", "partition"), 0)))
