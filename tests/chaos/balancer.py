"""Two API servers on one etcd, and the TCP balancer in front of them."""

import asyncio
import itertools
import random
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from controllerkit.testing import ControlPlane


class _Side(asyncio.Protocol):
    """One of the two sockets of a connection. It passes on what it reads, until it is `silent`."""

    def __init__(self, open_sides: set["_Side"], peer: "_Side | None" = None) -> None:
        self.peer, self.silent, self.backend = peer, False, 0
        self._open_sides = open_sides

    def connection_made(self, transport) -> None:
        self.transport = transport
        self._open_sides.add(self)

    def data_received(self, data: bytes) -> None:
        if not self.silent and not self.peer.transport.is_closing():
            self.peer.transport.write(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._open_sides.discard(self)
        peer, self.peer = self.peer, None
        # The client of a silent connection does not even hear that its server has gone.
        if peer is not None and (self.backend or not self.silent):
            peer.transport.close()


class _Front(_Side):
    def __init__(self, open_sides: set[_Side], connect) -> None:
        super().__init__(open_sides)
        self._connect = connect

    def connection_made(self, transport) -> None:
        super().connection_made(transport)
        transport.pause_reading()
        self._connect(self)


class Balancer:
    """Gives each connection to the next backend that is not `down`, and reads no byte of it."""

    def __init__(self, backends: Sequence[int]) -> None:
        self.down: set[int] = set()
        self.silenced = 0
        self._backends = backends
        self._turns = itertools.count()
        self._sides: set[_Side] = set()
        self._dialling: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> "Balancer":
        accept = partial(_Front, self._sides, self._start_dialling)
        self._server = await asyncio.get_running_loop().create_server(accept, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._server.close()
        await asyncio.gather(*self._dialling)
        for side in list(self._sides):
            side.transport.abort()
        await asyncio.sleep(0)

    def go_silent(self, backend: int | None = None) -> int:
        """Open connections pass nothing from now on, while new ones work. Return how many."""
        fronts = [each for each in self._sides if each.backend and backend in (None, each.backend)]
        fronts = [each for each in fronts if not each.silent and each.peer]
        for front in fronts:
            front.silent = front.peer.silent = True
        self.silenced += len(fronts)
        return len(fronts)

    def _start_dialling(self, front: _Side) -> None:
        task = asyncio.create_task(self._dial(front))
        self._dialling.add(task)
        task.add_done_callback(self._dialling.discard)

    async def _dial(self, front: _Side) -> None:
        up = [port for port in self._backends if port not in self.down] or self._backends
        port = up[next(self._turns) % len(up)]
        try:
            _, back = await asyncio.get_running_loop().create_connection(
                partial(_Side, self._sides, front), "127.0.0.1", port
            )
        except OSError:
            front.transport.abort()
            return
        front.peer, front.backend = back, port
        if front.transport.is_closing():
            back.transport.close()
        else:
            front.transport.resume_reading()


class ApiServers:
    """Replicas use the balancer that goes silent. The fault proxy has a `steady` one."""

    def __init__(self, plane: ControlPlane) -> None:
        self._plane, self._servers = plane, plane._servers

    @asynccontextmanager
    async def running(self, count: int) -> AsyncIterator["ApiServers"]:
        async with AsyncExitStack() as stack:
            for _ in range(count - 1):
                await self._start(stack.enter_context(self._servers.another_api_server()))
            ports = list(self._servers.api_ports.values())
            self.steady = await stack.enter_async_context(Balancer(ports))
            self.unsteady = await stack.enter_async_context(Balancer(ports))
            yield self

    async def restart_in_turn(self, rng: random.Random) -> None:
        """Each is killed, at times unknown to its clients, and taken out until it is ready."""
        for name, port in self._servers.api_ports.items():
            self.steady.down = self.unsteady.down = {port}
            if rng.random() < 0.5:
                self.unsteady.go_silent(port)
            await asyncio.to_thread(self._servers.group.kill, name)
            await self._start(name)
            self.steady.down = self.unsteady.down = set()

    async def _start(self, name: str) -> None:
        await self._plane._in_thread(partial(self._servers.start_api_server, name=name))
