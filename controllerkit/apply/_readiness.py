"""Readiness lives below the waits, which report it when they time out."""

from controllerkit.kinds import Readiness, readiness

__all__ = ["Readiness", "readiness"]
