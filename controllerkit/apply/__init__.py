"""Server-side applies that converge, and readiness. All of it needs only a client."""

from controllerkit.apply._desired import HOLDS_DATA, Desired, Recreate
from controllerkit.apply._engine import Applied, Check, Postponed, apply, entry_of, fetch
from controllerkit.apply._memory import Memory
from controllerkit.apply._readiness import Readiness, readiness

__all__ = [
    "HOLDS_DATA",
    "Applied",
    "Check",
    "Desired",
    "Memory",
    "Postponed",
    "Readiness",
    "Recreate",
    "apply",
    "entry_of",
    "fetch",
    "readiness",
]
