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
