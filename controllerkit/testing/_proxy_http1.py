"""As much HTTP/1.1 as a proxy needs. A server library could not send broken replies."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass

LAST_CHUNK = b"0\r\n\r\n"
BROKEN = (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError)
_READ_SIZE = 1 << 18


class Malformed(ConnectionError):
    """The peer does not speak HTTP/1.1."""


@dataclass
class Head:
    """A request or status line, and the header fields."""

    line: str
    fields: list[tuple[str, str]]

    def get(self, name: str) -> str:
        return next((value for key, value in self.fields if key.lower() == name), "")

    def without(self, *names: str) -> "Head":
        return Head(self.line, [field for field in self.fields if field[0].lower() not in names])

    @property
    def status(self) -> int:
        return int(self.line.split(" ")[1])

    @property
    def chunked(self) -> bool:
        return self.get("transfer-encoding").lower() == "chunked"

    def sized(self, length: int) -> "Head":
        """This head, for a body of a known length."""
        head = self.without("content-length", "transfer-encoding")
        head.fields.append(("Content-Length", str(length)))
        return head

    def encode(self) -> bytes:
        lines = [self.line, *(f"{name}: {value}" for name, value in self.fields), "", ""]
        return "\r\n".join(lines).encode("latin-1")


async def read_head(reader: asyncio.StreamReader) -> Head:
    line, *rest = (await reader.readuntil(b"\r\n\r\n"))[:-4].decode("latin-1").split("\r\n")
    if "HTTP/1." not in line or not (line.startswith("HTTP/1.") or line.count(" ") == 2):
        raise Malformed
    fields = [field.partition(":") for field in rest]
    return Head(line, [(name, value.strip()) for name, _, value in fields])


async def read_body(reader: asyncio.StreamReader, head: Head) -> AsyncGenerator[bytes, None]:
    """Give a body in the pieces in which it arrives, without the framing of chunks."""
    if not head.chunked:
        left = _number(head.get("content-length") or "0", 10)
        while left:
            piece = await reader.readexactly(min(left, _READ_SIZE))
            left -= len(piece)
            yield piece
        return
    while size := _number((await reader.readuntil(b"\r\n")).partition(b";")[0], 16):
        yield (await reader.readexactly(size + 2))[:-2]
    while await reader.readuntil(b"\r\n") != b"\r\n":
        pass


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


def _number(text: str | bytes, base: int) -> int:
    try:
        number = int(text, base)
    except ValueError:
        raise Malformed from None
    if number < 0:
        raise Malformed
    return number
