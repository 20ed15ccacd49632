"""What `explain` tells of one key."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from controllerkit._text import printable

KeyState = Literal[
    "running", "queued", "backing-off", "delayed", "waiting", "given-up", "idle", "other-replica"
]


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """Where one key of one controller is. `str()` gives it as text for a terminal."""

    controller: str
    key: str
    state: KeyState
    blocked_by: str = ""
    """Why the controller takes no keys or works from a stale cache; empty if all is well."""
    cached: bool | None = None
    """Whether the object is in the controller's cache; `None` for a plain reconciler."""
    running_for: float | None = None
    """For how many seconds it has been running."""
    waits_at: tuple[str, ...] = ()
    """A running key's chain of awaits, or its thread's calls, outermost first."""
    next_run: datetime | None = None
    """When it is due. A key that is queued, or that changed while it runs, is due now."""
    retries: int = 0
    last_error: str | None = None
    woken_by: str | None = None
    subscriptions: tuple[str, ...] = ()
    waiting_for: str | None = None
    """The reason and the message of the `NotReady` that ended its last run."""
    tasks: tuple[str, ...] = ()
    """A line for each of its tasks, such as `backup: running for 3.0 s, at ...`."""
    cluster: str | None = None
    """The cluster of the fleet in which the key is, or `None` on the hub."""
    held_back_by: str = ""
    """The rate, the group or the governor of hot loops, if the key waits for one of them."""

    def __str__(self) -> str:
        state: str = self.state
        if self.running_for is not None:
            state += f" for {self.running_for:.1f} s"
            state += ", and runs again afterwards" if self.next_run else ""
        elif self.next_run is not None and self.state != "queued":
            left = max(0.0, (self.next_run - datetime.now(UTC)).total_seconds())
            state += f" until {self.next_run:%Y-%m-%d %H:%M:%S} UTC (in {left:.1f} s)"
        missing = "not in the cache: gone, or outside `options` or `namespaces`"
        rows = {
            "blocked by": [self.blocked_by],
            "held by": [self.held_back_by],
            "object": [missing if self.cached is False else ""],
            "waits at": self.waits_at,
            "waits for": (self.waiting_for or "").splitlines(),
            "retries": [str(self.retries or "")],
            "last error": (self.last_error or "").splitlines(),
            "woken by": [self.woken_by or ""],
            "tasks": [line for task in self.tasks for line in task.splitlines()],
            "subscribed": self.subscriptions,
        }
        where = f" in {self.cluster}" if self.cluster else ""
        lines = [f"{self.controller} {self.key}{where}: {state}"]
        for title, values in rows.items():
            for number, value in enumerate(filter(None, values)):
                lines.append(f"  {'' if number else title:<12}{value}")
        return "\n".join(map(printable, lines))
