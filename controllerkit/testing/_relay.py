"""One client's connection through the proxy, and what each fault does to a request on it.

Events keep their order whatever their delays. A write that was received whole goes to the server
even if its client has left meanwhile, as it can on a real network.
"""

import asyncio
import contextlib
import math
import socket
import ssl
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import NoReturn

from controllerkit._tasks import Supervisor
from controllerkit.testing._faults import FATES, Action, Rule
from controllerkit.testing._http import LAST_CHUNK, Head, chunk, read_body, read_head
from controllerkit.testing._requests import WRITES, Request, read_request

_BROKEN = (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError)


@dataclass
class Hub:
    """What the connections of one proxy share."""

    port: int
    server_tls: ssl.SSLContext
    client_tls: Callable[[int | None], ssl.SSLContext]
    record: Callable[[Request], None]
    tasks: Supervisor[object]
    rules: list[Rule] = field(default_factory=list)

    def hit(self, request: Request, *actions: Action, count: bool = True) -> Rule | None:
        """The oldest rule with one of these actions that applies."""
        for rule in self.rules:
            if rule.action in actions and rule.applies(request):
                rule.hits += count
                return rule
        return None


@dataclass
class _Held:
    """Something that waits until `due`, or until the rule that delays it is cleared."""

    due: float
    rule: Rule | None
    data: bytes = b""


class _Cut(ConnectionError):
    """Ends a connection, once the bytes written so far have gone out."""


class _Protocol(asyncio.StreamReaderProtocol):
    def __init__(self, reader: asyncio.StreamReader, on_lost: Callable[[], None]) -> None:
        super().__init__(reader)
        self._on_lost = on_lost

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._on_lost()


class Relay:
    """Passes requests to the API server over a connection of its own, as the same user."""

    _client: asyncio.StreamWriter

    def __init__(self, hub: Hub, accepted: socket.socket) -> None:
        self.request: Request | None = None
        self.fate: Rule | None = None
        self.wake = asyncio.Event()
        self._hub = hub
        self._loop = asyncio.get_running_loop()
        self._unclaimed: socket.socket | None = accepted
        self._server: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._must_deliver = False
        self._sent = 0
        hub.tasks.spawn(self, self._serve(accepted)).add_done_callback(self._release)

    def doom(self, rule: Rule) -> None:
        """Give the open watch its fate. Bytes count from now."""
        self.fate, self._sent = rule, 0
        rule.hits += 1
        self.wake.set()

    def cut(self) -> None:
        """Drop the connection now."""
        self.request = None
        self._hub.tasks.cancel(self)
        if hasattr(self, "_client"):
            self._client.transport.abort()

    def _release(self, _: object) -> None:
        # A task that is cancelled before its first step never hands its socket to a transport.
        if self._unclaimed is not None:
            self._unclaimed.close()

    def _client_left(self) -> None:
        if not self._must_deliver:
            self._hub.tasks.cancel(self)

    async def _serve(self, accepted: socket.socket) -> None:
        self._unclaimed = None
        reader = asyncio.StreamReader(1 << 20)
        protocol = _Protocol(reader, self._client_left)
        try:
            transport, _ = await self._loop.connect_accepted_socket(
                lambda: protocol, accepted, ssl=self._hub.server_tls
            )
        except OSError:
            return
        self._client = asyncio.StreamWriter(transport, protocol, reader, self._loop)
        try:
            with contextlib.suppress(*_BROKEN):
                while True:
                    await self._exchange(reader)
            self.request = None
            self._client.close()
            with contextlib.suppress(OSError):
                await self._client.wait_closed()
        finally:
            self.request = None
            transport.abort()
            self._hang_up()

    async def _exchange(self, reader: asyncio.StreamReader) -> None:
        head = await read_head(reader)
        body = b"".join([piece async for piece in read_body(reader, head)])
        request = self.request = read_request(head, body, self._loop.time())
        self._hub.record(request)
        self.fate, self._sent = self._hub.hit(request, *FATES), 0

        self._must_deliver = request.verb in WRITES
        try:
            await self._delay(request, Action.DELAY_REQUEST)
            reply = None
            if not self._fated(Action.ANSWER, Action.SILENCE):
                reply = await self._forward(request, head, body)
        finally:
            self._must_deliver = False
        if self._client.is_closing():
            raise _Cut
        await self._delay(request, Action.DELAY_REPLY)

        if answer := self._fated(Action.ANSWER):
            request.status = answer.status
            await self._write(answer.payload)
        elif reply is None:
            await self._fall_silent()
        elif self._fated(Action.LOSE_REPLY):
            raise _Cut
        else:
            await self._reply(request, *reply)
        self.request = None
        if head.get("connection").lower() == "close":
            raise _Cut

    async def _forward(
        self, request: Request, head: Head, body: bytes
    ) -> tuple[Head, asyncio.StreamReader]:
        if self._server is None or self._server[1].is_closing() or self._server[0].at_eof():
            self._hang_up()
            certificate = self._client.get_extra_info("peercert")
            serial = int(certificate["serialNumber"], 16) if certificate else None
            self._server = await asyncio.open_connection(
                "127.0.0.1", self._hub.port, ssl=self._hub.client_tls(serial), limit=1 << 20
            )
        reader, writer = self._server
        head = head.without("connection", "expect")
        if request.verb == "watch":
            # Events can be told apart only in plain text.
            head = head.without("accept-encoding")
        writer.write((head.sized(len(body)) if head.chunked else head).encode() + body)
        reply = await read_head(reader)
        request.status = int(reply.line.split(" ")[1])
        return reply, reader

    async def _reply(self, request: Request, head: Head, reader: asyncio.StreamReader) -> None:
        await self._write(head.encode())
        if request.method == "HEAD":
            return
        async with contextlib.aclosing(read_body(reader, head)) as pieces:
            if request.verb == "watch" and request.status == 200 and head.chunked:
                await self._watch(request, pieces, "json" in head.get("content-type"))
            else:
                async for piece in pieces:
                    await self._send(piece, head.chunked)
        if self._fated(Action.CUT):
            raise _Cut
        if head.chunked:
            await self._write(LAST_CHUNK)

    async def _watch(self, request: Request, pieces: AsyncIterator[bytes], lines: bool) -> None:
        events: deque[_Held] = deque()
        key = (self, "events")
        source = self._hub.tasks.spawn(key, self._collect(request, pieces, lines, events))
        source.add_done_callback(lambda _: self.wake.set())
        try:
            while True:
                if self._fated(Action.SILENCE):
                    await self._fall_silent()
                if end := self._fated(Action.END_WATCH):
                    self._hang_up()
                    await self._send(end.payload)
                    return
                if self._allowance() == 0:
                    raise _Cut
                if events and self._is_due(events[0]):
                    await self._send(events.popleft().data)
                elif events or not source.done():
                    await self._sleep(events[0].due if events else math.inf)
                elif source.cancelled() or source.exception() or not source.result():
                    raise _Cut
                else:
                    return
        finally:
            await self._hub.tasks.stop(key)

    async def _collect(
        self, request: Request, pieces: AsyncIterator[bytes], lines: bool, events: deque[_Held]
    ) -> bool:
        """Queue the server's events, and say whether it ended the watch cleanly."""
        partial = bytearray()
        try:
            async for piece in pieces:
                *whole, rest = piece.split(b"\n") if lines else [piece, b""]
                for end in whole:
                    self._queue(request, bytes(partial) + end + (b"\n" if lines else b""), events)
                    partial.clear()
                partial += rest
        except _BROKEN:
            return False
        return True

    def _queue(self, request: Request, event: bytes, events: deque[_Held]) -> None:
        # Bookmarks come when they like, so they use up no `times`. They are still dropped, or the
        # client would resume after the events that it missed.
        count = not event.startswith(b'{"type":"BOOKMARK"')
        if not self._hub.hit(request, Action.DROP_EVENT, count=count):
            rule = self._hub.hit(request, Action.DELAY_EVENT, count=count)
            events.append(_Held(self._loop.time() + (rule.amount if rule else 0), rule, event))
            self.wake.set()

    async def _delay(self, request: Request, action: Action) -> None:
        if rule := self._hub.hit(request, action):
            held = _Held(self._loop.time() + rule.amount, rule)
            while not self._is_due(held):
                await self._sleep(held.due)

    def _is_due(self, held: _Held) -> bool:
        return held.rule is None or held.rule.cleared or held.due <= self._loop.time()

    async def _sleep(self, until: float) -> None:
        self.wake.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(None if until == math.inf else until):
                await self.wake.wait()

    async def _fall_silent(self) -> NoReturn:
        self._hang_up()
        while True:
            await self._sleep(math.inf)

    def _fated(self, *actions: Action) -> Rule | None:
        return self.fate if self.fate and self.fate.action in actions else None

    def _allowance(self) -> int | None:
        """How many more bytes of the body may pass before a cut."""
        cut = self._fated(Action.CUT)
        return int(cut.amount) - self._sent if cut else None

    async def _send(self, data: bytes, chunked: bool = True) -> None:
        allowed = data[: self._allowance()]
        self._sent += len(allowed)
        await self._write(chunk(allowed) if chunked else allowed)
        if len(allowed) < len(data):
            raise _Cut

    async def _write(self, data: bytes) -> None:
        self._client.write(data)
        await self._client.drain()

    def _hang_up(self) -> None:
        if self._server is not None:
            self._server[1].transport.abort()
            self._server = None
