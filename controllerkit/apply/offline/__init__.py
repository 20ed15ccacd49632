"""What the server would make of a write, worked out without it. Nothing here does I/O."""

from controllerkit.apply.offline.merging import (
    applied,
    merge_patched,
    strategically_patched,
    updated,
)
from controllerkit.apply.takeover import own_fields

__all__ = ["applied", "merge_patched", "own_fields", "strategically_patched", "updated"]
