"""What both protocols do with a socket: keep it alive, batch its reads and name its failures."""

import asyncio
import contextlib
import os
import socket
import ssl
from typing import Any

from yarl import URL

from controllerkit._text import printable

CONNECT_SECONDS = 5
# As in client-go. A server that all its clients dial at once, as after a restart, needs seconds.
HANDSHAKE_SECONDS = 10
NEEDS_SOCKS = 'a socks5 proxy needs: pip install "controllerkit[socks]"'
CUT = "the connection was cut"
_GATHER_SECONDS = 0.005
_GATHERED_BYTES = 2**16


def is_socks(proxy: URL) -> bool:
    return proxy.scheme.startswith("socks")


def socket_with_keepalive(address: tuple[Any, ...]) -> socket.socket:
    """Make a socket for a result of `getaddrinfo`, on which the kernel notices a dead peer."""
    opened = socket.socket(*address[:3])
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return opened


def gather(
    transport: asyncio.BaseTransport, seconds: float = _GATHER_SECONDS, size: int = _GATHERED_BYTES
) -> None:
    """Let up to `size` bytes collect in the kernel for a moment, so that one wake-up reads them.

    Pausing the transport would not do: under TLS the socket is read all the same.
    """
    if not transport.is_closing():
        opened = transport.get_extra_info("socket")
        _wake_at(opened, size)
        asyncio.get_running_loop().call_later(seconds, _wake_at, opened, 1)


class FloodBatcher:
    """Reads a socket every 10 ms, and not for each event, while more than 1 MB a second arrives.

    Waking the process costs more than handling an event does. Below that rate nothing waits.
    """

    _BYTES_A_SECOND = 1_000_000
    _MEASURED_SECONDS = 0.2
    _PAUSE_SECONDS = 0.01
    _BATCH_BYTES = 2**18

    def __init__(self) -> None:
        self._since = self._paused_until = 0.0
        self._bytes = 0
        self._flooded = False

    def on_read(self, transport: asyncio.BaseTransport, size: int, now: float) -> None:
        self._bytes += size
        if (seconds := now - self._since) >= self._MEASURED_SECONDS:
            self._flooded = self._bytes > self._BYTES_A_SECOND * seconds
            self._since, self._bytes = now, 0
        if self._flooded and now >= self._paused_until:
            self._paused_until = now + self._PAUSE_SECONDS
            gather(transport, self._PAUSE_SECONDS, self._BATCH_BYTES)


def _wake_at(opened: socket.socket, count: int) -> None:
    # Not every system has the option, and a closed socket is a ValueError to uvloop.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, count)


def abort(transport: asyncio.Transport) -> None:
    """Close at once. A polite TLS shutdown would hold the socket for 30 s if the peer is silent."""
    with contextlib.suppress(AttributeError):  # asyncio's TLS transport raises it once it is lost.
        transport.abort()


def explain(error: BaseException, seconds: float) -> str:
    """Say in a few words why a connection failed."""
    if isinstance(error, TimeoutError):
        return f"timed out after {seconds:.1f} s"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({getattr(error, 'reason', None) or error.strerror})"
    if isinstance(error, OSError) and error.errno and "[SSL" not in str(error):
        return os.strerror(error.errno).lower()
    return printable(str(error)) or CUT
