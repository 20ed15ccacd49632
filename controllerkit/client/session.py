"""What a client shares with its views: the settings, the connection, discovery and metrics."""

import asyncio
from collections.abc import Callable
from urllib.parse import urlsplit

from controllerkit._tasks import finish
from controllerkit.client.config import Config
from controllerkit.client.discovery import Discovery
from controllerkit.client.history import History, history_of
from controllerkit.client.http import Connection, Metrics
from controllerkit.errors import ConfigError

_only_server: str | None = None


def confine_to(server: str | None) -> None:
    """From now on, no client in this process connects to any other server. `None` ends that."""
    global _only_server
    _only_server = server


class Session:
    """Opens at the first `enter` or use, closes at the last `leave`. A new user reopens it."""

    def __init__(
        self, load: Callable[[], Config], timeout: float, watch_silence: float, rate: float | None
    ) -> None:
        self.load = load
        self.timeout = timeout
        self.watch_silence = watch_silence
        self.metrics = Metrics()
        self._rate = rate
        self._config: Config | None = None
        self._open: tuple[Connection, Discovery, History] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._users = 0
        self._held = False
        self._closed = False

    @property
    def config(self) -> Config:
        if self._config is None:
            self._config = self.load()
        return self._config

    @property
    def route(self) -> tuple[str, bytes]:
        """Equal routes reach the same cluster. Others may too, and an equal URL proves nothing."""
        return self.config.server, self.config.route

    @property
    def host(self) -> str | None:
        """The server's host and port, for log lines. This does not load the settings."""
        return urlsplit(self._config.server).netloc.rpartition("@")[2] if self._config else None

    @property
    def connection(self) -> Connection:
        return (self._open or self._connect())[0]

    @property
    def discovery(self) -> Discovery:
        return (self._open or self._connect())[1]

    @property
    def history(self) -> History:
        return (self._open or self._connect())[2]

    def redirect(self, load: Callable[[], Config], *, now: bool = False) -> None:
        """Take the settings from `load`, `now` or at the next connection."""
        self.load, self._config = load, load() if now else None

    def bind(self) -> None:
        """Call this before each use. A connection works only on the event loop that made it."""
        if self._loop is (running := asyncio.get_running_loop()):
            return
        if self._loop is not None and self._open is not None:
            if not self._loop.is_closed():
                raise RuntimeError(
                    "this client is connected on another event loop; make a ck.Client() for "
                    "each loop, or pass the call to that one with asyncio.run_coroutine_threadsafe"
                )
            self._open = None  # As after an earlier `asyncio.run`.
        self._loop = running

    def enter(self) -> None:
        self.bind()
        self._reopen()
        if self._open is None:
            self._connect()
        self._users += 1

    def hold(self) -> None:
        """Stay open until `close`, whoever leaves. This does not connect yet."""
        self._reopen()
        self._held = True

    async def leave(self) -> None:
        self._users -= 1
        if not (self._users or self._held):
            await self.close()

    async def close(self) -> None:
        self.bind()
        opened, self._open, self._closed = self._open, None, True
        self._held = False
        if opened is not None:
            opened[0].closed = True
            await finish(self._disconnect(*opened[:2]))

    def _reopen(self) -> None:
        if self._closed:
            self._config, self._closed = None, False

    def _connect(self) -> tuple[Connection, Discovery, History]:
        if self._closed:
            raise RuntimeError("the client is closed; use it inside `async with client:`")
        if _only_server not in (None, self.config.server):
            raise ConfigError(
                f"this command reaches only its own control plane, and this client is for "
                f"{self.config.server}; use `controllerkit run --trace` for other clusters"
            )
        connection = Connection(
            self.config, self.metrics, self.timeout, self._rate, self.watch_silence
        )
        self._open = connection, Discovery(connection), history_of(self.route)
        return self._open

    @staticmethod
    async def _disconnect(connection: Connection, discovery: Discovery) -> None:
        await discovery.close()
        await connection.close()
