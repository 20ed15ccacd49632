"""Opens the listening sockets of a server. An address that cannot be had is a `ConfigError`."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable

from controllerkit.errors import ConfigError


async def listen(
    create: Callable[..., Awaitable[asyncio.Server]], host: str | None, port: int, what: str
) -> asyncio.Server:
    """Listen at one port on each address of `host`, or on every interface.

    `create` is `loop.create_server` or `asyncio.start_server`, with its first argument bound.
    """
    server = None
    try:
        server = await create(host or None, port, backlog=128, start_serving=False)
        # For port 0, each address of the host is given a port of its own.
        chosen, *others = {each.getsockname()[1] for each in server.sockets}
        if others:
            server.close()
            server = await create(host or None, chosen, backlog=128, start_serving=False)
        await server.start_serving()
        return server
    except BaseException as error:
        if server is not None:
            server.close()
        if not isinstance(error, OSError | UnicodeError):
            raise
        where = f"[{host}]:{port}" if ":" in (host or "") else f"{host or ''}:{port}"
        raise ConfigError(f"cannot serve {what} on {where}: {_cause(error)}") from None


def _cause(error: OSError | UnicodeError) -> str:
    """The cause alone. asyncio's own text for a failed bind repeats the address."""
    if isinstance(error, socket.gaierror):
        return str(error.strerror)
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else str(error)
