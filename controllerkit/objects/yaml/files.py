"""Reading a file of bounded size."""

import io
from typing import Protocol

_CHUNK_BYTES = 2**16


class _Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def read_at_most(stream: _Readable, limit: int) -> bytes:
    """As `stream.read(limit)`, which would reserve all of `limit` however short the file is."""
    content = io.BytesIO()
    while chunk := stream.read(min(_CHUNK_BYTES, limit - content.tell())):
        content.write(chunk)
    return content.getvalue()
