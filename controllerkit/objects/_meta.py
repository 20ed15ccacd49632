"""The structs that all kinds share: metadata, label selectors and conditions."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, Literal

from controllerkit.objects._struct import HIDDEN, Struct

# kubectl copies the whole object into this annotation, a Secret's data included.
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_MAX_MESSAGE = 32768


class OwnerReference(Struct):
    """Names an object whose deletion also deletes this one."""

    api_version: str
    kind: str
    name: str
    uid: str
    controller: bool | None = None
    block_owner_deletion: bool | None = None


class ManagedFieldsEntry(Struct):
    """The fields that one field manager owns."""

    manager: str | None = None
    operation: str | None = None
    api_version: str | None = None
    time: datetime | None = None
    fields_type: str | None = None
    fields_v1: dict[str, Any] | None = None
    subresource: str | None = None


class ObjectMeta(Struct):
    """An object's `metadata`. An empty `name` or `namespace` is left out when writing."""

    name: str = ""
    namespace: str = ""
    generate_name: str | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    uid: str | None = None
    resource_version: str | None = None
    generation: int | None = None
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int | None = None
    owner_references: list[OwnerReference] | None = None
    finalizers: list[str] | None = None
    managed_fields: list[ManagedFieldsEntry] | None = None
    self_link: str | None = None

    def __rich_repr__(self) -> Iterator[tuple[str, Any]]:
        for name, value in Struct.__rich_repr__(self):
            if name == "annotations" and _LAST_APPLIED in value:
                yield name, {**value, _LAST_APPLIED: HIDDEN}
            elif value != "":
                yield name, value


class LabelSelectorRequirement(Struct):
    """One expression of a `LabelSelector`: `In`, `NotIn`, `Exists` or `DoesNotExist`."""

    key: str
    operator: str
    values: list[str] | None = None


class LabelSelector(Struct):
    """A label selector as objects hold it. All of its parts must match."""

    match_labels: dict[str, str] | None = None
    match_expressions: list[LabelSelectorRequirement] | None = None


class Condition(Struct):
    """One entry of `status.conditions`. `status` is `"True"`, `"False"` or `"Unknown"`."""

    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None
    observed_generation: int | None = None


def set_condition(
    status: Any,
    type: str,
    value: bool | Literal["True", "False", "Unknown"] | None,
    reason: str,
    message: str = "",
) -> None:
    """Add or update one of `status.conditions`, on a struct or a dict. `None` means unknown.

    The transition time moves only when the value does, so repeating a call changes nothing.
    A message is cut to the 32,768 bytes that Kubernetes allows.
    """
    text = "Unknown" if value is None else str(value)
    if text not in ("True", "False", "Unknown"):
        raise ValueError(f"a condition's value is True, False or None, not {value!r}")
    if not type or not reason:
        raise ValueError("a condition needs a type and a reason")
    message = message.encode(errors="replace")[:_MAX_MESSAGE].decode(errors="ignore")
    now = datetime.now(UTC).replace(microsecond=0)

    if isinstance(status, dict):
        entries = status["conditions"] = status.get("conditions") or []
        entry = next((each for each in entries if each.get("type") == type), None)
        if entry is None:
            entries.append(entry := {"type": type})
        if entry.get("status") != text or not entry.get("lastTransitionTime"):
            entry["lastTransitionTime"] = now.strftime("%Y-%m-%dT%H:%M:%SZ")
        entry.update(status=text, reason=reason, message=message)
        return

    if not hasattr(status, "conditions"):
        raise TypeError(
            f"{status.__class__.__name__} has no conditions: "
            "declare `conditions: list[Condition] = []` on the status"
        )
    conditions = status.conditions = status.conditions or []
    condition = next((each for each in conditions if each.type == type), None)
    if condition is None:
        conditions.append(condition := Condition(type=type, status=text))
    if condition.status != text or condition.last_transition_time is None:
        condition.last_transition_time = now
    condition.status, condition.reason, condition.message = text, reason, message
