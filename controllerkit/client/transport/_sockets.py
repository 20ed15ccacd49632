"""aiohttp sessions that tell an attempt when it has a connection, and never resend by themselves.

That moment is the last at which a write can be fenced, and the first after which its outcome may
be unknown.
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import aiohttp
from aiohttp.connector import Connection
from yarl import URL

from controllerkit.client.transport._request import Response
from controllerkit.errors import ConfigError

_GATHER_SECONDS = 0.005
_GATHERED_BYTES = 2**16

READING: dict[str, Any] = {
    "auto_decompress": False,
    "read_bufsize": 2**18,
    # A Warning header can be long, and there is one for each unknown field.
    "max_field_size": 2**16,
    "max_headers": 1024,
}


class Attempt:
    """One try at a request. `transport` is set once bytes may have gone out."""

    __slots__ = ("before", "response", "transport")

    def __init__(self, before: Callable[[], None] | None) -> None:
        self.before = before
        self.transport: asyncio.Transport | None = None
        self.response: Response | None = None

    def gather(self) -> None:
        """Let bytes collect in the kernel for a moment, so that one wake-up reads them all.

        Pausing the transport would not do: under TLS the socket is read all the same.
        """
        if self.transport is not None and not self.transport.is_closing():
            opened = self.transport.get_extra_info("socket")
            _wake_at(opened, _GATHERED_BYTES)
            asyncio.get_running_loop().call_later(_GATHER_SECONDS, _wake_at, opened, 1)

    def close(self) -> None:
        """Give up the connection, unless it has already gone back to the pool."""
        if self.response is not None:
            self.response.close()
        # A polite TLS shutdown would hold the socket for 30 s if the peer is silent.
        if self.transport is not None and self.transport.is_closing():
            with contextlib.suppress(AttributeError):  # asyncio's TLS transport, once lost
                self.transport.abort()


def _wake_at(opened: socket.socket, count: int) -> None:
    # Not every system has the option, and a closed socket is a ValueError to uvloop.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, count)


class Fenced(Exception):
    """Carries the exception of `Attempt.before` through aiohttp unchanged."""

    def __init__(self, error: Exception) -> None:
        self.error = error


# aiohttp has no argument that reaches the connector, which runs in the caller's task.
current_attempt: ContextVar[Attempt] = ContextVar("attempt")


class _Connector(aiohttp.TCPConnector):
    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        attempt = current_attempt.get()
        if attempt.transport is not None:
            # aiohttp repeats a PUT or a DELETE whose connection was lost.
            raise aiohttp.ServerDisconnectedError
        connection = await super().connect(*args, **kwargs)
        if attempt.before is not None:
            try:
                attempt.before()
            except Exception as error:
                connection.release()
                raise Fenced(error) from None
        attempt.transport = connection.transport
        return connection


def _socket_with_keepalive(address: aiohttp.AddrInfoType) -> socket.socket:
    opened = socket.socket(*address[:3])
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return opened


def is_socks(proxy: URL | None) -> bool:
    return proxy is not None and proxy.scheme.startswith("socks")


def new_session(proxy: URL | None) -> aiohttp.ClientSession:
    """Make a session without a connection limit, cookies, netrc or decompression."""
    if proxy is not None and is_socks(proxy):
        connector = _socks_connector(proxy)
    else:
        connector = _Connector(limit=0, socket_factory=_socket_with_keepalive)
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        **READING,
    )


def _socks_connector(proxy: URL) -> aiohttp.TCPConnector:
    try:
        import aiohttp_socks
    except ImportError:
        raise ConfigError('a socks5 proxy needs: pip install "controllerkit[socks]"') from None

    class Connector(_Connector, aiohttp_socks.ProxyConnector):
        async def connect(self, *args: Any, **kwargs: Any) -> Connection:
            try:
                return await super().connect(*args, **kwargs)
            except (
                aiohttp_socks.ProxyError,
                aiohttp_socks.ProxyConnectionError,
                aiohttp_socks.ProxyTimeoutError,
                asyncio.IncompleteReadError,
            ) as error:
                raise aiohttp.ClientConnectionError(str(error)) from None

    return Connector(
        host=proxy.host or "",
        port=proxy.port or 1080,
        username=proxy.user,
        password=proxy.password,
        rdns=True,
        limit=0,
    )
