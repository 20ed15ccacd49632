"""What a plan could not find out."""

from typing import Literal, NamedTuple

from controllerkit._masking import mask
from controllerkit.controller import current_run
from controllerkit.plan.overlay import Actor

Cause = Literal[
    "failed", "stopped", "forbidden", "not-run", "dropped", "unknown", "unsettled", "waiting"
]


class Gap(NamedTuple):
    """One reason for which a plan is incomplete. `actor` is the key that met it, if one did."""

    cause: Cause
    message: str
    actor: Actor | None = None


def current_actor() -> Actor | None:
    run = current_run.get()
    return None if run is None else Actor(run.keys.name, run.keys.cluster, run.key)


class Gaps:
    """They are noted where they arise, since the code may catch the error and carry on."""

    def __init__(self) -> None:
        # The keys whose latest run has changed something, and whether that was more than a status.
        self.wrote: dict[Actor, bool] = {}
        self._lasting: dict[Gap, None] = {}
        self._passing: dict[Actor | None, dict[Gap, None]] = {}

    def add(self, cause: Cause, message: str, actor: Actor | None = None) -> None:
        self._lasting[Gap(cause, mask(message), actor or current_actor())] = None

    def add_for_this_run(self, message: str) -> None:
        """Note a failed request, which the key's next run makes up for."""
        if (actor := current_actor()) is not None:
            self._passing.setdefault(actor, {})[Gap("failed", mask(message), actor)] = None

    def note_write(self, *, of_content: bool) -> None:
        if (actor := current_actor()) is not None:
            self.wrote[actor] = of_content or self.wrote.get(actor, False)

    def begin_run(self, actor: Actor) -> None:
        self._passing.pop(actor, None)
        self.wrote.pop(actor, None)

    def lasting(self) -> list[Gap]:
        return list(self._lasting)

    def passing(self) -> list[Gap]:
        return [gap for gaps in self._passing.values() for gap in gaps]
