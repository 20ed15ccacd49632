"""A manager's state at one moment. Health, probes, metrics, `explain` and `settle` read it."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from controllerkit._text import describe
from controllerkit.cluster import Cluster, Clusters
from controllerkit.controller import Clock, Health, Run, Runner, Status
from controllerkit.manager.group import GroupMember, RunnableGroup, Stage
from controllerkit.manager.webhook_server import WebhookEndpoints
from controllerkit.watch import Cache, State


class ManagerPhase(Enum):
    NEW = "not started"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    STOPPED = "stopped"


class ControllerSnapshot(NamedTuple):
    """One controller. Its counters and keys are too many to copy, so read them from `runner`."""

    runner: Runner
    status: Status
    runs: list[Run]


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A view of a manager's state, which is valid until the event loop's next turn."""

    phase: ManagerPhase
    #: What killed the manager.
    error: BaseException | None
    #: Whether a start, a stop or a restart is under way.
    changing: bool
    #: Whether it is taking its lease, or taking or giving up a shard.
    in_transition: bool
    #: The status of each runnable that is not leaving, by name.
    runnables: dict[str, Status]
    #: Every controller that may have runs. During a replacement two have one name, and the first
    #: is the one that takes keys.
    controllers: list[ControllerSnapshot]
    clusters: Clusters
    #: By the name of the Lease, whether this replica holds it.
    leases: dict[str, bool]
    #: By the name of the shards, those that this replica holds.
    shards: dict[str, frozenset[int]]
    #: Runs and tasks that ignored their cancellation at the stop.
    abandoned: list[Run]
    #: What `ctx.now()` reads, for tests to move.
    clock: Clock
    webhooks: list[WebhookEndpoints]

    def loading(self) -> Iterator[str]:
        """Name each cluster that is starting, and each cache that is being listed."""
        for cluster in self.clusters.all():
            if cluster.state is State.STARTING:
                yield f"the cluster {cluster.name} has yet to answer"
            for cache in cluster.caches if cluster.state is State.RUNNING else ():
                if any(each.paused and not each.reflector.error for each in cache.troubled):
                    yield f"{cache.name} is being listed"

    def health(self) -> Health:
        kinds = _kinds(self.clusters.hub)
        problems = []
        if self.error is not None:
            problems.append(f"manager: failed: {describe(self.error)}")
        elif self.phase is not ManagerPhase.RUNNING:
            problems.append(f"manager: {self.phase.value}")
        for what, statuses in (("kind", kinds), ("controller", self.runnables)):
            problems += [
                f"{what} {name}: {status.state}{status.reason and f' ({status.reason})'}"
                for name, status in statuses.items()
                if status.state not in (State.RUNNING, State.STANDBY, State.UNWATCHABLE)
            ]
        members = {name: _member(cluster) for name, cluster in self.clusters.members.items()}
        for name, cause in self.clusters.refused.items():
            members[name] = Status(State.DISCONNECTED, cause)
        namespaces = _namespaces(self.clusters.hub)
        return Health(not problems, self.runnables, kinds, tuple(problems), namespaces, members)


def _needed_caches(cluster: Cluster) -> list[Cache]:
    return [cache for cache in cluster.caches if cache not in cluster.caches.optional]


def _kinds(cluster: Cluster) -> dict[str, Status]:
    kinds: dict[str, Status] = {}
    for cache in _needed_caches(cluster):
        if cache.name not in kinds or kinds[cache.name].state is State.RUNNING:
            state, error = cluster.caches.status(cache)
            kinds[cache.name] = Status(state, str(error or ""))
    return kinds


def _namespaces(cluster: Cluster) -> dict[str, Status]:
    """The status of each namespace: that of a failing informer there, else of a starting one."""
    namespaces = dict.fromkeys(cluster.caches.namespaces or (), Status(State.RUNNING))
    for cache in _needed_caches(cluster):
        for informer in cache.troubled:
            name, reflector = informer.namespace or "", informer.reflector
            if name in namespaces and not namespaces[name].reason:
                reason = f"{cache.name}: {reflector.error}" if reflector.error else ""
                namespaces[name] = Status(reflector.state, reason)
    return namespaces


def _member(cluster: Cluster) -> Status:
    if cluster.state is not State.RUNNING:
        return Status(cluster.state, cluster.reason)
    for name, status in (*_kinds(cluster).items(), *_namespaces(cluster).items()):
        if status.state is not State.RUNNING:
            return Status(status.state, f"{name}: {status.reason or 'not synced yet'}")
    return Status(State.RUNNING)


def survey(group: RunnableGroup) -> tuple[dict[str, Status], list[ControllerSnapshot]]:
    """The `runnables` and the `controllers` of a snapshot."""

    def shown(member: GroupMember, status: Status) -> Status:
        waits = member.stage is not Stage.JOINING and not group.may_begin(member.work)
        if waits and status == Status(State.STARTING):
            return Status(State.STANDBY, "another replica may hold the lease")
        return status

    runnables: dict[str, Status] = {}
    controllers = []
    for member in group.members():
        status = shown(
            member, member.runnable.status() if member.runnable else Status(State.STARTING)
        )
        if member.stage is not Stage.LEAVING and member.cluster is None:
            runnables.setdefault(member.name, status)
        if (runner := member.runner) is not None:
            controllers.append(ControllerSnapshot(runner, status, runner.runs()))
    return runnables, controllers
