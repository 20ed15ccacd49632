"""Two clusters behind one URL, chosen by the credential, as with Teleport."""

import asyncio
import json

import pytest
from aiohttp import web

import controllerkit as ck
from tests.client.conftest import authority, server  # noqa: F401
from tests.client.servers import kubeconfig
from tests.watch.support import MAPS, config_map

VERBS = ["create", "get", "list", "watch"]
RESOURCE = {"name": "configmaps", "kind": "ConfigMap", "namespaced": True, "verbs": VERBS}


class Gateway:
    def __init__(self):
        self.versions = {"old": 5000, "young": 5}
        self.objects = {"old": [], "young": []}
        self.full_lists = []

    async def __call__(self, request):
        cluster = request.headers["Authorization"].split()[1]
        if request.path == "/api/v1":
            return web.json_response({"groupVersion": "v1", "resources": [RESOURCE]})
        if not request.path.endswith("configmaps"):
            return web.Response(status=404)
        if request.method == "POST":
            self.versions[cluster] += 1
            obj = await request.json()
            obj["metadata"] |= {"resourceVersion": str(self.versions[cluster]), "uid": cluster}
            self.objects[cluster].append(obj)
            return web.json_response(obj, status=201)
        if "watch" in request.query:
            await web.StreamResponse().prepare(request)
            await asyncio.Event().wait()
        if request.query.get("limit") not in (None, "1"):
            self.full_lists.append(cluster)
        metadata = {"resourceVersion": str(self.versions[cluster])}
        return web.json_response({"metadata": metadata, "items": self.objects[cluster]})


@pytest.fixture
async def clusters(server):  # noqa: F811
    server.handler = gateway = Gateway()
    old, young = (
        ck.Client.from_kubeconfig(json.dumps(kubeconfig(server.cluster, {"token": token})))
        for token in gateway.versions
    )
    async with old, young:
        yield gateway, old, young


async def test_a_create_in_the_younger_one_is_not_taken_for_a_restore(clusters, logs):
    gateway, old, young = clusters
    async with ck.Informer(old, MAPS), ck.Informer(young, MAPS):
        await young.create(config_map("a", namespace="default"))
        assert [line["event"] for line in logs if "went back" in line["event"]] == []
    assert gateway.full_lists == ["old", "young"]
