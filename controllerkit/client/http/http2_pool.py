"""HTTP/2 as a transport: pools of connections that requests share.

Watches, ordinary requests and Lease renewals each have a pool, so a long list delays no event, and
neither delays a renewal. A pool dials one connection at a time, and only when its others are full.
"""

import asyncio
import ssl
import time
from collections import deque
from functools import partial

from hpack import NeverIndexedHeaderTuple
from yarl import URL

from controllerkit._bounded import BoundedDict
from controllerkit._tasks import Supervisor
from controllerkit.client.config import Config, Headers, Identity, Tls
from controllerkit.client.http.dial import dial
from controllerkit.client.http.http2 import (
    Fields,
    Http2Connection,
    Http2Stream,
    Pings,
    Unprocessed,
)
from controllerkit.client.http.messages import Attempt, NotOffered, Request
from controllerkit.client.http.sockets import CUT

# As in client-go. Many balancers cut a connection that has been idle for a minute or less.
PINGS = Pings(after=30, timeout=15)
_SUSPECT_SECONDS = 5
_ATTEMPTS_WHEN_UNPROCESSED = 4
_SECONDS_WITHOUT_HTTP2 = 600
_REMEMBERED_HEADER_SETS = 16
_HTTP1_ONLY = {"connection", "keep-alive", "proxy-connection", "te", "transfer-encoding", "upgrade"}


class Http2:
    """`watch_silence` bounds the time in which a watch notices that its connection is dead."""

    def __init__(self, config: Config, watch_silence: float) -> None:
        url = URL(config.server, encoded=True)
        self._authority = (url.host_port_subcomponent or "").encode()
        self._prefix = url.raw_path.rstrip("/")
        half = max(watch_silence / 2, 1)
        watching = Pings(min(PINGS.after, half), min(PINGS.timeout, half))
        self._requests = _Pool(config, PINGS)
        self._watches = _Pool(config, watching, batch_floods=True)
        self._priority = _Pool(config, watching)
        self._pools = (self._requests, self._watches, self._priority)
        self._not_offered_until = float("-inf")
        self._encoded: BoundedDict[Headers, Fields] = BoundedDict(_REMEMBERED_HEADER_SETS)

    @property
    def offered(self) -> bool:
        """False for a while after a server declined HTTP/2. Another at that address may not."""
        return time.monotonic() >= self._not_offered_until

    async def open(
        self, request: Request, headers: Headers, identity: Identity, attempt: Attempt
    ) -> Http2Stream:
        assert identity.tls is not None
        pool = self._watches if request.long_running else self._requests
        pool = self._priority if request.priority else pool
        # Lists and watches often start hundreds at a time, so they share one socket write. A
        # write is sent at once, since its fence must be checked right before it leaves.
        batch = request.stream and request.before is None and not request.priority
        attempts_left = _ATTEMPTS_WHEN_UNPROCESSED
        while True:
            try:
                connection = await pool.take(identity.tls)
            except NotOffered:
                self._not_offered_until = time.monotonic() + _SECONDS_WITHOUT_HTTP2
                raise
            try:
                attempt.begin()
                fields = self._fields(request, headers)
                stream = connection.start_stream(fields, request.body, request.stream)
                if batch:
                    asyncio.get_running_loop().call_soon(connection.flush)
                else:
                    connection.flush()
            finally:
                pool.serve()
            try:
                await stream.wait_for_head()
                return stream
            except Unprocessed:
                attempt.sent, attempts_left = False, attempts_left - 1
                if not attempts_left:
                    raise
            except BaseException:
                stream.close()
                raise

    def ping_watches(self) -> None:
        for connection in list(self._watches.connections):
            connection.ping()

    @property
    def watches_are_silent(self) -> bool:
        return any(connection.silent for connection in self._watches.connections)

    def suspect(self) -> None:
        for pool in self._pools:
            pool.suspect()

    async def close(self) -> None:
        for pool in self._pools:
            pool.abort()
        for pool in self._pools:
            await pool.dials.close()

    def _fields(self, request: Request, headers: Headers) -> Fields:
        if (shared := self._encoded.get(headers)) is None:
            shared = self._encoded[headers] = self._encode(headers)
        # What differs for each request stays out of the compression table, or it would push out
        # the token.
        path = NeverIndexedHeaderTuple(b":path", (self._prefix + request.target).encode())
        fields = [(b":method", request.method.encode()), *shared]
        fields.insert(3, path)
        if request.body:
            fields.append(NeverIndexedHeaderTuple(b"content-length", b"%d" % len(request.body)))
        return fields

    def _encode(self, headers: Headers) -> Fields:
        fields = [(b":scheme", b"https"), (b":authority", self._authority)]
        for name, value in headers:
            if (name := name.lower()) == "host":
                fields[1] = (b":authority", value.encode())
            elif name not in _HTTP1_ONLY:
                fields.append((name.encode(), value.encode()))
        return fields


class _Pool:
    """Requests that find no room wait in order, and share the failure of the dial made for them."""

    _tls: Tls

    def __init__(self, config: Config, pings: Pings, *, batch_floods: bool = False) -> None:
        self.dials: Supervisor[object] = Supervisor(self._dial_failed)
        self._config, self._pings, self._batch_floods = config, pings, batch_floods
        self.connections: list[Http2Connection] = []
        self._generation: object = None
        self._dialling: object = None
        self._waiters: deque[asyncio.Future[BaseException | None]] = deque()
        self._woken = 0
        self._closed = False

    async def take(self, tls: Tls) -> Http2Connection:
        """Return a connection with room. Use it without awaiting, and then call `serve`."""
        if tls.generation is not self._generation:
            self._tls, self._generation, self._dialling = tls, tls.generation, None
            for connection in list(self.connections):
                connection.drain()
        enqueue = self._waiters.append
        while not self._closed:
            for connection in self.connections:
                if connection.room:
                    return connection
            waiter = asyncio.get_running_loop().create_future()
            enqueue(waiter)
            enqueue = self._waiters.appendleft  # If another request takes its room, it stays first.
            self.serve()
            try:
                failure = await waiter
            except asyncio.CancelledError:
                if waiter.done() and not waiter.cancelled():
                    self._woken -= 1
                self.serve()
                raise
            self._woken -= 1
            if failure is not None:
                self.serve()
                raise failure.with_traceback(None)
        raise OSError("the client was closed")

    def serve(self) -> None:
        """Wake as many waiters as there is room for, and dial for the rest."""
        if not self._waiters:
            return
        room = sum(connection.room for connection in self.connections)
        while self._waiters and (self._woken < room or self._waiters[0].done()):
            self._wake_next(None)
        if self._waiters and self._dialling is None:
            key = self._dialling = object()
            self.dials.spawn(key, self._dial(key, self._tls, self._generation))

    def suspect(self) -> None:
        # A dial that is under way may have reached the silent server too. It goes on, but the
        # next request does not count on it.
        self._dialling = None
        for connection in list(self.connections):
            connection.suspect(_SUSPECT_SECONDS)

    def abort(self) -> None:
        self._closed = True
        self.dials.cancel(*self.dials)
        while self._waiters:
            self._wake_next(None)
        for connection in list(self.connections):
            connection.abort("the client was closed")

    def _wake_next(self, failure: BaseException | None) -> None:
        if not (waiter := self._waiters.popleft()).done():
            self._woken += 1
            waiter.set_result(failure)

    async def _dial(self, key: object, tls: Tls, generation: object) -> None:
        connection = await tls.handshake(partial(self._connect, tls), http2=True)
        if not connection.closed:  # It may have been cut while its handshake returned.
            self.connections.append(connection)
        if self._dialling is key:
            self._dialling = None
        if generation is not self._generation:
            connection.drain()
        self.serve()

    async def _connect(self, tls: Tls, context: ssl.SSLContext) -> Http2Connection:
        connection = Http2Connection(self._pings, self._changed, self._batch_floods)
        async with dial(self._config, tls, context, connection) as link:
            if connection.closed:
                raise OSError(CUT)
            if link.protocol != "h2":
                raise NotOffered
            await connection.start(link)
        return connection

    def _dial_failed(self, key: object, error: BaseException) -> None:
        if self._dialling in (key, None):
            self._dialling = None
            while self._waiters:
                self._wake_next(error)

    def _changed(self, connection: Http2Connection) -> None:
        if connection.closed and connection in self.connections:
            self.connections.remove(connection)
        self.serve()
