"""A status field that the code sets and the CRD lacks is an error. Our own additions are not."""

import asyncio
import uuid

import pytest

import controllerkit as ck
from controllerkit.testing import install


class Status(ck.Struct):
    phase: str | None = None
    url: str | None = None
    tier: str = "basic"
    observed_generation: int | None = None
    conditions: list[ck.Condition] = []


@pytest.mark.parametrize("has_conditions", [True, False])
async def test_status_against_an_older_crd(kube_client, has_conditions):
    class Shop(ck.Resource, api_version=f"g{uuid.uuid4().hex[:8]}.example.com/v1"):
        status: Status | None = None

    text = {"type": "string"}
    condition = {"type": "object", "properties": {"type": text, "status": text}}
    fields = {"conditions": {"type": "array", "items": condition}} if has_conditions else {}
    older = ck.crd(Shop)
    schema = older["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    schema["properties"]["status"] = {"type": "object", "properties": {"phase": text} | fields}
    await install(kube_client, older)
    await kube_client.create(Shop(metadata=ck.ObjectMeta(name="a")))
    refusals = asyncio.Queue()

    async def reconcile(key, ctx):
        shop = await ctx.get(Shop, key)
        async with ctx.status(shop, condition="Ready") as status:
            status.phase = "Open"
        try:
            async with ctx.status(shop) as status:
                status.url = "https://example.com"
        except ck.Invalid as error:
            refusals.put_nowait(str(error))

    async with ck.Manager(ck.Controller(Shop, reconcile), client=kube_client):
        assert 'unknown field "status.url"' in await asyncio.wait_for(refusals.get(), 30)
    stored = (await kube_client.get(f"{Shop.api_version}/Shop", "a"))["status"]
    kept = {"conditions": [{"type": "Ready", "status": "True"}]} if has_conditions else {}
    assert stored == {"phase": "Open"} | kept
