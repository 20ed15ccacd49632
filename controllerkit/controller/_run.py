"""One run of one key."""

import asyncio
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:
    from controllerkit.controller._runner import Runner
    from controllerkit.controller._trace import Trace


@dataclass(frozen=True)
class Requeue:
    """Return this from a reconcile to run the key again in `after` seconds, or at a change."""

    after: float = 0

    def __post_init__(self) -> None:
        if not 0 <= self.after < float("inf"):
            raise ValueError(f"after must be a number of seconds, 0 or more, got {self.after}")


class Run(msgspec.Struct, eq=False):
    """A key while a worker holds it. It is a struct because one is made for every run."""

    runner: "Runner"
    key: Any
    task: asyncio.Task[None]
    started: float
    # What it read, wrote and heard, once it does any of that.
    trace: "Trace | None" = None
    # How many of its calls wait for the manager, which therefore must not wait for it.
    manager_calls: int = 0
    # A successor of its controller that wants this key, and takes it afterwards.
    wanted_by: "Runner | None" = None
    cancelled: bool = False
    reported_stuck: bool = False

    @property
    def active(self) -> bool:
        """False once it has ended, as seen by a task that it left behind."""
        return self.runner.running.get(self.key) is self

    def log_fields(self) -> dict[str, Any]:
        runner = self.runner
        return {
            "controller": runner.name,
            "key": str(self.key),
            "attempt": runner.queue.retries(self.key) + 1,
            "woken_by": runner.cause(self.key),
        }

    def cancel(self) -> None:
        if not self.cancelled:
            self.cancelled = True
            self.task.cancel()

    def waits_at(self) -> list[str]:
        """The chain of awaits in which it is suspended, outermost first, from the user's code."""
        places = []
        step: Any = self.task.get_coro()
        while frame := getattr(step, "cr_frame", None) or getattr(step, "gi_frame", None):
            if not frame.f_globals.get("__name__", "").startswith("controllerkit.controller."):
                code = frame.f_code
                places.append(f"{code.co_filename}:{frame.f_lineno} in {code.co_qualname}")
            step = getattr(step, "cr_await", None) or getattr(step, "gi_yieldfrom", None)
        return places or ["a thread"]


current_run: ContextVar[Run | None] = ContextVar("controllerkit_run", default=None)
