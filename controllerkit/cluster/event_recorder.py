"""Kubernetes Events, written in the background. They never block or fail a reconcile.

A repeat raises the count of the first Event, at intervals that double up to five minutes.
Floods are held back as client-go does it: many messages with one reason become repeats of one
Event, and an object gets only so many new Events.
"""

import asyncio
import re
import secrets
import socket
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec

from controllerkit._backoff import Backoff
from controllerkit._bounded import BoundedDict
from controllerkit._json import timestamp
from controllerkit._log import log
from controllerkit._masking import mask
from controllerkit._rate import RateLimit
from controllerkit._tasks import Supervisor
from controllerkit.client import Client
from controllerkit.errors import AlreadyExists, ApiError, NotFound
from controllerkit.objects import GVK, Key, Kind, gvk_of, kind_of, metadata_of
from controllerkit.queue import WorkQueue

_EVENT = GVK("events.k8s.io", "v1", "Event")
_REMEMBERED = 4096
_NOTE_BYTES = 1024
_REASON_BYTES = 128
_FLUSH_SECONDS = 2
_SIMILAR = 10
_SIMILAR_SECONDS = 600
_COMBINED = "(combined from similar events): "
_BURST = 25
_REFILL_SECONDS = 300
_BETWEEN_REPEATS = Backoff(1, 300)


class _EventKey(NamedTuple):
    controller: str
    kind: Kind
    key: Key
    uid: str | None
    reason: str
    note: str
    warning: bool


class _Series(msgspec.Struct):
    name: str
    first: datetime
    last: datetime
    note: str = ""
    count: int = 0
    count_sent: int = 0
    writes: int = 0


class _Similar(msgspec.Struct):
    """The different messages that one object has lately had with one reason."""

    notes: tuple[int, ...] = ()
    last: float = 0


def _clip(text: str, size: int) -> str:
    return text.encode(errors="replace")[:size].decode(errors="ignore")


def _has_no_namespace(error: ApiError) -> bool:
    """Whether the Event's namespace is being deleted, or is gone."""
    return error.has_cause("NamespaceTerminating") or (
        isinstance(error, NotFound) and error.details.get("kind") == "namespaces"
    )


class EventRecorder:
    """Holds the last 4,096 distinct Events; under a flood the oldest are dropped unsent."""

    def __init__(self, client: Client, manager: str) -> None:
        self._client = client
        self._manager = manager
        self._series: BoundedDict[_EventKey, _Series] = BoundedDict(
            _REMEMBERED, lambda subject: self._due.pop(subject, None)
        )
        # These two go by a hash, which keeps no names or texts in memory.
        self._similar: BoundedDict[int, _Similar] = BoundedDict(_REMEMBERED)
        self._rate_limits: BoundedDict[int, RateLimit] = BoundedDict(_REMEMBERED)
        self._queue: WorkQueue[None] = WorkQueue()
        self._due: dict[_EventKey, float] = {}
        self._tasks: Supervisor[str] = Supervisor()
        self._closed = False
        self._failing = False

    def record(self, controller: str, obj: Any, reason: str, message: str, warning: bool) -> None:
        """Raises `TypeError` if `obj` is not an object of a kind."""
        kind = kind_of(obj)
        subject = _EventKey(
            controller,
            gvk_of(kind) or kind,
            Key.of(obj),
            metadata_of(obj).uid,
            _clip(mask(str(reason)), _REASON_BYTES) or "Unknown",
            _clip(mask(str(message)), _NOTE_BYTES),
            warning,
        )
        if self._closed:
            return
        now, note = datetime.now(UTC), subject.note
        if subject not in self._series and self._should_combine(subject):
            subject, note = subject._replace(note=_COMBINED), _clip(_COMBINED + note, _NOTE_BYTES)
        if (series := self._series.get(subject)) is None:
            if not self._is_allowed(subject):
                return
            stem = re.sub("[^a-z0-9]+", "-", subject.key.name.lower())[:200].strip("-") or "event"
            series = _Series(f"{stem}.{secrets.token_hex(8)}", now, now)
        self._series[subject] = series
        series.count += 1
        series.last, series.note = now, note
        self._schedule(subject, series)
        if not self._tasks:
            self._tasks.spawn("events", self._send_when_due())

    async def flush(self) -> None:
        """Send all that is held back, and wait for it."""
        if self._tasks:
            self._due = dict.fromkeys(self._due, 0)
            self._queue.add(None)
            await self._queue.drain()

    async def close(self, *, flush: bool = True) -> None:
        self._closed = True
        with suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_SECONDS if flush else 0):
                await self.flush()
        await self._tasks.close()
        self._queue.shutdown()

    def _should_combine(self, subject: _EventKey) -> bool:
        group, now = hash(subject._replace(note="")), asyncio.get_running_loop().time()
        similar = self._similar.get(group)
        if similar is None or now - similar.last > _SIMILAR_SECONDS:
            similar = _Similar()
        self._similar[group], similar.last = similar, now
        if len(similar.notes) < _SIMILAR and (note := hash(subject.note)) not in similar.notes:
            similar.notes += (note,)
        return len(similar.notes) == _SIMILAR

    def _is_allowed(self, subject: _EventKey) -> bool:
        """Limit an object's new Events. Warnings have their own limit, so others cannot use it."""
        group = hash(subject._replace(reason="", note=""))
        limit = self._rate_limits.get(group) or RateLimit(1 / _REFILL_SECONDS, _BURST)
        self._rate_limits[group] = limit
        return limit.take()

    def _schedule(self, subject: _EventKey, series: _Series) -> None:
        if subject not in self._due:
            delay = _BETWEEN_REPEATS.delay(series.writes - 1) if series.writes else 0
            self._due[subject] = asyncio.get_running_loop().time() + delay
            self._queue.add_after(None, delay)

    async def _send_when_due(self) -> None:
        now = asyncio.get_running_loop().time
        while True:
            await self._queue.get()
            for subject in [subject for subject, due in self._due.items() if due <= now()]:
                if self._due.pop(subject, None) is not None:
                    await self._try_send(subject, self._series[subject])
            if self._due:
                self._queue.add_after(None, min(self._due.values()) - now())
            self._queue.done(None)

    async def _try_send(self, subject: _EventKey, series: _Series) -> None:
        series.writes += 1
        try:
            await self._send(subject, series)
        except Exception as error:  # Whatever is wrong with one Event, later ones are sent.
            if isinstance(error, ApiError) and _has_no_namespace(error):
                return
            if not self._failing:
                log.warning("cannot record Events", error=str(error))
            self._failing = True
        else:
            self._failing = False

    async def _send(self, subject: _EventKey, series: _Series) -> None:
        key, count = Key(subject.key.namespace or "default", series.name), series.count
        last = timestamp(series.last, micro=True)
        repeats = {"series": {"count": count, "lastObservedTime": last}}
        if series.count_sent:
            with suppress(NotFound):  # Events expire, by default after an hour.
                await self._client.patch(_EVENT, key, repeats)
                series.count_sent = count
                return
        gvk = (await self._client.resolve(subject.kind)).gvk
        reporter = re.sub("[^A-Za-z0-9_.]+", "-", f"{self._manager}-{subject.controller}")
        event = {
            "apiVersion": _EVENT.api_version,
            "kind": _EVENT.kind,
            "metadata": key._asdict(),
            "eventTime": timestamp(series.first, micro=True),
            "reportingController": reporter[:63].strip("-_.") or "controllerkit",
            "reportingInstance": socket.gethostname()[:128],
            "action": "Reconcile",
            "reason": subject.reason,
            "note": series.note,
            "type": "Warning" if subject.warning else "Normal",
            "regarding": {
                "apiVersion": gvk.api_version,
                "kind": gvk.kind,
                "uid": subject.uid,
                **subject.key._asdict(),
            },
        }
        with suppress(AlreadyExists):  # An earlier attempt arrived, and its reply did not.
            await self._client.create(event | repeats if count > 1 else event)
        series.count_sent = count
