"""The life of an HTTP server, shared by the probes, the webhooks and the inventory's API.

An address that cannot be had is a `ConfigError`. Once `close` returns, no socket or task is left,
even if its caller was cancelled. Importing this module loads `aiohttp.web`, which is slow.
"""

import asyncio
import functools
import os
import socket
import ssl
from collections.abc import Callable
from typing import Any

from aiohttp import web

from controllerkit._tasks import Supervisor, finish
from controllerkit.errors import ConfigError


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
            loop = asyncio.get_running_loop()
            listen = functools.partial(
                loop.create_server, protocol, host or None, backlog=128, start_serving=False
            )
            self._listener = await listen(port)
            # For port 0, each address of the host is given a port of its own.
            chosen, *others = {each.getsockname()[1] for each in self._listener.sockets}
            if others:
                self._listener.close()
                self._listener = await listen(chosen)
            await self._listener.start_serving()
            return self._listener.sockets[0].getsockname()[0], chosen
        except BaseException as error:
            await self.close()
            if not isinstance(error, OSError | UnicodeError):
                raise
            where = f"[{host}]:{port}" if ":" in (host or "") else f"{host or ''}:{port}"
            raise ConfigError(f"cannot serve {self._what} on {where}: {_cause(error)}") from None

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
        # Closing TLS waits for the peer's goodbye, and an idle peer may never send one.
        for transport in secure:
            transport.abort()
        await asyncio.sleep(0)


def _cause(error: OSError | UnicodeError) -> str:
    """asyncio's own text for a failed bind repeats the address."""
    if isinstance(error, socket.gaierror):
        return str(error.strerror)
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else str(error)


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
