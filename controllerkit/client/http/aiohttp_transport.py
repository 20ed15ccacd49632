"""WebSockets, and the requests of the generated APIs, whose callers expect aiohttp's objects.

aiohttp's exceptions hold the request's headers, so each is replaced by a plain `OSError` here.
"""

import asyncio
import io
import ssl
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Self, TypeVar
from weakref import WeakSet

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError
from yarl import URL

from controllerkit.client.config import Config, Headers, Identity
from controllerkit.client.http import sockets
from controllerkit.client.http.messages import Attempt, Fenced, Request, join_headers
from controllerkit.client.http.sockets import CUT
from controllerkit.errors import ConfigError, Unreachable

_T = TypeVar("_T")
_FAILURES = (aiohttp.ClientError, HttpProcessingError)
_SUBPROTOCOL = "sec-websocket-protocol"


class _Exchange:
    """One request and its response. `native` is set once the response's head has arrived."""

    status: int
    headers: dict[str, str]

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.transport: asyncio.Transport | None = None
        self.native: aiohttp.ClientResponse | None = None

    async def read(self) -> bytes:
        assert self.native is not None
        try:
            return await self.native.content.readany()
        except _FAILURES as error:
            # aiohttp raises one shared exception for every closed response. Its traceback would
            # grow with each, and keep their frames and buffers for good.
            failure = _plain(error.with_traceback(None))
        raise failure

    def gather(self) -> None:
        if self.transport and self.native and not self.native.content.is_eof():
            sockets.gather(self.transport)

    def close(self) -> None:
        if self.native is not None:
            self.native.close()
        # A connection that is not closing has gone back to the pool.
        if self.transport is not None and self.transport.is_closing():
            sockets.abort(self.transport)


class _WebSocket:
    def __init__(
        self, native: "aiohttp.ClientWebSocketResponse[bool]", exchange: _Exchange
    ) -> None:
        self.native = native
        self.protocol = native.protocol or ""
        self._exchange = exchange

    async def send(self, message: bytes) -> None:
        try:
            await self.native.send_bytes(message)
        except (aiohttp.ClientError, OSError):
            raise Unreachable(CUT) from None

    async def receive(self) -> bytes | None:
        message = await self.native.receive()
        if message.type is aiohttp.WSMsgType.BINARY:
            return bytes(message.data)
        if message.type is aiohttp.WSMsgType.TEXT:
            return str(message.data).encode()
        if self.native.close_code == aiohttp.WSCloseCode.OK:
            return None
        raise Unreachable(CUT)

    async def aclose(self) -> None:
        try:
            await self.native.close()
        finally:
            self._exchange.close()


@dataclass
class _Handshake:
    """The response to a request for a WebSocket. aiohttp does not keep the body of a refusal."""

    status: int
    headers: dict[str, str]
    native: _WebSocket | None

    async def read(self) -> bytes:
        return b""

    def gather(self) -> None:
        """There is no body to wait for."""

    def close(self) -> None:
        """The WebSocket belongs to the caller, and a refusal's connection is closed already."""


class _WithServerName(ssl.SSLContext):
    """Stands in for a context. The SOCKS connector ignores a request's `server_hostname`."""

    def __new__(cls, context: ssl.SSLContext, name: str) -> Self:
        return super().__new__(cls, ssl.PROTOCOL_TLS_CLIENT)

    def __init__(self, context: ssl.SSLContext, name: str) -> None:
        self._context, self._name = context, name

    def wrap_bio(
        self, incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO, *_: Any, **__: Any
    ) -> ssl.SSLObject:
        return self._context.wrap_bio(incoming, outgoing, server_hostname=self._name)


class Aiohttp:
    """Each request in flight has a connection to itself."""

    def __init__(self, config: Config) -> None:
        self._server = config.server
        self._connector = _new_connector(config.proxy)
        self._session = _new_session(self._connector)
        self._streams: WeakSet[_Exchange] = WeakSet()
        self._route: dict[str, Any] = {"server_hostname": config.tls_server_name}
        if config.proxy and not sockets.is_socks(config.proxy):
            self._route |= {"proxy": config.proxy, "proxy_headers": dict(config.proxy_headers)}
        self._named: Callable[[ssl.SSLContext], ssl.SSLContext] = lambda context: context
        if config.proxy and sockets.is_socks(config.proxy) and config.tls_server_name:
            # aiohttp reuses a connection only for the very same context.
            self._named = lru_cache(4)(partial(_WithServerName, name=config.tls_server_name))

    async def open(
        self, request: Request, headers: Headers, identity: Identity, attempt: Attempt
    ) -> _Exchange:
        return await self._secured(identity, partial(self._open, request, headers, attempt))

    async def upgrade(
        self, request: Request, headers: Headers, identity: Identity, attempt: Attempt
    ) -> _Handshake:
        """Open a WebSocket, which is the `native` of the response unless the server refused."""
        return await self._secured(identity, partial(self._upgrade, request, headers, attempt))

    def suspect(self) -> None:
        self._connector.suspect |= self._connector.used

    async def close(self) -> None:
        # Closing a session does not wake a reader that waits for a body.
        for exchange in list(self._streams):
            exchange.close()
        await self._session.close()

    def _secured(
        self, identity: Identity, send: Callable[[ssl.SSLContext | bool], Awaitable[_T]]
    ) -> Awaitable[_T]:
        if identity.tls is None:
            return send(True)
        return identity.tls.handshake(lambda context: send(self._named(context)), http2=False)

    async def _open(
        self, request: Request, headers: Headers, attempt: Attempt, tls: ssl.SSLContext | bool
    ) -> _Exchange:
        exchange, body = _Exchange(attempt), request.body
        marker = _current.set(exchange)
        try:
            native = exchange.native = await self._session.request(
                request.method,
                URL(self._server + request.target, encoded=True),
                headers=headers,
                # aiohttp warns about plain bytes above 1 MiB.
                data=io.BytesIO(body) if body is not None and len(body) > 2**20 else body,
                ssl=tls,
                timeout=_timeouts(request, secure=tls is not True),
                allow_redirects=False,
                **self._route,
            )
        except BaseException as error:
            exchange.close()
            if not isinstance(error, _FAILURES):
                raise
            failure = _plain(error)
        else:
            exchange.status = native.status
            exchange.headers = join_headers(native.headers.items())
            if request.stream:
                self._streams.add(exchange)
            return exchange
        finally:
            _current.reset(marker)
        raise failure

    async def _upgrade(
        self, request: Request, headers: Headers, attempt: Attempt, tls: ssl.SSLContext | bool
    ) -> _Handshake:
        exchange = _Exchange(attempt)
        offered = join_headers(headers).get(_SUBPROTOCOL, "")
        marker = _current.set(exchange)
        try:
            native = await self._session.ws_connect(
                URL(self._server + request.target, encoded=True),
                headers=[field for field in headers if field[0].lower() != _SUBPROTOCOL],
                protocols=offered.replace(",", " ").split(),
                ssl=tls,
                heartbeat=30,
                **self._route,
            )
            return _Handshake(101, {}, _WebSocket(native, exchange))
        except aiohttp.WSServerHandshakeError as error:
            return _Handshake(error.status, join_headers((error.headers or {}).items()), None)
        except _FAILURES as error:
            failure = _plain(error)
        finally:
            _current.reset(marker)
            exchange.close()
        raise failure


# aiohttp has no argument that reaches the connector, which runs in the caller's task.
_current: ContextVar[_Exchange] = ContextVar("exchange")


class _Connector(aiohttp.TCPConnector):
    """Fences each request, repeats none, and closes a suspect connection in place of reusing it."""

    def __init__(self, **options: Any) -> None:
        super().__init__(limit=0, **options)
        self.used: WeakSet[asyncio.BaseProtocol] = WeakSet()
        self.suspect: WeakSet[asyncio.BaseProtocol] = WeakSet()

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        exchange = _current.get()
        if exchange.transport is not None:
            # aiohttp would repeat a PUT or a DELETE whose connection was lost.
            raise aiohttp.ServerDisconnectedError
        while True:
            connection = await super().connect(*args, **kwargs)
            if (transport := connection.transport) is None:
                connection.close()
                raise aiohttp.ServerDisconnectedError
            if transport.get_protocol() not in self.suspect:
                break
            connection.close()
            sockets.abort(transport)
        self.used.add(transport.get_protocol())
        try:
            exchange.attempt.begin()
        except Fenced:
            connection.release()
            raise
        exchange.transport = transport
        return connection


def _timeouts(request: Request, *, secure: bool) -> aiohttp.ClientTimeout:
    connect = sockets.CONNECT_SECONDS + (sockets.HANDSHAKE_SECONDS if secure else 0)
    if request.stream:
        # Its caller reads the body from aiohttp itself.
        return aiohttp.ClientTimeout(request.lifetime, connect, sock_read=request.silence)
    return aiohttp.ClientTimeout(None, connect)


def _new_session(connector: _Connector) -> aiohttp.ClientSession:
    """Make a session without cookies, netrc or decompression."""
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        read_bufsize=2**18,
        # A Warning header can be long, and there is one for each unknown field.
        max_field_size=2**16,
        max_headers=1024,
    )


def _new_connector(proxy: URL | None) -> _Connector:
    if proxy is None or not sockets.is_socks(proxy):
        return _Connector(socket_factory=sockets.socket_with_keepalive)
    try:
        import aiohttp_socks
    except ImportError:
        raise ConfigError(sockets.NEEDS_SOCKS) from None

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
    )


def _plain(error: Exception) -> Exception:
    """The same failure, as an exception of the standard library."""
    if isinstance(error, TimeoutError):
        return TimeoutError()
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return OSError(f"the proxy answered {error.status}")
    if isinstance(error, aiohttp.ClientResponseError | HttpProcessingError):
        return OSError("its reply is not HTTP")
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return OSError(f"cannot resolve {error.host}")
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return error.certificate_error
    if isinstance(error.__cause__, ssl.SSLCertVerificationError):  # Through a SOCKS proxy.
        return error.__cause__.with_traceback(None)
    if isinstance(error, aiohttp.ClientConnectorError):
        return error.os_error
    if isinstance(error, aiohttp.ServerDisconnectedError | aiohttp.ClientPayloadError):
        return OSError(CUT)
    return OSError(sockets.explain(error, 0))
