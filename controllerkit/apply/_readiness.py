"""Readiness lives below the waits, which report it when they time out."""

from controllerkit.objects import Readiness, readiness

__all__ = ["Readiness", "readiness"]
