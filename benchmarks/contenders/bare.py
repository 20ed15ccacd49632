"""The floor: aiohttp and the standard `json`, with no cache, queue or retry."""

import asyncio
import json
import os
import time

from benchmarks.contenders import probe, rest


async def cache(session, count):
    tally = probe.Tally(count)
    async for page in rest.pages(session, "/api/v1/pods"):
        for pod in page["items"]:
            tally.add(pod["metadata"]["name"], pod["status"]["podIP"])


async def churn(session, namespace, count, last):
    tally = probe.Tally(count)
    path = f"/api/v1/namespaces/{namespace}/pods"
    async for pod in rest.watch(session, path, lambda: probe.report("ready")):
        status = pod["status"]
        if status["startTime"] == last and tally.add(pod["metadata"]["name"], status["podIP"]):
            return


async def writes(session, namespace, watching=False):
    path = f"/apis/benchmarks.example.com/v1/namespaces/{namespace}/widgets"
    widgets = iter([each async for page in rest.pages(session, path) for each in page["items"]])

    async def work():
        for widget in widgets:
            url = f"{path}/{widget['metadata']['name']}/status"
            body = json.dumps({"status": {"size": widget["spec"]["size"]}})
            async with session.patch(url, data=body, headers=rest.MERGE_PATCH) as reply:
                await reply.read()

    async def watch(opened):
        async for widget in rest.watch(session, path, opened.set):
            assert widget["status"]["size"] == widget["spec"]["size"]

    async with asyncio.TaskGroup() as tasks:
        if watching:
            opened = asyncio.Event()
            tasks.create_task(watch(opened))
            await opened.wait()
        for _ in range(4):
            tasks.create_task(work())
    await asyncio.Event().wait()  # The harness reads the usage of a process that still runs.


async def latency(session, namespace, writes, token, **_):
    starts = {}
    path = f"/api/v1/namespaces/{namespace}/configmaps"
    async for found in rest.watch(session, path, lambda: probe.report("ready")):
        if found["data"]["value"] == token:
            starts[found["metadata"]["name"]] = time.monotonic()
            if len(starts) == writes:
                probe.report("done", starts=starts)
                return


async def main(workload, **settings):
    async with rest.connect(os.environ["KUBECONFIG"]) as session:
        await globals()[workload](session, **settings)


if __name__ == "__main__":
    asyncio.run(main(**probe.settings()))
