"""Named sets of objects: recorded first, applied in order, and pruned only if they are members."""

from controllerkit.apply.ownership import SET_LABEL
from controllerkit.apply.sets.direct import apply_set, delete_set
from controllerkit.apply.sets.marks import RECORD_LABEL, SetName, record_namespace_of
from controllerkit.apply.sets.members import Member
from controllerkit.apply.sets.recovery import Caller, SetMemory
from controllerkit.apply.sets.search import Found, Search
from controllerkit.apply.sets.set import ObjectSet
from controllerkit.apply.sets.set_result import Reference, SetResult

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
