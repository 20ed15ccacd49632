"""Whatever bytes come over HTTP/1.1, in whatever pieces: the right body, or a plain error."""

import random
import tracemalloc

import pytest

from controllerkit.client.http.dial import Link
from controllerkit.client.http.http1 import Http1Connection

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
SPLINTERS = [
    *(b"\r\n", b"\n", b"\0", b":", b" ", b"\xff", b"-1", b"f" * 17, b"0\r\n\r\n", CHUNKED),
    *(b"Content-Length: 3\r\n", b"Transfer-Encoding: gzip\r\n", b"Connection: close\r\n"),
    b"Connection: upgrade\r\nUpgrade: h2c\r\n",
    *(b"HTTP/1.1 %d X\r\n\r\n" % status for status in (100, 101, 204, 304, 999)),
]


class Wire:
    """A connection with one request under way, on a transport that only remembers."""

    def __init__(self, streamed=False):
        self.free = self.aborted = self.paused = False
        self.connection = Http1Connection(self._on_free)
        self.connection.start(Link(self, self, None))
        self.response = self.connection.send(b"", streamed=streamed, bodiless=False)

    def _on_free(self, connection):
        self.free = not connection.closed

    def write(self, data):
        pass

    def get_write_buffer_size(self):
        return 0

    def abort(self):
        self.aborted = True

    def pause_reading(self):
        self.paused = True

    def resume_reading(self):
        self.paused = False

    def feed(self, data, rng):
        cuts = sorted(rng.sample(range(1, len(data)), min(max(len(data) - 1, 0), rng.randrange(9))))
        for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
            self.connection.data_received(data[start:end])

    async def outcome(self):
        """The status and body, or the failure's text, once the server has hung up."""
        self.connection.eof_received()
        parts = []
        try:
            await self.response.wait_for_head()
            while part := await self.response.read():
                parts.append(part)
        except OSError as error:
            return str(error)
        return self.response.status, b"".join(parts)


def any_reply(rng):
    status, body = rng.choice([200, 201, 404, 500]), rng.randbytes(rng.choice([0, 1, 30, 300]))
    data = rng.choice([b"", b"HTTP/1.1 100 Continue\r\n\r\n", b"HTTP/1.1 103 X\r\nA: b\r\n\r\n"])
    data += b"HTTP/1.1 %d X\r\n" % status
    data += b"".join(rng.choices([b"A: b\r\n", b"Empty:\r\n", b"B: \xc3\xa9\xff\r\n"], k=3))
    if rng.random() < 0.5:
        return data + b"content-LENGTH: %d\r\n\r\n%b" % (len(body), body), (status, body)
    data += b"Transfer-Encoding: chunked\r\n\r\n"
    step = rng.choice([1, 17, 1000])
    for piece in (body[at : at + step] for at in range(0, len(body), step)):
        data += b"%x%b\r\n%b\r\n" % (len(piece), rng.choice([b"", b";a=b"]), piece)
    return data + rng.choice([b"0\r\n\r\n", b"0\r\nTrailer: 1\r\n\r\n"]), (status, body)


async def test_replies_are_read_whole_wherever_the_reads_are_cut():
    rng, wire = random.Random(1), Wire()
    for _ in range(2000):
        data, (status, body) = any_reply(rng)
        wire.feed(data, rng)
        assert (wire.free, wire.response.status, await wire.response.read()) == (True, status, body)
        assert "trailer" not in wire.response.headers
        wire.free, wire.response = False, wire.connection.send(b"", streamed=False, bodiless=False)


async def test_cut_reply_is_never_taken_for_a_whole_one():
    rng = random.Random(2)
    for _ in range(40):
        data, _ = any_reply(rng)
        for size in range(1, len(data)):
            wire = Wire()
            wire.feed(data[:size], rng)
            assert (wire.free, await wire.outcome()) == (False, "the connection was cut")


async def test_damaged_reply_has_one_outcome_however_it_arrives():
    rng, outcomes = random.Random(3), set()
    for _ in range(5000):
        data = bytearray(any_reply(rng)[0])
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(4)] = rng.choice([*SPLINTERS, rng.randbytes(1), b""])
        whole, pieces = Wire(), Wire()
        whole.connection.data_received(bytes(data))
        pieces.feed(bytes(data), rng)
        outcome = await whole.outcome()
        assert outcome == await pieces.outcome(), data
        assert whole.aborted
        outcomes.add(outcome if isinstance(outcome, str) else "read")
    assert outcomes == {"read", "its reply is not HTTP", "the connection was cut"}


@pytest.mark.parametrize("extra", [b"H", b"\r\nH", b"x", b"HTTP/1.1 200 OK\r\n\r\n"])
@pytest.mark.parametrize("together", [False, True])
async def test_bytes_after_a_reply_end_the_connection_and_spare_the_reply(extra, together):
    wire, (data, expected) = Wire(), any_reply(random.Random(4))
    for read in [data + extra] if together else [data, extra]:
        wire.connection.data_received(read)
    assert (wire.free, wire.aborted, await wire.outcome()) == (False, True, expected)


@pytest.mark.parametrize(
    ("start", "endless"),
    [
        (b"HTTP/1.1 200 ", b"x"),
        (b"HTTP/1.1 200 OK\r\n", b"x"),
        (b"HTTP/1.1 200 OK\r\nA: ", b"x"),
        (b"HTTP/1.1 200 OK\r\n", b"A: b\r\n"),
        (b"", b"HTTP/1.1 100 Continue\r\n\r\n"),
        (b"", b"\r\n"),
        (CHUNKED + b"1;", b"x"),
        (CHUNKED + b"0\r\n", b"A: b\r\n"),
    ],
)
async def test_endless_head_or_trailer_fails_in_bounded_memory(start, endless):
    wire = Wire()
    tracemalloc.start()
    try:
        for read in [start, *[endless * (2**16 // len(endless))] * 100]:
            wire.connection.data_received(read)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
    assert wire.aborted
    assert (await wire.outcome()).startswith("its reply has more than")


async def test_body_that_nobody_reads_stops_the_socket():
    wire, fed = Wire(streamed=True), 0
    wire.connection.data_received(b"HTTP/1.1 200 OK\r\n\r\n")
    while not wire.paused:
        wire.connection.data_received(bytes(2**16))
        fed += 2**16
        assert fed <= 2**20
    await wire.response.read()
    assert not wire.paused
