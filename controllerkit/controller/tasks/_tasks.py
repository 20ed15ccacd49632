"""The tasks of one reconciler: those that its keys want, and those whose code still runs.

Of the tasks with one key and name, at most one runs, even across a reconciler and its successor.
One that was told to stop counts as running until its code has ended.
"""

import contextvars
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from controllerkit._log import Logger
from controllerkit._masking import share_secrets
from controllerkit._tasks import Supervisor
from controllerkit._text import describe
from controllerkit.controller._run import CANCEL_GRACE_SECONDS, KeyFilter, Run, Schedule, Trigger
from controllerkit.controller.dependencies._activity import NamedTasks
from controllerkit.controller.tasks._arguments import Arguments, check_call, check_name
from controllerkit.controller.tasks._attempts import Counts, TaskEntry, TaskRun, TaskState, attempts
from controllerkit.controller.tasks._task import Task
from controllerkit.errors import NotReady
from controllerkit.watch import Entry

if TYPE_CHECKING:
    from controllerkit.controller.context._view import ClusterView


class Tasks:
    """A controller sets `object_of` to look up a key's object in its cache.

    `rehearse` sets `intercept`. That is then given each new task and its arguments, and none runs.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.wanted: dict[Hashable, dict[str, TaskEntry]] = {}
        self.object_of: Callable[[Any], Entry | None] | None = None
        self.intercept: Callable[[Task[Any], tuple[Any, ...]], None] | None = None
        self._schedule = schedule
        self._alive: dict[Hashable, dict[str, TaskRun]] = {}  # Shared with a predecessor.
        self._supervisor: Supervisor[TaskEntry] = Supervisor(self._crashed)
        self._halted = False
        self._errors = 0
        # Done-callbacks get this empty context. By default they would copy the caller's, and so
        # keep its run in memory, with all that it has read, for as long as the task lasts.
        self._context = contextvars.Context()

    @property
    def any_alive(self) -> bool:
        """Whether any task still runs, of this reconciler or of one before it."""
        return bool(self._alive)

    def ensure(
        self,
        run: Run,
        view: "ClusterView",
        name: str,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
    ) -> Task[Any]:
        check_name(name)
        check_call(fn, args)
        if not run.active:
            raise RuntimeError(f'cannot ensure the task "{name}": its context\'s run has ended')
        key, named = run.key, _named_by(run)
        uid, entry = self._uid(key), self.wanted.get(key, {}).get(name)
        if entry is not None and _is_outdated(entry, view):
            self._drop(key, name)
            entry = None
        if entry is None or entry.uid != uid or not entry.arguments.match(fn, args):
            if entry is not None and entry.uid == uid and name in named.names:
                raise ValueError(
                    f'this run has named the task "{name}" with another function or other '
                    "arguments; give each task a name of its own"
                )
            self._drop(key, name)
            entry = TaskEntry(
                key,
                Task(name),
                fn,
                Arguments(fn, args),
                view.client,
                view.cluster,
                uid,
                run.cleaning,
            )
            if not (named.object_gone or run.cancelled):
                self.wanted.setdefault(key, {})[name] = entry
                if self.intercept is None:
                    self._start(key, name)
                else:
                    self.intercept(entry.task, args)
        share_secrets(entry.secrets)
        named.names.add(name)
        named.unfinished |= not entry.task.done
        return entry.task

    def commit(self, run: Run) -> None:
        """Stop the key's tasks that this successful run did not name."""
        for name in self.wanted.get(run.key, {}).keys() - _named_by(run).names:
            self._drop(run.key, name)

    def forget(self, key: Hashable) -> None:
        for name in list(self.wanted.get(key, ())):
            self._drop(key, name)

    def object_gone(self, key: Hashable) -> None:
        """Stop a deleted object's tasks, and let a run that still has the object start no more."""
        self.forget(key)
        if (run := self._schedule.running.get(key)) is not None:
            _named_by(run).object_gone = True

    def begin_cleanup(self, run: Run) -> NamedTasks:
        """Stop the tasks that `reconcile` started, and raise `NotReady` until they have ended."""
        key, named = run.key, _named_by(run)
        for name, entry in list(self.wanted.get(key, {}).items()):
            if not entry.of_cleanup:
                self._drop(key, name)
        for name, other in self._alive.get(key, {}).items():
            if not other.entry.of_cleanup:
                other.pass_on = partial(self._schedule.add, key, Trigger.TASK)
                raise NotReady("StoppingTasks", f'the task "{name}" has yet to end')
        return named

    def runs(self, among: KeyFilter | None = None) -> list[TaskRun]:
        keys = self._alive if among is None else filter(among, self._alive)
        everyone = (run for key in keys for run in self._alive[key].values())
        return [run for run in everyone if run.schedule is self._schedule]

    def is_alive(self, key: Hashable) -> bool:
        return key in self._alive

    def stopping(self) -> list[TaskRun]:
        return [run for run in self.runs() if run.entry.state is TaskState.STOPPING]

    def describe(self, key: Hashable) -> list[str]:
        alive = self._alive.get(key, {})
        entries = [*(run.entry for run in alive.values()), *self.wanted.get(key, {}).values()]
        return [_describe(entry, alive.get(entry.task.name)) for entry in dict.fromkeys(entries)]

    def counts(self) -> Counts:
        entries = {entry for entries in self.wanted.values() for entry in entries.values()}
        states = Counter(entry.state for entry in entries.union(self._supervisor))
        return Counts({state: states[state] for state in TaskState}, self._errors)

    def follow(self, predecessor: "Tasks") -> None:
        self._alive = predecessor._alive

    def finished(self) -> list[TaskEntry]:
        return [
            entry
            for entries in self.wanted.values()
            for entry in entries.values()
            if entry.task.done
        ]

    def inherit(self, finished: list[TaskEntry]) -> None:
        for entry in finished:
            if entry.uid == self._uid(entry.key):
                self.wanted.setdefault(entry.key, {})[entry.task.name] = entry

    def halt(self) -> None:
        """Stop every task, and queue its key, so that a successor is asked to start it again."""
        if not self._halted:
            self._halted = True
            for key in self._stop(None):
                self._schedule.add_low_priority(key, Trigger.TASK)

    async def drain(self, timeout: float, among: KeyFilter | None) -> None:
        """Stop these keys' tasks. Those that take more than `timeout` may write nothing more."""
        self._stop(among)
        for entry in await self._supervisor.wait(
            *(r.entry for r in self.runs(among)), timeout=timeout
        ):
            self._run_of(entry).cancel()
        left = (run.entry for run in self.runs(among))
        for entry in await self._supervisor.wait(*left, timeout=CANCEL_GRACE_SECONDS):
            run = self._run_of(entry)
            Logger(**run.log_fields()).error("task does not stop", at=run.waits_at()[0])

    async def wait_until_ended(self) -> None:
        await self._supervisor.wait(*self._supervisor)

    def _uid(self, key: Hashable) -> str | None:
        entry = self.object_of(key) if self.object_of is not None else None
        return entry.uid if entry is not None else None

    def _run_of(self, entry: TaskEntry) -> TaskRun:
        return self._alive[entry.key][entry.task.name]

    def _stop(self, among: KeyFilter | None) -> set[Hashable]:
        keys = self.wanted if among is None else filter(among, self.wanted)
        entries = [entry for key in keys for entry in self.wanted[key].values() if not entry.over]
        for entry in entries:
            self._drop(entry.key, entry.task.name)
        return {entry.key for entry in entries}

    def _drop(self, key: Hashable, name: str) -> None:
        if (entry := _pop(self.wanted, key, name)) is not None and entry in self._supervisor:
            self._run_of(entry).stop()

    def _start(self, key: Hashable, name: str) -> None:
        schedule, entry = self._schedule, self.wanted.get(key, {}).get(name)
        if entry is None or entry.state is not TaskState.PENDING:
            return
        if self._halted or (schedule.accepts is not None and not schedule.accepts(key)):
            self._drop(key, name)
            if self._halted:
                schedule.add_low_priority(key, Trigger.TASK)
        elif (earlier := self._alive.get(key, {}).get(name)) is not None:
            earlier.pass_on = partial(self._start, key, name)
        else:
            entry.state = TaskState.RUNNING
            work = schedule.runtime.pacer.run(lambda: attempts(run, self._count), self)
            task = self._supervisor.spawn(entry, work)
            run = TaskRun(schedule, key, task, monotonic(), entry=entry)
            self._alive.setdefault(key, {})[name] = run
            task.add_done_callback(lambda _: self._ended(run), context=self._context)

    def _count(self) -> None:
        self._errors += 1

    def _crashed(self, entry: TaskEntry, error: BaseException) -> None:
        if entry.state is not TaskState.STOPPING:
            Logger(**self._run_of(entry).log_fields()).failure("task ended unexpectedly", error)

    def _ended(self, run: TaskRun) -> None:
        entry, name = run.entry, run.entry.task.name
        _pop(self._alive, run.key, name)
        if self.wanted.get(run.key, {}).get(name) is entry:
            if not entry.over:  # It lost its shard, or something else cancelled it.
                _pop(self.wanted, run.key, name)
            self._schedule.add(run.key, Trigger.TASK)
        if run.pass_on is not None:
            run.pass_on()


def _is_outdated(entry: TaskEntry, view: "ClusterView") -> bool:
    """Whether the task must start afresh, because its cluster has been given another client.

    A task that has ended need not, if the new client leads to the same cluster.
    """
    if entry.client.raw.link is view.client.raw.link:
        return False
    return not entry.over or not entry.cluster.id.matches(view.cluster.id)


def _named_by(run: Run) -> NamedTasks:
    activity = run.record()
    if activity.tasks is None:
        activity.tasks = NamedTasks()
    return activity.tasks


def _pop(by_key: dict[Hashable, dict[str, Any]], key: Hashable, name: str) -> Any:
    found = by_key.get(key, {}).pop(name, None)
    if found is not None and not by_key[key]:
        del by_key[key]
    return found


def _describe(entry: TaskEntry, run: TaskRun | None) -> str:
    text = f"{entry.task.name}: {entry.state}"
    if run is not None and entry.state is TaskState.RUNNING:
        text += f" for {monotonic() - run.started:.1f} s"
    if run is not None and entry.state in (TaskState.RUNNING, TaskState.STOPPING):
        text += f", at {run.waits_at()[0]}"
    return text if entry.task.error is None else f"{text}; last error: {describe(entry.task.error)}"
