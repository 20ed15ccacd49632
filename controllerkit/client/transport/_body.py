"""Reads a reply's body in bounded memory, without holding the event loop for long."""

import asyncio

import aiohttp

from controllerkit.client.transport._request import Response
from controllerkit.client.transport._sockets import Attempt
from controllerkit.errors import DecodeError

# At most about a millisecond of decompression.
_STEP = 2**19
_GZIP = 31


class TooLarge(DecodeError):
    """A reply is past its limit."""


async def read_body(
    response: Response, attempt: Attempt, limit: int, *, cut: bool = False
) -> bytes:
    """Return the decompressed body. Past `limit` bytes, raise, or with `cut` return the start."""
    content = response.content
    inflater = None
    if response.headers.get("Content-Encoding") == "gzip":
        # It inflates a page of Pods several times as fast as the standard zlib.
        from zlib_ng import zlib_ng as zlib

        inflater = zlib.decompressobj(_GZIP)
    elif content.is_eof() and content.total_bytes <= limit:
        return content.read_nowait()
    parts: list[bytes] = []
    received = size = paused_at = 0
    while chunk := await content.readany():
        received += len(chunk)
        # The server compresses only long replies, and sends those a few kB at a time.
        trickling = inflater is not None and len(chunk) < _STEP // 8
        while chunk:
            if inflater is None:
                part, chunk = chunk, b""
            else:
                if inflater.eof:
                    inflater = zlib.decompressobj(_GZIP)
                try:
                    part = inflater.decompress(chunk, _STEP)
                except zlib.error:  # type: ignore[misc]  # Its stub declares an instance.
                    raise DecodeError("the server's reply is not valid gzip") from None
                chunk = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            parts.append(part)
            size += len(part)
            if size > limit or received > limit:
                if cut:
                    return b"".join(parts)[:limit]
                parts.clear()
                raise TooLarge(f"the server's reply is larger than the limit of {limit:,} bytes")
            if size - paused_at >= _STEP:
                paused_at = size
                await asyncio.sleep(0)
        if trickling and not content.is_eof():
            attempt.gather()
    if inflater is not None and received and not inflater.eof:
        raise aiohttp.ClientPayloadError("the gzip stream ends early")
    return b"".join(parts)
