from aiohttp.test_utils import TestClient, TestServer

from controllerkit.testing import Kubelet, eventually
from examples.lifespan.main import application, manager

WEB = {
    "apiVersion": "apps/v1",
    "kind": "Deployment",
    "metadata": {"name": "web"},
    "spec": {
        "selector": {"matchLabels": {"app": "web"}},
        "template": {
            "metadata": {"labels": {"app": "web"}},
            "spec": {"containers": [{"name": "web", "image": "web:1"}]},
        },
    },
}


async def test_the_manager_lives_as_long_as_the_service(control_plane, kube_client, kube_namespace):
    await kube_client.create(WEB)
    outages = {}
    kube = manager(outages, namespaces=[kube_namespace])
    server = TestServer(application(kube, outages))

    async with control_plane.client_for(kube), TestClient(server) as http:

        async def get(path):
            async with http.get(path) as reply:
                return await reply.json() if reply.content_type.endswith("json") else reply.status

        assert await get("/readyz") == 200
        assert await get(f"/deployments/{kube_namespace}/web") == {"wanted": 1, "ready": 0}
        assert await get(f"/deployments/{kube_namespace}/other") == 404
        assert await get("/deployments/No_Such/web") == 400
        assert list(await eventually(lambda: get("/outages"))) == [f"{kube_namespace}/web"]

        async with Kubelet(kube_client, kube_namespace):
            await eventually(lambda: not outages)
        assert await get(f"/deployments/{kube_namespace}/web") == {"wanted": 1, "ready": 1}
    assert kube.health().problems == ("manager: stopped",)
