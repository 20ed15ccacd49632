"""Reading a container's log. A follow ends when the container does, and not when its stream does.

Kubelets and gateways end streams of running containers, often cleanly. A follow therefore always
asks for timestamps, and asks again from just before the last one. The server takes only whole
seconds, and lines may share a timestamp, so those that come again are recognized and dropped.
"""

import asyncio
import functools
import math
import re
import time
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from datetime import UTC, datetime, timedelta
from typing import Any, Literal
from urllib.parse import urlencode

import msgspec

from controllerkit._backoff import Backoff
from controllerkit._checks import check_positive
from controllerkit._text import printable
from controllerkit.client import limits
from controllerkit.client.api_resource import path_of
from controllerkit.client.http import Request
from controllerkit.client.pods import ACCEPT, PODS, container_query, key_of, refused
from controllerkit.client.raw import RawClient
from controllerkit.errors import ApiError, DecodeError, Forbidden, Unreachable
from controllerkit.objects import ObjectMeta, Struct

Since = datetime | timedelta | float | None
_Time = tuple[int, int]  # Seconds and nanoseconds.
_State = Literal["running", "ended", "restarted", "gone", "unknown"]

_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d) ")
# Standard output and standard error are stamped apart, so their lines are not quite in order.
_OVERLAP_SECONDS = 1
_HEALTHY_SECONDS = 1
_BACKOFF = Backoff(0.05, 2.0)


async def read_log(
    raw: RawClient,
    pod: Any,
    container: str | None,
    follow: bool,
    tail: int | None,
    since: Since,
    timestamps: bool,
) -> AsyncGenerator[str, None]:
    """The implementation of `Client.logs`."""
    log = _Log(raw, pod, container, tail, since, timestamps)
    async with aclosing(log.follow() if follow else log.read()) as lines:
        async for line in lines:
            yield line.removesuffix(b"\r").decode(errors="replace")


class _Position:
    """How far a log has been read."""

    def __init__(self, start: _Time | None, from_the_top: bool) -> None:
        self._start, self._from_the_top = start, from_the_top
        self._recent: dict[int, Counter[int]] = {}
        self._expected: Counter[int] = Counter()
        self.count = 0

    def rewind(self) -> int | None:
        """Expect the recent lines again, and return the second from which to ask for them."""
        self._expected = sum(self._recent.values(), Counter())
        return max(self._recent) - _OVERLAP_SECONDS if self._recent else None

    def forget_start(self) -> None:
        self._start, self._from_the_top = None, True

    def is_new(self, when: _Time, line: bytes) -> bool:
        if self._expected.get(identity := hash(line)):
            self._expected[identity] -= 1
            if not self._expected[identity]:
                del self._expected[identity]
            return False
        if self._start is None:
            self._start = None if self._from_the_top else when
        elif when < self._start or (when == self._start and self._expected):
            return False  # It lies before the first line that was asked for.
        if (second := when[0]) not in self._recent:
            oldest = second - _OVERLAP_SECONDS
            self._recent = {at: seen for at, seen in self._recent.items() if at >= oldest}
            self._recent[second] = Counter()
        self._recent[second][identity] += 1
        self.count += 1
        return True


class _Log:
    """One call of `logs`."""

    def __init__(
        self,
        raw: RawClient,
        pod: Any,
        container: str | None,
        tail: int | None,
        since: Since,
        timestamps: bool,
    ) -> None:
        self._raw, self._key, self._container = raw, key_of(raw, pod), container
        self._doing = f'read the log of the Pod "{self._key}"'
        self._query = container_query(container)
        if tail is not None and (isinstance(tail, bool) or not isinstance(tail, int) or tail < 0):
            raise ValueError(f"tail must be a number of lines, or None for all, not {tail!r}")
        self._tail, self._since, self._timestamps = tail, _checked(since), timestamps
        self._began = time.monotonic()
        start = None
        if isinstance(since, datetime):
            start = (int(since.replace(microsecond=0).timestamp()), since.microsecond * 1000)
        self._position = _Position(start, from_the_top=tail is None and since is None)
        self._stamped = timestamps or start is not None
        self._unfinished = b""  # A last line without its end, which a further stream will complete.
        self._answered_at, self._has_unstamped = 0.0, False
        self._instance: tuple[str | None, int] | None = None  # The Pod's UID and the restart count.
        self._may_get_pod = True

    async def read(self, **query: str) -> AsyncGenerator[bytes, None]:
        async with aclosing(self._stream(query)) as lines:
            async for line in lines:
                yield line
        if self._unfinished and (last := self._take(self._unfinished)) is not None:
            yield last

    async def follow(self) -> AsyncGenerator[bytes, None]:
        self._stamped, connection = True, self._raw.session.connection
        await self._state()  # This learns which run of the container is followed.
        if self._tail == 0:
            await self._skip_to_the_end()
        healthy_at, pauses = time.monotonic(), iter(_BACKOFF)
        while True:
            opened, count, failure = time.monotonic(), self._position.count, None
            try:
                async with aclosing(self._stream({"follow": "true"})) as lines:
                    async for line in lines:
                        yield line
            except (Unreachable, ApiError) as error:
                if not self._answered_at or connection.closed:
                    raise
                failure = error
            has_news = self._position.count > count
            has_lasted = opened <= self._answered_at < time.monotonic() - _HEALTHY_SECONDS
            if has_news or has_lasted:
                healthy_at, pauses = time.monotonic(), iter(_BACKOFF)
            can_resume = bool(self._position.count) or not self._has_unstamped
            if failure is not None and not can_resume:
                raise failure
            state = await self._state()
            if not self._may_get_pod and failure is None and not (has_news or has_lasted):
                state = "ended"  # The kubelet ends the stream of such a container at once.
            if state not in ("running", "unknown"):
                break
            is_refused = isinstance(failure, ApiError) and failure.status in (401, 403)
            if is_refused or time.monotonic() - healthy_at > self._raw.session.timeout:
                raise failure or self._failed("its stream keeps ending while the container runs")
            if not can_resume:
                if not self._may_get_pod:
                    break
                raise self._failed("its stream ended early, and has no timestamps to go on from")
            await asyncio.sleep(next(pauses))

        # The stream may have ended before the container did.
        if can_resume and state != "gone":
            rest = self.read(previous="true") if state == "restarted" else self.read()
            with suppress(ApiError):  # The log has gone with its container.
                async with aclosing(rest) as lines:
                    async for line in lines:
                        yield line
                return
        if failure is not None:
            raise failure
        if self._unfinished and (last := self._take(self._unfinished)) is not None:
            yield last

    async def _skip_to_the_end(self) -> None:
        """Without the last lines, a second stream would not know where the first began."""
        self._tail = 1
        async for _ in self.read():
            pass
        if self._position.count:
            self._position.forget_start()
            async for _ in self.read():
                pass

    async def _stream(self, more: dict[str, str]) -> AsyncGenerator[bytes, None]:
        query = self._query | self._range() | more
        if self._stamped:
            query["timestamps"] = "true"
        reply = await self._raw.send(
            Request(
                "GET",
                f"{path_of(PODS, *self._key, 'log')}?{urlencode(query)}",
                ACCEPT,
                repeatable=True,
                stream=True,
                # The caller decides how long the log stays open, so it must not count towards the
                # client's limit of concurrent requests.
                long_running=True,
                silence=None if "follow" in query else self._raw.session.timeout,
            )
        )
        if reply.status >= 300:
            raise refused(self._doing, reply, "log", '"get"')
        self._answered_at, self._unfinished = time.monotonic(), b""
        try:
            while piece := await reply.stream.read():
                *lines, self._unfinished = (self._unfinished + piece).split(b"\n")
                for line in lines:
                    if (taken := self._take(line)) is not None:
                        yield taken
                self._check_length(self._unfinished)
        except Unreachable as error:
            raise self._failed(str(error)) from None
        finally:
            reply.close()
        self._tail = None  # If there was no line, all that come are wanted.

    def _range(self) -> dict[str, str]:
        if (second := self._position.rewind()) is not None:
            return {"sinceTime": _time_text(datetime.fromtimestamp(second, UTC))}
        query = {} if self._tail is None else {"tailLines": str(self._tail)}
        if isinstance(self._since, datetime):
            query["sinceTime"] = _time_text(self._since)
        elif self._since is not None:
            passed = time.monotonic() - self._began if self._answered_at else 0
            query["sinceSeconds"] = str(math.ceil(self._since + passed))
        return query

    def _take(self, line: bytes) -> bytes | None:
        """The line as the caller wants it, or `None` if it is not new."""
        self._check_length(line)
        if not self._stamped:
            return line
        if (stamp := _STAMP.match(line)) is None or (second := _second(stamp[1], stamp[3])) is None:
            self._has_unstamped = True
            return line
        if not self._position.is_new((second, int((stamp[2] or b"").ljust(9, b"0"))), line):
            return None
        return line if self._timestamps else line[stamp.end() :]

    async def _state(self) -> _State:
        """What has become of the run of the container that was seen first."""
        try:
            data = await self._raw.get(PODS, self._key) if self._may_get_pod else b""
        except (Unreachable, ApiError) as error:
            self._may_get_pod = not isinstance(error, Forbidden)
            return "unknown"
        if not data:
            return "gone" if data is None else "unknown"
        try:
            pod = _decode_pod(data)
        except msgspec.DecodeError:
            self._may_get_pod = False
            return "unknown"
        found = pod.status
        statuses = found.container_statuses
        if self._container is not None:
            every = (*statuses, *found.init_container_statuses, *found.ephemeral_container_statuses)
            statuses = [each for each in every if each.name == self._container]
        status = statuses[0] if statuses else _ContainerStatus()
        uid, restarts = self._instance = self._instance or (pod.metadata.uid, status.restart_count)
        if uid != pod.metadata.uid or status.restart_count > restarts + 1:
            return "gone"
        if status.restart_count > restarts:
            return "restarted"
        has_crashed = "waiting" in status.state and "terminated" in status.last_state
        is_over = "terminated" in status.state or found.phase in ("Succeeded", "Failed")
        return "ended" if is_over or has_crashed else "running"

    def _check_length(self, line: bytes) -> None:
        if len(line) > (limit := limits.MAX_LINE_BYTES):
            problem = f"a line is longer than the limit of {limit:,} bytes"
            raise DecodeError(printable(f"cannot {self._doing}: {problem}"))

    def _failed(self, cause: str) -> Unreachable:
        return Unreachable(printable(f"cannot {self._doing}: {cause}"))


class _ContainerStatus(Struct):
    name: str = ""
    restart_count: int = 0
    state: dict[str, Any] = {}
    last_state: dict[str, Any] = {}


class _PodStatus(Struct):
    phase: str = ""
    container_statuses: list[_ContainerStatus] = []
    init_container_statuses: list[_ContainerStatus] = []
    ephemeral_container_statuses: list[_ContainerStatus] = []


class _Pod(Struct):
    metadata: ObjectMeta = ObjectMeta()
    status: _PodStatus = _PodStatus()


_decode_pod = msgspec.json.Decoder(_Pod).decode


def _checked(since: Since) -> datetime | float | None:
    if isinstance(since, datetime):
        if since.utcoffset() is None:
            raise ValueError("since needs a time zone: use datetime.now(UTC)")
        return since
    seconds = since.total_seconds() if isinstance(since, timedelta) else since
    check_positive("since", seconds, optional=True)
    return seconds


def _time_text(when: datetime) -> str:
    return when.astimezone(UTC).replace(microsecond=0).isoformat().replace("+00:00", "Z")


@functools.lru_cache(maxsize=64)
def _second(clock: bytes, zone: bytes) -> int | None:
    try:
        return int(datetime.fromisoformat((clock + zone).decode()).timestamp())
    except ValueError:
        return None
