"""The floor: aiohttp and the standard `json`, with no cache, queue or retry."""

import asyncio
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
