"""Server-side applies that converge, sets, and readiness. All of it needs only a client."""

from controllerkit.apply._desired import Desired, Recreate
from controllerkit.apply._engine import Applied, Check, Postponed, apply, entry_of, fetch
from controllerkit.apply._fields import step_of
from controllerkit.apply._memory import Memory
from controllerkit.apply._ownership import other_controller, why_it_stays
from controllerkit.apply._readiness import Readiness, readiness
from controllerkit.apply.sets import (
    RECORD_LABEL,
    SET_LABEL,
    ObjectSet,
    SetName,
    SetResult,
    apply_set,
    delete_set,
    is_in_a_set,
)

__all__ = [
    "RECORD_LABEL",
    "SET_LABEL",
    "Applied",
    "Check",
    "Desired",
    "Memory",
    "ObjectSet",
    "Postponed",
    "Readiness",
    "Recreate",
    "SetName",
    "SetResult",
    "apply",
    "apply_set",
    "delete_set",
    "entry_of",
    "fetch",
    "is_in_a_set",
    "other_controller",
    "readiness",
    "step_of",
    "why_it_stays",
]
