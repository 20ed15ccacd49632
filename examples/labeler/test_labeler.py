import controllerkit as ck
from controllerkit.kinds.apps.v1 import Deployment
from controllerkit.kinds.core.v1 import Namespace
from controllerkit.testing import settle
from examples.labeler.main import TEAM, manager

WEB = {
    "apiVersion": "apps/v1",
    "kind": "Deployment",
    "metadata": {"name": "web", "labels": {"app": "web"}},
    "spec": {
        "replicas": 0,
        "selector": {"matchLabels": {"app": "web"}},
        "template": {
            "metadata": {"labels": {"app": "web"}},
            "spec": {"containers": [{"name": "web", "image": "web:1"}]},
        },
    },
}


async def test_deployments_follow_their_namespace(running, kube_client: ck.Client, kube_namespace):
    async def relabel(kind, name, team):
        await kube_client.patch(kind, name, {"metadata": {"labels": {TEAM: team}}})
        await settle(operator)
        return (await kube_client.get(Deployment, "web")).metadata.labels

    async with running(manager) as operator:
        await kube_client.create(WEB)
        assert await relabel(Namespace, kube_namespace, None) == {"app": "web"}
        assert await relabel(Namespace, kube_namespace, "red") == {"app": "web", TEAM: "red"}
        assert await relabel(Namespace, kube_namespace, "blue") == {"app": "web", TEAM: "blue"}
        assert await relabel(Deployment, "web", "mine") == {"app": "web", TEAM: "blue"}
