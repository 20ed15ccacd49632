"""What the server would make of a write, for `plan` and `rehearse`. Nothing here does I/O."""

from controllerkit.apply.offline.merging import (
    applied,
    conflicts,
    merge_patched,
    strategically_patched,
    updated,
)
from controllerkit.apply.offline.storing import completed, only, without
from controllerkit.apply.takeover import own_fields

__all__ = [
    "applied",
    "completed",
    "conflicts",
    "merge_patched",
    "only",
    "own_fields",
    "strategically_patched",
    "updated",
    "without",
]
