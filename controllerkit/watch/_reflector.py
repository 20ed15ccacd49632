"""The reflector: the one list-and-watch loop, which feeds caches, streams, waits and the inventory.

It never gives up and never spins. Lists are consistent reads, so a sink never goes back in time
unless the server itself did, and then the sink is told. `running` means that the sink holds the
whole kind and that a watch is open.
"""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from enum import StrEnum
from typing import Protocol, TypeAlias

from controllerkit._log import Logger
from controllerkit.client import ApiResource, Members, RawEvent
from controllerkit.errors import (
    ApiError,
    ConfigError,
    DecodeError,
    Error,
    Forbidden,
    KindNotServed,
    NotFound,
    Unreachable,
)
from controllerkit.objects import ListOptions
from controllerkit.watch._entry import version_of
from controllerkit.watch._source import Source

PAGE_SIZE = 500
_STABLE_SECONDS = 5
_SUSPICIOUS_SILENCE = 10
_Step: TypeAlias = "Callable[[], Awaitable[_Step]]"


class State(StrEnum):
    """What a kind or a controller is doing."""

    STARTING = "starting"
    RUNNING = "running"
    STANDBY = "standby"
    WAITING_FOR_KIND = "waiting-for-kind"
    FORBIDDEN = "forbidden"
    DISCONNECTED = "disconnected"


_LONGEST_PAUSE = {State.WAITING_FOR_KIND: 2.0, State.FORBIDDEN: 4.0, State.DISCONNECTED: 8.0}


class Sink(Protocol):
    """What the loop feeds. It awaits each call to its end, so a slow sink slows the reading."""

    async def begin_list(self, resource: ApiResource | None, *, rewound: bool) -> None:
        """A full listing starts, and replaces any unfinished one.

        `rewound` means that the server went back in time, so that equal versions prove nothing.
        """

    async def add_page(self, items: list[Members]) -> None: ...

    async def end_list(self, version: str) -> None:
        """The listing is complete: what it did not hold is gone."""

    async def add_events(self, events: list[RawEvent], version: str) -> None:
        """Changes up to `version`. A bookmark comes as no events and a new version."""

    def state_changed(self, state: State, error: Error | None) -> None: ...


class _Superseded(Exception):
    """The step in hand was cut short, because a relist is wanted."""


def _now() -> float:
    return asyncio.get_running_loop().time()


def version_number(version: str | None) -> int:
    """A resourceVersion as a number, or 0 where an aggregated API uses other text."""
    return int(version) if version and version.isdecimal() else 0


def state_after(error: Error) -> State:
    """The state in which this error leaves a kind."""
    if isinstance(error, KindNotServed | NotFound):
        return State.WAITING_FOR_KIND
    return State.FORBIDDEN if isinstance(error, Forbidden) else State.DISCONNECTED


class Reflector:
    """Keeps `sink` equal to `source` while `run` runs. With `version`, it resumes from there."""

    def __init__(self, source: Source, sink: Sink, name: str, version: str | None = None) -> None:
        self.version = version
        self.state = State.STARTING
        self.error: Error | None = None
        self.heard_at = 0.0  # The loop's time at the last sign of life from the server.
        self._source = source
        self._sink = sink
        self._log = Logger(kind=name)
        self._resource: ApiResource | None = None
        self._rewound = False
        self._reached = 0  # The latest version that the server is known to have had.
        self._target = 0
        self._failures = 0
        self._trusted_at = 0.0  # When the server last showed that it knows our version.
        self._relist = False
        self._grace = 0.0
        self._interrupt: tuple[asyncio.Timeout, float] | None = None

    async def run(self, after: Error | None = None) -> None:
        """Follow until cancelled. Errors that are not the server's or the network's end it.

        To go on from such an error, call this again with it as `after`.
        """
        if after is not None:
            self.version = None
            await self._recover(after)
        step: _Step = self._resolve
        while True:
            if self._relist:
                self._relist, self.version, step = False, None, self._resolve
            try:
                step = await step()
            except _Superseded:
                pass
            except (ApiError, ConfigError, DecodeError, KindNotServed, Unreachable) as error:
                await self._recover(error)
                step = self._resolve

    def relist(self) -> None:
        """Begin a new list. A watch, a request or a pause is cut short, but no `Retry-After`."""
        self._relist = True
        if self._interrupt is not None:
            scope, not_before = self._interrupt
            if scope.when() is None:
                scope.reschedule(not_before)

    def witness(self, version: int) -> None:
        """Note a version that the server has had. If it is later found behind, it went back."""
        self._reached = max(self._reached, version)

    async def _resolve(self) -> _Step:
        async with self._unless_relisting():
            refresh = self.state is State.WAITING_FOR_KIND
            self._resource = await self._source.resolve(refresh=refresh)
        return self._list if self.version is None else self._verify

    async def _list(self) -> _Step:
        options, reached = ListOptions(limit=PAGE_SIZE), self._reached
        # Each list that is cut short gives the next more time, or frequent relists would end none.
        safe_until = _now() + self._grace
        await self._sink.begin_list(self._resource, rewound=self._rewound)
        while True:
            try:
                async with self._unless_relisting(safe_until):
                    items, version, token = await self._source.page(options)
            except _Superseded:
                self._grace = max(1.0, self._grace * 2)
                raise
            if self._went_back(version, reached):
                return self._list
            await self._sink.add_page(items)
            del items  # They pin the page's bytes, which would overlap with the next page's.
            if not token:
                break
            options = options.replace(continue_token=token)
        await self._sink.end_list(version)
        self.version, self._rewound, self._grace, self._trusted_at = version, False, 0.0, _now()
        self.witness(version_number(version))
        return self._watch

    async def _watch(self) -> _Step:
        longest = self._source.watch_seconds
        await self._follow(longest and max(1, round(longest * random.uniform(0.8, 1))), until=0)
        # A healthy watch gets a bookmark before its end. One from the future gets nothing.
        silent = longest and _now() - self._trusted_at > _SUSPICIOUS_SILENCE
        return self._verify if silent else self._watch

    async def _verify(self) -> _Step:
        """After etcd is restored, a watch from our version would stay silent for ever."""
        reached = max(self._reached, version_number(self.version))
        async with self._unless_relisting():
            version = (await self._source.page(ListOptions(limit=1))).resource_version
        if self._went_back(version, reached):
            return self._list
        self._target, self._trusted_at = version_number(version), _now()
        return self._watch if self.state is State.RUNNING else self._catch_up

    async def _catch_up(self) -> _Step:
        """A quiet kind never reaches the target, so a short watch with no news proves the same."""
        # After many failures a watch must last before it counts, or the state would flicker.
        trusted = self._failures < 4 and 0 < self._target <= version_number(self.version)
        if trusted or self._source.watch_seconds is None:
            return self._watch
        changed = await self._follow(1, until=self._target or float("inf"))
        return self._catch_up if changed and self._target else self._watch

    async def _follow(self, seconds: int | None, until: float) -> bool:
        """Run one watch, which counts as `running` from version `until`. True if it had news."""
        assert self.version is not None
        opened, changed = _now(), False
        try:
            async with (
                self._unless_relisting(),
                self._source.watch(self.version, seconds) as batches,
            ):
                self.heard_at = _now()
                if not until:
                    self._enter(State.RUNNING)
                async for batch in batches:
                    self.heard_at = _now()
                    changed |= await self._deliver(batch)
                    if until and version_number(self.version) >= until:
                        self._enter(State.RUNNING)
        finally:
            if _now() - opened > _STABLE_SECONDS or (changed and until):
                self._failures = 0
        if _now() - opened >= (seconds or 1) * 0.9:
            self._failures = self._failures if until else 0
        elif until or self._failures:
            raise Unreachable("the watch ended early")
        else:
            # Servers and gateways do end watches. Only twice running is a fault.
            self._failures = 1
        return changed

    async def _deliver(self, batch: list[RawEvent]) -> bool:
        changed = False
        if batch and not self._relist:
            version = version_of(batch[-1].object) or self.version
            assert version is not None
            events = [event for event in batch if event.type != "BOOKMARK"]
            interrupt, self._interrupt = self._interrupt, None
            await self._sink.add_events(events, version)
            self._interrupt, self.version, self._trusted_at = interrupt, version, _now()
            self.witness(version_number(version))
            changed = bool(events)
        if self._relist:
            raise _Superseded
        return changed

    async def _recover(self, error: Error) -> None:
        state = state_after(error)
        expired = isinstance(error, ApiError) and error.status == 410
        # An event that cannot be read would come again on each resume; a list steps over it.
        if expired or state is State.WAITING_FOR_KIND or isinstance(error, DecodeError):
            self.version = None
        self._failures += 1
        # A kind that has just been installed often fails once more, and must not wait longer then.
        longest = min(_LONGEST_PAUSE[state], _LONGEST_PAUSE.get(self.state, float("inf")))
        self._enter(state, error)
        # One failure is routine. After it the lines thin out: at 2, 16, 128 and every 128 more.
        if self._failures in (2, 16) or self._failures % 128 == 0:
            self._log.warning("cannot watch; still trying", state=str(state), reason=str(error))
        if isinstance(error, ApiError) and error.retry_after:
            await asyncio.sleep(min(error.retry_after, 60))
        pause = min(0.05 * 2 ** min(self._failures, 10), longest)
        with suppress(_Superseded):
            async with self._unless_relisting():
                await asyncio.sleep(pause * random.uniform(0.5, 1))

    @asynccontextmanager
    async def _unless_relisting(self, not_before: float = 0) -> AsyncIterator[None]:
        """A block that `relist` cuts short with `_Superseded`."""
        scope = asyncio.timeout_at(not_before if self._relist else None)
        try:
            async with scope:
                self._interrupt = (scope, not_before)
                yield
        except TimeoutError:
            if scope.expired():
                raise _Superseded from None
            raise
        finally:
            self._interrupt = None

    def _went_back(self, listed: str, reached: int) -> bool:
        """A consistent list is at least as new as all that was `reached` before it was sent."""
        if not 0 < version_number(listed) < reached:
            return False
        self._log.warning("the server went back in time; listing again")
        self.version, self._rewound, self._reached = None, True, 0
        return True

    def _enter(self, state: State, error: Error | None = None) -> None:
        if state is self.state and error is None:
            return
        self.state, self.error = state, error
        self._sink.state_changed(state, error)
