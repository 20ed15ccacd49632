"""Opens the connection under HTTP/2: TCP, a tunnel through the proxy if there is one, and TLS."""

import asyncio
import base64
import ipaddress
import re
import socket
import ssl
from typing import Any

from yarl import URL

from controllerkit.client.config import Config, Tls
from controllerkit.client.http import sockets
from controllerkit.client.http.http2 import Http2Connection
from controllerkit.errors import ConfigError

_LONGEST_PROXY_REPLY = 2**16


async def dial(config: Config, tls: Tls, context: ssl.SSLContext, onto: Http2Connection) -> bool:
    """Start `onto`, or return `False` if the server does not offer HTTP/2. Raises `OSError`."""
    loop, server, proxy = asyncio.get_running_loop(), URL(config.server), config.proxy
    async with asyncio.timeout(sockets.CONNECT_SECONDS):
        if proxy is not None and sockets.is_socks(proxy):
            opened, proxy = await _through_socks(proxy, server), None
        else:
            opened = await _connect(proxy or server)
    tunnel, started = _Tunnel(), False
    tcp, _ = await loop.create_connection(lambda: tunnel, sock=opened)

    async def secure(
        under: asyncio.Transport, protocol: asyncio.Protocol, context: ssl.SSLContext, url: URL
    ) -> asyncio.Transport:
        name = config.tls_server_name or (url.raw_host or "").rstrip(".")
        secured = await loop.start_tls(under, protocol, context, server_hostname=name)
        if secured is None:
            raise OSError(sockets.CUT)
        return secured

    try:
        async with asyncio.timeout(sockets.HANDSHAKE_SECONDS):
            transport = tcp
            if proxy is not None:
                if proxy.scheme == "https":
                    transport = await secure(tcp, tunnel, tls.context(http2=False), proxy)
                transport.write(_connect_request(config, server, proxy))
                await tunnel.established()
            transport = await secure(transport, onto, context, server)
            if onto.closed:
                raise OSError(sockets.CUT)
            if transport.get_extra_info("ssl_object").selected_alpn_protocol() == "h2":
                await onto.start(transport, tcp)
                started = True
    finally:
        if not started:
            tcp.abort()
    return started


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
    fields = {"Host": target, "User-Agent": "controllerkit", **dict(config.proxy_headers)}
    if proxy.user is not None:
        login = base64.b64encode(f"{proxy.user}:{proxy.password or ''}".encode()).decode()
        fields["Proxy-Authorization"] = f"Basic {login}"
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
