"""What other layers need of a manager, and its users must not see among its methods."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from controllerkit.client import Client
from controllerkit.cluster import Cluster
from controllerkit.manager.observability.snapshot import ManagerPhase, Snapshot, survey
from controllerkit.manager.webhook_server import WebhookServer, endpoints_of
from controllerkit.objects import ListOptions

if TYPE_CHECKING:
    from controllerkit.manager.manager import Manager


def snapshot_of(manager: "Manager") -> Snapshot:
    group, replicas = manager._group, manager._replicas
    runnables, controllers = survey(group)
    sharding = replicas and replicas.sharding
    given = [member.given for member in group.members()]
    return Snapshot(
        phase=manager._phase,
        error=manager._error,
        changing=manager._operations.under_way
        or bool(manager._members and manager._members.changing),
        in_transition=any(each.in_transition for each in group.coordinators),
        runnables=runnables,
        controllers=controllers,
        clusters=manager._clusters,
        leases={manager.lease.name: manager.is_leader} if manager.lease else {},
        shards={manager.shards.name: sharding.held} if manager.shards and sharding else {},
        abandoned=group.abandoned,
        clock=manager._clock,
        webhooks=[endpoints_of(each) for each in given if isinstance(each, WebhookServer)],
    )


def given_client(manager: "Manager") -> Client | None:
    """The client that the user passed, if any."""
    return None if manager._owns_client else manager.client


def connect(manager: "Manager", client: Client) -> None:
    """Give another client to a manager that has not started, as the test kit does."""
    manager._connect_with(client)


def run_alone(manager: "Manager") -> None:
    """Have a manager that has not started take no Lease, and serve no probes or metrics."""
    manager.lease = manager.shards = manager._replicas = manager.http = manager.metrics = None
    manager._group.coordinators = []


def prepare_for_a_plan(
    manager: "Manager",
    runs: Callable[[Any, str], bool],
    instead_of_task: Callable[[Any, tuple[Any, ...]], None],
    namespaces: tuple[str, ...] | None,
) -> None:
    """Have a manager that has not started run alone, and start no task.

    Each runnable and its name are put to `runs` first, and so is the `initial_sync`. `namespaces`,
    if given, replace its own.
    """
    run_alone(manager)
    if namespaces is not None:
        manager._scope = namespaces
        manager._connect_with(manager._base_client)
    manager._group.runs = runs
    manager._instead_of_task = instead_of_task
    manager._has_server = False
    manager._group.drain_timeout = 0


def hub_of(manager: "Manager") -> Cluster:
    """The running manager's own cluster, for reads on behalf of an object."""
    manager._check_running(ManagerPhase.STOPPING)
    return manager._hub


def scope_of(manager: "Manager") -> tuple[str, ...] | ListOptions | None:
    """The `namespaces` that the manager was given."""
    return manager._scope
