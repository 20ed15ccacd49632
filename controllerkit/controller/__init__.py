"""Reconcilers and controllers, and what a reconcile can do through its context."""

from controllerkit.controller.argument_checks import (
    check_arguments,
    check_printable_name,
    checked_kinds,
    policy_rule,
    takes_context,
)
from controllerkit.controller.blocking.host_thread import HostThread
from controllerkit.controller.blocking.portal import Portal
from controllerkit.controller.blocking.portal import blocking as blocking_twin
from controllerkit.controller.blocking.sync_client import SyncClient, sync_client
from controllerkit.controller.blocking.sync_context import SyncContext, SyncManagerView
from controllerkit.controller.context.context import Context
from controllerkit.controller.controller import Controller
from controllerkit.controller.field_manager import field_manager_of
from controllerkit.controller.finalizers.finalizer import Finalizer
from controllerkit.controller.finalizers.finalizing import release_finalizers
from controllerkit.controller.finalizers.held import HeldObjects
from controllerkit.controller.host import Health, ManagerView, Phase, Status, Work
from controllerkit.controller.loop.exits import contain_exits
from controllerkit.controller.loop.inbox import Inbox
from controllerkit.controller.loop.pacing import is_paced
from controllerkit.controller.loop.reports import (
    RunReport,
    current_wrapper,
    reporting,
    wrapping_runs,
)
from controllerkit.controller.loop.run import (
    Interrupted,
    KeyFilter,
    ObjectChange,
    Requeue,
    Revoked,
    Run,
    current_run,
)
from controllerkit.controller.loop.runner import Runner
from controllerkit.controller.loop.runtime import Clock, Runtime
from controllerkit.controller.loop.workers import STUCK_SECONDS
from controllerkit.controller.predicates import (
    Watch,
    annotations_changed,
    any_of,
    generation_changed,
    labels_changed,
)
from controllerkit.controller.rate import Rate
from controllerkit.controller.reconciler import Reconciler, idle_copy
from controllerkit.controller.tasks.task import SyncTaskContext, Task, TaskContext

__all__ = [
    "STUCK_SECONDS",
    "Clock",
    "Context",
    "Controller",
    "Finalizer",
    "Health",
    "HeldObjects",
    "HostThread",
    "Inbox",
    "Interrupted",
    "KeyFilter",
    "ManagerView",
    "ObjectChange",
    "Phase",
    "Portal",
    "Rate",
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
    "blocking_twin",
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
    "sync_client",
    "takes_context",
    "wrapping_runs",
]
