"""The reflector: the one list-and-watch loop, which feeds caches, streams, waits and the inventory.

It retries every failure for ever, with growing pauses. No list is older than the moment at which it
began, so a sink never goes back in time unless the server itself did, as after an etcd restore.
Then every sink of that server is told. A restored server may also have overtaken our version while
it was away, which nothing shows, so each kind is listed again some time after an outage.
`running` means that the sink holds the whole kind and that a watch is open.
"""

import asyncio
import math
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, suppress
from enum import StrEnum
from typing import Protocol, TypeAlias

from controllerkit._backoff import Backoff
from controllerkit._log import Logger
from controllerkit.client import ApiResource, History, Members, RawEvent, version_number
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
from controllerkit.watch.cache.entry import version_of
from controllerkit.watch.source import Source

_STABLE_SECONDS = 5  # A watch that lasts this long resets the backoff.
_SUSPICIOUS_SILENCE = 10  # After so many seconds without an event, check the server's version.
# The lists after an outage are spread over a time that grows with the number of watches.
_SOONEST_RECHECK, _SPREAD, _SPREAD_FOR_EACH, _LONGEST_SPREAD = 5, 10, 0.1, 300
# A gateway may cut or end every watch, so that alone leads to a list only so often.
_SECONDS_BETWEEN_DOUBTS = 600
_NEEDED_VERBS = ("list", "watch")
_Step: TypeAlias = "Callable[[], Awaitable[_Step]]"


class State(StrEnum):
    """What a kind or a controller is doing."""

    STARTING = "starting"
    RUNNING = "running"
    STANDBY = "standby"
    WAITING_FOR_KIND = "waiting-for-kind"
    FORBIDDEN = "forbidden"
    DISCONNECTED = "disconnected"
    UNWATCHABLE = "unwatchable"  # The server offers no list or no watch of the kind.


_LONGEST_PAUSE = {
    State.WAITING_FOR_KIND: 2.0,
    State.FORBIDDEN: 4.0,
    State.DISCONNECTED: 8.0,
    State.UNWATCHABLE: 60.0,
}


class Sink(Protocol):
    """What the loop feeds. It awaits each call to its end, so a slow sink slows the reading."""

    async def begin_list(self, resource: ApiResource | None, *, rewound: bool) -> None:
        """A full listing starts, and replaces any unfinished one.

        `rewound` means that the server went back in time, so that equal versions prove nothing.
        """

    async def add_page(self, items: list[Members]) -> None: ...

    async def restart_list(self) -> None:
        """Forget the items of the listing so far."""

    async def end_list(self, version: str) -> None:
        """The listing is complete: what it did not hold is gone."""

    async def add_events(self, events: list[RawEvent], version: str) -> None:
        """Changes up to `version`. A bookmark comes as no events and a new version."""

    def state_changed(self, state: State, error: Error | None) -> None: ...

    def went_back(self) -> None:
        """The server went back in time, so no version seen so far counts. A listing follows."""


class _Superseded(Exception):
    """The current step was cut short, because a relist is wanted."""


def _now() -> float:
    return asyncio.get_running_loop().time()


def state_after(error: Error) -> State:
    """The state in which this error leaves a kind."""
    if isinstance(error, KindNotServed | NotFound):
        return State.WAITING_FOR_KIND
    return State.FORBIDDEN if isinstance(error, Forbidden) else State.DISCONNECTED


class _Receiver:
    """Passes the items of one list to the sink, and checks that the server has not gone back."""

    def __init__(
        self,
        sink: Sink,
        check: Callable[[str], None],
        uninterrupted: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._sink, self._check, self._uninterrupted = sink, check, uninterrupted

    async def add(self, items: list[Members], version: str) -> None:
        self._check(version)
        with self._uninterrupted():
            await self._sink.add_page(items)

    async def restart(self) -> None:
        with self._uninterrupted():
            await self._sink.restart_list()


class Reflector:
    """Keeps `sink` equal to `source` while `run` runs. Set `version` to resume from there."""

    def __init__(self, source: Source, sink: Sink, name: str) -> None:
        self.version: str | None = None
        self.state = State.STARTING
        self.error: Error | None = None
        self.heard_at = 0.0  # The loop's time at the last sign of life from the server.
        self._source = source
        self._sink = sink
        self._log = Logger(kind=name)
        self._resource: ApiResource | None = None
        self._history = History()
        self._rewound = False
        self._rewinds = 0
        self._resumable = True  # Some aggregated APIs give their lists no version.
        self._reached = 0  # The latest version that the server is known to have had.
        self._target = 0  # The server's version at the last probe, for the watch to catch up with.
        self._failures = 0
        self._trusted_at = 0.0  # When the server last showed that it knows our version.
        self._relist = False
        self._grace = 0.0  # For how long the next list is safe from being cut short by `relist`.
        self._interrupt: tuple[asyncio.Timeout, float] | None = None
        self._suspect_from = math.inf  # From when a list is due, to see what no watch has shown.
        self._rechecked_at = -math.inf
        self._recheck: asyncio.TimerHandle | None = None

    async def run(self, after: Error | None = None) -> None:
        """Follow until cancelled. Errors that are not the server's or the network's end it.

        To go on from such an error, call this again with it as `after`.
        """
        if after is not None:
            self.version = None
            await self._recover(after)
        step: _Step = self._resolve
        try:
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
        finally:
            self._history.forget(self._rewind)
            self._cancel_recheck()

    def relist(self) -> None:
        """List again. This interrupts a watch, a request or a backoff, but no `Retry-After`."""
        self._relist = True
        if self._interrupt is not None:
            scope, not_before = self._interrupt
            if scope.when() is None:
                scope.reschedule(not_before)

    def witness(self, version: int) -> None:
        """Note a version that the server has had. If it is later found behind, it went back."""
        if version > self._reached and not self._rewound:
            self._reached = version
            self._history.witness(self._resource, version)

    def _rewind(self) -> None:
        self._rewound, self._reached, self._grace = True, 0, 0.0
        self._rewinds += 1
        self._sink.went_back()
        self.relist()
        if self.state is State.RUNNING:
            self._enter(State.DISCONNECTED, Unreachable("the server went back in time"))

    def _clock_check(self) -> Callable[[str], None]:
        """Return a check for the version of a consistent read that is about to be sent.

        That version must be at least as new as all that was seen so far, or the server went back.
        """
        reached, rewinds = max(self._reached, version_number(self.version)), self._rewinds

        def check(version: str) -> None:
            if rewinds == self._rewinds and 0 < version_number(version) < reached:
                self._history.went_back(self._resource)
            if rewinds != self._rewinds:
                raise _Superseded

        return check

    async def _resolve(self) -> _Step:
        async with self._unless_relisting():
            refresh = self.state is State.WAITING_FOR_KIND
            self._resource = await self._source.resolve(refresh=refresh)
        if (history := self._source.history) is not self._history:
            self._history.forget(self._rewind)
            self._history = history
        history.listen(self._resource, self._rewind)
        if self._rewound or not self._resumable:
            self.version = None
        return self._list if self.version is None else self._verify

    async def _list(self) -> _Step:
        check = self._clock_check()
        receiver = _Receiver(self._sink, check, self._uninterrupted)
        # Each interrupted list gives the next more time. Else frequent relists would let none end.
        safe_until = _now() + self._grace
        await self._sink.begin_list(self._resource, rewound=self._rewound)
        try:
            async with self._unless_relisting(safe_until):
                version = await self._source.list(receiver)
                self._suspect_from = math.inf
                self._cancel_recheck()
        except _Superseded:
            self._grace = max(1.0, self._grace * 2)
            raise
        check(version)
        self._rewound, self._grace, self._resumable = False, 0.0, version not in ("", "0")
        version = version if self._resumable else ""
        self.version, self._trusted_at = version, _now()
        self.witness(version_number(version))
        await self._sink.end_list(version)
        return self._watch

    async def _watch(self) -> _Step:
        longest, opened = self._source.watch_seconds, _now()
        seconds = longest and max(1, round(longest * random.uniform(0.8, 1)))
        await self._follow(seconds, until=0)
        if not self._resumable:
            return self._resolve  # Only a list shows what was deleted between two watches.
        # After a restore our version may be ahead of the server's. Such a watch stays open and
        # receives nothing, not even bookmarks. That looks like a quiet kind, so ask the server.
        if not seconds or _now() - self._trusted_at <= _SUSPICIOUS_SILENCE:
            return self._watch
        asked_at, version = self._history.last_probe
        ran_its_time = _now() - opened >= seconds * 0.9
        if ran_its_time and asked_at > opened and version >= version_number(self.version):
            return self._watch  # One probe serves all the quiet watches of a server.
        return self._verify

    async def _verify(self) -> _Step:
        """Ask for the server's version, to detect a restore and to learn how far we are behind."""
        check, history, asked_at = self._clock_check(), self._history, _now()
        history.last_probe, version = (asked_at, math.inf), ""
        try:
            async with self._unless_relisting():
                version = await self._source.probe()
        finally:
            if history.last_probe[0] == asked_at:
                history.last_probe = (asked_at, version_number(version))
        check(version)
        self._target, self._trusted_at = version_number(version), _now()
        return self._watch if self.state is State.RUNNING else self._catch_up

    async def _catch_up(self) -> _Step:
        """Watch until the target version is reached, and only then count as `running`.

        A quiet kind never reaches it, so a short watch without events counts as well.
        """
        # After many failures a watch must last before it counts, or the state would flicker.
        trusted = self._failures < 4 and 0 < self._target <= version_number(self.version)
        if trusted or self._source.watch_seconds is None:
            return self._watch
        changed = await self._follow(1, until=self._target or float("inf"))
        return self._catch_up if changed and self._target else self._watch

    async def _follow(self, seconds: int | None, until: float) -> bool:
        """Run one watch, and be `running` from version `until`. Returns whether events came."""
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
            # Servers and gateways do end watches early, so only the second in a row is a failure.
            self._failures = 1
            if self._resource is not None and "." in self._resource.gvk.group:
                # So ends the watch of a CRD that has changed, and with it maybe its defaults.
                self._suspect(self._rechecked_at + _SECONDS_BETWEEN_DOUBTS)
                self._plan_recheck()
        return changed

    async def _deliver(self, batch: list[RawEvent]) -> bool:
        changed = False
        if batch and not self._relist:
            version = (self._resumable and version_of(batch[-1].object)) or self.version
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
        verbs = (self._resource and self._resource.verbs) or _NEEDED_VERBS
        lacking = " and no ".join(verb for verb in _NEEDED_VERBS if verb not in verbs)
        if lacking and isinstance(error, ApiError) and state is not State.WAITING_FOR_KIND:
            message = f"{error}; the kind has no {lacking}, so it can never be watched"
            state, error = State.UNWATCHABLE, type(error)(message, error.status, error.reason)
        expired = isinstance(error, ApiError) and error.status == 410
        # An event that cannot be read would come again on each resume, so list instead.
        if expired or state is State.WAITING_FOR_KIND or isinstance(error, DecodeError):
            self.version = None
        self._failures += 1
        if isinstance(error, Unreachable) or (isinstance(error, ApiError) and error.status >= 500):
            if self.state is State.DISCONNECTED:  # The attempt to reconnect has failed too.
                self._suspect(_now())
            elif _now() - self.heard_at > _SUSPICIOUS_SILENCE:
                self._suspect(self._rechecked_at + _SECONDS_BETWEEN_DOUBTS)
        # A kind that has just been installed often fails once more, and must not wait longer then.
        longest = min(_LONGEST_PAUSE[state], _LONGEST_PAUSE.get(self.state, float("inf")))
        self._enter(state, error)
        # One failure is routine. Warn at the 2nd, the 16th, and then at every 128th.
        if self._failures in (2, 16) or self._failures % 128 == 0:
            self._log.warning("cannot watch; still trying", state=str(state), reason=str(error))
        if isinstance(error, ApiError) and error.retry_after:
            await asyncio.sleep(min(error.retry_after, 60))
        pause = Backoff(0.1, longest, jitter=0.5).delay(self._failures - 1)
        with suppress(_Superseded):
            async with self._unless_relisting():
                await asyncio.sleep(pause)

    def _suspect(self, not_before: float) -> None:
        """The sink may differ from the server in a way that no watch will show."""
        if (due := max(not_before, _now())) < self._suspect_from:
            self._suspect_from = due
            self._cancel_recheck()

    def _plan_recheck(self) -> None:
        if self._suspect_from < math.inf and self._recheck is None:
            spread = min(_SPREAD + _SPREAD_FOR_EACH * self._history.watches, _LONGEST_SPREAD)
            due = max(self._suspect_from, _now()) + _SOONEST_RECHECK + random.uniform(0, spread)
            self._recheck = asyncio.get_running_loop().call_at(due, self._recheck_now)

    def _recheck_now(self) -> None:
        self._recheck = None
        if self.state is State.RUNNING:  # Otherwise it is planned again once the server is back.
            self._rechecked_at = _now()
            self.relist()

    def _cancel_recheck(self) -> None:
        if self._recheck is not None:
            self._recheck.cancel()
            self._recheck = None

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

    @contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        """Within `_unless_relisting`, a block that runs to its end all the same."""
        assert self._interrupt is not None
        (scope, not_before), self._interrupt = self._interrupt, None
        scope.reschedule(None)
        try:
            yield
        finally:
            self._interrupt = (scope, not_before)
            if self._relist:
                scope.reschedule(not_before)

    def _enter(self, state: State, error: Error | None = None) -> None:
        if error is None and (state is self.state or self._rewound):
            return
        self.state, self.error = state, error
        if state is State.RUNNING:
            self._plan_recheck()
        self._sink.state_changed(state, error)
