"""Small loopback servers for what a real API server cannot be made to do or to show."""

import asyncio
import base64
import contextlib
import json
import ssl
import traceback
from dataclasses import dataclass

import trustme
from aiohttp import web

from controllerkit.client import ApiResource, Client
from controllerkit.objects import GVK

CONFIG_MAPS = ApiResource(GVK("", "v1", "ConfigMap"), "configmaps", True)
TOKEN = "token-that-must-stay-private"


def with_locals(error):
    """The error as a log formatter that prints the locals of our frames would show it."""
    shown = traceback.TracebackException.from_exception(error, capture_locals=True)
    return "".join(shown.format()) + repr(error)


def b64(data):
    return base64.b64encode(data).decode()


def config_map(name, **data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


def kubeconfig(cluster, user=None, context=None, name="one"):
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": {"token": TOKEN} if user is None else user}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, **(context or {})}}],
    }


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


class Authority:
    """A certificate authority, with a certificate for the servers here."""

    def __init__(self):
        self.ca = trustme.CA()
        self.pem = self.ca.cert_pem.bytes()
        self.server = self.ca.issue_cert("127.0.0.1", "cluster.test")

    def user(self, name):
        """A client's certificate and key."""
        issued = self.ca.issue_cert("user.test", common_name=name)
        return issued.cert_chain_pems[0].bytes(), issued.private_key_pem.bytes()

    def server_context(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.server.configure_cert(context)
        self.ca.configure_trust(context)
        context.verify_mode = ssl.CERT_OPTIONAL
        return context


@dataclass
class Seen:
    """What a request said about who sent it, and where to."""

    path: str
    authorization: str | None
    certificate: str | None
    impersonation: list
    gzip: bool


class Recorder:
    """Records requests, and answers them with `handler`."""

    def __init__(self, authority, folder, tls=None):
        self.authority, self.folder = authority, folder
        self.tls = authority.server_context() if tls is None else tls
        self.seen = []
        self.handler = self.accept

    async def __aenter__(self):
        self._runner = web.ServerRunner(
            web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self.tls or None).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *exc_info):
        await self._runner.cleanup()

    @property
    def cluster(self):
        return {"server": self.url, "certificate-authority-data": b64(self.authority.pem)}

    def client(self, user=None, cluster=None, **options):
        config = kubeconfig(self.cluster | (cluster or {}), user)
        return Client(save(self.folder / "kubeconfig", config), **options)

    def only_accept(self, *authorizations):
        async def handler(request):
            if request.headers.get("Authorization") in authorizations:
                return await self.accept(request)
            return web.Response(status=401, text="Unauthorized")

        self.handler = handler

    def stream(self, chunks, **headers):
        """Answer with the chunks that `chunks()` yields."""

        async def handler(request):
            response = web.StreamResponse(headers=headers)
            await response.prepare(request)
            with contextlib.suppress(ConnectionError):
                for chunk in chunks():
                    await response.write(chunk)
            return response

        self.handler = handler

    @staticmethod
    async def accept(request):
        return web.json_response(config_map("x"))

    async def _handle(self, request):
        subject = (request.get_extra_info("peercert") or {}).get("subject", ())
        headers = [(name.lower(), value) for name, value in request.headers.items()]
        self.seen.append(
            Seen(
                request.path,
                request.headers.get("Authorization"),
                dict(part[0] for part in subject).get("commonName"),
                sorted(header for header in headers if header[0].startswith("impersonate")),
                "gzip" in request.headers.get("Accept-Encoding", ""),
            )
        )
        return await self.handler(request)


@contextlib.asynccontextmanager
async def tcp_server(handle, tls=None):
    """Run `handle(reader, writer)` for each connection, and yield the port."""
    tasks = set()

    async def serve(reader, writer):
        tasks.add(asyncio.current_task())
        try:
            with contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
                await handle(reader, writer)
        finally:
            writer.transport.abort()

    server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()
        for task in tasks:
            task.cancel()
        # From Python 3.13, a task whose TaskGroup was failing can end as cancelled.
        for result in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(result, Exception):
                raise result


class Tunnel:
    """An HTTP and SOCKS5 proxy that leads to one loopback port, whatever it is asked for."""

    def __init__(self, port):
        self._port = port
        self.asked = []

    async def __call__(self, reader, writer):
        if await reader.readexactly(1) == b"\x05":
            await reader.readexactly((await reader.readexactly(1))[0])
            writer.write(b"\x05\x00")
            await reader.readexactly(4)
            host = await reader.readexactly((await reader.readexactly(1))[0])
            port = int.from_bytes(await reader.readexactly(2))
            self.asked.append((f"{host.decode()}:{port}", None))
            writer.write(b"\x05\x00\x00\x01" + bytes(6))
        else:
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = dict(line.split(": ", 1) for line in lines)
            assert "Authorization" not in headers
            self.asked.append((first.split()[1], headers.get("Proxy-Authorization")))
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        await asyncio.gather(self._pipe(reader, far_writer), self._pipe(far_reader, writer))

    @staticmethod
    async def _pipe(reader, writer):
        try:
            while data := await reader.read(2**16):
                writer.write(data)
        finally:
            writer.close()


class Hooks:
    """Write hooks that remember their calls, and raise `fence` while it is set."""

    def __init__(self):
        self.before, self.after, self.fence = [], [], None

    def before_write(self, write):
        if self.fence is not None:
            raise self.fence
        self.before.append(write)

    def is_reconciled(self, write):
        return False

    def after_failure(self, write, may_have_landed):
        pass

    async def after_write(self, write, reply):
        self.after.append((write, reply and json.loads(reply)))
