"""Reconcilers and controllers, and what a reconcile can do through its context."""

from controllerkit.controller._callbacks import check_arguments
from controllerkit.controller._context import Context
from controllerkit.controller._controller import Controller, policy_rule
from controllerkit.controller._events import EventRecorder
from controllerkit.controller._finalizers import Finalizer
from controllerkit.controller._host import Health, Host, Status
from controllerkit.controller._predicates import (
    Watch,
    annotations_changed,
    any_of,
    generation_changed,
    labels_changed,
)
from controllerkit.controller._reads import covers, fetch, make_current, scoped_key
from controllerkit.controller._reconciler import Reconciler
from controllerkit.controller._run import Requeue, Run, current_run
from controllerkit.controller._runner import STUCK_SECONDS, Runner
from controllerkit.controller._tracking import TrackingRunner, record_write
from controllerkit.controller._watching import ControllerRunner

__all__ = [
    "STUCK_SECONDS",
    "Context",
    "Controller",
    "ControllerRunner",
    "EventRecorder",
    "Finalizer",
    "Health",
    "Host",
    "Reconciler",
    "Requeue",
    "Run",
    "Runner",
    "Status",
    "TrackingRunner",
    "Watch",
    "annotations_changed",
    "any_of",
    "check_arguments",
    "covers",
    "current_run",
    "fetch",
    "generation_changed",
    "labels_changed",
    "make_current",
    "policy_rule",
    "record_write",
    "scoped_key",
]
