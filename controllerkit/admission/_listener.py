"""A TLS listener that owns each connection until its handshake ends.

asyncio's own keeps handshakes out of reach, so they would outlive the server, and then be served.
"""

import asyncio
import functools
import socket
import ssl
from collections.abc import Callable

from controllerkit._tasks import Supervisor


class Listener(asyncio.Protocol):
    """Gives each connection to a protocol from `serve`, once it is secure."""

    def __init__(self, serve: Callable[[], asyncio.Protocol], context: ssl.SSLContext) -> None:
        self._serve = serve
        self._context = context
        self._server: asyncio.Server | None = None
        # A failed handshake is the peer's affair, and every TCP probe is one.
        self._handshakes: Supervisor[socket.socket] = Supervisor(lambda _, error: None)

    async def open(self, host: str | None, port: int) -> int:
        """Listen, and return the port."""
        listen = functools.partial(
            asyncio.get_running_loop().create_server,
            lambda: self,
            host,
            backlog=128,
            start_serving=False,
        )
        self._server = await listen(port)
        # For port 0, each address of the host is given a port of its own.
        port, *others = {int(each.getsockname()[1]) for each in self._server.sockets}
        if others:
            self._server.close()
            self._server = await listen(port)
        await self._server.start_serving()
        return port

    async def close(self) -> None:
        """Stop listening and end the handshakes. Secure connections belong to their protocols."""
        server, self._server = self._server, None
        if server is not None:
            server.close()
        await self._handshakes.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # Nothing has been read yet, so a copy of the socket can start afresh with TLS.
        try:
            if self._server is not None:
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
