"""Reads as they would be after the planned writes.

A watch is frozen: it shows those writes, and nothing that happens on the server meanwhile. So the
running operator cannot keep the plan from coming to rest.
"""

import asyncio
from contextlib import suppress

import msgspec

from controllerkit._json import Json
from controllerkit.client import version_number
from controllerkit.client.http import Reply
from controllerkit.objects import FieldSelector, Selector
from controllerkit.plan.calls import Address, Call, Refused, decode, encode, key_of, refusal, reply
from controllerkit.plan.definitions import is_planned_kind
from controllerkit.plan.overlay import Record
from controllerkit.plan.server import Server

# The server knows none of the made-up versions.
_OF_A_WATCH = ("watch", "allowWatchBookmarks", "sendInitialEvents", "timeoutSeconds")
_NOT_SENT = ("resourceVersion", "resourceVersionMatch", "continue", *_OF_A_WATCH)
_METADATA = {"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadata"}


class _Page(msgspec.Struct, rename="camel"):
    api_version: str = ""
    kind: str = ""
    metadata: Json = {}
    items: list[msgspec.Raw] | None = None


class Selection:
    """The objects that a list or a watch asks for, and the form in which it wants them."""

    def __init__(self, server: Server, call: Call) -> None:
        self._server = server
        self._call = call
        self._address = call.address
        self._labels = Selector.parse(call.query.get("labelSelector", ""))
        self._fields = FieldSelector.parse(call.query.get("fieldSelector", ""))

    def records(self) -> list[Record]:
        """Those that may be in it."""
        overlay, address = self._server.overlay, self._address
        names = (v for p, equal, v in self._fields.requirements if equal and p == "metadata.name")
        if address.key.namespace and (name := next(names, None)):
            return list(filter(None, [overlay.get(address.named(name))]))
        return overlay.among(address.collection, address.key.namespace)

    def shown(self, record: Record, data: bytes | None) -> bytes | None:
        """One state of the object as the caller gets it, if it is selected."""
        if data is None or self._address.key.namespace not in ("", record.address.key.namespace):
            return None
        if self._labels or self._fields:
            obj = decode(data)
            if not (
                self._labels.matches(obj["metadata"].get("labels")) and self._fields.matches(obj)
            ):
                return None
        return in_form(self._server, self._call, record, data)

    async def page(self, *, whole: bool = False) -> _Page:
        """One page, or the `whole` list. Planned objects come on the last."""
        call, overlay = self._call, self._server.overlay
        # A watch resumes from the version of the first page, so the token carries that along.
        version, _, token = call.query.get("continue", f"{overlay.version}.").partition(".")
        query = {k: v for k, v in call.query.items() if k not in _NOT_SENT}
        query |= {"continue": token} if token else {}
        if whole:
            query.pop("limit", None)
        page = _Page(self._address.api_version, "List")
        if not is_planned_kind(overlay, self._address):
            answer = await self._server.get(self._address.path, query, call.accept)
            if answer.status != 200:
                raise Refused(answer.status, answer.body)
            page = decode(answer.body, type=_Page)
        page.metadata["resourceVersion"], page.items = version, page.items or []
        if token := page.metadata.get("continue", ""):
            page.metadata["continue"] = f"{version}.{token}"
        if records := self.records():
            items = {key_of(item): item for item in page.items}
            for record in records:
                items.pop(record.address.key, None)
                if not token and (data := self.shown(record, record.now)):
                    items[record.address.key] = msgspec.Raw(data)
            page.items = [items[key] for key in sorted(items)]
        return page


def in_form(server: Server, call: Call, record: Record, data: bytes) -> bytes:
    """A planned object in the form that the caller has asked for."""
    if call.metadata_only:
        return encode(_METADATA | {"metadata": decode(data)["metadata"]})
    if call.address.version == record.address.version:
        return data
    note_other_version(server, call.address, record)
    return encode(decode(data) | {"apiVersion": call.address.api_version})


def note_other_version(server: Server, address: Address, record: Record) -> None:
    server.journal.add(
        "unknown",
        f"{address.collection} is written in {record.address.version} and used in "
        f"{address.version}, and a plan cannot convert an object that it has changed",
    )


async def get(server: Server, call: Call) -> Reply:
    address, record = call.address, server.overlay.get(call.address)
    if record is not None and record.now is None:
        raise refusal(404, "NotFound", address, "not found")
    if record is None and is_planned_kind(server.overlay, address):
        raise refusal(404, "NotFound", address, "not found")
    if record is None or record.now is None:
        answer = await server.get(address.path, accept=call.accept)
        return reply(answer.status, answer.body)
    if address.subresource == "scale":
        return reply(200, encode(scale_of(decode(record.now))))
    return reply(200, in_form(server, call, record, record.now))


def scale_of(obj: Json) -> Json:
    names = ("name", "namespace", "uid", "resourceVersion")
    return {
        "apiVersion": "autoscaling/v1",
        "kind": "Scale",
        "metadata": {name: obj["metadata"][name] for name in names if name in obj["metadata"]},
        "spec": {"replicas": obj.get("spec", {}).get("replicas", 0)},
        "status": {"replicas": obj.get("status", {}).get("replicas", 0)},
    }


class Watch:
    """The body of one watch. It is in `watches` while it is open."""

    def __init__(self, server: Server, call: Call, watches: "set[Watch]") -> None:
        self._overlay = server.overlay
        self._call = call
        self._selection = Selection(server, call)
        self._watches = watches
        self._loop = asyncio.get_running_loop()
        self._lines: list[bytes] = []
        self._more = asyncio.Event()
        self._is_waiting = False

    @property
    def is_behind(self) -> bool:
        """Whether its reader has yet to deal with an event."""
        return bool(self._lines) or not self._is_waiting

    async def open(self) -> Reply:
        address, overlay = self._call.address, self._overlay
        if not (since := version_number(self._call.query.get("resourceVersion"))):
            page = await self._selection.page(whole=True)
            since = int(page.metadata["resourceVersion"])
            for item in page.items or ():
                self._add("ADDED", bytes(item))
        with overlay.lock:
            for record in sorted(self._selection.records(), key=lambda each: each.version):
                if record.version > since:
                    self._changed(record, record.last or record.live)
            overlay.listeners.setdefault(address.collection, set()).add(self._changed)
            overlay.watched.add(address)
            self._watches.add(self)
        # Code that uses a generated API may wait for the end of its watch.
        if self._call.request.bridged and (seconds := self._call.query.get("timeoutSeconds")):
            self._loop.call_later(float(seconds), self.close)
        return reply(200, b"", self)

    async def read(self) -> bytes:
        self._is_waiting = True
        while not self._lines and self in self._watches:
            await self._more.wait()
            self._more.clear()
        with self._overlay.lock:
            lines, self._lines, self._is_waiting = self._lines, [], False
        return b"".join(lines)

    def close(self) -> None:
        with self._overlay.lock:
            self._overlay.listeners[self._call.address.collection].discard(self._changed)
            self._watches.discard(self)
        self._more.set()

    def _changed(self, record: Record, old: bytes | None) -> None:
        was, now = self._selection.shown(record, old), self._selection.shown(record, record.now)
        if now is not None:
            self._add("MODIFIED" if was else "ADDED", now)
        elif was is not None:
            last = decode(was)
            last["metadata"]["resourceVersion"] = str(record.version)
            if record.now is None:  # With finalizers, it would look as if it had vanished.
                last["metadata"].pop("finalizers", None)
            self._add("DELETED", encode(last))

    def _add(self, event: str, obj: bytes) -> None:
        self._lines.append(b'{"type":"%s","object":%s}\n' % (event.encode(), obj.strip()))
        if len(self._lines) == 1:
            with suppress(RuntimeError):  # The loop of another thread's client has closed.
                self._loop.call_soon_threadsafe(self._more.set)
