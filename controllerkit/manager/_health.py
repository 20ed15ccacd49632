"""What a manager says about itself."""

from collections.abc import Mapping
from dataclasses import dataclass

from controllerkit.manager._crew import Crew
from controllerkit.watch import State


@dataclass(frozen=True)
class Status:
    """The `state` of a controller or a kind, and the `reason` if it is not working."""

    state: State
    reason: str = ""


@dataclass(frozen=True)
class Health:
    """`controllers` covers every runnable. `problems` has a line for each reason to be unready."""

    ready: bool
    controllers: Mapping[str, Status]
    kinds: Mapping[str, Status]
    problems: tuple[str, ...]


def health_of(crew: Crew | None, problem: str | None) -> Health:
    """`problem` is the manager's own."""
    controllers: dict[str, Status] = {}
    kinds: dict[str, Status] = {}
    if crew is not None:
        for member in crew.members():
            status = Status(*member.status())
            if status == Status(State.STARTING) and crew.on_standby(member):
                status = Status(State.STANDBY, "another replica may hold the lease")
            controllers.setdefault(member.name, status)  # A successor shows once it takes over.
        for cache in crew.host.pool:
            if cache.name not in kinds or kinds[cache.name].state is State.RUNNING:
                kinds[cache.name] = Status(cache.state, str(cache.error or ""))
    problems = [f"manager: {problem}"] if problem else []
    for what, statuses in (("kind", kinds), ("controller", controllers)):
        problems += [
            f"{what} {name}: {status.state}{status.reason and f' ({status.reason})'}"
            for name, status in statuses.items()
            if status.state not in (State.RUNNING, State.STANDBY)
        ]
    return Health(not problems, controllers, kinds, tuple(problems))
