"""The client of the bare contenders and of the harness."""

import asyncio
import contextlib

from benchmarks.contenders import rest
from tests.support import eventually


async def test_a_watch_that_the_server_ends_goes_on_without_gap_or_repeat(
    proxy, kube_client, kube_namespace
):
    path, opened, seen = f"/api/v1/namespaces/{kube_namespace}/configmaps", [], []

    async def follow():
        async with (
            rest.connect(proxy.kubeconfig) as session,
            contextlib.aclosing(rest.watch(session, path, lambda: opened.append(1))) as changes,
        ):
            while len(seen) < 2:
                seen.append((await anext(changes))["metadata"]["name"])

    async def create(name):
        metadata = {"name": name}
        await kube_client.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(follow())
        await eventually(lambda: opened)
        await create("before")
        await eventually(lambda: seen)
        proxy.end_watches(times=1)
        await eventually(lambda: len(proxy.sent(verb="watch")) == 2)
        await create("after")
    assert (seen, opened) == (["before", "after"], [1])
