"""Just enough of a Kubernetes client on aiohttp, for the bare contenders and for the harness."""

import base64
import itertools
import json
import ssl

import aiohttp

MERGE_PATCH = {"Content-Type": "application/merge-patch+json"}


def connect(kubeconfig):
    """A session for the local control plane's kubeconfig, which is JSON with inline data."""
    with open(kubeconfig) as file:
        config = json.load(file)
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    authority = base64.b64decode(cluster["certificate-authority-data"]).decode()
    return aiohttp.ClientSession(
        cluster["server"],
        connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cadata=authority)),
        headers={"Authorization": f"Bearer {user['token']}"},
        timeout=aiohttp.ClientTimeout(),
        raise_for_status=True,
    )


async def pages(session, path):
    query = {"limit": 500}
    while True:
        async with session.get(path, params=query) as reply:
            page = json.loads(await reply.read())
        yield page
        if not (token := page["metadata"].get("continue")):
            return
        query["continue"] = token


async def watch(session, path, on_open):
    """Yield each object that changes after `on_open` was called.

    The server ends a watch whose reader falls behind, so this resumes from the last version seen.
    """
    async with session.get(path, params={"limit": 1}) as reply:
        version = (await reply.json())["metadata"]["resourceVersion"]
    for attempt in itertools.count():
        async with session.get(path, params={"watch": 1, "resourceVersion": version}) as reply:
            if not attempt:
                on_open()
            async for line in reply.content:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    raise ConnectionError(f"the watch of {path} failed: {event['object']}")
                version = event["object"]["metadata"]["resourceVersion"]
                yield event["object"]
