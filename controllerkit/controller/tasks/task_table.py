"""The tasks of one reconciler: those that its keys want, and those whose code still runs.

Of the tasks with one key and name, at most one runs, even across a reconciler and its successor.
One that was told to stop counts as running until its code has ended.
"""

import contextvars
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from controllerkit._log import Logger
from controllerkit._masking import share_secrets
from controllerkit._tasks import Supervisor
from controllerkit._text import describe
from controllerkit.controller.loop.activity import NamedTasks
from controllerkit.controller.loop.key_table import KeyTable
from controllerkit.controller.loop.run import CANCEL_GRACE_SECONDS, KeyFilter, Run, Trigger
from controllerkit.controller.tasks.attempts import Counts, TaskEntry, TaskRun, TaskState, attempts
from controllerkit.controller.tasks.task import Task
from controllerkit.controller.tasks.task_identity import Arguments, check_call, check_name
from controllerkit.errors import NotReady

if TYPE_CHECKING:
    from controllerkit.controller.context.cluster_view import ClusterView


class Tasks:
    def __init__(self, keys: KeyTable) -> None:
        self._keys = keys
        self._alive = keys.under_way.tasks
        self._supervisor: Supervisor[TaskEntry] = Supervisor(self._crashed)
        self._halted = False
        self._errors = 0
        # Done-callbacks get this empty context. By default they would copy the caller's, and so
        # keep its run in memory, with all that it has read, for as long as the task lasts.
        self._context = contextvars.Context()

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
        key, named = run.key, run.named_tasks()
        uid, entry = self._keys.uid_of(key), self._wanted(key).get(name)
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
                self._want(entry)
                if (instead := self._keys.runtime.instead_of_task) is None:
                    self._start(key, name)
                else:
                    instead(entry.task, args)
        share_secrets(entry.secrets)
        named.names.add(name)
        named.unfinished |= not entry.task.done
        return entry.task

    def object_gone(self, key: Hashable) -> None:
        """Stop a deleted object's tasks, and let a run that still has the object start no more."""
        self._keys.drop_tasks(key)
        if (run := self._keys.running.get(key)) is not None:
            run.named_tasks().object_gone = True

    def begin_cleanup(self, run: Run) -> NamedTasks:
        """Stop the tasks that `reconcile` started, and raise `NotReady` until they have ended."""
        key, named = run.key, run.named_tasks()
        for name, entry in list(self._wanted(key).items()):
            if not entry.of_cleanup:
                self._drop(key, name)
        for name, other in self._alive.get(key, {}).items():
            if not other.entry.of_cleanup:
                other.pass_on = partial(self._keys.add, key, Trigger.TASK)
                raise NotReady("StoppingTasks", f'the task "{name}" has yet to end')
        return named

    def runs(self, among: KeyFilter | None = None) -> list[TaskRun]:
        keys = self._alive if among is None else filter(among, self._alive)
        everyone = (run for key in keys for run in self._alive[key].values())
        return [run for run in everyone if run.keys is self._keys]

    def stopping(self) -> list[TaskRun]:
        return [run for run in self.runs() if run.entry.state is TaskState.STOPPING]

    def describe(self, key: Hashable) -> list[str]:
        alive = self._alive.get(key, {})
        entries = [*(run.entry for run in alive.values()), *self._wanted(key).values()]
        return [_describe(entry, alive.get(entry.task.name)) for entry in dict.fromkeys(entries)]

    def counts(self) -> Counts:
        entries = set(self._all_wanted())
        states = Counter(entry.state for entry in entries.union(self._supervisor))
        return Counts({state: states[state] for state in TaskState}, self._errors)

    def finished(self) -> list[TaskEntry]:
        return [entry for entry in self._all_wanted() if entry.task.done]

    def inherit(self, finished: list[TaskEntry]) -> None:
        for entry in finished:
            if entry.uid == self._keys.uid_of(entry.key):
                self._want(entry)

    def halt(self) -> None:
        """Stop every task, and queue its key, so that a successor is asked to start it again."""
        if not self._halted:
            self._halted = True
            for key in self._stop(None):
                self._keys.add_low_priority(key, Trigger.TASK)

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

    async def wait_until_ended(self, among: KeyFilter | None) -> None:
        await self._supervisor.wait(*(run.entry for run in self.runs(among)))

    def _wanted(self, key: Hashable) -> dict[str, TaskEntry]:
        return self._keys.peek(key).tasks or {}

    def _all_wanted(self) -> Iterator[TaskEntry]:
        return (e for _, state in self._keys.states() if state.tasks for e in state.tasks.values())

    def _want(self, entry: TaskEntry) -> None:
        state = self._keys.state(entry.key)
        state.tasks = state.tasks or {}
        state.tasks[entry.task.name] = entry

    def _run_of(self, entry: TaskEntry) -> TaskRun:
        assert entry.run is not None
        return entry.run

    def _stop(self, among: KeyFilter | None) -> set[Hashable]:
        entries = [e for e in self._all_wanted() if not e.over and (among is None or among(e.key))]
        for entry in entries:
            self._drop(entry.key, entry.task.name)
        return {entry.key for entry in entries}

    def _drop(self, key: Hashable, name: str) -> None:
        self._keys.drop_tasks(key, (name,))

    def _start(self, key: Hashable, name: str) -> None:
        keys, entry = self._keys, self._wanted(key).get(name)
        if entry is None or entry.state is not TaskState.PENDING:
            return
        if self._halted or not keys.is_ours(key):
            self._drop(key, name)
            if self._halted:
                keys.add_low_priority(key, Trigger.TASK)
        elif (earlier := self._alive.get(key, {}).get(name)) is not None:
            earlier.pass_on = partial(self._start, key, name)
        else:
            entry.state = TaskState.RUNNING
            work = keys.runtime.pacer.run(lambda: attempts(run, self._count), self)
            task = self._supervisor.spawn(entry, work)
            run = entry.run = TaskRun(keys, key, task, monotonic(), entry=entry)
            self._alive.setdefault(key, {})[name] = run
            task.add_done_callback(lambda _: self._ended(run), context=self._context)

    def _count(self) -> None:
        self._errors += 1

    def _crashed(self, entry: TaskEntry, error: BaseException) -> None:
        if entry.state is not TaskState.STOPPING:
            Logger(**self._run_of(entry).log_fields()).failure("task ended unexpectedly", error)

    def _ended(self, run: TaskRun) -> None:
        entry, name = run.entry, run.entry.task.name
        entry.run = None
        del self._alive[run.key][name]
        if not self._alive[run.key]:
            del self._alive[run.key]
        if self._wanted(run.key).get(name) is entry:
            if not entry.over:  # It lost its shard, or something else cancelled it.
                self._drop(run.key, name)
            self._keys.add(run.key, Trigger.TASK)
        if run.pass_on is not None:
            run.pass_on()


def _is_outdated(entry: TaskEntry, view: "ClusterView") -> bool:
    """Whether the task must start afresh, because its cluster has been given another client.

    A task that has ended need not, if the new client leads to the same cluster.
    """
    if entry.client.raw.session is view.client.raw.session:
        return False
    return not entry.over or not entry.cluster.id.matches(view.cluster.id)


def _describe(entry: TaskEntry, run: TaskRun | None) -> str:
    text = f"{entry.task.name}: {entry.state}"
    if run is not None and entry.state is TaskState.RUNNING:
        text += f" for {monotonic() - run.started:.1f} s"
    if run is not None and entry.state in (TaskState.RUNNING, TaskState.STOPPING):
        text += f", at {run.waits_at()[0]}"
    return text if entry.task.error is None else f"{text}; last error: {describe(entry.task.error)}"
