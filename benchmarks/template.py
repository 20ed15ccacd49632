"""Copies of a stored object that differ in some values.

Creating a Pod and setting its status costs the API server several milliseconds. So one object goes
through the API, and the others are copies of the bytes that the server stored for it. Each value is
replaced by one of the same length, which keeps protobuf valid without parsing it.
"""

import re
from collections.abc import Mapping


class Template:
    """`marks` names the values, as they appear in `stored`, that vary between copies."""

    def __init__(self, stored: bytes, marks: Mapping[str, str | bytes]) -> None:
        self._names = {_bytes(mark): name for name, mark in marks.items()}
        longest_first = sorted(self._names, key=len, reverse=True)
        self._parts = re.split(b"(%s)" % b"|".join(map(re.escape, longest_first)), stored)
        if missing := set(marks) - {self._names[mark] for mark in self._parts[1::2]}:
            raise ValueError(f"the stored object has no {', '.join(sorted(missing))}")

    def copy(self, values: Mapping[str, str | bytes]) -> bytes:
        parts = self._parts.copy()
        for place in range(1, len(parts), 2):
            name = self._names[parts[place]]
            value = _bytes(values[name])
            if len(value) != len(parts[place]):
                raise ValueError(f"{name} must be {len(parts[place])} bytes long, got {value!r}")
            parts[place] = value
        return b"".join(parts)


def varint(number: int) -> bytes:
    """A number as protobuf writes it."""
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value


def field(number: int, value: int | str | bytes) -> bytes:
    """A protobuf field that holds a number, a text or a message."""
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(data := _bytes(value))) + data


def with_fields(stored: bytes, fields: bytes) -> bytes:
    """Add fields to a built-in object. Protobuf merges a message that comes twice.

    The API server stores four magic bytes, and then the kind and the object as fields 1 and 2.
    """
    _, kind_end = _span(stored, 4)
    start, end = _span(stored, kind_end)
    return stored[:kind_end] + field(2, stored[start:end] + fields) + stored[end:]


def _span(data: bytes, tag: int) -> tuple[int, int]:
    """Where the message starts and ends whose one-byte tag is at `tag`."""
    start = next(place for place in range(tag + 1, len(data)) if data[place] < 128) + 1
    length = sum((byte & 127) << 7 * n for n, byte in enumerate(data[tag + 1 : start]))
    return start, start + length
