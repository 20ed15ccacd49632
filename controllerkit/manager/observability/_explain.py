"""Why is this object stuck? Explaining reads what the runners already keep, and changes nothing."""

from collections.abc import Hashable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import chain, islice
from time import monotonic
from typing import Any, Literal

from controllerkit._text import describe, printable, suggestion
from controllerkit.controller import Phase, Reconciler, Runner
from controllerkit.manager.observability._snapshot import ControllerSnapshot, Snapshot
from controllerkit.objects import Key, as_key
from controllerkit.watch import State

KeyState = Literal[
    "running", "queued", "backing-off", "delayed", "waiting", "given-up", "idle", "other-replica"
]


class BadKey(ValueError):
    """The text stands for no key, or for several."""


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """Where one key of one controller is. `str()` gives it as text for a terminal."""

    controller: str
    key: str
    state: KeyState
    #: Why the controller takes no keys or works from a stale cache; empty if all is well.
    blocked_by: str = ""
    #: Whether the object is in the controller's cache; `None` for a plain reconciler.
    cached: bool | None = None
    #: For a running key: for how many seconds, and its chain of awaits, outermost first.
    running_for: float | None = None
    waits_at: tuple[str, ...] = ()
    #: When it is due. A key that is queued, or that changed while it runs, is due now.
    next_run: datetime | None = None
    retries: int = 0
    last_error: str | None = None
    woken_by: str | None = None
    subscriptions: tuple[str, ...] = ()
    #: The reason and the message of the `NotReady` that ended its last run.
    waiting_for: str | None = None
    #: A line for each of its tasks, such as `backup: running for 3.0 s, at ...`.
    tasks: tuple[str, ...] = ()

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
            "object": [missing if self.cached is False else ""],
            "waits at": self.waits_at,
            "waits for": (self.waiting_for or "").splitlines(),
            "retries": [str(self.retries or "")],
            "last error": (self.last_error or "").splitlines(),
            "woken by": [self.woken_by or ""],
            "tasks": [line for task in self.tasks for line in task.splitlines()],
            "subscribed": self.subscriptions,
        }
        lines = [f"{self.controller} {self.key}: {state}"]
        for title, values in rows.items():
            for number, value in enumerate(filter(None, values)):
                lines.append(f"  {'' if number else title:<12}{value}")
        return "\n".join(map(printable, lines))


def explain(snapshot: Snapshot, controller: Reconciler[Any] | str, key: Any) -> Explanation:
    found = _find(snapshot, controller)
    return _explain(found, _key_of(found.runner, key))


def explain_busy(snapshot: Snapshot, controller: str, limit: int) -> list[Explanation]:
    found = _find(snapshot, controller)
    return [_explain(found, key) for key in islice(_busy_keys(found.runner), limit)]


def _busy_keys(runner: Runner) -> dict[Hashable, None]:
    """The keys that run, longest first, then those that fail, wait or have tasks."""
    outcomes, queued = runner.outcomes, (pending.key for pending in runner.queue.all_pending())
    with_tasks = (run.key for run in runner.tasks.runs())
    return dict.fromkeys(
        chain(runner.schedule.running, outcomes.failures, outcomes.waiting, queued, with_tasks)
    )


def _explain(controller: ControllerSnapshot, key: Any) -> Explanation:
    runner, schedule = controller.runner, controller.runner.schedule
    run, pending = schedule.running.get(key), runner.queue.pending(key)
    error, wait = runner.outcomes.failures.get(key), runner.outcomes.waiting.get(key)
    state: KeyState = "idle"
    if run is not None:
        state = "running"
    elif schedule.accepts is not None and not schedule.accepts(key):
        state, pending = "other-replica", None
    elif wait is not None and (pending is None or pending.delay):
        state = "waiting"
    elif pending is not None:
        state = "queued" if not pending.delay else "backing-off" if pending.retries else "delayed"
    elif error is not None:
        state = "given-up"
    own = runner.view.own
    cached = None if runner.sources is None else bool(own and own.get(key))
    return Explanation(
        controller=runner.name,
        key=str(key),
        state=state,
        blocked_by=_blocked_by(controller),
        cached=cached,
        running_for=monotonic() - run.started if run else None,
        waits_at=tuple(run.waits_at()) if run else (),
        next_run=None if pending is None else _in(pending.delay),
        retries=runner.queue.retries(key),
        last_error=None if error is None else describe(error),
        woken_by=str(schedule.cause(key)) if run or pending or error or wait or cached else None,
        waiting_for=None if wait is None else str(wait),
        tasks=tuple(runner.tasks.describe(key)),
        subscriptions=tuple(runner.tracker.subscriptions(key)),
    )


def _in(seconds: float) -> datetime:
    try:
        return datetime.now(UTC) + timedelta(seconds=seconds)
    except OverflowError:
        return datetime.max.replace(tzinfo=UTC)


def _find(snapshot: Snapshot, controller: Reconciler[Any] | str) -> ControllerSnapshot:
    if not isinstance(controller, Reconciler | str):
        raise TypeError(f"expected a controller or its name, not {type(controller).__name__}")
    for each in snapshot.controllers:
        if controller in (each.runner.name, each.runner.reconciler):
            return each
    name = controller if isinstance(controller, str) else controller.name
    names = sorted({each.runner.name for each in snapshot.controllers})
    hint = suggestion(name, names) or f"; it runs: {', '.join(names[:20]) or 'none'}"
    raise ValueError(f'this manager does not run the controller "{printable(name)}"{hint}')


def _key_of(runner: Runner, key: Any) -> Hashable:
    """Text stands for the key that prints so. A bare name is enough if only one object has it."""
    if runner.sources is None:
        if not isinstance(key, str):
            return key  # type: ignore[no-any-return]
        known = _busy_keys(runner)
        return key if key in known else next((each for each in known if str(each) == key), key)
    if not isinstance(key, str):
        return as_key(key, "")
    try:
        parsed = Key.parse(key)
    except ValueError as error:
        raise BadKey(str(error)) from None
    if parsed.namespace:
        return parsed
    cached = runner.view.own.entries() if runner.view.own else ()
    named = sorted(entry.key for entry in cached if entry.key.name == parsed.name)
    if len(named) > 1:
        raise BadKey(f'several objects are named "{key}"; give one, such as {named[0]}')
    return named[0] if named else parsed


def _blocked_by(controller: ControllerSnapshot) -> str:
    status = controller.status
    if controller.runner.phase is Phase.HALTED:
        return "stopping"
    if status.state is State.RUNNING:
        return ""
    return f"{status.state}: {status.reason}" if status.reason else str(status.state)
