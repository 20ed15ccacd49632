"""Test controllers against a real API server, and through the faults of a real cluster."""

from controllerkit.testing._control_plane import ControlPlane

__all__ = ["ControlPlane"]
