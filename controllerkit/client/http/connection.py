"""The connection to one server: a request is a few exchanges, each bounded in time and in memory.

A watch takes no slot, so no number of watches can starve a write. A transport's traceback holds
the request's headers, so none of its exceptions leaves this module, not even as a cause.
"""

import asyncio
import os
import re
import ssl
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from yarl import URL

from controllerkit._bounded import BoundedDict
from controllerkit._log import log
from controllerkit._rate import RateLimit
from controllerkit._text import printable
from controllerkit.client import limits
from controllerkit.client.config import Config, Headers, Identity, header_text
from controllerkit.client.http import read_only
from controllerkit.client.http.body import Reply, Stream
from controllerkit.client.http.fast_path import FastPath
from controllerkit.client.http.gateway import BUFFERS, Gateway
from controllerkit.client.http.http1_pool import Http1
from controllerkit.client.http.http2_pool import Http2
from controllerkit.client.http.messages import (
    Attempt,
    Fenced,
    Metrics,
    NotOffered,
    Request,
    Response,
    Transport,
)
from controllerkit.client.http.retry import NotSent, Outcome, Retries
from controllerkit.client.http.sockets import explain
from controllerkit.client.http.timeouts import Timeouts
from controllerkit.errors import ConfigError, Error, Unreachable

if TYPE_CHECKING:
    from controllerkit.client.http.aiohttp_transport import Aiohttp

SLOTS = 64
# A request that is cancelled after this long may have met its caller's own timeout.
_SUSPICIOUS_SECONDS = 0.2
# The time that hpack takes grows with the square of a header's length: 5 s for 256 kB.
_LONGEST_HTTP2_TARGET = 16 * 1024
_REMEMBERED_WARNINGS = 1024
_WARNING = re.compile(r'299 \S+ "((?:[^"\\]|\\.)*)"')


class Connection:
    """Sends requests as `config` says, and counts them in `metrics`."""

    def __init__(
        self,
        config: Config,
        metrics: Metrics,
        timeout: float,
        rate: float | None,
        watch_silence: float,
    ) -> None:
        self.config = config
        self.timeout = timeout
        self.closed = False
        self._metrics = metrics
        self._host = URL(config.server).raw_authority
        self._rate = RateLimit(rate, burst=max(1, rate)) if rate else None
        self._slots = asyncio.Semaphore(SLOTS)
        self._timeouts = Timeouts()
        self._warned: BoundedDict[str, None] = BoundedDict(_REMEMBERED_WARNINGS)
        # As for client-go, any value turns it off.
        wanted = config.server.startswith("https:") and not os.environ.get("DISABLE_HTTP2")
        self._http2 = Http2(config, watch_silence) if wanted else None
        self._http1 = Http1(config)
        self._fast = FastPath(config)
        self._aiohttp: Aiohttp | None = None
        self._gateway = self._http2 and Gateway(self._http2, self._http1)
        self._headers = (("User-Agent", "controllerkit"), *config.headers)
        self._encodings = (
            ("Accept-Encoding", "gzip" if config.compression else "identity"),
            ("Accept-Encoding", "identity"),
        )

    async def close(self) -> None:
        self.closed = True
        self._timeouts.expire_all()
        for transport in self._transports():
            await transport.close()
        await self.config.credentials.close()
        # An aborted transport closes its socket on the loop's next turn.
        await asyncio.sleep(0)

    async def send(self, request: Request) -> Reply:
        """Return the last reply, whatever its status, or raise if there was none.

        Each attempt waits for its turn, and is repeated at once if a 401 leads to new credentials.
        """
        _check(request)
        if read_only.planner is not None and (planned := await read_only.screen(self, request)):
            return planned
        retries = Retries(request, request.timeout or self.timeout)
        while True:
            holds_slot = await self._wait_for_turn(request)
            try:
                identity = await self._identity()
                reply = await self._exchange(request, identity)
                if reply.status == 401 and await self.config.credentials.renew(identity):
                    reply = await self._exchange(request, await self._identity())
                if holds_slot and request.stream and reply.status < 300:
                    reply.stream.on_close, holds_slot = self._slots.release, False
                if reply.status < 429:
                    return reply
                outcome: Outcome = reply
            except Unreachable as error:
                outcome = error
            finally:
                if holds_slot:
                    self._slots.release()
            if (pause := retries.pause_after(outcome)) is None or self.closed:
                return retries.give_up()
            await asyncio.sleep(pause)

    async def _wait_for_turn(self, request: Request) -> bool:
        """Wait for the rate limit and for a slot, and return whether the request took one."""
        if request.queued and self._rate is not None:
            await self._rate.wait()
        return request.queued and not request.long_running and await self._slots.acquire()

    async def _identity(self) -> Identity:
        if not self.closed:
            identity = await self.config.credentials.current()
            if identity.tls is not None:
                identity.tls.refresh()
            if not self.closed:
                return identity
        raise NotSent("the client was closed")

    def _headers_for(self, request: Request, identity: Identity) -> Headers:
        headers = (*self._headers, *request.headers, self._encodings[request.long_running])
        if identity.authorization:
            return (*headers, ("Authorization", identity.authorization))
        return headers

    async def _exchange(self, request: Request, identity: Identity) -> Reply:
        """Put the request on the wire once, and read its reply."""
        attempt = Attempt(request.before)
        response: Response | None = None
        started, timeout = time.monotonic(), request.timeout or self.timeout
        scope = asyncio.Timeout(None)
        try:
            async with scope:
                self._timeouts.start(scope, timeout)
                response = await self._open(request, timeout, identity, attempt)
                status, body = response.status, b""
                if status < 300 and request.stream:
                    silence = request.silence or (None if request.long_running else timeout)
                    stream = Stream(response, None if request.bridged else silence, self._suspect)
                elif status < 300:
                    stream = Stream(response)
                    body = await stream.read_all(limits.MAX_PAGE_BYTES)
                else:
                    stream = Stream(response)
                    body = await stream.read_all(limits.MAX_ERROR_BYTES, cut=True)
                    body = _without_credentials(body, identity)
                    stream.close()
        except BaseException as error:
            if response is not None:
                response.close()
            seconds = time.monotonic() - started
            cancelled = isinstance(error, asyncio.CancelledError)
            if isinstance(error, TimeoutError) or (cancelled and seconds >= _SUSPICIOUS_SECONDS):
                self._suspect()
            if not isinstance(error, OSError | Unreachable | Fenced):
                raise
            failure = self._failure(error, request, attempt, seconds)
            if not isinstance(error, Fenced):
                self._metrics.record("<error>", request.method, self._host, seconds)
        else:
            seconds = time.monotonic() - started
            self._metrics.record(str(status), request.method, self._host, seconds)
            if seconds < self._fast.quickest:
                self._fast.quickest = seconds
            if "warning" in response.headers:
                self._warn(response.headers["warning"])
            return Reply(status, response.headers, body, stream, response.native)
        finally:
            self._timeouts.stop(scope)
            request.times_sent += attempt.sent
        raise failure

    async def _open(
        self, request: Request, timeout: float, identity: Identity, attempt: Attempt
    ) -> Response:
        """Send the request by the protocol that suits it."""
        headers = self._headers_for(request, identity)
        arguments = (request, headers, identity, attempt)
        if request.upgrade:
            return await self._for_native().upgrade(*arguments)
        if request.bridged:
            return await self._for_native().open(*arguments)
        http2 = self._http2
        if http2 is not None and http2.offered and len(request.target) <= _LONGEST_HTTP2_TARGET:
            idle = self._fast.take(request, timeout, identity)
            if idle and (done := await self._fast.open(idle, request, headers, attempt)):
                return done
            with suppress(NotOffered):
                gateway = self._gateway if request.long_running else None
                return await (gateway or http2).open(*arguments)
        return await self._http1.open(*arguments)

    def _for_native(self) -> "Aiohttp":
        """Most processes never need aiohttp, which takes 10 MB."""
        if self.closed:
            raise OSError("the client was closed")
        if self._aiohttp is None:
            from controllerkit.client.http.aiohttp_transport import Aiohttp

            self._aiohttp = Aiohttp(self.config)
        return self._aiohttp

    def _transports(self) -> list[Transport]:
        every = (self._fast, self._http2, self._http1, self._aiohttp)
        return [transport for transport in every if transport is not None]

    def _suspect(self) -> None:
        for transport in self._transports():
            transport.suspect()

    def _failure(
        self, error: BaseException, request: Request, attempt: Attempt, seconds: float
    ) -> Exception:
        if isinstance(error, Fenced):
            return error.error
        if self.closed:
            return Unreachable("the client was closed")
        server = self.config.server
        if proxy := self.config.proxy:
            server += f" through the proxy {proxy.with_user(None)}"
        if attempt.sent:
            hint = (
                f"; {BUFFERS}" if request.long_running and isinstance(error, TimeoutError) else ""
            )
            return Unreachable(f"no answer from {server}: {explain(error, seconds)}{hint}")
        return _not_connected(server, error, seconds)

    def _warn(self, header: str) -> None:
        for quoted in _WARNING.findall(header):
            if quoted not in self._warned:
                self._warned[quoted] = None
                text = printable(re.sub(r"\\(.)", r"\1", quoted))
                log.warning("the API server warns", warning=text, server=self.config.server)


def _check(request: Request) -> None:
    if " " in request.target or not request.target.isprintable():
        raise ValueError(f"{request.target!r} is not an encoded path")
    if not (request.method.isascii() and request.method.isalpha()):
        raise ValueError(f"{request.method!r} is not an HTTP method")
    for name, value in request.headers:
        # The colons keep a line break at either end from being taken for mere padding.
        header_text(f":{name}: {value}:", "a header")


def _without_credentials(body: bytes, identity: Identity) -> bytes:
    """A gateway's error page may quote the request's headers."""
    secret = identity.authorization.rpartition(" ")[2].encode()
    return body.replace(secret, b"(hidden)") if len(secret) >= 8 else body


def _not_connected(server: str, error: BaseException, seconds: float) -> Error:
    if isinstance(error, ssl.SSLCertVerificationError):
        return ConfigError(
            f"the certificate of {server} is not trusted: {printable(error.verify_message)}; "
            "check the certificate-authority and tls-server-name of the cluster"
        )
    return NotSent(f"cannot connect to {server}: {explain(error, seconds)}")
