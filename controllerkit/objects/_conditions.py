"""Status conditions. Setting one again to what it is changes nothing, so it causes no write."""

from datetime import UTC, datetime
from typing import Any, Literal

from controllerkit.objects._struct import Struct

_MAX_MESSAGE = 32768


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
