"""Status conditions. Setting one again to what it is changes nothing, so it causes no write."""

import operator
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from controllerkit._json import timestamp
from controllerkit._masking import mask
from controllerkit.objects.model.struct import Struct

_MAX_MESSAGE = 32768
# The conditions, by `id`, that a `ConditionEdits` holds and that have not been set since. Setting
# a condition to what it is leaves no other trace, and may happen in any task or thread.
_unset: set[int] = set()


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
    A message is cut to the 32,768 bytes that Kubernetes allows, and the run's Secrets are masked.
    """
    text = "Unknown" if value is None else str(value)
    if text not in ("True", "False", "Unknown"):
        raise ValueError(f"a condition's value is True, False or None, not {value!r}")
    if not type or not reason:
        raise ValueError("a condition needs a type and a reason")
    reason = reason if mask(reason) == reason else "Hidden"  # A reason can have no brackets.
    message = mask(message).encode(errors="replace")[:_MAX_MESSAGE].decode(errors="ignore")

    if isinstance(status, dict):
        entries = status["conditions"] = status.get("conditions") or []
        entry = next((each for each in entries if each.get("type") == type), None)
        if entry is None:
            entries.append(entry := {"type": type})
        if entry.get("status") != text or not entry.get("lastTransitionTime"):
            entry["lastTransitionTime"] = timestamp()
        entry.update(status=text, reason=reason, message=message)
        _unset.discard(id(entry))
        return

    check_conditions(status)
    conditions = status.conditions = status.conditions or []
    for condition in conditions:
        if condition.type == type:
            break
    else:
        conditions.append(condition := Condition(type=type, status=text))
    if condition.status != text or condition.last_transition_time is None:
        condition.last_transition_time = datetime.now(UTC).replace(microsecond=0)
    condition.status, condition.reason, condition.message = text, reason, message
    _unset.discard(id(condition))


def check_conditions(status: Any) -> None:
    """Raise `TypeError` unless conditions can be set on this status."""
    if not isinstance(status, dict) and not hasattr(status, "conditions"):
        raise TypeError(
            f"{status.__class__.__name__} has no conditions: "
            "declare `conditions: list[Condition] = []` on the status"
        )


class ConditionEdits:
    """Notices which conditions, at any depth of a status, are set between now and `close`."""

    __slots__ = ("_before", "_status")

    def __init__(self, status: Any) -> None:
        self._status = status
        self._before = {id(each): (each, _state(each)) for each in _conditions_in(status)}
        _unset.update(self._before)

    def close(self) -> None:
        _unset.difference_update(self._before)

    def was_set(self, type: str) -> bool:
        """Whether the status's own condition of this type was set."""
        for each in _read(self._status, "conditions") or ():
            if _read(each, "type") == type and self._was_set(each):
                return True
        return False

    def stamp(self, generation: int | None, *, add: bool = True) -> bool:
        """Give the generation to those that were set; without `add`, only if they had one.

        Return whether every true condition was either set or has a generation of its own.
        """
        all_stamped = True
        for each in _conditions_in(self._status):
            if self._was_set(each):
                if generation is not None and (add or _read(each, "observed_generation")):
                    _write(each, "observed_generation", generation)
                # One that went to another value and back has made no transition.
                if id(each) in self._before and id(each) not in _unset:
                    _, value, _, _, since, _ = self._before[id(each)][1]
                    if since and value == _read(each, "status"):
                        _write(each, "last_transition_time", since)
            elif _read(each, "status") == "True" and _read(each, "observed_generation") is None:
                all_stamped = False
        return all_stamped

    def _was_set(self, condition: Any) -> bool:
        if id(condition) in self._before and id(condition) not in _unset:
            return True
        # It may have been edited by hand, or be a mere copy of another writer's condition.
        return _state(condition) not in map(operator.itemgetter(1), self._before.values())


_STATE = ("type", "status", "reason", "message", "last_transition_time", "observed_generation")
_WIRE = {"last_transition_time": "lastTransitionTime", "observed_generation": "observedGeneration"}
_LEAVES = frozenset({str, int, float, bool, bytes, datetime, type(None)})
_state_of_struct = operator.attrgetter(*_STATE)


def _state(condition: Any) -> tuple[Any, ...]:
    if type(condition) is Condition:
        return _state_of_struct(condition)
    return tuple(_read(condition, name) for name in _STATE)


def _read(value: Any, name: str) -> Any:
    return value.get(_WIRE.get(name, name)) if type(value) is dict else getattr(value, name, None)


def _write(condition: Any, name: str, value: Any) -> None:
    if isinstance(condition, dict):
        condition[_WIRE[name]] = value
    elif getattr(condition, name, value) != value:
        with suppress(AttributeError):  # Its class is frozen.
            setattr(condition, name, value)


def _conditions_in(value: Any) -> list[Any]:
    members: Iterable[tuple[Any, Any]]
    if isinstance(value, msgspec.Struct):
        members = msgspec.structs.asdict(value).items()
    elif isinstance(value, dict):
        members = value.items()
    elif isinstance(value, list):
        members = enumerate(value)
    else:
        cls = type(value)
        names = getattr(cls, "attribute_map", None) or getattr(cls, "model_fields", ())
        members = [(name, getattr(value, name)) for name in names]
    found = []
    for name, member in members:
        if name == "conditions" and isinstance(member, list):
            found += [each for each in member if _read(each, "type") and _read(each, "status")]
        elif type(member) not in _LEAVES:
            found += _conditions_in(member)
    return found
