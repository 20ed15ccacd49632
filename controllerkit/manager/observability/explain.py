"""Explains where a key is and why, from what the runners already keep. It changes nothing."""

from collections.abc import Hashable
from datetime import UTC, datetime, timedelta
from itertools import chain, islice
from time import monotonic
from typing import Any

from controllerkit._text import describe, printable, suggestion
from controllerkit.controller import Phase, Reconciler, Runner, Status
from controllerkit.manager.observability.explanation import Explanation, KeyState
from controllerkit.manager.observability.snapshot import ControllerSnapshot, Snapshot
from controllerkit.objects import Key, as_key
from controllerkit.queue import Pending
from controllerkit.watch import UNREADABLE, State

_RUNNING = Status(State.RUNNING)


class BadKey(ValueError):
    """The text stands for no key, or for several."""


def explain(
    snapshot: Snapshot, controller: Reconciler[Any] | str, key: Any, cluster: str | None
) -> Explanation:
    found = _find(snapshot, controller, cluster)
    return _explain(found, _key_of(found.runner, key))


def explain_busy(
    snapshot: Snapshot, controller: str, cluster: str | None, limit: int
) -> list[Explanation]:
    found = _find(snapshot, controller, cluster)
    return [_explain(found, key) for key in islice(_busy_keys(found.runner), limit)]


def _busy_keys(runner: Runner) -> dict[Hashable, None]:
    """The keys that run, longest first, then those that fail, wait or have tasks."""
    keys, queued = runner.keys, (pending.key for pending in runner.queue.all_pending())
    with_tasks = (run.key for run in runner.tasks.runs())
    return dict.fromkeys(chain(keys.running, keys.failing, keys.waiting, queued, with_tasks))


def _explain(controller: ControllerSnapshot, key: Any) -> Explanation:
    runner, keys = controller.runner, controller.runner.keys
    run, pending = keys.running.get(key), runner.queue.pending(key)
    if pending is None and runner.sources is not None and runner.sources.namespaces.is_parked(key):
        pending = Pending(key, 0, 0, False)
    known = keys.peek(key)
    error, wait = known.failure, known.wait
    state: KeyState = "idle"
    if run is not None:
        state = "running"
    elif not keys.is_ours(key):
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
        blocked_by=_blocked_by(controller, key),
        held_back_by=runner.gate.holds_back(key),
        cluster=keys.cluster,
        cached=cached,
        running_for=monotonic() - run.started if run else None,
        waits_at=tuple(run.waits_at()) if run else (),
        next_run=None if pending is None else _in(pending.delay),
        retries=runner.queue.retries(key),
        last_error=None if error is None else describe(error),
        woken_by=str(keys.cause(key)) if run or pending or error or wait or cached else None,
        waiting_for=None if wait is None else str(wait),
        tasks=tuple(runner.tasks.describe(key)),
        subscriptions=tuple(sorted(f"{readers.name} {what}" for readers, what in known.reads)),
    )


def _in(seconds: float) -> datetime:
    try:
        return datetime.now(UTC) + timedelta(seconds=seconds)
    except OverflowError:
        return datetime.max.replace(tzinfo=UTC)


def _find(
    snapshot: Snapshot, controller: Reconciler[Any] | str, cluster: str | None
) -> ControllerSnapshot:
    if not isinstance(controller, Reconciler | str):
        raise TypeError(f"expected a controller or its name, not {type(controller).__name__}")
    name = controller if isinstance(controller, str) else controller.name
    found = {
        each.runner.keys.cluster: each
        for each in snapshot.controllers[::-1]
        if controller in (each.runner.name, each.runner.reconciler)
    }
    if cluster in found:
        return found[cluster]
    if found or (name in snapshot.runnables and snapshot.clusters.names()):
        where = f'in the cluster "{printable(cluster)}"' if cluster else "on the hub"
        places = ", ".join(sorted(each or "the hub" for each in found)[:20]) or "no cluster yet"
        raise ValueError(f'"{name}" does not run {where} on this replica; it runs in: {places}')
    names = sorted({each.runner.name for each in snapshot.controllers})
    hint = suggestion(name, names) or f"; it runs: {', '.join(names[:20]) or 'none'}"
    raise ValueError(f'this manager does not run the controller "{printable(name)}"{hint}')


def _key_of(runner: Runner, key: Any) -> Hashable:
    """Find the key that the text names. A bare name is enough if only one object has it."""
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


def _blocked_by(controller: ControllerSnapshot, key: Any) -> str:
    runner, status = controller.runner, controller.status
    if runner.phase is Phase.HALTED:
        return "stopping"
    if (cluster := runner.view.cluster).state is not State.RUNNING:
        return f"the cluster is down: {cluster.reason}"
    if runner.sources is not None and not runner.gate.paused and status.state is not State.STANDBY:
        # One namespace's trouble does not block the keys of another.
        paused_elsewhere = status.state in UNREADABLE
        status = runner.sources.namespaces.pause_in(key.namespace) or (
            _RUNNING if paused_elsewhere else status
        )
    if status.state is State.RUNNING:
        return ""
    return f"{status.state}: {status.reason}" if status.reason else str(status.state)
