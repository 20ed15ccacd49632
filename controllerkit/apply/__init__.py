"""Server-side applies that converge, sets, and readiness. All of it needs only a client."""

from controllerkit.apply._desired import BadArgument, Desired, Recreate
from controllerkit.apply._edits import apply_edits
from controllerkit.apply._engine import Applied, Check, Postponed, apply
from controllerkit.apply._fields import step_of
from controllerkit.apply._memory import Memory
from controllerkit.apply._ownership import (
    CLAIM,
    Claim,
    is_in_a_set,
    other_controller,
    why_it_stays,
    written_once,
    wrote_child,
)
from controllerkit.apply._target import entry_of
from controllerkit.apply.sets import (
    RECORD_LABEL,
    SET_LABEL,
    ObjectSet,
    SetName,
    SetResult,
    apply_set,
    delete_set,
)

__all__ = [
    "CLAIM",
    "RECORD_LABEL",
    "SET_LABEL",
    "Applied",
    "BadArgument",
    "Check",
    "Claim",
    "Desired",
    "Memory",
    "ObjectSet",
    "Postponed",
    "Recreate",
    "SetName",
    "SetResult",
    "apply",
    "apply_edits",
    "apply_set",
    "delete_set",
    "entry_of",
    "is_in_a_set",
    "other_controller",
    "step_of",
    "why_it_stays",
    "written_once",
    "wrote_child",
]
