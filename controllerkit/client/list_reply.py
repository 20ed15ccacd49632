"""Reads the reply to a list as it arrives, a few items at a time.

Memory holds one piece of the reply, or one object if that is larger, however long the list is.
A piece is cut where an item seems to start. The guess was right if msgspec can decode the piece.
Otherwise a slower scan of the brackets finds the place.
"""

import re
from contextlib import suppress

import msgspec

from controllerkit.client import limits
from controllerkit.client.http import Stream
from controllerkit.client.raw_json import Members, decode_items, split_items, split_list
from controllerkit.errors import DecodeError, Unreachable

PIECE_BYTES = 2**18
_GUESSES = 3
_PIECES_BEFORE_A_SCAN = 8
_STRING_BODY = rb'(?:[^"\\]++|\\.)*+'
_UP_TO_A_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"%s")*+' % _STRING_BODY, re.S)
_REST_OF_A_STRING = re.compile(_STRING_BODY, re.S)
_ITEMS_OPEN = re.compile(rb'"items"\s*:\s*\[\Z')
# The bytes with which the first item begins, and so most likely every item: its first member's
# name and, if that member is a string, its value and the next name.
_OPENING = re.compile(rb'\[\s*(\{\s*"\w+"\s*:(?:\s*"[^"\\]{0,300}"\s*,\s*"\w+"\s*:)?)')
_AFTER_AN_ITEM = re.compile(rb"\}\s*,\s*\Z")
_LOOK_BACK = 64
_QUOTE, _OPEN_ARRAY, _OPEN_OBJECT = b'"[{'


class ListSplitter:
    """Turns the reads of a list into items, wherever they were cut.

    The list's `version`, `token` and count of `remaining` items are known after `finish`. Built-in
    kinds send them before their items, and then they are set early.
    """

    def __init__(self) -> None:
        self.version = ""
        self.token: str | None = None
        self.remaining: int | None = None
        self.size = 0  # The bytes that were fed so far.
        self._head = b""  # All before the `[` of the items, once that was found.
        self._held = bytearray()  # From then on, that `[` and the items that were not cut off yet.
        self._due = PIECE_BYTES
        self._past_items = False
        self._scanned = 0
        self._depth = 0
        self._in_string = False

    def feed(self, chunk: bytes) -> list[Members]:
        self._held += chunk
        self.size += len(chunk)
        items: list[Members] = []
        if not self._head and len(self._held) >= PIECE_BYTES // 16:
            self._find_items()
        if self._head and len(self._held) >= self._due and not self._past_items:
            items = self._cut()
        if len(self._head) + len(self._held) > (limit := limits.MAX_PAGE_BYTES):
            self._held = bytearray()
            raise DecodeError(f"an object is larger than the limit of {limit:,} bytes")
        return items

    def finish(self) -> list[Members]:
        """Return the last items, once the whole reply has proved to be a list."""
        data, self._held = self._head + self._held, bytearray()
        return self._read(data)

    def _read(self, data: bytes) -> list[Members]:
        (items, self.version, self.token), self.remaining = split_list(data)
        return items

    def _find_items(self) -> None:
        held = self._held
        while (at := self._next_bracket()) is not None:
            is_member = self._depth == 2 and held[at] == _OPEN_ARRAY
            if is_member and _ITEMS_OPEN.search(held, max(0, at - _LOOK_BACK), at + 1):
                self._head = bytes(held[:at])
                self._read(self._head + b"[]}")
                self._held, self._scanned, self._depth = held[at:], 0, 0
                return

    def _cut(self) -> list[Members]:
        if not self._scanned:
            if items := self._cut_by_guess():
                return items
            # Most likely one large object has yet to end, and a scan is slow.
            if len(self._held) < _PIECES_BEFORE_A_SCAN * PIECE_BYTES:
                self._due = len(self._held) + PIECE_BYTES
                return []
        return self._cut_by_scan()

    def _cut_by_guess(self) -> list[Members]:
        held = self._held
        if (first := _OPENING.match(held)) is None:
            return []
        opening, at, guesses = first[1], len(held), _GUESSES
        while guesses and (at := held.rfind(opening, first.end(), at)) > 0:
            if (comma := _AFTER_AN_ITEM.search(held, max(0, at - _LOOK_BACK), at)) is None:
                continue
            end = comma.start() + 1
            rest, held[end:] = held[end:], b"]"  # The rest is short, and the piece is not copied.
            with suppress(msgspec.DecodeError, ValueError, RecursionError):
                items = decode_items(held)
                self._go_on_with(rest, at - end)
                return items
            held[end:], guesses = rest, guesses - 1
        return []

    def _cut_by_scan(self) -> list[Members]:
        held, last_start = self._held, 0
        while (at := self._next_bracket()) is not None:
            if self._depth == 2 and held[at] == _OPEN_OBJECT:
                last_start = at
            elif self._depth <= 0:
                self._past_items = True
                return []
        piece = held[:last_start].rstrip()
        if not piece.endswith(b","):
            return []
        piece[-1:] = b"]"
        self._go_on_with(held, last_start)
        return split_items(piece)

    def _go_on_with(self, data: bytearray, item: int) -> None:
        self._held = data[item - 1 :]
        self._held[0] = _OPEN_ARRAY
        self._due, self._scanned, self._depth, self._in_string = PIECE_BYTES, 0, 0, False

    def _next_bracket(self) -> int | None:
        """Move the scan past the next bracket outside a string, and return its place."""
        held = self._held
        while True:
            skipped = (_REST_OF_A_STRING if self._in_string else _UP_TO_A_BRACKET).match(
                held, self._scanned
            )
            assert skipped is not None
            at = self._scanned = skipped.end()
            # A read may end between a backslash and the character that it escapes.
            if at == len(held) or (self._in_string and held[at] != _QUOTE):
                return None
            self._scanned += 1
            if held[at] != _QUOTE:
                self._depth += 1 if held[at] in (_OPEN_ARRAY, _OPEN_OBJECT) else -1
                return at
            self._in_string = not self._in_string


class ListReply:
    """The open reply to one list request. Its reader must `close` it."""

    def __init__(self, stream: Stream, doing: str) -> None:
        self.page = ListSplitter()
        self._stream, self._doing = stream, doing
        self._ended = False

    def __aiter__(self) -> "ListReply":
        return self

    async def __anext__(self) -> list[Members]:
        """Return the next items. There may be none, if the token has come or the reply ended."""
        if self._ended:
            raise StopAsyncIteration
        try:
            while chunk := await self._stream.read():
                token = self.page.token
                if (items := self.page.feed(chunk)) or self.page.token != token:
                    return items
            self._ended = True
            self.close()
            return self.page.finish()
        except (Unreachable, DecodeError) as error:
            kind = Unreachable if isinstance(error, Unreachable) else DecodeError
            raise kind(f"cannot {self._doing}: {error}") from None

    def close(self) -> None:
        self._stream.close()
