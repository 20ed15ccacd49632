"""The life of an aiohttp server, shared by the webhooks and the inventory's API.

An address that cannot be had is a `ConfigError`. Once `close` returns, no socket or task is left,
even if its caller was cancelled. Importing this module loads `aiohttp.web`, which is slow.
"""

import asyncio
import functools
import socket
import ssl
from collections.abc import Callable
from typing import Any

from aiohttp import web

from controllerkit._listen import listen
from controllerkit._tasks import Supervisor, finish


class HttpServer:
    """Serves `app` from `open` until `close`, once. `options` go to aiohttp's `AppRunner`."""

    def __init__(self, app: web.Application, what: str, **options: Any) -> None:
        self._runner = web.AppRunner(app, access_log=None, **options)
        self._what = what
        self._listener: asyncio.Server | None = None
        self._handshakes: _Handshakes | None = None

    async def open(
        self, host: str | None, port: int, tls: ssl.SSLContext | None = None
    ) -> tuple[str, int]:
        """Listen on each address of `host`, or on every interface. Returns the first address."""
        try:
            await self._runner.setup()
            assert self._runner.server is not None
            protocol: Callable[[], asyncio.Protocol] = self._runner.server
            if tls is not None:
                protocol = self._handshakes = _Handshakes(protocol, tls)
            create = functools.partial(asyncio.get_running_loop().create_server, protocol)
            self._listener = await listen(create, host, port, self._what)
        except BaseException:
            await self.close()
            raise
        address, port, *_ = self._listener.sockets[0].getsockname()
        return address, port

    async def close(self) -> None:
        """Stop listening, and give running handlers the runner's `shutdown_timeout`."""
        await finish(self._close())

    async def _close(self) -> None:
        if self._listener is not None:
            self._listener.close()
        secure = []
        if self._handshakes is not None and self._runner.server is not None:
            await self._handshakes.close()
            secure = [each.transport for each in self._runner.server.connections if each.transport]
        await self._runner.cleanup()
        # Closing TLS waits for the peer's close_notify, which an idle peer may never send.
        for transport in secure:
            transport.abort()
        await asyncio.sleep(0)


class _Handshakes(asyncio.Protocol):
    """Owns each TLS connection until it is secure, and then gives it to a protocol from `serve`.

    asyncio keeps its own handshakes out of reach, so they would outlive the server and be served.
    """

    def __init__(self, serve: Callable[[], asyncio.Protocol], context: ssl.SSLContext) -> None:
        self._serve = serve
        self._context = context
        self._closed = False
        # A failed handshake is not worth a log line: every TCP probe is one.
        self._handshakes: Supervisor[socket.socket] = Supervisor(lambda _, error: None)

    def __call__(self) -> asyncio.Protocol:
        return self

    async def close(self) -> None:
        self._closed = True
        await self._handshakes.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # Nothing has been read yet, so a copy of the socket can start afresh with TLS.
        try:
            if not self._closed:
                self._shake_hands(transport.get_extra_info("socket").dup())
        finally:
            transport.close()

    def _shake_hands(self, accepted: socket.socket) -> None:
        begun = False

        async def secure() -> None:
            nonlocal begun
            begun = True  # From here on, the event loop closes the socket.
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(self._serve, accepted, ssl=self._context)

        def close_unless_begun(_: object) -> None:
            if not begun:
                accepted.close()

        self._handshakes.spawn(accepted, secure()).add_done_callback(close_unless_begun)
