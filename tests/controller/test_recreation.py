"""What a recreation that had to wait carries over, and to whom."""

import pytest

import controllerkit as ck
from controllerkit.controller.context import _children
from controllerkit.testing import settle
from tests.support.operators import config_map

SECRET, MAP = "v1/Secret", "v1/ConfigMap"


def secret(version):
    metadata = {"name": "owner", "labels": {"version": version}}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata}


@pytest.mark.parametrize("same_owner", [True, False])
async def test_initial_values_pass_only_to_a_child_of_the_same_owner(
    kube_client, running, monkeypatch, same_owner
):
    monkeypatch.setattr(_children, "_RECREATE_PATIENCE", 0.05)

    async def reconcile(key, ctx):
        if owner := await ctx.get(SECRET, key):
            version = owner["metadata"]["labels"]["version"]
            child = config_map("x", {"version": version, "token": version}) | {"immutable": True}
            await ctx.apply(child, owner, initial=["data.token"], recreate="Background")

    await kube_client.create(secret("1"))
    async with running(ck.Controller(SECRET, reconcile, owns=[MAP])) as manager:
        await settle(manager)
        await kube_client.patch(MAP, "x", {"metadata": {"finalizers": ["example.com/x"]}})
        await kube_client.patch(SECRET, "owner", secret("2"))
        await ck.until(kube_client, MAP, "x", lambda x: "deletionTimestamp" in x["metadata"], 30)
        if not same_owner:
            await kube_client.delete(SECRET, "owner")
            await kube_client.create(secret("2"))
        await kube_client.patch(MAP, "x", {"metadata": {"finalizers": None}})
        child = await ck.until(kube_client, MAP, "x", lambda x: x is not None, 30)
    assert child["data"] == {"version": "2", "token": "1" if same_owner else "2"}
