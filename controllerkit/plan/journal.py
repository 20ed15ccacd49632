"""What each key has done, and what a plan could not find out."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from controllerkit._masking import mask
from controllerkit.controller import current_run
from controllerkit.plan.calls import Address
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


@dataclass
class Trace:
    """What one key has done so far."""

    # Whether its latest run has changed an object, and whether that was more than a status.
    wrote: bool = False
    wrote_content: bool = False
    # The requests that failed in its latest run, and the user's line at which a run last failed.
    refusals: list[str] = field(default_factory=list)
    failed_at: str = ""
    writing_runs: int = 0
    # How often it was run without its delay.
    steps: int = 0
    is_stopped: bool = False


class Journal:
    """Gaps are noted where they arise, since the code may catch the error and carry on.

    `keys` are those that have run. `denied` has the permissions that were missed outside any run,
    as by a builder or an informer, each under what was asked for.
    """

    def __init__(self) -> None:
        self.gaps: dict[Gap, None] = {}
        self.keys: dict[Actor, Trace] = {}
        self.denied: dict[Address, str] = {}

    def add(self, cause: Cause, message: str, actor: Actor | None = None) -> None:
        self.gaps[Gap(cause, mask(message), actor or current_actor())] = None

    def begin_run(self, actor: Actor) -> Trace:
        trace = self.keys.setdefault(actor, Trace())
        trace.wrote, trace.wrote_content, trace.refusals = False, False, []
        return trace

    def note_refusal(self, message: str) -> None:
        """Note a failed request, which the key's next run makes up for."""
        self._current().refusals.append(mask(message))

    def note_write(self, *, of_content: bool) -> None:
        trace = self._current()
        trace.wrote, trace.wrote_content = True, trace.wrote_content or of_content

    def _current(self) -> Trace:
        actor = current_actor()
        return (actor and self.keys.get(actor)) or Trace()
