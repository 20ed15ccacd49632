"""HTTP/1.1 as a transport: each request in flight has a connection to itself."""

import asyncio
import ssl
import time
from functools import partial

from yarl import URL

from controllerkit._bounded import BoundedDict
from controllerkit.client.config import Config, Headers, Identity, Tls
from controllerkit.client.http import sockets
from controllerkit.client.http.dial import dial, proxy_login
from controllerkit.client.http.http1 import Http1Connection, Http1Response
from controllerkit.client.http.messages import Attempt, NotOffered, Request

IDLE_SECONDS = 15
# A balancer can spread its load only as connections are replaced.
_USES_IN_A_LIFETIME = 1000
_REMEMBERED_HEADER_SETS = 16
_FRAMING = {"content-length", "expect", "transfer-encoding"}


class Http1:
    """For a server without HTTP/2. Priority requests have their own pool, so they find it warm."""

    def __init__(self, config: Config) -> None:
        self._heads = Heads(config)
        self._pools = (Pool(config, IDLE_SECONDS), Pool(config, IDLE_SECONDS))

    async def open(
        self, request: Request, headers: Headers, identity: Identity, attempt: Attempt
    ) -> Http1Response:
        pool, data = self._pools[request.priority], self._heads.encode(request, headers)
        connection = pool.take(identity.tls) or await pool.dial(identity.tls)
        try:
            attempt.begin()
        except BaseException:
            pool.put_back(connection)
            raise
        response = connection.send(
            data + (request.body or b""), streamed=request.stream, bodiless=request.method == "HEAD"
        )
        try:
            await response.wait_for_head()
        except BaseException:
            response.close()
            raise
        return response

    def suspect(self) -> None:
        for pool in self._pools:
            pool.retire()

    async def close(self) -> None:
        for pool in self._pools:
            pool.abort()


class Heads:
    """Encodes the heads of the requests to one server."""

    def __init__(self, config: Config) -> None:
        url, proxy = URL(config.server, encoded=True), config.proxy
        self._host = url.host_port_subcomponent or ""
        self._prefix = url.raw_path.rstrip("/")
        self._for_proxy: Headers = ()
        if url.scheme == "http" and proxy is not None and not sockets.is_socks(proxy):
            # Without TLS there is no tunnel, and the proxy reads each request.
            self._prefix = f"http://{self._host}{self._prefix}"
            self._for_proxy = proxy_login(config, proxy)
        self._encoded: BoundedDict[Headers, str] = BoundedDict(_REMEMBERED_HEADER_SETS)

    def encode(self, request: Request, headers: Headers, *, expect: bool = False) -> bytes:
        if (shared := self._encoded.get(headers)) is None:
            shared = self._encoded[headers] = self._lines(headers)
        end = "Expect: 100-continue\r\n\r\n" if expect else "\r\n"
        if request.body or request.method not in ("GET", "HEAD"):
            end = f"Content-Length: {len(request.body or b'')}\r\n{end}"
        return f"{request.method} {self._prefix}{request.target} HTTP/1.1\r\n{shared}{end}".encode()

    def _lines(self, headers: Headers) -> str:
        fields = [("Host", self._host)]
        for name, value in (*self._for_proxy, *headers):
            if name.lower() == "host":
                fields[0] = ("Host", value)
            elif name.lower() not in _FRAMING:
                fields.append((name, value))
        return "".join(f"{name}: {value}\r\n" for name, value in fields)


class Pool:
    """Hands out the connection that was used last, so that the spare ones grow idle and close."""

    def __init__(self, config: Config, idle_seconds: float) -> None:
        self.connections: set[Http1Connection] = set()
        self._config = config
        self._idle_seconds = idle_seconds
        self._idle_since: dict[Http1Connection, float] = {}
        self._retired: set[Http1Connection] = set()
        self._generation: object = None
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    def take(self, tls: Tls | None) -> Http1Connection | None:
        """Return an idle connection. Send on it without awaiting, or `put_back` it."""
        if tls is not None and tls.generation is not self._generation:
            self._generation = tls.generation
            self.retire()
        while self._idle_since:
            if (connection := self._idle_since.popitem()[0]).is_open:
                return connection
        return None

    def put_back(self, connection: Http1Connection) -> None:
        if connection.closed:
            self.connections.discard(connection)
            self._retired.discard(connection)
            self._idle_since.pop(connection, None)
        elif connection in self._retired or connection.uses >= _USES_IN_A_LIFETIME:
            connection.abort()
        else:
            self._idle_since[connection] = time.monotonic()
            if self._timer is None:
                self._close_idle()

    async def dial(self, tls: Tls | None, *, must_be_named: bool = False) -> Http1Connection:
        """As `take`, but a new one. With `must_be_named`, TLS must agree on HTTP/1.1."""
        generation, connect = self._generation, partial(self._connect, tls, must_be_named)
        connection = await (connect(None) if tls is None else tls.handshake(connect, http2=False))
        if self._closed or connection.closed:
            connection.abort()
            raise OSError("the client was closed" if self._closed else sockets.CUT)
        self.connections.add(connection)
        if generation is not self._generation:
            self._retired.add(connection)
        return connection

    def retire(self) -> None:
        """Use none of the present connections for another request."""
        self._retired |= self.connections
        for connection in list(self._idle_since):
            connection.abort()

    def abort(self) -> None:
        self._closed = True
        for connection in list(self.connections):
            connection.abort("the client was closed")
        if self._timer is not None:
            self._timer.cancel()

    async def _connect(
        self, tls: Tls | None, must_be_named: bool, context: ssl.SSLContext | None
    ) -> Http1Connection:
        connection = Http1Connection(self.put_back)
        async with dial(self._config, tls, context, connection) as link:
            if must_be_named and link.protocol != "http/1.1":
                raise NotOffered
            if connection.closed:
                raise OSError(sockets.CUT)
            connection.start(link)
        return connection

    def _close_idle(self) -> None:
        self._timer = None
        for connection, since in list(self._idle_since.items()):
            if (left := since + self._idle_seconds - time.monotonic()) > 0:
                self._timer = connection.loop.call_later(left, self._close_idle)
                return
            connection.abort()
