"""What all the controllers of one manager share, and what outlasts each of them."""

from collections.abc import Callable, Hashable
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from controllerkit._bounded import BoundedDict
from controllerkit._rate import RateLimit
from controllerkit.controller.blocking.thread_pool import ThreadPool
from controllerkit.controller.loop.pacing import Pacer
from controllerkit.controller.rate import Rate
from controllerkit.queue import BusyGroup

if TYPE_CHECKING:
    from controllerkit.controller.loop.governor import Mark
    from controllerkit.controller.loop.run import Run
    from controllerkit.controller.tasks.attempts import TaskRun

_REMEMBERED_CONTROLLERS = 256
_MARKED_OBJECTS = 10_000


class Clock:
    """The time as `ctx.now()` and `Requeue(at=)` know it. Only tests move it."""

    def __init__(self) -> None:
        self._ahead = timedelta()
        self._held_at: datetime | None = None

    def now(self) -> datetime:
        return (self._held_at or datetime.now(UTC)) + self._ahead

    def advance(self, seconds: float) -> None:
        self._ahead += timedelta(seconds=seconds)

    def hold_at(self, moment: datetime) -> None:
        """From now on it shows `moment`, and only `advance` moves it."""
        self._held_at, self._ahead = check_moment("now", moment).astimezone(UTC), timedelta()


class UnderWay:
    """The code that runs for each key. A reconciler shares this with the one that it replaces."""

    def __init__(self) -> None:
        self.runs: dict[Hashable, Run] = {}
        self.groups: dict[Hashable, BusyGroup] = {}
        self.tasks: dict[Hashable, dict[str, TaskRun]] = {}


class Runtime:
    """`finished_tasks` has the done tasks of stopped runners, so a successor does not repeat them.

    `wrap` is put around each controller's callback, by a tool that shows or tests its runs.
    In a rehearsal no task runs, and `instead_of_task` is given each new one with its arguments.
    """

    def __init__(
        self,
        clock: Clock,
        wrap: Callable[[Any], Any],
        instead_of_task: Callable[[Any, tuple[Any, ...]], None] | None = None,
    ) -> None:
        self.clock = clock
        self.wrap = wrap
        self.instead_of_task = instead_of_task
        self.pacer = Pacer()
        self.threads = ThreadPool()
        self.finished_tasks: BoundedDict[Hashable, list[Any]] = BoundedDict(_REMEMBERED_CONTROLLERS)
        # For the governor: by object, what the keys that keep running have written to it.
        self.marks: BoundedDict[Hashable, dict[Hashable, Mark]] = BoundedDict(_MARKED_OBJECTS)
        self._under_way: WeakValueDictionary[Hashable, UnderWay] = WeakValueDictionary()
        self._limits: WeakValueDictionary[Hashable, RateLimit] = WeakValueDictionary()
        self._last_limits: BoundedDict[str, RateLimit] = BoundedDict(_REMEMBERED_CONTROLLERS)

    def rate_limit(self, name: str, rate: Rate) -> RateLimit:
        """One for a controller in all clusters. It is kept, so a restart brings no new burst."""
        limit = self._limits.setdefault((name, rate), RateLimit(rate.per_second, rate.burst))
        self._last_limits[name] = limit
        return limit

    def under_way(self, name: str, cluster: str | None) -> UnderWay:
        return self._under_way.setdefault((name, cluster), UnderWay())


def check_moment(name: str, moment: datetime) -> datetime:
    if not isinstance(moment, datetime):
        raise TypeError(f"{name} must be a datetime, not {type(moment).__name__}")
    if moment.utcoffset() is None:
        raise ValueError(f"{name} needs a time zone: start from ctx.now(), or give tzinfo=UTC")
    return moment
