"""Makes the runnable for what the user has given to a manager."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from controllerkit.cluster import Clusters
from controllerkit.controller import Controller, KeyFilter, Reconciler, Runner, Runtime
from controllerkit.manager.group import GroupMember, RunnableGroup
from controllerkit.manager.runnable import Runnable
from controllerkit.manager.service import Service, WebhookService
from controllerkit.manager.webhook_server import WebhookServer

if TYPE_CHECKING:
    from controllerkit.manager.manager import Manager


async def launch(
    member: GroupMember,
    accepts: KeyFilter | None,
    manager: "Manager",
    group: RunnableGroup,
    clusters: Clusters,
    runtime: Runtime,
    fail: Callable[[BaseException], None],
) -> Runnable:
    """`accepts` tells this replica's keys, and `fail` gets the error that ends a service."""
    given, name = member.given, member.name
    if not group.runs(given, name):
        return Service(lambda manager: None, name, manager, fail)
    if isinstance(given, Controller) and given.per_cluster and member.cluster is None:
        from controllerkit.manager.fleet.per_cluster import PerCluster

        if manager.fleet is None:
            raise ValueError(
                f'"{name}" is per_cluster, and the manager has no `fleet`; '
                "give it one with fleet=controllerkit.Fleet()"
            )
        return PerCluster(member, group, clusters, runtime, accepts)
    if isinstance(given, Reconciler):
        cluster = member.cluster or clusters.hub
        return await Runner.create(given, manager, clusters, cluster, runtime, member.work, accepts)
    if isinstance(given, WebhookServer):
        return WebhookService(given, name, manager, fail, clusters.hub)
    return Service(given, name, manager, fail)
