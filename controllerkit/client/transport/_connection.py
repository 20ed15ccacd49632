"""The connection to one server: single attempts, each bounded in time and in memory.

Streams take no connection slot, so no number of watches can starve a write. aiohttp's exceptions
hold the request's headers, so none of them leaves this module, not even as a cause.
"""

import asyncio
import io
import os
import re
import ssl
import time
from collections.abc import Awaitable
from typing import Any

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from controllerkit._bounded import BoundedDict
from controllerkit._log import log
from controllerkit._rate import RateLimit
from controllerkit._text import printable
from controllerkit.client import _limits
from controllerkit.client.config import Config, Headers, Identity
from controllerkit.client.transport._body import read_body
from controllerkit.client.transport._direct import Direct
from controllerkit.client.transport._request import Metrics, Reply, Request, Response
from controllerkit.client.transport._sockets import (
    Attempt,
    Fenced,
    current_attempt,
    is_socks,
    new_session,
)
from controllerkit.client.transport._timeouts import Timeouts
from controllerkit.errors import ConfigError, Error, Unreachable

CONNECT_SECONDS = 5
SLOTS = 64
_REMEMBERED_WARNINGS = 1024
_WARNING = re.compile(r'299 \S+ "((?:[^"\\]|\\.)*)"')


class NotSent(Unreachable):
    """No byte of the request left this process."""


class Connection:
    """Sends requests as `config` says, and counts them in `metrics`."""

    def __init__(
        self, config: Config, metrics: Metrics, timeout: float, rate: float | None
    ) -> None:
        self.config = config
        self.timeout = timeout
        self.closed = False
        self._metrics = metrics
        self._host = URL(config.server).raw_authority
        self._rate = RateLimit(rate, burst=max(1, rate)) if rate else None
        self._slots = asyncio.Semaphore(SLOTS)
        self._timeouts = Timeouts()
        self._sessions = (new_session(config.proxy), new_session(config.proxy))
        self._connecting = aiohttp.ClientTimeout(total=None, connect=CONNECT_SECONDS)
        self._warned: BoundedDict[str, None] = BoundedDict(_REMEMBERED_WARNINGS)
        self._headers = (("User-Agent", "controllerkit"), *config.headers)
        self._encodings = (
            ("Accept-Encoding", "gzip" if config.compression else "identity"),
            ("Accept-Encoding", "identity"),
        )
        self._direct = Direct(config, self._headers_for)
        self._route: dict[str, Any] = {"server_hostname": config.tls_server_name}
        if config.proxy and not is_socks(config.proxy):
            self._route |= {"proxy": config.proxy, "proxy_headers": dict(config.proxy_headers)}

    async def close(self) -> None:
        self.closed = True
        self._timeouts.hand_out()
        await self.config.credentials.close()
        for session in self._sessions:
            await session.close()
        # An aborted transport closes its socket on the loop's next turn.
        await asyncio.sleep(0)

    async def send(self, request: Request) -> Reply:
        """Send once, and once more if a 401 leads to other credentials."""
        if request.queued and self._rate is not None:
            await self._rate.wait()
        holds_slot = request.queued and not request.stream
        if holds_slot:
            await self._slots.acquire()
        try:
            identity = await self._identity()
            reply = await self._attempt(request, identity)
            if reply.status == 401 and await self.config.credentials.renew(identity):
                reply = await self._attempt(request, await self._identity())
            return reply
        finally:
            if holds_slot:
                self._slots.release()

    async def websocket(self, request: Request) -> aiohttp.ClientWebSocketResponse | int:
        """Upgrade to a WebSocket, or return the status with which the server refused."""
        if self._rate is not None:
            await self._rate.wait()
        identity = await self._identity()
        opened = await self._upgrade(request, identity)
        if opened == 401 and await self.config.credentials.renew(identity):
            opened = await self._upgrade(request, await self._identity())
        return opened

    async def _identity(self) -> Identity:
        if not self.closed:
            identity = await self.config.credentials.current()
            if not self.closed:
                return identity
        raise NotSent("the client was closed")

    def _headers_for(self, request: Request, identity: Identity) -> Headers:
        headers = (*self._headers, *request.headers, self._encodings[request.stream])
        if identity.authorization:
            return (*headers, ("Authorization", identity.authorization))
        return headers

    async def _attempt(self, request: Request, identity: Identity) -> Reply:
        attempt = Attempt(request.before)
        started = time.monotonic()
        marker = current_attempt.set(attempt)
        scope = asyncio.Timeout(None)
        try:
            async with scope:
                self._timeouts.start(scope, request.timeout or self.timeout)
                response = attempt.response = await self._open(request, identity)
                status = response.status
                if status >= 300:
                    body = await read_body(response, attempt, _limits.MAX_ERROR_BYTES, cut=True)
                    body = _without_credentials(body, identity)
                    attempt.close()
                elif request.stream:
                    body = b""
                else:
                    body = await read_body(response, attempt, _limits.MAX_PAGE_BYTES)
        except BaseException as error:
            attempt.close()
            if not isinstance(error, aiohttp.ClientError | HttpProcessingError | OSError | Fenced):
                raise
            seconds = time.monotonic() - started
            failure = self._failure(error, attempt, seconds)
            if not isinstance(error, Fenced):
                self._metrics.record("<error>", request.method, self._host, seconds)
        else:
            seconds = time.monotonic() - started
            self._metrics.record(str(status), request.method, self._host, seconds)
            if "Warning" in response.headers:
                self._warn(response.headers.getall("Warning"))
            return Reply(status, response, body, attempt.close)
        finally:
            self._timeouts.stop(scope)
            current_attempt.reset(marker)
        raise failure

    def _open(self, request: Request, identity: Identity) -> Awaitable[Response]:
        session, timeouts = self._sessions[request.priority], self._connecting
        if self._direct.takes(request):
            return self._direct.request(session, request, identity, timeouts)
        return session.request(
            request.method,
            URL(self.config.server + request.target, encoded=True),
            headers=self._headers_for(request, identity),
            data=_payload(request.body),
            ssl=identity.tls,
            timeout=timeouts,
            allow_redirects=False,
            **self._route,
        )

    async def _upgrade(
        self, request: Request, identity: Identity
    ) -> aiohttp.ClientWebSocketResponse | int:
        attempt = Attempt(request.before)
        started = time.monotonic()
        marker = current_attempt.set(attempt)
        try:
            async with asyncio.timeout(request.timeout or self.timeout):
                socket: aiohttp.ClientWebSocketResponse = await self._sessions[False].ws_connect(
                    URL(self.config.server + request.target, encoded=True),
                    headers=self._headers_for(request, identity),
                    ssl=identity.tls,
                    heartbeat=30,
                    **self._route,
                )
                return socket
        except aiohttp.WSServerHandshakeError as error:
            return error.status
        except (aiohttp.ClientError, OSError, Fenced) as error:
            failure = self._failure(error, attempt, time.monotonic() - started)
        finally:
            current_attempt.reset(marker)
            attempt.close()
        raise failure

    def _failure(self, error: BaseException, attempt: Attempt, seconds: float) -> Exception:
        if isinstance(error, Fenced):
            return error.error
        if self.closed:
            return Unreachable("the client was closed")
        server = self.config.server
        if proxy := self.config.proxy:
            server += f" through the proxy {proxy.with_user(None)}"
        if attempt.transport is not None:
            return Unreachable(f"no answer from {server}: {explain(error, seconds)}")
        return _not_connected(server, error, seconds)

    def _warn(self, headers: list[str]) -> None:
        for quoted in _WARNING.findall(", ".join(headers)):
            if quoted not in self._warned:
                self._warned[quoted] = None
                text = printable(re.sub(r"\\(.)", r"\1", quoted))
                log.warning("the API server warns", warning=text, server=self.config.server)


def _payload(body: bytes | None) -> bytes | io.BytesIO | None:
    # aiohttp warns about plain bytes above 1 MiB.
    return io.BytesIO(body) if body is not None and len(body) > 2**20 else body


def _without_credentials(body: bytes, identity: Identity) -> bytes:
    """A gateway's error page may quote the request's headers."""
    secret = identity.authorization.rpartition(" ")[2].encode()
    return body.replace(secret, b"(hidden)") if len(secret) >= 8 else body


def _not_connected(server: str, error: BaseException, seconds: float) -> Error:
    cause = getattr(error, "certificate_error", error)
    if isinstance(cause, ssl.SSLCertVerificationError):
        return ConfigError(
            f"the certificate of {server} is not trusted: {printable(cause.verify_message)}; "
            "check the certificate-authority and tls-server-name of the cluster"
        )
    return NotSent(f"cannot connect to {server}: {explain(error, seconds)}")


def explain(error: BaseException, seconds: float) -> str:
    """Say in a few words why a connection failed."""
    if isinstance(error, TimeoutError):
        return f"timed out after {seconds:.1f} s"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered {error.status}"
    if isinstance(error, aiohttp.ClientResponseError | HttpProcessingError):
        return "its reply is not HTTP"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return f"cannot resolve {error.host}"
    if isinstance(error, aiohttp.ServerDisconnectedError | aiohttp.ClientPayloadError):
        return "the connection was cut"
    cause = getattr(error, "os_error", error)
    if isinstance(cause, ssl.SSLError):
        return f"TLS failed ({getattr(cause, 'reason', None) or cause.strerror})"
    if isinstance(cause, OSError) and cause.errno and "[SSL" not in str(cause):
        return os.strerror(cause.errno).lower()
    return printable(str(cause)) or "the connection was cut"
