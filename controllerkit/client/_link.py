"""What a client shares with its views: the settings, the connection, discovery and metrics."""

from collections.abc import Callable

from controllerkit._tasks import finish
from controllerkit.client._config import Config
from controllerkit.client._connection import Connection
from controllerkit.client._discovery import Discovery
from controllerkit.client._request import Metrics


class Link:
    """Open from the first `enter` until as many `leave`s. It can be opened again."""

    def __init__(
        self, load: Callable[[], Config], timeout: float, watch_silence: float, rate: float | None
    ) -> None:
        self.load = load
        self.timeout = timeout
        self.watch_silence = watch_silence
        self.metrics = Metrics()
        self._rate = rate
        self._config: Config | None = None
        self._open: tuple[Connection, Discovery] | None = None
        self._users = 0

    @property
    def config(self) -> Config:
        if self._config is None:
            self._config = self.load()
        return self._config

    @property
    def connection(self) -> Connection:
        return (self._open or self._not_open())[0]

    @property
    def discovery(self) -> Discovery:
        return (self._open or self._not_open())[1]

    def enter(self) -> None:
        if self._open is None:
            self._config = self.load()
            connection = Connection(self._config, self.metrics, self.timeout, self._rate)
            self._open = connection, Discovery(connection)
        self._users += 1

    async def leave(self) -> None:
        if self._open is None:
            return
        self._users -= 1
        if not self._users:
            opened, self._open = self._open, None
            await finish(self._close(*opened))

    @staticmethod
    async def _close(connection: Connection, discovery: Discovery) -> None:
        connection.closed = True
        await discovery.close()
        await connection.close()

    @staticmethod
    def _not_open() -> tuple[Connection, Discovery]:
        raise RuntimeError("the client is not open; use it inside `async with client:`")
