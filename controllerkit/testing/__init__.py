"""Test controllers against a real API server, and through the faults of a real cluster."""

from controllerkit.testing._check import CheckFailed, CheckReport, check
from controllerkit.testing._control_plane import ControlPlane
from controllerkit.testing._eventually import eventually
from controllerkit.testing._fault_proxy import FaultProxy
from controllerkit.testing._faults import Fault
from controllerkit.testing._install import install
from controllerkit.testing._kubelet import Kubelet
from controllerkit.testing._registration import register_webhooks
from controllerkit.testing._rehearsal import Rehearsal, rehearse
from controllerkit.testing._requests import Request
from controllerkit.testing._settle import settle, skip_ahead

__all__ = [
    "CheckFailed",
    "CheckReport",
    "ControlPlane",
    "Fault",
    "FaultProxy",
    "Kubelet",
    "Rehearsal",
    "Request",
    "check",
    "eventually",
    "install",
    "register_webhooks",
    "rehearse",
    "settle",
    "skip_ahead",
]
