"""What a manager runs, and who may work on what."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from types import MethodType
from typing import Any, Protocol

from controllerkit.controller import (
    Controller,
    KeyFilter,
    Reconciler,
    Status,
    Work,
    check_arguments,
    field_manager_of,
)

# A field manager of so many bytes has not been cut, even within a character.
_SURELY_WHOLE = 124


class Runnable(Protocol):
    """A controller or a service while a manager has it. It is synced, begun, then stopped."""

    @property
    def busy(self) -> bool:
        """Whether any of the user's code is running in it."""

    def status(self) -> Status: ...

    async def sync(self, *, tolerant: bool) -> None:
        """Fill its caches. If `tolerant`, a kind that cannot be read yet is no error."""

    def begin(self) -> None: ...

    def abort(self) -> None:
        """Cancel all of its work at once."""

    async def stop(self, timeout: float) -> None:
        """End a service, or hand on a controller's waiting keys. All controllers drain first."""


class Coordinator(Protocol):
    """Says who may work on what: an election, or shards.

    The order of calls is `prepare`, `run`, `release`. The last is called even if the others failed.
    After a loss, `run` is cancelled, and `wait_until_idle`, `stand_by` and `run` follow.
    """

    @property
    def admits(self) -> bool:
        """Whether the runnables that it governs may begin."""

    @property
    def accepts(self) -> KeyFilter | None:
        """A filter for the keys that are this replica's, or `None` if all are."""

    @property
    def in_transition(self) -> bool:
        """Whether this replica is taking or giving up something."""

    def governs(self, work: Work) -> bool: ...

    def check_write(self, key: Any, began: float | None) -> None:
        """Raise `LeadershipLost` unless work on `key` may write now.

        Work that `began` before the Lease was last won never may. The time is by `monotonic`.
        """

    async def prepare(self) -> None:
        """Start watching the Leases, and take nothing. Raises if they cannot be used."""

    async def run(self) -> None: ...

    async def wait_until_idle(self) -> None:
        """Return once the work that the loss cancelled has ended."""

    async def stand_by(self) -> None:
        """Get ready to compete again."""

    async def release(self, runnables: Sequence[Runnable]) -> None:
        """Give up the Leases that none of these still needs. A failure is logged, not raised."""


def identity(runnable: object) -> Hashable:
    """A key for a runnable, which may be unhashable, or a bound method that is new at each use."""
    if isinstance(runnable, MethodType):
        return id(runnable.__self__), id(runnable.__func__)
    return id(runnable)


def work_of(runnable: object) -> Work:
    return Work(getattr(runnable, "needs_lease", True), isinstance(runnable, Controller))


def name_of(runnable: Any) -> str:
    """The runnable's name. Raises `TypeError` if it is not a runnable."""
    if isinstance(runnable, Reconciler):
        return runnable.name
    is_context = isinstance(runnable, AbstractAsyncContextManager)
    function = getattr(runnable, "run", runnable)
    if isinstance(runnable, type) or not (is_context or callable(function)):
        raise TypeError(
            "a runnable is a Controller, a Reconciler, an async context manager or an "
            f"`async def service(manager)`, not {type(runnable).__name__}"
        )
    if not is_context:
        check_arguments(function, "service", "manager")
    # What `asynccontextmanager` makes has the name of its generator.
    named = getattr(runnable, "gen", runnable)
    name = getattr(runnable, "name", None) or getattr(named, "__name__", None)
    return str(name or type(runnable).__name__.lower())


def check_names(manager: str, runnables: Sequence[Any], taken: Iterable[str] = ()) -> list[str]:
    """Name each runnable. Only services that have no `name` of their own may be numbered."""
    used, names = set(taken), dict[Hashable, str]()
    for runnable in runnables:
        name = stem = name_of(runnable)
        if identity(runnable) in names:
            raise ValueError(f'"{name}" is given twice')
        number = 1
        while name in used:
            if hasattr(runnable, "name"):
                raise ValueError(f'two runnables are named "{name}"; give one of them `name=`')
            number += 1
            name = f"{stem}-{number}"
        if isinstance(runnable, Reconciler):
            _check_field_manager(manager, name, used)
        used.add(name)
        names[identity(runnable)] = name
    return list(names.values())


def _check_field_manager(manager: str, name: str, others: Iterable[str]) -> None:
    """Controllers with one field manager would prune each other's children."""
    writer = field_manager_of(manager, name)
    for other in others if len(writer.encode()) > _SURELY_WHOLE else ():
        if field_manager_of(manager, other) == writer:
            raise ValueError(
                f'"{name}" and "{other}" would write as one field manager, which is cut to '
                "128 bytes; make their names differ sooner"
            )
