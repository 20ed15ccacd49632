"""One request's way through the proxy, and what each fault does to it.

Events keep their order whatever their delays. A write that was received whole goes to the server
even if its client has left meanwhile, as it can on a real network.
"""

import asyncio
import contextlib
import math
import ssl
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

from h2.exceptions import ProtocolError

from controllerkit._signal import Signal
from controllerkit._tasks import Supervisor
from controllerkit.testing._faults import ENDINGS, Action, Rule
from controllerkit.testing._proxy_http1 import BROKEN, Head, read_body, read_head
from controllerkit.testing._requests import WRITES, Request, read_request

_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass
class ProxyState:
    """What the connections of one proxy share."""

    port: int
    server_tls: ssl.SSLContext
    client_tls: Callable[[int | None], ssl.SSLContext]
    record: Callable[[Request], None]
    tasks: Supervisor[object]
    rules: list[Rule] = field(default_factory=list)

    def relays(self) -> list["Relay"]:
        """The requests that are under way."""
        return [key for key in self.tasks if isinstance(key, Relay) and not key.ended]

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
    """Cuts a request, once the bytes written so far have gone out."""


class Downstream(Protocol):
    """The way back to the client of one request."""

    async def send_head(self, head: Head) -> None: ...

    async def send_body(self, data: bytes) -> None: ...

    def end(self) -> None: ...

    def cut(self, *, now: bool) -> None:
        """Break the request off, `now` or after what was sent."""


class Upstream:
    """HTTP/1.1 connections to the API server, as the user of one client's connection."""

    def __init__(
        self, state: ProxyState, owner: object, certificate: dict[str, Any] | None
    ) -> None:
        self.owner = owner
        self._state = state
        self._serial = int(certificate["serialNumber"], 16) if certificate else None
        self._idle: list[_Streams] = []
        self._closed = False

    async def take(self) -> _Streams:
        while self._idle:
            reader, writer = self._idle.pop()
            if not (writer.is_closing() or reader.at_eof()):
                return reader, writer
            writer.transport.abort()
        tls = self._state.client_tls(self._serial)
        return await asyncio.open_connection("127.0.0.1", self._state.port, ssl=tls, limit=1 << 20)

    def put_back(self, streams: _Streams) -> None:
        self._idle.append(streams)
        if self._closed:
            self.close()

    def close(self) -> None:
        self._closed = True
        while self._idle:
            self._idle.pop()[1].transport.abort()


class Relay:
    """Records a request and passes it on, in a task that the proxy keeps under this object.

    `upgrading` is the client's side of the connection, if the request asks for another protocol.
    """

    def __init__(
        self,
        state: ProxyState,
        upstream: Upstream,
        client: Downstream,
        head: Head,
        body: bytes,
        upgrading: asyncio.StreamReader | None = None,
    ) -> None:
        self._upgrading = upgrading
        self._loop = asyncio.get_running_loop()
        self.request = read_request(head, body, self._loop.time())
        state.record(self.request)
        self.ending = state.hit(self.request, *ENDINGS)
        self.upstream = upstream
        self.wake = Signal()
        self.ended = False
        self._state, self._client = state, client
        self._server: _Streams | None = None
        self._must_deliver = self.request.verb in WRITES
        self._client_left = False
        self._sent = 0
        state.tasks.spawn(self, self._run(head, body))

    @property
    def silent(self) -> bool:
        return self._ends_with(Action.SILENCE) is not None

    def end_with(self, rule: Rule) -> None:
        """Make this rule end the open watch. Its `after_bytes` are counted from now."""
        self.ending, self._sent = rule, 0
        rule.hits += 1
        self.wake.notify()

    def cut(self) -> None:
        """Break the request off now."""
        self.stop()
        self._client.cut(now=True)

    def stop(self) -> None:
        self.ended = True
        self._state.tasks.cancel(self)

    def client_left(self) -> None:
        self._client_left = True
        if not self._must_deliver:
            self.stop()

    async def _run(self, head: Head, body: bytes) -> None:
        try:
            await self._exchange(self.request, head, body)
        except Exception as error:
            self._client.cut(now=False)
            if not isinstance(error, (*BROKEN, ProtocolError)):
                raise
        else:
            self._client.end()
            if self._server is not None:
                self.upstream.put_back(self._server)
                self._server = None
        finally:
            self.ended = True
            self._hang_up()

    async def _exchange(self, request: Request, head: Head, body: bytes) -> None:
        await self._delay(request, Action.DELAY_REQUEST)
        reply = None
        if not self._ends_with(Action.ANSWER, Action.SILENCE):
            reply = await self._forward(request, head, body)
        self._must_deliver = False
        if self._client_left:
            raise _Cut
        await self._delay(request, Action.DELAY_REPLY)

        if (answer := self._ends_with(Action.ANSWER)) and answer.head:
            request.status = answer.head.status
            await self._client.send_head(answer.head)
            if request.method != "HEAD":
                await self._client.send_body(answer.payload)
        elif reply is None:
            await self._fall_silent()
        elif self._ends_with(Action.LOSE_REPLY):
            raise _Cut
        else:
            await self._reply(request, *reply)

    async def _forward(
        self, request: Request, head: Head, body: bytes
    ) -> tuple[Head, asyncio.StreamReader]:
        reader, writer = self._server = await self.upstream.take()
        head = head.without("expect") if self._upgrading else head.without("connection", "expect")
        if request.verb == "watch":
            # Events can be told apart only in plain text.
            head = head.without("accept-encoding")
        writer.write((head.sized(len(body)) if body or head.chunked else head).encode() + body)
        reply = await read_head(reader)
        request.status = reply.status
        return reply, reader

    async def _reply(self, request: Request, head: Head, reader: asyncio.StreamReader) -> None:
        if request.method == "HEAD":
            await self._client.send_head(head.without("transfer-encoding"))
            return
        await self._client.send_head(head)
        if head.status == 101:
            await self._tunnel(reader)
        async with contextlib.aclosing(read_body(reader, head)) as pieces:
            if request.verb == "watch" and request.status == 200 and head.chunked:
                await self._watch(request, pieces, "json" in head.get("content-type"))
            else:
                async for piece in pieces:
                    await self._send(piece)
        if self._ends_with(Action.CUT):
            raise _Cut

    async def _tunnel(self, from_server: asyncio.StreamReader) -> NoReturn:
        """Pass bytes both ways, as for `exec`, until either side hangs up."""
        assert self._upgrading is not None and self._server is not None
        from_client, to_server = self._upgrading, self._server[1]

        async def forward() -> None:
            with contextlib.suppress(*BROKEN):
                while data := await from_client.read(1 << 16):
                    to_server.write(data)
                    await to_server.drain()
                to_server.transport.abort()

        key = (self, "tunnel")
        self._state.tasks.spawn(key, forward())
        try:
            while data := await from_server.read(1 << 16):
                await self._send(data)
        finally:
            await self._state.tasks.stop(key)
        raise _Cut

    async def _watch(self, request: Request, pieces: AsyncIterator[bytes], lines: bool) -> None:
        events: deque[_Held] = deque()
        key = (self, "events")
        source = self._state.tasks.spawn(key, self._collect(request, pieces, lines, events))
        source.add_done_callback(self.wake.notify)
        try:
            while True:
                if self._ends_with(Action.SILENCE):
                    await self._fall_silent()
                if end := self._ends_with(Action.END_WATCH):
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
            await self._state.tasks.stop(key)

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
        except BROKEN:
            return False
        return True

    def _queue(self, request: Request, event: bytes, events: deque[_Held]) -> None:
        # Bookmarks arrive at any moment, so they do not count towards `times`. They are dropped all
        # the same, or the client would resume from a version after the events that it missed.
        count = not event.startswith(b'{"type":"BOOKMARK"')
        if not self._state.hit(request, Action.DROP_EVENT, count=count):
            rule = self._state.hit(request, Action.DELAY_EVENT, count=count)
            events.append(_Held(self._loop.time() + (rule.amount if rule else 0), rule, event))
            self.wake.notify()

    async def _delay(self, request: Request, action: Action) -> None:
        if rule := self._state.hit(request, action):
            held = _Held(self._loop.time() + rule.amount, rule)
            while not self._is_due(held):
                await self._sleep(held.due)

    def _is_due(self, held: _Held) -> bool:
        return held.rule is None or held.rule.cleared or held.due <= self._loop.time()

    async def _sleep(self, until: float) -> None:
        await self.wake.next(None if until == math.inf else until - self._loop.time())

    async def _fall_silent(self) -> NoReturn:
        self._hang_up()
        while True:
            await self._sleep(math.inf)

    def _ends_with(self, *actions: Action) -> Rule | None:
        return self.ending if self.ending and self.ending.action in actions else None

    def _allowance(self) -> int | None:
        """How many more bytes of the body may pass before a cut."""
        cut = self._ends_with(Action.CUT)
        return int(cut.amount) - self._sent if cut else None

    async def _send(self, data: bytes) -> None:
        allowed = data[: self._allowance()]
        self._sent += len(allowed)
        await self._client.send_body(allowed)
        if len(allowed) < len(data):
            raise _Cut

    def _hang_up(self) -> None:
        if self._server is not None:
            self._server[1].transport.abort()
            self._server = None
