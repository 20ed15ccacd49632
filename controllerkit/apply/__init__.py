"""Server-side applies that converge, sets, and readiness. All of it needs only a client."""

from controllerkit.apply.desired import BadArgument, Desired, Recreate
from controllerkit.apply.edits import apply_edits
from controllerkit.apply.engine import Applied, Check, Postponed, apply
from controllerkit.apply.field_sets import step_of
from controllerkit.apply.memory import Memory
from controllerkit.apply.ownership import (
    CLAIM,
    Claim,
    is_our_child,
    other_controller,
    why_child_stays,
    why_it_stays,
)
from controllerkit.apply.sets import (
    RECORD_LABEL,
    SET_LABEL,
    SetResult,
    apply_set,
    delete_set,
)
from controllerkit.apply.target import entry_of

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
    "Postponed",
    "Recreate",
    "SetResult",
    "apply",
    "apply_edits",
    "apply_set",
    "delete_set",
    "entry_of",
    "is_our_child",
    "other_controller",
    "step_of",
    "why_child_stays",
    "why_it_stays",
]
