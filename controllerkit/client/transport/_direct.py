"""Short requests on a session's connections, without the cost of `ClientSession.request`.

aiohttp still connects, pools and parses. What is skipped is the building of URL, request and
response objects, and the task that sends the body. That takes two methods of its protocol which
it does not document, so any release line but the tested one goes through the session instead.
"""

import asyncio
from collections.abc import Callable

import aiohttp
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from controllerkit._opaque import Opaque
from controllerkit.client.config import Config, Headers, Identity, header_text
from controllerkit.client.transport._request import Request
from controllerkit.client.transport._sockets import READING

TESTED_AIOHTTP = "3.14."
# A transport takes this much without flow control.
_LONGEST_BODY = 2**16
_REMEMBERED_HEADS = 32


class _Response(Opaque):
    status: int
    headers: CIMultiDictProxy[str]
    content: aiohttp.StreamReader
    close: Callable[[], None]


class Direct:
    """`headers_for` gives all that a request is sent with."""

    def __init__(self, config: Config, headers_for: Callable[[Request, Identity], Headers]) -> None:
        self._usable = config.proxy is None and aiohttp.__version__.startswith(TESTED_AIOHTTP)
        self._config = config
        self._headers_for = headers_for
        self._url = URL(config.server, encoded=True)
        self._prefix = self._url.raw_path.rstrip("/")
        self._heads: dict[object, tuple[aiohttp.ClientRequest, str]] = {}

    def takes(self, request: Request) -> bool:
        short = request.body is None or len(request.body) <= _LONGEST_BODY
        return self._usable and short and not (request.stream or request.bridged)

    async def request(
        self,
        session: aiohttp.ClientSession,
        request: Request,
        identity: Identity,
        timeouts: aiohttp.ClientTimeout,
    ) -> _Response:
        """Return once the reply's head has come. The end of its body frees the connection."""
        kind = (request.headers, identity.authorization, identity.tls)
        route, head = self._heads.get(kind) or self._prepare(kind, request, identity)
        method, target, body = request.method, self._prefix + request.target, request.body or b""
        if " " in target or not target.isprintable():
            raise ValueError(f"{target!r} is not an encoded path")
        if body or method != "GET":
            head += f"Content-Length: {len(body)}\r\n"
        data = f"{method} {target} HTTP/1.1\r\n{head}\r\n".encode() + body
        if (connector := session.connector) is None:
            raise aiohttp.ClientConnectionError
        connection = await connector.connect(route, [], timeouts)
        try:
            protocol, transport = connection.protocol, connection.transport
            if protocol is None or transport is None or transport.is_closing():
                raise aiohttp.ServerDisconnectedError
            protocol.set_response_params(
                skip_payload=method == "HEAD", read_until_eof=True, **READING
            )
            transport.write(data)
            message, content = await protocol.read()
            while 100 <= message.code < 200 and message.code != 101:
                message, content = await protocol.read()
        except BaseException:
            connection.close()
            raise
        content.on_eof(connection.release)
        return _Response(message.code, message.headers, content, connection.close)

    def _prepare(
        self, kind: object, request: Request, identity: Identity
    ) -> tuple[aiohttp.ClientRequest, str]:
        """What tells the connector where to go, and the header lines that never change."""
        route = aiohttp.ClientRequest(
            "GET",
            self._url,
            headers=CIMultiDict(self._headers_for(request, identity)),
            ssl=identity.tls,
            server_hostname=self._config.tls_server_name,
            loop=asyncio.get_running_loop(),
        )
        lines = (f"{name}: {value}" for name, value in route.headers.items())
        head = "".join(header_text(line, "a header") + "\r\n" for line in lines)
        if len(self._heads) >= _REMEMBERED_HEADS:
            self._heads.clear()
        self._heads[kind] = route, head
        return route, head
