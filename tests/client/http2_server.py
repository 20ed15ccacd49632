"""An HTTP/2 server that does only what a test tells it to, frame by frame."""

import asyncio
import contextlib
from dataclasses import dataclass, field

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.settings import SettingCodes

from tests.client.servers import tcp_server


@dataclass
class Exchange:
    """A request, and the means to answer it."""

    h2: H2Connection
    writer: asyncio.StreamWriter
    number: int
    headers: list
    body: bytearray = field(default_factory=bytearray)
    reset: bool = False

    def flush(self):
        self.writer.write(self.h2.data_to_send())

    def head(self, status="200", **headers):
        fields = [(name.replace("_", "-"), value) for name, value in headers.items()]
        self.h2.send_headers(self.number, [(":status", status), *fields])
        self.flush()

    def send(self, data):
        """Send as much as the client's window allows, and say how much that was."""
        allowed = data[: self.h2.local_flow_control_window(self.number)]
        for start in range(0, len(allowed), 2**14):
            self.h2.send_data(self.number, allowed[start : start + 2**14])
        self.flush()
        return len(allowed)

    def end(self, data=b""):
        self.h2.send_data(self.number, data, end_stream=True)
        self.flush()

    def answer(self, data=b"{}", status="200"):
        self.head(status)
        self.end(data)

    def refuse(self, code):
        self.h2.reset_stream(self.number, code)
        self.flush()

    def go_away(self, last_accepted):
        """Written by hand, since h2 would send nothing after it."""
        self.writer.write(b"\0\0\x08\x07" + bytes(5) + last_accepted.to_bytes(4) + bytes(4))


class Http2Server:
    """Queues each request once its body is whole, or with `early` once its head has come."""

    def __init__(self, streams=100, early=False):
        self.streams, self.early = streams, early
        self.requests = asyncio.Queue()
        self.connections = self.open = 0

    async def next(self):
        return await asyncio.wait_for(self.requests.get(), 30)

    @contextlib.asynccontextmanager
    async def client(self, recorder, user=None, prefix="", **options):
        tls = recorder.authority.server_context()
        tls.set_alpn_protocols(["h2"])
        async with tcp_server(self._serve, tls) as port:
            self.host = f"127.0.0.1:{port}"
            cluster = {"server": f"https://{self.host}{prefix}"}
            async with recorder.client(user, cluster, **options) as client:
                yield client

    async def _serve(self, reader, writer):
        if writer.get_extra_info("ssl_object").selected_alpn_protocol() != "h2":
            return
        h2, exchanges = H2Connection(H2Configuration(False, header_encoding="utf-8")), {}
        h2.initiate_connection()
        h2.update_settings({SettingCodes.MAX_CONCURRENT_STREAMS: self.streams})
        writer.write(h2.data_to_send())
        self.connections, self.open = self.connections + 1, self.open + 1
        try:
            while data := await reader.read(2**16):
                for event in h2.receive_data(data):
                    number = getattr(event, "stream_id", 0)
                    if isinstance(event, events.RequestReceived):
                        exchanges[number] = Exchange(h2, writer, number, event.headers)
                    elif isinstance(event, events.DataReceived) and not self.early:
                        exchanges[number].body += event.data
                        h2.acknowledge_received_data(event.flow_controlled_length, number)
                    elif isinstance(event, events.StreamReset):
                        exchanges[number].reset = True
                    if isinstance(
                        event, events.RequestReceived if self.early else events.StreamEnded
                    ):
                        self.requests.put_nowait(exchanges[number])
                writer.write(h2.data_to_send())
        finally:
            self.open -= 1
