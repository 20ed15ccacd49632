"""A watch that floods is read in batches, and any other is read at once."""

import asyncio
import contextlib

import pytest

from controllerkit.client.http import sockets
from tests.client.http2_server import Http2Server
from tests.client.test_http2 import open_watch


@pytest.fixture
def pauses(monkeypatch):
    """The seconds for which each read was put off."""
    seconds = []
    monkeypatch.setattr(sockets, "gather", lambda transport, pause, size: seconds.append(pause))
    return seconds


def feed(batcher, start, seconds, bytes_a_second):
    for tick in range(int(seconds * 1000)):
        batcher.on_read(None, bytes_a_second // 1000, start + tick / 1000)


def test_reads_wait_only_while_the_flood_lasts(pauses):
    batcher = sockets.FloodBatcher()
    feed(batcher, 100, 5, 900_000)
    assert pauses == []
    feed(batcher, 105, 5, 1_200_000)
    assert set(pauses) == {0.01} and 400 < len(pauses) <= 500
    pauses.clear()
    batcher.on_read(None, 9000, 111)
    feed(batcher, 112, 5, 900_000)
    assert pauses == []


def test_one_large_event_after_a_quiet_time_is_no_flood(pauses):
    batcher = sockets.FloodBatcher()
    for now in (100, 110, 120):
        batcher.on_read(None, 2**20, now)
    assert pauses == []


async def test_the_last_event_of_a_flood_arrives_with_nothing_behind_it(server, monkeypatch):
    marks, real = [], sockets._wake_at
    monkeypatch.setattr(sockets, "_wake_at", lambda s, size: (marks.append(size), real(s, size)))
    monkeypatch.setattr(sockets.FloodBatcher, "_BYTES_A_SECOND", 1)
    monkeypatch.setattr(sockets.FloodBatcher, "_MEASURED_SECONDS", 1e-6)
    mock = Http2Server()
    async with mock.client(server) as client, contextlib.AsyncExitStack() as stack:
        batches, exchange = await open_watch(stack, client, mock)
        for number in range(5):
            exchange.send(b'{"type":"ADDED","object":{"n":%d}}\n' % number)
            [event] = await asyncio.wait_for(anext(batches), 30)
            assert bytes(event.object["n"]) == b"%d" % number
    assert max(marks) > 1 and 1 in marks
