"""Opens a connection for either protocol: TCP, a tunnel through the proxy if any, and TLS."""

import asyncio
import base64
import ipaddress
import re
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from yarl import URL

from controllerkit.client.config import Config, Headers, Tls, Trust
from controllerkit.client.http import sockets
from controllerkit.errors import ConfigError

_LONGEST_PROXY_REPLY = 2**16


class Link(NamedTuple):
    """`tcp` is the socket under `transport`, and `protocol` is what the server chose in TLS."""

    transport: asyncio.Transport
    tcp: asyncio.Transport
    protocol: str | None


@asynccontextmanager
async def dial(
    config: Config, tls: Tls | None, context: ssl.SSLContext | None, onto: asyncio.BaseProtocol
) -> AsyncIterator[Link]:
    """Connect `onto` to the server, or raise `OSError`.

    The block counts as part of the handshake. If it raises, the connection is dropped.
    """
    loop, server, proxy = asyncio.get_running_loop(), URL(config.server), config.proxy
    async with asyncio.timeout(sockets.CONNECT_SECONDS):
        if proxy is not None and sockets.is_socks(proxy):
            opened, proxy = await _through_socks(proxy, server), None
        else:
            opened = await _connect(proxy or server)
    tunnel = _Tunnel()
    first = onto if context is None else tunnel
    tcp, _ = await loop.create_connection(lambda: first, sock=opened)

    async def secure(
        under: asyncio.Transport, protocol: asyncio.BaseProtocol, context: ssl.SSLContext, url: URL
    ) -> asyncio.Transport:
        name = config.tls_server_name or (url.raw_host or "").rstrip(".")
        secured = await loop.start_tls(under, protocol, context, server_hostname=name)
        if secured is None or secured.get_extra_info("ssl_object") is None:
            raise OSError(sockets.CUT)
        return secured

    try:
        async with asyncio.timeout(sockets.HANDSHAKE_SECONDS):
            transport, chosen = tcp, None
            if proxy is not None and proxy.scheme == "https":
                for_proxy = (tls or Tls(Trust(None))).context(http2=False)
                transport = await secure(tcp, first, for_proxy, proxy)
            if context is not None:
                if proxy is not None:
                    transport.write(_connect_request(config, server, proxy))
                    await tunnel.established()
                transport = await secure(transport, onto, context, server)
                chosen = transport.get_extra_info("ssl_object").selected_alpn_protocol()
            if tcp.is_closing():
                raise OSError(sockets.CUT)
            yield Link(transport, tcp, chosen)
    except BaseException:
        tcp.abort()
        raise


def proxy_login(config: Config, proxy: URL) -> Headers:
    """The headers that are meant for an HTTP proxy."""
    if proxy.user is None:
        return config.proxy_headers
    login = base64.b64encode(f"{proxy.user}:{proxy.password or ''}".encode()).decode()
    return (*config.proxy_headers, ("Proxy-Authorization", f"Basic {login}"))


async def _connect(url: URL) -> socket.socket:
    import aiohappyeyeballs

    host, port = url.raw_host or "", url.port
    addresses: list[Any]
    try:
        if _is_address(host):
            addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        else:
            loop = asyncio.get_running_loop()
            addresses = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        raise OSError(f"cannot resolve {host}") from None
    return await aiohappyeyeballs.start_connection(
        addresses, happy_eyeballs_delay=0.25, socket_factory=sockets.socket_with_keepalive
    )


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


async def _through_socks(proxy: URL, server: URL) -> socket.socket:
    try:
        import python_socks
        from python_socks.async_.asyncio import Proxy
    except ImportError:
        raise ConfigError(sockets.NEEDS_SOCKS) from None

    kind, host, port = python_socks.ProxyType.SOCKS5, proxy.host or "", proxy.port or 1080
    through = Proxy(kind, host, port, proxy.user, proxy.password, rdns=True)
    try:
        opened: socket.socket = await through.connect(server.raw_host or "", server.port or 443)
    except (python_socks.ProxyError, EOFError) as error:
        raise OSError(str(error)) from None
    return opened


def _connect_request(config: Config, server: URL, proxy: URL) -> bytes:
    target = f"{server.host_subcomponent}:{server.port}"
    fields = {"Host": target, "User-Agent": "controllerkit", **dict(proxy_login(config, proxy))}
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"CONNECT {target} HTTP/1.1\r\n{lines}\r\n".encode()


class _Tunnel(asyncio.Protocol):
    """Reads a proxy's answer to CONNECT."""

    def __init__(self) -> None:
        self._reply = b""
        self._complete = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        if not self._complete.is_set():
            self._reply += data
        if b"\r\n\r\n" in self._reply or len(self._reply) > _LONGEST_PROXY_REPLY:
            self._complete.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._complete.set()

    async def established(self) -> None:
        await self._complete.wait()
        status = re.match(rb"HTTP/1\.\d (\d{3})", self._reply)
        if status is None:
            raise OSError("its reply is not HTTP" if self._reply else sockets.CUT)
        if not status[1].startswith(b"2"):
            raise OSError(f"the proxy answered {status[1].decode()}")
