"""What a manager says about itself."""

from controllerkit.controller import Health, Status
from controllerkit.manager._crew import Crew
from controllerkit.watch import State


def health_of(crew: Crew, problem: str | None) -> Health:
    """`problem` is the manager's own."""
    controllers: dict[str, Status] = {}
    kinds: dict[str, Status] = {}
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
