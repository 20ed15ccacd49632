"""Reconcilers and controllers, and what a reconcile can do through its context."""

from controllerkit.controller._arguments import check_printable_name, checked_kinds, policy_rule
from controllerkit.controller._callbacks import check_arguments, takes_context
from controllerkit.controller._controller import Controller
from controllerkit.controller._exits import contain_exits
from controllerkit.controller._field_manager import field_manager_of
from controllerkit.controller._finalizer import Finalizer
from controllerkit.controller._finalizing import release_finalizers
from controllerkit.controller._held import HeldObjects
from controllerkit.controller._host import Health, ManagerView, Phase, Status, Work
from controllerkit.controller._inbox import Inbox
from controllerkit.controller._pacing import is_paced
from controllerkit.controller._predicates import (
    Watch,
    annotations_changed,
    any_of,
    generation_changed,
    labels_changed,
)
from controllerkit.controller._reconciler import Reconciler, idle_copy
from controllerkit.controller._reports import RunReport, current_wrapper, reporting, wrapping_runs
from controllerkit.controller._run import (
    Interrupted,
    KeyFilter,
    ObjectChange,
    Requeue,
    Revoked,
    Run,
    current_run,
)
from controllerkit.controller._runner import Runner
from controllerkit.controller._runtime import Clock, Runtime
from controllerkit.controller._workers import STUCK_SECONDS
from controllerkit.controller.context._context import Context
from controllerkit.controller.context._sync import SyncContext, SyncManagerView
from controllerkit.controller.tasks._task import SyncTaskContext, Task, TaskContext
from controllerkit.controller.threads._client import SyncClient

__all__ = [
    "STUCK_SECONDS",
    "Clock",
    "Context",
    "Controller",
    "Finalizer",
    "Health",
    "HeldObjects",
    "Inbox",
    "Interrupted",
    "KeyFilter",
    "ManagerView",
    "ObjectChange",
    "Phase",
    "Reconciler",
    "Requeue",
    "Revoked",
    "Run",
    "RunReport",
    "Runner",
    "Runtime",
    "Status",
    "SyncClient",
    "SyncContext",
    "SyncManagerView",
    "SyncTaskContext",
    "Task",
    "TaskContext",
    "Watch",
    "Work",
    "annotations_changed",
    "any_of",
    "check_arguments",
    "check_printable_name",
    "checked_kinds",
    "contain_exits",
    "current_run",
    "current_wrapper",
    "field_manager_of",
    "generation_changed",
    "idle_copy",
    "is_paced",
    "labels_changed",
    "policy_rule",
    "release_finalizers",
    "reporting",
    "takes_context",
    "wrapping_runs",
]
