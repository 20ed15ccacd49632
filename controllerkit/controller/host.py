"""What controllers and a manager know of each other."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from controllerkit.client import Client
from controllerkit.objects import GVK, AllNamespaces, Key, Kind
from controllerkit.watch import State


class Phase(Enum):
    """The stages of a runnable's life, in order. A halted one is never started again."""

    NEW = auto()
    WORKING = auto()
    HALTED = auto()


class Work(NamedTuple):
    """What decides which replica does a piece of work, and may write for it.

    All work in one cluster of the fleet has one `shard_key`. On the hub, each key is its own.
    """

    needs_lease: bool = True
    shardable: bool = False
    shard_key: Key | None = None


@dataclass(frozen=True)
class Status:
    """The `state` of a controller or a kind, and the `reason` if it is not working."""

    state: State
    reason: str = ""


@dataclass(frozen=True)
class Health:
    """`controllers` covers every runnable. `problems` has a line for each reason to be unready.

    `namespaces` has those of the manager's scope, unless that is the whole cluster, and `clusters`
    those of its fleet.
    """

    ready: bool
    controllers: Mapping[str, Status]
    kinds: Mapping[str, Status]
    problems: tuple[str, ...]
    namespaces: Mapping[str, Status] = field(default_factory=dict)
    clusters: Mapping[str, Status] = field(default_factory=dict)


class ManagerView(Protocol):
    """The manager, as `ctx.manager` gives it to a reconcile."""

    @property
    def name(self) -> str: ...

    @property
    def has_name(self) -> bool: ...

    @property
    def client(self) -> Client: ...

    @property
    def kinds(self) -> frozenset[GVK]: ...

    @property
    def started_at(self) -> datetime | None: ...

    @property
    def is_leader(self) -> bool: ...

    async def restart(self, kinds: Iterable[Kind], force: bool = False) -> bool: ...

    async def set_namespaces(self, names: Iterable[str] | AllNamespaces | None) -> bool: ...

    async def start(self, *runnables: Any, initial_sync: Any = None) -> None: ...

    async def stop(self, *runnables: Any) -> None: ...

    def request_stop(self) -> None: ...

    def health(self) -> Health: ...
