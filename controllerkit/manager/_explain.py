"""Why is this object stuck? Explaining reads what the runners already keep, and changes nothing."""

from collections.abc import Hashable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import chain, islice
from time import monotonic
from typing import Any, Literal

from controllerkit._text import describe, printable, suggestion
from controllerkit.controller import ControllerRunner, Reconciler, Runner, TrackingRunner
from controllerkit.manager._crew import Crew
from controllerkit.manager._health import health_of
from controllerkit.objects import Key, as_key

KeyState = Literal[
    "running", "queued", "backing-off", "delayed", "given-up", "idle", "other-replica"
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
            "retries": [str(self.retries or "")],
            "last error": (self.last_error or "").splitlines(),
            "woken by": [self.woken_by or ""],
            "subscribed": self.subscriptions,
        }
        lines = [f"{self.controller} {self.key}: {state}"]
        for title, values in rows.items():
            for number, value in enumerate(filter(None, values)):
                lines.append(f"  {'' if number else title:<12}{value}")
        return "\n".join(map(printable, lines))


def explain(crew: Crew, controller: Reconciler[Any] | str, key: Any) -> Explanation:
    runner = _runner_of(crew, controller)
    return _explain(runner, _key_of(runner, key), _blocked_by(crew, runner))


def explain_busy(crew: Crew, controller: str, limit: int) -> list[Explanation]:
    """The keys that run, longest first, then those that fail, then those that wait."""
    runner = _runner_of(crew, controller)
    waiting = (pending.key for pending in runner.queue.all_pending())
    keys = dict.fromkeys(chain(runner.running, runner.failures, waiting))
    blocked_by = _blocked_by(crew, runner)
    return [_explain(runner, key, blocked_by) for key in islice(keys, limit)]


def _explain(runner: Runner, key: Hashable, blocked_by: str) -> Explanation:
    run, pending = runner.running.get(key), runner.queue.pending(key)
    error = runner.failures.get(key)
    state: KeyState = "idle"
    if run is not None:
        state = "running"
    elif runner.accepts is not None and not runner.accepts(key):
        state, pending = "other-replica", None
    elif pending is not None:
        state = "queued" if not pending.delay else "backing-off" if pending.retries else "delayed"
    elif error is not None:
        state = "given-up"
    cached = key in _cached_keys(runner) if isinstance(runner, ControllerRunner) else None
    reads = runner.subscriptions(key) if isinstance(runner, TrackingRunner) else ()
    return Explanation(
        controller=runner.name,
        key=str(key),
        state=state,
        blocked_by=blocked_by,
        cached=cached,
        running_for=monotonic() - run.started if run else None,
        waits_at=tuple(run.waits_at()) if run else (),
        next_run=None if pending is None else _in(pending.delay),
        retries=runner.queue.retries(key),
        last_error=None if error is None else describe(error),
        woken_by=runner.cause(key) if run or pending or error or cached else None,
        subscriptions=tuple(reads),
    )


def _in(seconds: float) -> datetime:
    try:
        return datetime.now(UTC) + timedelta(seconds=seconds)
    except OverflowError:
        return datetime.max.replace(tzinfo=UTC)


def _runner_of(crew: Crew, controller: Reconciler[Any] | str) -> Runner:
    if not isinstance(controller, Reconciler | str):
        raise TypeError(f"expected a controller or its name, not {type(controller).__name__}")
    runners = crew.runners()
    for runner in runners:
        if controller in (runner.name, runner.reconciler):
            return runner
    name = controller if isinstance(controller, str) else controller.name
    names = sorted({runner.name for runner in runners})
    hint = suggestion(name, names) or f"; it runs: {', '.join(names[:20]) or 'none'}"
    raise ValueError(f'this manager does not run the controller "{printable(name)}"{hint}')


def _key_of(runner: Runner, key: Any) -> Hashable:
    """Text stands for the key that prints so. A bare name is enough if only one object has it."""
    if not isinstance(runner, ControllerRunner):
        if not isinstance(key, str):
            return key  # type: ignore[no-any-return]
        waiting = (pending.key for pending in runner.queue.all_pending())
        known = [*runner.running, *runner.failures, *waiting]
        return key if key in known else next((each for each in known if str(each) == key), key)
    if not isinstance(key, str):
        return as_key(key, "")
    try:
        parsed = Key.parse(key)
    except ValueError as error:
        raise BadKey(str(error)) from None
    if parsed.namespace:
        return parsed
    named = sorted(each for each in _cached_keys(runner) if each.name == parsed.name)
    if len(named) > 1:
        raise BadKey(f'several objects are named "{key}"; give one, such as {named[0]}')
    return named[0] if named else parsed


def _cached_keys(runner: ControllerRunner) -> dict[Key, Any]:
    own = runner.own  # Absent during the first steps of a start.
    return {} if own is None else own.store.entries


def _blocked_by(crew: Crew, runner: Runner) -> str:
    if runner.stopped:
        return "stopping"
    status = health_of(crew, None).controllers[runner.name]
    if status.state == "running":
        return ""
    return f"{status.state}: {status.reason}" if status.reason else str(status.state)
