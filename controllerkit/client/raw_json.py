"""Cuts pages and watch streams into objects, and objects into members, without decoding them.

msgspec recurses even into what it skips. When an object is too deep for it, a flat scan takes
over, so that the object fails only when it is itself read.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from controllerkit.client import limits
from controllerkit.errors import DecodeError

Members = dict[str, Raw]


class RawPage(NamedTuple):
    """One page of a list. Its items may lack `apiVersion` and `kind`."""

    items: list[Members]
    resource_version: str
    continue_token: str | None


class RawEvent(msgspec.Struct, gc=False):
    """One event of a watch."""

    type: str
    object: Members


class _ListMeta(msgspec.Struct):
    version: str | None = msgspec.field(default=None, name="resourceVersion")
    token: str | None = msgspec.field(default=None, name="continue")
    remaining: int | None = msgspec.field(default=None, name="remainingItemCount")


class _List(msgspec.Struct):
    items: list[Members] | None = None
    metadata: _ListMeta | None = None
    kind: str = ""


_decode_members = msgspec.json.Decoder(Members).decode
_decode_list = msgspec.json.Decoder(_List).decode
decode_items = msgspec.json.Decoder(list[Members]).decode
_events = msgspec.json.Decoder(RawEvent)
_MALFORMED = (msgspec.DecodeError, ValueError, KeyError)
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[\[{]++|[\]}]++|[,:"]', re.S)
_YAML_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


def encode_body(body: Any, *, for_yaml: bool = False) -> bytes:
    """Encode as UTF-8 JSON, with `for_yaml` in a form that a YAML parser reads alike."""
    try:
        data = msgspec.json.encode(body)
    except UnicodeEncodeError:
        raise ValueError("the object holds a lone surrogate, which is not valid text") from None
    except RecursionError:
        raise ValueError("the object is nested too deeply, or contains itself") from None
    if for_yaml and (not data.isascii() or b"\x7f" in data):
        return _YAML_UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", data.decode()).encode()
    return data


def split_members(data: bytes | Raw) -> Members:
    """Return an object's top-level members, however deep they are."""
    try:
        try:
            return _decode_members(data)
        except RecursionError:
            return _scan_members(data)
    except _MALFORMED as error:
        raise _malformed("object", error) from None


def split_items(array: bytearray) -> list[Members]:
    """Return the objects of a JSON array, which are views of it."""
    try:
        try:
            return decode_items(array)
        except RecursionError:
            return [split_members(item) for _, item in _scan(array, b"[]")]
    except _MALFORMED as error:
        raise _malformed("list", error) from None


def split_page(data: bytes) -> RawPage:
    """Return a list's items, which are views of `data`."""
    return split_list(data)[0]


def split_list(data: bytes) -> tuple[RawPage, int | None]:
    """Return a page, and how many items remain after it, if the server says."""
    try:
        try:
            page = _decode_list(data)
        except RecursionError:
            members = _scan_members(data)
            page = _List(
                [split_members(item) for _, item in _scan(members["items"], b"[]")],
                msgspec.json.decode(members.get("metadata", b"null"), type=_ListMeta | None),
            )
    except (*_MALFORMED, RecursionError) as error:
        raise _malformed("list", error) from None
    metadata = page.metadata or _ListMeta()
    # Some empty lists have no items, but a gateway's `{}` must not mean that everything is gone.
    if page.items is None and not page.kind.endswith("List"):
        raise _malformed("list", ValueError("it has no items"))
    items = page.items or []
    return RawPage(items, metadata.version or "", metadata.token or None), metadata.remaining


class Framer:
    """Turns the reads of a watch into events, wherever they were cut.

    After a line that is malformed or too long, `error` is set and nothing more may be fed. The
    events before that line are still returned.
    """

    __slots__ = ("_held", "_size", "error")

    def __init__(self) -> None:
        self._held: list[bytes] = []
        self._size = 0
        self.error: DecodeError | None = None

    @property
    def mid_event(self) -> bool:
        return any(part.strip() for part in self._held)

    def feed(self, chunk: bytes) -> list[RawEvent]:
        end = chunk.rfind(b"\n") + 1
        events: list[RawEvent] = []
        if end:
            lines = b"".join([*self._held, chunk[:end]]) if self._held else chunk[:end]
            self._held, self._size = [], 0
            events = self._decode(lines)
        if end < len(chunk) and self.error is None:
            self._held.append(chunk[end:])
            self._size += len(chunk) - end
            if self._size > limits.MAX_EVENT_BYTES:
                self._too_long()
        return events

    def _too_long(self) -> None:
        self._held = []
        limit = limits.MAX_EVENT_BYTES
        self.error = DecodeError(f"a watch event is larger than the limit of {limit:,} bytes")

    def _decode(self, lines: bytes) -> list[RawEvent]:
        if len(lines) <= limits.MAX_EVENT_BYTES:
            try:
                return _events.decode_lines(lines)
            except (*_MALFORMED, RecursionError):
                pass
        events = []
        for line in lines.split(b"\n"):
            if len(line) > limits.MAX_EVENT_BYTES:
                self._too_long()
                break
            try:
                if line.strip():
                    events.append(_split_event(line))
            except (*_MALFORMED, DecodeError) as error:
                self.error = _malformed("watch event", error)
                break
        return events


def _split_event(line: bytes) -> RawEvent:
    try:
        return _events.decode(line)
    except RecursionError:
        members = _scan_members(line)
        kind = msgspec.json.decode(members["type"], type=str)
        return RawEvent(kind, split_members(members["object"]))


def _malformed(what: str, error: BaseException) -> DecodeError:
    cause = "it is not UTF-8" if isinstance(error, UnicodeError) else error
    return DecodeError(f"the server sent a malformed {what}: {cause}")


def _scan_members(data: bytes | Raw) -> Members:
    return {msgspec.json.decode(name, type=str): value for name, value in _scan(data, b"{}")}


def _scan(source: bytes | bytearray | Raw, brackets: bytes) -> Iterator[tuple[bytes, Raw]]:
    """Yield the name (empty in an array) and the value of each child of one container."""
    data = bytes(source).strip()
    if data[:1] + data[-1:] != brackets:
        raise ValueError(f"expected {brackets.decode()}")
    depth, start, name = 1, 1, b""
    for token in _TOKEN.finditer(data, 1):
        at, end = token.span()
        mark = data[at : at + 1]
        if mark == b'"':
            if end - at == 1:
                break
        elif mark in b"[{":
            depth += end - at
        elif mark in b"]}":
            depth -= end - at
            if depth < 0 or (depth == 0) != (end == len(data)):
                break
            if depth == 0:
                if value := data[start:-1].strip():
                    yield name, Raw(value)
                return
        elif depth == 1:
            if mark == b",":
                yield name, Raw(data[start:at].strip())
            name, start = data[start:at] if mark == b":" else b"", end
    raise ValueError("brackets or quotes do not match")
