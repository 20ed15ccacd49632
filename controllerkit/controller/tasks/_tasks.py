"""The tasks of one reconciler: those that its keys want, and those whose code still runs.

Of the tasks with one key and name, at most one runs, even across a reconciler and its successor.
One that was told to stop counts as running until its code has ended.
"""

import contextvars
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from time import monotonic
from typing import Any

from controllerkit._log import Logger
from controllerkit._tasks import Supervisor
from controllerkit._text import describe
from controllerkit.client import Client
from controllerkit.controller._run import CANCEL_GRACE_SECONDS, KeyFilter, Run, Schedule, Trigger
from controllerkit.controller.dependencies._activity import NamedTasks
from controllerkit.controller.tasks._arguments import Arguments, check_call, check_name
from controllerkit.controller.tasks._job import Counts, Job, TaskRun, TaskState, attempts
from controllerkit.controller.tasks._task import Task
from controllerkit.errors import NotReady
from controllerkit.watch import Entry


class Tasks:
    """A controller sets `object_of`, which needs its cache.

    A rehearsal sets `stand_in`, which is then given each new task and its arguments, and none runs.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.wanted: dict[Hashable, dict[str, Job]] = {}
        self.object_of: Callable[[Any], Entry | None] | None = None
        self.stand_in: Callable[[Task[Any], tuple[Any, ...]], None] | None = None
        self._schedule = schedule
        self._alive: dict[Hashable, dict[str, TaskRun]] = {}  # Shared with a predecessor.
        self._supervisor: Supervisor[Job] = Supervisor(self._crashed)
        self._halted = False
        self._errors = 0
        # For callbacks. A caller's context would keep its run alive, with all that it has read.
        self._context = contextvars.Context()

    @property
    def any_alive(self) -> bool:
        """Whether any task still runs, of this reconciler or of one before it."""
        return bool(self._alive)

    def ensure(
        self, run: Run, client: Client, name: str, fn: Callable[..., Any], args: tuple[Any, ...]
    ) -> Task[Any]:
        check_name(name)
        check_call(fn, args)
        if not run.active:
            raise RuntimeError(f'cannot ensure the task "{name}": its context\'s run has ended')
        key, named = run.key, _named_by(run)
        uid, job = self._uid(key), self.wanted.get(key, {}).get(name)
        if job is not None and _is_outdated(job, client):
            self._drop(key, name)
            job = None
        if job is None or job.uid != uid or not job.arguments.match(args):
            if job is not None and job.uid == uid and name in named.names:
                raise ValueError(f'this run has named the task "{name}" with other arguments')
            self._drop(key, name)
            job = Job(key, Task(name), fn, Arguments(args), client, uid, run.cleaning)
            if not (named.object_gone or run.cancelled):
                self.wanted.setdefault(key, {})[name] = job
                if self.stand_in is None:
                    self._start(key, name)
                else:
                    self.stand_in(job.task, args)
        named.names.add(name)
        named.unfinished |= not job.task.done
        return job.task

    def commit(self, run: Run) -> None:
        """Stop the key's tasks that this successful run did not name."""
        for name in self.wanted.get(run.key, {}).keys() - _named_by(run).names:
            self._drop(run.key, name)

    def forget(self, key: Hashable) -> None:
        for name in list(self.wanted.get(key, ())):
            self._drop(key, name)

    def object_gone(self, key: Hashable) -> None:
        """A run under way has read the object, and must start nothing more for it."""
        self.forget(key)
        if (run := self._schedule.running.get(key)) is not None:
            _named_by(run).object_gone = True

    def begin_cleanup(self, run: Run) -> NamedTasks:
        """Stop the tasks of the object's life, and raise `NotReady` until they have ended."""
        key, named = run.key, _named_by(run)
        for name, job in list(self.wanted.get(key, {}).items()):
            if not job.of_cleanup:
                self._drop(key, name)
        for name, other in self._alive.get(key, {}).items():
            if not other.job.of_cleanup:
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
        return [run for run in self.runs() if run.job.state is TaskState.STOPPING]

    def describe(self, key: Hashable) -> list[str]:
        alive = self._alive.get(key, {})
        jobs = [*(run.job for run in alive.values()), *self.wanted.get(key, {}).values()]
        return [_describe(job, alive.get(job.task.name)) for job in dict.fromkeys(jobs)]

    def counts(self) -> Counts:
        jobs = {job for jobs in self.wanted.values() for job in jobs.values()}
        states = Counter(job.state for job in jobs.union(self._supervisor))
        return Counts({state: states[state] for state in TaskState}, self._errors)

    def follow(self, predecessor: "Tasks") -> None:
        self._alive = predecessor._alive

    def finished(self) -> list[Job]:
        return [job for jobs in self.wanted.values() for job in jobs.values() if job.task.done]

    def inherit(self, finished: list[Job]) -> None:
        for job in finished:
            if job.uid == self._uid(job.key):
                self.wanted.setdefault(job.key, {})[job.task.name] = job

    def halt(self) -> None:
        """Stop every task, and queue its key, so that a successor is asked to start it again."""
        if not self._halted:
            self._halted = True
            for key in self._stop(None):
                self._schedule.add_low_priority(key, Trigger.TASK)

    async def drain(self, timeout: float, among: KeyFilter | None) -> None:
        """Stop these keys' tasks. Those that take more than `timeout` may write nothing more."""
        self._stop(among)
        for job in await self._supervisor.wait(*(r.job for r in self.runs(among)), timeout=timeout):
            self._run_of(job).cancel()
        left = (run.job for run in self.runs(among))
        for job in await self._supervisor.wait(*left, timeout=CANCEL_GRACE_SECONDS):
            run = self._run_of(job)
            Logger(**run.log_fields()).error("task does not stop", at=run.waits_at()[0])

    async def wait_until_ended(self) -> None:
        await self._supervisor.wait(*self._supervisor)

    def _uid(self, key: Hashable) -> str | None:
        entry = self.object_of(key) if self.object_of is not None else None
        return entry.uid if entry is not None else None

    def _run_of(self, job: Job) -> TaskRun:
        return self._alive[job.key][job.task.name]

    def _stop(self, among: KeyFilter | None) -> set[Hashable]:
        keys = self.wanted if among is None else filter(among, self.wanted)
        jobs = [job for key in keys for job in self.wanted[key].values() if not job.over]
        for job in jobs:
            self._drop(job.key, job.task.name)
        return {job.key for job in jobs}

    def _drop(self, key: Hashable, name: str) -> None:
        if (job := _pop(self.wanted, key, name)) is not None and job in self._supervisor:
            self._run_of(job).stop()

    def _start(self, key: Hashable, name: str) -> None:
        schedule, job = self._schedule, self.wanted.get(key, {}).get(name)
        if job is None or job.state is not TaskState.PENDING:
            return
        if self._halted or (schedule.accepts is not None and not schedule.accepts(key)):
            self._drop(key, name)
            if self._halted:
                schedule.add_low_priority(key, Trigger.TASK)
        elif (earlier := self._alive.get(key, {}).get(name)) is not None:
            earlier.pass_on = partial(self._start, key, name)
        else:
            job.state = TaskState.RUNNING
            work = schedule.runtime.pacer.run(lambda: attempts(run, self._count), self)
            task = self._supervisor.spawn(job, work)
            run = TaskRun(schedule, key, task, monotonic(), job=job)
            self._alive.setdefault(key, {})[name] = run
            task.add_done_callback(lambda _: self._ended(run), context=self._context)

    def _count(self) -> None:
        self._errors += 1

    def _crashed(self, job: Job, error: BaseException) -> None:
        if job.state is not TaskState.STOPPING:
            Logger(**self._run_of(job).log_fields()).failure("task ended unexpectedly", error)

    def _ended(self, run: TaskRun) -> None:
        job, name = run.job, run.job.task.name
        _pop(self._alive, run.key, name)
        if self.wanted.get(run.key, {}).get(name) is job:
            if not job.over:  # It lost its shard, or something else cancelled it.
                _pop(self.wanted, run.key, name)
            self._schedule.add(run.key, Trigger.TASK)
        if run.pass_on is not None:
            run.pass_on()


def _is_outdated(job: Job, client: Client) -> bool:
    """Whether its cluster has another client now. What is over stands, if on the same server."""
    if job.client.raw.link is client.raw.link:
        return False
    return not job.over or job.client.server != client.server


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


def _describe(job: Job, run: TaskRun | None) -> str:
    text = f"{job.task.name}: {job.state}"
    if run is not None and job.state is TaskState.RUNNING:
        text += f" for {monotonic() - run.started:.1f} s"
    if run is not None and job.state in (TaskState.RUNNING, TaskState.STOPPING):
        text += f", at {run.waits_at()[0]}"
    return text if job.task.error is None else f"{text}; last error: {describe(job.task.error)}"
