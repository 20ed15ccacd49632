"""Named sets of objects: recorded first, applied in order, and pruned only if they are members."""

from controllerkit.apply._ownership import SET_LABEL
from controllerkit.apply.sets._direct import apply_set, delete_set
from controllerkit.apply.sets._marks import RECORD_LABEL, SetName, record_namespace_of
from controllerkit.apply.sets._members import Member
from controllerkit.apply.sets._recovery import Caller, SetMemory
from controllerkit.apply.sets._result import Reference, SetResult
from controllerkit.apply.sets._search import Found, Search
from controllerkit.apply.sets._set import ObjectSet

__all__ = [
    "RECORD_LABEL",
    "SET_LABEL",
    "Caller",
    "Found",
    "Member",
    "ObjectSet",
    "Reference",
    "Search",
    "SetMemory",
    "SetName",
    "SetResult",
    "apply_set",
    "delete_set",
    "record_namespace_of",
]
