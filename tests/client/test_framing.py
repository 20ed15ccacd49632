"""Cutting streams and pages into objects, and the limits on their size."""

import asyncio
import gzip
import itertools
import json
import random
import tracemalloc
from unittest import mock

import msgspec
import pytest
import uvloop
from aiohttp import web
from zlib_ng import zlib_ng as zlib

from controllerkit.client import MAX_EVENT_BYTES, Client, split_members
from controllerkit.client.http import sockets
from controllerkit.client.raw_json import Framer, _scan_members, split_page
from controllerkit.errors import DecodeError, Unreachable
from controllerkit.objects import ListOptions, decoder
from tests.client.servers import CONFIG_MAPS, kubeconfig, save, tcp_server
from tests.support import eventually

PIECES = ['"', "\\", "\n", "{", "}", "[", "]", ",", ":", " ", "é", "😀", "\u2028", "items", "a"]
DEEP = "[" * 1_000_000 + "]" * 1_000_000


def text(chance):
    return "".join(chance.choices(PIECES, k=chance.randint(0, 6)))


def value(chance, depth=0):
    match chance.randint(0, 4 if depth < 3 else 2):
        case 0:
            return chance.choice([None, True, 0, -1.5e30])
        case 3:
            return [value(chance, depth + 1) for _ in range(chance.randint(0, 3))]
        case 4:
            return mapping(chance, depth + 1)
    return text(chance)


def mapping(chance, depth=0):
    return {text(chance): value(chance, depth) for _ in range(chance.randint(0, 4))}


def spelt(chance, obj):
    separators = chance.choice([(",", ":"), (" , ", "\t: ")])
    return json.dumps(obj, separators=separators, ensure_ascii=chance.random() < 0.5).encode()


def decoded(members):
    return json.loads(msgspec.json.encode(members))


def test_events_are_the_same_wherever_the_stream_is_cut():
    for seed in range(400):
        chance = random.Random(seed)
        events = [{"type": "ADDED", "object": mapping(chance)} for _ in range(chance.randint(1, 6))]
        data = b"".join(spelt(chance, e) + chance.choice([b"\n", b"\r\n", b"\n\n"]) for e in events)
        count = chance.choice([0, 1, 5, len(data) - 1])
        cuts = [0, *sorted(chance.sample(range(1, len(data)), count)), len(data)]
        framer = Framer()
        got = [e for start, end in itertools.pairwise(cuts) for e in framer.feed(data[start:end])]
        assert [{"type": e.type, "object": decoded(e.object)} for e in got] == events, seed
        assert (framer.error, framer.mid_event) == (None, False), seed


def test_damaged_stream_keeps_what_came_before_and_raises_nothing_else():
    for seed in range(600):
        chance = random.Random(seed)
        line = spelt(chance, {"type": "ADDED", "object": mapping(chance)})
        damaged = bytearray(line)
        damaged[chance.randrange(len(line))] = chance.choice(b'"\\{}[],:\n\xff\x00')
        framer = Framer()
        got = framer.feed(line + b"\n" + bytes(damaged) + b"\n")
        assert decoded(got[0].object) == json.loads(line)["object"], seed
        assert len(got) == 2 or isinstance(framer.error, DecodeError), seed


def test_flat_scan_agrees_with_the_json_parser():
    for seed in range(600):
        chance = random.Random(seed)
        obj = mapping(chance)
        data = spelt(chance, obj) if seed % 2 else json.dumps(obj, indent=1).encode()
        assert decoded(_scan_members(data)) == obj, seed


def test_too_deep_object_fails_only_when_it_is_read():
    items = ['{"a":"]"}', f'{{"metadata":{{"name":"deep"}},"spec":{DEEP}}}', '{"b":2}']
    page = split_page(f'{{"items":[{",".join(items)}],"metadata":{{"continue":"c"}}}}'.encode())
    lines = "".join(f'{{"type":"ADDED","object":{item}}}\n' for item in items)
    events = Framer().feed(lines.encode())
    assert page.continue_token == "c"
    for first, deep, last in (page.items, [event.object for event in events]):
        assert (decoded(first), decoded(last)) == ({"a": "]"}, {"b": 2})
        assert bytes(deep["metadata"]) == b'{"name":"deep"}'
        with pytest.raises(DecodeError, match="nested too deeply"):
            decoder("pods")(msgspec.json.encode(deep))


@pytest.mark.parametrize(
    "data",
    [b"", b"[]", b"{}", b'{"items":[1]}', b'{"items":[', b'{"items":[{"\xff":1}]}', None],
)
def test_malformed_page_is_never_an_empty_list(data):
    with pytest.raises(DecodeError, match="malformed list"):
        split_page(b'{"items":[{"a":' + b"[" * 300_000 + b'"}' if data is None else data)
    with pytest.raises(DecodeError, match="malformed object"):
        split_members(b"[]")


@pytest.mark.parametrize("items", [b"", b'"items":null,', b'"items":[],'])
def test_empty_page_may_lack_items(items):
    data = b'{"kind":"PodList",%s"metadata":{"resourceVersion":"7"}}' % items
    assert split_page(data) == ([], "7", None)


async def test_endless_event_stops_at_the_limit(server):
    first = b'{"type":"ADDED","object":{}}\n{"type":"ADDED","object":{"a":"'
    server.stream(lambda: itertools.chain([first], itertools.repeat(b"x" * 2**18, 1000)))
    async with (
        server.client() as client,
        client.raw.watch(CONFIG_MAPS, ListOptions(), timeout_seconds=60) as batches,
    ):
        assert len(await anext(batches)) == 1
        with pytest.raises(DecodeError, match=f"limit of {MAX_EVENT_BYTES:,} bytes"):
            await anext(batches)


@pytest.mark.parametrize("compressed", [False, True])
async def test_page_past_the_limit_fails_in_bounded_memory(server, timings, compressed):
    timings(max_page_bytes=2**21)
    if compressed:
        bomb = gzip.compress(bytes(2**26), 1)
        server.stream(lambda: [bomb], **{"Content-Encoding": "gzip"})
    else:
        server.stream(lambda: itertools.repeat(bytes(2**16), 2**10))
    async with server.client() as client:
        tracemalloc.start()
        try:
            with pytest.raises(DecodeError, match=r"cannot list configmaps.*limit of 2,097,152"):
                await client.raw.list(CONFIG_MAPS, ListOptions())
            assert tracemalloc.get_traced_memory()[1] < 2**24
        finally:
            tracemalloc.stop()


async def test_page_past_the_limit_is_asked_for_in_smaller_pages(server, timings):
    async def answer(request):
        items = [{"a": "x" * 1000}] * int(request.query["limit"])
        return web.json_response({"items": items, "metadata": {"continue": "more"}})

    timings(max_page_bytes=10_000)
    server.handler = answer
    async with server.client() as client:
        page = await client.raw.list(CONFIG_MAPS, ListOptions(limit=500))
    assert (len(page.items), page.continue_token) == (7, "more")


async def test_decompression_lets_other_tasks_run_between_steps(server, monkeypatch):
    data = gzip.compress(bytes(2**24), 1)
    server.stream(lambda: [data], **{"Content-Encoding": "gzip"})
    turns, sizes, inflater = 0, {}, zlib.decompressobj

    class Measured:
        def __init__(self, bits):
            self.inner = inflater(bits)

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def decompress(self, *arguments):
            part = self.inner.decompress(*arguments)
            sizes[turns] = sizes.get(turns, 0) + len(part)
            return part

    monkeypatch.setattr(zlib, "decompressobj", Measured)
    async with server.client() as client:
        request = asyncio.create_task(client.raw.request("GET", "/"))
        while not request.done():
            turns += 1
            await asyncio.sleep(0)
    assert request.result() == bytes(2**24)
    assert max(sizes.values()) <= 2**20


@pytest.mark.parametrize("loop", [asyncio.new_event_loop, uvloop.new_event_loop])
@pytest.mark.parametrize("size", [2**10, 2**21])
def test_slow_gzip_reply_is_whole_though_a_hang_up_follows_it(authority, tmp_path, loop, size):
    data = random.Random(0).randbytes(size)
    body, faults = gzip.compress(data, 1), []
    head = f"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: {len(body)}\r\n\r\n"

    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(head.encode() + body[:100])
        await gathering.wait()
        writer.write(body[100:])
        writer.close()
        await writer.wait_closed()

    def wake_at(opened, count):
        counts.append(count)
        gathering.set()
        real(opened, count)

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, fault: faults.append(fault))
        async with tcp_server(answer, authority.server_context()) as port:
            cluster = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
            async with Client(save(tmp_path / "config", kubeconfig(cluster))) as client:
                assert await client.raw.request("GET", "/", retry=False) == data
        await eventually(lambda: 2 * counts.count(1) == len(counts))

    gathering, counts, real = asyncio.Event(), [], sockets._wake_at
    with mock.patch.object(sockets, "_wake_at", wake_at), asyncio.Runner(loop_factory=loop) as run:
        run.run(main())
    assert counts[0] > 1
    assert not faults


async def test_gzip_is_checked_to_its_end(server):
    whole = gzip.compress(b"one") + gzip.compress(b"two")
    async with server.client() as client:
        server.stream(lambda: [whole[:9], whole[9:]], **{"Content-Encoding": "gzip"})
        assert await client.raw.request("GET", "/") == b"onetwo"
        server.stream(lambda: [whole[:-3]], **{"Content-Encoding": "gzip"})
        with pytest.raises(Unreachable, match="cut"):
            await client.raw.request("GET", "/", retry=False)
        server.stream(lambda: [b"not gzip at all"], **{"Content-Encoding": "gzip"})
        with pytest.raises(DecodeError, match="gzip"):
            await client.raw.request("GET", "/")
