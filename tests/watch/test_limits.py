"""Memory stays bounded: under a cap while replies pass the limits, and after failed watches."""

import asyncio
import contextlib
import gc
import itertools
import sys
import zlib
from types import FrameType

import pytest
from aiohttp import web

import controllerkit as ck
from controllerkit.testing import FaultProxy
from tests.client.servers import Authority, Recorder, kubeconfig, save
from tests.watch.support import MAPS, ours

PROGRAM = """
import asyncio, resource, sys
import psutil
import controllerkit as ck
from controllerkit.client import ApiResource
from controllerkit.watch import ServerSource

class Count:
    items = 0
    async def add(self, items, version): self.items += len(items)
    async def restart(self): self.items = 0

async def main():
    async with ck.Client(sys.argv[1]) as client:
        source, count = ServerSource(client, "v1/ConfigMap"), Count()
        source._resource = ApiResource(ck.GVK.parse("v1/ConfigMap"), "configmaps", True)
        cap = psutil.Process().memory_info().vms + int(sys.argv[2]) * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        try:
            await source.list(count)
            print(count.items, "items")
        except ck.DecodeError as error:
            print(error)

asyncio.run(main())
"""
MEGABYTE = b"x" * 2**20
HEAD = b'{"kind":"ConfigMapList","metadata":{"resourceVersion":"5"%s},"items":['
ITEM = b'{"metadata":{"name":"a"},"data":{"a":"'


def long_list():
    yield HEAD % b""
    yield from itertools.repeat(ITEM + MEGABYTE + b'"}},', 149)
    yield ITEM + b'"}}]}'


def endless(start):
    return itertools.chain([start], itertools.repeat(MEGABYTE))


def endless_object(query):
    return endless(HEAD % b"" + ITEM)


@pytest.mark.parametrize(
    ("reply", "megabytes", "result"),
    [
        (lambda query: long_list(), 48, "150 items"),
        (endless_object, 400, "an object is larger than the limit of 268,435,456 bytes"),
    ],
    ids=["a list of 150 MB", "an endless object"],
)
async def test_memory_stays_under_a_cap(tmp_path, reply, megabytes, result):
    async def answer(request):
        response = web.StreamResponse(headers={"Content-Encoding": "gzip"})
        await response.prepare(request)
        # A gzip stream may have many members, so each distinct chunk is compressed only once.
        members = {}
        with contextlib.suppress(ConnectionError):
            for chunk in reply(request.query):
                if chunk not in members:
                    members[chunk] = zlib.compress(chunk, wbits=31)
                await response.write(members[chunk])
                await asyncio.sleep(0)
        return response

    async with Recorder(Authority(), tmp_path) as server:
        server.handler = answer
        config = save(tmp_path / "kubeconfig", kubeconfig(server.cluster))
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", PROGRAM, config, str(megabytes)),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        output, _ = await process.communicate()
    assert output.decode().strip().endswith(result), output.decode()


async def test_watches_that_fall_silent_on_http1_leave_no_frames_behind(
    control_plane, kube_namespace
):
    def frames():
        gc.collect()
        return sum(
            type(each) is FrameType and each.f_code.co_name == "read" for each in gc.get_objects()
        )

    async with (
        FaultProxy(control_plane, namespace=kube_namespace, http2=False) as proxy,
        proxy.client(watch_silence=0.2) as client,
    ):
        resource, before = await client.resolve(MAPS), frames()
        page = await client.list_page(MAPS, ours(client))
        options = ours(client).replace(resource_version=page.resource_version)
        for _ in range(8):
            with pytest.raises(ck.Unreachable, match="timed out"):
                async with client.raw.watch(resource, options, timeout_seconds=60) as batches:
                    await anext(batches)
        assert frames() - before <= 1
