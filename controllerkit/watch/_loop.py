"""The one list-and-watch loop, which feeds caches, streams, waits and the inventory.

It never gives up and never spins. Lists are consistent reads, so a sink never goes back in time
unless the server itself did, and then the sink is told. `running` means that the sink holds the
whole kind and that a watch is open.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable
from enum import StrEnum
from typing import Protocol, TypeAlias

import msgspec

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
from controllerkit.watch._source import Source

PAGE_SIZE = 500
_STABLE_SECONDS = 5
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
    """What the loop feeds. It awaits each call, so a slow sink slows the reading."""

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


class _Versioned(msgspec.Struct):
    version: str = msgspec.field(default="", name="resourceVersion")


_decode_version = msgspec.json.Decoder(_Versioned).decode


def version_number(version: str | None) -> int:
    """A resourceVersion as a number, or 0 where an aggregated API uses other text."""
    return int(version) if version and version.isdecimal() else 0


def state_after(error: Error) -> State:
    """The state in which this error leaves a kind."""
    if isinstance(error, KindNotServed | NotFound):
        return State.WAITING_FOR_KIND
    return State.FORBIDDEN if isinstance(error, Forbidden) else State.DISCONNECTED


class Follower:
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
        self._target = 0
        self._failures = 0
        self._relist = False
        self._interrupt: asyncio.Timeout | None = None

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
            except (ApiError, ConfigError, DecodeError, KindNotServed, Unreachable) as error:
                await self._recover(error)
                step = self._resolve

    def relist(self) -> None:
        """Begin a new list as soon as the step in hand allows. An open watch is dropped."""
        self._relist = True
        if self._interrupt is not None and not self._interrupt.expired():
            self._interrupt.reschedule(0)

    async def _resolve(self) -> _Step:
        self._resource = await self._source.resolve(refresh=self.state is State.WAITING_FOR_KIND)
        return self._list if self.version is None else self._verify

    async def _list(self) -> _Step:
        options = ListOptions(limit=PAGE_SIZE)
        await self._sink.begin_list(self._resource, rewound=self._rewound)
        while True:
            items, version, token = await self._source.page(options)
            await self._sink.add_page(items)
            del items  # They pin the page's bytes, which would overlap with the next page's.
            if not token:
                break
            options = options.replace(continue_token=token)
        await self._sink.end_list(version)
        self.version, self._rewound = version, False
        return self._watch

    async def _watch(self) -> _Step:
        longest = self._source.watch_seconds
        seconds = longest and max(1, round(longest * random.uniform(0.8, 1)))
        opened = asyncio.get_running_loop().time()
        await self._follow(seconds, until=0)
        # A healthy watch gets a bookmark before its end. One from the future gets nothing.
        return self._verify if self.heard_at - opened < 1 and (seconds or 0) > 10 else self._watch

    async def _verify(self) -> _Step:
        """After etcd is restored, a watch from our version would stay silent for ever."""
        self._target = version_number(
            (await self._source.page(ListOptions(limit=1))).resource_version
        )
        if 0 < self._target < version_number(self.version):
            self._log.warning("the server went back in time; listing again")
            self.version, self._rewound = None, True
            return self._list
        return self._catch_up

    async def _catch_up(self) -> _Step:
        """A quiet kind never reaches the target, so a short watch with no news proves the same."""
        if self._source.watch_seconds is None or 0 < self._target <= version_number(self.version):
            return self._watch
        changed = await self._follow(1, until=self._target or float("inf"))
        return self._catch_up if changed and self._target else self._watch

    async def _follow(self, seconds: int | None, until: float) -> bool:
        """Run one watch, which counts as `running` from version `until`. True if it had news."""
        assert self.version is not None
        now = asyncio.get_running_loop().time
        opened, changed = now(), False
        try:
            async with (
                asyncio.timeout(None) as self._interrupt,
                self._source.watch(self.version, seconds) as batches,
            ):
                self.heard_at = now()
                if not until:
                    self._enter(State.RUNNING)
                async for batch in batches:
                    self.heard_at = now()
                    changed |= await self._deliver(batch)
                    if until and version_number(self.version) >= until:
                        self._enter(State.RUNNING)
        except TimeoutError:
            if not self._relist:
                raise
            return changed
        finally:
            self._interrupt = None
            if now() - opened > _STABLE_SECONDS or (changed and until):
                self._failures = 0
        if now() - opened < (seconds or 1) * 0.9:
            raise Unreachable("the watch ended early")
        return changed

    async def _deliver(self, batch: list[RawEvent]) -> bool:
        if not batch:
            return False
        try:
            version = _decode_version(batch[-1].object["metadata"]).version or self.version
        except (KeyError, msgspec.DecodeError):
            raise DecodeError("a watch event has no valid metadata") from None
        assert version is not None
        events = [event for event in batch if event.type != "BOOKMARK"]
        await self._sink.add_events(events, version)
        self.version = version
        return bool(events)

    async def _recover(self, error: Error) -> None:
        state = state_after(error)
        expired = isinstance(error, ApiError) and error.status == 410
        # An event that cannot be read would come again on each resume; a list steps over it.
        if expired or state is State.WAITING_FOR_KIND or isinstance(error, DecodeError):
            self.version = None
        self._failures += 1
        self._enter(state, error)
        # One failure is routine. After it the lines thin out: at 2, 16, 128 and every 128 more.
        if self._failures in (2, 16) or self._failures % 128 == 0:
            self._log.warning("cannot watch; still trying", state=str(state), reason=str(error))
        pause = min(0.05 * 2 ** min(self._failures, 10), _LONGEST_PAUSE[state])
        asked = error.retry_after if isinstance(error, ApiError) else None
        await asyncio.sleep(pause * random.uniform(0.5, 1) + min(asked or 0, 60))

    def _enter(self, state: State, error: Error | None = None) -> None:
        if state is self.state and error is None:
            return
        self.state, self.error = state, error
        self._sink.state_changed(state, error)
