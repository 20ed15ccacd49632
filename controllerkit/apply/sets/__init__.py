"""Named sets of objects: recorded first, applied in order, and pruned only if they are members."""

from controllerkit.apply.sets._direct import apply_set, delete_set
from controllerkit.apply.sets._marks import RECORD_LABEL, SET_LABEL, SetName, is_in_a_set
from controllerkit.apply.sets._result import SetResult
from controllerkit.apply.sets._set import ObjectSet

__all__ = [
    "RECORD_LABEL",
    "SET_LABEL",
    "ObjectSet",
    "SetName",
    "SetResult",
    "apply_set",
    "delete_set",
    "is_in_a_set",
]
