"""Service accounts and their tokens."""

import json

from controllerkit.testing import eventually

RBAC = "rbac.authorization.k8s.io"


async def token_of(client, account, namespace=None):
    """A token of this service account, which is created if it does not exist."""
    metadata = {"name": account, "namespace": namespace or client.namespace}
    await client.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})
    path = f"/api/v1/namespaces/{metadata['namespace']}/serviceaccounts/{account}/token"
    return json.loads(await client.raw.request("POST", path, body={"spec": {}}))["status"]["token"]


async def metrics_reader(client):
    """The token of an account that may read metrics, by the binding `<namespace>:reader`."""
    home = client.namespace
    await client.create(
        {
            "apiVersion": f"{RBAC}/v1",
            "kind": "ClusterRoleBinding",
            "metadata": {"name": f"{home}:reader"},
            "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": "system:monitoring"},
            "subjects": [{"kind": "ServiceAccount", "name": "reader", "namespace": home}],
        }
    )
    spec = {
        "user": f"system:serviceaccount:{home}:reader",
        "nonResourceAttributes": {"path": "/metrics", "verb": "get"},
    }

    async def is_granted():
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview"}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        reply = await client.raw.request("POST", path, body=review | {"spec": spec})
        return json.loads(reply)["status"]["allowed"]

    await eventually(is_granted)
    return await token_of(client, "reader")
